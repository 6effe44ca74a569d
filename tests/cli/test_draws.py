"""`fit --bayes`, and the other commands on its file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.command import jaxhmm, succeeds

import jaxhmm as jh
from jaxhmm.cli.dataset import draws


@pytest.mark.slow
def test_the_draws_are_saved_and_every_command_averages_over_them(frame, monkeypatch):
    frame.assign(truth=frame.truth.where(frame.index % 10 == 0)).to_csv("some.csv", index=False)
    frame[:50].to_csv("first.csv", index=False)
    fitted = succeeds("fit some.csv -o m --bayes --draws 64 --chains 2 --labels truth")
    assert succeeds("show m").out.endswith(fitted.out)
    assert "`" not in fitted.out
    fit, y = jh.load("m"), frame[["y"]]
    assert (fit.draws.batch_shape, fit.draws.regime_names) == ((128,), ("calm", "storm"))

    smoothed, expected = jaxhmm("smooth m data.csv").table, fit.smooth(y)
    np.testing.assert_allclose(smoothed.p_1, expected.probs[:, 1], atol=1e-12)
    np.testing.assert_allclose(smoothed.high_1, expected.high[:, 1], atol=1e-12)

    monkeypatch.setattr(draws, "ROWS_AT_ONCE", 70)
    average = np.asarray(fit.draws.filter(y).probs).mean(0)[:, 0]
    assert np.abs(average - fit.model.filter(y).probs[:, 0]).max() > 1e-3
    pieces = [jaxhmm(f"filter m {name}.csv --state s").table for name in ("first", "data")]
    streamed = jaxhmm("filter m -", [Path("data.csv").read_text()]).table
    for found in (jaxhmm("filter m data.csv").table, pd.concat(pieces), streamed):
        np.testing.assert_allclose(found.p_0, average, atol=1e-9)

    ahead, expected = jaxhmm("forecast m --state s --horizon 2").table, fit.forecast(2, y)
    np.testing.assert_allclose(ahead.sd_y**2, expected.variance[:, 0])
    accuracy = ((average < 0.5) == (frame.truth == "storm")).mean()
    assert f"Accuracy:     {accuracy:.4f}" in succeeds("score m data.csv").out
    jh.save("middle", fit.model)
    assert "another model" in jaxhmm("filter middle data.csv --state s").refusal
    frame.assign(y=frame.y.mask(frame.index == 100, 1e300)).to_csv("wild.csv", index=False)
    assert "ine 102" in jaxhmm("filter m wild.csv").refusal


@pytest.mark.parametrize(
    ("options", "call", "expected"),
    [
        ("--bayes", "fit_bayes", {"n_regimes": 2}),
        ("--regimes auto --max-regimes 5", "fit_bayes", {"n_regimes": None, "max_regimes": 5}),
        (
            "--regimes auto --labels truth --warmup 0",
            "fit_bayes",
            {"n_regimes": None, "n_warmup": 0},
        ),
        ("--engine gp", "fit_gp", {"n_regimes": None}),
        ("--engine gp --regimes auto", "fit_gp", {"n_regimes": None}),
        ("--regimes 2-3 --criterion cv", "compare_hmms", {"criterion": "cv"}),
        ("--start known.model --starts 4", "fit_hmm", {"n_starts": 4}),
        ("--volatility gjr --max-iter 9", "fit_hmm", {"volatility": "gjr", "max_iter": 9}),
        ("--prior 0 --tol 0", "fit_hmm", {"prior": jh.Prior(0), "tol": 0}),
        ("--stickiness 5", "fit_hmm", {"prior": jh.Prior(stickiness=5)}),
        ("--tied a[0,0],a[1,1] --tied b", "fit_hmm", {"tied": [("a[0,0]", "a[1,1]"), ("b",)]}),
        (
            "--columns y,truth --family Y=gamma",
            "fit_hmm",
            {"family": {"y": "gamma", "truth": "categorical"}},
        ),
    ],
)
def test_the_options_choose_the_fit_and_reach_it(frame, monkeypatch, options, call, expected):
    def record(**arguments):
        assert {name: arguments[name] for name in expected} == expected
        raise ValueError("Reached.")

    monkeypatch.setitem(vars(jh), call, record)
    assert jaxhmm(f"fit data.csv -o m {options}").refusal == "Error: Reached."
