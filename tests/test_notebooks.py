"""Run every notebook's code, and check what it found and that its figures are stored."""

import json
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
CLAIMS = {
    "recessions": lambda errors, **_: errors["hindsight"] < errors["real time"] < 0.15,
    "indicators": lambda brier, **_: brier["real time"] < brier["never calling a recession"],
    "vasilyev": lambda errors, **_: errors["likelihood"][0] < errors["plain"][0] < 0.3,
    "elk": lambda accuracy, **_: accuracy > 0.9,
    "value_at_risk": lambda scores, **_: (
        scores.kupiec["model"] > 0.05 > scores.kupiec["historical"]
    ),
    "ajirak": lambda accuracies, **_: min(accuracies) > 0.95,
    "tuning": lambda before, after, errors, stays, **_: (
        after < before - 0.05 and stays[np.argmin(errors.mean(1))] in (0.95, 0.98, 0.99)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*CLAIMS, *(p.stem for p in FOLDER.glob("*.ipynb"))}))
def test_a_notebook_runs_and_its_claim_holds(name, monkeypatch, request):
    if name == "indicators":
        request.getfixturevalue("shared_data")
        monkeypatch.chdir(FOLDER)
    path = FOLDER / f"{name}.ipynb"
    matplotlib.use("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    cells = json.loads(path.read_text("utf-8"))["cells"]
    cells = [cell for cell in cells if cell["cell_type"] == "code"]
    namespace = {}
    for cell in cells:
        exec(compile("".join(cell["source"]), path.name, "exec"), namespace)
    assert CLAIMS[name](**namespace)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output.get("name") == "stderr" for output in outputs)
