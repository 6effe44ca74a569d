import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.models_exact import series
from support.models_labelled import COV, MEAN, blend

import jaxhmm as jh
from jaxhmm.inputs.series import Rows


@jax.jit
def table_of(emission, y):
    return emission.log_evidence(Rows(y), emission.blank_history())[0]


def densities(y, t):
    """Row t's density in each regime under the blend's two laws, by SciPy; `None` without lags."""
    seen = ~np.isnan(y[t])
    cov = COV[:, seen][:, :, seen]
    still = [stats.multivariate_normal(MEAN[k, seen], cov[k]).pdf(y[t, seen]) for k in range(2)]
    if t == 0 or np.isnan(y[t - 1]).any():
        return None, np.array(still)
    mean = (MEAN / 2 + np.outer([0.5, 0.3], y[t - 1]))[:, seen]
    moving = [stats.multivariate_t(mean[k], cov[k], df=5).pdf(y[t, seen]) for k in range(2)]
    return np.array(moving), np.array(still)


def test_table_is_the_weighted_vote_of_the_parts_that_have_their_lags():
    emission, y = blend(), series(2)
    first, last = (np.exp(table_of(emission.parts[j], y)) for j in (0, 3))
    weights, powers, shares = jax.device_get((emission.weights, emission.powers, emission.shares))
    expected = np.zeros((len(y), 2))
    for t in np.flatnonzero(~np.isnan(y).all(axis=1)):
        moving, still = densities(y, t)
        votes = zip((first[t], moving, still, last[t]), weights, powers, strict=True)
        pooled = sum(w * e**p / (shares @ e**p) for e, w, p in votes if e is not None) ** 1.4
        density = shares @ (still if moving is None else moving)
        expected[t] = np.log(pooled / (shares @ pooled) * density)
    assert_allclose(table_of(emission, y), expected, atol=2e-5)


def test_a_blend_of_one_emission_is_that_emission():
    alone = jh.Gaussian([0.0, 1.0, 3.0], sd=[1.0, 0.5, 2.0])
    emission = jh.Blend((alone,), (alone,), [1.0], [1.0], [0.2, 0.3, 0.5])
    y = series(1)
    expected = np.nan_to_num(stats.norm([0, 1, 3], [1, 0.5, 2]).logpdf(y))
    assert_allclose(table_of(emission, y), expected, atol=2e-5)


def test_a_sure_part_cannot_overrule_the_rest():
    sure, fair = jh.Gaussian([0.0, 1.0], sd=1e-3), jh.Gaussian([1.0, 0.0], sd=0.2)
    emission = jh.Blend((sure, fair), (fair,), [0.2, 0.8], [1.0, 1.0], [0.5, 0.5])
    probs = jax.nn.softmax(table_of(emission, np.ones((1, 1))))
    assert_allclose(probs, [[0.8, 0.2]], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parts": ()}, "one or more emissions"),
        ({"parts": (jh.Gaussian([0, 1, 2], sd=1.0),)}, "same regimes and channels"),
        ({"laws": (jh.Autoregression([0, 1], [[0.1], [0.2]], sd=1.0),)}, "must need no lags"),
        ({"weights": [0.5, 0.5]}, "one for each part"),
        ({"shares": [1.0, 0.0]}, "`shares` must be positive"),
    ],
)
def test_a_wrong_blend_is_refused(change, message):
    one = (jh.Gaussian([0, 1], sd=1.0),)
    fields = {"parts": one, "laws": one, "weights": [1], "powers": [1], "shares": [0.5, 0.5]}
    with pytest.raises(ValueError, match=message):
        jh.Blend(**fields | change)
