"""A long fit shows that it is working, and can be stopped."""

import io
import sys
import time

import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.backend import progress
from jaxhmm.fitting.search import programs, schedule

Y = 4 * np.repeat([0, 1, 0, 1], 75) + np.random.default_rng(0).normal(size=300)


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def test_the_host_regains_control_between_rounds_and_shows_progress_in_a_notebook(monkeypatch):
    whole, advance, calls = jh.fit_hmm(Y), programs.advance, []
    monkeypatch.setattr(schedule, "CPU_SLICE", 1)
    assert jh.fit_hmm(Y).log_likelihood == whole.log_likelihood

    def interrupted(*given):
        calls.append(advance(*given))
        deadline = time.monotonic() + 30
        while "Fitting" not in output.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    interrupted.prepare = advance.prepare
    monkeypatch.setattr(programs, "advance", interrupted)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", output := Notebook())
    with pytest.raises(KeyboardInterrupt):
        jh.fit_hmm(Y)
    assert not calls[0].done.any()
    assert "Fitting" in output.getvalue()
