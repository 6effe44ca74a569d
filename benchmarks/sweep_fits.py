"""A sweep of default fits of rounded data, beside one plain call for each series.

python benchmarks/sweep_fits.py [--repeats 1000]

With JAXHMM_SCHEDULE=accelerator it takes a GPU's schedule. The status is 1 if any fit differs.
"""

import argparse
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxhmm as jh

ROWS = 600
SAME = 0.01  # in log-likelihood; the sweep is in float32, and a plain call in float64


def experiment(key):
    flips, noise = jax.random.split(key)
    regimes = jnp.cumsum(jax.random.uniform(flips, (ROWS,)) > 0.96) % 2
    y = jnp.round(jax.random.normal(noise, (ROWS,)) * (0.35 + 2 * regimes))
    fit = jh.fit_hmm(y, 2, family="gaussian")
    right = jnp.mean(fit.model.smooth(y).regimes == regimes)
    return {"y": y, "converged": fit.converged, "value": fit.log_likelihood, "right": right}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1000)
    repeats, began = parser.parse_args().repeats, time.perf_counter()
    swept = jh.sweep(experiment, repeats=repeats)
    print(f"The sweep took {time.perf_counter() - began:.0f} s, with its compilation.")
    plain = [jh.fit_hmm(y, 2, family="gaussian") for y in np.asarray(swept["y"])]
    # A traced fit cannot add an atom, so it must say that it has not converged.
    kept = np.array([isinstance(fit.model.emission, jh.Gaussian) for fit in plain])
    converged = kept & np.array([fit.converged for fit in plain])
    gaps = np.abs(swept["value"] - np.array([fit.log_likelihood for fit in plain]))
    differ = (swept["converged"] != converged) | (kept & ~(gaps <= SAME))
    print(f"{differ.sum()} of {repeats} fits differ: {np.flatnonzero(differ)}")
    print(f"{converged.sum()} converge, and {np.sum(~kept)} need an atom.")
    print(f"The log-likelihoods differ by at most {gaps[kept].max():.2g}.")
    print(f"{np.mean(swept['right']):.1%} of the rows get the right regime.")
    return int(differ.any())


if __name__ == "__main__":
    sys.exit(main())
