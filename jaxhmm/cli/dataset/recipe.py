"""How a file becomes a model's input. A model file carries its recipe as metadata."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """The names of these fields are part of the file format."""

    signals: tuple[str, ...] = ()
    time: tuple[str, ...] | None = None  # None: look for it; (): the user wants none
    sequence: str | None = None  # None: look for it; "": the user wants none
    labels: str | None = None
    exog: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    missing: tuple[float, ...] = ()  # numbers that stand for a missing value
    transform: str | None = None
    standardize: bool = False
    each: str | None = None  # "column" or "sequence", where each has a model of its own
    members: tuple[str, ...] = ()  # whose those models are, in order
    classes: tuple[str, ...] = ()  # the model's `regime_names`, which it saves itself
    alphabets: tuple[tuple[str, ...] | None, ...] = ()  # each signal's words; the model's too
    fill_gaps: bool = False
    spacing: dict[str, Any] = field(default_factory=dict)  # see Spacing
    scales: dict[str, dict[str, Any]] = field(default_factory=dict)  # see with_scales
    habits: dict[str, str] = field(default_factory=dict)  # see Reading

    def to_json(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if k not in ("classes", "alphabets")}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Recipe":
        known = {entry.name for entry in fields(cls)}
        if not isinstance(saved, dict) or not known.issuperset(saved):
            raise ValueError("This model prepares its data in a newer way: upgrade jaxhmm.")
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in saved.items()
        }
        return cls(**settings)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns without which the model cannot run."""
        return (*self.signals, *self.exog, *self.covariates)

    def roles(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each role that is filled, with its columns."""
        roles = {
            "sequence": (self.sequence,) if self.sequence else (),
            "time": self.time or (),
            "signals": self.signals,
            "exog": self.exog,
            "covariates": self.covariates,
            "labels": (self.labels,) if self.labels else (),
        }
        return [(role, names) for role, names in roles.items() if names]

    def units(self, signal: str) -> str:
        """What the model's values of a signal are, before any standardising."""
        return {"diff": f"change in {signal}", "log-return": f"log return of {signal}"}.get(
            self.transform or "", signal
        )
