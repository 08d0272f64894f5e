"""The integer streams of a basis section, and of the states that refer to it."""

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.codecs.bounded.model import SparseCodes
from xsarchive_formats.codecs.bounded.stream import StreamReader, StreamWriter
from xsarchive_formats.codecs.shared.basis import (
    Basis,
    Cluster,
    MatrixStructure,
    SharedMatrix,
    StateResiduals,
    TableResiduals,
    ValueTable,
)
from xsarchive_formats.codecs.shared.layout import Layout, count_values
from xsarchive_formats.errors import InputError

MAX_WEIGHT_COUNT = 128
_MAX_STEP_INDEX = 80
_MAX_BLOCK_RANK = 32


def write_basis(basis: Basis) -> np.ndarray:
    """Return the stream of `basis`, as a uint8 array. The layout is not part of it."""
    writer = StreamWriter()
    _write_table(writer, basis.vectors)
    for structure, table in basis.matrices.values():
        writer.write_positions(structure.positions)
        writer.write_naturals([structure.step_index, len(structure.blocks)])
        writer.write_naturals(structure.blocks.T)
        widths, ranks = structure.blocks[:, 3:].T
        writer.write_series(structure.levels, widths)
        writer.write_series(structure.coefficients, np.repeat(widths, ranks))
        _write_table(writer, table)
    return writer.to_bytes()


def read_basis(reader: StreamReader, layout: Layout, group_count: int) -> Basis:
    """Invert `write_basis`, for the vectors of `layout`."""
    names = ["scatter", *["fission"] * ("row_sums/fission" in layout)]
    if any(layout.get(key) != (group_count,) for key in ("diagonal", *(f"row_sums/{n}" for n in names))):
        raise InputError("its vectors lack the diagonal or the row sums")
    vectors, matrices = _read_table(reader, count_values(layout)), {}
    for name in names:
        positions = reader.read_positions(group_count**2)
        step_index, block_count = reader.read_natural(_MAX_STEP_INDEX), reader.read_natural(group_count**2)
        blocks = reader.read_naturals(5 * block_count, group_count).reshape(5, -1).T
        first_from, heights, first_to, widths, ranks = blocks.T
        if (
            (np.maximum(first_from + heights, first_to + widths) > group_count).any()
            or (blocks < [0, 1, 0, 1, 1]).any()
            or (ranks > _MAX_BLOCK_RANK).any()
        ):
            raise InputError("a block is empty, outside its matrix or of too high a rank")
        levels, coefficients = reader.read_series(widths), reader.read_series(np.repeat(widths, ranks))
        structure = MatrixStructure(group_count, positions, blocks, step_index, levels, coefficients)
        matrices[name] = SharedMatrix(structure, _read_table(reader, structure.size))
    return Basis(layout, vectors, matrices)


def _write_table(writer: StreamWriter, table: ValueTable) -> None:
    labels = np.empty(table.size, np.int64)
    for label, cluster in enumerate(table.clusters):
        labels[cluster.indices] = label
    (run_starts,) = np.diff(labels, prepend=-1).nonzero()
    writer.write_naturals([table.moment_count - 1, table.weight_count, table.step_index, len(table.clusters)])
    writer.write_positions(run_starts)
    writer.write_integers(np.diff(labels[run_starts], prepend=0))
    for cluster in table.clusters:
        term_count, moment_count, member_count = cluster.coefficients.shape
        writer.write_naturals([cluster.step_index, term_count - 1])
        writer.write_integers(cluster.exponents)
        writer.write_integers(cluster.transform)
        writer.write_series(
            np.append(cluster.levels, cluster.coefficients),
            np.full(1 + term_count * moment_count, member_count),
        )


def _read_table(reader: StreamReader, size: int) -> ValueTable:
    reader.check_remaining(size)
    moment_count = reader.read_natural(limits.MAX_LEGENDRE_ORDER) + 1
    weight_count, step_index = reader.read_natural(MAX_WEIGHT_COUNT), reader.read_natural(_MAX_STEP_INDEX)
    cluster_count, run_starts = reader.read_natural(size), reader.read_positions(size)
    labels = np.repeat(np.cumsum(reader.read_integers(len(run_starts))), np.diff(run_starts, append=size))
    if len(labels) != size or not np.array_equal(np.unique(labels), np.arange(cluster_count)):
        raise InputError("the clusters of a table do not partition its values")
    clusters, order, offset = [], np.argsort(labels, kind="stable"), 0
    for member_count in np.bincount(labels).tolist():
        cluster_step_index = reader.read_natural(_MAX_STEP_INDEX)
        term_count = reader.read_natural(MAX_WEIGHT_COUNT - 1) + 1
        exponents = reader.read_integers(term_count)
        transform = reader.read_integers(term_count * weight_count).reshape(term_count, weight_count)
        series = reader.read_series(np.full(1 + term_count * moment_count, member_count))
        levels, coefficients = series[:member_count], series[member_count:]
        coefficients = coefficients.reshape(term_count, moment_count, member_count)
        indices = order[offset : (offset := offset + member_count)]
        clusters.append(Cluster(indices, cluster_step_index, transform, exponents, levels, coefficients))
    return ValueTable(size, moment_count, weight_count, step_index, clusters)


def write_residuals(residuals: StateResiduals) -> np.ndarray:
    """Return the stream of one state, as a uint8 array."""
    writer = StreamWriter()

    def write_table_residuals(table: TableResiduals, *additions: SparseCodes) -> None:
        writer.write_positions(table.zero_clusters)
        for positions, codes in (table.corrections, table.exact, *additions):
            writer.write_positions(positions)
            writer.write_integers(codes)

    writer.write_naturals([residuals.is_float32, len(residuals.matrices), *residuals.is_present])
    write_table_residuals(residuals.vectors)
    for table, additions in residuals.matrices.values():
        write_table_residuals(table, additions)
    return writer.to_bytes()


def read_residuals(reader: StreamReader, basis: Basis) -> StateResiduals:
    """Invert `write_residuals`, for a state of `basis`."""

    def read_codes(end: int) -> SparseCodes:
        positions = reader.read_positions(end)
        return SparseCodes(positions, reader.read_integers(len(positions)))

    def read_table_residuals(table: ValueTable) -> TableResiduals:
        end = table.moment_count * table.size
        return TableResiduals(reader.read_positions(len(table.clusters)), read_codes(end), read_codes(end))

    is_float32, matrix_count = bool(reader.read_natural(1)), reader.read_natural(len(basis.matrices))
    is_present, vectors = reader.read_naturals(len(basis.layout), 1), read_table_residuals(basis.vectors)
    matrices = {
        name: (read_table_residuals(table), read_codes(table.moment_count * structure.group_count**2))
        for name, (structure, table) in list(basis.matrices.items())[:matrix_count]
    }
    return StateResiduals(is_float32, is_present, vectors, matrices)
