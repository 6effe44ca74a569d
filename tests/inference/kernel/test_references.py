import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxhmm.inference.kernel import references
from jaxhmm.inference.kernel.references import Reach, References, over_windows


def numbered(values):
    values = jnp.asarray(values, float)
    return References(values[:, None], values[:, None], values % 7 != 0)


def sum_of_references(block, near, counts):
    return jnp.where(counts, near.values[:, 0], 0).sum(-1) + 0.5 * block.values[:, 0]


@pytest.mark.parametrize(
    ("earlier", "rows", "length", "reach"),
    [
        (0, 1, 1, (5, 0)),
        (9, 8, 8, (9, 0)),
        (0, 29, 29, (4, 4)),
        (6, 101, 70, (11, 3)),
        (3, 50, 50, (99, 99)),
    ],
)
def test_each_row_sees_exactly_the_usable_rows_in_reach(monkeypatch, earlier, rows, length, reach):
    monkeypatch.setattr(references, "BLOCK_ROWS", 8)
    monkeypatch.setattr(references, "STRETCH_ROWS", 32)
    values = np.arange(1, earlier + rows + 1)
    estimate = jax.tree_util.Partial(sum_of_references)
    found = over_windows(
        estimate, numbered(values[:earlier]), numbered(values[earlier:]), length, Reach(*reach)
    )
    expected = [
        sum(t for t in values if t % 7 and t != n and -reach[1] <= n - t <= reach[0]) + n / 2
        for n in values[earlier : earlier + length]
    ]
    assert_array_equal(found[:length], expected)


def test_memory_keeps_the_latest_real_rows():
    memory = numbered([1, 2, 3]).pushed(numbered([4, 5, 6, 7]), 2)
    assert_array_equal(memory.values[:, 0], [3, 4, 5])
