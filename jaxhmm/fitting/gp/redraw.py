"""Redrawing the training states, given the labels and the current maps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import log_sum_exp, matmul
from jaxhmm.fitting.gp.start import Table
from jaxhmm.inference.particle.classes import Markov
from jaxhmm.inference.particle.draws import resample, uniforms
from jaxhmm.inference.particle.maps import GaussianProcesses, Map, solve
from jaxhmm.inference.particle.model import SwitchingGP
from jaxhmm.inference.particle.online import OnlineFilter
from jaxhmm.inference.particle.proposal import draw_guided
from jaxhmm.inference.particle.regression import Student
from jaxhmm.inference.particle.system import System, bounded, log_evidence, standard_if
from jaxhmm.inputs.series import Rows

CHUNK = 128
PARTICLES = 8
CHUNKS_AT_ONCE = 64
ANCHOR_ROWS = 100

States = Float[Array, "latent rows"]


def _certain(function: Map) -> Map:
    """The map without its weights' uncertainty, which is slight at its own training rows."""
    weights = function.weights
    return function._replace(weights=weights._replace(root=weights.root[..., :0]))


def _draw_chunk(system: System, chance: Array, before: Array, rows: Table) -> tuple[Array, ...]:
    """Filter one chunk, whose arrays have rows first, and draw one path backwards."""

    def forward(carry: tuple[Array, Array], item: tuple) -> tuple[tuple[Array, Array], tuple]:
        (state, log_weight), (uniform, (value, seen, label, follows)) = carry, item
        own, rotation = jax.tree.map(lambda x: x[label], (system.dynamics, system.rotation))
        law = standard_if(~follows | (label < 0), own.predict(bounded(state)))
        ancestors = resample(uniform[0, 0], jnp.exp(log_weight), PARTICLES)
        prior = law._replace(location=law.location[:, ancestors])
        turned, log_proposal = draw_guided(uniform[2:], prior, system.guide(value, seen), rotation)
        state = matmul(rotation, turned)
        log_weight = prior.log_density(turned).sum(axis=0) - log_proposal
        log_weight += log_evidence(system.observation.predict(state), value, seen)
        log_total = log_sum_exp(log_weight)
        term = jnp.where(seen.any(), log_total - jnp.log(PARTICLES), 0)
        return (state, log_weight - log_total), (state, turned, log_weight, law, term)

    def backward(log_later: Array, item: tuple[Array, ...]) -> tuple[Array, Array]:
        state, turned, log_weight, law, gumbel = item
        chosen = jnp.argmax(log_weight + log_later + gumbel)
        return Student(*law).log_density(turned[:, chosen, None]).sum(axis=0), state[:, chosen]

    start = jnp.tile(before[:, None], PARTICLES), jnp.zeros(PARTICLES)
    _, (*kept, terms) = jax.lax.scan(forward, start, (chance, rows))
    gumbel = -jnp.log(-jnp.log(chance[:, 1]))
    return jax.lax.scan(backward, start[1], (*kept, gumbel), reverse=True)[1], terms.sum()


def in_chunks(system: System, key: PRNGKeyArray, table: Table, old: States) -> tuple[States, Array]:
    """Redraw chunks side by side, each from the old state before it. Also return log p(y)."""
    shift, chance = uniforms(key, (), (old.shape[1] // CHUNK, CHUNK, 2 + len(old), PARTICLES))
    system = system._replace(
        dynamics=_certain(system.dynamics), observation=_certain(system.observation)
    )
    # The cuts move each time. Row 0 follows nothing, so the rows can wrap around.
    shift = (shift * CHUNK).astype(int)

    index = (jnp.arange(old.shape[1]).reshape(-1, CHUNK) + shift) % old.shape[1]
    before = old.T[index[:, 0] - 1]
    chunks = chance, before, jax.tree.map(lambda x: x.T[index], table)
    # Equal batches, since a remainder would be compiled separately.
    size = max(n for n in range(1, CHUNKS_AT_ONCE + 1) if len(before) % n == 0)
    new, terms = jax.lax.map(lambda chunk: _draw_chunk(system, *chunk), chunks, batch_size=size)
    return new.reshape(-1, len(old))[jnp.arange(index.size) - shift].T, terms.sum()


def _anchor(bank: GaussianProcesses) -> GaussianProcesses:
    """The same maps, known only as well as a few rows would tell."""
    examples = bank.examples
    share = ANCHOR_ROWS / jnp.maximum(matmul(examples.owner, examples.counts()), ANCHOR_ROWS)
    examples = examples.replace(weight=examples.weight * share[:, None])
    weights = solve((bank.length_scale, bank.prior_variance, bank.frequencies), examples)
    solution = bank.solution.replace(mean=weights.mean, root=weights.root)
    return bank.replace(examples=examples, solution=solution)


@traces.kept(0, lambda *_: xla.QUICK)
def in_sequence(model: SwitchingGP, key: PRNGKeyArray, table: Table) -> States:
    """The paper's training: a filter whose particles learn their own posteriors row by row.

    One filter runs through all classes, and starts from a faint copy of `model`, so that they
    share their coordinates. The path of the heaviest last particle is returned.
    """
    faint = model.replace(dynamics=_anchor(model.dynamics), observation=_anchor(model.observation))
    system = faint.system(solved=True)
    classes, length = len(system.rotation), len(table.labels)
    even = jnp.full((classes, classes), 1 / classes)
    engine = OnlineFilter(system._replace(process=Markov(even[0], even)), PARTICLES, True)
    y = jnp.where(table.seen.T, system.channels.restore(table.value.T), jnp.nan)
    rows = Rows(y, labels=table.labels)
    belief, (_, trace) = engine.scan(engine.init(key), rows, jnp.int32(length), ~table.follows)

    def back(particle: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        return item[0][particle], item[1][:, particle]

    last = jnp.argmax(belief.log_weight).astype(jnp.int32)
    return jax.lax.scan(back, last, (trace.ancestors, trace.state), reverse=True)[1].T
