"""Time the particle engine beside vectorised NumPy transcriptions of the same equations.

python benchmarks/speed_particle.py [--only fit frozen online] [--memory frozen|online]

Both sides use float32, except for NumPy's
batch regression, which needs float64.
"""

import argparse
import resource

import ajirak_numpy as transcription
import jax
import numpy as np
import timing

import jaxhmm as jh
from jaxhmm.datasets import ajirak

# Particles and rows.
SHAPES = {
    "frozen": ((256, 1024), (3000, 256), (16_384, 64)),
    "online": ((100, 128), (500, 64), (2000, 64)),
}
CROWDS = {"frozen": 100_000, "online": 2000}


def fitted(training):
    return jh.fit_gp(*training, ordinal=True, latent_dim=2, n_features=50).model


def race_fits(training):
    def check(model, arrays, name):
        ours = transcription.arrays_of(model)
        np.testing.assert_allclose(ours.observation.variance, arrays.observation.variance, 0.2)
        noises = ([np.sum(each.variance) for each in side.dynamics] for side in (ours, arrays))
        np.testing.assert_allclose(*noises, rtol=0.3)

    calls = {"jaxhmm": lambda: fitted(training), "NumPy": lambda: transcription.fit(*training)}
    return timing.race(calls, check)


def race_filters(model, y):
    def check(ours, theirs, name):
        assert np.abs(np.asarray(ours) - theirs).mean() < 0.05, "the answers differ"

    arrays, per_class = transcription.arrays_of(model), model.n_particles // model.n_regimes
    calls = {
        "jaxhmm": lambda: model.filter(y).probs,
        "NumPy": lambda: transcription.bootstrap(arrays, y, per_class, model.online),
    }
    return timing.race(calls, check)


def print_peak_memory(model, y, kind):
    model = model.with_options(n_particles=CROWDS[kind], online=kind == "online")
    jax.block_until_ready(model.filter(y[:40]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{model.n_particles:,} particles, {kind}: {peak:.2f} GiB for the process, fit included")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=["fit", *SHAPES], default=["fit", *SHAPES])
    parser.add_argument("--memory", choices=CROWDS, help="print the peak memory of many particles")
    options = parser.parse_args(arguments)
    keys = jax.random.split(jax.random.key(0), 4)
    world = ajirak.World.draw(keys[0], 10, 0.3, 0.5)
    training = tuple(map(np.asarray, world.training(keys[1])))
    y = np.asarray(world.signals(keys[3], ajirak.short_test(keys[2], 1024)))
    if options.memory:
        return print_peak_memory(fitted(training), y, options.memory)
    table = timing.Table("Particle engine")
    if "fit" in options.only:
        table.add("fit_gp", "30,000 rows", race_fits(training))
    model = fitted(training)
    for kind in filter(SHAPES.get, options.only):
        for particles, rows in SHAPES[kind]:
            crowd = model.with_options(
                n_particles=particles, proposal="bootstrap", online=kind == "online"
            )
            shape = f"{crowd.n_particles:,} particles, {rows:,} rows"
            table.add(f"bootstrap filter, {kind}", shape, race_filters(crowd, y[:rows]))
    table.close()


if __name__ == "__main__":
    main()
