"""What can be checked of GPUs, TPUs and many devices on a machine that has none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support.models_exact import durations_with_full_covariance, markov_autoregression
from support.models_kernel import kernel_adaptive_primed, kernel_likelihood
from support.models_particle import switching_gp

import jaxhmm as jh

KEY = jax.random.key(0)


def online_gp():
    model, y = switching_gp()
    return model.with_options(online=True, proposal="bootstrap", n_particles=12), y


def lowered(function, *arguments):
    """The program for both accelerators. Export refuses a host callback and any CPU-only call."""
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*arguments)
    text = exported.mlir_module()
    assert "callback" not in text and "lapack" not in text
    return text


def rough_products(text):
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    return [line for line in products if "HIGHEST" not in line and "xf32>" in line]


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    [
        markov_autoregression,
        durations_with_full_covariance,
        kernel_likelihood,
        kernel_adaptive_primed,
        switching_gp,
        online_gp,
    ],
)
def test_every_verb_lowers_for_cuda_and_tpu_with_full_precision_products(example):
    model, one = example()
    leaves, structure = jax.tree.flatten(model)

    def verbs(leaves, y):
        model = structure.unflatten(leaves)
        state, probs = model.step(model.init(), y[0, 0])
        ahead = model.forecast(state=state, horizon=3)
        found = [probs, ahead.mean, ahead.quantiles([0.5])]
        found += [model.filter(y).probs, model.smooth(y).probs]
        found += jax.tree.leaves(jax.grad(lambda model: model.log_likelihood(y).sum())(model))
        if hasattr(model, "sample"):
            found += model.sample(KEY, 20)
        if isinstance(model, jh.HMM):
            found += [model.viterbi(y), model.sample_paths(KEY, y, 2), model.pairwise(y)]
        return found

    assert not rough_products(lowered(verbs, leaves, np.stack([one, one])))


@pytest.mark.slow
def test_a_fit_a_tuning_and_their_metrics_lower_too():
    def experiment(y, regimes):
        model = jh.fit_hmm(y, 2).model
        model = jh.tune(model, lambda model: -model.log_likelihood(y), steps=3).model
        return jh.metrics.error_rate(regimes, model.filter(y), relabel=True)

    assert not rough_products(lowered(experiment, np.zeros(40), np.zeros(40, int)))


def test_the_checks_on_a_lowered_program_can_fail():
    def calls_back(x):
        return jax.pure_callback(np.sin, x, x)

    with pytest.raises((AssertionError, NotImplementedError, ValueError)):
        lowered(calls_back, np.ones(3, np.float32))
    assert rough_products(lowered(lambda x: x @ x, np.eye(3)))


@pytest.fixture(scope="module")
def sharded():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "support.sharded_process"]
    printed = subprocess.check_output(
        command, cwd=Path(__file__).parents[1], env=os.environ | settings, timeout=900
    )
    return json.loads(printed)


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_a_sharded_batch_stays_sharded_and_gives_the_same_answers(sharded, axes):
    # Under a caller's own `vmap` the devices share flags; and rows, where JAX refuses `shard_map`.
    refused = axes == "Explicit" and jax.__version_info__ >= (0, 11)
    under_vmap = {"all-reduce", "all-gather"} if refused else {"all-reduce"}
    for case in ("exact", "kalman", "kernel", "particle", "plain", "vmap"):
        found = sharded[f"{case}-{axes}"]
        # Resampling turns a difference in rounding into one of Monte Carlo size.
        assert found["sharded"] and found["gap"] < (0.15 if case == "particle" else 1e-4), case
        assert set(found["talk"]) <= (under_vmap if case == "vmap" else set()), case
    assert sharded[f"gradient-{axes}"]["gap"] < 1e-4
    assert sharded[f"gradient-{axes}"]["talk"] == ["all-reduce"]
