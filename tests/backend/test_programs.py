import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend.programs import Program


def program(function):
    return Program(jax.make_jaxpr(function)(np.ones(1000, np.float32), np.float32(1)))


def test_any_change_to_the_work_changes_the_digest():
    def looped(length, factor):
        return lambda x, y: jax.lax.fori_loop(0, length, lambda i, x: x * factor + y, x)

    functions = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: (x - y).astype(np.int32),
        lambda x, y: x[1:5],
        lambda x, y: x[2:6],
        lambda x, y: x + np.arange(1000),
        lambda x, y: x + np.arange(1000).clip(0, 998),
        lambda x, y: jax.random.normal(jax.random.key(0)),
        lambda x, y: jax.random.normal(jax.random.key(1)),
        looped(3, 2.0),
        looped(4, 2.0),
        looped(3, 2.5),
    ]
    assert len({program(function).digest for function in functions}) == len(functions)


def test_the_order_of_independent_work_does_not_change_the_digest():
    def cosine_first(x, y):
        cosine, _ = jnp.cos(y), jnp.tan(x)
        return jnp.sin(x) + cosine

    assert program(cosine_first).digest == program(lambda x, y: jnp.sin(x) + jnp.cos(y)).digest


def test_peak_memory_counts_what_is_alive_at_once_even_inside_a_loop():
    def chain(x, y):
        for _ in range(20):
            x = jax.lax.sin(x)
        return x

    def looped(x, y):
        return jax.lax.fori_loop(0, 9, lambda i, x: jax.lax.broadcast(x, (50,)).sum(0), x)

    assert program(chain).peak_bytes == 2 * 4000
    assert 50 * 4000 < program(looped).peak_bytes < 55 * 4000
