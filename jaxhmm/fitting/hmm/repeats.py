"""Repeated values, which a density cannot be compared with until it is known what they are.

Rounded data have a resolution, which bounds the noise. A value that is far more common than its
neighbours is an atom; with lags, that may be whatever the last value was. All shapes here are
fixed, so the survey also runs under a caller's trace.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxhmm.backend.numerics import float_dtype, map_flagged, namespace
from jaxhmm.fitting.hmm.collapse import FEWEST_REPEATS, QUIETEST
from jaxhmm.fitting.rows import FitRows
from jaxhmm.inputs.units import SURVEYED_ROWS

MOST_ATOMS = 3  # of a channel
LAST_VALUE = MOST_ATOMS  # its place among the atoms
COMMONER = 2.5  # times as many rows as a neighbouring value has
FEWEST_RETURNS = 20  # to a value, for it to be an atom beside the last value
NEIGHBOURS = 4  # on each side, where the values are not rounded


class Repeats(NamedTuple):
    """Of each fit and channel."""

    n_distinct: Any
    levels: Any  # whether it has no more values than there are regimes
    resolution: Any  # 0 if it is not rounded
    atoms: Any  # (fits, channels, MOST_ATOMS + 1): the commonest first, and then LAST_VALUE
    shares: Any  # of the values, on each atom; 0 where there is none

    @property
    def comparable(self) -> Any:
        return (self.resolution > 0) | self.levels | self.shares[..., :LAST_VALUE].any(-1)


def survey(rows: FitRows, channels: Any, regimes: int, has_lags: bool) -> Repeats:
    """What is repeated in the marked `channels`."""
    xp, parts = namespace(), []
    for y in rows.flat(xp=xp):
        last = xp.roll(y, 1, 1) if has_lags else None
        if y.shape[1] > SURVEYED_ROWS:  # not by a stride, which could match a period
            chosen = np.random.default_rng(0).choice(y.shape[1], SURVEYED_ROWS, replace=False)
            y, last = y[:, chosen], None if last is None else last[:, chosen]
        finite = xp.isfinite(y := y.swapaxes(1, 2))
        ordered = xp.sort(y := xp.where(finite, y, np.nan))  # NaN comes last
        n_repeats = xp.sum(ordered[..., 1:] == ordered[..., :-1], 2)
        n_distinct = finite.sum(2) - n_repeats
        few = ((n_distinct <= regimes) | ~channels).all(1, keepdims=True)
        repeated = channels & (n_repeats >= FEWEST_REPEATS - 1)
        none = xp.zeros((*repeated.shape, MOST_ATOMS + 1), float_dtype())
        found = map_flagged(_of_channel, repeated & ~few, (ordered,), (none[..., 0], none, none))
        if last is not None:
            last = last.swapaxes(1, 2)
            unchanged = channels & ~few & (xp.sum(y == last, 2) >= FEWEST_REPEATS)
            found = map_flagged(_with_last_value, unchanged, (y, last, *found), found)
        parts.append(Repeats(n_distinct, repeated & few, *found))
    return rows.by_fit(parts)


def _of_channel(ordered: Any) -> tuple[Any, Any, Any]:
    """The resolution, the atoms and their shares."""
    with np.errstate(invalid="ignore", divide="ignore"):
        ordered = ordered.astype(float_dtype())
        distinct, counts = _runs(ordered, ordered)
        resolution = _resolution(ordered, distinct)
        found = _atoms(ordered, distinct, counts, resolution)
    return resolution, *(namespace().pad(each, (0, 1)) for each in found)


def _with_last_value(y: Any, last: Any, *found: Any) -> tuple[Any, Any, Any]:
    """What `_of_channel` has `found`; or, if the last value is an atom, what the other rows say."""
    xp, y, last = namespace(), y.astype(float_dtype()), last.astype(float_dtype())

    def on_atoms(atoms: Any, shares: Any) -> Any:
        return (y[:, None] == atoms) & (shares > 0)

    steps = xp.where(on_atoms(*found[1:]).any(1), np.nan, y - last)
    beside = [xp.sum((step > 0) & (step < 1.5 * found[0])) for step in (steps, -steps)]
    is_atom = _stands_out(xp.sum(steps == 0), xp.maximum(xp.maximum(*beside), 1))
    # A value that got stuck is common, but it is no atom unless the series keeps coming back to it.
    resolution, atoms, shares = _of_channel(xp.sort(moved := xp.where(y == last, np.nan, y)))
    flags = on_atoms(atoms, shares * xp.sum(moved == moved) > FEWEST_RETURNS)
    counts = xp.append(flags.sum(0)[:LAST_VALUE], xp.sum((y == last) & ~flags.any(1)))
    own = resolution, atoms, (counts / xp.sum(y == y)).astype(shares.dtype)
    return tuple(xp.where(is_atom, new, old) for new, old in zip(own, found, strict=True))


def _stands_out(count: Any, usual: Any) -> Any:
    return (count > COMMONER * usual + 2 * namespace().sqrt(usual)) & (count >= FEWEST_REPEATS)


def _runs(ordered: Any, keys: Any) -> tuple[Any, Any]:
    """The first value of each run of equal `keys`, and its length; then NaN and zeros."""
    xp = namespace()
    seen = ~xp.isnan(keys)
    begins = seen & xp.append(True, keys[1:] != keys[:-1])
    places = xp.sort(xp.where(begins, xp.arange(len(keys)), seen.sum()))
    counts = xp.diff(xp.append(places, seen.sum()))
    return xp.where(counts > 0, ordered[xp.minimum(places, len(keys) - 1)], np.nan), counts


def _quantile(ordered: Any, level: float) -> Any:
    """The value at or next below that level. NaN comes last."""
    xp = namespace()
    return ordered[(level * xp.maximum(xp.sum(~xp.isnan(ordered)) - 1, 0)).astype(np.int32)]


def _resolution(ordered: Any, distinct: Any) -> Any:
    """The usual gap between the values, if most are repeated."""
    xp = namespace()
    # In cells, since differences of rounded numbers are equal only up to a float's rounding.
    cell = QUIETEST * (-_quantile(xp.sort(-distinct), 0.25) - _quantile(distinct, 0.25))
    values, counts = _runs(ordered, xp.round(ordered / cell))
    gap = _quantile(xp.sort(xp.append(xp.diff(values), np.nan)), 0.5)
    return xp.where((2 * xp.sum(counts > 1) >= xp.sum(counts > 0)) & (gap > 3 * cell), gap, 0)


def _atoms(ordered: Any, distinct: Any, counts: Any, resolution: Any) -> tuple[Any, Any]:
    xp = namespace()
    edges = xp.searchsorted(ordered, distinct + resolution * np.arange(-1.5, 2)[:, None])
    beside = xp.diff(edges, axis=0)[::2].max(0)
    nearby = xp.pad(counts, NEIGHBOURS)[np.arange(len(counts))[:, None] + range(2 * NEIGHBOURS + 1)]
    usual = xp.where(resolution > 0, beside, xp.sort(nearby)[:, NEIGHBOURS])
    sizes = xp.pad(_stands_out(counts, usual) * counts, (0, MOST_ATOMS))
    chosen = xp.argsort(-sizes, stable=True)[:MOST_ATOMS]
    # The density keeps at least two values.
    sizes = sizes[chosen] * (np.arange(MOST_ATOMS) < xp.sum(counts > 0) - 2)
    atoms = xp.where(sizes > 0, distinct[xp.minimum(chosen, len(counts) - 1)] + 0.0, 0)
    return atoms, (sizes / counts.sum()).astype(atoms.dtype)
