"""The particle engine's fit and bootstrap filter in plain, vectorised NumPy, as a peer to time."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular

GRID = np.geomspace(0.01, 10, 16).astype(np.float32)
SINGLE = np.float32


class Regression(NamedTuple):
    waves: Any  # (d, J)
    mean: Any  # (P, outputs)
    root: Any  # (P, P)
    variance: Any  # (outputs,)
    dof: Any


class Arrays(NamedTuple):
    dynamics: list
    rotations: list
    observation: Regression
    centre: Any
    scale: Any


def arrays_of(model):
    def bank(maps):
        waves = np.asarray(maps.frequencies).mT / np.asarray(maps.length_scale)[:, None, None]
        fields = [waves / SINGLE(np.sqrt(waves.shape[1] / 2)), *maps.maps().weights]
        return [Regression(*own) for own in zip(*map(np.asarray, fields), strict=True)]

    units = np.asarray(model.channels.centre), np.asarray(model.channels.scale)
    return Arrays(
        bank(model.dynamics), np.asarray(model.rotation), *bank(model.observation), *units
    )


def features(x, waves):
    angles, size = x @ waves, SINGLE(waves.shape[1] ** -0.5)
    parts = [np.ones_like(x[..., :1]), x, size * np.sin(angles), size * np.cos(angles)]
    return np.concatenate(parts, axis=-1)


def log_student(error, variance, dof):
    """Up to a constant, which the particles share to within rounding."""
    return -(np.log(variance) + (dof + 1) * np.log1p(error**2 / (dof * variance))).sum(-1) / 2


def systematic(rng, weights, size):
    total = np.cumsum(weights)
    found = np.searchsorted(total, (rng.random() + np.arange(size)) * (total[-1] / size))
    return found.clip(max=len(weights) - 1)


class Shared:
    """One posterior for all particles."""

    def __init__(self, regression, particles):
        self.map = regression

    def inherit(self, ancestors):
        pass

    def predict(self, x, rows):
        phi = features(x, self.map.waves)
        spread = phi @ self.map.root
        inflation = 1 + np.einsum("np,np->n", spread, spread)[:, None]
        return phi @ self.map.mean, inflation * self.map.variance, self.map.dof

    def learn(self, error, rows):
        pass


class Separate:
    """A posterior for each particle, with rank-one updates."""

    def __init__(self, regression, particles):
        waves, mean, root, variance, dof = regression
        self.waves = waves
        self.own = [
            np.repeat(a[None], particles, 0) for a in (mean, root, variance * dof, dof[None])
        ]

    def inherit(self, ancestors):
        self.own = [array[ancestors] for array in self.own]

    def predict(self, x, rows):
        mean, root, squares, dof = (array[rows] for array in self.own)
        phi = features(x, self.waves)[:, None]
        self.spread = phi @ root
        self.inflation = 1 + (self.spread**2).sum(-1)
        return (phi @ mean)[:, 0], self.inflation * squares / dof, dof

    def learn(self, error, rows):
        mean, root, squares, dof = (array[rows] for array in self.own)
        gain = root @ self.spread.mT
        mean += gain * (error / self.inflation)[:, None]
        root -= gain * (self.spread / (self.inflation + np.sqrt(self.inflation))[:, None])
        squares += error**2 / self.inflation
        dof += 1


def bootstrap(arrays, y, per_class, online):
    """Each row's class probabilities, for ordinal classes, with rho on a grid."""
    rng, classes = np.random.default_rng(0), len(arrays.dynamics)
    size, kind = classes * per_class, Separate if online else Shared
    *dynamics, observation = maps = [kind(m, size) for m in (*arrays.dynamics, arrays.observation)]
    label, own = np.arange(size) // per_class, np.arange(size)
    current = (label[:, None] == np.arange(classes)).astype(SINGLE)
    allowed = (np.abs(label[:, None] - np.arange(classes)) == 1).astype(SINGLE)
    grid = np.tile(GRID * np.exp(-GRID) / np.sum(GRID * np.exp(-GRID)), (size, classes, 1))
    run, visits, probs = np.ones((size, 1), SINGLE), current.copy(), []
    x = rng.standard_normal((size, len(arrays.rotations[0])), SINGLE)
    weights = np.ones(size, SINGLE)
    for row, value in enumerate((y - arrays.centre) / arrays.scale):
        if row:
            hazards = GRID / (GRID + run)
            hazard = np.einsum("ng,ng->n", grid[own, label], hazards)[:, None]
            urn = allowed * (grid @ GRID + visits)
            mass = weights[:, None] * (hazard * urn / urn.sum(1)[:, None] + (1 - hazard) * current)
            ancestors = np.concatenate([systematic(rng, m + 1e-37, per_class) for m in mass.T])
            weights, old, x = mass.sum(0)[label], label[ancestors], x[ancestors]
            left, hazards, grid = (old != label)[:, None], hazards[ancestors], grid[ancestors]
            updated = grid[own, old] * np.where(left, hazards, 1 - hazards)
            grid[own, old] = updated / updated.sum(1)[:, None]
            run, visits = np.where(left, 1, run[ancestors] + 1), visits[ancestors] + current
            for each in maps:
                each.inherit(ancestors)
            for number, (each, rotation) in enumerate(zip(dynamics, arrays.rotations, strict=True)):
                rows = slice(number * per_class, (number + 1) * per_class)
                mean, variance, dof = each.predict(x[rows], rows)
                error = np.sqrt(variance) * rng.standard_t(dof, mean.shape).astype(SINGLE)
                each.learn(error, rows)
                x[rows] = (mean + error) @ rotation.T
        mean, variance, dof = observation.predict(x, slice(None))
        observation.learn(value - mean, slice(None))
        log_weights = np.log(weights + 1e-37) + log_student(value - mean, variance, dof)
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        probs.append(weights @ current)
    return np.array(probs)


def regress(x, targets, frequencies):
    """The posterior at the length scale and prior variance of highest evidence, and its b."""
    best, dof, squared = None, 2 + len(x), targets.T @ targets
    for scale in 2.0 ** np.arange(-3, 3):
        waves = (frequencies / scale).astype(SINGLE)
        phi = features(x.astype(SINGLE), waves).astype(float)
        gram, cross = phi.T @ phi, phi.T @ targets
        for gain in 10.0 ** np.arange(-2, 5):
            ridge = 1 / np.where(np.arange(len(gram)) <= x.shape[1], 1e3, gain)
            lower = cho_factor(gram + np.diag(ridge), lower=True)
            mean = cho_solve(lower, cross)
            scatter = 0.002 * np.eye(len(squared)) + squared - cross.T @ mean
            shared = np.log(ridge).sum() / 2 - np.log(lower[0].diagonal()).sum()
            evidence = np.sum(shared - dof / 2 * np.log(scatter.diagonal()))
            if best is None or evidence > best[0]:
                best = evidence, waves, mean, lower[0], scatter
    _, waves, mean, lower, scatter = best
    root = solve_triangular(lower, np.eye(len(lower)), lower=True).T
    return Regression(waves, mean.astype(SINGLE), root, scatter.diagonal() / dof, dof), scatter


def guide(observation, line, value):
    """Two Gauss-Newton steps for all rows at once."""
    slope, noise = line
    waves, mean = observation.waves, observation.mean
    precision = np.tile((slope / noise) @ slope.T, (len(value), 1, 1))
    pull, count = value @ (slope / noise).T, waves.shape[1]
    for _ in range(2):
        x = np.linalg.solve(precision + np.eye(2), pull[..., None])[..., 0].astype(SINGLE)
        phi = features(x, waves)
        rotated = np.concatenate([phi[:, 3 + count :], -phi[:, 3 : 3 + count]], axis=1)
        rates = np.stack([rotated @ (np.tile(w, 2)[:, None] * mean[3:]) for w in waves], axis=1)
        jacobian = mean[1:3] + rates
        scaled = jacobian / observation.variance
        error = value - phi @ mean + (x[:, None] @ jacobian)[:, 0]
        precision, pull = scaled @ jacobian.mT, (scaled @ error[..., None])[..., 0]
    return precision, pull


def redraw(rng, dynamics, rotations, observation, line, value, labels, follows, old):
    """Filter chunks of 100 rows side by side with 8 particles, and draw each backwards."""
    index = np.roll(np.arange(len(old)), rng.integers(100)).reshape(-1, 100).T
    precision, pull = guide(observation, line, value)
    chunks = np.arange(index.shape[1])
    x, weights = np.repeat(old[index[0] - 1, None], 8, 1), np.ones((len(chunks), 8))
    variances, dofs = (np.array([m[field] for m in dynamics]) for field in (3, 4))
    kept = []
    for rows in index:
        label, known = labels[rows], follows[rows, None, None]
        location = np.zeros_like(x)
        for number, own in enumerate(dynamics):
            phi = features(x[label == number].reshape(-1, 2).astype(SINGLE), own.waves)
            location[label == number] = (phi @ own.mean).reshape(-1, 8, 2)
        prior = (
            location * known,
            np.where(known, variances[label, None], 1),
            dofs[label, None, None],
        )
        levels = (rng.random((len(chunks), 1)) + np.arange(8)) / 8 * weights.sum(1)[:, None]
        ancestors = (weights.cumsum(1)[:, None, :-1] < levels[..., None]).sum(-1)
        mean, rotation = prior[0][chunks[:, None], ancestors], rotations[label]
        total = rotation.mT @ precision[rows] @ rotation + np.eye(2) / prior[1]
        inverse = np.linalg.inv(np.linalg.cholesky(total))
        noise = rng.standard_normal(x.shape)
        rotated = ((pull[rows, None] @ rotation + mean / prior[1]) @ inverse.mT + noise) @ inverse
        x = rotated @ rotation.mT
        phi = features(x.reshape(-1, 2).astype(SINGLE), observation.waves)
        error = value[rows, None] - (phi @ observation.mean).reshape(len(chunks), 8, -1)
        logs = log_student(rotated - mean, *prior[1:]) + (noise**2).sum(-1) / 2
        logs += log_student(error, observation.variance, observation.dof)
        weights = np.exp(logs - logs.max(1)[:, None])
        kept.append((rows, x, rotated, logs, prior))
    new, later = np.empty_like(old), 0
    for rows, x, rotated, logs, prior in reversed(kept):
        chosen = np.argmax(logs + later + rng.gumbel(size=logs.shape), axis=1)
        new[rows] = x[chunks, chosen]
        later = log_student(rotated[chunks, chosen, None] - prior[0], *prior[1:])
    return new


def fit(y, labels):
    """Batch training of a batch of labelled series, with two latent dimensions."""
    rng, follows = np.random.default_rng(0), np.indices(labels.shape)[1].ravel() > 0
    y, labels = y.reshape(-1, y.shape[-1]).astype(float), labels.ravel()
    value = (y - y.mean(0)) / y.std(0)
    x = value @ np.linalg.eigh(value.T @ value)[1][:, -2:]
    frequencies = rng.standard_normal((labels.max() + 2, 2, 50))
    for number in range(6):
        values, axes = np.linalg.eigh(np.cov(x.T))
        x = (x - x.mean(0)) @ (axes / np.sqrt(values)) @ axes.T
        observation, dynamics, rotations = regress(x, value, frequencies[-1])[0], [], []
        for label, own in enumerate(frequencies[:-1]):
            rows = np.flatnonzero(follows & (labels == label))
            found, scatter = regress(x[rows - 1], x[rows], own)
            squares, rotation = np.linalg.eigh(scatter)
            mean = (found.mean @ rotation).astype(SINGLE)
            dynamics.append(found._replace(mean=mean, variance=squares / found.dof))
            rotations.append(rotation)
        slope = x.T @ value / len(x)
        line, rotations = (slope, (value - x @ slope).var(0)), np.array(rotations)
        if number < 5:
            x = redraw(rng, dynamics, rotations, observation, line, value, labels, follows, x)
    return Arrays(dynamics, rotations, observation, y.mean(0), y.std(0))
