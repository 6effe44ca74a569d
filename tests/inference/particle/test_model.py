import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.particle import plain_features, plain_posterior, small_model

import jaxhmm as jh
from jaxhmm.core.coordinates import Coordinates
from jaxhmm.inference.particle.maps import RowsByMap


def curved():
    return small_model(rows=400, waves=3)


def plain_mean(bank, number, length_scale):
    examples = jax.tree.map(lambda x: np.asarray(x, float), bank.examples)
    own = (examples.weight * examples.owner[:, number, None]) > 0
    inputs, targets = (np.moveaxis(x, 1, 2)[own] for x in (examples.inputs, examples.targets))
    features = plain_features(inputs, np.asarray(bank.frequencies)[number], length_scale)
    return plain_posterior(features, targets, 1 / np.repeat([1e3, 1e3, 1.0], [1, 2, 6]))[0]


def test_a_new_length_scale_gets_its_own_posterior_and_gradient():
    bank = curved().dynamics

    @jax.jit
    def mean_and_slope(length_scale):
        def mean(length_scale):
            return bank.replace(length_scale=length_scale).maps().weights.mean[1]

        return jax.jvp(mean, (length_scale,), (np.ones(2, np.float32),))

    for scale in (1.0, 0.6):  # the remembered one, and another
        mean, slope = mean_and_slope(np.full(2, scale, np.float32))
        assert_allclose(mean, plain_mean(bank, 1, scale), atol=5e-3)
        change = plain_mean(bank, 1, scale + 1e-5) - plain_mean(bank, 1, scale - 1e-5)
        assert_allclose(slope, change / 2e-5, atol=0.02 * np.abs(change / 2e-5).max())
    assert np.abs(plain_mean(bank, 1, 0.6) - plain_mean(bank, 1, 1.0)).max() > 0.05


def test_only_a_model_with_a_current_posterior_skips_solving():
    model = curved()
    changed = model.replace(dynamics=model.dynamics.replace(length_scale=np.full(2, 0.6, "f")))
    assert model.hint()
    assert not changed.hint()
    refreshed = changed.refreshed()
    assert refreshed.hint()
    assert_allclose(
        refreshed.dynamics.solution.mean[0], plain_mean(model.dynamics, 0, 0.6), atol=5e-3
    )


def test_tuning_moves_hyperparameters_and_neither_features_nor_statistics():
    fields = ("length_scale", "prior_variance", "noise")
    expected = {f"{bank}.{field}" for bank in ("dynamics", "observation") for field in fields}
    assert set(Coordinates.moving(curved()).items) == expected | {"chain.rho"}


def test_grouping_gives_each_map_exactly_its_rows():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        maps = rng.integers(1, 6)
        owners = rng.choice(maps + 1, rng.integers(1, 300), p=rng.dirichlet([0.3] * (maps + 1))) - 1
        rows, weight, owner = RowsByMap.of(owners, maps)
        for number in range(maps):
            found = rows[weight * owner[:, number, None] > 0]
            assert found.tolist() == np.flatnonzero(owners == number).tolist()


def test_options_round_up_and_keep_what_is_not_given():
    model = curved().with_options(n_particles=101, rho_prior=(2.0, 4.0), initial=[0.1, 0.9])
    model = model.with_options(online=True, rho_method="gibbs")
    assert (model.n_particles, model.proposal, model.online) == (102, "guided", True)
    assert_allclose(
        [*model.chain.rho, model.chain.rho_shape, *model.chain.first()], [0.5, 0.5, 2, 0.1, 0.9]
    )


def test_a_prior_for_rho_brings_back_the_yule_simon_process():
    model = curved().with_options(chain=jh.MarkovChain([[0.9, 0.1], [0.2, 0.8]]))
    assert_allclose(model.with_options(rho_prior=(1, [2, 4])).chain.rho, [0.5, 0.25])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_particles": 0}, "`n_particles` must be a whole number"),
        ({"n_particles": 10**9}, r"1,000,000,000 particles would need about \d+ GiB"),
        ({"proposal": "best"}, "`proposal` must be"),
        ({"online": "yes"}, "`online` must be"),
        ({"rho_method": "exact"}, "`rho_method` must be"),
        ({"rho_prior": 1.0}, r"the pair \(shape, rate\)"),
        ({"rho_prior": (1.0, -1.0)}, "positive shape and rate"),
        ({"initial": [0.5, 0.6]}, "sums to 1.1"),
        ({"initial": [0.5, 0.3, 0.2]}, "one probability for each class"),
        ({"chain": jh.MarkovChain(np.eye(2), [1, 0]), "rho_prior": (1, 1)}, "has no effect"),
        ({"chain": np.eye(2)}, "must be a MarkovChain"),
        ({"chain": jh.MarkovChain([[1.0]])}, "has 1 regimes, not 2"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        curved().with_options(**options)


def test_other_channels_than_the_training_s_are_refused():
    with pytest.raises(ValueError, match="has 3 channels, but `y` has 4"):
        curved().filter(np.zeros((9, 4)))
