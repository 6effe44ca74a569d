"""The experiments of Ajirak et al. (2024): accuracy, detection delays and the three figures.

python benchmarks/ajirak.py [--seeds 5] [--only low,high] [--out DIR]
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import numpy as np
from ajirak_references import oracle, printed_filter, printed_training
from matplotlib.figure import Figure

import jaxhmm as jh
from jaxhmm.datasets import ajirak

LOW, HIGH = (0.1, 0.1), (0.3, 0.5)


def draw(seed, noise, channels=10, series=1, rows=10_000):
    """A world, its training set, and both tests as (classes, signals)."""
    keys = jax.random.split(jax.random.key(seed), 5)
    world = ajirak.World.draw(keys[0], channels, *noise)
    walks = {"long": ajirak.long_test(), "short": ajirak.short_test(keys[2])}
    tests = {
        name: (classes, world.signals(key, classes))
        for key, (name, classes) in zip(keys[3:], walks.items(), strict=True)
    }
    return world, world.training(keys[1], series, rows), tests


def scores(tests, **methods):
    """Percent of rows right and mean detection delay, for each method and test."""
    found = {}
    for method, probs_of in methods.items():
        for test, (classes, y) in tests.items():
            estimate = np.asarray(probs_of(y)).argmax(axis=-1)
            right = 100 * np.mean(estimate == classes)
            found[method, test] = right, float(jh.metrics.detection_delay(classes, estimate))
    return found


def filtered(model):
    return lambda y: model.filter(y).probs


def against_oracle(seed, **setting):
    world, training, tests = draw(seed, **setting)
    model = jh.fit_gp(*training, ordinal=True).model
    return scores(
        tests,
        filter=filtered(model),
        smoother=lambda y: model.smooth(y).probs,
        oracle=partial(oracle, jax.random.key(seed), world),
    )


def few_rows(seed, noise):
    _, training, tests = draw(seed, noise, rows=200)
    model = jh.fit_gp(*training, ordinal=True).model
    return scores(tests, frozen=filtered(model), online=filtered(model.with_options(online=True)))


def no_labels(seed):
    world, _, tests = draw(seed, LOW)
    walk_key, signal_key = jax.random.split(jax.random.key(1000 + seed))
    classes = ajirak.short_test(walk_key, 30_000)
    y = world.signals(signal_key, classes)
    model = jh.fit_gp(y).model
    print(f"Seed {seed}: {model.n_regimes} classes found", flush=True)
    if model.n_regimes != 3:
        model = jh.fit_gp(y, n_regimes=3).model
    order = np.argsort(jh.metrics.best_relabelling(classes, model.filter(y)))
    tests = {"own rows": (classes, y), "short": tests["short"]}
    return scores(tests, filter=lambda y: model.filter(y).probs[:, order])


def trainings(seed):
    _, training, tests = draw(seed, HIGH)
    key = jax.random.key(seed)
    sequential = jh.fit_gp(*training, ordinal=True, training="sequential").model
    printed = partial(printed_filter, key, printed_training(key, training[0]))
    return scores(tests, sequential=filtered(sequential), printed=printed)


EXPERIMENTS = {
    "low": (
        "Noise 0.1 / 0.1, 50 series of 200 rows for each class",
        partial(against_oracle, noise=LOW, series=50, rows=200),
    ),
    "high": ("Noise 0.3 / 0.5, one series for each class", partial(against_oracle, noise=HIGH)),
    "15": ("15 channels, noise 0.3 / 0.5", partial(against_oracle, noise=HIGH, channels=15)),
    "100": ("100 channels, noise 0.3 / 0.5", partial(against_oracle, noise=HIGH, channels=100)),
    "paper": (
        "The paper's protocol: one series for each class, noise 0.1 / 0.1",
        partial(against_oracle, noise=LOW),
    ),
    "few-low": ("200 training rows for each class, noise 0.1 / 0.1", partial(few_rows, noise=LOW)),
    "few-high": (
        "200 training rows for each class, noise 0.3 / 0.5",
        partial(few_rows, noise=HIGH),
    ),
    "unlabelled": ("No labels, 30,000 rows of the short walk, noise 0.1 / 0.1", no_labels),
    "training": ("Training by particle filter, noise 0.3 / 0.5", trainings),
}


def print_table(title, experiment, seeds):
    runs = [experiment(seed) for seed in seeds]
    print(f"\n{title}\n{'method':<12}{'test':<10}{'right %':>8}{'delay':>8}   each seed")
    for method, test in runs[0]:
        each = np.array([run[method, test] for run in runs])
        right, delay = np.median(each, axis=0)
        listed = " ".join(f"{value:.1f}" for value in each[:, 0])
        print(f"{method:<12}{test:<10}{right:8.2f}{delay:8.1f}   {listed}", flush=True)


def print_novelty(seeds):
    print("\nOne class left out of training, noise 0.1 / 0.1, 50 series, the short test")
    print("left out  lowest AUC  median AUC  most false alarms, %")
    for unknown in range(3):
        found = []
        for seed in seeds:
            _, (y, labels), tests = draw(seed, LOW, series=50, rows=200)
            known, (classes, test) = labels[:, 0] != unknown, tests["short"]
            model = jh.fit_gp(y[known], labels[known] - (labels[known] > unknown)).model
            novelty, novel = np.asarray(model.filter(test).novelty), np.asarray(classes) == unknown
            auc = np.mean(novelty[novel, None] > novelty[~novel])
            found.append((auc, 100 * np.mean(novelty[~novel] > 0.5)))
        auc, alarms = np.transpose(found)
        print(f"{unknown:8}  {auc.min():10.3f}  {np.median(auc):10.3f}  {alarms.max():20.1f}")


def draw_figures(out):
    out.mkdir(parents=True, exist_ok=True)
    for number, channels in ((1, 10), (3, 15)):
        world, training, _ = draw(0, LOW, channels, series=50, rows=200)
        classes = ajirak.long_test()
        states, y = world.simulate(jax.random.key(number), classes)
        probs = np.asarray(jh.fit_gp(*training, ordinal=True).model.filter(y).probs)
        panels = {"Class probabilities": probs, "State": states, f"{channels} channels": y}
        save(out / f"ajirak_figure_{number}.png", panels, (3, 1))
        if number == 1:
            panels = {
                "Expected class, and the true one": np.c_[probs @ np.arange(3), classes],
                "Decided class, and the true one": np.c_[probs.argmax(axis=1), classes],
                "Class probabilities": probs,
            }
            save(out / "ajirak_figure_2.png", panels, (1, 3))
    print(f"\nFigures are in {out}")


def save(path, panels, grid):
    figure = Figure(figsize=(12, 2 + 2 * grid[0]), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(*grid), panels.items(), strict=True):
        axes.plot(lines, linewidth=0.8)
        axes.set(title=title, xlabel="Row")
        if title == "Class probabilities":
            axes.legend([f"Class {number}" for number in range(3)], loc="center right")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default=",".join([*EXPERIMENTS, "novelty", "figures"]))
    parser.add_argument("--out", type=Path, default=Path("ajirak_figures"))
    options = parser.parse_args()
    wanted = options.only.split(",")
    if unknown := set(wanted) - {*EXPERIMENTS, "novelty", "figures"}:
        parser.error(
            f"--only takes {', '.join(EXPERIMENTS)}, novelty and figures, not {min(unknown)}"
        )
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for name in wanted:
        if name == "figures":
            draw_figures(options.out)
        elif name == "novelty":
            print_novelty(seeds)
        else:
            print_table(*EXPERIMENTS[name], seeds)


if __name__ == "__main__":
    main()
