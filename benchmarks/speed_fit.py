"""Time `fit_hmm` beside statsmodels, hmmlearn and dynamax.

python benchmarks/speed_fit.py [--work start|em|default|many|separate|large]

No peer computes standard errors. The EM peers have flat priors, and run just the steps that bring
them within 0.01 of our log-likelihood (or 1e-7 of it), which a user would not know beforehand.
"""

import argparse
import resource
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import peers
import timing
from dynamax.hidden_markov_model import DiagonalGaussianHMM
from hmmlearn.hmm import GaussianHMM

import jaxhmm as jh

FLAT = {"covars_prior": 0, "min_covar": 0, "tol": -np.inf}


def problem(series, rows, regimes, channels, order, separation=2.0):
    """Data, and a start with each level half a standard deviation off."""
    rng = np.random.default_rng(rows + regimes)
    truth = peers.Parameters.draw(rng, regimes, channels, order, separation)
    off = rng.choice([-0.5, 0.5], truth.sd.shape) / np.sqrt(channels)
    transition = 0.8 * np.eye(regimes) + 0.2 / regimes
    start = peers.Parameters(transition, truth.intercept + off, 0 * truth.ar, 1.2 * truth.sd)
    shape = f"{series:,} x {rows:,}, K={regimes}, D={channels}, p={order}"
    return truth.sample(rng, series, rows), start, shape


def allowance(value):
    return max(0.01, 1e-7 * abs(value))


def statsmodels_fit(y, regimes, order, start=None, **options):
    model = peers.statsmodels_model(y, regimes, order)
    return model.loglike(model.fit(start, cov_type="none", return_params=True, **options))


def at_least(ours, theirs, name):
    assert np.all(ours[: np.size(theirs)] > theirs - 2 * allowance(np.max(theirs))), (
        name,
        ours,
        theirs,
    )


def fitted(*given, **options):
    return lambda: np.atleast_1d(jh.fit_hmm(*given, **options).log_likelihood)


def from_a_start(table):
    for rows, regimes in ((700, 2), (10_000, 3)):
        [y], start, shape = problem(1, rows, regimes, 1, 1)
        given = (y, regimes, 1, peers.statsmodels_vector(start))
        calls = {
            "jaxhmm": fitted(y, start=start.model()),
            "statsmodels": lambda given=given: statsmodels_fit(*given),
            "statsmodels, no EM": lambda given=given: statsmodels_fit(*given, em_iter=0),
        }
        table.add("same start", shape, timing.race(calls, at_least))


def hmmlearn_steps(start, data, goal):
    """The M-steps that EM needs to reach `goal`."""
    model = peers.hmmlearn_model(start, n_iter=1, **FLAT)
    for steps in range(1000):
        if model.fit(*data).monitor_.history[-1] > goal - allowance(goal):
            return steps
    raise AssertionError("EM does not reach our maximum")


def dynamax_fit(start, y, steps):
    flat = {"initial_probs_concentration": 1 + 1e-6, "transition_matrix_concentration": 1 + 1e-6}
    model = DiagonalGaussianHMM(*start.sd.shape, **flat)
    given = (start.stationary, start.transition, start.intercept, start.sd)
    params, props = model.initialize(jax.random.key(0), "prior", *map(jnp.asarray, given))
    run = jax.jit(lambda params, y: model.fit_em(params, props, y, num_iters=steps, verbose=False))
    y = jnp.asarray(y)
    return lambda: run(params, y)[0]


def race_em(table, work, y, start, shape, with_dynamax=True):
    ours = fitted(y[0] if len(y) == 1 else y, start=start.model(start.stationary))
    data = y.reshape(-1, y.shape[-1]), [y.shape[1]] * len(y)
    first = timing.timed(ours)
    steps = hmmlearn_steps(start, data, first[0][0])

    def check(ours, theirs, name):
        if name == "dynamax":
            parts = (theirs.transitions.transition_matrix, theirs.emissions.means)
            parts = (*parts, start.ar, theirs.emissions.scale_diags)
            found = peers.Parameters(*(np.asarray(part, float) for part in parts))
            theirs = peers.hmmlearn_model(found)
            theirs.transmat_ /= theirs.transmat_.sum(1, keepdims=True)
        at_least(ours, theirs.score(*data), name)

    calls = {
        "jaxhmm": ours,
        "hmmlearn": lambda: peers.hmmlearn_model(start, n_iter=steps, **FLAT).fit(*data),
    }
    if with_dynamax:
        calls["dynamax"] = dynamax_fit(start, y, steps)
    timings = timing.race(calls, check)
    timings["jaxhmm"] = timings["jaxhmm"]._replace(first=first[1])
    for peer in list(calls)[1:]:
        table.add(work, shape, {name: timings[name] for name in ("jaxhmm", peer)})


def by_em(table):
    for sizes in ((700, 2, 1), (10_000, 3, 1), (100_000, 4, 10), (1_000_000, 2, 1)):
        race_em(table, "same start", *problem(1, *sizes, 0))


def by_default(table):
    for rows, regimes in ((200, 2), (700, 2), (2_000, 3), (10_000, 2)):
        [y], _, shape = problem(1, rows, regimes, 1, 1)
        calls = {
            "jaxhmm": fitted(y, regimes, 1),
            "statsmodels": lambda given=(y, regimes, 1): statsmodels_fit(*given),
        }
        table.add("default fit", shape, timing.race(calls, at_least))


def many_regimes(table, rows=3000, regimes=8, channels=6):
    """Against the best of five of hmmlearn's default fits, each run until it converges."""
    for separation, covariance in ((2.0, "diagonal"), (1.0, "diagonal"), (2.0, "full")):
        [y], _, shape = problem(1, rows, regimes, channels, 0, separation)

        def five_starts(y=y, kind=covariance[:4]):
            fits = (GaussianHMM(regimes, kind, n_iter=200, random_state=seed) for seed in range(5))
            return max(model.fit(y).monitor_.history[-1] for model in fits)

        ours = fitted(y, regimes, covariance=covariance, initial="free")
        timings = timing.race({"jaxhmm": ours, "hmmlearn": five_starts}, at_least)
        table.add(f"default fit, {covariance}, {separation:g} sd apart", shape, timings)


def separately(table, series=1000, timed=10):
    y, start, shape = problem(series, 700, 2, 1, 1)

    def loop():
        vector, values = peers.statsmodels_vector(start), []
        for one in y[:timed]:
            model = peers.statsmodels_model(one, 2, 1)
            vector = model.fit(vector, cov_type="none", return_params=True, em_iter=0)
            values.append(model.loglike(vector))
        return np.array(values)

    for work, options in (("one start", {"start": start.model()}), ("restarts", {"order": 1})):
        calls = {"jaxhmm": fitted(y, pool=False, **options), "statsmodels": loop}
        timings = timing.race(calls, at_least)
        timings["statsmodels"] = timings["statsmodels"].scaled(series / timed)
        table.add(f"separate fits, {work}", shape, timings)


def large(table):
    y, start, shape = problem(60, 20_000, 8, 100, 0, separation=1.0)
    jh.fit_hmm(y, start=start.model(start.stationary))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    race_em(table, f"pooled, in {peak:.1f} GiB", y, start, shape, with_dynamax=False)


WORK = {
    "large": large,  # first, so that the process's peak memory is its own
    "start": from_a_start,
    "em": by_em,
    "default": by_default,
    "many": many_regimes,
    "separate": separately,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORK, action="append")
    chosen = parser.parse_args().work or WORK
    warnings.simplefilter("ignore")
    table = timing.Table("Fits")
    for name in chosen:
        WORK[name](table)
    table.close()


if __name__ == "__main__":
    main()
