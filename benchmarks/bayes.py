"""Does `fit_bayes` find the number of regimes, and how fast does it draw?

python benchmarks/bayes.py count [--problems 30] [--seed 0]
python benchmarks/bayes.py mocap [--keys 5] [--file ../shared/data/labelled/mocap6.csv]
python benchmarks/bayes.py numpyro [--draws 1000]
python benchmarks/bayes.py times
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment
from timing import describe_machine, timed

import jaxhmm as jh

MOCAP = Path(__file__).parents[2] / "shared" / "data" / "labelled" / "mocap6.csv"


def simulated(rng, regimes, rows, stay):
    """Unit noise about means that are 3 apart. Every regime holds at least 2% of the rows."""
    while True:
        jumps = (rng.random(rows) > stay) * rng.integers(1, max(regimes, 2), rows)
        path = (rng.integers(regimes) + jumps.cumsum()) % regimes
        if np.bincount(path, minlength=regimes).min() >= 0.02 * rows:
            return 3.0 * path + rng.normal(size=rows)


def count(problems, seed):
    rng, right = np.random.default_rng(seed), 0
    print("True  Found  P(true)  Stay      Unit  Converged  Seconds")
    for number in range(problems):
        regimes, stay = 1 + number % 10, rng.choice([0.8, 0.9, 0.95, 0.98])
        unit = 10 ** rng.uniform(-6, 6)
        y = unit * (simulated(rng, regimes, 2000, stay) + rng.uniform(-100, 100))
        fit, seconds = timed(lambda y=y, n=number: jh.fit_bayes(y, key=jax.random.key(seed + n)))
        right += fit.n_regimes == regimes
        print(
            f"{regimes:4}  {fit.n_regimes:5}  {np.asarray(fit.n_regimes_probs)[regimes]:7.2f}  "
            f"{stay:4}  {unit:8.1e}  {fit.converged!s:>9}  {seconds:7.1f}",
            flush=True,
        )
    print(f"The likeliest number is right in {right} of {problems}.")


def share_wrong(labels, regimes):
    """Under the best one-to-one matching of regimes to labels."""
    table = np.zeros((labels.max() + 1, regimes.max() + 1))
    np.add.at(table, (labels, regimes), 1)
    return 1 - table[linear_sum_assignment(table, maximize=True)].sum() / len(labels)


def read_mocap(file):
    import pandas as pd

    trials = [trial for _, trial in pd.read_csv(file).groupby("sequence", sort=False)]
    y = [trial.drop(columns=["sequence", "time", "label", "split"]) for trial in trials]
    return y, np.concatenate([trial.label for trial in trials])


def mocap(keys, file):
    y, labels = read_mocap(file)
    print("Key  Regimes  Wrong  Switches  Converged  Seconds")
    for key in range(keys):
        fit, seconds = timed(lambda key=key: jh.fit_bayes(y, order=1, key=jax.random.key(key)))
        regimes = [probs.argmax(1) for probs in fit.probs]
        switches = sum(np.count_nonzero(np.diff(each)) for each in regimes)
        print(
            f"{key:3}  {fit.n_regimes:7}  {share_wrong(labels, np.concatenate(regimes)):5.1%}  "
            f"{switches:8}  {fit.converged!s:>9}  {seconds:7.1f}",
            flush=True,
        )


def numpyro_sampler(y, fit, n_warmup):
    """NUTS on the posterior of `fit`, with the regimes summed out by a scaled forward filter."""
    import numpyro
    from numpyro import distributions as dist
    from numpyro.infer import MCMC, NUTS, init_to_value

    regimes, strength = fit.n_regimes, fit.prior.strength

    def model():
        shares = dist.Dirichlet(jnp.full((regimes, regimes), (1 + strength) / regimes))
        transition = numpyro.sample("transition", shares)
        noise = dist.InverseGamma(1 + strength / 2, 1.5 * strength * y.var())
        sd = jnp.sqrt(numpyro.sample("variance", noise.expand([regimes])))
        mean = numpyro.sample("mean", dist.Normal(y.mean(), sd / np.sqrt(strength)))
        table = dist.Normal(mean, sd).log_prob(y[:, None])
        peak = jax.lax.stop_gradient(table.max(1, keepdims=True))

        def step(predicted, evidence):
            joint = predicted * evidence
            return (joint / joint.sum()) @ transition, joint.sum()

        first = jnp.linalg.solve(jnp.eye(regimes) - transition.T + 1, jnp.ones(regimes))
        totals = jax.lax.scan(step, first, jnp.exp(table - peak))[1]
        numpyro.factor("rows", jnp.log(totals).sum() + peak.sum())

    chain, emission = fit.model.chain, fit.model.emission
    start = {"transition": chain.transition, "variance": emission.sd**2, "mean": emission.mean}
    sampler = MCMC(
        NUTS(model, init_strategy=init_to_value(values=start)),
        num_warmup=n_warmup,
        num_samples=fit.draws.batch_shape[0] // fit.n_chains,
        num_chains=fit.n_chains,
        chain_method="vectorized",
        progress_bar=False,
    )

    @jax.jit  # or each run would compile again
    def run(key):
        sampler.run(key)
        return sampler.get_samples(group_by_chain=True)

    return run


def against_numpyro(sizes, n_draws):
    """Both make 4 chains of one length. Our time includes the search for a start."""
    import arviz

    def lowest_ess(draws):
        return float(arviz.ess({n: np.asarray(a) for n, a in draws.items()}).to_array().min())

    print("Rows  Regimes  Ours: ESS  seconds  numpyro: ESS  seconds  Ratio  Means differ by (sd)")
    for rows, regimes in sizes:
        y = simulated(np.random.default_rng(rows), regimes, rows, 0.95)
        ours = partial(jh.fit_bayes, y, regimes, n_draws=n_draws, n_warmup=min(n_draws, 300))
        peer = numpyro_sampler(y, ours(), min(n_draws, 300))
        peer = peer.lower(jax.random.key(1)).compile()
        fit, ours = timed(partial(ours, key=jax.random.key(1)))
        draws, theirs = timed(lambda peer=peer: jax.block_until_ready(peer(jax.random.key(1))))
        emission = fit.draws.emission
        own = {"transition": fit.draws.chain.transition, "mean": emission.mean}
        own = {n: np.reshape(a, draws[n].shape) for n, a in own.items()}
        own["variance"] = np.reshape(emission.sd, draws["variance"].shape) ** 2
        gap = max(
            np.max(np.abs((a - draws[n]).mean((0, 1))) / a.std((0, 1))) for n, a in own.items()
        )
        ess = lowest_ess(own), lowest_ess(draws)
        print(
            f"{rows:4}  {regimes:7}  {ess[0]:9.0f}  {ours:7.2f}  {ess[1]:12.0f}  {theirs:7.2f}  "
            f"{ess[0] / ours / (ess[1] / theirs):5.1f}  {gap:20.2f}",
            flush=True,
        )


def times(cases):
    """The first call, which compiles unless the programs are on disk, and a second."""
    print("Rows     Options                                First  Second")
    for rows, options in cases:
        y = simulated(np.random.default_rng(0), 3, rows, 0.95)
        seconds = [timed(lambda y=y, o=options: jh.fit_bayes(y, **o))[1] for _ in range(2)]
        print(f"{rows:<7}  {options!s:37}  {seconds[0]:5.1f}  {seconds[1]:6.2f}", flush=True)


SIZES = [(500, 2), (2000, 3)]
CASES = [
    (500, {"n_regimes": 3}),
    (500, {}),
    (500, {"n_regimes": 3, "family": "student"}),
    (20_000, {"n_regimes": 3}),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["count", "mocap", "numpyro", "times"])
    parser.add_argument("--problems", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--keys", type=int, default=5)
    parser.add_argument("--file", type=Path, default=MOCAP)
    parser.add_argument("--row", type=int, help="only this row of numpyro or times")
    given = parser.parse_args()
    describe_machine()
    rows = slice(None) if given.row is None else slice(given.row, given.row + 1)
    {
        "count": lambda: count(given.problems, given.seed),
        "mocap": lambda: mocap(given.keys, given.file),
        "numpyro": lambda: against_numpyro(SIZES[rows], given.draws),
        "times": lambda: times(CASES[rows]),
    }[given.study]()
