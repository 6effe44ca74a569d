"""The model that `fit_labelled` builds, made by hand so that the conformance suite needs no fit."""

import numpy as np
from support.models_exact import series

import jaxhmm as jh
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inference.particle.novelty import Novelty
from jaxhmm.inference.tempered import Background, Rescaled, TemperedHMM

COV = np.array([[[1.0, 0.4], [0.4, 1.0]], [[1.5, -0.2], [-0.2, 0.8]]])
MEAN = np.array([[-0.6, -0.5], [0.6, 0.7]])


def logistic(seed=0):
    slopes = 0.3 * np.random.default_rng(seed).normal(size=(2, 4, 2))
    return jh.Logistic(
        [0.2, -0.1],
        slopes,
        [0.1, 0.0],
        COV[0],
        [[0.0, 0.3]],
        [0.8, 1.1],
        (3,),
        [0.2, -0.1],
        [0.5, 3.0],
    )


def blend():
    still = jh.Gaussian(MEAN, cov=COV)
    moving = jh.Autoregression(MEAN / 2, [[0.5], [0.3]], cov=COV, dof=5.0)
    parts = (logistic(0), moving, still, logistic(1))
    weights, powers = [0.1, 0.4, 0.3, 0.2], [1.0, 0.3, 0.5, 2.0]
    return jh.Blend(parts, (moving, still), weights, powers, [0.6, 0.4], 1.4)


def tempered_blend():
    """Of three channels, the middle one is dead."""
    channels = Channels([0.7, 5.0, 0.8], [1.2, 1.0, 1.3], [25.0, 0.0, 25.0], [1.0, 0.0, 0.0])
    chain = jh.MarkovChain([[0.9, 0.1], [0.2, 0.8]], [0.6, 0.4])
    walk = jh.Autoregression([[0, 0]], [[0.9]], cov=COV[:1], dof=4.0)
    background = Background(jh.Gaussian([[0, 0]], cov=2 * COV[:1]), (walk,))
    emission = Rescaled(blend(), channels, (0, 2))
    return TemperedHMM(chain, emission, 0.1, Novelty(), background), series(3)


EXAMPLES = [tempered_blend]
