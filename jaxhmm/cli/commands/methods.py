"""Pick the engine that the options of `fit` ask for, and fit it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import jaxhmm as jh
from jaxhmm.cli.commands.shapes import AUTO, counts, hmm_arguments, n_candidates, with_durations
from jaxhmm.cli.commands.training import TrainingData
from jaxhmm.cli.dataset.saved import key_from, stack
from jaxhmm.cli.options import (
    ARGUMENTS,
    BayesOptions,
    DurationOptions,
    HMMOptions,
    KalmanOptions,
    KernelOptions,
    ParticleOptions,
    given,
)

MOST_COMPARED = 40
KEPT_FOR_DURATIONS = {"switching", "fixed", "tied", "prior", "max_iter", "tol", "key"}
KALMAN_TAKES = {
    "regimes",
    "order",
    "starts",
    "fixed",
    "tied",
    "prior",
    "stickiness",
    "max_iter",
    "tol",
}


def _refuse(engine: str, unused: Iterable[str]) -> None:
    if options := ", ".join("--" + name.replace("_", "-") for name in unused):
        raise ValueError(f"The {engine} engine has no use for {options}.")


@dataclass(frozen=True)
class FitRequest:
    """Which engine to fit, and how."""

    engine: str | None
    shape: HMMOptions
    sampling: BayesOptions
    durations: DurationOptions
    kalman: KalmanOptions
    kernel: KernelOptions
    particle: ParticleOptions
    criterion: Literal["bic", "aic", "cv"] | None = None
    ordinal: bool = False
    seed: int | None = None

    @property
    def _groups(self) -> dict[str, list[str]]:
        """The options given that belong to one engine alone."""
        groups = {"kalman": [*given(self.kalman)], "kernel": [*given(self.kernel)]}
        groups["gp"] = [*given(self.particle)]
        if self.particle.latent_dim and (self.engine == "kalman" or groups["kalman"]):
            groups["gp"].remove("latent_dim")
        return {"hmm": [*given(self.sampling), *given(self.durations)]} | groups

    @property
    def _implied_engine(self) -> str | None:
        otherwise = "hmm" if self.shape.regimes == AUTO else None
        return self.engine or next((name for name, own in self._groups.items() if own), otherwise)

    @property
    def _is_bayesian(self) -> bool:
        return self.sampling.bayes or (self.shape.regimes == AUTO and self._implied_engine != "gp")

    def check(self, each: bool) -> None:
        """Refuse, before reading anything, options that would otherwise be ignored."""
        engine, candidates = self._implied_engine or "hmm", n_candidates(self.shape)
        _refuse(engine, (o for name, own in self._groups.items() if name != engine for o in own))
        if engine == "gp":
            _refuse(engine, (name for name in given(self.shape) if name != "regimes"))
        if engine == "kalman":
            _refuse(engine, (name for name in given(self.shape) if name not in KALMAN_TAKES))
        _refuse(engine, ["volatility"] * bool(engine == "kernel" and self.shape.volatility))
        self._check_sampling(engine, candidates, each)
        if self.criterion and candidates == 1:
            raise ValueError("--criterion picks from a range, such as --regimes 2-4.")
        if self.durations.cap and not self.durations.durations:
            raise ValueError("--cap goes with --durations.")
        if candidates > 1 and (engine in ("gp", "kalman") or self.shape.start):
            raise ValueError(
                "A range is compared by the hmm engine, from scratch: give one number."
            )
        if candidates > MOST_COMPARED:
            raise ValueError(
                f"That is {candidates} models to compare; {MOST_COMPARED} is the limit."
            )

    def _check_sampling(self, engine: str, candidates: int, each: bool) -> None:
        auto, sizes = self.shape.regimes == AUTO, given(self.sampling).keys() - {"bayes"}
        if self.sampling.max_regimes and not auto:
            raise ValueError("--max-regimes goes with --regimes auto.")
        if not self._is_bayesian:
            if sizes:
                raise ValueError(f"--{min(sizes)} goes with --bayes or --regimes auto.")
            return
        _refuse(engine, ["regimes auto"] * (engine in ("kalman", "kernel")))
        clashes = {
            "--each: fit each series by itself": each,
            "a range: give one number": candidates > 1,
            "--durations: give --regimes a number": auto and self.durations.durations,
        }
        for clash in filter(clashes.get, clashes):
            raise ValueError(f"{'--regimes auto' if auto else '--bayes'} cannot go with {clash}.")

    def fit(self, training: TrainingData) -> tuple[Any, str]:
        """The model, or a fit that has draws of it, and its summary."""
        recipe, engine = training.data.recipe, self._implied_engine
        shaped = given(self.shape).keys() - {"regimes"} or recipe.exog or recipe.covariates
        all_labelled = counts(self.shape, "regimes") in ([], [training.n_classes])
        if engine is None and recipe.labels and all_labelled and not (shaped or recipe.each):
            fit = jh.fit_labelled(
                **training.arguments(), ordinal=self.ordinal, key=key_from(self.seed)
            )
        elif engine == "gp":
            fit = self._fit_gp(training)
        else:
            _refuse(engine or "hmm", ["ordinal"] * self.ordinal)
            others = {"kalman": self._fit_kalman, "kernel": self._fit_kernel}
            return others.get(engine or "", self._fit_hmm)(training)
        fit = training.named(fit)
        return fit.model, training.summary(fit)

    def _fit_hmm(self, training: TrainingData) -> tuple[Any, str]:
        recipe, texts = training.data.recipe, []
        data: dict[str, Any] = training.arguments() | {"pool": not recipe.each}
        options = hmm_arguments(self.shape, training, self.seed)
        if self._is_bayesian and self.shape.start is None:  # or the library would count them
            options.setdefault("n_regimes", max(training.n_classes, 2))
        if n_candidates(self.shape) == 1:
            fit = (jh.fit_hmm if self.durations.durations else self._last_fit)(**data, **options)
        elif recipe.each:
            raise ValueError("--each fits models of one size: give one number, not a range.")
        else:
            comparison = jh.compare_hmms(**data, **options, criterion=self.criterion or "bic")
            fit, texts = comparison.best, [comparison.summary()]
        if self.durations.durations:
            starts = [with_durations(hmm, self.durations) for hmm in _members(fit.model)]
            kept = {name: options[name] for name in options.keys() & KEPT_FOR_DURATIONS}
            fit = self._last_fit(**data, **kept, start=stack(starts) if recipe.each else starts[0])
        fit = training.named(fit)
        summary = "\n\n".join([*texts, *_summaries(training, fit)])
        return fit if self._is_bayesian else fit.model, summary

    def _fit_kalman(self, training: TrainingData) -> tuple[Any, str]:
        recipe, options = training.data.recipe, given(self.kalman)
        if recipe.alphabets:
            raise ValueError("The kalman engine needs numbers, and a signal holds words.")
        if self.kalman.quarterly is not None:
            options["quarterly"] = [name.strip() for name in self.kalman.quarterly.split(",")]
        options |= hmm_arguments(self.shape, training, self.seed) | training.arguments()
        fit = jh.fit_kalman(**options, latent_dim=self.particle.latent_dim, pool=not recipe.each)
        fit = training.named(fit)
        return fit.model, "\n\n".join(_summaries(training, fit))

    def _last_fit(self, **arguments: Any) -> Any:
        if not self._is_bayesian:
            return jh.fit_hmm(**arguments)
        sizes = {ARGUMENTS.get(k, k): size for k, size in given(self.sampling).items()}
        sizes.pop("bayes", None)
        return jh.fit_bayes(**arguments, **sizes)

    def _fit_kernel(self, training: TrainingData) -> tuple[Any, str]:
        recipe, data = training.data.recipe, training.arguments()
        _refuse("kernel", ["covariates"] * bool(recipe.covariates))
        if recipe.alphabets:
            raise ValueError("The kernel engine needs numbers, and a signal holds words.")
        hmms, emission_summary = self._fit_hmm(training)
        names = {name: own for name, own in hmms.names._asdict().items() if own is not None}
        options, models, texts = given(self.kernel) | names, [], []
        tune = options.pop("tune", False)
        for at, hmm in enumerate(_members(hmms)):
            own = {role: items[at] for role, items in data.items()} if recipe.each else data
            fit = jh.fit_kernel(**own, emission=hmm.emission, **options) if tune else None
            models.append(fit.model if fit else jh.KernelHMM(hmm.emission, **options))
            texts += [training.summary(fit, at if recipe.each else None)] if fit else []
        texts = texts or [
            f"KernelHMM with {hmms.n_regimes} regimes, by the {models[0].method} method"
        ]
        summary = "\n\n".join([*texts, "Its emission comes from this fit:", emission_summary])
        return stack(models) if recipe.each else models[0], summary

    def _fit_gp(self, training: TrainingData) -> Any:
        recipe, particle = training.data.recipe, self.particle
        if recipe.labels and self.shape.regimes == AUTO:
            raise ValueError("The gp engine counts the --labels: leave out --regimes auto.")
        _refuse("gp", (name for name in ("exog", "covariates", "each") if getattr(recipe, name)))
        fit = jh.fit_gp(
            **training.arguments(),
            n_regimes=max(counts(self.shape, "regimes"), default=training.n_classes or None),
            ordinal=self.ordinal,
            latent_dim=particle.latent_dim,
            n_features=particle.features,
            key=key_from(self.seed),
        )
        model = fit.model.with_options(
            n_particles=particle.particles,
            proposal=particle.proposal,
            online=particle.online,
        )
        return fit.replace(model=model)


def _summaries(training: TrainingData, fit: Any) -> list[str]:
    """That of the one fit, or of each series' own."""
    members = enumerate(training.data.recipe.members)
    each = [f"== {name} ==\n{training.summary(fit[at], at)}" for at, name in members]
    return each if training.data.recipe.each else [training.summary(fit)]


def _members(model: Any) -> list[Any]:
    return [model.member(at) for at in range(max(model.batch_shape, default=1))]
