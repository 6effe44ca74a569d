"""Training a `SwitchingGP` of one form on labelled rows."""

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import to_float_array
from jaxhmm.fitting.gp.redraw import in_sequence
from jaxhmm.fitting.gp.rows import Prepared
from jaxhmm.fitting.gp.search import Form
from jaxhmm.fitting.gp.start import first_states
from jaxhmm.fitting.gp.training import ROUNDS, train
from jaxhmm.fitting.validation import count_chain
from jaxhmm.inference.particle.maps import RowsByMap
from jaxhmm.inference.particle.model import SwitchingGP
from jaxhmm.inference.particle.novelty import Novelty


def fit_form(
    prepared: Prepared,
    form: Form,
    key: Array,
    ordinal: bool,
    sequential: bool = False,
    rounds: int = ROUNDS,
) -> tuple[SwitchingGP, Float[Array | np.ndarray, ""]]:
    """Returns the model, and the log-likelihood of the standardised rows given their labels."""
    table, classes = prepared.table, prepared.classes
    groups = RowsByMap.of(table.pair_labels(), classes), RowsByMap.of(table.seen.any(axis=0) - 1, 1)
    # Training has no extreme values.
    channels = prepared.channels.replace(extremes=None)

    def train_from(state: Array, rounds: int) -> tuple[SwitchingGP, Array]:
        inputs = table, channels, groups, to_float_array(state)
        return train(form.n_features, key, *inputs, np.bool_(form.memory), np.int32(rounds))

    with jax.default_matmul_precision("highest"):
        state = first_states(table, classes, form.latent_dim, form.discriminant)
    table = table._replace(value=to_float_array(table.value))
    if sequential:
        state, rounds = in_sequence(train_from(state, 0)[0], key, table), 0
    # Further rounds would turn the states from the discriminants to the main axes.
    model, total = train_from(state, min(rounds, 1) if form.discriminant else rounds)
    chain = model.chain.replace(ordinal=ordinal)
    if form.counted:
        chain = count_chain(prepared.labelled(), ordinal, False, even=True)
    tempering = None if form.tempering == 1 else to_float_array(form.tempering)
    changes = {"chain": chain, "tempering": tempering, "novelty": Novelty()}
    return model.replace(channels=prepared.channels, **changes), total
