import numpy as np
import pandas as pd
import pytest
from support.command import jaxhmm, succeeds

import jaxhmm as jh
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.transforms import prepare


@pytest.fixture
def prices():
    prices = np.exp(np.random.default_rng(0).normal(size=(40, 2)).cumsum(axis=0) / 10)
    prices[[0, 17], [1, 0]] = np.nan
    return prices


def test_causal_scaling_matches_an_expanding_window_in_pandas(prices):
    returns = (
        np.log(pd.DataFrame(prices)).apply(lambda column: column.dropna().diff()).reindex(range(40))
    )
    expected = (returns - returns.expanding().mean()) / returns.expanding().std()
    values, _ = prepare(prices, Recipe(transform="log-return", standardize=True), causal=True)
    np.testing.assert_allclose(values, expected, atol=1e-9)


def test_scaling_in_hindsight_keeps_its_digits_at_a_high_level(prices):
    values, _ = prepare(prices + 1e9, Recipe(standardize=True), causal=False)
    frame = pd.DataFrame(prices)
    np.testing.assert_allclose(values, (frame - frame.mean()) / frame.std(), atol=1e-5)


@pytest.mark.parametrize("cut", [1, 2, 17, 18, 39])
def test_stopping_and_carrying_on_changes_nothing(prices, cut):
    recipe = Recipe(transform="diff", standardize=True)
    first, past = prepare(prices[:cut], recipe, causal=True)
    second, _ = prepare(prices[cut:], recipe, past, causal=True)
    np.testing.assert_array_equal(
        np.vstack([first, second]), prepare(prices, recipe, causal=True)[0]
    )


def test_the_return_across_a_holiday_is_kept():
    prices = np.array([[np.nan], [100], [np.nan], [np.nan], [80], [88]])
    values, _ = prepare(prices, Recipe(transform="log-return"), causal=True)
    np.testing.assert_allclose(values[:, 0], [*[np.nan] * 4, np.log(0.8), np.log(1.1)])


@pytest.mark.slow
def test_a_standardised_fit_filters_its_own_file_and_the_rows_after_it_on_one_scale(frame):
    frame[:90].to_csv("first.csv", index=False)
    frame[90:].to_csv("rest.csv", index=False)
    succeeds("fit first.csv -o m --standardize")
    y = (frame.y - frame.y[:90].mean()) / frame.y[:90].std()
    for name, rows in (("first", slice(90)), ("data", slice(120)), ("rest", slice(90, 120))):
        table = jaxhmm(f"filter m {name}.csv").table
        np.testing.assert_allclose(table.p_0, jh.load("m").filter(y[rows].to_numpy()).probs[:, 0])
        assert (table.regime == (frame.truth[rows] == "storm").to_numpy()).mean() > 0.96

    # Another recording is scaled by itself, even if it begins with the same value.
    other = pd.Series(np.r_[frame.y[0], 500 + 100 * frame.y[1:]])
    frame.assign(y=other).to_csv("other.csv", index=False)
    own = ((other - other.expanding().mean()) / other.expanding().std()).fillna(y[0])
    expected = jh.load("m").filter(own.to_numpy()).probs[:, 0]
    np.testing.assert_allclose(jaxhmm("filter m other.csv").table.p_0, expected, atol=1e-9)
