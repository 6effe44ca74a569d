"""The default method: its equations, and that it learns what it is not told."""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.models_kernel import noisy, runs

import jaxhmm as jh
from jaxhmm.backend import platform
from jaxhmm.inference.kernel.filter_bank import BANK

ROWS = 8000
THREE = jh.Gaussian([0.0, 1.5, 3.0], sd=[1.0, 1.0, 1.0])


class PlainFilter:
    """One filter of the bank, as a plain Markov filter on (phase, regime)."""

    def __init__(self, design, size):
        self.design, self.size = design, size
        self.first = (1 - design.rate) * np.eye(size) + design.rate / size
        self.transition, self.information, self.log_weight = self.first, 0.0, 0.0
        self.restart()

    def restart(self):
        self.probs = np.full(self.design.phases * self.size, 1 / (self.design.phases * self.size))

    def ahead(self):
        phases, stay = self.design.phases, np.diag(self.transition.diagonal())
        matrix = np.kron(np.eye(phases), stay)
        matrix += np.kron(np.eye(phases, k=-1), np.eye(self.size) - stay)
        matrix += np.kron(np.eye(phases, k=phases - 1), self.transition - stay)
        jump = 1e-4 * (phases > 1)
        return (self.probs @ ((1 - jump) * matrix + jump / len(matrix))).reshape(phases, -1)

    def absorb(self, ratios):
        joint = self.ahead() * ratios
        seen = self.probs[: self.size, None] * self.transition * ratios / joint.sum()
        score = seen - seen.sum(1)[:, None] * self.transition
        self.information = 0.9995 * self.information + score**2
        if self.design.learns:
            transition = (
                self.transition * np.exp(score / (self.information + 0.5)) + 1e-6 * self.first
            )
            self.transition = transition / transition.sum(1)[:, None]
        self.probs, self.log_weight = (
            joint.ravel() / joint.sum(),
            0.999 * self.log_weight + np.log(joint.sum()),
        )


def unit(mass):
    return mass / mass.sum(-1, keepdims=True)


def run_bank(bank, ratios):
    """The prior, the innovation and the scaled context of each row."""
    last = average = unit(np.ones(ratios.shape[1]))
    found = []
    for member in bank:
        member.restart()
    for row in ratios:
        prior = unit(sum(np.exp(member.log_weight) * member.ahead().sum(0) for member in bank))
        context, last = np.r_[last / 0.3, average / 0.1], unit(prior * row)
        average = 0.95 * average + 0.05 * last
        found.append((prior, last - prior, context))
        for member in bank:
            member.absorb(row)
    return [np.array(column) for column in zip(*found, strict=True)]


def tilted(prior, innovation, context, before, after):
    age = np.subtract.outer(range(len(prior)), range(len(prior)))
    kernel = np.exp(-0.5 * np.sum((context[:, None] - context) ** 2, -1))
    kernel *= (age != 0) & (age <= before) & (age >= -after)
    score, information = kernel @ innovation, kernel @ innovation**2
    step = score / np.hypot(information + 2, score / 2)
    return unit(prior * np.exp(step * (1 - 1 / prior.shape[1])))


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", [False, True])
def test_primed_filter_and_smoother_match_a_numpy_transcription(float64, accelerator):
    table = -0.5 * (noisy(runs(3, 230, 9))[:, None] - [0, 1.5, 3]) ** 2
    table[[50, 120]], table[70, 1] = np.nan, -np.inf
    primer, ratios = np.split(np.exp(np.nan_to_num(table, neginf=-np.inf)), [30])

    def weights(primer, ratios, passes, reach):
        bank = [PlainFilter(design, 3) for design in BANK]
        parts = [run_bank(bank, rows) for rows in (primer, *[ratios] * passes)]
        joined = map(np.concatenate, zip(parts[0], parts[-1], strict=True))
        return tilted(*joined, *reach)[len(primer) :]

    model = jh.KernelHMM(jh.Precomputed(3), window=100, reference=table[:30])
    with platform.as_accelerator(accelerator):
        result, smoothed = model.filter(table[30:]), model.smooth(table[30:])
    causal = weights(primer, ratios, 1, (100, 0))
    assert_allclose(result.probs, unit(causal * ratios), atol=1e-9)
    assert_allclose(result.log_predictive, np.log(np.sum(causal * ratios, 1)), atol=1e-9)
    forward = weights(primer, ratios, 2, (50, 50))
    backward = weights(primer[::-1], ratios[::-1], 2, (50, 50))[::-1]
    shares = 1 / 3 + unit(forward * ratios).sum(0)
    expected = unit(forward * backward * ratios / shares)
    assert_allclose(smoothed.probs, expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("regimes", [2, 5])
def test_an_accelerator_leaves_the_same_state_as_a_cpu(regimes, float64):
    tables = np.random.default_rng(regimes).normal(size=(2, 45, regimes))
    model, found = jh.KernelHMM(jh.Precomputed(regimes), window=20), []
    for accelerator in (False, True):
        with platform.scheduled_for(accelerator):
            found.append(model.filter([tables[0], tables[1, :38]]))
    chex.assert_trees_all_close(*found, atol=1e-10)


def error(posterior, regimes):
    return np.mean(np.asarray(posterior.regimes) != regimes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transition",
    [0.1 + 0.7 * np.roll(np.eye(3), 1, 1), [[0.99, 0.01, 0], [0.1, 0.8, 0.1], [0, 0.1, 0.9]]],
    ids=["cycle", "uneven"],
)
def test_error_is_close_to_that_of_the_true_chain(transition):
    truth = jh.HMM(jh.MarkovChain(transition), THREE)
    regimes, y = map(np.asarray, truth.sample(jax.random.key(0), ROWS))
    for verb in ("filter", "smooth"):
        ours, best = (getattr(model, verb)(y) for model in (jh.KernelHMM(THREE), truth))
        assert error(ours, regimes) < error(best, regimes) + 0.02


def test_regular_durations_beat_the_best_markov_chain():
    lengths = np.ceil(np.random.default_rng(0).gamma(25, 0.8, ROWS)).astype(int)
    regimes = np.repeat(np.arange(ROWS) % 3, lengths)[:ROWS]
    chain = jh.MarkovChain(0.95 * np.eye(3) + 0.05 * np.roll(np.eye(3), 1, 1))
    y = noisy(regimes, 1)
    ours, markov = jh.KernelHMM(THREE).filter(y), jh.HMM(chain, THREE).filter(y)
    assert error(ours, regimes) < error(markov, regimes) - 0.01


def test_the_kernel_finds_an_order_that_no_filter_of_the_bank_can():
    # Regimes 1 and 2 take turns to follow regime 0, so a Markov chain can give each only a half.
    table = np.where(np.eye(3)[np.array([0, 1, 0, 2])[np.arange(500) % 4]], 0, -9.0)
    kernel, bank_alone = (
        jh.KernelHMM(jh.Precomputed(3), bandwidth=bandwidth, lags=3).filter(table).log_predictive
        for bandwidth in (None, (1, 1, 1e9))
    )
    assert np.exp(bank_alone[401::2]).mean() < 0.55
    assert np.exp(kernel[401::2]).mean() > 0.7


def test_probabilities_are_calibrated():
    truth = jh.HMM(jh.MarkovChain(0.02 + 0.94 * np.eye(3)), THREE)
    regimes, y = map(np.asarray, truth.sample(jax.random.key(1), ROWS))
    probs, happened = np.asarray(jh.KernelHMM(THREE).filter(y).probs), np.eye(3)[regimes]
    for low in (0.0, 0.25, 0.5, 0.75):
        among = (probs >= low) & (probs < low + 0.25)
        assert abs(probs[among].mean() - happened[among].mean()) < 0.05
