"""A stream, or a file fed over several runs, gives what one pass over the whole file gives."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.command import jaxhmm, known_model, succeeds

import jaxhmm as jh
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.saved import SavedModel


@pytest.fixture(params=["dated", "undated", "panel"])
def rows(frame, request):
    """A file's lines, for a model whose transform and scaling both need the earlier rows."""
    frame = frame[:60].assign(y=frame.y.cumsum())
    frame.loc[20, "y"] = np.nan
    sequence = "ticker" if request.param == "panel" else None
    if sequence:
        frame = pd.concat([frame[:30].assign(ticker="A"), frame[15:45].assign(ticker="B")])
        frame = frame.sort_values("date", kind="stable")
    if request.param == "undated":
        frame = frame.drop(columns="date")
    recipe = Recipe(("y",), sequence=sequence, transform="diff", standardize=True)
    SavedModel(known_model(), recipe, "").save(Path("m"))
    frame.to_csv("data.csv", index=False)
    return Path("data.csv").read_text().splitlines(keepends=True)


def assert_like_one_pass(tables, model="m"):
    joined = pd.concat([table for table in tables if len(table)], ignore_index=True)
    pd.testing.assert_frame_equal(joined, jaxhmm(f"filter {model} data.csv").table, atol=1e-10)


def attempt(lines, model="known.model", options=""):
    Path("today.csv").write_text("".join(lines))
    return jaxhmm(f"filter {model} today.csv --state s {options}")


def daily(lines, model="m", options=""):
    return attempt(lines, model, options).table


def test_a_growing_file_counts_no_row_twice(rows):
    assert_like_one_pass([daily(rows[:end]) for end in (10, 10, 11, 22, 61, 61)])


def test_files_of_new_rows_only_carry_on_and_may_be_rerun(rows):
    spans = [(1, 21), (21, 22), (22, 40), (22, 40), (1, 50), (50, 61)]
    assert_like_one_pass([daily([rows[0], *rows[start:end]]) for start, end in spans])


@pytest.mark.parametrize("size", [7, 10_000])
def test_standard_input_in_any_pieces_gives_the_file_s_table(rows, size):
    text = "\ufeffA title\r\n" + "".join(rows).replace("\n", "\r\n").rstrip()
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert_like_one_pass([jaxhmm("filter m -", pieces).table])


def test_ctrl_c_ends_a_stream_quietly_and_keeps_its_state(rows):
    stopped = jaxhmm("filter m - --state s", [*rows[:30], KeyboardInterrupt()])
    assert (stopped.status, "Error" in stopped.err) == (130, False)
    assert_like_one_pass([pd.read_csv(io.StringIO(stopped.out)), daily(rows)])


def test_the_kernel_engine_carries_on_too(frame):
    jh.save("k", jh.KernelHMM(known_model().emission, window=50, columns=("y",)))
    rows = Path("data.csv").read_text().splitlines(keepends=True)
    assert_like_one_pass([daily(rows[:70], "k"), daily(rows, "k")], "k")


def test_each_row_is_answered_before_the_next_is_read(frame):
    answered = []

    def arrivals():
        for line in Path("data.csv").read_text().splitlines(keepends=True)[:5]:
            yield line
            answered.append(sys.stdout.buffer.getvalue().count(b"\n"))

    succeeds("filter known.model -", arrivals())
    assert answered == [0, 2, 3, 4, 5]


def test_bare_numbers_can_be_streamed(frame):
    table = jaxhmm("filter known.model -", [f"{value}\n" for value in frame.y[:5]]).table
    np.testing.assert_allclose(table.p_0, known_model().filter(frame.y[:5].to_numpy()).probs[:, 0])


@pytest.mark.parametrize("bad", ["2001-05-01,oops,calm\n", "2001-04-01,1.0,calm\n"])
def test_a_stream_answers_the_rows_before_a_bad_one(frame, bad):
    lines = Path("data.csv").read_text().splitlines(keepends=True)
    outcome = jaxhmm("filter known.model -", ["".join([*lines[:5], bad, *lines[6:]])])
    assert "line 6, column" in outcome.refusal
    assert len(outcome.out.splitlines()) == 5


def test_the_state_is_not_written_if_the_output_fails(frame):
    outcome = jaxhmm("filter known.model - -o out.csv --state s", ["y\n1.5\n", "oops\n"])
    assert "line 3" in outcome.refusal
    assert sorted(path.name for path in Path().iterdir()) == ["data.csv", "known.model"]


def test_a_state_remembers_how_dates_were_written(frame):
    daily(["date,y\n", "31/03/2024,1.5\n"], "known.model")
    assert daily(["date,y\n", "01/04/2024,2.5\n"], "known.model").date.tolist() == ["2024-04-01"]


def lines_of(values, times=None):
    if times is None:
        return ["y\n", *(f"{value}\n" for value in values)]
    return ["time,y\n", *(f"{time},{value}\n" for time, value in zip(times, values, strict=False))]


def assert_filtered(tables, values):
    found = np.concatenate([table.p_0.to_numpy(float) for table in tables])
    np.testing.assert_allclose(found, known_model().filter(np.array(values, float)).probs[:, 0])


CLOCK = [f"{hour}:00" for hour in range(24)]


def test_a_reading_that_repeats_the_last_one_of_the_history_is_new(frame):
    history = frame.y[:30].tolist()
    tables = [attempt(lines_of(own)).table for own in (history, history[-1:])]
    assert_filtered(tables, history + history[-1:])


@pytest.mark.parametrize("times", [None, CLOCK, range(24)])
@pytest.mark.parametrize("values", [[1.5], [0.0] * 24, [0, 0, 1, 1, 0]])
def test_a_file_that_may_be_a_rerun_or_a_day_like_the_last_is_left_to_the_user(
    frame, values, times
):
    lines = lines_of(values, times)
    first, state = attempt(lines).table, Path("s").read_bytes()
    assert "--rows new" in attempt(lines).refusal
    assert attempt(lines, options="--rows all").table.empty
    assert Path("s").read_bytes() == state
    assert_filtered([first, attempt(lines, options="--rows new").table], values * 2)


def test_a_new_day_of_clock_times_is_new_and_may_grow_or_be_rerun(frame):
    y = frame.y.tolist()
    days = [y[:24], y[24:25], y[24:30], y[24:30], y[24:48], y[47:48], y[48:72]]
    tables = [attempt(lines_of(day, CLOCK)).table for day in days]
    tables.append(jaxhmm("filter known.model - --state s", lines_of(y[72:80], CLOCK)).table)
    assert_filtered(tables, y[:48] + y[47:80])


def test_a_counter_that_starts_again_is_not_taken_for_rows_seen(frame):
    y, count = frame.y.tolist(), range(99)
    tables = [attempt(lines_of(y[:end], count)).table for end in (1, 2, 20, 20)]
    again = lines_of(y[20:50], count)
    assert "--rows new" in attempt(again).refusal
    assert "--rows new" in jaxhmm("filter known.model - --state s", again).refusal
    tables.append(attempt(again, options="--rows new").table)
    tables.append(jaxhmm("filter known.model - --state s", lines_of(y[20:60], count)).table)
    assert_filtered(tables, y[:60])


def test_an_undated_window_that_moves_or_a_revised_history_counts_no_row_twice(frame):
    y = frame.y.tolist()
    tables = [attempt(lines_of(own)).table for own in (y[:30], y[5:35], [9.0, *y[1:40]])]
    revised = lines_of([9.0, *y[1:39], 9.0, *y[40:45]])
    assert "--rows all" in attempt(revised).refusal
    assert_filtered([*tables, attempt(revised, options="--rows all").table], y[:45])


@pytest.mark.parametrize("data", ["data.csv", "-"])
def test_a_rerun_leaves_the_first_run_s_output_whole(frame, data):
    command, text = f"filter known.model {data} --state s -o out.csv", Path("data.csv").read_text()
    succeeds(command, [text])
    assert "out.csv is left as it is" in succeeds(command, [text]).err
    assert len(pd.read_csv("out.csv")) == len(frame)


@pytest.mark.slow
def test_a_forecast_from_a_state_is_that_from_the_history_and_leaves_the_state(rows):
    expected = jaxhmm("forecast m data.csv --horizon 3").table
    daily(rows[:40])
    state = Path("s").read_bytes()
    Path("rest.csv").write_text("".join([rows[0], *rows[40:]]))
    for name in ("rest.csv", "data.csv"):
        found = jaxhmm(f"forecast m --state s {name} --horizon 3").table
        pd.testing.assert_frame_equal(found, expected)
    assert Path("s").read_bytes() == state
    daily(rows)
    pd.testing.assert_frame_equal(jaxhmm("forecast m --state s --horizon 3").table, expected)


@pytest.mark.parametrize("kind", ["dated", "undated", "clock", "digits"])
def test_a_state_of_version_0_1_carries_on(frame, kind):
    folder = Path(__file__).parent / "saved"
    shutil.copy(folder / f"{kind}.state", "s")
    whole = [folder / "model", folder / f"{kind}.csv"]
    assert len(jaxhmm(["forecast", whole[0], "--state", "s", "--horizon", "2"]).table) == 2
    found = jaxhmm(["filter", *whole, "--state", "s"]).table
    np.testing.assert_allclose(found.p_0, jaxhmm(["filter", *whole]).table.p_0[10:])


def test_a_state_of_another_model_or_kind_of_time_is_refused(frame):
    succeeds("filter known.model data.csv --state s")
    jh.save("other.model", known_model().replace(chain=jh.MarkovChain([[0.5, 0.5], [0.5, 0.5]])))
    assert "another model" in jaxhmm("filter other.model data.csv --state s").refusal
    assert "--time" in jaxhmm("filter known.model data.csv --state s --time none").refusal
    assert "not a state" in jaxhmm("filter known.model data.csv --state other.model").refusal
