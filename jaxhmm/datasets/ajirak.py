"""The simulated experiments of Ajirak, Liu and Djurić (2024), equations 35 to 41.

Three classes drive a two-dimensional state, which is seen through many noisy channels.
Everything here can be traced, so it runs inside `jit`, `vmap` and `sweep`.

    world = ajirak.World.draw(key_0, channels=10, state_sd=0.1, noise_sd=0.1)
    y, labels = world.training(key_1, series=50, rows=200)
    regimes = ajirak.long_test()
    signals = world.signals(key_2, regimes)
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

N_CLASSES = 3


def drift(state: Float[Array, "2 ..."]) -> Float[Array, "3 2 ..."]:
    """Return the next state's mean under each class: equations 35 to 40.

    Args:
        state: The two coordinates, on the first axis.
    """
    first, second = state
    twist = 50 * first * second
    return jnp.array(
        [
            [0.9 * first + 0.5 * jnp.sin(second), 0.5 * jnp.cos(first) + 0.9 * second],
            [0.9 * first - 0.5 * jnp.sin(twist), 0.5 * jnp.cos(twist) - 0.9 * second],
            [0.9 * first + 0.5 * jnp.sin(3 * second), 0.5 * jnp.cos(4 * first + 1) + 0.9 * second],
        ]
    )


def long_test(segment: int = 1000) -> Int[Array, " rows"]:
    """Return the paper's test classes: 0, 1, 2, 1, 0, for `segment` rows each.

    Args:
        segment: The length of each of the five stays.
    """
    return jnp.repeat(jnp.array([0, 1, 2, 1, 0]), segment)


def short_test(key: PRNGKeyArray, rows: int = 5000) -> Int[Array, " rows"]:
    """Return a walk between neighbouring classes that stays 20 to 80 rows in each.

    Args:
        key: The random key.
        rows: The walk's length.
    """
    length_key, side_key, start_key = jax.random.split(key, 3)
    segments = rows // 20 + 1
    ends = jnp.cumsum(jax.random.randint(length_key, (segments,), 20, 81))
    # With three classes, every other segment is the middle one.
    middle = (jnp.arange(segments) + jax.random.bernoulli(start_key, 1 / 3)) % 2 == 1
    classes = jnp.where(middle, 1, 2 * jax.random.bernoulli(side_key, shape=(segments,)))
    return classes[jnp.searchsorted(ends, jnp.arange(rows), side="right")]


class World(eqx.Module):
    """One draw of the observation function (equation 41), with both noise levels.

    Args:
        linear: The paper's A.
        curved: The paper's B.
        state_sd: The standard deviation of the state's noise.
        noise_sd: That of each channel's noise.
    """

    linear: Float[Array, "channels 2"]
    curved: Float[Array, "channels 2"]
    state_sd: Float[ArrayLike, ""]
    noise_sd: Float[ArrayLike, ""]

    @classmethod
    def draw(
        cls,
        key: PRNGKeyArray,
        channels: int = 10,
        state_sd: Float[ArrayLike, ""] = 0.1,
        noise_sd: Float[ArrayLike, ""] = 0.1,
    ) -> "World":
        """Draw the paper's A and B.

        Args:
            key: The random key.
            channels: 10 in Experiment 1, and 15 in Experiment 2.
            state_sd: The standard deviation of the state's noise.
            noise_sd: That of each channel's noise.
        """
        linear_key, curved_key = jax.random.split(key)
        linear = jax.random.normal(linear_key, (channels, 2))
        return cls(linear, jax.random.uniform(curved_key, (channels, 2)), state_sd, noise_sd)

    def observe(self, state: Float[Array, "2 ..."]) -> Float[Array, "channels ..."]:
        """Return the channels' mean at a state.

        Args:
            state: The two coordinates, on the first axis.
        """
        linear = jnp.matmul(self.linear, state, precision="highest")
        return 0.5 * linear + jnp.sin(jnp.matmul(self.curved, state, precision="highest"))

    def simulate(
        self, key: PRNGKeyArray, regimes: Int[Array, " rows"]
    ) -> tuple[Float[Array, "rows 2"], Float[Array, "rows channels"]]:
        """Return the states and the signals of one series.

        Args:
            key: The random key.
            regimes: Each row's class.
        """
        return _simulate(self, key, jnp.asarray(regimes))

    def signals(
        self, key: PRNGKeyArray, regimes: Int[Array, " rows"]
    ) -> Float[Array, "rows channels"]:
        """Return the signals of one series.

        Args:
            key: The random key.
            regimes: Each row's class.
        """
        return self.simulate(key, regimes)[1]

    def training(
        self, key: PRNGKeyArray, series: int = 1, rows: int = 10_000
    ) -> tuple[Float[Array, "all rows channels"], Int[Array, "all rows"]]:
        """Return a batch of series that each stay in one class, and its labels.

        Args:
            key: The random key.
            series: How many there are of each class.
            rows: The length of each.
        """
        classes = jnp.repeat(jnp.arange(N_CLASSES), series)
        labels = jnp.broadcast_to(classes[:, None], (len(classes), rows))
        return jax.vmap(self.signals)(jax.random.split(key, len(classes)), labels), labels


@jax.jit
def _simulate(world: World, key: PRNGKeyArray, regimes: Array) -> tuple[Array, Array]:
    start_key, state_key, noise_key = jax.random.split(key, 3)

    def step(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        regime, shock = row
        return drift(state)[regime] + world.state_sd * shock, state

    # Row 0 is the N(0, I) start, so the transition out of row t follows the class of row t + 1.
    shocks = jax.random.normal(state_key, (len(regimes), 2))
    start = jax.random.normal(start_key, (2,))
    _, states = jax.lax.scan(step, start, (jnp.roll(regimes, -1), shocks))
    mean = world.observe(states.T).T
    return states, mean + world.noise_sd * jax.random.normal(noise_key, mean.shape)
