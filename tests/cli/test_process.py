"""What only a real process shows: its imports, its precision, its pipes and its signals."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest
from support.command import jaxhmm, known_model

import jaxhmm as jh
from jaxhmm.cli import app, run

COMMAND = [sys.executable, "-m", "jaxhmm"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def environment(tmp_path_factory):
    own = {name: value for name, value in os.environ.items() if name != "JAX_ENABLE_X64"}
    return own | {"JAXHMM_CACHE": str(tmp_path_factory.getbasetemp() / "cache")}


def test_help_imports_neither_jax_nor_a_table_library(environment):
    command = [sys.executable, "-X", "importtime", "-m", "jaxhmm", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "polars", "matplotlib"}


@pytest.mark.parametrize(
    "name", ["demo", "fit", "show", "filter", "smooth", "forecast", "score", "backtest"]
)
def test_every_command_s_help_has_an_example(name):
    assert f"  jaxhmm {name} " in jaxhmm(f"{name} --help").out.partition("Example")[2]


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_a_live_stream_answers_in_float64_and_ends_quietly(frame, environment, ending):
    expected = jaxhmm("filter known.model data.csv").table.p_0[0]
    header, first, second, *_ = Path("data.csv").read_text().splitlines(keepends=True)
    command = [*COMMAND, "filter", "known.model", "-"]
    with subprocess.Popen(command, text=True, env=environment, **PIPES) as process:
        print(header + first, end="", file=process.stdin, flush=True)
        assert process.stdout.readline() == "date,regime,p_0,p_1\n"
        assert float(process.stdout.readline().split(",")[2]) == pytest.approx(expected, abs=1e-13)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            print(second, end="", file=process.stdin, flush=True)
        assert process.wait(60) == (130 if ending == "interrupt" else 0)
        assert process.stderr.read() == "Columns: time 'date'; signals 'y'.\n"
    assert any(Path(environment["JAXHMM_CACHE"]).iterdir())


ENDLESS_COMMAND = """
import jax, jaxhmm.cli, jaxhmm.cli.app

def invoke(_):
    loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, jax.numpy.cos, x))
    loop(0.0).block_until_ready()
    print(flush=True)
    print(float(loop(1.0)))

jaxhmm.cli.app.invoke = invoke
jaxhmm.cli.main()
"""


def test_ctrl_c_ends_a_compiled_loop_that_would_never_return(environment):
    command = [sys.executable, "-c", ENDLESS_COMMAND]
    with subprocess.Popen(command, text=True, env=environment, **PIPES) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (130, "")
        finally:
            process.kill()


SETTINGS = """
import os, jaxhmm.cli, jaxhmm.cli.app as app

invoke = app.invoke
app.invoke = lambda arguments: (invoke(arguments), print(os.environ.get("XLA_FLAGS")))
jaxhmm.cli.main()
"""


@pytest.mark.slow
def test_output_is_utf_8_and_the_compiler_s_flags_are_left_alone(frame, environment):
    jh.save("m", known_model(columns=("ΔT",)))
    Path("d.csv").write_text("ΔT\n1.5\n", "utf-8")
    environment = environment | {"PYTHONIOENCODING": "cp1252"}
    environment.pop("XLA_FLAGS", None)

    def printed(*arguments):
        command = [sys.executable, "-c", SETTINGS, *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)

    assert "signals 'ΔT'" in printed("show", "m").stdout
    assert "no column 'ΔX'" in printed("filter", "m", "d.csv", "--columns", "ΔX").stderr
    assert printed("filter", "m", "d.csv").stdout.endswith("\nNone\n")


def test_xla_s_want_of_memory_is_one_sentence(monkeypatch):
    monkeypatch.setattr(app, "invoke", lambda _: jax.numpy.zeros(2**50, "int8").block_until_ready())
    assert "not enough memory" in jaxhmm("demo").refusal


@pytest.mark.parametrize(("platform", "status"), [("win32", 0), ("linux", 2)])
def test_a_closed_pipe_as_windows_reports_it_is_no_error(monkeypatch, platform, status):
    monkeypatch.setattr(
        app, "invoke", mock.Mock(side_effect=OSError(errno.EINVAL, "Invalid argument"))
    )
    with mock.patch.object(sys, "platform", platform):
        assert run(["demo"]) == status
