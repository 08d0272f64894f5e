"""The in-memory library model, produced by every reader and consumed by every writer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from xsarchive_formats import limits
from xsarchive_formats.data.axes import StateAxis, arrange_points
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.record import summarise_notes
from xsarchive_formats.data.shielding import MatrixTable, ShieldingTable
from xsarchive_formats.data.source import EntryInfo, EntryOperators, check_group_structure
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_entry_names

# Published spectra are rounded and are not renormalised. A sum further from 1 is ambiguous, and is rejected.
SPECTRUM_TOLERANCE = 1e-3

# Format-independent names of extras, with their axes. Any other extra is a [group] vector.
EXTRAS = {
    **dict.fromkeys(("absorption", "fission", "capture", "n2n", "n_alpha", "n_p", "n_d", "n_t"), "[group]"),
    **dict.fromkeys(("transport", "kappa_fission", "heating", "inverse_velocity"), "[group]"),
    **dict.fromkeys(("prompt_nu_fission", "chi_prompt"), "[group]"),
    "delayed_nu_fission": "[family, from]",
    "chi_delayed": "[family, to]",
    "decay_rate": "[family]",
    "atomic_weight_ratio": "[1]",
}


@dataclass(frozen=True, eq=False)
class CrossSections:
    """One entry at one state, as dense float64 arrays. Group 0 has the highest energy.

    Cross sections are in barns for microscopic entries and in 1/cm for macroscopic entries.
    """

    total: np.ndarray  # [group]
    scatter: np.ndarray  # [l, from, to]: emitted neutrons, without the 2l + 1 factor
    nu_fission: np.ndarray | None = None  # [from, to], or [from] with `chi`; prompt plus delayed
    chi: np.ndarray | None = None
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # for reaction rates and exports
    shielding: ShieldingTable | None = None  # the fields above are its column 0

    @classmethod
    def from_columns(cls, columns: Sequence["CrossSections"], totals: np.ndarray) -> "CrossSections":
        """Return the first column, with the exact self-shielding table of all columns.

        Parameters
        ----------
        columns : sequence of CrossSections
            One for each sigma-zero, in descending order, with the same shapes and names of extras.
        totals : ndarray, shape (column, flux moment, group)
            The total cross section in barns. `totals[:, 0]` is the `total` of each column.
        """
        base = columns[0]
        fission = None
        chi = base.chi
        if chi is not None and all(
            other.chi is not None and np.array_equal(other.chi, chi) for other in columns
        ):
            production = np.stack([column.get_production() for column in columns])
            if not production[:, production[0] == 0].any():
                ones = np.ones(production.shape)
                fission = MatrixTable.from_row_factors(
                    np.divide(production, production[0], out=ones, where=production[0] != 0)
                )
        if fission is None and base.nu_fission is not None:
            matrices = [np.asarray(column.get_fission_matrix())[None] for column in columns]
            base, fission = (
                replace(base, nu_fission=matrices[0][0], chi=None),
                MatrixTable.from_columns(matrices),
            )
        extras = {name: np.stack([column.extras[name] for column in columns]) for name in base.extras}
        shielded_extras = {name: array for name, array in extras.items() if (array != array[0]).any()}
        scatter = MatrixTable.from_columns([column.scatter for column in columns])
        return replace(base, shielding=ShieldingTable(totals, scatter, fission, shielded_extras))

    def select_column(self, column: int) -> "CrossSections":
        """Return the data at index `column` of the entry's sigma-zeros, without a self-shielding table."""
        table = self.shielding
        if table is None or column == 0:
            return replace(self, shielding=None)
        nu_fission = self.nu_fission
        if nu_fission is not None and table.fission is not None:
            nu_fission = (
                table.fission.expand_column(nu_fission[None], column)[0]
                if self.chi is None
                else nu_fission * table.fission.row_factors[column]
            )
        extras = {**self.extras, **{name: array[column] for name, array in table.extras.items()}}
        scatter = table.scatter.expand_column(self.scatter, column)
        return CrossSections(table.total[column, 0], scatter, nu_fission, self.chi, extras)

    def get_fission_matrix(self) -> np.ndarray | None:
        """Return the nu-fission matrix of shape (from, to), or None if the entry is not fissile."""
        if self.nu_fission is None or self.chi is None:
            return self.nu_fission
        return np.outer(self.nu_fission, self.chi)

    def get_production(self) -> np.ndarray:
        """Return nu-fission by incident group, with shape (group,); zeros if the entry is not fissile."""
        if self.nu_fission is None:
            return np.zeros(len(self.total))
        return self.nu_fission.sum(axis=1) if self.chi is None else self.nu_fission

    def to_operators(self, order: int) -> EntryOperators:
        """Convert to factored matrices, keeping the Legendre moments up to `order`."""
        if self.nu_fission is None:
            fission = None
        elif self.chi is None:
            fission = FactoredMatrix.from_dense(self.nu_fission)
        else:
            fission = FactoredMatrix.from_outer(self.nu_fission, self.chi)
        scatter = tuple(FactoredMatrix.from_dense(moment) for moment in self.scatter[: order + 1])
        shielding = self.shielding and self.shielding.truncate_moments(order)
        return EntryOperators(self.total, scatter, fission, self.extras, shielding=shielding)

    def check_consistency(self, info: EntryInfo, group_count: int) -> None:
        """Raise InputError if an array has an unexpected shape or a non-finite value.

        Parameters
        ----------
        info : EntryInfo
            The expected Legendre order and presence of fission data.
        group_count : int
        """
        if info.fissile != (self.nu_fission is not None):
            raise InputError(
                f"{info.name}: fission data must be given at every temperature and state, or at none"
            )
        expected = {
            "total": (self.total, (group_count,)),
            "scatter": (self.scatter, (info.order + 1, group_count, group_count)),
            "nu_fission": (
                self.nu_fission,
                (group_count, group_count) if self.chi is None else (group_count,),
            ),
            "chi": (self.chi, (group_count,)),
            **{f"extra {name!r}": (array, array.shape) for name, array in self.extras.items()},
        }
        for label, (array, shape) in expected.items():
            if array is None:
                continue
            if array.shape != shape:
                raise InputError(f"{info.name}: {label} has shape {array.shape}, expected {shape}")
            if not np.isfinite(array).all():
                index = np.argwhere(~np.isfinite(array))[0].tolist()
                raise InputError(f"{info.name}: {label} is not finite at index {index}")
        self._check_shielding(info, group_count)

    def _check_shielding(self, info: EntryInfo, group_count: int) -> None:
        table = self.shielding
        if bool(info.sigma_zeros) != (table is not None):
            raise InputError(f"{info.name}: sigma-zeros and a self-shielding table must be given together")
        if table is None:
            return
        table.check_consistency(info.name, len(info.sigma_zeros), info.order + 1, group_count)
        if info.fissile != (table.fission is not None):
            raise InputError(f"{info.name}: the table must have fission data if and only if the entry does")
        if self.chi is not None and table.fission is not None and len(table.fission.sources):
            raise InputError(f"{info.name}: with a chi vector, the fission table must have only row factors")
        repeated = {
            "total": (table.total[0, 0], self.total),
            "scatter": (table.scatter.values[0], self.scatter[:, table.scatter.sources, table.scatter.sinks]),
            **{f"extra {name!r}": (array[0], self.extras.get(name)) for name, array in table.extras.items()},
        }
        if self.nu_fission is not None and self.chi is None and table.fission is not None:
            base_elements = self.nu_fission[table.fission.sources, table.fission.sinks]
            repeated["fission"] = (table.fission.values[0, 0], base_elements)
        for label, (first_column, base) in repeated.items():
            if (
                base is None
                or first_column.shape != base.shape
                or not np.allclose(first_column, base, 1e-9, 0)
            ):
                raise InputError(
                    f"{info.name}: column 0 of the shielded {label} differs from the entry's own"
                )


class Entry(NamedTuple):
    """A nuclide or material whose data is read on demand, so that a large library need not fit in memory."""

    info: EntryInfo
    read: Callable[[int], CrossSections]  # takes a state index; see `EntryInfo.grid`

    @classmethod
    def from_states(
        cls,
        name: str,
        states: Sequence[CrossSections],
        temperatures: Sequence[float] = (),
        sigma_zeros: Sequence[float] = (),
        axes: Sequence[StateAxis] = (),
    ) -> Self:
        """Build an entry from data in memory.

        Parameters
        ----------
        name : str
        states : sequence of CrossSections
            One for each point of `axes` and `temperatures`, in row-major order; one if both are empty.
        temperatures : sequence of float
            In K, ascending.
        sigma_zeros : sequence of float
            In barns, descending: the columns of the states' self-shielding tables.
        axes : sequence of StateAxis
            The axes other than temperature.
        """
        first = states[0]
        info = EntryInfo(
            name,
            tuple(map(float, temperatures)),
            len(first.scatter) - 1,
            first.nu_fission is not None,
            tuple(map(float, sigma_zeros)),
            tuple(StateAxis(axis_name, tuple(map(float, values))) for axis_name, values in axes),
        )
        if len(states) != info.state_count:
            expected = f"a grid of {info.state_count} points" if axes else f"{len(temperatures)} temperatures"
            raise InputError(f"{name}: {len(states)} states for {expected}")
        return cls(info, states.__getitem__)

    @classmethod
    def from_points(
        cls,
        name: str,
        states: Sequence[CrossSections],
        axis_names: Sequence[str],
        points: Sequence[Sequence[float]],
    ) -> Self:
        """Build an entry from `states` in memory, one for each of `points`; see `from_reader`."""
        return cls.from_reader(name, states.__getitem__, axis_names, points)

    @classmethod
    def from_reader(
        cls,
        name: str,
        read_point: Callable[[int], CrossSections],
        axis_names: Sequence[str],
        points: Sequence[Sequence[float]],
    ) -> Self:
        """Build an entry from states in any order, which must fill a grid. Each is read once, and not kept.

        A state that lacks fission or a Legendre moment that another has gets zeros.

        Parameters
        ----------
        name : str
        read_point : callable
            Returns the state at an index of `points`.
        axis_names : sequence of str
            An axis named "temperature" gives the entry's temperatures, in K.
        points : sequence of sequence of float
            Coordinates, shape (state, axis).
        """
        axes, temperatures, indices = arrange_points(axis_names, points)
        order, zero_fission = 0, None
        for state in map(read_point, indices):
            order = max(order, len(state.scatter) - 1)
            if zero_fission is None and state.nu_fission is not None:
                zero_fission = np.zeros(state.nu_fission.shape), state.chi
        info = EntryInfo(name, temperatures, order, zero_fission is not None, axes=axes)
        return cls(info, partial(_read_padded, read_point, indices, order, zero_fission))


def _read_padded(
    read_point: Callable[[int], CrossSections],
    point_indices: Sequence[int],
    order: int,
    zero_fission: tuple[np.ndarray, np.ndarray | None] | None,
    state: int,
) -> CrossSections:
    data = read_point(point_indices[state])
    if missing_count := order + 1 - len(data.scatter):
        data = replace(data, scatter=np.pad(data.scatter, ((0, missing_count), (0, 0), (0, 0))))
    if data.nu_fission is None and zero_fission is not None:
        data = replace(data, nu_fission=zero_fission[0], chi=zero_fission[1])
    return data


class Library:
    """Named entries on one group structure.

    Parameters
    ----------
    group_count : int
    edges : ndarray, shape (group + 1,), or None
        Group edges in eV, descending.
    entries : iterable of Entry
    origins : sequence of mapping
        Name, format and SHA-256 of each file that was read.
    notes : sequence of str
        Messages about the whole library, which are added to the record of each entry.
    paths : sequence of Path
        The files that were read, which no output may replace.
    """

    model = "library"

    def __init__(
        self,
        group_count: int,
        edges: np.ndarray | None,
        entries: Iterable[Entry],
        origins: Sequence[Mapping[str, Any]] = (),
        notes: Sequence[str] = (),
        paths: Sequence[Path] = (),
    ) -> None:
        check_group_structure(group_count, edges)
        self.groups = group_count
        self.edges = edges
        self.origins = tuple(origins)
        self.paths = tuple(paths)
        self._entries: dict[str, Entry] = {}
        for entry in entries:
            if notes:
                source_notes = tuple(dict.fromkeys((*entry.info.record.source_notes, *notes)))
                entry = entry._replace(info=entry.info.with_record(source_notes=source_notes))
            if self._entries.setdefault(entry.info.name, entry) is not entry:
                raise InputError(f"two entries are named {entry.info.name!r}")
            limits.check_limit("the number of entries", len(self._entries), limits.MAX_ENTRIES)
        if not self._entries:
            raise InputError("the library has no entries")
        self.entries = {name: entry.info for name, entry in self._entries.items()}

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages for the user about data that the readers selected or omitted, and about defects."""
        return tuple(summarise_notes({name: info.record for name, info in self.entries.items()}))

    @classmethod
    def from_arrays(
        cls,
        names: Sequence[str],
        total: ArrayLike,
        scatter: ArrayLike,
        edges: ArrayLike | None = None,
        nu_fission: ArrayLike | None = None,
        chi: ArrayLike | None = None,
    ) -> Self:
        """Build a library with one state per entry.

        Cross sections are in barns (microscopic) or 1/cm (macroscopic). Group 0 has the highest energy.

        Parameters
        ----------
        names : sequence of str
        total : array_like, shape (entry, group)
        scatter : array_like, shape (entry, l, from, to)
            Legendre moments, without the 2l + 1 factor.
        edges : array_like, shape (group + 1,), optional
            Group edges in eV, descending.
        nu_fission : array_like, optional
            Shape (entry, from, to), or (entry, group) if `chi` is given.
        chi : array_like, shape (entry, group), optional
            Fission spectra. That of each fissile entry must sum to 1.
        """
        totals = _to_float_array("total", total, len(names), "[m, g]")
        scatters = _to_float_array("scatter", scatter, len(names), "[m, l, from, to]")
        if nu_fission is None and chi is not None:
            raise InputError("chi is given without nu_fission")
        axes = "[m, from, to] (or [m, g] with chi)" if chi is None else "[m, g]"
        productions = (
            None if nu_fission is None else _to_float_array("nu_fission", nu_fission, len(names), axes)
        )
        spectra = None if chi is None else _to_float_array("chi", chi, len(names), "[m, g]")
        entries = []
        for index, name in enumerate(names):
            state = CrossSections(totals[index], scatters[index])
            if productions is not None and productions[index].any():
                spectrum = None if spectra is None else validate_spectrum(f"{name}: chi", spectra[index])
                state = replace(state, nu_fission=productions[index], chi=spectrum)
            entries.append(Entry.from_states(str(name), [state]))
            state.check_consistency(entries[-1].info, totals.shape[1])
        return cls(totals.shape[1], None if edges is None else np.asarray(edges, np.float64), entries)

    def get_entry(self, name: str) -> Entry:
        """Return the entry `name`, or raise an InputError that lists the available names."""
        check_entry_names([name], self._entries)
        return self._entries[name]

    def read(self, name: str, state: int = 0) -> CrossSections:
        """Read and validate one state of an entry.

        Parameters
        ----------
        name : str
        state : int
            The state index; see `EntryInfo.grid`.

        Returns
        -------
        CrossSections
        """
        entry = self.get_entry(name)
        data = entry.read(state)
        data.check_consistency(entry.info, self.groups)
        return data

    def load_operators(self, name: str, state: int, order: int) -> EntryOperators:
        """Read one state as factored matrices; see `Source.load_operators`."""
        return self.read(name, state).to_operators(order)

    def with_entries(self, entries: Iterable[Entry]) -> "Library":
        """Return a library of `entries` with the same group structure and origins."""
        return Library(self.groups, self.edges, entries, self.origins, paths=self.paths)

    def truncate_moments(self, order: int, is_chosen: bool = True) -> "Library":
        """Return a library without the Legendre moments above `order`.

        Parameters
        ----------
        order : int
        is_chosen : bool
            Whether the user asked for the truncation. If not, a problem must state its order to be solved.
        """

        def truncate_entry(entry: Entry) -> Entry:
            info, record = entry.info, entry.info.record
            if info.order <= order:
                return entry
            info = info.with_record(source_order=record.source_order or info.order, is_order_chosen=is_chosen)
            return Entry(replace(info, order=order), partial(_read_truncated, entry.read, order))

        return self.with_entries(map(truncate_entry, self._entries.values()))


def _read_truncated(read: Callable[[int], CrossSections], order: int, state: int) -> CrossSections:
    data = read(state)
    shielding = data.shielding and data.shielding.truncate_moments(order)
    return replace(data, scatter=data.scatter[: order + 1], shielding=shielding)


def _to_float_array(label: str, values: ArrayLike, entry_count: int, axes: str) -> np.ndarray:
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"{label} is not an array of real numbers: {error}") from error
    if array.ndim != axes.partition("]")[0].count(",") + 1 or len(array) != entry_count:
        raise InputError(f"{label} has shape {array.shape}, expected {axes} with m = {entry_count} entries")
    return array


def validate_spectrum(label: str, chi: np.ndarray) -> np.ndarray:
    """Return `chi`, or raise InputError unless it sums to 1 within `SPECTRUM_TOLERANCE`.

    Parameters
    ----------
    label : str
        Description of the spectrum, for the error message.
    chi : ndarray, shape (group,)
    """
    if not abs(chi.sum() - 1) <= SPECTRUM_TOLERANCE:
        raise InputError(f"{label} sums to {chi.sum():g}, expected 1")
    return chi
