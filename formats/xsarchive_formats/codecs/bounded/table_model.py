"""The quantised form of a self-shielding table, and its expansion relative to the decoded base.

Each quantity is a channel of integer levels n on a lattice of step h around a reference that is already
known:

    extras, row shifts, P0 elements, totals of higher flux moments:   x = reference exp(n h)
    higher scattering moments:                                        S_l = S_0 (S_l,base / S_0,base + n h)
    total:                                                            t = c r + reference exp(n h)

Here r is the decoded P0 row sum and c = 63/64. The total is thus coded through absorption, the small
difference t - r on which k depends, and not independently of r. Values that a lattice cannot represent are
stored exactly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.shielding import MatrixTable, ShieldingTable
from xsarchive_formats.data.source import EntryOperators
from xsarchive_formats.support.ragged import find_indices

RATE_DIVISIONS = 4  # absorption, production and extras have this fraction of the vector step
SCATTER_FRACTION = 63 / 64
_ABSORPTION_PARTS = ("capture", "fission")

ChannelKey = tuple[str, str | int]


class MatrixLayout(NamedTuple):
    """The listed elements of a matrix, and whether the row shifts also scale all other elements."""

    sources: np.ndarray
    sinks: np.ndarray
    scales_rows: bool


class Channel(NamedTuple):
    """The dimensions of a channel, and the channel from which it is predicted."""

    related_key: ChannelKey | None
    related_indices: np.ndarray  # [element]: the index of each element in the related channel
    first_column: int = 1
    legendre_order: int = 0


@dataclass(frozen=True, eq=False)
class TableLayout:
    """The data that is common to all states of a table's stream."""

    group_count: int
    column_count: int
    legendre_order: int
    flux_moment_count: int
    element_step: float
    vector_step: float
    extra_sizes: Mapping[str, int]
    matrices: Mapping[str, MatrixLayout]  # "scatter", and "fission" if the entry is fissile

    @property
    def extra_names(self) -> list[str]:
        """The shielded extras in coding order: the parts of absorption come first."""
        parts = [name for name in _ABSORPTION_PARTS if name in self.extra_sizes]
        return parts + [name for name in self.extra_sizes if name not in parts]

    def list_channels(self) -> dict[ChannelKey, Channel]:
        """Return the channels in stream order."""
        groups = np.arange(self.group_count)
        channels: dict[ChannelKey, Channel] = {}
        last_part: ChannelKey | None = None
        for name in self.extra_names:
            channels["extras", name] = Channel(last_part, np.arange(self.extra_sizes[name]) % len(groups))
            if name in _ABSORPTION_PARTS and self.extra_sizes[name] == len(groups):
                last_part = ("extras", name)
        for key, (sources, sinks, _) in self.matrices.items():
            channels[key, "shifts"] = Channel(last_part, groups)
            channels[key, "diagonal"] = Channel((key, "shifts"), sources[sources == sinks])
            channels[key, "transfers"] = Channel((key, "shifts"), sources[sources != sinks])
            for moment in range(1, self.legendre_order + 1 if key == "scatter" else 1):
                related_key = (key, moment - 1 if moment > 1 else "shifts")
                related_indices = np.arange(len(sources)) if moment > 1 else sources
                channels[key, moment] = Channel(related_key, related_indices, legendre_order=moment)
        channels["total", 0] = Channel(None, groups)
        for moment in range(1, self.flux_moment_count):
            related_key = ("total", moment - 1) if moment > 1 else ("scatter", "shifts")
            channels["total", moment] = Channel(related_key, groups, first_column=0)
        return channels


class Lattice(NamedTuple):
    """The values offset + reference f(n step), where f is exp or the identity. Arrays broadcast."""

    reference: np.ndarray
    step: float
    offset: np.ndarray | float = 0.0
    is_logarithmic: bool = True

    def expand_levels(self, levels: np.ndarray) -> np.ndarray:
        """Return the values of `levels`, shape (column, element)."""
        steps = levels * self.step
        return self.offset + self.reference * (np.exp(steps) if self.is_logarithmic else steps)


# Returns a channel's values, shape (column, element). The decoder reads levels; the encoder chooses them.
ChannelSource = Callable[[ChannelKey, Lattice], np.ndarray]


def expand_table(layout: TableLayout, base: EntryOperators, get_values: ChannelSource) -> ShieldingTable:
    """Build one state's table, channel by channel, for the Legendre moments that `base` has.

    Parameters
    ----------
    layout : TableLayout
    base : EntryOperators
        The decoded column 0.
    get_values : ChannelSource
    """
    extras: dict[str, np.ndarray] = {}
    rate_step = layout.vector_step / RATE_DIVISIONS

    def sum_changes(names: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        parts = [extras[name] for name in names if name in extras and extras[name].shape[1:] == shape]
        return sum((part - part[0] for part in parts), np.zeros((layout.column_count, *shape)))

    for name in layout.extra_names:
        shape = base.extras[name].shape
        reference = base.extras[name] + sum_changes(_ABSORPTION_PARTS if name == "absorption" else (), shape)
        lattice = Lattice(reference.reshape(layout.column_count, -1), rate_step)
        extras[name] = get_values(("extras", name), lattice).reshape(reference.shape)
    scatter = _expand_matrix(layout, "scatter", base.scatter, get_values)
    fission = _expand_matrix(layout, "fission", (base.fission,), get_values) if base.fission else None

    row_sums = scatter.compute_row_sums(base.scatter[0].compute_row_sums())
    offset = SCATTER_FRACTION * row_sums
    expected_total = base.total + (row_sums - row_sums[0]) + sum_changes(("absorption",), base.total.shape)
    totals = [get_values(("total", 0), Lattice(expected_total - offset, rate_step, offset))]
    totals[0][0] = base.total
    for moment in range(1, layout.flux_moment_count):
        totals.append(get_values(("total", moment), Lattice(totals[-1], layout.vector_step)))
    return ShieldingTable(np.stack(totals, axis=1), scatter, fission, extras)


def _expand_matrix(
    layout: TableLayout, key: str, moments: tuple[FactoredMatrix, ...], get_values: ChannelSource
) -> MatrixTable:
    sources, sinks, scales_rows = layout.matrices[key]
    base = np.stack([gather_elements(matrix, sources, sinks) for matrix in moments])
    values = np.empty((layout.column_count, *base.shape))
    shift_step = layout.vector_step / (RATE_DIVISIONS if scales_rows else 1)
    shifts = get_values((key, "shifts"), Lattice(np.ones(layout.group_count), shift_step))
    is_diagonal = sources == sinks
    isotropic = values[:, 0]
    isotropic[:, is_diagonal] = get_values(
        (key, "diagonal"), Lattice(base[0, is_diagonal], layout.vector_step)
    )
    shifted = base[0, ~is_diagonal] * shifts[:, sources[~is_diagonal]]
    isotropic[:, ~is_diagonal] = get_values((key, "transfers"), Lattice(shifted, layout.element_step))
    ratios = np.divide(base, base[0], out=np.zeros(base.shape), where=base[0] != 0)
    for moment in range(1, len(base)):
        lattice = Lattice(isotropic, layout.element_step, isotropic * ratios[moment], is_logarithmic=False)
        values[:, moment] = get_values((key, moment), lattice)
    values[0] = base
    return MatrixTable(sources, sinks, values, shifts if scales_rows else np.ones(shifts.shape))


def gather_elements(matrix: FactoredMatrix, sources: np.ndarray, sinks: np.ndarray) -> np.ndarray:
    """Return the float64 elements of `matrix` at indices that ascend in (source, sink), shape (element,)."""
    group_count, element_count = matrix.group_count, len(sources)
    if element_count == 0:
        return np.empty(0)
    positions = matrix.sources.astype(np.int64) * group_count + matrix.get_sinks()
    matches = find_indices(sources * group_count + sinks, positions)
    values = np.bincount(matches + 1, matrix.values, element_count + 1)[1:].astype(np.float64)
    row_starts = sources.searchsorted(np.arange(group_count + 1)).tolist()
    for first_from, first_to, incoming, outgoing in matrix.iterate_blocks():
        start, end = row_starts[first_from], row_starts[first_from + incoming.shape[1]]
        columns = sinks[start:end] - first_to
        (inside,) = ((columns >= 0) & (columns < outgoing.shape[1])).nonzero()
        if len(inside):
            rows = incoming[:, sources[start + inside] - first_from].astype(np.float64)
            values[start + inside] += (rows * outgoing[:, columns[inside]]).sum(axis=0)
    return values
