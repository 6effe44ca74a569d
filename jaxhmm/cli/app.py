"""The commands and their help. Each imports what it needs only once it runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from jaxhmm import __version__
from jaxhmm.cli.options import (
    DataPath,
    Durations,
    FigurePath,
    Inputs,
    Kernel,
    Labels,
    ModelPath,
    Particle,
    Seed,
    Shape,
    Source,
    TablePath,
)
from jaxhmm.cli.parsing import Option, run_command
from jaxhmm.cli.process.effort import compile_for_one_pass, compile_quickly

ABOUT = """Which hidden regime is a time series in, now and in the past, and what comes next?

Examples:
  jaxhmm demo
  jaxhmm fit rates.csv -o rates.model --order 1
  jaxhmm smooth rates.model rates.csv -o regimes.csv --plot regimes.png
  jaxhmm fit --help
"""


def invoke(arguments: Sequence[str]) -> None:
    commands = (demo, fit, show, filter_, smooth, forecast, score, backtest)
    run_command({own.__name__.rstrip("_"): own for own in commands}, ABOUT, __version__, arguments)


def demo(
    *, out: Annotated[Path, Option("For the table and figure.", "DIR")] = Path("jaxhmm-demo")
) -> None:
    """Date US recessions from GDP growth, then run an example from each paper.

    Example:
      jaxhmm demo --out results
    """
    compile_quickly()
    from jaxhmm.cli.commands import demo

    demo.run(out)


def fit(
    data: DataPath,
    *,
    output: Annotated[Path, Option("The model file to write.", "MODEL", short="-o")],
    engine: Annotated[
        Literal["hmm", "kernel", "gp"] | None,
        Option("Default: hmm or, with --labels, the best on held-out rows."),
    ] = None,
    source: Source,
    labels: Labels = None,
    classes: Annotated[str | None, Option("The labels, in order. Default: sorted.", "A,B")] = None,
    ordinal: Annotated[bool, Option("Allow moves between neighbouring classes only.")] = False,
    inputs: Inputs,
    shape: Shape,
    durations: Durations,
    kernel: Kernel,
    particle: Particle,
    plot: FigurePath = None,
    seed: Seed = None,
) -> None:
    """Fit a model to a file, print its summary and save it.

    Examples:
      jaxhmm fit rates.csv -o rates.model --regimes 2-4 --order 1
      jaxhmm fit prices.xlsx -o close.model --columns Close --transform log-return
      jaxhmm fit sensors.csv -o room.model --labels label --sequence day
      jaxhmm fit longer.csv -o new.model --start rates.model
    """
    from jaxhmm.cli.commands import fit as fitting

    method = fitting.Method(engine, shape, durations, kernel, particle, ordinal, seed)
    fitting.run(data, output, plot, source, inputs, labels, classes, method)


def show(model: ModelPath) -> None:
    """Print a model's columns and summary.

    Example:
      jaxhmm show rates.model
    """
    from jaxhmm.cli.dataset.saved import load_model

    print(load_model(model).describe())


def filter_(
    model: ModelPath,
    data: DataPath,
    *,
    output: TablePath = None,
    plot: FigurePath = None,
    state: Annotated[Path | None, Option("Carry on from this file, and update it.", "FILE")] = None,
    source: Source,
    labels: Labels = None,
    seed: Seed = None,
) -> None:
    """Give each row's regime from the rows up to it, as it could be known at the time.

    Examples:
      jaxhmm filter rates.model rates.csv -o regimes.csv
      jaxhmm filter rates.model rates.csv --state rates.state    (new rows only)
      tail -n +1 -f sensors.csv | jaxhmm filter room.model -     (as rows arrive)
    """
    from jaxhmm.cli.commands import filter

    compile_for_one_pass(model)
    filter.run(model, data, output, plot, state, source, labels, seed)


def smooth(
    model: ModelPath,
    data: DataPath,
    *,
    output: TablePath = None,
    plot: FigurePath = None,
    viterbi: Annotated[
        bool, Option("Make `regime` the likeliest whole path (hmm engine).")
    ] = False,
    source: Source,
    labels: Labels = None,
    seed: Seed = None,
) -> None:
    """Give each row's regime in hindsight, from the whole series.

    Example:
      jaxhmm smooth rates.model rates.csv -o regimes.parquet --plot regimes.png
    """
    from jaxhmm.cli.commands import smooth as smoothing

    compile_for_one_pass(model)
    smoothing.run(model, data, output, plot, viterbi, source, labels, seed)


def forecast(
    model: ModelPath,
    data: DataPath,
    *,
    horizon: Annotated[int, Option("How many rows ahead.", "H", most=100_000)],
    output: TablePath = None,
    plot: FigurePath = None,
    quantiles: Annotated[str, Option("Levels, or none. Default: 0.05,0.95.", "A,B")] = "0.05,0.95",
    future: Annotated[
        Path | None, Option("The coming rows of any exog and covariates.", "FILE")
    ] = None,
    source: Source,
    seed: Seed = None,
) -> None:
    """Forecast the regimes and the signals after the file's last row.

    Example:
      jaxhmm forecast rates.model rates.csv --horizon 8 --plot fan.png
    """
    from jaxhmm.cli.commands import forecast as forecasting

    compile_for_one_pass(model)
    forecasting.run(model, data, horizon, output, plot, quantiles, future, source, seed)


def score(
    model: ModelPath,
    data: DataPath,
    *,
    labels: Labels = None,
    smooth: Annotated[bool, Option("Score the smoother instead of the filter.")] = False,
    source: Source,
    seed: Seed = None,
) -> None:
    """Compare a model's regimes with known labels: accuracy, confusion and delay.

    Example:
      jaxhmm score room.model january.csv --labels label
    """
    from jaxhmm.cli.commands import score as scoring

    compile_for_one_pass(model)
    scoring.run(model, data, labels, smooth, source, seed)


def backtest(
    data: DataPath,
    *,
    output: TablePath = None,
    plot: FigurePath = None,
    min_train: Annotated[
        int | None,
        Option("Rows before the first fit. Default: 500, or half.", "N"),
    ] = None,
    refit_every: Annotated[int, Option("Rows between fits. Default: 20.", "N")] = 20,
    window: Annotated[int | None, Option("Fit on only this many latest rows.", "N")] = None,
    source: Source,
    inputs: Inputs,
    shape: Shape,
    seed: Seed = None,
) -> None:
    """Refit as time passes, so that not even the parameters see a later row.

    Example:
      jaxhmm backtest gdp.csv --transform log-return --min-train 80 --refit-every 4
    """
    from jaxhmm.cli.commands import backtest as backtesting

    schedule = {"min_train": min_train, "refit_every": refit_every, "window": window}
    backtesting.run(data, output, plot, schedule, source, inputs, shape, seed)
