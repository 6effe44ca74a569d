"""Run the verbs on batches spread over four devices, and print what became of them as JSON."""

import json
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support.models_exact import markov_autoregression
from support.models_kalman import kim_with_a_diffuse_level
from support.models_kernel import kernel_likelihood
from support.models_particle import switching_gp

SERIES = 8


def filtered(model, y):
    return model.filter(y).probs


def every_verb(model, y):
    past = model.filter(y)
    state, probs = model.step(past.state, y[..., 0, :])
    ahead = model.forecast(state=state, horizon=2).mean
    return past.regimes, probs, ahead, model.smooth(y).probs, model.viterbi(y)


def gradient(model, y):
    return jax.grad(lambda model: model.log_likelihood(y).sum())(model)


def mapped(model, y):
    return jax.vmap(model.filter)(y).probs


CASES = {
    "exact": (markov_autoregression, every_verb),
    "gradient": (markov_autoregression, gradient),
    "vmap": (markov_autoregression, mapped),
    "kalman": (kim_with_a_diffuse_level, mapped),
    "kernel": (kernel_likelihood, filtered),
    "particle": (switching_gp, filtered),
}


def spread(y, kind, sizes):
    names = ("a", "b")[: len(sizes)]
    mesh = jax.make_mesh(sizes, names, (kind,) * len(sizes))
    return jax.device_put(y, NamedSharding(mesh, PartitionSpec(*names)))


def judged(found, expected, y):
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    gaps = [
        np.abs(np.asarray(a) - b).max() / np.abs(b).max()
        for a, b in zip(found, expected, strict=True)
    ]
    rank = y.ndim - 2
    own = y.sharding.shard_shape(y.shape)[:rank]
    sharded = all(array.sharding.shard_shape(array.shape)[:rank] == own for array in found)
    return {"gap": float(np.max(gaps)), "sharded": sharded}


def main():
    report = {}
    for name, (example, verb) in CASES.items():
        model, one = example()
        y = np.stack([np.roll(one, shift, 0) for shift in range(SERIES)]).astype(np.float32)
        call = jax.jit(lambda y, model=model, verb=verb: verb(model, y))
        expected = jax.device_get(call(y))
        for kind in (AxisType.Auto, AxisType.Explicit):
            sharded = spread(y, kind, (4,))
            compiled = call.lower(sharded).compile()
            talk = re.findall(r" (all-gather|all-reduce|all-to-all)", compiled.as_text())
            found = judged(compiled(sharded), expected, sharded) | {"talk": sorted(set(talk))}
            report[f"{name}-{kind.name}"] = found
            if name == "vmap":  # the same answer from a plain call, on a batch with two axes
                sharded = spread(y.reshape(2, 4, *one.shape), kind, (2, 2))
                found = judged(filtered(model, sharded), expected.reshape(2, 4, -1, 2), sharded)
                report[f"plain-{kind.name}"] = found | {"talk": []}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
