"""The built-in families, for `family=`, the command line and `load`. It imports none of them."""

import importlib

FAMILIES = {
    "gaussian": "gaussian.Gaussian",
    "student": "gaussian.Gaussian",
    "mixture": "mixture.GaussianMixture",
    "poisson": "discrete.poisson.Poisson",
    "categorical": "discrete.categorical.Categorical",
    "bernoulli": "discrete.bernoulli.Bernoulli",
    "negative_binomial": "discrete.negative_binomial.NegativeBinomial",
    "multinomial": "discrete.multinomial.Multinomial",
    "gamma": "continuous.gamma.Gamma",
    "vonmises": "continuous.vonmises.VonMises",
}
"""Each name of `family=`, and the class whose `template` makes it."""

VARIANTS = {
    ("form", "hamilton"): ("hamilton.HamiltonAutoregression", ("gaussian", "student")),
    ("volatility", "garch"): ("recursive.garch.Garch", ("gaussian", "student", "skew_student")),
    ("volatility", "gjr"): ("recursive.garch.Garch", ("gaussian", "student", "skew_student")),
}
"""Values of other options that change the class, and the families that they go with."""

# Emissions that no option names, but that a saved file can hold.
_OTHERS = ("product", "inflated", "precomputed", "blend", "logistic")


def modules() -> list[str]:
    """Every module that defines an emission."""
    homes = [*FAMILIES.values(), *(home for home, _ in VARIANTS.values())]
    names = dict.fromkeys([*(home.rpartition(".")[0] for home in homes), *_OTHERS])
    return [f"emissions.{name}" for name in names]


def family_names() -> list[str]:
    """The values of `family=`."""
    return list(dict.fromkeys([*FAMILIES, *(n for _, names in VARIANTS.values() for n in names)]))


def emission_class(home: str) -> type:
    module, _, name = home.rpartition(".")
    return getattr(importlib.import_module(f"jaxhmm.emissions.{module}"), name)
