import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.datasets import ajirak

STICKY = [[0.95, 0.05], [0.1, 0.9]]


def draw(seed, rows):
    """Regimes of the chain STICKY, and unit noise."""
    rng, regimes = np.random.default_rng(seed), [0]
    for chance in rng.uniform(size=rows - 1):
        regimes.append(int(chance < STICKY[regimes[-1]][1]))
    return np.array(regimes), rng.normal(size=rows)


def poor(unit=1.0):
    emission = jh.Gaussian(np.array([-1.0, 0.0]) * unit, sd=np.array([3.0, 3.0]) * unit)
    return jh.HMM(jh.MarkovChain([[0.6, 0.4], [0.5, 0.5]]), emission)


def distance(model):
    return jnp.sum((model.emission.mean - 5) ** 2) + jnp.sum(model.emission.sd)


def test_from_a_poor_start_it_reaches_the_likelihood_of_fit_hmm_in_any_units():
    regimes, noise = draw(0, 250)
    y = 2.0 * regimes + noise * (1 + regimes / 2)
    y[40:45] = np.nan
    best = float(jh.fit_hmm(y, 2).log_likelihood)
    tuned = jax.jit(lambda start, y: jh.tune(start, lambda model: -model.log_likelihood(y)))
    for unit in (1.0, 1e-6, 1e6):
        found = tuned(poor(unit), y * unit)
        assert -float(found.loss) + 245 * np.log(unit) == pytest.approx(best, abs=0.01)
        assert found.losses.shape == (200,) and np.all(np.diff(found.losses) <= 0)
        assert found.losses[0] > found.loss + 50 and not found.failed


@pytest.mark.slow
def test_a_supervised_loss_lowers_the_held_out_error_of_a_misspecified_model():
    def skewed(seed):  # a Gaussian with the right moments puts the boundary in the wrong place
        regimes, noise = draw(seed, 2000)
        return regimes, regimes + np.exp(noise)

    (regimes, y), (new_regimes, new_y) = skewed(1), skewed(2)
    moments = [[moment(y[regimes == k]) for k in (0, 1)] for moment in (np.mean, np.std)]
    model = jh.HMM(jh.MarkovChain(STICKY), jh.Gaussian(*moments))
    tuned = jh.tune(model, lambda model: jh.metrics.brier_score(regimes, model.filter(y))).model
    before, after = (jh.metrics.error_rate(new_regimes, m.filter(new_y)) for m in (model, tuned))
    assert after < before - 0.03


class Network(jh.Emission):
    """Each regime's mean is a learned function of the last row."""

    layers: eqx.nn.MLP
    sd: jax.Array = jh.parameter(jh.positive)
    n_regimes, order = 2, 1

    def log_density(self, y, lags, exog):
        return jax.scipy.stats.norm.logpdf(y[0], self.layers(lags[0]), self.sd)


@pytest.mark.slow
def test_a_neural_emission_learns_nonlinear_regimes_through_the_smoother():
    (regimes, noise), y = draw(3, 500), [0.0]
    for regime, shock in zip(regimes[1:], noise[1:], strict=True):
        y.append((1 - 2 * regime) * np.cos(2 * y[-1]) + 0.3 * shock)
    layers = eqx.nn.MLP(1, 2, 16, 1, jnp.tanh, key=jax.random.key(0))
    model, y = jh.HMM(jh.MarkovChain(STICKY), Network(layers, [1.0, 1.0])), np.array(y)
    labels = np.where(np.arange(500) < 60, regimes, -1)
    tuned = jh.tune(model, lambda m: -m.log_likelihood(y, labels=labels), optax.adam(0.03), 400)
    assert_allclose(tuned.model.emission.sd, 0.3, atol=0.05)
    assert jh.metrics.error_rate(regimes, tuned.model.smooth(y)) < 0.05


def test_kernel_bandwidths_can_be_tuned_alone():
    regimes, noise = draw(4, 120)
    y, emission = 1.5 * regimes + noise, jh.Gaussian([0.0, 1.5], sd=[1.0, 1.0])
    model = jh.KernelHMM(emission, "plain", bandwidth=[2.0, 0.2, 1.2], window=64)
    tuned = jh.tune(model, lambda m: -m.log_likelihood(y), optax.adam(0.1), 30, "bandwidth")
    assert tuned.loss < tuned.losses[0] - 1 and np.all(tuned.model.bandwidth > 0)
    jax.tree.map(assert_array_equal, tuned.model.emission, emission)


@pytest.mark.slow
def test_a_gp_is_tuned_through_its_particle_filter_and_gets_a_new_weight_posterior():
    world = ajirak.World.draw(jax.random.key(0), channels=4)
    fitted = jh.fit_gp(*world.training(jax.random.key(1), 2, 60), latent_dim=2, n_features=6).model
    y = world.signals(jax.random.key(2), np.repeat([0, 1, 2], 15))
    spoiled = fitted.observation.replace(noise=fitted.observation.noise * 30)
    model = fitted.replace(observation=spoiled)
    tuned = jh.tune(
        model, lambda m, key: -m.log_likelihood(y, key=key), steps=60, key=jax.random.key(3)
    )
    assert np.mean(tuned.losses[-5:]) < np.mean(tuned.losses[:5]) - 10
    for maps, before in (
        (tuned.model.dynamics, model.dynamics),
        (tuned.model.observation, spoiled),
    ):
        assert np.all(maps.length_scale != before.length_scale)
        assert_array_equal(maps.frequencies, before.frequencies)
        assert maps.is_solved() and not np.allclose(maps.solution.mean, before.solution.mean)
    assert np.all(tuned.model.chain.rho != model.chain.rho)


@pytest.mark.slow
def test_constraints_hold_at_every_step():
    chain = jh.MarkovChain([[0.5, 0.5, 0.0], [0.3, 0.3, 0.4], [0.0, 0.5, 0.5]])
    model = jh.HMM(chain, jh.Gaussian(np.zeros((3, 2)), cov=[np.eye(2)] * 3))
    seen = []

    def loss(model):  # lowest outside every constraint
        transition, cov = model.chain.transition, model.emission.cov
        jax.debug.callback(lambda *arrays: seen.append(arrays), transition, cov)
        return (
            transition[0, 0]
            - transition[0, 2]
            + jnp.sum(cov[:, 0, 0] - cov[:, 0, 1] ** 2 - cov[:, 0, 1])
        )

    jh.tune(model, loss, optax.adam(0.1), 15)
    assert len(seen) == 16 and seen[-1][0][0, 0] < 0.1
    for transition, cov in seen:
        assert_allclose(transition.sum(1), 1, rtol=1e-6)
        assert_array_equal(transition > 0, chain.transition > 0)
        assert np.linalg.eigvalsh(cov).min() > 0


def test_an_optimiser_takes_the_steps_that_it_would_by_itself_on_what_is_trainable():
    tuned = jh.tune(poor(), distance, optax.sgd(0.25), 3, trainable=["emission.mean[0]"])
    assert_allclose(tuned.model.emission.mean, [5 - 6 / 8, 0])
    assert_allclose(tuned.losses, np.array([36, 9, 2.25]) + 25 + 6)
    assert tuned.loss == distance(tuned.model) and tuned.steps == 3
    assert_array_equal(tuned.model.emission.sd, [3, 3])


def test_an_optimiser_with_a_line_search_works_too():
    tuned = jh.tune(poor(), distance, optax.lbfgs(), 5, trainable="emission.mean")
    assert_allclose(tuned.model.emission.mean, 5, rtol=1e-5)


def test_each_step_has_a_new_key():
    def loss(model, key):
        return jax.random.uniform(key) + 0 * distance(model)

    assert len(np.unique(jh.tune(poor(), loss, steps=60, key=jax.random.key(0)).losses)) == 60


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_last_good_model():
    def loss(model):
        return jnp.where(model.emission.mean[1] > 4, np.nan, distance(model))

    with pytest.warns(RuntimeWarning, match="after 3 steps"):
        tuned = jh.tune(poor(), loss, optax.sgd(0.25), 10, "emission.mean")
    assert tuned.failed and tuned.steps == 2 and tuned.model.emission.mean[1] == 3.75
    assert_array_equal(np.isfinite(tuned.losses), np.arange(10) < 3)
    with pytest.warns(RuntimeWarning, match="at the start"):
        tuned = jh.tune(poor(), lambda model: np.nan * distance(model))
    assert_array_equal(tuned.model.emission.mean, poor().emission.mean)


def test_a_second_call_compiles_nothing_unless_the_data_has_changed(caplog):
    data = {"target": 2.0}

    def loss(model):
        return jnp.sum((model.emission.mean - data["target"]) ** 2)

    jh.tune(poor(), loss)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        tuned = jh.tune(poor(2.0), loss)
    assert not any("Compiling" in record.message for record in caplog.records)
    assert_allclose(tuned.model.emission.mean, 2, rtol=1e-5)
    assert tuned.converged
    data["target"] = 3.0
    assert_allclose(jh.tune(poor(), loss).model.emission.mean, 3, rtol=1e-5)


def test_it_runs_inside_a_sweep():
    def experiment(key, target):
        tuned = jh.tune(poor(), lambda model: jnp.sum((model.emission.mean - target) ** 2))
        return {"mean": tuned.model.emission.mean}

    table = jh.sweep(experiment, {"target": [1.0, 7.0]})
    assert_allclose(table["mean"], [[1, 1], [7, 7]], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": 3.0}, "must be a function"),
        ({"loss": lambda model: model.emission.mean}, "one real number"),
        ({"optimizer": "adam"}, "made by optax"),
        ({"steps": 0}, "`steps`"),
        ({"trainable": "emission.sigma"}, "no parameter 'emission.sigma'; it has .*emission.sd"),
        ({"trainable": []}, "nothing to tune"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jh.tune(poor(), **{"loss": distance} | options)


def test_an_optimiser_that_accumulates_gradients_steps_once_in_each_round():
    def tuned(optimizer, steps):
        return jh.tune({"x": jnp.ones(2)}, lambda model: jnp.sum(model["x"] ** 2), optimizer, steps)

    rounds = tuned(optax.MultiSteps(optax.sgd(0.1), 3), 12)
    assert_allclose(rounds.model["x"], 0.8**4, rtol=1e-5)
