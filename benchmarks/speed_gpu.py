"""Time the verbs, fits and particles on an accelerator. Needs the `bench` extra.

python benchmarks/speed_gpu.py [--only verbs fits particles kernel] [--small] [--time]

Verbs run beside dynamax's sequential and parallel forms, and beside the floor that the memory's
bandwidth sets. Everything is first compiled, in threads, and then timed with the device idle.

With no accelerator it prints what XLA's GPU compiler would launch on an H100 instead, which needs
the `gpu-compiler` extra and JAX_PLATFORMS=cpu. Those are counts, not timings. `--time` times on
any device, and `--small` takes shapes that a CPU can run.
"""

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import peers
import speed_exact
import timing

import jaxhmm as jh
from jaxhmm.backend import tables, xla
from jaxhmm.datasets import ajirak, vasilyev

# Series, rows, regimes and channels.
SHAPES = [
    (1, 1_000, 2, 1),
    (1, 50_000, 4, 1),
    (1, 4_000_000, 3, 1),
    (1024, 1_000, 4, 1),
    (32_768, 1_000, 3, 1),
    (256, 4_000, 8, 10),
    (16, 10_000, 32, 10),
]
VERBS = {
    "likelihood": lambda model, y: model.log_likelihood(y),
    "filter": lambda model, y: model.filter(y).probs,
    "smoother": lambda model, y: model.smooth(y).probs,
    "Viterbi": lambda model, y: model.viterbi(y),
    "gradient": jax.grad(lambda model, y: model.log_likelihood(y).sum()),
}
FORMS = {"sequential": peers.DYNAMAX, "parallel": peers.PARALLEL}
LONGEST_SEQUENTIAL = 100_000  # rows; dynamax's scan takes 15 microseconds for each on an H200
PARTICLE_ROWS = 512
KEY = jax.random.key(0)


class Case(NamedTuple):
    """`calls` are (function, arguments), and the first is ours."""

    work: str
    shape: str
    calls: dict[str, tuple[Callable, tuple]]
    rows: int = 1  # figures are for one of so many


def verb_cases(small, counting):
    for series, length, regimes, channels in [(3, 200, 2, 1)] if small else SHAPES:
        rng = np.random.default_rng(length + regimes)
        parameters = peers.Parameters.draw(rng, regimes, channels, 0)
        model, shape = parameters.model(), (series, length, channels)[series == 1 :]
        y = jax.ShapeDtypeStruct(shape, np.float32)
        if not counting:
            y = jnp.asarray(parameters.sample(rng, series, length).reshape(shape), np.float32)
        given = jax.tree.map(jnp.asarray, parameters)
        for work, verb in VERBS.items():
            calls = {"jaxhmm": (jax.jit(verb), (model, y))}
            if work != "gradient":  # as in a direct call, which can see that no transition is tiny
                calls = {"jaxhmm": (jax.jit(partial(verb, model)), (y,))}
            for form, verbs in FORMS.items():
                too_long = form == "sequential" and length > LONGEST_SEQUENTIAL
                if (work in verbs or work == "gradient") and not too_long:
                    function = peers.dynamax_function(work, parameters, series > 1, verbs)
                    calls[form] = function, (given, y, None)
            yield Case(work, f"{series:,} x {length:,}, K={regimes}, D={channels}", calls)


def paper_series(count):
    keys = jax.random.split(KEY, count)
    return np.asarray(jax.vmap(lambda key: vasilyev.model().sample(key, vasilyev.ROWS)[1])(keys))


def fit_cases(small, counting):
    def fit(y):
        return jh.fit_hmm(y, 2, order=1, family="gaussian", pool=y.ndim == 2).log_likelihood

    for count in (1, 2) if small else (1, 8, 1000):
        y = paper_series(count).reshape((count, -1, 1)[count == 1 :])
        yield Case("default fit", f"{count:,} x {vasilyev.ROWS}, p=1", {"jaxhmm": (fit, (y,))})


def particle_cases(small, counting):
    keys = jax.random.split(KEY, 4)
    world = ajirak.World.draw(keys[0], 10, 0.3, 0.5)
    training = world.training(keys[1], series=20, rows=100)
    fitted = jh.fit_gp(*training, ordinal=True, latent_dim=2, n_features=50).model
    y = world.signals(keys[2], ajirak.short_test(keys[3], PARTICLE_ROWS))
    for count, online in [(192, False)] + [(16_384, False), (2_000, True)] * (not small):
        model = fitted.with_options(n_particles=count, online=online)
        call = lambda y, model=model: model.filter(y).probs, (y,)
        shape = f"{count:,} particles" + ", online" * online
        yield Case("guided filter, a row", shape, {"jaxhmm": call}, PARTICLE_ROWS)


def kernel_cases(small, counting):
    model, count = jh.KernelHMM(vasilyev.model().emission), 2 if small else 400
    call = lambda y: model.filter(y).probs, (jnp.asarray(paper_series(count)),)
    yield Case("kernel filter", f"{count} x {vasilyev.ROWS}", {"jaxhmm": call})


GROUPS = {
    "verbs": verb_cases,
    "fits": fit_cases,
    "particles": particle_cases,
    "kernel": kernel_cases,
}


def bytes_a_second():
    """Of reading and writing a large array."""
    block, doubled = jnp.zeros(2**27), jax.jit(lambda block: 2 * block)
    return 2 * block.nbytes / min(timing.timed(partial(doubled, block))[1] for _ in range(5))


def time_all(cases):
    calls = [
        {name: partial(function, *given) for name, (function, given) in case.calls.items()}
        for case in cases
    ]
    with ThreadPoolExecutor(min(xla.CORES, 8)) as pool:
        every = [call for each in calls for call in each.values()]
        list(pool.map(lambda call: timing.timed(call)[1], every))
    bandwidth, ratios = bytes_a_second(), {}
    rows = [["Work", "Shape", "jaxhmm, ms", "Sequential", "Parallel", "Ratio", "Floor, ms"]]
    for case, each in zip(cases, calls, strict=True):
        timings = timing.race(each, partial(speed_exact.check, case.work))
        medians = {name: found.median / case.rows for name, found in timings.items()}
        cells = [f"{1e3 * medians[n]:.3g}" if n in medians else "" for n in ("jaxhmm", *FORMS)]
        ours, *others = medians.values()
        if others:
            ratios.setdefault(case.work, []).append(min(others) / ours)
            moved = sum(
                a.nbytes for a in jax.tree.leaves((case.calls["jaxhmm"][1], each["jaxhmm"]()))
            )
            cells += [f"{ratios[case.work][-1]:.1f}", f"{1e3 * moved / bandwidth:.3g}"]
        rows.append([case.work, case.shape, *cells, *[""] * (5 - len(cells))])
    print("\n".join(tables.aligned(rows, 2)))
    print("\nA ratio is dynamax's faster form over ours. The floor is the time to read the input")
    print(f"and write the result once, at the {bandwidth / 1e9:,.0f} GB/s measured here.")
    for work, each in ratios.items():
        print(
            f"{work}: {np.exp(np.log(each).mean()):.1f}x in geometric mean, lowest {min(each):.1f}x"
        )


def count_all(cases):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import launches

    if not launches.AVAILABLE:
        return print("No accelerator, and no `gpu-compiler` extra to count launches with.")

    def row(case):
        found = {name: launches.count(call, *given) for name, (call, given) in case.calls.items()}
        ours = found["jaxhmm"]
        figures = [ours.launches / case.rows, ours.host_reads / case.rows, ours.open_loops]
        figures.append(ours.written / 1e6 / case.rows)
        cells = [f"{value:,.1f}".removesuffix(".0") for value in figures]
        cells += [f"{found[n].launches:,}" if n in found else "" for n in FORMS]
        return [case.work, case.shape, *cells]

    print("COUNTS from XLA's GPU compiler for an H100, not timings. An open loop counts once.")
    print("The last two columns are the launches of dynamax's forms.\n")
    heading = ["Work", "Shape", "Launches", "Host reads", "Open loops", "MB written"]
    with ThreadPoolExecutor(min(xla.CORES, 8)) as pool:
        rows = [[*heading, "Sequential", "Parallel"], *pool.map(row, cases)]
    print("\n".join(tables.aligned(rows, 2)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--small", action="store_true", help="take small shapes")
    parser.add_argument("--time", action="store_true", help="time, even on a CPU")
    options = parser.parse_args()
    counting = jax.default_backend() == "cpu" and not options.time
    timing.describe_machine()
    cases = [case for name in options.only for case in GROUPS[name](options.small, counting)]
    (count_all if counting else time_all)(cases)


if __name__ == "__main__":
    main()
