"""The manual's commands, the demo first, run as they are written."""

import re
from pathlib import Path

import pandas as pd
import pytest
from support.command import succeeds

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
def test_the_demo_dates_recessions_and_the_other_commands_carry_on_from_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = "".join(blocks("command-line.md", "sh")).splitlines()
    printed = {line.split()[1]: succeeds(line.split()[1:]).out for line in lines}

    table = pd.read_csv("demo/recessions.csv")
    agreement = ((table.regime == "recession") == table.nber_recession).mean()
    assert agreement > 0.92
    assert f"agrees with the NBER in {agreement:.1%}" in printed["demo"]
    assert Path("demo/recessions.png").read_bytes().startswith(b"\x89PNG")
    exact, kernel, particle = map(float, re.findall(r"^ +([\d.]+)%", printed["demo"], re.MULTILINE))
    assert exact < kernel < 12
    assert particle > 97
    pd.testing.assert_series_equal(pd.read_csv("regimes.csv").p_0, table.p_0, atol=1e-5)
