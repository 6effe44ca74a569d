"""A sweep in a process of its own: sweep_process.py RESULT FOLDER [--kill-at N | --host I PORT]."""

import argparse
import os
import signal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import _jax

import jaxhmm as jh
from jaxhmm.evaluation.sweep.batches import CompiledExperiment

GRID, REPEATS = {"stay": [0.8, 0.95]}, 23


def experiment(key, stay):
    chain = jh.MarkovChain(jnp.array([[stay, 1 - stay], [0.1, 0.9]]))
    model = jh.HMM(chain, jh.Gaussian([0.0, 1.5], sd=[1.0, 1.0]))
    regimes, y = model.sample(key, 40)
    posterior = model.filter(y)
    return {"error": jh.metrics.error_rate(regimes, posterior), "last": posterior.probs[-1]}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("result")
    parser.add_argument("folder")
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--host", type=int, nargs=2)
    options = parser.parse_args()
    if options.host:
        # Gloo would listen on the address of the host's name, and JAX has no setting for that.
        _jax.make_gloo_tcp_collectives = partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        address = f"127.0.0.1:{options.host[1]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=options.host[0],
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    run, computed = CompiledExperiment.run, []

    def counted(graph, rows, width):
        if len(computed) == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        computed.append(rows)
        return run(graph, rows, width)

    CompiledExperiment.run = counted
    table = jh.sweep(experiment, GRID, REPEATS, jax.random.key(5), options.folder)
    np.savez(options.result, **table, computed=np.concatenate(computed), devices=jax.device_count())


if __name__ == "__main__":
    main()
