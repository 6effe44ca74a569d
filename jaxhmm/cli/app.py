"""The commands and their help. Each imports what it needs only once it runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from jaxhmm import __version__
from jaxhmm.cli.options import (
    BayesOptions,
    DataPath,
    DurationOptions,
    FigurePath,
    HMMOptions,
    InputOptions,
    KalmanOptions,
    KernelOptions,
    LabelColumn,
    Levels,
    ModelPath,
    NewRows,
    ParticleOptions,
    Seed,
    Shortfall,
    SourceOptions,
    TablePath,
)
from jaxhmm.cli.parsing import Flag, run_command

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
    *, out: Annotated[Path, Flag("For the table and figure.", "DIR")] = Path("jaxhmm-demo")
) -> None:
    """Date US recessions from GDP growth, then run an example from each paper.

    Example:
      jaxhmm demo --out results
    """
    from jaxhmm.cli.commands import demo

    demo.run(out)


def fit(
    data: DataPath,
    *,
    output: Annotated[Path, Flag("The model file to write.", "MODEL", short="-o")],
    engine: Annotated[
        Literal["hmm", "kalman", "kernel", "gp"] | None,
        Flag("Default: hmm or, with --labels, the best on held-out rows."),
    ] = None,
    source: SourceOptions,
    labels: LabelColumn = None,
    classes: Annotated[str | None, Flag("The labels, in order. Default: sorted.", "A,B")] = None,
    ordinal: Annotated[bool, Flag("Allow transitions between neighbouring classes only.")] = False,
    inputs: InputOptions,
    shape: HMMOptions,
    criterion: Annotated[
        Literal["bic", "aic", "cv"] | None,
        Flag("What picks from a range; cv is the likelihood of held-out rows. Default: bic."),
    ] = None,
    sampling: BayesOptions,
    durations: DurationOptions,
    kalman: KalmanOptions,
    kernel: KernelOptions,
    particle: ParticleOptions,
    plot: FigurePath = None,
    seed: Seed = None,
) -> None:
    """Fit a model to a file, print its summary and save it.

    Examples:
      jaxhmm fit rates.csv -o rates.model --regimes 2-4 --order 1
      jaxhmm fit prices.xlsx -o close.model --columns Close --transform log-return
      jaxhmm fit sensors.csv -o room.model --labels label --sequence day
      jaxhmm fit elk.csv -o elk.model --family step=gamma,angle=vonmises --covariates water
      jaxhmm fit rates.csv -o rates.model --regimes auto
      jaxhmm fit levels.csv -o cycle.model --engine kalman --structure factor --transform log-return
      jaxhmm fit longer.csv -o new.model --start rates.model
    """
    from jaxhmm.cli.commands import fit as fitting

    method = fitting.FitRequest(
        engine, shape, sampling, durations, kalman, kernel, particle, criterion, ordinal, seed
    )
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
    state: Annotated[Path | None, Flag("Carry on from this file, and update it.", "FILE")] = None,
    rows: NewRows = None,
    source: SourceOptions,
    labels: LabelColumn = None,
    seed: Seed = None,
) -> None:
    """Give each row's regime from the rows up to it, as it could be known at the time.

    Examples:
      jaxhmm filter rates.model rates.csv -o regimes.csv
      jaxhmm filter rates.model rates.csv --state rates.state    (new rows only)
      tail -n +1 -f sensors.csv | jaxhmm filter room.model -     (as rows arrive)
    """
    from jaxhmm.cli.commands import filter

    filter.run(model, data, output, plot, state, rows, source, labels, seed)


def smooth(
    model: ModelPath,
    data: DataPath,
    *,
    output: TablePath = None,
    plot: FigurePath = None,
    viterbi: Annotated[bool, Flag("Make `regime` the likeliest whole path (hmm engine).")] = False,
    source: SourceOptions,
    labels: LabelColumn = None,
    seed: Seed = None,
) -> None:
    """Give each row's regime in hindsight, from the whole series.

    Example:
      jaxhmm smooth rates.model rates.csv -o regimes.parquet --plot regimes.png
    """
    from jaxhmm.cli.commands import smooth as smoothing

    smoothing.run(model, data, output, plot, viterbi, source, labels, seed)


def forecast(
    model: ModelPath,
    data: Annotated[
        Path | None, Flag("As for `filter`; with --state, any new rows.", "DATA")
    ] = None,
    *,
    horizon: Annotated[int, Flag("How many rows ahead.", "H", most=100_000)],
    output: TablePath = None,
    plot: FigurePath = None,
    quantiles: Levels = None,
    shortfall: Shortfall = False,
    cumulative: Annotated[bool, Flag("Forecast the running sums of the rows ahead.")] = False,
    future: Annotated[
        Path | None, Flag("The coming rows of any exog and covariates.", "FILE")
    ] = None,
    state: Annotated[
        Path | None, Flag("Start from `filter`'s state, which is not changed.", "FILE")
    ] = None,
    rows: NewRows = None,
    source: SourceOptions,
    seed: Seed = None,
) -> None:
    """Forecast the regimes and the signals after the file's last row.

    Examples:
      jaxhmm forecast rates.model rates.csv --horizon 8 --plot fan.png
      jaxhmm forecast rates.model --state rates.state --horizon 8
    """
    from jaxhmm.cli.commands import forecast as forecasting
    from jaxhmm.cli.commands.predictive import Summaries

    wanted = Summaries.of(quantiles, shortfall, cumulative)
    forecasting.run(model, data, horizon, output, plot, wanted, future, state, rows, source, seed)


def score(
    model: ModelPath,
    data: DataPath,
    *,
    labels: LabelColumn = None,
    smooth: Annotated[bool, Flag("Score the smoother instead of the filter.")] = False,
    source: SourceOptions,
    seed: Seed = None,
) -> None:
    """Compare a model's regimes with known labels: accuracy, confusion and delay.

    Example:
      jaxhmm score room.model january.csv --labels label
    """
    from jaxhmm.cli.commands import score as scoring

    scoring.run(model, data, labels, smooth, source, seed)


def backtest(
    data: DataPath,
    *,
    output: TablePath = None,
    plot: FigurePath = None,
    min_train: Annotated[
        int | None,
        Flag("Rows before the first fit. Default: 500, or half.", "N"),
    ] = None,
    refit_every: Annotated[int, Flag("Rows between fits. Default: 20.", "N")] = 20,
    window: Annotated[int | None, Flag("Fit on only this many latest rows.", "N")] = None,
    quantiles: Levels = None,
    shortfall: Shortfall = False,
    source: SourceOptions,
    inputs: InputOptions,
    shape: HMMOptions,
    seed: Seed = None,
) -> None:
    """Refit as time passes, so that not even the parameters see a later row.

    Examples:
      jaxhmm backtest gdp.csv --transform log-return --min-train 80 --refit-every 4
      jaxhmm backtest returns.csv --volatility gjr --quantiles 0.01,0.05 -o risk.csv
    """
    from jaxhmm.cli.commands import backtest as backtesting
    from jaxhmm.cli.commands.predictive import Summaries

    wanted = Summaries.of(quantiles, shortfall)
    schedule = {"min_train": min_train, "refit_every": refit_every, "window": window}
    backtesting.run(data, output, plot, schedule, wanted, source, inputs, shape, seed)
