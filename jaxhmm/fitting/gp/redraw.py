"""Redrawing the training states, given the labels and the current maps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import log_sum_exp, map_in_batches, matmul
from jaxhmm.fitting.gp.rows import CHUNK, JoinedRows
from jaxhmm.inference.particle.classes import MarkovSequence
from jaxhmm.inference.particle.draws import normal, resample, uniforms
from jaxhmm.inference.particle.maps import GaussianProcesses, solve
from jaxhmm.inference.particle.model import SwitchingGP
from jaxhmm.inference.particle.online import OnlineFilter
from jaxhmm.inference.particle.proposal import Proposal
from jaxhmm.inference.particle.system import SwitchingMaps, bounded, log_evidence, standard_if
from jaxhmm.inputs.series import Rows

PARTICLES = 8
CHUNKS_AT_ONCE = 64
PRIOR_ROWS = 100

States = Float[Array, "latent rows"]


def _draw_chunk(
    system: SwitchingMaps, uniform: Array, before: Array, rows: JoinedRows
) -> tuple[Array, Array]:
    """Filter one chunk, whose arrays have rows first, and draw one path backwards."""

    def propose(row: JoinedRows) -> Proposal:
        variance = jnp.where(~row.follows | (row.labels < 0), 1, system.dynamics.noise[row.labels])
        guide = system.guide(row.value, row.seen)
        return Proposal.of(guide, system.rotation[row.labels], variance, adapts=False)

    def forward(carry: tuple[Array, Array], item: tuple) -> tuple[tuple[Array, Array], tuple]:
        (state, log_weight), (uniform, proposal, (value, seen, label, follows)) = carry, item
        own, rotation = jax.tree.map(lambda x: x[label], (system.dynamics, system.rotation))
        predicted = standard_if(~follows | (label < 0), own.predict(bounded(state)))
        ancestors = resample(uniform[0, 0], jnp.exp(log_weight), PARTICLES)
        prior = predicted._replace(location=predicted.location[:, ancestors])
        rotated, log_proposal = proposal.draw(normal(uniform[2:]), prior)
        state = matmul(rotation, rotated)
        log_weight = prior.log_density(rotated).sum(axis=0) - log_proposal
        log_weight += log_evidence(system.observation.predict(state), value, seen)
        log_total = log_sum_exp(log_weight)
        term = jnp.where(seen.any(), log_total - jnp.log(PARTICLES), 0)
        return (state, log_weight - log_total), (state, rotated, log_weight, predicted, term)

    def backward(log_later: Array, item: tuple) -> tuple[Array, Array]:
        state, rotated, log_weight, predicted, gumbel = item
        chosen = jnp.argmax(log_weight + log_later + gumbel)
        return predicted.log_density(rotated[:, chosen, None]).sum(axis=0), state[:, chosen]

    start = jnp.tile(before[:, None], PARTICLES), jnp.zeros(PARTICLES)
    _, (*kept, terms) = jax.lax.scan(forward, start, (uniform, jax.vmap(propose)(rows), rows))
    gumbel = -jnp.log(-jnp.log(uniform[:, 1]))
    return jax.lax.scan(backward, start[1], (*kept, gumbel), reverse=True)[1], terms.sum()


def in_chunks(
    system: SwitchingMaps, key: PRNGKeyArray, table: JoinedRows, old: States
) -> tuple[States, Array]:
    """Redraw chunks side by side, each from the old state before it. Also return log p(y)."""
    shift, uniform = uniforms(key, (), (old.shape[1] // CHUNK, CHUNK, 2 + len(old), PARTICLES))
    system = system._replace(
        dynamics=system.dynamics.certain(), observation=system.observation.certain()
    )
    # The cuts move each time. Row 0 follows nothing, so the rows can wrap around.
    shift = (shift * CHUNK).astype(int)

    index = (jnp.arange(old.shape[1]).reshape(-1, CHUNK) + shift) % old.shape[1]
    before = old.T[index[:, 0] - 1]
    chunks = uniform, before, jax.tree.map(lambda x: x.T[index], table)
    new, terms = map_in_batches(lambda chunk: _draw_chunk(system, *chunk), chunks, CHUNKS_AT_ONCE)
    return new.reshape(-1, len(old))[jnp.arange(index.size) - shift].T, terms.sum()


def _weakened(bank: GaussianProcesses) -> GaussianProcesses:
    """The same maps, known only as well as a few rows would tell."""
    examples = bank.examples
    share = PRIOR_ROWS / jnp.maximum(matmul(examples.owner, examples.counts()), PRIOR_ROWS)
    examples = examples.replace(weight=examples.weight * share[:, None])
    weights = solve((bank.length_scale, bank.prior_variance, bank.frequencies), examples)
    solution = bank.solution.replace(mean=weights.mean, root=weights.root)
    return bank.replace(examples=examples, solution=solution)


@traces.kept(0, lambda *_: xla.QUICK)
def in_sequence(model: SwitchingGP, key: PRNGKeyArray, table: JoinedRows) -> States:
    """The paper's training: a filter whose particles learn their own posteriors row by row.

    One filter runs through all classes, and starts from a weakened copy of `model`, so that they
    share their coordinates. The path of the heaviest last particle is returned.
    """
    weak = model.replace(
        dynamics=_weakened(model.dynamics), observation=_weakened(model.observation)
    )
    system = weak.system(solved=True)
    classes, length = len(system.rotation), len(table.labels)
    even = jnp.full((classes, classes), 1 / classes)
    engine = OnlineFilter(system._replace(process=MarkovSequence(even[0], even)), PARTICLES, True)
    y = jnp.where(table.seen.T, system.channels.restore(table.value.T), jnp.nan)
    rows = Rows(y, labels=table.labels)
    end, (_, past) = engine.scan(engine.init(key), rows, jnp.int32(length), ~table.follows)

    def back(particle: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        own, place = jnp.divmod(particle, PARTICLES)
        return item[0][own, place], matmul(system.rotation[own], item[1][own, :, place])

    last = jnp.argmax(end.log_weight).astype(jnp.int32)
    return jax.lax.scan(back, last, (past.ancestors, past.rotated), reverse=True)[1].T
