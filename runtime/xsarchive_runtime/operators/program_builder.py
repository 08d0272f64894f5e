"""Compiles a weighted sum of factored matrices into a program.

    M = sum_t weight_t factor_t (sparse_t + sum_b incoming_tb^T outgoing_tb),    source = flux @ M.

Panels are ordered by *runs* of GROUP_BLOCK_SIZE outgoing groups. A run has two stages. In Gauss-Seidel order,
the second contains the panels that read the previous run, so the first can be applied while that run is still
being solved. Otherwise the second is empty.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE, FactoredMatrix
from xsarchive_formats.limits import check_limit
from xsarchive_formats.support.ragged import compute_offsets
from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.memory import allocate_bytes
from xsarchive_runtime.operators.program import (
    END,
    END_TO,
    FIRST,
    FIRST_TO,
    HEADER_BYTES,
    MIDDLE,
    PANEL,
    PANEL_FIELD_COUNT,
    PARTIAL_ROW,
    Program,
    initialise_program,
    locate_program_parts,
)
from xsarchive_runtime.operators.terms import Term

STAGE_COUNT = 2

_shared_programs: WeakKeyDictionary[FactoredMatrix, Program] = WeakKeyDictionary()


class StagedProgram(NamedTuple):
    """A program with the first panel of each stage, as a solve applies it."""

    program: Program
    stage_starts: np.ndarray  # int32 [stage + 1]
    # The remaining fields are empty unless the order is Gauss-Seidel. The transfers from faster groups of the
    # same run (`near`) and the diagonal are then not in the panels.
    near_starts: np.ndarray  # int32 [to + 1]: offsets in `near`
    near: np.ndarray  # for each outgoing group, the transfers from the groups that immediately precede it
    diagonal: np.ndarray  # [group]
    lagged: np.ndarray  # [from]: the rate of transfers that are read before their source is solved


class _Draft(NamedTuple):
    """The output of `_fill_draft`, in float64 and with room for the largest possible program."""

    stage_starts: np.ndarray
    panels: np.ndarray
    columns: np.ndarray
    coefficients: np.ndarray
    near: np.ndarray  # [to, GROUP_BLOCK_SIZE]
    diagonal: np.ndarray
    lagged: np.ndarray


def get_shared_program(matrix: FactoredMatrix) -> Program:
    """Return the program of a stored matrix, which is built once and lives as long as `matrix`."""
    program = _shared_programs.get(matrix)
    if program is None:
        built = build_program([Term(1.0, matrix)], gauss_seidel=False, dtype=matrix.values.dtype).program
        # Of concurrent builds, every thread must keep the same one.
        program = _shared_programs.setdefault(matrix, built)
    return program


def build_program(terms: Sequence[Term], gauss_seidel: bool, dtype: np.dtype) -> StagedProgram:
    """Compile a weighted sum of matrices.

    Parameters
    ----------
    terms : Sequence[Term]
        At least one weighted matrix, each [from, to].
    gauss_seidel : bool
        Whether to separate the transfers within a run for a Gauss-Seidel pass.
    dtype : numpy.dtype
        float32 or float64: the type of the coefficients.

    Returns
    -------
    StagedProgram
    """
    matrices = [term.apply_factor() for term in terms]
    group_count = matrices[0].group_count
    offsets = np.cumsum([0] + [len(matrix.values) for matrix in matrices[:-1]])
    blocks = np.concatenate([matrix.blocks for matrix in matrices]).astype(np.int64)
    weights = np.array([term.weight for term in terms], np.float64)
    _, rows, _, columns, rank = blocks.T
    sum_panels = -(-rank // PANEL)
    source_panels = -(-group_count // PANEL)
    sparse_columns = min(sum(len(matrix.values) for matrix in matrices), group_count * source_panels)
    max_column_count = sparse_columns + int((sum_panels * rows + rank * (columns // PANEL + 2)).sum())
    split = group_count if gauss_seidel else 0
    draft = _Draft(
        np.zeros(STAGE_COUNT * -(-group_count // GROUP_BLOCK_SIZE) + 1, np.int32),
        np.empty((STAGE_COUNT * source_panels + sum_panels.sum(), PANEL_FIELD_COUNT), np.int32),
        np.empty(max_column_count, np.uint16),
        np.empty((max_column_count, PANEL)),
        np.zeros((split, GROUP_BLOCK_SIZE)),
        np.zeros(split),
        np.zeros(split),
    )
    column_count, partial_row_count = _fill_draft(
        draft,
        np.stack([matrix.starts + offset for matrix, offset in zip(matrices, offsets, strict=True)]),
        np.concatenate([matrix.sources for matrix in matrices]),
        np.concatenate([matrix.values for matrix in matrices], dtype=np.float64),
        weights,
        blocks,
        np.concatenate([[0], np.cumsum((rows + columns) * rank)]),
        np.concatenate([[0], np.cumsum(sum_panels)]),
        np.concatenate([matrix.factors for matrix in matrices], dtype=np.float64),
        np.repeat(weights, [len(matrix.blocks) for matrix in matrices]),
        np.zeros((group_count, PANEL)),
        np.full((3, max(group_count, len(blocks), sum_panels.sum())), -1),
        np.empty((2, max(group_count, sum_panels.sum())), np.int64),
    )
    check_limit("the number of simultaneous low-rank terms", partial_row_count, np.iinfo(np.uint16).max)
    program = _pack_program(draft, column_count, partial_row_count, np.dtype(dtype))
    if not gauss_seidel:
        return StagedProgram(program, draft.stage_starts, draft.stage_starts[:0], *[draft.diagonal] * 3)
    is_before_sink = np.arange(GROUP_BLOCK_SIZE) < np.arange(group_count)[:, None] % GROUP_BLOCK_SIZE
    is_near = np.logical_or.accumulate(draft.near != 0, axis=1) & is_before_sink
    near_starts = compute_offsets(is_near.sum(axis=1)).astype(np.int32)
    near = draft.near[is_near].astype(dtype)
    return StagedProgram(program, draft.stage_starts, near_starts, near, draft.diagonal, draft.lagged)


def _pack_program(draft: _Draft, column_count: int, partial_row_count: int, dtype: np.dtype) -> Program:
    panel_count = int(draft.stage_starts[-1])
    column_offset, coefficient_offset, byte_count = locate_program_parts(
        panel_count, column_count, dtype.itemsize
    )
    program = Program(allocate_bytes(byte_count))
    initialise_program(program.address, panel_count, column_count, partial_row_count, dtype.itemsize)
    program.buffer[HEADER_BYTES:column_offset].view(np.int32)[:] = draft.panels[:panel_count].ravel()
    program.buffer[column_offset:].view(np.uint16)[:column_count] = draft.columns[:column_count]
    program.buffer[coefficient_offset:].view(dtype)[:] = draft.coefficients[:column_count].ravel()
    return program


@kernel
def _fill_draft(
    draft: _Draft,
    starts: np.ndarray,
    sources: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    blocks: np.ndarray,
    factor_starts: np.ndarray,
    sum_starts: np.ndarray,
    factors: np.ndarray,
    block_weights: np.ndarray,
    merged: np.ndarray,
    marks: np.ndarray,
    lists: np.ndarray,
) -> tuple[int, int]:
    stage_starts, panels, columns, coefficients, near, diagonal, lagged = draft
    group_count, gauss_seidel = len(merged), len(diagonal) > 0
    seen_in, busy_until, active = marks[0], marks[1], marks[2]
    touched, slot_of = lists[0], lists[1]
    panel = column = slot_count = 0
    for stage in range(len(stage_starts) - 1):
        first, is_second_stage = stage // STAGE_COUNT * GROUP_BLOCK_SIZE, stage % STAGE_COUNT == 1
        end, previous_run_start = (
            min(first + GROUP_BLOCK_SIZE, group_count),
            first - GROUP_BLOCK_SIZE * gauss_seidel,
        )
        stage_starts[stage] = panel
        if is_second_stage and not gauss_seidel:
            continue
        active_count = 0
        for block in range(len(blocks)):
            first_from, rows, first_to = blocks[block, 0], blocks[block, 1], blocks[block, 2]
            width, rank = blocks[block, 3], blocks[block, 4]
            is_new = first_to >= first
            reads_previous_run = is_new and max(first_from, previous_run_start) < min(
                first_from + rows, first
            )
            if first_to >= end or first_to + width <= first or reads_previous_run != is_second_stage:
                continue
            active[active_count] = block
            active_count += 1
            if not is_new:
                continue
            # The block is first used in this run: compute its partial sums, reusing released slots.
            incoming, outgoing = factor_starts[block], factor_starts[block] + rank * rows
            for first_rank in range(0, rank, PANEL):
                slot = 0
                while busy_until[slot] > first:
                    slot += 1
                busy_until[slot] = first_to + width
                slot_count = max(slot_count, slot + 1)
                slot_of[sum_starts[block] + first_rank // PANEL] = slot
                for row in range(rows):
                    columns[column + row] = first_from + row
                    for lane in range(PANEL):
                        factor = incoming + (first_rank + lane) * rows + row
                        value = block_weights[block] * factors[factor] if first_rank + lane < rank else 0.0
                        coefficients[column + row, lane] = value
                panels[panel, FIRST], panels[panel, PARTIAL_ROW] = column, slot * PANEL
                panels[panel, FIRST_TO], panels[panel, END_TO] = first_to, first_to + width
                column += rows
                panels[panel, MIDDLE] = panels[panel, END] = column
                panel += 1
            if gauss_seidel and first_from + rows > first:
                for term in range(rank):
                    emitted = 0.0
                    for offset in range(width):
                        emitted += block_weights[block] * factors[outgoing + term * width + offset]
                    for row in range(max(0, first - first_from), rows):
                        lagged[first_from + row] += emitted * factors[incoming + term * rows + row]
        for first_sink in range(first, end, PANEL):
            count = 0
            for sink in range(first_sink, min(first_sink + PANEL, end)):
                for term in range(len(weights)):
                    for index in range(starts[term, sink], starts[term, sink + 1]):
                        source, value = np.int64(sources[index]), weights[term] * values[index]
                        if value == 0 or (previous_run_start <= source < first) != is_second_stage:
                            continue
                        if gauss_seidel and source >= first:
                            if source < sink:
                                near[sink, source - first] += value
                                continue
                            if source == sink:
                                diagonal[sink] += value
                                continue
                            lagged[source] += value
                        if seen_in[source] != first_sink:
                            seen_in[source] = first_sink
                            touched[count] = source
                            count += 1
                        merged[source, sink - first_sink] += value
            panels[panel, FIRST], panels[panel, PARTIAL_ROW] = column, -1
            panels[panel, FIRST_TO], panels[panel, END_TO] = first_sink, min(first_sink + PANEL, end)
            for index in range(count):
                columns[column] = touched[index]
                for lane in range(PANEL):
                    coefficients[column, lane] = merged[touched[index], lane]
                    merged[touched[index], lane] = 0.0
                column += 1
            panels[panel, MIDDLE] = column
            for index in range(active_count):
                block = active[index]
                first_to, width, rank = blocks[block, 2], blocks[block, 3], blocks[block, 4]
                outgoing = factor_starts[block] + rank * blocks[block, 1]
                for term in range(rank if first_to - PANEL < first_sink < first_to + width else 0):
                    columns[column] = slot_of[sum_starts[block] + term // PANEL] * PANEL + term % PANEL
                    is_used = False
                    for lane in range(PANEL):
                        offset = first_sink + lane - first_to
                        value = factors[outgoing + term * width + offset] if 0 <= offset < width else 0.0
                        coefficients[column, lane] = value
                        is_used |= value != 0
                    column += is_used
            panels[panel, END] = column
            panel += column > panels[panel, FIRST]
    stage_starts[-1] = panel
    return column, slot_count * PANEL
