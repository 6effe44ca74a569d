"""The two figures of Vasilyev (2014). benchmarks/vasilyev.py draws them."""

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxhmm as jh
from jaxhmm.inference.kernel.systems import solve_adaptive


def figure_1(emission, lag=0.75):
    """The densities after a row at `lag`, their slopes, and the best-conditioned system."""

    def density(value):
        return jax.numpy.exp(emission.log_density(value[None], np.full((1, 1), lag), np.zeros(0)))

    values = np.linspace(-4, 5.5, 600, dtype=np.float32)
    densities, slopes = jax.vmap(density)(values), jax.vmap(jax.jacfwd(density))(values)
    matrices = jax.numpy.stack([np.ones_like(densities), densities, slopes], 1)
    solution = solve_adaptive(matrices, matrices.mean(-1))
    figure = Figure(figsize=(7, 8), layout="constrained")
    axes = figure.subplots(4, sharex=True)
    for axis, curves, name in zip(axes, (densities, slopes), ("f", "f'"), strict=False):
        for regime, style in enumerate(("-", "--")):
            axis.plot(values, curves[:, regime], style, color="black", label=f"regime {regime}")
        axis.set_ylabel(name)
    axes[0].legend()
    axes[2].step(values, solution.system, color="black")
    axes[2].set(ylabel="chosen system", yticks=[1, 2, 3])
    axes[3].semilogy(values, solution.condition, color="black")
    axes[3].set(ylabel="its condition number", xlabel="value of the row")
    return figure


def figure_2(truth, regimes, y):
    """One series, and each method's estimate of its regimes."""
    models = {"exact": truth}
    for method in ("plain", "adaptive", "likelihood"):
        models[method] = jh.KernelHMM(truth.emission, method)
    figure = Figure(figsize=(10, 11), layout="constrained")
    axes = iter(figure.subplots(2 + 2 * len(models), sharex=True))

    def show(values, title, color):
        axis = next(axes)
        axis.plot(values, color=color, linewidth=0.8, drawstyle="steps-mid")
        axis.set_title(title, loc="left", fontsize=9)

    show(regimes, "hidden regime", "black")
    show(y[:, 0], "observed series", "black")
    for number, (name, model) in enumerate(models.items()):
        for verb in ("filter", "smooth"):
            found = getattr(model, verb)(y).regimes
            show(found, f"{name}, {verb}: {np.mean(found != regimes):.1%} wrong", f"C{number}")
    figure.axes[-1].set_xlabel("row")
    return figure
