"""Time must run forwards, wherever a table shows it."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.blocks import MATRIX

import jaxhmm as jh
from jaxhmm.inputs import series

MODEL = jh.HMM(jh.MarkovChain(MATRIX), jh.Gaussian([0, 1], [1, 0.5]), columns=("y",))
DATES = pd.date_range("2020-12-25", periods=40)
Y = np.random.default_rng(0).normal(size=40)


@pytest.mark.parametrize(
    "index",
    [
        DATES,
        DATES.tz_localize("Asia/Kolkata"),
        DATES.to_period(),
        DATES - DATES[0],
        pd.Index(DATES.date),
        DATES.astype("timestamp[us][pyarrow]"),
        DATES.strftime("%Y-%m-%d"),
        DATES.strftime("%m/%d/%Y"),
        DATES.strftime("%d.%m.%Y %H:%M"),
        pd.Index(range(1980, 2020), name="Year"),
        pd.MultiIndex.from_arrays([["a"] * 40, DATES]),
    ],
    ids=lambda index: str(index[0]),
)
def test_an_index_of_times_that_go_back_is_refused_at_the_first_such_row(index):
    y = pd.Series(Y, index)
    series.read(y)
    for order, row in ((np.arange(40)[::-1], 1), (np.r_[0:20, 21, 20, 22:40], 21)):
        with pytest.raises(jh.InputError, match="time must run forwards") as error:
            series.read(y.iloc[order])
        assert error.value.row == row


@pytest.mark.parametrize(
    "dates", [DATES.to_numpy(), list(DATES.astype(str))], ids=["dates", "text"]
)
@pytest.mark.parametrize("library", [pd, pl])
def test_a_column_of_dates_shows_time_too(library, dates):
    table = library.DataFrame({"date": dates, "due": DATES[::-1].to_numpy(), "y": Y})
    MODEL.filter(table)
    with pytest.raises(jh.InputError, match="sort the rows by 'date'"):
        MODEL.filter(table[["date", "y"]][::-1])


def test_equal_times_missing_times_and_plain_numbers_pass():
    for index in (
        DATES[:20].repeat(2),
        DATES.where(np.arange(40) != 5),
        range(40, 0, -1),
        pd.MultiIndex.from_product([["a", "b"], DATES[:20]]),
    ):
        series.read(pd.Series(Y, index))


@pytest.mark.parametrize(
    "call",
    [
        MODEL.smooth,
        lambda y: MODEL.forecast(y, 3),
        lambda y: MODEL.forecast(y.to_numpy(), 3).to_frame(like=y),
        lambda y: MODEL.filter([y.sort_index(), y]),
        lambda y: MODEL.filter(Y, labels=y * 0),
        jh.fit_hmm,
        lambda y: jh.walk_forward(y, 20, 5),
    ],
)
def test_every_verb_and_fit_refuses_the_newest_date_first(call):
    with pytest.raises(jh.InputError, match=r"Row 1 \(2021-02-01\) of .* time must run forwards"):
        call(pd.Series(Y, DATES[::-1]))
