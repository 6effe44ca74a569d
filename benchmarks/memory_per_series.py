"""The bytes that each verb needs for a row of a batch, as XLA plans them for this machine's device.

python benchmarks/memory_per_series.py
"""

import jax
import numpy as np

import jaxhmm as jh

SERIES, ROWS, REGIMES = 256, 4000, 4
EMISSION = jh.Gaussian(np.arange(REGIMES), sd=np.ones(REGIMES))
EXACT = jh.HMM(jh.MarkovChain(0.05 + 0.8 * np.eye(REGIMES)), EMISSION)
SYSTEM = jh.LinearSystem(
    dynamics=np.linspace(0.2, 0.9, REGIMES)[:, None, None] * np.eye(2),
    state_cov=np.eye(2),
    loading=[[1, 1]],
    cov=[[1]],
)
KALMAN = jh.SwitchingKalman(EXACT.chain, SYSTEM)
VERBS = {
    "HMM.log_likelihood": EXACT.log_likelihood,
    "its gradient": lambda y: jax.grad(lambda model: model.log_likelihood(y).sum())(EXACT),
    "HMM.filter": EXACT.filter,
    "HMM.smooth": EXACT.smooth,
    "KernelHMM.filter": jh.KernelHMM(EMISSION).filter,
    "SwitchingKalman.log_likelihood": KALMAN.log_likelihood,
    "SwitchingKalman.smooth": KALMAN.smooth,
}

if __name__ == "__main__":
    y = jax.ShapeDtypeStruct((SERIES, ROWS, 1), np.float32)
    for name, verb in VERBS.items():
        needs = jax.jit(verb).lower(y).compile().memory_analysis()
        total = needs.argument_size_in_bytes + needs.temp_size_in_bytes + needs.output_size_in_bytes
        print(f"{name}: {total / (SERIES * ROWS):.0f} bytes a row", flush=True)
