"""Families, priors and volatility, through every command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.command import jaxhmm, known_model, succeeds

import jaxhmm as jh

pytestmark = pytest.mark.usefixtures("frame")


def with_emission(emission, *columns, **names):
    return jh.HMM(known_model().chain, emission, columns=columns, **names)


def walks(rows=120):
    random, far = np.random.default_rng(0), np.arange(rows) // 15 % 2
    step = random.gamma(2, 0.2 + 2 * far) * (np.arange(rows) % 40 != 7)
    table = {"step": step, "angle": random.vonmises(3 - 3 * far, 2), "truth": far}
    return pd.DataFrame(table | {"food": np.where(random.uniform(size=rows) < 0.3, "bark", "hay")})


def walker():
    step = jh.ZeroInflated(jh.Gamma([0.4, 4.4], [0.3, 3.0]), [0.03, 0.02])
    parts = [step, jh.VonMises([3.0, 0.0], [2.0, 2.0]), jh.Categorical([[0.3, 0.7], [0.4, 0.6]])]
    alphabets = (None, None, ("bark", "hay"))
    return with_emission(jh.Product(parts), "step", "angle", "food", alphabets=alphabets)


def garch():
    return with_emission(jh.Garch(omega=[0.1, 0.5], alpha=[0.1, 0.1], beta=[0.7, 0.8]), "step")


@pytest.mark.slow
@pytest.mark.parametrize("make", [walker, garch])
def test_every_command_gives_the_library_s_answer_for_a_model_of_any_family(make):
    model, table = make(), walks()
    jh.save("m", model)
    table.to_csv("all.csv", index=False)
    table[:60].to_csv("first.csv", index=False)
    y = table[list(model.columns)]
    expected = model.filter(y).probs[:, 0]
    assert "'step'" in succeeds("show m").out
    pieces = [jaxhmm(f"filter m {name}.csv --state s").table for name in ("first", "all")]
    np.testing.assert_allclose(pd.concat(pieces).p_0, expected, atol=1e-9)
    streamed = jaxhmm("filter m -", [Path("first.csv").read_text()]).table
    np.testing.assert_allclose(streamed.p_0, expected[:60], atol=1e-9)
    smoothed = jaxhmm("smooth m all.csv --plot s.png").table
    np.testing.assert_allclose(smoothed.p_0, model.smooth(y).probs[:, 0], atol=1e-9)
    assert "on 120 labelled rows" in succeeds("score m all.csv --labels truth").out
    ahead = jaxhmm("forecast m all.csv --horizon 2 --shortfall --plot f.png").table
    np.testing.assert_allclose(ahead.mean_step, model.forecast(y, 2).mean[:, 0])
    pd.testing.assert_frame_equal(
        jaxhmm("forecast m --state s --horizon 2 --shortfall").table, ahead
    )
    assert (ahead.es05_step < ahead.q05_step).all()
    assert not {"es05_angle", "mean_food"} & set(ahead)


def test_a_value_outside_the_support_is_refused_by_line_and_column():
    table = walks()
    table.loc[70, "step"] = -2
    table.to_csv("bad.csv", index=False)
    jh.save("m", walker())
    for line in (
        "fit bad.csv -o new --family STEP=gamma,angle=vonmises",
        "filter m bad.csv",
        "smooth m bad.csv",
        "forecast m bad.csv --horizon 2",
    ):
        assert "Line 72, column 'step' of bad.csv is -2, which is not" in jaxhmm(line).refusal
    changes = jaxhmm("fit bad.csv -o new --family step=gamma --transform diff").refusal
    assert "column 'step' of bad.csv (after --transform diff) is -" in changes
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("fit --family gama", "one of gaussian, student"),
        ("fit --family step=gamma,step=gaussian", "each column once"),
        ("fit --family step=gamma,angle", "each column once"),
        ("fit --family stop=gamma", "no column 'stop' (did you mean 'step'?)"),
        ("fit --family step=gamma --columns step,angle", "needs one for 'angle'"),
        ("fit --family step=gamma --columns angle", "but the signals are 'angle'"),
        ("fit --family step=gamma,angle=vonmises --each", "name one --family"),
        ("fit --family angle=vonmises --standardize", "--standardize needs a family"),
        ("fit --family food=gamma", "'food' of w.csv holds words"),
        ("fit --family skew-student", "--family skew_student needs an option such as --volatility"),
        ("fit --volatility garch --covariance full", "--covariance full has no meaning"),
        ("fit --prior -1", "--prior must be a number of at least 0"),
        ("fit --stickiness nan", "--stickiness must be"),
        ("fit --tol inf", "--tol must be"),
        ("fit --tied nothing,else", "nothing"),
        ("fit --tied ,", "--tied takes entries"),
        ("fit --tied emission.sd[0] --columns step", "--tied chain.transition[0,0],chain"),
        ("fit --criterion cv", "--criterion picks from a range"),
        ("fit --engine gp --prior 1", "no use for --prior"),
        ("fit --engine kernel --volatility gjr", "no use for --volatility"),
        ("fit --engine gp --bayes", "no use for --bayes"),
        ("fit --engine kernel --regimes auto", "no use for --regimes auto"),
        ("fit --engine gp --regimes auto --labels truth", "counts the --labels"),
        ("fit --draws 100", "--draws goes with --bayes"),
        ("fit --bayes --max-regimes 5", "--max-regimes goes with --regimes auto"),
        ("fit --bayes --regimes 2-3", "--bayes cannot go with a range"),
        ("fit --regimes auto --each", "--regimes auto cannot go with --each"),
        ("fit --regimes auto --start known.model", "leave out --regimes auto"),
        ("fit --bayes --prior 0", "--prior needs a strength above 0"),
        ("backtest --regimes auto", "would look ahead"),
        ("backtest --shortfall --quantiles none", "give --quantiles a level"),
        ("backtest --columns food --quantiles 0.1", "--quantiles needs a signal of numbers"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(line, words):
    walks().to_csv("w.csv", index=False)
    assert words in jaxhmm(f"{line} w.csv -o out").refusal
    assert not Path("out").exists()


@pytest.mark.slow
def test_shortfalls_and_running_sums_are_those_of_a_normal_in_the_file_s_units(frame, monkeypatch):
    model = jh.HMM(jh.MarkovChain([[1.0]]), jh.Gaussian([0.0], [1.0]))
    monkeypatch.setitem(vars(jh), "fit_hmm", lambda **_: jh.Fit(model, 0.0, True))
    succeeds("fit data.csv -o m --standardize")
    table = jaxhmm(
        "forecast m data.csv --horizon 4 --cumulative --shortfall --quantiles .025"
    ).table
    mean, sd = frame.y.mean() * table.step, frame.y.std() * np.sqrt(table.step)
    z = stats.norm.ppf(0.025)
    expected = [mean, sd, mean + z * sd, mean - sd * stats.norm.pdf(z) / 0.025]
    np.testing.assert_allclose(
        table[["mean_y", "sd_y", "q2.5_y", "es2.5_y"]].T, expected, atol=0.12
    )
    assert set(table.units) == {"cumulative level"}


@pytest.mark.slow
def test_the_elk_reach_the_published_maximum(shared_data):
    options = "--family step=gamma,angle=vonmises --covariates water --initial free"
    line = ["fit", shared_data / "families/elk.csv", "-o", "m", "--plot", "m.png"]
    assert "Log-likelihood: -1887.44" in succeeds([*line, *options.split()]).out


@pytest.mark.slow
def test_the_response_times_reach_the_published_maximum(shared_data):
    options = "--columns rt,corr --sequence block --initial free"
    line = ["fit", shared_data / "families/speed.csv", "-o", "m", *options.split()]
    assert "Log-likelihood: -296.107" in succeeds(line).out
