"""Time the kernel sums beside scipy's gaussian_kde. The target is 10x.

python benchmarks/speed_kernel.py [--million]

Our time is the whole public `filter` of the adaptive method, solving included. scipy's is only the
sums that this filter needs, arranged to suit it: one estimator serves a block of rows, so no time
goes on keeping each row's window causal. Past 5,000 rows it is scaled up from a sample of blocks.
"""

import argparse
import resource

import jax
import numpy as np
import timing
from scipy import stats

import jaxhmm as jh
from jaxhmm.datasets import vasilyev
from jaxhmm.inference.kernel.densities import Neighbourhood
from jaxhmm.inference.kernel.model import BANDWIDTHS, CONTEXT_LAGS, WINDOW
from jaxhmm.inputs.series import Rows

WIDTH, FIRST, GROWTH = BANDWIDTHS["adaptive"]
BLOCK, MOST_BLOCKS = 128, 40
TRUTH = vasilyev.model()
ADAPTIVE = jh.KernelHMM(TRUTH.emission, "adaptive")


class UnitKernel(stats.gaussian_kde):
    """gaussian_kde with the identity for a bandwidth, in place of the data's covariance."""

    def _compute_covariance(self):
        self.covariance = self.cho_cov = np.eye(self.d)


def kernel_sum(points, at, weights=None):
    """The sum of weights * exp(-distance^2 / 2). gaussian_kde wants weights of one sign."""
    total = len(points) if weights is None else weights.sum()
    return UnitKernel(points.T, weights=weights)(at.T) * total * (2 * np.pi) ** (at.shape[1] / 2)


def scipy_sums(block, near):
    """The effective size, the mean conditional means, and the density and slope at two points."""
    context, values, queries = near.context, near.values, block.context
    floor = values.min() - 1
    mass = kernel_sum(context, queries)
    size = mass**2 / kernel_sum(context * np.sqrt(2), queries * np.sqrt(2))
    means = [kernel_sum(context, queries, mean - floor) / mass + floor for mean in values.T[1:]]
    found, joint = [size, *means], np.column_stack([context, values[:, 0] / WIDTH])
    for point in (block.values[:, 0], np.mean(means, 0)):
        at = np.column_stack([queries, point / WIDTH])
        density, moment = kernel_sum(joint, at), kernel_sum(joint, at, values[:, 0] - floor)
        found += [density / mass, ((point - floor) * density - moment) / WIDTH / mass]
    return np.column_stack(found)


@jax.jit
def our_sums(block, near):
    around = Neighbourhood.of(block.context, near, True)
    slopes = (around.derivatives(at, WIDTH) for at in (block.values[:, 0], around.means.mean(-1)))
    return jax.numpy.column_stack([around.size, around.means, *slopes])


@jax.jit
def references(y):
    engine = ADAPTIVE.engine(None)
    series = engine.evidence(Rows(y), engine.init(None).history)
    seen = engine.method.describe(None, series, len(y))[1]
    return seen.replace(context=seen.context / (FIRST * GROWTH ** np.arange(CONTEXT_LAGS)))


def race(y):
    seen, firsts, blocks = jax.device_get(references(y)), np.arange(0, len(y), BLOCK), []
    for first in firsts[np.linspace(0, len(firsts) - 1, min(len(firsts), MOST_BLOCKS), dtype=int)]:
        # As many references as the block's middle row has.
        middle = first + min(BLOCK, len(y) - first) // 2
        parts = slice(first, first + BLOCK), slice(max(0, middle - WINDOW), middle)
        blocks.append([jax.tree.map(lambda a, at=at: a[at].astype(float), seen) for at in parts])

    def check(ours, theirs, name):
        np.testing.assert_allclose(our_sums(*blocks[-1]), theirs[-1], 1e-3, 1e-4)

    calls = {
        "jaxhmm": lambda: ADAPTIVE.filter(y),
        "scipy": lambda: [scipy_sums(*block) for block in blocks],
    }
    timings, share = timing.race(calls, check), len(blocks) / len(firsts)
    first, runs = timings["scipy"]
    return timings | {"scipy": timing.Timing(first / share, [run / share for run in runs])}


def print_peak_memory(y):
    for model in (jh.KernelHMM(TRUTH.emission), ADAPTIVE):
        seconds = timing.timed(lambda model=model: model.filter(y))[1]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(f"{model.method}: {seconds:.1f} s, peak so far {peak:.0f} MiB")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--million", action="store_true", help="filter 1e6 rows; print peak memory")
    options = parser.parse_args(arguments)
    y = np.asarray(TRUTH.sample(jax.random.key(0), 10**6 if options.million else 10**5)[1])
    if options.million:
        return print_peak_memory(y)
    table = timing.Table("Kernel sums")
    for rows in (700, 10_000, 100_000):
        table.add("adaptive filter", f"{rows:,} rows", race(y[:rows]))
    table.close()


if __name__ == "__main__":
    main()
