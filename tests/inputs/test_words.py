"""Channels of words are read as codes, each with its own alphabet."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import MATRIX

import jaxhmm as jh
from jaxhmm.inputs import series

SKY = ["sun", "rain", None, " sun", "fog", ""]
SIZE = [1.0, 0, 2, np.nan, 1, 0]
CODES = np.column_stack([[2, 1, np.nan, 2, 0, np.nan], SIZE])
ALPHABETS = (("fog", "rain", "sun"), None)
PROBS = [[[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]], [[0.5, 0.4, 0.1], [0.1, 0.2, 0.7]]]
MODEL = jh.HMM(
    jh.MarkovChain(MATRIX), jh.Categorical(PROBS), columns=("sky", "size"), alphabets=ALPHABETS
)
TABLE = pd.DataFrame({"sky": SKY, "size": SIZE}, pd.date_range("2020-01-01", periods=6))


@pytest.mark.parametrize(
    "y",
    [
        TABLE,
        TABLE.astype({"sky": "category"}),
        TABLE.astype(object),
        TABLE.convert_dtypes(),
        TABLE.convert_dtypes().to_numpy(),
        TABLE.to_numpy(),
        TABLE.to_numpy().astype(str),
        TABLE.to_numpy().tolist(),
        TABLE.convert_dtypes().to_numpy().tolist(),
        pl.DataFrame({"sky": SKY, "size": SIZE}),
        pl.DataFrame({"sky": SKY, "size": SIZE}).cast({"sky": pl.Categorical}),
    ],
    ids=lambda y: type(y).__name__,
)
def test_every_spelling_of_words_gives_the_same_codes(y):
    data = series.read(y)
    assert data.names.alphabets == ALPHABETS
    assert_array_equal(data.parts[0].y, CODES)
    assert_array_equal(MODEL.filter(y).probs, MODEL.filter(CODES).probs)


def test_an_alphabet_is_learnt_from_all_series_and_keeps_a_declared_order():
    data = series.read([np.array(["b", "c"]), np.array(["a", "c", "b"])])
    assert data.names.alphabets == (("a", "b", "c"),)
    assert [part.y[:, 0].tolist() for part in data.parts] == [[1, 2], [0, 2, 1]]
    order = ["low", "mid", "unseen", "high"]
    for ordered in (
        pd.Series(pd.Categorical(["high", "low", "mid"], order, ordered=True)),
        pl.Series(["high", "low", "mid"], dtype=pl.Enum(order)),
    ):
        assert series.read(ordered).names.alphabets == (("low", "mid", "high"),)


@pytest.mark.parametrize("y", [pd.Categorical(SKY), TABLE["sky"].values, [*SKY[:5], pd.NA]])
def test_the_values_of_a_pandas_column_are_a_series(y):
    assert_array_equal(series.read(y).parts[0].y, CODES[:, :1])


def test_a_word_that_looks_like_a_number_is_not_taken_for_a_code():
    names = series.read(pd.Series(["1", "2", "3+"], dtype="category")).names
    for y in (["2", "1"], np.array(["2", "1"]), pl.Series(["2", "1"])):
        assert series.read(y, names=names, learn=False).parts[0].y.tolist() == [[1], [0]]
    assert series.read_row("2", None, None, None, names).y == 1


def test_numbers_written_as_text_stay_numbers():
    data = series.read(pd.Series(["1.5", None, "2"]))
    assert data.names.alphabets is None
    assert_array_equal(data.parts[0].y[:, 0], [1.5, np.nan, 2])


@pytest.mark.parametrize(
    "row", [["sun", 1], {"size": 1, "sky": "sun"}, TABLE.iloc[0], TABLE.iloc[:1], [2, 1]]
)
def test_a_stream_takes_words(row):
    assert_allclose(MODEL.step(MODEL.init(), row)[1], MODEL.filter(CODES).probs[0], atol=1e-6)


def test_a_saved_model_remembers_its_words(tmp_path):
    jh.save(tmp_path / "model", MODEL)
    assert jh.load(tmp_path / "model").alphabets == ALPHABETS


def test_an_unknown_word_is_refused_with_its_series_row_and_column():
    with pytest.raises(jh.InputError, match=r"\(2020-01-05\).* is 'hail', which is none") as error:
        MODEL.filter([TABLE, TABLE.replace("fog", "hail")])
    assert (error.value.series, error.value.row, error.value.column) == (1, 4, "sky")
    batch = np.stack([TABLE.to_numpy(), TABLE.replace("rain", "hail").to_numpy()])
    with pytest.raises(jh.InputError, match="Row 1, column 'sky' of `y` in series 1"):
        MODEL.filter(batch)
    with pytest.raises(jh.InputError, match="Column 'sky' of `row` is 'hail'"):
        MODEL.step(MODEL.init(), ["hail", 1])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["1.5", "n/a", "2"], "Row 1 of `y` is 'n/a', but other rows hold numbers"),
        ([1.5, ".", 2], "Row 1 of `y` is '.', but other rows hold numbers"),
        (["2020-01-01", "2020-01-01", "2020-01-02"], "which is a time"),
        (["1999Q1", "1999Q2"], "which is a time"),
        ([f"id{number}" for number in range(50)], "one of 50 words that seldom recur"),
        ([object(), object()], "neither a number nor a word"),
    ],
)
def test_text_that_is_no_category_is_refused(column, message):
    with pytest.raises(jh.InputError, match=message):
        series.read(pd.Series(column, dtype=object))


def test_words_are_refused_where_they_cannot_be_modelled():
    with pytest.raises(jh.InputError, match="'sun', but this model takes a regular array"):
        series.read(TABLE, words=False)
    with pytest.raises(jh.InputError, match="Column 'sky' of `exog` holds"):
        series.read(TABLE["size"], exog=TABLE[["sky"]])
    with pytest.raises(jh.InputError, match="`alphabets` must hold, for each of 2"):
        jh.HMM(MODEL.chain, MODEL.emission, alphabets=("fog", "rain"))
