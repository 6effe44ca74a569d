"""The commands' options, in groups that several commands can share."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from jaxhmm.cli.parsing import Flag
from jaxhmm.emissions.registry import family_names

_column = partial(Flag, panel="columns (found from the file unless given)")
_file = partial(Flag, panel="reading the file")
_hmm = partial(Flag, panel="the hmm engine, and the kernel engine's emission")
_bayes = partial(Flag, panel="drawing from the posterior, with the hmm engine")
_kernel = partial(Flag, panel="the kernel engine")
_kalman = partial(Flag, panel="the kalman engine, which also takes --order and --latent-dim")
_gp = partial(Flag, panel="the gp engine")

DataPath = Annotated[Path, Flag("CSV, TSV, .gz, Parquet or xlsx; - is standard input.", "DATA")]
ModelPath = Annotated[Path, Flag("A file from `jaxhmm fit`.", "MODEL")]
TablePath = Annotated[
    Path | None,
    Flag("A .csv, .tsv, .csv.gz or .parquet file; else CSV is printed.", "TABLE", short="-o"),
]
FigurePath = Annotated[Path | None, Flag("A .png, .svg or .pdf to draw.", "FIGURE")]
LabelColumn = Annotated[
    str | None, _column("Known regimes: numbers or words, blank if unknown.", "COL")
]
NewRows = Annotated[
    Literal["new", "all"] | None,
    Flag("With --state and no dates: every row is new, or the file has all rows so far."),
]
Levels = Annotated[str | None, Flag("Levels, or none. Default: 0.05,0.95.", "A,B")]
Shortfall = Annotated[bool, Flag("Also give the mean below each quantile.")]
Seed = Annotated[int | None, Flag("Seed for random numbers.", "N", least=0, most=2**32 - 1)]


@dataclass(frozen=True)
class SourceOptions:
    """How to read a file, and where in it the series are."""

    columns: Annotated[str | None, _column("The signals to model.", "A,B")] = None
    time: Annotated[str | None, _column("The time; several, as in date,hour; or none.", "COL")] = (
        None
    )
    sequence: Annotated[str | None, _column("Which series a row belongs to; or none.", "COL")] = (
        None
    )
    dates: Annotated[
        Literal["day-first", "month-first"] | None, _file("How to read 01/02/2024.")
    ] = None
    time_format: Annotated[
        str | None, _file("The time's form, as for strptime: %d.%m.%Y; or number.", "FORMAT")
    ] = None
    fill_gaps: Annotated[bool, _file("Step the model across gaps in time, as empty rows.")] = False
    decimal: Annotated[Literal["point", "comma"] | None, _file("The decimal mark.")] = None
    missing: Annotated[
        list[float] | None, _file("A code for a missing value, such as -999. Repeatable.", "N")
    ] = None
    sheet: Annotated[str | None, _file("A workbook's sheet. Default: the longest.", "NAME")] = None
    encoding: Annotated[str | None, _file("Such as cp1252. Default: utf-8.", "NAME")] = None


@dataclass(frozen=True)
class InputOptions:
    """What a fit takes beside the signals, and what is done to them first."""

    exog: Annotated[str | None, _column("Regressors of the signals.", "A,B")] = None
    covariates: Annotated[str | None, _column("Drivers of the transitions.", "A,B")] = None
    transform: Annotated[
        Literal["diff", "log-return"] | None, Flag("Model changes, not levels.")
    ] = None
    standardize: Annotated[bool, Flag("Scale each sequence by its own mean and spread.")] = False
    each: Annotated[bool, Flag("A model for each sequence or, with one, each column.")] = False


@dataclass(frozen=True)
class HMMOptions:
    """Arguments of `fit_hmm`. What is left at None takes the library's default."""

    regimes: Annotated[
        str | None, Flag("How many; `fit` also takes a range like 2-4, or auto. Default: 2.", "K")
    ] = None
    order: Annotated[str | None, _hmm("How many lags, or a range. Default: 0.", "P")] = None
    family: Annotated[
        str | None,
        _hmm(
            f"One of {', '.join(family_names())}; or one for each column, as in "
            "step=gamma,angle=vonmises. Default: gaussian, or categorical for words.",
            "NAME",
        ),
    ] = None
    volatility: Annotated[
        Literal["garch", "gjr"] | None, _hmm("A variance that follows shocks; gjr has leverage.")
    ] = None
    components: Annotated[int | None, _hmm("Of a mixture.", "N")] = None
    form: Annotated[
        Literal["intercept", "hamilton"] | None,
        _hmm("hamilton centres each lag by its regime's mean."),
    ] = None
    switching: Annotated[
        str | None, _hmm("Some of level,ar,exog,variance. Default: all.", "A,B")
    ] = None
    covariance: Annotated[
        Literal["full", "diagonal"] | None, _hmm("Between signals. Default: full.")
    ] = None
    initial: Annotated[
        Literal["stationary", "free"] | None, _hmm("The first row's regime. Default: stationary.")
    ] = None
    sort_by: Annotated[Literal["level", "variance"] | None, _hmm("How to number regimes.")] = None
    starts: Annotated[int | None, _hmm("How many starting points to try.", "N")] = None
    start: Annotated[
        Path | None, _hmm("Refit this model, keeping its columns and numbering.", "MODEL")
    ] = None
    fixed: Annotated[str | None, _hmm("To hold: emission.sd, or emission.mean=0.", "A,B")] = None
    tied: Annotated[
        list[str] | None, _hmm("To keep equal: emission.sd[0],emission.sd[1]. Repeatable.", "A,B")
    ] = None
    prior: Annotated[
        float | None, _hmm("Imaginary rows in each regime; 0 for no prior at all.", "STRENGTH")
    ] = None
    stickiness: Annotated[float | None, _hmm("Imaginary stays in each regime.", "N")] = None
    max_iter: Annotated[int | None, _hmm("The most steps of each start. Default: 500.", "N")] = None
    tol: Annotated[float | None, _hmm("Stop at this gain in log-likelihood.", "GAIN")] = None


@dataclass(frozen=True)
class BayesOptions:
    bayes: Annotated[bool, _bayes("Save draws of the parameters. --regimes auto does too.")] = False
    draws: Annotated[int | None, _bayes("Of each chain. Default: 1000.", "N", most=10**6)] = None
    warmup: Annotated[
        int | None, _bayes("Steps before those. Default: 300.", "N", least=0, most=10**6)
    ] = None
    chains: Annotated[int | None, _bayes("Default: 4.", "N", most=256)] = None
    max_regimes: Annotated[
        int | None, _bayes("For --regimes auto. Default: 20.", "K", least=2, most=1000)
    ] = None


@dataclass(frozen=True)
class DurationOptions:
    durations: Annotated[
        Literal["table", "yule-simon"] | None,
        _hmm("Model how long regimes last. Default: a Markov chain."),
    ] = None
    cap: Annotated[
        int | None, _hmm("The longest duration told apart. Default: 20, or 200.", "N", least=2)
    ] = None


@dataclass(frozen=True)
class KernelOptions:
    method: Annotated[
        Literal["likelihood", "plain", "adaptive"] | None, _kernel("Default: likelihood.")
    ] = None
    lags: Annotated[int | None, _kernel("Rows of context.", "N")] = None
    window: Annotated[int | None, _kernel("Past rows remembered.", "N")] = None
    tune: Annotated[bool, _kernel("Tune the bandwidths on the data.")] = False


@dataclass(frozen=True)
class KalmanOptions:
    structure: Annotated[
        Literal["free", "factor", "trend", "regression"] | None, _kalman("Default: free.")
    ] = None
    error_order: Annotated[
        int | None, _kalman("Lags of each error beside a factor. Default: 2.", "Q", least=0)
    ] = None
    quarterly: Annotated[str | None, _kalman("Signals with a quarter's growth.", "A,B")] = None


@dataclass(frozen=True)
class ParticleOptions:
    latent_dim: Annotated[int | None, _gp("Size of the latent state.", "N")] = None
    features: Annotated[int | None, _gp("Random frequencies.", "N", least=0)] = None
    particles: Annotated[int | None, _gp("Particles in all.", "N")] = None
    proposal: Annotated[Literal["guided", "bootstrap"] | None, _gp("Default: guided.")] = None
    online: Annotated[bool, _gp("Keep learning while filtering.")] = False


# The library's names for options, where they differ.
_COUNTED = ("regimes", "starts", "components", "particles", "features", "draws", "warmup", "chains")
ARGUMENTS = {name: f"n_{name}" for name in _COUNTED}
ARGUMENTS |= {"each": "pool", "seed": "key"}
_GROUPS = (InputOptions, HMMOptions, BayesOptions, DurationOptions, KernelOptions, ParticleOptions)
_NAMES = [field.name for group in (*_GROUPS, KalmanOptions) for field in fields(group)]
_NAMES += ["labels", "ordinal", "criterion", "seed", "horizon", "state", "min_train", "refit_every"]
FLAGS = {ARGUMENTS.get(name, name): "--" + name.replace("_", "-") for name in _NAMES}
"""The option for each argument that the library's messages may mention."""
FLAGS["strength"] = "--prior"


def given(options: object) -> dict[str, Any]:
    """The options of a group that the user set."""
    return {
        name: value
        for name, value in vars(options).items()
        if value is not None and value is not False
    }
