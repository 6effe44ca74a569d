"""Rows are ordered only by a column that was understood as time, and gaps in it are not hidden."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.command import jaxhmm, known_model, succeeds

from jaxhmm.cli.dataset.loading import data_to_fit
from jaxhmm.cli.options import InputOptions, SourceOptions

pytestmark = pytest.mark.usefixtures("frame")

MONTHS = pd.date_range("2015-01-01", periods=40, freq="MS")
DAYS = pd.date_range("2022-12-20", periods=70)
WORKING_DAYS = pd.bdate_range("2001-08-01", periods=60)
HOURS = pd.date_range("2024-01-01", periods=60, freq="h")


def write(times, name="time", path="times.csv"):
    """`y` is the same for the same row, wherever the row is."""
    times = pd.Series(times)
    table = pd.DataFrame({name: times, "y": np.sin(times.index.to_numpy() ** 2.0) + 1.5})
    table.to_csv(path, index=False)
    return table


def read(**options):
    return data_to_fit(Path("times.csv"), SourceOptions(**options), InputOptions())


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("name", ["date", "month", "time", "", "when"])
@pytest.mark.parametrize(
    ("times", "form"),
    [
        *((MONTHS, form) for form in ("%m.%Y", "%Y%m", "%Y%b", "%B %Y", "%m/%Y", "%y-%m-%d")),
        *((DAYS, form) for form in ("%d%m%Y", "%m%d%Y", "%Y%m%d", "%y-%m-%d", "%y/%m/%d")),
        *((DAYS, form) for form in ("%d-%m-%y", "%m/%d/%y", "%d.%m.%y", "%d %b %y")),
        (MONTHS[::3], "Q%q %Y"),
        (pd.date_range("2020-11-02", periods=20, freq="7D"), "%G-W%V"),
    ],
)
def test_dates_in_any_form_and_under_any_name_give_time_order(times, form, name, step):
    cells = pd.Series([day.strftime(form.replace("%q", str(day.quarter))) for day in times])
    table = write(cells[::step], name).sort_index()
    data = read()
    assert data.recipe.signals == ("y",)
    np.testing.assert_array_equal(data.times, times)
    np.testing.assert_allclose(data.series[0].values[:, 0], table.y)


@pytest.mark.parametrize(
    ("name", "times", "spelling"),
    [
        ("time", MONTHS, "%m.%y"),
        ("month", MONTHS[:14], "%m.%y"),
        ("t", MONTHS, "%m%y"),
        ("time", DAYS, "%d%m%y"),
        ("Monat", MONTHS, "%m. Monat %Y"),
        ("period", MONTHS, "P%m/%y"),
        ("date", DAYS, "%j of %Y"),
        ("date", HOURS, "%a %b %d %H:%M:%S %Y"),
        ("stamp", HOURS, "%Y-%m-%d %Hh"),
        ("date", DAYS[12:40], "%y-%m-%d"),
    ],
)
def test_a_time_that_cannot_be_read_is_refused_until_its_format_is_given(name, times, spelling):
    write(times.strftime(spelling), name)
    if name == "t":  # a name that a measurement may have too
        assert "--time-format" in jaxhmm("filter known.model times.csv --time t").refusal
    else:
        assert "--time-format" in jaxhmm("filter known.model times.csv").refusal
    data = read(time_format=spelling)
    assert data.recipe.signals == ("y",)
    np.testing.assert_array_equal(data.times, times)


def test_shuffled_dates_that_may_begin_with_the_year_are_refused():
    write(pd.Series(MONTHS.strftime("%y-%m-%d")).sample(frac=1, random_state=0), "date")
    assert "the year first or last" in jaxhmm("filter known.model times.csv").refusal


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("time", np.arange(50) / 10),
        ("year", np.arange(1970, 2020)),
        ("time", 17 * 10**8 + np.arange(50) ** 4),
    ],
)
def test_shuffled_counters_years_and_seconds_are_sorted(name, numbers):
    write(pd.Series(numbers).sample(frac=1, random_state=0), name)
    np.testing.assert_array_equal(read().times, numbers)


def test_other_numbers_are_sorted_once_they_are_declared_numbers():
    write(pd.Series(2 ** np.arange(12)).sample(frac=1, random_state=0))
    assert "--time-format number" in jaxhmm("filter known.model times.csv").refusal
    np.testing.assert_array_equal(read(time_format="number").times, 2 ** np.arange(12))


@pytest.mark.parametrize(
    "values", [101_201 + np.arange(30) ** 2 % 23, 1.18 + np.arange(30) ** 2 / 1e4 % 0.03]
)
def test_measurements_that_resemble_dates_stay_signals(values):
    write([f"{value:.4f}".removesuffix(".0000") for value in values], "level")
    assert read().recipe.signals == ("level", "y")


@pytest.mark.slow
def test_a_model_remembers_the_format_and_still_reads_plain_dates():
    write(MONTHS.strftime("%m%y"))
    write(MONTHS, path="plain.csv")
    succeeds("fit times.csv -o m --time-format %m%y")
    assert succeeds("filter m times.csv").out == succeeds("filter m plain.csv").out


@pytest.mark.parametrize("form", ["%Q", "%d", "%H", "%Y%", "%S", "year"])
def test_a_format_that_reads_nothing_is_refused(form):
    assert "--time-format" in jaxhmm(f"filter known.model data.csv --time-format {form}").refusal


GAPPED = {
    "hours": (HOURS, range(10, 58)),
    "working days": (WORKING_DAYS, range(20, 35)),
    "months": (MONTHS, range(7, 20)),
    "month ends": (MONTHS + pd.offsets.MonthEnd(), range(7, 20)),
    "numbers": (np.arange(60) / 10, range(30, 40)),
}


@pytest.mark.parametrize("command", ["filter", "smooth"])
@pytest.mark.parametrize(("times", "absent"), GAPPED.values(), ids=GAPPED)
def test_a_gap_is_pointed_out_and_may_be_filled_with_empty_rows(times, absent, command):
    table = write(times)
    table.drop(absent).to_csv("times.csv", index=False)
    said = succeeds(f"{command} known.model times.csv").err
    assert f"gap of {len(absent) + 1} times the usual step" in said
    assert f"before line {absent[0] + 2} " in said
    filled = jaxhmm(f"{command} known.model times.csv --fill-gaps")
    y = table.y.mask(table.index.isin(absent)).to_numpy()
    expected = np.delete(getattr(known_model(), command)(y).probs[:, 0], absent)
    np.testing.assert_allclose(filled.table.p_0, expected, atol=1e-12)
    assert "gap" not in filled.err


@pytest.mark.parametrize(
    "times",
    [
        WORKING_DAYS.delete([24, 29, 30, 31, 32]),
        WORKING_DAYS.delete([24]) + pd.Timedelta(hours=16),
        pd.bdate_range("2024-01-01", periods=40, freq="C", weekmask="Sun Mon Tue Wed Thu"),
        MONTHS,
        HOURS + pd.to_timedelta(np.arange(60) ** 2 % 7, "min"),
    ],
)
def test_weekends_holidays_and_jitter_are_no_gaps(times):
    write(times)
    plain = succeeds("filter known.model times.csv")
    assert "gap" not in plain.err
    assert succeeds("filter known.model times.csv --fill-gaps").out == plain.out


def test_a_model_remembers_to_fill_gaps_even_between_daily_runs():
    table = write(pd.date_range("2024-01-01", periods=120, freq="h")).drop(range(60, 70))
    table.assign(y=table.y + 3 * (table.index // 20 % 2)).to_csv("times.csv", index=False)
    succeeds("fit times.csv -o m --fill-gaps")
    header, *lines = Path("times.csv").read_text().splitlines(keepends=True)
    tables = []
    for part in (lines[:1], lines[1:60], lines[60:61], lines[61:]):
        Path("today.csv").write_text("".join([header, *part]))
        tables.append(jaxhmm("filter m today.csv --state s").table)
    np.testing.assert_allclose(pd.concat(tables).p_0, jaxhmm("filter m times.csv").table.p_0)
    assert len(jaxhmm("smooth m times.csv --plot a.png").table) == 110


def test_gaps_cannot_be_filled_without_a_time_or_without_end():
    assert "needs a time" in jaxhmm("filter known.model data.csv --fill-gaps --time none").refusal
    write([0, 1, 2, 3, 10**12])
    assert "before line 6" in jaxhmm("filter known.model times.csv --fill-gaps").refusal
