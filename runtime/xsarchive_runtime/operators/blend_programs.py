"""Chooses and builds the programs with which a solve applies one operator of its blends.

A blend is a list of material operators and their volume fractions. It is either premixed into one program, or
shares the program of each stored matrix with other blends and has only weights and factors of its own.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_runtime.operators.program_builder import StagedProgram, build_program
from xsarchive_runtime.operators.term_table import TermTable
from xsarchive_runtime.operators.terms import MaterialOperator, ShapeNetwork, Term

OperatorBlend = Sequence[tuple[MaterialOperator, float]]

_FLOAT64 = np.dtype(np.float64)


class BlendProgram(NamedTuple):
    """A program, and its weight in each of the consecutive blends from index `first_row`."""

    program: StagedProgram
    first_row: int
    weights: np.ndarray
    factor: np.ndarray | None = None  # float32 [from]
    network: ShapeNetwork | None = None
    labels: np.ndarray | None = None  # [blend, label], for all blends


def estimate_premixed_bytes(operator: MaterialOperator) -> int:
    """Estimate the size of the premixed program of `operator`."""
    matrices = [term.matrix for term in operator.exact]
    value_count = sum(len(matrix.values) + len(matrix.factors) for matrix in matrices)
    return 10 * min(value_count, matrices[0].group_count ** 2 // 2) if matrices else 0


def build_premixed_programs(
    blends: Sequence[OperatorBlend], group_count: int, gauss_seidel: bool
) -> list[BlendProgram]:
    """Build one float64 program for the exact terms of a single blend, and one for each of its networks.

    Parameters
    ----------
    blends : Sequence[OperatorBlend]
        One blend.
    group_count : int
        Number of energy groups.
    gauss_seidel : bool
        Whether to separate the transfers within a run for a Gauss-Seidel pass.

    Returns
    -------
    list[BlendProgram]
    """
    (blend,), labels = blends, _average_labels(blends)
    programs = []
    for network, terms in _collect_terms(blend).items():
        merged = terms if network is not None else merge_terms(terms, group_count)
        program = build_program(merged, gauss_seidel, _FLOAT64)
        programs.append(BlendProgram(program, 0, np.ones(1), None, network, labels.get(network)))
    return programs


def build_shared_programs(
    blends: Sequence[OperatorBlend], group_count: int, gauss_seidel: bool
) -> list[BlendProgram]:
    """Build one program for each stored matrix of `blends`, and one for each blend's sparse corrections.

    The parameters are those of `build_premixed_programs`, with any number of blends.
    """
    labels, programs = _average_labels(blends), []
    shared: dict[FactoredMatrix, StagedProgram] = {}
    weights: dict[tuple[ShapeNetwork | None, FactoredMatrix], dict[int, float]] = defaultdict(dict)
    for row, blend in enumerate(blends):
        for network, terms in _collect_terms(blend).items():
            corrections = [term for term in terms if _is_sparse_correction(term)]
            if corrections:
                merged = _expand_terms(corrections, group_count)
                program = build_program([merged], gauss_seidel, corrections[0].matrix.values.dtype)
                programs.append(BlendProgram(program, row, np.ones(1)))
            for term in terms:
                if _is_sparse_correction(term):
                    continue
                matrix = term.matrix
                if matrix not in shared:
                    shared[matrix] = build_program([Term(1.0, matrix)], gauss_seidel, matrix.values.dtype)
                if term.factor is None:
                    by_row = weights[network, matrix]
                    by_row[row] = by_row.get(row, 0.0) + term.weight
                else:
                    weight, factor = np.array([term.weight]), term.factor.astype(np.float32)
                    programs.append(
                        BlendProgram(shared[matrix], row, weight, factor, network, labels.get(network))
                    )
    for (network, matrix), by_row in weights.items():
        first_row = min(by_row)
        column = np.bincount(np.array(list(by_row)) - first_row, list(by_row.values()))
        programs.append(BlendProgram(shared[matrix], first_row, column, None, network, labels.get(network)))
    return programs


def _is_sparse_correction(term: Term) -> bool:
    return term.factor is not None and not len(term.matrix.blocks)


def _collect_terms(blend: OperatorBlend) -> dict[ShapeNetwork | None, list[Term]]:
    """Return the terms of each network, and the exact ones under None, scaled by their volume fractions."""
    by_network: dict[ShapeNetwork | None, list[Term]] = defaultdict(list)
    for operator, fraction in blend:
        neural = operator.neural
        for network, terms in [(None, operator.exact), *([(neural.network, neural.rates)] if neural else [])]:
            for term in terms:
                by_network[network].append(
                    term if fraction == 1 else Term(fraction * term.weight, term.matrix, term.factor)
                )
    return by_network


def _expand_terms(terms: Sequence[Term], group_count: int) -> Term:
    return Term(1.0, TermTable.from_terms(terms, group_count).compute_bands().to_factored())


def merge_terms(terms: list[Term], group_count: int) -> list[Term]:
    """Return the same sum, with the low-rank blocks multiplied out if they hold more values than it does."""
    low_rank_count = sum(len(term.matrix.factors) for term in terms)
    if len(terms) > 1 and low_rank_count > group_count**2 / 8:
        expanded = _expand_terms(terms, group_count)
        if len(expanded.matrix.values) < low_rank_count:
            return [expanded]
    corrections = [term for term in terms if _is_sparse_correction(term)]
    others = [term for term in terms if not _is_sparse_correction(term)]
    return [*others, _expand_terms(corrections, group_count)] if corrections else terms


def _average_labels(blends: Sequence[OperatorBlend]) -> dict[ShapeNetwork | None, np.ndarray]:
    """Average by volume the labels of the materials that share a blend and a network."""
    parts: dict[ShapeNetwork, dict[int, list[tuple[np.ndarray, float]]]] = defaultdict(dict)
    for row, blend in enumerate(blends):
        for operator, fraction in blend:
            if operator.neural is not None:
                parts[operator.neural.network].setdefault(row, []).append((operator.neural.label, fraction))
    tables: dict[ShapeNetwork | None, np.ndarray] = {}
    for network, by_row in parts.items():
        means = {
            row: sum(fraction * label for label, fraction in pairs) / sum(fraction for _, fraction in pairs)
            for row, pairs in by_row.items()
        }
        default_label = next(iter(means.values()))
        tables[network] = np.stack([means.get(row, default_label) for row in range(len(blends))])
    return tables
