"""The table and figures of Vasilyev (2014), and the default kernel method on harder chains.

python benchmarks/vasilyev.py [--runs 400] [--long-runs 20] [--seed 0] [--out DIR] [--tuning]

Cells are the share of rows whose most probable regime is wrong, as filter / smoother, with the
standard error of the last digits. It exits with status 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from vasilyev_figures import figure_1, figure_2

import jaxhmm as jh
from jaxhmm.datasets import vasilyev
from jaxhmm.inference.kernel.references import Reach, over_windows
from jaxhmm.inputs.series import Rows

SHORT, LONG, BURN_IN, PRIMER = vasilyev.ROWS, 10_000, 500, 2000
PAPER = vasilyev.model()
PRINTED = {"exact": (0.0838, 0.0738), "plain": (0.1510, 0.1454), "adaptive": (0.1338, 0.1090)}
THREE = jh.Autoregression.from_mean([0, 1.5, 3], [[0.3], [0.2], [0.3]], [0.9539, 0.9797, 0.9539])
# Regimes come in the order 0, 1, 0, 2: what follows regime 0 depends on what came before it.
PATTERN = np.array([0, 1, 0, 2])


def markov(transition, emission):
    return jh.HMM(jh.MarkovChain(transition), emission)


def models():
    durations = np.diff(stats.gamma(25, scale=0.8).cdf([*range(50), np.inf]))
    gamma = jh.SemiMarkovChain([[0, 1], [1, 0]], [durations, durations])
    turn = np.roll(np.eye(4), 1, 1)
    return {
        "Three": markov(0.01 + 0.97 * np.eye(3), THREE),
        "Uneven": markov([[0.99, 0.01], [0.1, 0.9]], PAPER.emission),
        "Gamma": jh.HMM(gamma, PAPER.emission),
        "Cycle": markov(0.1 + 0.7 * np.roll(np.eye(3), 1, 1), THREE),
        "Pattern": markov(0.9 * np.eye(4) + 0.1 * turn, jax.tree.map(lambda a: a[PATTERN], THREE)),
    }


def draw(model, key, runs, rows):
    regimes, y = jax.vmap(lambda key: model.sample(key, BURN_IN + rows))(
        jax.random.split(key, runs)
    )
    return np.asarray(regimes[:, BURN_IN:]), y[:, BURN_IN:]


def wrong(probs, regimes):
    return np.mean(np.asarray(probs).argmax(-1) != regimes, -1)


def errors(model, regimes, y, merge=None):
    """Each run's error as filter and as smoother: (2, runs). `merge` maps states to regimes."""
    found = [np.asarray(verb(y).probs) for verb in (model.filter, model.smooth)]
    return np.array([wrong(probs if merge is None else probs @ merge, regimes) for probs in found])


def cell(values):
    """Means over the last axis, with their standard errors."""
    return " / ".join(
        f"{runs.mean():.4f}({1e4 * runs.std(ddof=1) / np.sqrt(len(runs)):.0f})"
        for runs in np.atleast_2d(values)
    )


def leave_one_out(model, y):
    """The filter with the smoother's references. It reads the future: never use it to predict."""
    engine = model.engine(None)
    belief, method = engine.init(None), engine.method
    series = engine.evidence(Rows(y), belief.history)
    seen = method.describe(belief.tracker, series, len(y))[1]
    found = over_windows(method.estimate, belief.memory, seen, len(y), Reach.around(method.window))
    return found.fitted * series.ratios


def fitted_chain(emission, y, steps=200):
    """EM for the transitions alone, on the whole series, from a chain that stays with 0.8."""
    size = emission.n_regimes

    def build(transition):
        return jh.HMM(jh.MarkovChain(transition, np.full(size, 1 / size)), emission)

    def step(_, transition):
        # The expected count of a transition is the log-likelihood's slope in its log.
        counts = transition * jax.grad(lambda given: build(given).log_likelihood(y))(transition)
        return counts / counts.sum(1, keepdims=True)

    start = jnp.where(np.eye(size), 0.8, 0.2 / (size - 1))
    return build(jax.lax.fori_loop(0, steps, step, start))


class Table:
    def __init__(self):
        self.missed = 0

    def start(self, *headings):
        print(
            "\n| " + " | ".join([*headings, "Target"]) + " |\n" + "|---" * len(headings) + "|---|"
        )

    def row(self, *cells, target="", met=None):
        self.missed += met is not None and not np.all(met)
        verdict = "" if met is None else f"{target}: {'met' if np.all(met) else 'MISSED'}"
        print("| " + " | ".join([*cells, verdict]) + " |", flush=True)

    def at_most(self, *cells, values, limits, what="at most"):
        text = f"{what} {' / '.join(map(str, limits))}"
        self.row(*cells, target=text, met=np.mean(values, -1) <= limits)


def paper_table(table, key, runs):
    regimes, y = draw(PAPER, key, runs, SHORT)
    primers = draw(PAPER, jax.random.fold_in(key, 1), runs, PRIMER)[1]
    printed = {name: "{:.4f} / {:.4f}".format(*pair) for name, pair in PRINTED.items()}
    table.start(f"The paper's model, {runs} runs of {SHORT} rows", "Error", "Printed")
    exact = errors(PAPER, regimes, y)
    near = np.abs(exact.mean(1) - (0.0904, 0.0429)) <= 0.006
    target = "within 0.006 of 0.0904 / 0.0429"
    table.row("exact", cell(exact), printed["exact"], target=target, met=near)
    for method, limits in {"plain": (0.197, 0.130), "adaptive": (0.143, 0.081)}.items():
        model = jh.KernelHMM(PAPER.emission, method)
        found = errors(model, regimes, y)
        table.at_most(method, cell(found), printed[method], values=found, limits=limits)

        def primed(y, primer, method=method):
            return jh.KernelHMM(PAPER.emission, method, reference=primer).filter(y).probs

        found, limit = wrong(jax.vmap(primed)(y, primers), regimes), PRINTED[method][:1]
        cells = f"{method} filter, primed", cell(found), f"{limit[0]:.4f}"
        table.at_most(*cells, values=found, limits=limit, what="below")
        found = wrong(jax.jit(jax.vmap(leave_one_out, (None, 0)))(model, y), regimes)
        table.row(f"{method} filter, leave-one-out (not causal)", cell(found), cells[2])
    found = errors(jh.KernelHMM(PAPER.emission), regimes, y)
    table.row("default", cell(found), "")
    cells = "default minus exact", cell(found - exact), "0.0500 / 0.0352"
    table.at_most(*cells, values=found - exact, limits=(0.009, 0.010))


def harder_table(table, key, runs, long_runs):
    table.start("Model, rows", "Exact", "Default minus exact", "Bank minus exact", "EM minus exact")
    cases = [("Three", SHORT, 0.012), ("Uneven", SHORT, 0.012), ("Cycle", SHORT, None)]
    cases += [("Cycle", LONG, 0.02), ("Gamma", LONG, None), ("Pattern", LONG, None)]
    for number, (name, rows, limit) in enumerate(cases):
        truth, merge = models()[name], None
        emission = truth.emission
        regimes, y = draw(
            truth, jax.random.fold_in(key, number), runs if rows == SHORT else long_runs, rows
        )
        if name == "Pattern":
            regimes, merge, emission = PATTERN[regimes], np.eye(3)[PATTERN], THREE
        exact = errors(truth, regimes, y, merge)
        default = errors(jh.KernelHMM(emission), regimes, y) - exact
        alone = errors(jh.KernelHMM(emission, bandwidth=(1, 1, 1e9)), regimes, y) - exact
        fitted = errors(jax.jit(jax.vmap(fitted_chain, (None, 0)))(emission, y), regimes, y) - exact
        cells = f"{name}, {rows:,}", *map(cell, (exact, default, alone, fitted))
        if name == "Gamma":
            below = (fitted - default).mean(1) >= (0.015, 0.008)
            table.row(*cells, target="at least 0.015 / 0.008 below EM", met=below)
        elif limit:
            table.at_most(*cells, values=default, limits=(limit,))
        else:
            table.row(*cells)


def tuning_table(table, key, runs):
    """`fit_kernel` on one series, judged by the filter's error on a new one."""
    table.start("Tuned on", "Method", "Fits that moved", "Error, default", "Tuned minus default")
    cases = [("Paper", SHORT, method) for method in ("likelihood", "plain", "adaptive")]
    for name, rows, method in [*cases, ("Pattern", LONG, "likelihood")]:
        truth, emission = (PAPER, PAPER.emission) if name == "Paper" else (models()[name], THREE)
        count = runs if rows == SHORT else max(2, runs // 5)
        regimes, y = draw(truth, key, 2 * count, rows)
        regimes = (regimes if name == "Paper" else PATTERN[regimes])[count:]
        fits = [jh.fit_kernel(one, emission, method=method) for one in y[:count]]
        tuned = [fit.model.filter(one).probs for fit, one in zip(fits, y[count:], strict=True)]
        before = wrong(jh.KernelHMM(emission, method).filter(y[count:]).probs, regimes)
        moved = f"{sum(bool(fit.tuned) for fit in fits)} of {count}"
        table.row(
            f"{name}, {rows:,}", method, moved, *map(cell, (before, wrong(tuned, regimes) - before))
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--long-runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the figures")
    parser.add_argument("--tuning", action="store_true", help="measure fit_kernel instead")
    options = parser.parse_args()
    keys, table = jax.random.split(jax.random.key(options.seed), 3), Table()
    if options.tuning:
        return tuning_table(table, keys[0], options.long_runs)
    regimes, y = PAPER.sample(keys[2], SHORT)
    options.out.mkdir(parents=True, exist_ok=True)
    figure_1(PAPER.emission).savefig(options.out / "vasilyev_1.png")
    figure_2(PAPER, regimes, y).savefig(options.out / "vasilyev_2.png")
    paper_table(table, keys[0], options.runs)
    harder_table(table, keys[1], options.runs, options.long_runs)
    print(f"\nThe figures are in {options.out}.")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
