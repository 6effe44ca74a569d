"""Every chain with every emission, against a sum over all paths of regimes."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.blocks import PAIRS, make, side_inputs
from support.enumeration import all_paths, marginals

import jaxhmm as jh

pytestmark = pytest.mark.usefixtures("float64")
ROWS = 8
# One of each way in which hidden states connect.
GRAPHS = [("markov", "full"), ("covariate", "hamilton"), ("semi_markov", "regression")]


def messy_case(chain, emission):
    """A series with a missing value, a known label and, if there are any, a missing regressor.

    With lags it is the last row's, since the filter need not be exact after one; see test_gaps.
    """
    model = make(chain, emission)
    inputs, rng = side_inputs(model, ROWS), np.random.default_rng(1)
    y = rng.normal(1, 1.5, (ROWS, model.n_channels))
    y = {"poisson": np.round(y**2 * 3), "categorical": np.round(y) % 3}.get(emission, y)
    y[-1 if model.emission.order else 3, 0] = np.nan
    if "exog" in inputs:
        inputs["exog"][6] = np.nan
    return model, y, inputs | {"labels": np.array([-1, -1, -1, -1, 1, -1, -1, -1])}


def up_to(row, y, inputs):
    return y[: row + 1], {role: values[: row + 1] for role, values in inputs.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("chain", "emission"), PAIRS)
def test_smoother_and_predictive_terms_match_a_sum_over_paths(chain, emission):
    model, y, inputs = messy_case(chain, emission)
    paths, mass = all_paths(model, y, **inputs)
    result = model.smooth(y, **inputs)
    assert_allclose(result.probs, marginals(paths, mass), atol=1e-9)
    assert_allclose(result.log_likelihood, np.log(mass.sum()), rtol=1e-9)
    early, given = up_to(4, y, inputs)
    so_far = np.log(all_paths(model, early, **given)[1].sum())
    assert_allclose(np.asarray(result.log_predictive)[:5].sum(), so_far, rtol=1e-9)


@pytest.mark.parametrize(("chain", "emission"), GRAPHS)
def test_filter_step_predicted_and_fixed_lag_match_sums_over_paths(chain, emission):
    model, y, inputs = messy_case(chain, emission)
    filtered, predicted = (
        np.asarray(a) for a in (model.filter(y, **inputs).probs, model.predicted(y, **inputs))
    )
    lagged = model.fixed_lag(2)
    state, lagged_state = model.init(), lagged.init()
    for row in range(ROWS):
        early, given = up_to(row, y, inputs)
        expected = marginals(*all_paths(model, early, **given))
        own = {role: values[row] for role, values in inputs.items()}
        state, stepped = model.step(state, y[row], **own)
        lagged_state, delayed = lagged.step(lagged_state, y[row], **own)
        assert_allclose([filtered[row], stepped], [expected[-1]] * 2, atol=1e-9)
        assert_allclose(delayed, expected[max(row - 2, 0)], atol=1e-9)
        blank = np.vstack([early[:-1], early[-1:] * np.nan])
        given["labels"] = np.append(given["labels"][:-1], -1)
        assert_allclose(predicted[row], marginals(*all_paths(model, blank, **given))[-1], atol=1e-9)


@pytest.mark.parametrize(("chain", "emission"), [*GRAPHS, ("yule_simon", "poisson")])
def test_viterbi_is_the_most_probable_path(chain, emission):
    model, y, inputs = messy_case(chain, emission)
    paths, mass = all_paths(model, y, **inputs)
    found = (paths == np.asarray(model.viterbi(y, **inputs))).all(1)
    assert_allclose(mass[found], [mass.max()], rtol=1e-12)  # rows with no evidence allow ties


@pytest.mark.parametrize(("chain", "emission"), GRAPHS)
def test_pairs_and_drawn_paths_follow_the_posterior_of_paths(chain, emission):
    model, y, inputs = messy_case(chain, emission)
    paths, mass = all_paths(model, y, **inputs)
    hot, law = np.eye(2)[paths], mass / mass.sum()
    assert_allclose(
        model.pairwise(y, **inputs),
        np.einsum("p,pti,ptj->tij", law, hot[:, :-1], hot[:, 1:]),
        atol=1e-9,
    )
    drawn = np.asarray(model.sample_paths(jax.random.key(0), y, 20_000, **inputs))
    counts = np.bincount(drawn @ 2 ** np.arange(ROWS)[::-1], minlength=len(paths))
    assert_allclose(counts / len(drawn), law, atol=0.012)
    assert not counts[law == 0].any()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [([[-200, 0], [0, -1], [0, -1]], -200.155), ([[0, 0], [-60, 0], [0, -100]], -60.211)],
)
def test_a_regime_crushed_by_the_evidence_is_not_floored_or_lost(rows, expected):
    with jax.enable_x64(False):
        model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0, 1]], [1, 0]), jh.Precomputed(2))
        assert_allclose(model.log_likelihood(rows), expected, atol=1e-3)
        assert_allclose(
            jax.jit(lambda model: model.log_likelihood(rows))(model), expected, atol=1e-3
        )
