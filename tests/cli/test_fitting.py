"""`fit`, `show`, `score` and `backtest`.

Every new kind of fit takes seconds to compile, and the library tests its own fits. So where the
question is only what the library is asked, a stand-in records the call.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.command import jaxhmm, known_model, simulated, succeeds

import jaxhmm as jh
from jaxhmm.cli.commands.shapes import with_durations
from jaxhmm.cli.dataset.saved import stack
from jaxhmm.cli.options import DurationOptions
from jaxhmm.fitting.hmm.compare import Comparison

pytestmark = pytest.mark.usefixtures("frame")


class Fits(jh.Fit):
    def __getitem__(self, at):
        return jh.Fit(self.model.member(at), 0.0, True)


@pytest.fixture
def calls(monkeypatch):
    """The library's fits, replaced. Separate fits get the means 0 and 3, then 10 and 13."""
    calls = []

    def stand_in(name):
        def fit(**arguments):
            calls.append({"call": name} | arguments)
            if not arguments.get("pool", True):
                means = [jh.Gaussian([low, low + 3], [1.0, 0.7]) for low in (0.0, 10.0)]
                return Fits(stack([known_model().replace(emission=e) for e in means]), 0.0, True)
            return jh.Fit(known_model(), 0.0, True)

        return fit

    for name in ("fit_hmm", "fit_labelled"):
        monkeypatch.setitem(vars(jh), name, stand_in(name))
    return calls


def test_a_messy_file_gives_the_library_s_fit_of_the_clean_numbers(frame):
    messy = frame[::-1].rename(columns={"y": " Y "})[["truth", " Y ", "date"]]
    Path("messy.csv").write_text("My data\n" + messy.to_csv(sep=";", decimal=","))
    fitted = succeeds("fit messy.csv -o m --plot checks.png")
    expected = jh.fit_hmm(frame.y.to_numpy())
    assert "Columns: time 'date'; signals 'Y'." in fitted.err
    assert f"{float(expected.log_likelihood):.4f}" in fitted.out
    assert succeeds("show m").out.endswith(fitted.out)
    np.testing.assert_allclose(jh.load("m").emission.mean, expected.model.emission.mean)
    assert jaxhmm("smooth m data.csv").table.regime.tolist() == (frame.truth == "storm").tolist()
    assert Path("checks.png").stat().st_size > 10_000


def test_a_transform_is_remembered_and_the_kernel_engine_takes_the_hmm_s_emission(frame):
    frame.assign(y=np.exp(frame.y.cumsum())).to_csv("prices.csv", index=False)
    succeeds("fit prices.csv -o m --transform log-return --engine kernel --window 50")
    model, returns = jh.load("m"), np.r_[np.nan, frame.y[1:]]
    np.testing.assert_allclose(
        model.emission.mean, jh.fit_hmm(returns).model.emission.mean, atol=1e-5
    )
    assert (type(model), model.window) == (jh.KernelHMM, 50)
    np.testing.assert_allclose(
        jaxhmm("filter m prices.csv").table.p_0, model.filter(returns).probs[:, 0], atol=1e-9
    )


@pytest.mark.slow
def test_the_gp_engine_learns_words_and_gives_them_back(frame):
    frame["z"] = simulated(seed=1).y
    frame.to_csv("data.csv", index=False)
    succeeds(
        "fit data.csv -o m --engine gp --labels truth --latent-dim 1 --features 0 --particles 20"
    )
    table = jaxhmm("filter m data.csv --state s").table
    assert (table.regime == frame.truth).mean() > 0.9
    expected = jh.load("m").filter(frame[["y", "z"]]).novelty
    np.testing.assert_allclose(table.novelty, expected, atol=1e-9)
    assert list(jaxhmm("filter m data.csv --state s").table) == list(table)  # with no rows


def test_options_reach_the_library_under_its_names(frame, calls):
    frame.assign(x=np.sin(range(120)), w=np.cos(range(120))).to_csv("data.csv", index=False)
    succeeds(
        "fit data.csv -o m --regimes 3 --order 0 --family student --switching level,ar --starts 5 "
        "--exog x --covariates w --fixed emission.dof=4,chain.transition[0,1]=0.5 --sort-by level"
    )
    (call,) = calls
    assert [call.pop(role).columns for role in ("y", "exog", "covariates")] == [["y"], ["x"], ["w"]]
    assert call == {
        **{"call": "fit_hmm", "n_regimes": 3, "order": 0, "family": "student", "n_starts": 5},
        **{"switching": ("level", "ar"), "sort_by": "level", "pool": True, "key": None},
        "fixed": {"emission.dof": 4, "chain.transition[0,1]": 0.5},
    }


def test_a_range_keeps_the_lowest_bic(frame, monkeypatch):
    def compare(y, n_regimes, order=(0,), **_):
        fit = jh.fit_hmm(y)
        worse = {"log_likelihood": fit.log_likelihood - 50, "model": known_model()}
        fits = {(k, order[0]): fit.replace(**worse) for k in n_regimes}
        return Comparison(fits | {(3, order[0]): fit}, {})

    monkeypatch.setitem(vars(jh), "compare_hmms", compare)
    table = succeeds("fit data.csv -o m --regimes 2-4").out.splitlines()[1:4]
    assert [(line.split()[0], "lowest" in line) for line in table] == [("2", 0), ("3", 1), ("4", 0)]
    np.testing.assert_allclose(jh.load("m").emission.mean, jh.fit_hmm(frame.y).model.emission.mean)


def test_labels_alone_choose_among_engines_and_come_back_as_words(frame, calls):
    succeeds("fit data.csv -o m --labels truth --classes storm,calm --ordinal")
    assert (calls[0]["call"], calls[0]["ordinal"]) == ("fit_labelled", True)
    np.testing.assert_array_equal(calls[0]["labels"], frame.truth == "calm")
    assert "p_0 'storm', p_1 'calm'" in succeeds("show m").out
    succeeds("fit data.csv -o m --labels truth --order 1")
    assert calls[1]["call"] == "fit_hmm"


def test_a_refit_keeps_the_columns_the_transform_and_what_switches(frame, calls):
    frame.assign(other=np.sin(range(120))).to_csv("data.csv", index=False)
    succeeds("fit data.csv -o first --columns y --transform diff --switching level")
    succeeds("fit data.csv -o second --start first")
    assert calls[1]["switching"] == ("level",)
    assert calls[1]["y"].equals(calls[0]["y"])
    np.testing.assert_array_equal(calls[1]["start"].emission.mean, [0, 3])


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize("each", ["column", "sequence"])
def test_each_series_meets_its_own_model_in_any_order(frame, each):
    wide = pd.DataFrame({"date": frame.date, "a": frame.y, "b": frame.y + 10})
    table = wide if each == "column" else wide.melt("date", var_name="sequence", value_name="y")
    table.to_csv("data.csv", index=False)
    table.iloc[::-1, ::-1].sort_values("date", kind="stable").to_csv("other.csv", index=False)
    succeeds("fit data.csv -o m --each")
    found = jaxhmm("filter m other.csv").table.pivot(index="date", columns=each, values="p_0")
    expected = known_model().filter(frame.y.to_numpy()).probs[:, :1]
    np.testing.assert_allclose(found, np.repeat(expected, 2, axis=1), atol=1e-9)


def test_a_table_of_durations_starts_as_the_markov_chain_that_it_came_from():
    chain = with_durations(known_model(), DurationOptions("table", 3)).chain
    np.testing.assert_allclose(chain.durations, [[0.1, 0.09, 0.81], [0.2, 0.16, 0.64]])
    np.testing.assert_allclose(chain.tail, [0.9, 0.8])


def test_a_score_matches_a_count_by_hand():
    # Regime 1 is "boom", which sorts first; the model sees the first switch two rows late.
    y, truth = [-5] * 6 + [4] * 3 + [-5] * 3, ["calm"] * 4 + ["boom"] * 5 + ["calm"] * 2 + [""]
    pd.DataFrame({"y": y, "truth": truth}).to_csv("hand.csv", index=False)
    printed = " ".join(succeeds("score known.model hand.csv --labels truth").out.split())
    assert "(0 is 'calm', 1 is 'boom')" in printed
    assert f"Accuracy: {9 / 11:.4f} on 11 labelled rows" in printed
    assert "Delay: 1.00 rows on average, over 2 switches False alarms: 0" in printed
    assert printed.endswith("boom calm boom 3 2 calm 0 6")


def test_a_model_that_learned_its_labels_is_not_relabelled():
    jh.save("named.model", known_model(regime_names=("storm", "calm")))
    assert "Accuracy:     0.0" in succeeds("score named.model data.csv --labels truth").out


@pytest.mark.slow
def test_a_backtest_gives_each_row_only_what_it_could_know(frame):
    frame.assign(y=np.where(frame.index < 90, frame.y, frame.y + 2)).to_csv(
        "later.csv", index=False
    )
    line = "backtest {}.csv --standardize --refit-every 30"
    one, other = (jaxhmm(line.format(name)).table for name in ("data", "later"))
    values = ["mean_y", "sd_y", "q05_y", "q95_y"]
    assert list(one) == ["date", "regime", "p_0", "p_1", *values, "fitted_at", "log_predictive"]
    assert (one.count()[1:] == 60).all()
    assert (one[:90].equals(other[:90]), one[values][:91].equals(other[values][:91])) == (1, 1)
    assert not one[values].equals(other[values])


def test_a_backtest_s_scores_are_those_of_its_table_in_the_file_s_units(frame):
    options = "--refit-every 30 --quantiles 0.2,0.9 --shortfall"
    lines = succeeds(f"backtest data.csv -o t.csv --standardize {options}").out.splitlines()
    table, y = pd.read_csv("t.csv")[60:], frame.y[60:]
    live = jh.walk_forward(frame.y, 60, 30).forecast
    np.testing.assert_allclose(table.q20_y, live.quantiles(0.2)[60:, 0], atol=1e-3)
    assert (table.es20_y < table.q20_y).all()
    assert lines[0].startswith(f"Log score: {table.log_predictive.mean():.4f}")
    sides = (0.2, table.q20_y, y < table.q20_y, 0.2), (0.9, table.q90_y, y > table.q90_y, 0.1)
    for line, (level, quantile, breached, rate) in zip(lines[2:], sides, strict=True):
        loss, n = np.maximum(level * (y - quantile), (level - 1) * (y - quantile)), breached.sum()
        ratio = stats.binom.logpmf(n, 60, n / 60) - stats.binom.logpmf(n, 60, rate)
        expected = [level, loss.mean(), 60, n, 60 * rate, stats.chi2.sf(2 * ratio, 1)]
        np.testing.assert_allclose(list(map(float, line.split()[1:7])), expected, atol=6e-4)
    ratios = np.maximum(table.q20_y - y, 0) / (0.2 * (table.q20_y - table.es20_y))
    p_value = stats.norm.sf(np.log(ratios.mean()) * ratios.mean() / ratios.sem())
    assert lines[1].endswith("Shortfall p") and lines[3].endswith("-")
    assert float(lines[2].split()[-1]) == pytest.approx(p_value, abs=6e-4)


def test_a_code_for_missing_is_pointed_out_and_then_remembered(frame, calls):
    gaps = frame.index.isin([5, 50])
    frame.assign(y=(frame.y + 9).mask(gaps, -200)).to_csv("coded.csv", index=False)
    frame.assign(y=(frame.y + 9).mask(gaps)).to_csv("blank.csv", index=False)
    assert "pass --missing -200." in succeeds("fit coded.csv -o m").err
    assert succeeds("fit coded.csv -o m --missing -200").err.endswith(
        "120 rows; missing values: 2.\n"
    )
    np.testing.assert_array_equal(calls[1]["y"]["y"].is_nan(), gaps)
    blank = succeeds("filter m blank.csv").out
    assert succeeds("filter m coded.csv").out == blank
    assert succeeds("filter m coded.csv --missing -999").out != blank


@pytest.mark.usefixtures("calls")
def test_a_slip_in_a_sequence_s_name_shows_in_the_count_of_rows(frame):
    frame.assign(subject=["Anne"] + ["Ann"] * 119).to_csv("data.csv", index=False)
    said = succeeds("fit data.csv -o m").err
    assert "120 rows in 2 sequences, of which the shortest, 'Anne', has 1." in said


@pytest.mark.slow
def test_words_are_symbols_and_keep_their_meaning_in_a_file_that_lacks_some(frame):
    random = np.random.default_rng(0)
    words = np.where(
        frame.truth == "calm",
        *(random.choice(own, 120) for own in (["sun", "mist"], ["rain", "hail"])),
    )
    table = pd.DataFrame({"date": frame.date, "sky": words})
    table.loc[5, "sky"] = None
    table.to_csv("sky.csv", index=False)
    succeeds("fit sky.csv -o m --family categorical")
    found = jaxhmm("smooth m sky.csv").table
    assert abs((found.regime == (frame.truth == "calm")).mean() - 0.5) > 0.48
    np.testing.assert_allclose(found.p_0, jh.load("m").smooth(table[["sky"]]).probs[:, 0])
    table[20:21].to_csv("one.csv", index=False)
    assert jaxhmm("filter m one.csv").table.regime[0] == found.regime[20]
    assert "mean_sky" not in jaxhmm("forecast m sky.csv --horizon 2").table
    table[["sky"]].to_csv("bare.csv", index=False)
    lines = Path("bare.csv").read_text().splitlines(keepends=True)
    streamed = jaxhmm("filter m -", lines).table.p_0
    np.testing.assert_allclose(streamed, jaxhmm("filter m sky.csv").table.p_0, rtol=1e-10)
    table.assign(sky="snow").to_csv("snow.csv", index=False)
    assert (
        "line 2, column 'sky': 'snow' is not one of 'hail'" in jaxhmm("filter m snow.csv").refusal
    )
