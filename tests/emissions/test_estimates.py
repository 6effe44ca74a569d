"""Fits of the families, against statsmodels, scipy and published maxima."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxhmm as jh
from jaxhmm.emissions.base import Blueprint

pytestmark = pytest.mark.usefixtures("float64")


def is_held(fit):
    return any("weak prior" in str(notice) for notice in fit.notices)


@pytest.mark.slow
def test_a_logistic_fit_of_39000_rows_is_statsmodels():
    rng = np.random.default_rng(0)
    x = rng.normal(0.5, 2, (39_000, 9))
    y = rng.random(len(x)) < special.expit(x @ rng.normal(0, 0.4, 9))
    fit, peer = jh.fit_hmm(2 * y - 1, 1, exog=x), sm.Logit(y, sm.add_constant(x)).fit(disp=0)
    assert fit.model.emission.values == (-1, 1) and not is_held(fit)
    assert_allclose(fit.log_likelihood, peer.llf, rtol=0, atol=1e-4)
    assert_allclose(fit.model.emission.exog[0], peer.params[1:], atol=1e-4)
    assert_allclose(fit.standard_errors.emission.exog[0], peer.bse[1:], rtol=1e-3)
    line = next(line for line in fit.summary().splitlines() if "logit of P(1)" in line)
    assert_allclose(float(line.split()[-2]), peer.params[0], atol=1e-4)


@pytest.mark.slow
def test_one_regime_of_each_family_is_its_peer_s_estimate():
    rng = np.random.default_rng(1)
    x = rng.normal(1, 1, (1000, 1))
    mean, design = np.exp(0.5 + 0.6 * x[:, 0]), sm.add_constant(x)
    spread = rng.negative_binomial(2, 2 / (2 + mean))
    inflated = rng.poisson(mean) * (rng.random(1000) > 0.3)
    symbols = (x * [0, 1, -1] + rng.gumbel(size=(1000, 3))).argmax(1)
    steps, angles = rng.gamma(0.7, 300, 1000), rng.vonmises(3.1, 2, 1000)
    template = jh.ZeroInflated(jh.Poisson([1], [[0]]), [0.5])
    family = ["negative_binomial", template, "categorical", "gamma", "vonmises"]
    y = np.column_stack([spread, inflated, 10 * symbols - 10, steps, angles])
    fit = jh.fit_hmm(y, 1, family=family, exog=x)

    quiet = {"disp": 0, "maxiter": 200}
    counts = sm.NegativeBinomial(spread, design).fit(**quiet)
    zeros = sm.ZeroInflatedPoisson(inflated, design).fit(**quiet)
    choices = sm.MNLogit(symbols, design).fit(**quiet)
    lengths, turns = stats.gamma.fit(steps, floc=0), stats.vonmises.fit(angles, fscale=1)
    rest = stats.gamma.logpdf(steps, *lengths).sum() + stats.vonmises.logpdf(angles, *turns).sum()
    assert_allclose(fit.log_likelihood, counts.llf + zeros.llf + choices.llf + rest, 0, 1e-3)
    parts = fit.model.emission.parts
    assert_allclose(parts[0].size, 1 / counts.params[-1], rtol=1e-2)
    assert_allclose(parts[1].zero, special.expit(zeros.params[0]), atol=1e-3)
    assert_allclose(parts[2].exog[0, 1:, 0], choices.params[1], atol=1e-3)
    assert_allclose([parts[4].concentration[0], parts[4].mean[0]], turns[:2], atol=1e-3)
    assert fit.n_params == 3 + 3 + 4 + 2 + 2 and not is_held(fit)


@pytest.mark.slow
def test_each_channel_counts_only_its_own_symbols():
    rng, regimes = np.random.default_rng(0), np.repeat([0, 1, 0, 1], 100)
    columns = {"flag": ["no", "yes"], "level": [10, 20, 40], "face": range(1, 9)}
    y = pd.DataFrame(
        {
            name: np.array(own)[
                np.where(rng.random(400) < 0.6, -regimes, rng.choice(len(own), 400))
            ]
            for name, own in columns.items()
        }
    )
    fit = jh.fit_hmm(y, 2, family="categorical")
    assert fit.n_params == 2 * (1 + 2 + 7) + 2
    assert np.mean(fit.model.smooth(y).regimes == regimes) > 0.97
    assert all(text in fit.summary() for text in ("P(flag is yes)", "P(level is 40)"))


@pytest.mark.parametrize(
    ("codes", "symbols", "width"),
    [
        ([0, 1, 3], None, 4),
        ([1, 2, 3], ((None, 1, 2, 3),), 4),
        ([-1, 1], ((-1, 1),), 2),
        ([10, 20, 40], ((10, 20, 40),), 3),
    ],
)
def test_codes_that_nearly_fill_a_range_are_their_own_columns(codes, symbols, width):
    asked = Blueprint("categorical", 2, 1, values=lambda: np.c_[codes].astype(float))
    template = jh.Categorical.template(asked)
    assert (template.symbols, template.probs.shape) == (symbols, (2, width))


@pytest.mark.slow
def test_separated_rows_and_a_unit_that_never_fires_are_held():
    x = np.linspace(-1, 1, 200)
    y = np.column_stack([x > 0.2, 0 * x])
    # At a regressor of 0, the unheld maximum has a probability that rounds to 1.
    fit = jh.fit_hmm(y, 1, family=["bernoulli", "poisson"], exog=x - 0.4)
    flag, unit = fit.model.emission.parts
    assert is_held(fit) and fit.converged
    # Half an imaginary row: a third of a row at the mean response, and the rest the sample's own.
    softened = ((200 + 1 / 6) * y[:, 0] + y[:, 0].mean() / 3) / 200.5
    peer = sm.GLM(softened, sm.add_constant(x), sm.families.Binomial()).fit()
    assert_allclose(flag.exog.item(), peer.params[1], rtol=0.01)
    assert 0.03 < 200 * unit.rate.item() < 0.3


def series_of(table, by):
    return [own for _, own in table.groupby(by)]


@pytest.mark.slow
def test_the_elk_reach_the_known_maximum(shared_data):
    tracks = series_of(pd.read_csv(shared_data / "families" / "elk.csv"), "animal")
    y, water = ([own[columns] for own in tracks] for columns in (["step", "angle"], ["water"]))
    family = {"step": "gamma", "angle": "vonmises"}
    fit = jh.fit_hmm(y, 2, family=family, covariates=water, initial="free")
    assert_allclose(fit.log_likelihood, -1887.446, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_three_regimes_predict_the_mouse_s_held_out_choices(shared_data):
    table = pd.read_csv(shared_data / "families" / "choices.csv")
    train, test = (series_of(table[table.split == part], "session") for part in ("train", "test"))
    y, x = [own.choice for own in train], [own.iloc[:, 3:12] for own in train]
    model = jh.fit_hmm(y, 3, exog=x).model
    scores = model.log_likelihood([own.choice for own in test], exog=test)
    assert np.sum(scores) / sum(map(len, test)) > -0.65
