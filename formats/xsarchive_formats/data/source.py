"""The interface through which the runtime reads a library or an archive."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import isfinite, prod
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.axes import TEMPERATURE_AXIS, StateAxis, check_axes
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.record import EntryRecord
from xsarchive_formats.data.shielding import ShieldingTable
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import prefix_errors


@dataclass(frozen=True)
class EntryInfo:
    """Metadata of a nuclide or material, available without reading its data."""

    name: str
    temperatures: tuple[float, ...]  # K, ascending; empty if the source specifies none
    order: int  # the highest Legendre order
    fissile: bool
    # These two select the interpolation rule; see `compute_state_weights`.
    is_always_linear: bool = field(default=False, compare=False, repr=False, kw_only=True)
    has_alternative_weights: bool = field(default=False, compare=False, repr=False, kw_only=True)
    record: EntryRecord = field(default_factory=EntryRecord, compare=False, repr=False, kw_only=True)
    sigma_zeros: tuple[float, ...] = ()  # barns, descending: the columns of its self-shielding table, if any
    axes: tuple[StateAxis, ...] = ()  # the state axes other than temperature

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise InputError(f"an entry's name must be a non-empty string, not {self.name!r}")
        if not (isinstance(self.order, int) and self.order >= 0):
            raise InputError(f"{self.name}: the Legendre order must be 0 or more, not {self.order!r}")
        limits.check_limit(f"{self.name}: the Legendre order", self.order, limits.MAX_LEGENDRE_ORDER)
        if self.temperatures or self.sigma_zeros or self.axes:
            self._check_coordinates()

    def _check_coordinates(self) -> None:
        limits.check_limit(
            f"{self.name}: the number of temperatures", len(self.temperatures), limits.MAX_TEMPERATURES
        )
        if not all(isfinite(temperature) and temperature >= 0 for temperature in self.temperatures) or any(
            lower >= upper for lower, upper in pairwise(self.temperatures)
        ):
            raise InputError(
                f"{self.name}: temperatures must be distinct, ascending and not negative, "
                f"not {list(self.temperatures)}"
            )
        limits.check_limit(
            f"{self.name}: the number of sigma-zeros", len(self.sigma_zeros), limits.MAX_SIGMA_ZEROS
        )
        if not all(isfinite(sigma_zero) and sigma_zero >= 0 for sigma_zero in self.sigma_zeros) or any(
            upper <= lower for upper, lower in pairwise(self.sigma_zeros)
        ):
            raise InputError(
                f"{self.name}: sigma-zeros must be distinct, descending and not negative, "
                f"not {list(self.sigma_zeros)}"
            )
        if self.axes:
            with prefix_errors(self.name):
                check_axes(self.axes)
                limits.check_limit("the number of states", self.state_count, limits.MAX_STATES)

    @property
    def grid(self) -> tuple[StateAxis, ...]:
        """All axes, from the slowest to the fastest in the state index: `axes`, then any temperatures."""
        return (
            (*self.axes, StateAxis(TEMPERATURE_AXIS, self.temperatures)) if self.temperatures else self.axes
        )

    @property
    def state_count(self) -> int:
        """Number of states: one for each point of `grid`, and at least one."""
        return prod(len(axis.values) for axis in self.axes) * max(1, len(self.temperatures))

    def get_coordinates(self, state_index: int) -> dict[str, float]:
        """Return the point of `grid` that has this `state_index`, keyed by axis name."""
        coordinates, stride = {}, self.state_count
        for name, values in self.grid:
            stride //= len(values)
            coordinates[name] = values[state_index // stride % len(values)]
        return coordinates

    def with_record(self, **changes: Any) -> Self:
        """Return a copy whose record has these `changes`, which are fields of `EntryRecord`."""
        return replace(self, record=replace(self.record, **changes))


class CodingErrors(NamedTuple):
    """The quantisation errors of one state of a neural archive's entry, or of a mixture of them."""

    rates: np.ndarray  # [3, from]: the removal, absorption and production cross sections, unshielded
    # [3, from], relative to `rates`: the summed error of the transfers to other groups, and the standard
    # deviations of absorption and production.
    errors: np.ndarray
    nominal_error: float  # the error of the transfers of an entry that dominates a training material


@dataclass(frozen=True, eq=False)
class EntryOperators:
    """One entry at one state, in the form that the runtime applies."""

    total: np.ndarray
    scatter: tuple[FactoredMatrix, ...]  # by Legendre order
    fission: FactoredMatrix | None
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Neural archives only, keyed by "scatter" and "fission": the part of the P0 operator whose spectrum
    # a network predicts. Each outgoing group gets the rate into its band. The fields above hold the rest.
    band_rates: Mapping[str, FactoredMatrix] = field(default_factory=dict)
    shielding: ShieldingTable | None = None  # the fields above are its column 0
    coding_errors: CodingErrors | None = None  # only in the "normalised" codec

    def compute_learned_sums(self, operator: str) -> np.ndarray:
        """Return the row sums [from] of the learned part of `operator`, "scatter" or "fission"; or zeros."""
        band_rates = self.band_rates.get(operator)
        return np.zeros(len(self.total)) if band_rates is None else sum_band_rates(band_rates)


def sum_band_rates(band_rates: FactoredMatrix) -> np.ndarray:
    """Return the rate into all bands, shape [from]."""
    rate = np.zeros(band_rates.group_count)
    for first_from, _, incoming, _ in band_rates.iterate_blocks():
        rate[first_from : first_from + incoming.shape[1]] += incoming.sum(axis=0, dtype=np.float64)
    return rate


class Source(Protocol):
    """A library or an archive."""

    @property
    def model(self) -> str:
        """An archive's model, or "library"."""

    @property
    def groups(self) -> int: ...

    @property
    def edges(self) -> np.ndarray | None:
        """Group edges in eV, descending."""

    @property
    def entries(self) -> Mapping[str, EntryInfo]: ...

    def load_operators(self, name: str, state: int, order: int) -> EntryOperators:
        """Load one state of an entry as factored matrices.

        Parameters
        ----------
        name : str
            The entry name.
        state : int
            The state index; see `EntryInfo.grid`.
        order : int
            Highest Legendre order to load. An entry with fewer moments returns all of them.
        """


def check_group_structure(group_count: int, edges: np.ndarray | None) -> None:
    """Raise InputError unless the group structure is valid.

    Parameters
    ----------
    group_count : int
    edges : ndarray, shape (group + 1,), or None
        Group edges in eV, which must be finite, non-negative and strictly descending.
    """
    if not (isinstance(group_count, int) and group_count >= 1):
        raise InputError(f"the number of groups must be 1 or more, not {group_count!r}")
    limits.check_limit("the number of groups", group_count, limits.MAX_GROUPS)
    if edges is None:
        return
    if edges.shape != (group_count + 1,):
        raise InputError(f"{group_count} groups need {group_count + 1} edges, not shape {edges.shape}")
    if not (np.isfinite(edges).all() and (np.diff(edges) < 0).all() and edges[-1] >= 0):
        raise InputError("group edges must be finite, not negative, and descend from the fastest group")


def describe_group_mismatch(
    group_count: int, edges: np.ndarray | None, other_count: int, other_edges: np.ndarray | None
) -> str | None:
    """Return the first difference between two group structures, with edges in eV, or None."""
    if group_count != other_count:
        return f"{group_count} and {other_count} groups"
    if edges is None or other_edges is None:
        return None
    # Some formats store only six significant digits.
    for index in np.flatnonzero(~np.isclose(edges, other_edges, rtol=1e-5, atol=0)):
        return f"edge {index + 1} is {edges[index]:g} and {other_edges[index]:g} eV"
    return None
