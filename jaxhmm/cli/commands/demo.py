"""`jaxhmm demo`: US recessions, then a small example from each paper."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import polars as pl

from jaxhmm import plot
from jaxhmm.backend.progress import progress
from jaxhmm.cli.commands.results import draw, regime_columns
from jaxhmm.cli.files.output import write_table
from jaxhmm.datasets import ajirak, us_gdp, vasilyev
from jaxhmm.fitting.gp.fit import fit_gp
from jaxhmm.fitting.hmm.fit import fit_hmm
from jaxhmm.inference.kernel.model import KernelHMM

REGIMES = ("recession", "expansion")


def run(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file.")
    out.mkdir(parents=True, exist_ok=True)
    # Most of the wait is compilation, which leaves the other core free for the longest example.
    background = ThreadPoolExecutor(1)
    particle = background.submit(particle_example)
    background.shutdown(wait=False)
    for task, example in (
        ("Dating recessions", lambda: recessions(out)),
        ("Running the kernel example", kernel_example),
        ("Running the particle example", particle.result),
    ):
        with progress(task):
            lines = example()
        print("\n".join(lines), end="\n\n", flush=True)
    print("Next, on a file of your own: jaxhmm fit DATA.csv -o my.model")


def _spells(flags: np.ndarray) -> list[range]:
    bounds = np.flatnonzero(np.diff(flags.astype(int), prepend=0, append=0))
    return [range(start, stop) for start, stop in bounds.reshape(-1, 2)]


def recessions(out: Path) -> list[str]:
    gdp = us_gdp()
    # Only the level switches: a switching variance would find the calm after 1984 instead.
    fit = fit_hmm(gdp.growth, n_regimes=2, switching=("level",), sort_by="level")
    probs = np.asarray(fit.model.smooth(gdp.growth).probs)
    found, official = probs[:, 0] > 0.5, gdp.recession == 1

    table, figure = out / "recessions.csv", out / "recessions.png"
    columns = [pl.Series("date", gdp.date), *regime_columns(probs, REGIMES)]
    columns += [pl.Series("growth", gdp.growth), pl.Series("nber_recession", gdp.recession)]
    write_table(pl.DataFrame(columns), table)
    options = {
        "time": gdp.date,
        "names": ["real GDP growth, % a quarter"],
        "regime_names": REGIMES,
        "labels": 1 - gdp.recession,
        "title": "US recessions from GDP growth alone; the strip below shows the NBER's dates",
    }
    draw(figure, [(plot.regimes, (gdp.growth, probs), options)])

    quarters = [f"{day.year}Q{(day.month + 2) // 3}" for day in gdp.date.tolist()]

    def dates(spell: range) -> str:
        return f"{quarters[spell[0]]}-{quarters[spell[-1]]}"

    lines = [f"US recessions from real GDP growth, {dates(range(len(quarters)))} (exact engine)"]
    lines.append(f"  {'NBER':<16}model")
    for spell in _spells(official):
        overlapping = [dates(own) for own in _spells(found) if set(own) & set(spell)]
        lines.append(f"  {dates(spell):<16}{', '.join(overlapping) or 'missed'}")
    lines += [f"  {'none':<16}{dates(own)}" for own in _spells(found) if not official[own].any()]
    return [
        *lines,
        f"  The model agrees with the NBER in {np.mean(found == official):.1%} of quarters "
        f"(never calling a recession would score {np.mean(~official):.1%}).",
        f"  Wrote {table} and {figure}.",
    ]


def kernel_example() -> list[str]:
    known, runs = vasilyev.model(), 20
    keys = jax.random.split(jax.random.key(0), runs)
    regimes, y = jax.vmap(lambda key: known.sample(key, vasilyev.ROWS))(keys)
    lines = [f"Vasilyev (2014): rows in the wrong regime, over {runs} simulated series"]
    for name, model in (
        ("exact filter, told the transition matrix", known),
        ("kernel filter, not told it", KernelHMM(known.emission)),
    ):
        lines.append(
            f"  {np.mean(np.asarray(model.filter(y).regimes) != np.asarray(regimes)):6.1%}  {name}"
        )
    return lines


def particle_example() -> list[str]:
    world_key, training_key, test_key = jax.random.split(jax.random.key(0), 3)
    world = ajirak.World.draw(world_key)
    y, labels = world.training(training_key, series=20, rows=100)
    model = fit_gp(y, labels, latent_dim=2, n_features=50).model
    regimes = ajirak.long_test(segment=300)
    found = model.filter(world.signals(test_key, regimes)).regimes
    return [
        f"Ajirak, Liu and Djuric (2024): {model.n_regimes} classes behind {model.n_channels} "
        f"channels, learned from {labels.size:,} labelled rows",
        f"  {np.mean(np.asarray(found) == np.asarray(regimes)):6.1%}  of {len(regimes):,} new rows "
        "are in the right class by the particle filter",
    ]
