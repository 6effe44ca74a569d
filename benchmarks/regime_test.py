"""How often `likelihood_ratio_test` rejects one regime, on series that have one and that have two.

python benchmarks/regime_test.py [--series 200] [--rows 100] [--samples 19]
"""

import argparse

import jax
import numpy as np

import jaxhmm as jh

CHAIN = jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--series", type=int, default=200)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--samples", type=int, default=19)
    options = parser.parse_args()
    for gap, count in ((0, options.series), (2, options.series // 4)):
        model, p_values = jh.HMM(CHAIN, jh.Gaussian([0, gap], 1)), []
        for number in range(count):
            data_key, key = jax.random.split(jax.random.key(number))
            y = np.asarray(model.sample(data_key, options.rows)[1])
            p_values.append(jh.likelihood_ratio_test(y, 2, options.samples, key=key).p_value)
        rejected = np.sum(np.array(p_values) <= 0.05)
        print(f"Means {gap} sd apart: {rejected} of {count} rejected at 5%", end="; ")
        print(f"mean p-value {np.mean(p_values):.2f}", flush=True)


if __name__ == "__main__":
    main()
