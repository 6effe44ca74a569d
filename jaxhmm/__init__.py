"""Infer the hidden regime of a time series: exact, kernel and particle filters in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxhmm.backend import collector
from jaxhmm.backend.cache import patches

__version__ = "0.2.0"

patches.watch()

# Names load on first use, so that `jaxhmm --help` does not wait for JAX.
_HOMES = {
    "core.results": ("Fit", "Forecast", "Posterior", "State"),
    "inputs.messages": ("InputError",),
    "core.status": ("Status",),
    "core.constraints": ("positive", "positive_definite", "simplex", "stationary"),
    "core.parameters": ("parameter",),
    "core.model": ("Model",),
    "chains.markov": ("MarkovChain",),
    "chains.covariate": ("CovariateChain",),
    "chains.durations": ("SemiMarkovChain", "YuleSimon"),
    "emissions.base": ("Emission",),
    "emissions.gaussian": ("Autoregression", "Gaussian"),
    "emissions.hamilton": ("HamiltonAutoregression",),
    "emissions.discrete.bernoulli": ("Bernoulli",),
    "emissions.discrete.categorical": ("Categorical",),
    "emissions.discrete.multinomial": ("Multinomial",),
    "emissions.discrete.negative_binomial": ("NegativeBinomial",),
    "emissions.discrete.poisson": ("Poisson",),
    "emissions.continuous.gamma": ("Gamma",),
    "emissions.continuous.vonmises": ("VonMises",),
    "emissions.mixture": ("GaussianMixture",),
    "emissions.precomputed": ("Precomputed",),
    "emissions.blend": ("Blend",),
    "emissions.logistic": ("Logistic",),
    "inference.exact.model": ("HMM",),
    "systems.base": ("LinearSystem", "System"),
    "inference.kalman.model": ("SwitchingKalman",),
    "fitting.kalman.fit": ("fit_kalman",),
    "fitting.fit": ("fit",),
    "fitting.hmm.fit": ("fit_hmm",),
    "fitting.hmm.compare": ("compare_hmms",),
    "inference.kernel.model": ("KernelHMM",),
    "fitting.kernel": ("fit_kernel",),
    "inference.particle.model": ("SwitchingGP",),
    "fitting.gp.fit": ("fit_gp",),
    "fitting.labelled.fit": ("fit_labelled",),
    "fitting.tuning": ("tune",),
    "evaluation.sweep": ("sweep",),
    "evaluation.backtest": ("walk_forward",),
    "core.coordinates": ("unconstrained",),
    "chains.base": ("Chain",),
    "emissions.product": ("Product",),
    "emissions.inflated": ("ZeroInflated",),
    "fitting.prior": ("Prior",),
    "fitting.bayes.fit": ("fit_bayes",),
    "emissions.recursive.base": ("RecursiveEmission",),
    "emissions.recursive.garch": ("Garch",),
    "evaluation.bands": ("impulse_response_bands",),
    "evaluation.likelihood_ratio": ("likelihood_ratio_test",),
    "storage": ("load", "save"),
}
_MODULES = ("datasets", "metrics", "plot")
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted([*_HOME_OF, *_MODULES])


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxhmm' has no attribute {name!r}")
    with collector.paused():
        home = importlib.import_module(f"jaxhmm.{_HOME_OF.get(name, name)}")
        collector.age_all()
    value = globals()[name] = home if name in _MODULES else getattr(home, name)
    return value


if TYPE_CHECKING:  # for editors and type checkers; a test keeps it equal to `__all__`
    from jaxhmm import datasets as datasets
    from jaxhmm import metrics as metrics
    from jaxhmm import plot as plot
    from jaxhmm.chains.base import Chain as Chain
    from jaxhmm.chains.covariate import CovariateChain as CovariateChain
    from jaxhmm.chains.durations import SemiMarkovChain as SemiMarkovChain
    from jaxhmm.chains.durations import YuleSimon as YuleSimon
    from jaxhmm.chains.markov import MarkovChain as MarkovChain
    from jaxhmm.core.constraints import positive as positive
    from jaxhmm.core.constraints import positive_definite as positive_definite
    from jaxhmm.core.constraints import simplex as simplex
    from jaxhmm.core.constraints import stationary as stationary
    from jaxhmm.core.coordinates import unconstrained as unconstrained
    from jaxhmm.core.model import Model as Model
    from jaxhmm.core.parameters import parameter as parameter
    from jaxhmm.core.results import Fit as Fit
    from jaxhmm.core.results import Forecast as Forecast
    from jaxhmm.core.results import Posterior as Posterior
    from jaxhmm.core.results import State as State
    from jaxhmm.core.status import Status as Status
    from jaxhmm.emissions.base import Emission as Emission
    from jaxhmm.emissions.blend import Blend as Blend
    from jaxhmm.emissions.continuous.gamma import Gamma as Gamma
    from jaxhmm.emissions.continuous.vonmises import VonMises as VonMises
    from jaxhmm.emissions.discrete.bernoulli import Bernoulli as Bernoulli
    from jaxhmm.emissions.discrete.categorical import Categorical as Categorical
    from jaxhmm.emissions.discrete.multinomial import Multinomial as Multinomial
    from jaxhmm.emissions.discrete.negative_binomial import NegativeBinomial as NegativeBinomial
    from jaxhmm.emissions.discrete.poisson import Poisson as Poisson
    from jaxhmm.emissions.gaussian import Autoregression as Autoregression
    from jaxhmm.emissions.gaussian import Gaussian as Gaussian
    from jaxhmm.emissions.hamilton import HamiltonAutoregression as HamiltonAutoregression
    from jaxhmm.emissions.inflated import ZeroInflated as ZeroInflated
    from jaxhmm.emissions.logistic import Logistic as Logistic
    from jaxhmm.emissions.mixture import GaussianMixture as GaussianMixture
    from jaxhmm.emissions.precomputed import Precomputed as Precomputed
    from jaxhmm.emissions.product import Product as Product
    from jaxhmm.emissions.recursive.base import RecursiveEmission as RecursiveEmission
    from jaxhmm.emissions.recursive.garch import Garch as Garch
    from jaxhmm.evaluation.backtest import walk_forward as walk_forward
    from jaxhmm.evaluation.bands import impulse_response_bands as impulse_response_bands
    from jaxhmm.evaluation.likelihood_ratio import likelihood_ratio_test as likelihood_ratio_test
    from jaxhmm.evaluation.sweep import sweep as sweep
    from jaxhmm.fitting.bayes.fit import fit_bayes as fit_bayes
    from jaxhmm.fitting.fit import fit as fit
    from jaxhmm.fitting.gp.fit import fit_gp as fit_gp
    from jaxhmm.fitting.hmm.compare import compare_hmms as compare_hmms
    from jaxhmm.fitting.hmm.fit import fit_hmm as fit_hmm
    from jaxhmm.fitting.kalman.fit import fit_kalman as fit_kalman
    from jaxhmm.fitting.kernel import fit_kernel as fit_kernel
    from jaxhmm.fitting.labelled.fit import fit_labelled as fit_labelled
    from jaxhmm.fitting.prior import Prior as Prior
    from jaxhmm.fitting.tuning import tune as tune
    from jaxhmm.inference.exact.model import HMM as HMM
    from jaxhmm.inference.kalman.model import SwitchingKalman as SwitchingKalman
    from jaxhmm.inference.kernel.model import KernelHMM as KernelHMM
    from jaxhmm.inference.particle.model import SwitchingGP as SwitchingGP
    from jaxhmm.inputs.messages import InputError as InputError
    from jaxhmm.storage import load as load
    from jaxhmm.storage import save as save
    from jaxhmm.systems.base import LinearSystem as LinearSystem
    from jaxhmm.systems.base import System as System
