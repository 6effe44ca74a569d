"""A user's own model, which has an engine and no chain or emission of the library's."""

import jax
import jax.numpy as jnp

import jaxhmm as jh
from jaxhmm.core.compiled import Sizes
from jaxhmm.core.engine import Engine, Estimate


class LevelsEngine(Engine):
    model: "Levels"

    def init(self, key):
        return jnp.full(len(self.model.mean), 1 / len(self.model.mean))

    def step(self, belief, row):
        seen = ~jnp.isnan(row.y[0])
        logs = jax.scipy.stats.norm.logpdf(
            jnp.where(seen, row.y[0], 0), self.model.mean, self.model.sd
        )
        logs = jnp.where(seen, logs, 0)
        peak = jax.lax.stop_gradient(jnp.max(logs, where=row.allowed(len(logs)), initial=-jnp.inf))
        joint = belief * jnp.exp(jnp.where(row.allowed(len(logs)), logs - peak, -jnp.inf))
        probs = joint / joint.sum()
        return probs @ self.model.transition, Estimate(probs, jnp.log(joint.sum()) + peak)

    def smooth(self, belief, rows, length):
        belief, (filtered, terms, _) = self.filter(belief, rows, length)

        def back(later, item):
            probs, is_last = item
            transition = self.model.transition
            own = jnp.where(is_last, probs, probs * (transition @ (later / (probs @ transition))))
            return own, own

        ends = jnp.arange(len(terms)) >= length - 1
        smoothed = jax.lax.scan(back, filtered[-1], (filtered, ends), reverse=True)[1]
        return belief, Estimate(smoothed, terms)


class Levels(jh.Model):
    """Switching means with one noise. The first row's regimes are equally likely."""

    transition: jax.Array = jh.parameter(jh.simplex)
    mean: jax.Array = jh.parameter()
    sd: jax.Array = jh.parameter(jh.positive, shared=True)

    def engine(self, hint):
        return LevelsEngine(self)

    def sizes(self):
        return Sizes(regimes=self.mean.shape[-1], channels=1)

    @property
    def batch_shape(self):
        return self.mean.shape[:-1]


class Scales(Levels):
    """With a noise for each regime, so that one can collapse."""

    sd: jax.Array = jh.parameter(jh.positive)


def as_hmm(model):
    """The same likelihood from the library's own blocks, and the options that fit it alike."""
    regimes = len(model.mean)
    chain = jh.MarkovChain(model.transition, [1 / regimes] * regimes)
    emission = jh.Gaussian(model.mean, jnp.broadcast_to(model.sd, regimes))
    switching = ["level"] + ["variance"] * model.sd.ndim
    return {"start": jh.HMM(chain, emission), "fixed": ["chain.initial"], "switching": switching}
