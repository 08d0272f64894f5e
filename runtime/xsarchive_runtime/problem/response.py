"""A detector response: the integral over one material of a function of energy times the flux."""

from dataclasses import dataclass

from xsarchive_formats.errors import InputError
from xsarchive_runtime.problem.boundaries import Spectrum, check_spectrum


@dataclass(frozen=True)
class Response:
    """The sum over groups of `weights` times the rate of `reaction`, or times the flux without one."""

    material: str
    reaction: str | None = None  # a key of `Result.entry_reaction_rates[...]`
    entry: str | None = None  # default: all entries of the material
    weights: Spectrum | None = None  # default: 1 in each group

    def __post_init__(self) -> None:
        for name in ("material", "reaction", "entry"):
            value = getattr(self, name)
            if not (isinstance(value, str) or (value is None and name != "material")):
                raise InputError(f"{name} must be a name, not {value!r}")
        if self.entry is not None and self.reaction is None:
            raise InputError(f"entry {self.entry!r} needs a reaction")
        check_spectrum("weights", self.weights)
