"""User options for the choices that a library file leaves unspecified."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xsarchive_formats.errors import InputError

ORDERINGS = ("standard", "njoy")
SCATTER_NORMALISATIONS = ("absorption", "stored")


@dataclass(frozen=True)
class ReadOptions:
    """Validated reader options. Each applies only to the formats named beside it."""

    # GENDF, MATXS: the background cross section in barns, for all nuclides or by name.
    sigma_zero: float | Mapping[str, float] | None = None
    # GENDF, MATXS: "none", or thermal sets by name or MT number, separated by commas.
    thermal: str | None = None
    isotxs_ordering: str | None = None  # one of ORDERINGS
    average_angles: bool = False  # OpenMC: average angle-dependent data over all directions
    # OpenMC: scale each scattering row to the total less absorption, or keep it as stored.
    scatter_normalisation: str = "absorption"

    def __post_init__(self) -> None:
        if self.isotxs_ordering not in (None, *ORDERINGS):
            raise InputError(f"the ISOTXS ordering is {self.isotxs_ordering!r}, not one of {ORDERINGS}")
        if self.scatter_normalisation not in SCATTER_NORMALISATIONS:
            raise InputError(
                f"scatter_normalisation is {self.scatter_normalisation!r}, "
                f"not one of {SCATTER_NORMALISATIONS}"
            )
        for sigma_zero in self.get_sigma_zeros().values():
            if not isinstance(sigma_zero, int | float) or math.isnan(sigma_zero) or sigma_zero < 0:
                raise InputError(f"sigma-zero must be a number of barns, 0 or more, not {sigma_zero!r}")

    def get_sigma_zeros(self) -> Mapping[str | None, float]:
        """Return the requested sigma-zeros in barns by nuclide name. The key None applies to all nuclides."""
        if isinstance(self.sigma_zero, Mapping):
            return dict(self.sigma_zero.items())
        return {} if self.sigma_zero is None else {None: self.sigma_zero}

    def get_thermal_sets(self) -> list[str]:
        """Return the requested thermal sets, as lower-case names or MT numbers."""
        names = str(self.thermal or "").lower().replace(",", " ").split()
        return [name.removeprefix("mt") for name in names]
