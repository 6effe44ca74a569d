"""Finding the classes, and their number, by agglomerative clustering of the rows' dynamics.

A linear model needs several regimes for one class with curved dynamics, so its criteria overcount.
Here every class has a Gaussian-process map of its own. The search starts with too many classes,
and alternates EM with merging the two whose rows one map explains best.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.cluster.vq import vq
from scipy.linalg import solve_triangular
from scipy.special import xlogy

from jaxhmm.chains.markov import MarkovChain
from jaxhmm.emissions.precomputed import Precomputed
from jaxhmm.fitting.gp import surrogate
from jaxhmm.fitting.gp.rows import CHUNK, JoinedRows
from jaxhmm.fitting.gp.search import FREQUENCIES, Form
from jaxhmm.fitting.gp.start import STATE_FLOOR
from jaxhmm.inference.exact.model import HMM

MOST_CLASSES = 12
SPARE_CLASSES = 4
SPLIT = 3
# The search sees at most so many chunks, spread over the rows. Some give way to rare episodes:
# chunks that a first fit explains worse than any of its own, by so many nats a row.
CHUNKS, EPISODES, WORSE_BY = 48, 8, 0.5
FIRST_RUN = 16
FIRST_STEPS, STEPS = 10, 4
SETTLED = 0.005
LEAST_STAY, MOST_STAY = 0.9, 0.998
# Student t noise, so that a class is not spent on a few rows that another fits badly.
DOF = 8.0
# What the classes cost, in nats: each by itself, and for each nat of their entropy in each row.
CLASS_PENALTY, ENTROPY_PENALTY = 10.0, 0.05
# A map misses part of the curvature that it has to fit, and a further class would gain that. So the
# entropy's penalty rises by this share of what a row gains from curved maps over linear ones.
MISFIT, LARGEST_MISFIT = 0.5, 0.35

Labels = Int[np.ndarray, " rows"]


class Partition(NamedTuple):
    labels: Labels
    log_likelihood: float
    sizes: Int[np.ndarray, " classes"]

    def score(self, entropy_penalty: float = ENTROPY_PENALTY) -> float:
        entropy = -xlogy(self.sizes, self.sizes / self.sizes.sum()).sum()
        return self.log_likelihood - CLASS_PENALTY * len(self.sizes) - entropy_penalty * entropy


class Excerpt(NamedTuple):
    """Whole chunks of rows, with their states and the features of their predecessors."""

    state: surrogate.States
    designs: list[np.ndarray]
    usable: np.ndarray
    model: HMM  # of a table with a column for each class that there may be

    def sums(self, labels: Labels) -> list[np.ndarray]:
        members = (np.flatnonzero(self.usable & (labels == k)) for k in range(labels.max() + 1))
        return [surrogate.sums(self.state, self.designs, rows) for rows in members]

    def regress(self, sums: np.ndarray) -> surrogate.DynamicsFit:
        return surrogate.regress(sums, len(self.state), STATE_FLOOR)

    def log_density(
        self, fit: surrogate.DynamicsFit, own: np.ndarray | bool
    ) -> Float[np.ndarray, " rows"]:
        """Under one class. Each of its `own` rows is predicted as if it had been left out."""
        whitener = solve_triangular(np.linalg.cholesky(fit.gram), np.eye(len(fit.gram)), lower=True)
        spread = self.designs[fit.design] @ whitener.T.astype(np.float32)
        leverage = np.einsum("rf,rf->r", spread, spread)
        inflation = np.where(own, 1 / (1 - leverage).clip(1e-6), 1 + leverage)
        errors = fit.errors(self.state, self.designs, slice(None)) * np.where(own, inflation, 1)
        (distances, log_size), size = fit.distances(errors), len(errors)
        tail = (DOF + size) * np.log1p(distances / (inflation * (DOF - 2)))
        return np.where(self.usable, -(tail + log_size + size * np.log(inflation)) / 2, 0)

    def stay(self, labels: Labels) -> float:
        """The probability of staying. Classes that switch all the time would only be a mixture."""
        return np.clip(np.mean((labels == np.roll(labels, 1))[self.usable]), LEAST_STAY, MOST_STAY)

    def smooth(self, columns: list[np.ndarray], stay: float) -> tuple[Labels, float]:
        """The likeliest classes, and the log-likelihood."""
        count, most = len(columns), self.model.n_regimes
        table = np.full((len(self.usable), most), -np.inf, np.float32)
        table[:, :count] = np.transpose(columns)
        # No row is possible in a column beyond `count`, but a chain with no zeros runs faster.
        target = np.where(np.arange(most) < count, 1, 1e-4)
        leave = (1 - stay) * target / max(count - 1, 1) * (1 - np.eye(most))
        chain = MarkovChain(leave + np.diag(1 - leave.sum(axis=1)), target / target.sum())
        model = self.model.replace(chain=chain)
        result = model.smooth(table.reshape(-1, CHUNK, most))
        return np.asarray(result.regimes).ravel(), np.sum(
            np.asarray(result.log_likelihood), dtype=float
        )

    def refine(self, labels: Labels, steps: int, fewest: int) -> tuple[Labels, float]:
        """Classification EM. A class that loses its rows is dropped, while over `fewest` remain."""
        for _ in range(steps):
            fits = map(self.regress, self.sums(labels))
            columns = [self.log_density(fit, labels == k) for k, fit in enumerate(fits)]
            found, log_likelihood = self.smooth(columns, self.stay(labels))
            changed, kept = np.mean((found != labels)[self.usable]), np.unique(found[self.usable])
            if len(kept) < fewest:
                break
            labels = np.searchsorted(kept, found).clip(max=len(kept) - 1)
            if changed < SETTLED:
                break
        return labels, log_likelihood

    def merged(self, labels: Labels) -> Labels:
        """With the two classes joined that lose the least evidence by it."""
        sums = self.sums(labels)
        alone = [self.regress(each).log_evidence for each in sums]
        pairs, stay = np.zeros((len(sums), len(sums))), self.stay(labels)
        np.add.at(pairs, (labels[:-1], labels[1:]), self.usable[1:])

        def gain(pair: tuple[int, int]) -> float:
            first, second = pair
            switches = (pairs[first, second] + pairs[second, first]) * -np.log(1 - stay)
            together = self.regress(sums[first] + sums[second]).log_evidence
            return together - alone[first] - alone[second] + switches

        first, second = max(itertools.combinations(range(len(sums)), 2), key=gain)
        return np.where(labels == second, first, labels - (labels > second))

    def agglomerate(self, labels: Labels, fewest: int) -> list[Partition]:
        """The partitions on the way down to `fewest` classes."""
        found = []
        while True:
            labels, log_likelihood = self.refine(labels, STEPS, fewest)
            sizes = np.bincount(labels[self.usable], minlength=labels.max() + 1)
            found.append(Partition(labels, float(log_likelihood), sizes))
            if len(sizes) <= fewest:
                return found
            labels = self.merged(labels)

    def search(
        self, labels: Labels, classes: int | None, rng: np.random.Generator
    ) -> list[Partition]:
        """Merging cannot part classes that the start confused, so the best are then split again."""
        found = self.agglomerate(labels, classes or 1)
        best = _best(found, classes)
        if (parts := min(self.model.n_regimes // len(best.sizes), SPLIT)) == 1:
            return found
        labels = self.refine(
            parts * best.labels + _random_runs(len(labels), parts, rng), FIRST_STEPS, classes or 1
        )[0]
        return found + self.agglomerate(labels, classes or 1)


def _random_runs(rows: int, count: int, rng: np.random.Generator) -> Labels:
    runs = np.arange(rows) // np.clip(rows // count, 1, FIRST_RUN)
    return rng.permutation(runs[-1] + 1)[runs] % count


def _by_level(excerpt: Excerpt, count: int, rng: np.random.Generator) -> Labels:
    """Each row's nearest of `count` states, which are seeded as in k-means++."""
    points, distances = excerpt.state.T, np.ones(len(excerpt.usable))
    centres = points[:0]
    for _ in range(count):
        odds = excerpt.usable * (distances**2 + 1e-12)
        centres = np.vstack([centres, rng.choice(points, p=odds / odds.sum())])
        labels, distances = vq(points, centres)
    return labels


def _best(
    found: list[Partition], classes: int | None, penalty: float = ENTROPY_PENALTY
) -> Partition:
    allowed = (each for each in found if classes in (None, len(each.sizes)))
    return max(allowed, key=lambda each: each.score(penalty))


def cluster(
    table: JoinedRows, form: Form, classes: int | None, key: Array
) -> tuple[Labels, dict[int, float]]:
    """Each row's class and, unless their number is given, the score of each number."""
    state, usable = surrogate.read_states(table, 1, form.latent_dim, False), table.has_predecessor()
    before, most = np.roll(state, 1, axis=1), max(MOST_CLASSES, (classes or 0) + SPARE_CLASSES)
    model = HMM(MarkovChain(np.full((most, most), 1 / most)), Precomputed(most))
    chunks = np.arange(len(usable)).reshape(-1, CHUNK)
    chunks = chunks[usable[chunks].any(axis=1)]

    def excerpt(rows: np.ndarray, waves: int) -> Excerpt:
        return Excerpt(
            state[:, rows], surrogate.designs(before[:, rows], waves), usable[rows], model
        )

    def spread(count: int) -> np.ndarray:
        return np.unique(np.arange(count) * len(chunks) // count)

    def start_on(rows: np.ndarray) -> tuple[Excerpt, Labels]:
        linear, runs = excerpt(rows, 0), _random_runs(len(rows), most, rng)
        return linear, linear.refine(runs, FIRST_STEPS, classes or 1)[0]

    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    rows, waves, penalty = chunks[spread(CHUNKS)].ravel(), 0, ENTROPY_PENALTY
    linear, start = start_on(rows)
    if len(chunks) > CHUNKS:
        whole, firsts = excerpt(chunks.ravel(), 0), map(linear.regress, linear.sums(start))
        logs = functools.reduce(np.maximum, (whole.log_density(fit, False) for fit in firsts))
        means = logs.reshape(chunks.shape).sum(axis=1) / usable[chunks].sum(axis=1)
        worst = np.argsort(means)[:EPISODES]
        if len(worst := worst[means[worst] < means[spread(CHUNKS)].min() - WORSE_BY]):
            rows = chunks[np.union1d(worst, spread(CHUNKS - len(worst)))].ravel()
            linear, start = start_on(rows)
    levels = linear.refine(_by_level(linear, most, rng), FIRST_STEPS, classes or 1)[0]
    found = linear.search(start, classes, rng) + linear.search(levels, classes, rng)
    if frequencies := min(form.n_features, FREQUENCIES):
        curved = excerpt(rows, frequencies).search(start, classes, rng)
        best = _best(curved, classes)
        gain = (best.log_likelihood - linear.refine(best.labels, 1, 1)[1]) / best.sizes.sum()
        # One curved map can pass for linear classes at several levels, so those win ties.
        if best.score(0) > _best(found, classes).score(0) + CLASS_PENALTY:
            found, waves, penalty = (
                curved,
                frequencies,
                penalty + np.clip(MISFIT * gain, 0, LARGEST_MISFIT),
            )
    chosen = excerpt(rows, waves)
    best = _best(found, classes, penalty)
    fits, stay = list(map(chosen.regress, chosen.sums(best.labels))), chosen.stay(best.labels)
    labels = np.zeros(len(usable), int)
    for first in range(0, len(chunks), len(rows) // CHUNK):
        some = np.resize(chunks[first : first + len(rows) // CHUNK], len(rows))
        part = excerpt(some, waves)
        labels[some] = part.smooth([part.log_density(fit, False) for fit in fits], stay)[0]
    counts = () if classes else {len(each.sizes) for each in found}
    return labels, {count: _best(found, count, penalty).score(penalty) for count in counts}
