"""Posteriors by summing over every path of regimes, with scipy's densities and no recursion."""

import itertools

import numpy as np
from scipy import special, stats
from support.blocks import Laplace

import jaxhmm as jh


def stationary(matrix):
    values, vectors = np.linalg.eig(np.asarray(matrix, float).T)
    vector = vectors[:, np.argmin(np.abs(values - 1))].real
    return vector / vector.sum()


def _matrix(chain, covariates):
    if isinstance(chain, jh.MarkovChain):
        return np.asarray(chain.transition)
    return special.softmax(np.asarray(chain.intercept) + np.asarray(chain.effects) @ covariates, 1)


def _duration_law(chain, longest=3000):
    """P(a run of each regime lasts n rows), for n = 1 .. longest."""
    lengths = np.arange(1, longest + 1)
    if isinstance(chain, jh.YuleSimon):
        rho, cap = np.asarray(chain.rho)[:, None], chain.cap
        head, rest = stats.yulesimon.pmf(lengths[: cap - 1], rho), stats.yulesimon.sf(cap - 1, rho)
        stay = cap / (rho + cap)
    else:
        table = np.asarray(chain.durations)
        head, rest, cap = table[:, :-1], table[:, -1:], table.shape[1]
        stay = np.zeros_like(rest) if chain.tail is None else np.asarray(chain.tail)[:, None]
    return np.hstack([head, rest * (1 - stay) * stay ** (lengths[cap - 1 :] - cap)])


def prior_of(chain, covariates):
    """A function from a path to its probability."""
    if isinstance(chain, jh.MarkovChain | jh.CovariateChain):

        def markov(path):
            matrices = [
                _matrix(chain, None if covariates is None else covariates[t])
                for t in range(len(path))
            ]
            first = stationary(matrices[0]) if chain.initial is None else np.asarray(chain.initial)
            return first[path[0]] * np.prod(
                [matrices[t][path[t - 1], path[t]] for t in range(1, len(path))]
            )

        return markov
    size, law = chain.n_regimes, _duration_law(chain)
    moves = (
        (1 - np.eye(size)) / (size - 1)
        if chain.transition is None
        else np.asarray(chain.transition)
    )
    at_least = law[:, ::-1].cumsum(1)[:, ::-1]
    # Seen from a random row, the rest of a run lasts n rows in proportion to P(length >= n).
    opening = stationary(moves)[:, None] * at_least
    opening = (
        opening / opening.sum()
        if chain.initial is None
        else np.asarray(chain.initial)[:, None] * law
    )

    def semi_markov(path):
        runs = [(regime, len(list(rows))) for regime, rows in itertools.groupby(path)]
        mass = 1.0
        for number, (regime, length) in enumerate(runs):
            lengths = (
                opening[regime] if number == 0 else moves[runs[number - 1][0], regime] * law[regime]
            )
            mass *= lengths[length - 1 :].sum() if number == len(runs) - 1 else lengths[length - 1]
        return mass

    return semi_markov


def _noise_density(emission, index, residual):
    seen = ~np.isnan(residual)
    if emission.cov is None:
        cov = np.diag(np.broadcast_to(np.asarray(emission.sd)[index], residual.shape) ** 2)
    else:
        cov = np.asarray(emission.cov)[index]
    cov, dof = cov[seen][:, seen], getattr(emission, "dof", None)
    if dof is None:
        return stats.multivariate_normal.pdf(residual[seen], cov=cov)
    return stats.multivariate_t.pdf(residual[seen], shape=cov, df=float(dof[index]))


def channel_densities(emission, y, exog, regime):
    """Of the families whose channels are independent and have no lags; None for the others."""

    def own(name):
        return np.asarray(getattr(emission, name), float)[regime]

    if isinstance(emission, jh.Product):
        ends = np.cumsum([part.n_channels for part in emission.parts])
        found, groups = (
            np.zeros(len(y)),
            emission.channels or np.split(np.arange(len(y)), ends[:-1]),
        )
        for part, channels in zip(emission.parts, map(list, groups), strict=True):
            found[channels] = channel_densities(part, y[channels], exog, regime)
        return found
    if isinstance(emission, jh.ZeroInflated):
        inner = (1 - own("zero")) * channel_densities(emission.emission, y, exog, regime)
        return np.where(y == 0, own("zero") + (0 if hasattr(emission, "sd") else inner), inner)
    effect = 0 if getattr(emission, "exog", None) is None else own("exog") @ exog
    if isinstance(emission, jh.Gamma):
        shape = (own("mean") / own("sd")) ** 2
        return stats.gamma.pdf(y, shape, scale=own("mean") / shape)
    if isinstance(emission, jh.VonMises):
        return stats.vonmises.pdf(y, own("concentration"), own("mean"))
    if isinstance(emission, jh.Poisson):
        return stats.poisson.pmf(y, own("rate") * np.exp(effect))
    if isinstance(emission, jh.NegativeBinomial):
        size = own("size")
        return stats.nbinom.pmf(y, size, size / (size + own("mean") * np.exp(effect)))
    if isinstance(emission, jh.Bernoulli):
        probs = special.expit(special.logit(own("probs")) + effect)
        return np.where(y == (emission.values or (0, 1))[1], probs, 1 - probs)
    if isinstance(emission, jh.Categorical):
        odds = np.atleast_2d(own("probs") * np.exp(effect))
        symbols = emission.symbols or [range(odds.shape[1])] * len(y)
        each = zip(odds / odds.sum(1, keepdims=True), symbols, y, strict=True)
        return np.array([dict(zip(s, p, strict=False)).get(v, np.nan) for p, s, v in each])
    return None


def row_density(emission, y, exog, row, regimes):
    """`regimes` holds the regime of the row, and then those of its lags."""
    now, lags, regime = y[row], y[max(row - emission.order, 0) : row][::-1], regimes[0]
    given = np.zeros(0) if exog is None else exog[row]
    if (
        len(lags) < emission.order
        or np.isnan(lags).any()
        or np.isnan(given).any()
        or np.isnan(now).all()
    ):
        return 1.0
    own = {
        name: np.asarray(v)[regime]
        for name, v in vars(emission).items()
        if hasattr(v, "ndim") and v.ndim
    }
    effect = own["exog"] @ given if "exog" in own else 0
    seen = ~np.isnan(now)
    if isinstance(emission, jh.Precomputed):
        return np.exp(now[regime])
    if isinstance(emission, jh.Multinomial):
        probs = own["probs"][seen]
        return stats.multinomial.pmf(now[seen], now[seen].sum(), probs / probs.sum())
    if (each := channel_densities(emission, now, given, regime)) is not None:
        return each[seen].prod()
    if isinstance(emission, jh.GaussianMixture):
        parts = enumerate(zip(own["weights"], own["mean"], strict=True))
        return sum(w * _noise_density(emission, (regime, m), now - mean) for m, (w, mean) in parts)
    if isinstance(emission, Laplace):
        return stats.laplace.pdf(now, own["centre"], own["scale"]).prod()
    if isinstance(emission, jh.HamiltonAutoregression):
        lags = lags - np.asarray(emission.mean)[list(regimes[1:])].reshape(lags.shape)
    mean = own.get("mean", own.get("intercept")) + effect
    for lag, values in enumerate(lags):
        mean = mean + np.dot(own["ar"][lag], values)
    return _noise_density(emission, regime, now - mean)


def all_paths(model, y, exog=None, covariates=None, labels=None):
    """Every path, (paths, T), and its joint probability with the data."""
    y, memory = np.reshape(y, (len(y), -1)), model.emission.memory
    paths = list(itertools.product(range(model.n_regimes), repeat=len(y)))
    prior, known = prior_of(model.chain, covariates), {}

    def density(row, path):
        key = (row, path[max(row - memory, 0) : row + 1][::-1])
        if key not in known:
            allowed = labels is None or labels[row] in (-1, path[row])
            known[key] = allowed * row_density(model.emission, y, exog, *key)
        return known[key]

    mass = [prior(path) * np.prod([density(row, path) for row in range(len(y))]) for path in paths]
    return np.array(paths), np.array(mass)


def marginals(paths, mass):
    return np.einsum("p,ptk->tk", mass / mass.sum(), np.eye(paths.max() + 1)[paths])


def sequential(transition, initial, table):
    """The textbook forward-backward and Viterbi recursions, in float64 logs."""
    with np.errstate(divide="ignore"):
        moves, prior = np.log(transition), np.log(initial)
    add = np.logaddexp.reduce
    forward, best = np.empty_like(table), np.empty_like(table)
    forward[0] = best[0] = prior + table[0]
    for row in range(1, len(table)):
        forward[row] = add(forward[row - 1][:, None] + moves, 0) + table[row]
        best[row] = np.max(best[row - 1][:, None] + moves, 0) + table[row]
    backward, path = np.zeros_like(table), [best[-1].argmax()]
    for row in range(len(table) - 2, -1, -1):
        backward[row] = add(moves + table[row + 1] + backward[row + 1], 1)
        path.append(np.argmax(best[row] + moves[:, path[-1]]))
    laws = special.softmax(forward, 1), special.softmax(forward + backward, 1)
    return add(forward[-1]), *laws, np.array(path[::-1])
