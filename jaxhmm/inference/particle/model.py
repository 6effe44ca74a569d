"""The switching Gaussian-process state-space model."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxhmm.backend.numerics import float_dtype, is_traced, to_float_array
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.compiled import Sizes
from jaxhmm.core.constraints import positive
from jaxhmm.core.model import Generative
from jaxhmm.core.parameters import check_count, check_shape, parameter, static
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inference.particle.classes import GRID, ClassProcess, ClassSequence, MarkovSequence
from jaxhmm.inference.particle.features import AnyArray
from jaxhmm.inference.particle.filtering import ParticleFilter
from jaxhmm.inference.particle.maps import GaussianProcesses, part
from jaxhmm.inference.particle.novelty import Novelty
from jaxhmm.inference.particle.online import OnlineFilter
from jaxhmm.inference.particle.proposal import Line
from jaxhmm.inference.particle.system import SwitchingMaps
from jaxhmm.inputs.messages import InputError, Option

PROPOSALS = ("guided", "bootstrap")
MOST_BYTES = 64 * 2**30
# A pass holds about so many arrays of each size at once.
COPIES = 4


class SwitchingGP(Generative):
    """Classes that each drive a hidden state in their own way: Ajirak et al. (2024).

    `fit_gp` builds it, and `with_options` changes how it filters. Its `Posterior` also has
    `.latent`, the state's mean; `.ess`, the effective number of particles; and `.novelty`, the
    probability that no known class explains the row.

    Args:
        chain: How the class changes: Yule-Simon runs, or a `MarkovChain`.
        dynamics: Each class's map from one state to the next.
        observation: The map from a state to the standardised channels.
        rotation: For each class, the axes along which its noise is independent.
        line: A linear fit of `observation`, from which the guided proposal starts.
        channels: The channels' units, and where their extreme values begin.
        n_particles: The particles of all classes together.
        tempering: The power to which each row's evidence between the classes is raised.
        proposal: "guided" or "bootstrap".
        online: Whether each particle updates its own posteriors at every row.
        novelty: The chain behind `.novelty`, if posteriors are to have one.
    """

    chain: ClassProcess | MarkovChain = part()
    dynamics: GaussianProcesses = part()
    observation: GaussianProcesses = part()
    rotation: Float[Array, "classes latent latent"] = parameter(trainable=False)  # type: ignore[misc]
    line: Line = part(trainable=False)
    channels: Channels = part(trainable=False)
    n_particles: int = static()  # type: ignore[misc]
    tempering: Float[Array, ""] | None = parameter(positive, trainable=False, default=None)
    proposal: str = static(default="guided")
    online: bool = static(default=False)
    novelty: Novelty | None = None

    def __check_init__(self) -> None:
        self.check_names()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.rotation.shape[:-3]

    @property
    def latent_dim(self) -> int:
        """The size of the hidden state."""
        return self.rotation.shape[-1]

    @property
    def n_features(self) -> int:
        """The paper's J: how many frequencies each map has."""
        return self.dynamics.frequencies.shape[-2]

    def sizes(self) -> Sizes:
        widths = self.rotation.shape[0], self.channels.centre.shape[0]
        return Sizes(*widths, small_steps=self.n_particles <= 4096 and not self.online)

    def hint(self) -> bool:
        return self.dynamics.is_solved() and self.observation.is_solved()

    def refreshed(self) -> Self:
        """A copy that has solved for its weight posteriors, after their priors were changed."""
        return self.replace(
            dynamics=self.dynamics.refreshed(), observation=self.observation.refreshed()
        )

    def system(self, solved: bool = False) -> SwitchingMaps:
        """The model as the filter's arrays.

        Args:
            solved: A promise that the stored weight posteriors are current.
        """
        process: ClassSequence
        if isinstance(chain := self.chain, MarkovChain):
            process = MarkovSequence(jnp.exp(chain.log_initial(None)), chain.transition)
        else:
            process = chain
        observation = jax.tree.map(lambda x: x[0], self.observation.maps(solved))
        dynamics = self.dynamics.maps(solved)
        return SwitchingMaps(
            process, dynamics, self.rotation, observation, self.line, self.channels
        )

    def engine(self, hint: bool) -> ParticleFilter:
        kind = OnlineFilter if self.online else ParticleFilter
        per_class = self.n_particles // len(self.rotation)
        return kind(
            self.system(hint), per_class, self.proposal == "guided", self.tempering, self.novelty
        )

    def with_options(
        self,
        *,
        n_particles: int | None = None,
        proposal: Literal["guided", "bootstrap"] | None = None,
        online: bool | None = None,
        chain: ClassProcess | MarkovChain | None = None,
        initial: ArrayLike | list[float] | None = None,
        rho_prior: tuple[ArrayLike, ArrayLike | list[float]] | None = None,
        rho_method: Literal["grid", "gibbs"] | None = None,
    ) -> Self:
        """Return a copy. What is not given stays as it is.

        Args:
            n_particles: The total, rounded up to a multiple of the classes.
            proposal: "guided" by each new row, or "bootstrap", as in the paper.
            online: Whether each particle updates its own posteriors at every row.
            chain: A `MarkovChain` to replace the class process.
            initial: The distribution of the first class.
            rho_prior: The (shape, rate) of rho's Gamma prior. The rate may be one for each class.
                It brings back Yule-Simon runs in place of a fitted Markov chain.
            rho_method: Integrate rho on a "grid", or draw it by "gibbs" steps.
        """
        for name, value in (("rho_prior", rho_prior), ("rho_method", rho_method)):
            if isinstance(chain, MarkovChain) and value is not None:
                text = " has no effect on a Markov "
                raise InputError(Option(name), text, Option("chain"), "; give one or the other.")
        classes = self.n_regimes
        total = self.n_particles if n_particles is None else check_count("n_particles", n_particles)
        if proposal not in (None, *PROPOSALS):
            raise InputError(
                Option("proposal"), f' must be "guided" or "bootstrap", not {proposal!r}.'
            )
        if online not in (None, True, False):
            raise InputError(Option("online"), f" must be True or False, not {online!r}.")
        model = self.replace(
            n_particles=-(-total // classes) * classes,
            proposal=proposal or self.proposal,
            online=self.online if online is None else bool(online),
            chain=_chain(self.chain if chain is None else chain, initial, rho_prior, rho_method),
        )
        if model.batch_shape and model.chain is not self.chain:
            raise InputError("To change the chain of a batch of models, call this under `vmap`.")
        if model.chain.n_regimes != classes:
            raise InputError(
                Option("chain"), f" has {model.chain.n_regimes} regimes, not {classes}."
            )
        if (needed := model.bytes_per_series()) > MOST_BYTES:
            raise InputError(
                f"{model.n_particles:,} particles would need about {needed / 2**30:,.0f} GiB, "
                f"above the limit of {MOST_BYTES // 2**30} GiB; lower ",
                Option("n_particles"),
                ".",
            )
        return model

    def bytes_per_series(self) -> int:
        """Roughly the working memory of filtering one series, besides its rows and results."""
        classes, channels = self.n_regimes, self.n_channels
        size = self.dynamics.solution.root.shape[-1]
        numbers = size + channels + classes * (len(GRID) + 2)
        if self.online:
            numbers += size * (classes * (size + self.latent_dim) + size + channels)
        return COPIES * self.n_particles * numbers * float_dtype().itemsize


def _chain(
    chain: ClassProcess | MarkovChain,
    initial: AnyArray,
    prior: tuple | None,
    method: str | None,
) -> ClassProcess | MarkovChain:
    """`chain` with the options that are given, checked."""
    if not (isinstance(chain, ClassProcess) or getattr(chain, "by_matrix", False)):
        raise InputError(
            Option("chain"),
            f" must be a MarkovChain, not a {type(chain).__name__}; "
            "set the Yule-Simon process with `rho_prior` and `initial`.",
        )
    if initial is None and prior is None and method is None:
        return chain
    initial = chain.initial if initial is None else initial
    if isinstance(chain, MarkovChain):
        if prior is None and method is None:
            return MarkovChain(chain.transition, initial)
        # Only the Yule-Simon process has a rho, so that is what is asked for.
        transition = np.asarray(chain.transition)
        ordinal = not (np.triu(transition, 2).any() or np.tril(transition, -2).any())
        chain = ClassProcess(jnp.ones(len(transition)), ordinal=ordinal)
    rho, shape = chain.rho, chain.rho_shape
    if prior is not None:
        if not hasattr(prior, "__len__") or len(prior) != 2:
            raise InputError(
                Option("rho_prior"), f" must be the pair (shape, rate), not {prior!r}."
            )
        shape, rate = map(to_float_array, prior)
        check_shape("rho_prior[0]", shape, "the Gamma prior's shape", ())
        check_shape("rho_prior[1]", rate, "one rate, or one for each class", (), rho.shape)
        if not is_traced((shape, rate)) and not all(np.all(np.asarray(x) > 0) for x in prior):
            raise InputError(
                Option("rho_prior"), f" must hold a positive shape and rate, not {prior!r}."
            )
        rho = jnp.broadcast_to(shape / rate, rho.shape)
    return ClassProcess(rho, shape, initial, chain.ordinal, method or chain.method)
