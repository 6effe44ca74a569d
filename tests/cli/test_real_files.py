"""Each engine, from a published file to its regimes, with nothing stood in."""

import json

import pandas as pd
import pytest
from support.command import jaxhmm, succeeds

pytestmark = pytest.mark.usefixtures("frame")


@pytest.mark.slow
def test_the_federal_funds_rate_gets_stata_s_fit_and_two_engines_agree_on_it(shared_data):
    path = shared_data / "econ" / "fedfunds_const.csv"
    reference = json.loads(path.with_suffix(".json").read_text())["log_likelihood"]
    regimes = {}
    for engine in ("hmm", "kernel"):
        fitted = succeeds(["fit", path, "-o", engine, "--engine", engine, "--switching", "level"])
        assert f"Log-likelihood: {reference:.4f}" in fitted.out
        regimes[engine] = jaxhmm(["filter", engine, path]).table.regime
    assert (regimes["hmm"] == regimes["kernel"]).mean() > 0.9


@pytest.mark.slow
def test_the_gp_engine_counts_the_people_in_a_room_a_month_later(shared_data):
    table = pd.read_csv(shared_data / "labelled" / "room_count.csv")
    for split, rows in table.groupby("split"):
        rows.to_csv(f"{split}.csv", index=False)
    roles = "--sequence sequence --time time --labels label"
    fitted = succeeds(f"fit train.csv -o m --engine gp {roles} --latent-dim 2 --features 0")
    assert "Skipping 'split' (text)." in fitted.err
    truth = table.label[table.split == "test"].to_numpy()
    assert (jaxhmm("filter m test.csv").table.regime == truth).mean() > (truth == 0).mean()
