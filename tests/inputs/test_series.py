"""What users pass, and what comes back: arrays, lists, batches, frames and labels."""

import logging

import chex
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import MATRIX

import jaxhmm as jh
from jaxhmm.inputs import series

CHAIN = jh.MarkovChain(MATRIX)
SCALAR = jh.HMM(CHAIN, jh.Gaussian([0, 1], [1, 0.5]))
NAMED = jh.HMM(
    CHAIN,
    jh.Gaussian([[0, 1], [2, -1]], [[1, 1], [0.5, 2]]),
    columns=("a", "b"),
    regime_names=("calm", "wild"),
)
DRIVEN = jh.HMM(
    jh.CovariateChain([[0, -2], [-1, 0]], np.ones((2, 2, 1)) * [[1], [0]]),
    jh.Autoregression([0, 1], [[0.3], [0.1]], [1, 1], exog=[[1], [-1]]),
)
Y = np.array([0.0, 1, 1, np.nan, 0, 1])
WIDE = np.column_stack([Y, Y[::-1]])
DATES = pd.date_range("2020-01-01", periods=6, freq="QS", name="date")


@pytest.mark.parametrize(
    "y",
    [
        Y.tolist(),
        Y[:, None].tolist(),
        Y.astype(np.float16),
        np.ma.masked_equal(np.nan_to_num(Y, nan=9).astype(int), 9),
        pd.Series(Y, DATES),
        pd.Series(Y).astype("Int64"),
        pd.Series([False, True, True, None, False, True], dtype="boolean"),
        pd.Series(Y, dtype=object),
        pl.Series(Y).fill_nan(None),
        pl.DataFrame({"y": Y}),
    ],
    ids=lambda y: type(y).__name__,
)
def test_every_spelling_of_a_series_gives_the_same_answer(y):
    assert_array_equal(SCALAR.filter(y).probs, SCALAR.filter(Y).probs)


@pytest.mark.parametrize("kind", [int, bool, np.uint8])
def test_whole_numbers_are_read_as_floats(kind):
    y = np.nan_to_num(Y)
    assert_array_equal(SCALAR.filter(y.astype(kind)).probs, SCALAR.filter(y).probs)


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_columns_are_picked_by_name_and_the_table_comes_back_in_kind(library):
    table = library.DataFrame({"note": list("uvwxyz"), "b": WIDE[:, 1], "a": WIDE[:, 0]})
    result = NAMED.filter(table)
    assert_array_equal(result.probs, NAMED.filter(WIDE).probs)
    frame = result.to_frame(like=table)
    assert isinstance(frame, library.DataFrame)
    assert list(frame.columns) == ["regime", "p_0", "p_1"]
    assert list(frame["regime"]) == [NAMED.regime_names[k] for k in result.regimes]
    _, probs = NAMED.step(NAMED.init(), {"b": WIDE[0, 1], "a": WIDE[0, 0]})
    assert_allclose(probs, result.probs[0], atol=1e-6)


def test_a_pandas_index_is_kept_and_a_forecast_continues_it():
    y = pd.Series(Y, DATES)
    assert SCALAR.filter(y).to_frame(like=y).index.equals(DATES)
    ahead = SCALAR.forecast(y, 2)
    assert list(ahead.to_frame(like=y).index) == list(pd.to_datetime(["2021-07-01", "2021-10-01"]))
    assert str(ahead.to_frame(like=y.to_period()).index[-1]) == "2021Q4"
    assert list(ahead.to_frame(like=y.set_axis(range(1990, 2020, 5))).index) == [2020, 2025]
    assert ahead.to_frame(like=y.iloc[[0, 1, 3, 4]]).index.name == "step"


@pytest.mark.parametrize(
    "labels",
    [
        ["wild", "", None, np.nan, " calm", ""],
        pd.Series(["wild", None, None, None, "calm", None], dtype="category"),
        pl.Series(["wild", None, None, None, "calm", None]),
        [1, np.nan, np.nan, np.nan, 0, np.nan],
    ],
)
def test_words_and_blanks_are_labels(labels):
    result = NAMED.filter(WIDE, labels=labels)
    assert_array_equal(result.probs, NAMED.filter(WIDE, labels=[1, -1, -1, -1, 0, -1]).probs)
    assert_allclose(np.asarray(result.probs)[[0, 4]], [[0, 1], [1, 0]], atol=1e-6)


def test_new_parameters_do_not_retrace_a_function_of_the_model():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def last_row(model):
        return model.filter(Y).probs[-1]

    other = jh.HMM(jh.MarkovChain([[1, 0], [0.5, 0.5]], [0, 1]), jh.Gaussian([1, 0], [2, 2]))
    for model in (SCALAR.replace(chain=jh.MarkovChain(MATRIX, [0.5, 0.5])), other):
        assert_allclose(last_row(model), model.filter(Y).probs[-1], atol=1e-6)


def test_a_hundred_lengths_compile_at_most_ten_times(caplog):
    model = jh.HMM(jh.MarkovChain(np.full((5, 5), 0.2)), jh.Gaussian(np.arange(5), 1))
    y = np.random.default_rng(0).normal(size=2000)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for length in range(10, 2000, 20):
            assert model.filter(y[:length]).regimes.shape == (length,)
    assert 1 <= sum("Compiling" in record.message for record in caplog.records) <= 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SCALAR.filter([]), "is empty"),
        (lambda: SCALAR.filter(1.0), "a single value"),
        (lambda: SCALAR.filter(np.zeros((4, 6))), r"pass N scalar series as \(N, T, 1\)"),
        (lambda: NAMED.filter(WIDE.T), "pass its transpose"),
        (lambda: SCALAR.filter(["a", "b"]), "regular array of numbers"),
        (lambda: SCALAR.filter([[1, 2], [3]]), "regular array of numbers"),
        (lambda: SCALAR.filter(Y + 1j), "real numbers"),
        (lambda: SCALAR.filter([0, 1, np.inf]), "Row 2 of `y` is infinite"),
        (lambda: SCALAR.filter([Y, WIDE]), "2 columns in series 1, but 1 in series 0"),
        (lambda: SCALAR.filter(pd.DataFrame({"date": DATES})), "Column 'date' of `y` holds"),
        (lambda: NAMED.filter(pd.DataFrame({"a": Y, "c": Y})), "needs the column 'b'"),
        (lambda: NAMED.filter(WIDE, labels=["calm"] * 5 + ["mild"]), "'mild' is none of"),
        (lambda: NAMED.filter(WIDE, labels=[0, 0, 2, 0, 0, 0]), "Row 2 of `labels` is 2"),
        (lambda: NAMED.filter(WIDE, labels=[0.5] * 6), "number regimes from 0"),
        (lambda: SCALAR.filter(Y, labels=[0, 1]), "one row of `labels` for each row"),
        (lambda: SCALAR.filter(pd.Series(Y, DATES), labels=pd.Series([0] * 6)), "indexes"),
        (lambda: SCALAR.filter(Y, exog=Y), "takes no `exog`"),
        (lambda: DRIVEN.filter(Y, exog=Y), "needs `covariates=`"),
        (lambda: DRIVEN.filter(Y, exog=Y, covariates=Y), "Row 3 of `covariates` is missing"),
        (lambda: SCALAR.filter(Y, state=NAMED.init()), "another kind or size"),
        (lambda: SCALAR.step(SCALAR.filter(Y), 1.0), "it is a Posterior"),
        (lambda: SCALAR.step(SCALAR.init(), Y), "one row at a time"),
        (lambda: SCALAR.forecast(Y, 0), "`horizon` must be a whole number"),
        (lambda: SCALAR.filter(Y).to_frame(like=Y[:3]), "`like` has 3 rows"),
    ],
)
def test_bad_input_gets_one_sentence_that_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message) as error:
        call()
    assert ". " not in str(error.value)


def test_padding_wastes_at_most_an_eighth_once_it_is_dear():
    for length in np.random.default_rng(0).integers(1, 10**7, 300).tolist():
        for repeats in (1, 7, series.FIT_REPEATS, 10**6):
            waste = series.bucket(length, repeats) - length
            assert 0 <= waste <= max(length / 8, series.SPARE_ROWS / repeats)
    assert {series.bucket(length, series.FIT_REPEATS) for length in range(520, 760)} == {768}


def test_the_memory_of_a_list_follows_its_rows():
    lengths = [50] * 2000 + [50_000] + [2] * 30_000 + list(range(1, 3000, 7))
    found = series.groups(lengths)
    assert sorted(number for group in found for number in group) == list(range(len(lengths)))
    cells = [len(each) * series.bucket(lengths[each[-1]], len(each)) for each in found]
    assert all(lengths[each[-1]] == max(lengths[n] for n in each) for each in found)
    assert sum(cells) < 1.6 * sum(lengths)
    assert len(found) < 10
