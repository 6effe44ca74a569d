import numpy as np
import pandas as pd
import pytest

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
