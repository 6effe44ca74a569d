"""`filter`, `smooth` and `forecast` give the library's numbers, in tables that are safe to open."""

import datetime as dt
import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.command import jaxhmm, known_model, succeeds

import jaxhmm as jh
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.saved import SavedModel
from jaxhmm.cli.dataset.steps import following

pytestmark = pytest.mark.usefixtures("frame")


@pytest.mark.parametrize("verb", ["filter", "smooth"])
def test_a_table_is_the_time_the_regime_and_the_library_s_probabilities(frame, verb):
    table = jaxhmm(f"{verb} known.model data.csv").table
    expected = getattr(known_model(), verb)(frame.y.to_numpy())
    assert list(table) == ["date", "regime", "p_0", "p_1"]
    assert table.date.equals(frame.date)
    np.testing.assert_allclose(table[["p_0", "p_1"]], expected.probs, atol=1e-12)
    np.testing.assert_array_equal(table.regime, expected.regimes)


def test_viterbi_gives_the_likeliest_path(frame):
    frame["y"] = np.random.default_rng(1).normal(1.7, 0.5, len(frame))
    frame.to_csv("data.csv", index=False)
    path = known_model().viterbi(frame.y.to_numpy())
    assert (path != known_model().smooth(frame.y.to_numpy()).regimes).any()
    np.testing.assert_array_equal(
        jaxhmm("smooth known.model data.csv --viterbi").table.regime, path
    )


def test_sequences_start_afresh_and_rows_keep_their_places(frame):
    long = pd.concat([frame.assign(sequence="b"), frame.assign(sequence="a", y=3 - frame.y)])
    long = long.sort_values("date", kind="stable")
    long.to_csv("long.csv", index=False)
    table = jaxhmm("filter known.model long.csv").table
    assert table[["sequence", "date"]].values.tolist() == long[["sequence", "date"]].values.tolist()
    expected = known_model().filter(3 - frame.y.to_numpy()).probs[:, 0]
    np.testing.assert_allclose(table.p_0[table.sequence == "a"], expected, atol=1e-12)


def test_labels_in_the_file_are_not_used_unless_asked_for(frame):
    model = known_model(regime_names=("calm", "storm"))
    SavedModel(model, Recipe(("y",), labels="truth"), "").save(Path("named.model"))
    frame.assign(truth="storm").to_csv("data.csv", index=False)
    assert set(jaxhmm("filter named.model data.csv").table.regime) == {"calm", "storm"}
    assert set(jaxhmm("filter named.model data.csv --labels truth").table.regime) == {"storm"}


def test_every_output_format_holds_the_same_table():
    printed = succeeds("smooth known.model data.csv")
    for name in ("a.csv", "a.tsv", "a.csv.gz", "a.parquet"):
        assert succeeds(f"smooth known.model data.csv -o {name}").out == ""
    assert Path("a.csv").read_text() == printed.out
    assert Path("a.tsv").read_text() == printed.out.replace(",", "\t")
    assert gzip.decompress(Path("a.csv.gz").read_bytes()).decode() == printed.out
    assert pl.read_parquet("a.parquet").write_csv() == printed.out


def test_a_user_s_text_stays_text_in_tables_and_figures(frame):
    names = ("=1+1", 'a"b $\\x$')
    jh.save("odd.model", known_model(columns=("$\\y$",), regime_names=names))
    odd = frame.rename(columns={"y": "$\\y$", "date": "@when"}).assign(sequence="-2+cmd")
    odd.to_csv("odd.csv", index=False)
    table = jaxhmm("filter odd.model odd.csv --sequence sequence --plot odd.png").table
    assert list(table)[:2] == ["sequence", "'@when"]
    assert (set(table.regime), set(table.sequence)) == ({"'=1+1", names[1]}, {"'-2+cmd"})
    succeeds("filter odd.model odd.csv -o odd.parquet")
    assert set(pl.read_parquet("odd.parquet")["regime"]) == set(names)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("filter known.model absent.csv", "no file absent.csv"),
        ("filter absent.model data.csv", "no file absent.model"),
        ("filter data.csv known.model", "not a jaxhmm file"),
        ("filter known.model .", "directory"),
        ("filter known.model data.csv --columns yy", "no column 'yy' (did you mean 'y'?)"),
        ("filter known.model data.csv --columns truth", "line 2, column 'truth'"),
        ("filter known.model data.csv --columns y,truth", "takes 1 column"),
        ("filter known.model data.csv --time y", "as time and as signals"),
        ("filter known.model data.csv -o data.csv", "already in use"),
        ("filter known.model data.csv -o link.csv", "already in use"),
        ("filter known.model data.csv --state known.model", "already in use"),
        ("filter known.model data.csv -o s --state s", "already in use"),
        ("smooth known.model data.csv -o no/out.csv", "no folder no"),
        ("smooth known.model data.csv -o out.xlsx", "not .xlsx"),
        ("smooth known.model data.csv --plot out.txt", ".png"),
        ("forecast known.model data.csv", "--horizon"),
        ("forecast known.model data.csv --horizon 0", "--horizon"),
        ("forecast known.model data.csv --horizon 2 --quantiles 5,95", "between 0 and 1"),
        ("forecast known.model --horizon 2", "Give DATA"),
        ("forecast known.model --horizon 2 --state s", "no file s"),
        ("filter known.model data.csv --rows new", "goes with --state"),
        ("filter known.model data.csv --state s --rows new", "leave out --rows"),
        ("fit data.csv -o data.csv", "already in use"),
        ("fit data.csv -o m --regimes two", "--regimes takes a number"),
        ("fit data.csv -o m --engine hmm --particles 9", "no use for --particles"),
        ("fit data.csv -o m --engine gp --order 1", "no use for --order"),
        ("fit data.csv -o m --transform log-return", "has no logarithm"),
        ("fit data.csv -o m --labels truth --classes calm,gale", "'storm' is not one of"),
        ("fit data.csv -o m --missing n/a", "--missing: invalid float"),
        ("backtest data.csv --regimes 2-3", "look ahead"),
        ("fti", "invalid choice: 'fti'"),
        ("fit data.csv -o m --family normal", "gaussian"),
        ("fit data.csv -o m --regime 3", "arguments: --regime 3"),
    ],
)
def test_bad_input_gets_one_sentence_and_changes_no_file(line, words):
    os.symlink("data.csv", "link.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = jaxhmm(line)
    assert words in outcome.refusal
    assert outcome.out == ""
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_impossible_row_is_named_by_its_line():
    jh.save("counts.model", jh.HMM(known_model().chain, jh.Poisson([1.0, 5.0])))
    Path("counts.csv").write_text("Calls\n\nday,n\n4,1\n3,2\n2,-1\n1,4\n")
    assert "Line 6 (2) of counts.csv" in jaxhmm("filter counts.model counts.csv").refusal


def test_a_forecast_continues_the_dates_and_says_its_units(frame):
    SavedModel(known_model(), Recipe(("y",), transform="diff"), "").save(Path("diff.model"))
    outcome = jaxhmm("forecast diff.model data.csv --horizon 3 --plot fan.png")
    table, expected = outcome.table, known_model().forecast(frame.y.diff().to_numpy(), 3)
    assert table.date.tolist() == ["2011-01-01", "2011-02-01", "2011-03-01"]
    np.testing.assert_allclose(table.mean_y, expected.mean[:, 0])
    np.testing.assert_allclose(
        table[["q05_y", "q95_y"]].T, expected.quantiles([0.05, 0.95])[..., 0]
    )
    assert set(table.units) == {"diff"}
    assert "change in y" in outcome.err
    assert Path("fan.png").read_bytes().startswith(b"\x89PNG")


def test_a_forecast_of_standardised_data_is_in_the_file_s_units(frame):
    SavedModel(known_model(), Recipe(("y",), standardize=True), "").save(Path("z.model"))
    frame.assign(y=500 + 100 * frame.y).to_csv("big.csv", index=False)
    small, big = (
        jaxhmm(f"forecast z.model {name}.csv --horizon 3").table for name in ("data", "big")
    )
    np.testing.assert_allclose(big[["mean_y", "q95_y"]], 500 + 100 * small[["mean_y", "q95_y"]])
    np.testing.assert_allclose(big.sd_y, 100 * small.sd_y)


def test_a_forecast_takes_its_regressors_from_the_rows_after_the_data(frame):
    emission = jh.Autoregression([0.0, 3.0], np.zeros((2, 0)), [1.0, 1.0], exog=[[2.0], [2.0]])
    model = jh.HMM(known_model().chain, emission, columns=("y",), exog_columns=("x",))
    jh.save("x.model", model)
    frame["x"] = np.cos(np.arange(120.0))
    frame[:100].to_csv("data.csv", index=False)
    frame[["date", "x"]].to_csv("future.csv", index=False)
    assert "--future" in jaxhmm("forecast x.model data.csv --horizon 3").refusal
    table = jaxhmm(
        "forecast x.model data.csv --horizon 3 --future future.csv --quantiles none"
    ).table
    np.testing.assert_allclose(table.mean_y, 3 * table.p_1 + 2 * frame.x[100:103].to_numpy())


@pytest.mark.parametrize("frequency", ["D", "B", "W", "MS", "ME", "QS", "QE", "YS"])
def test_regular_dates_continue_as_in_pandas(frequency):
    dates = pd.date_range("2023-10-01", periods=20, freq=frequency).date.tolist()
    assert following(pl.Series(dates[:14]), 6).to_list() == dates[14:]


def test_irregular_times_are_not_continued():
    assert following(pl.Series([dt.date(2024, 1, day) for day in (1, 9, 12)]), 2) is None
    assert following(pl.Series([0.5, 1.0, 1.5]), 2).to_list() == [2.0, 2.5]


@pytest.mark.slow
def test_a_covariate_may_be_missing_only_where_it_drives_no_transition(frame):
    frame["x"] = np.cos(np.arange(120.0))
    frame.assign(x=frame.x.shift(1)).to_csv("lagged.csv", index=False)
    frame.assign(x=frame.x.mask(frame.index == 7)).to_csv("holed.csv", index=False)
    succeeds("fit lagged.csv -o m --covariates x")
    assert len(jaxhmm("filter m lagged.csv").table) == 120
    for command in ("fit holed.csv -o n --covariates x", "filter m holed.csv"):
        assert "Line 9 (2001-08-01), column 'x' of holed.csv" in jaxhmm(command).refusal
