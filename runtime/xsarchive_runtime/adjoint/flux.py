"""The adjoint solve, as a forward solve of transposed materials on the forward discretisation.

With psi*(Omega) = chi(-Omega), the adjoint equation has the streaming term and the boundaries of the forward
one, and the transposed scattering and fission matrices. The groups are reversed, so that the Gauss-Seidel
pass still follows most transfers. Groups without flux are added before the slowest one, which keeps the runs
of GROUP_BLOCK_SIZE groups at their forward boundaries: a low-rank block is then lagged only if it was before.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE, FactoredMatrix, LowRankBlock
from xsarchive_runtime.backend.memory import allocate_aligned, check_memory
from xsarchive_runtime.iteration.eigenvalue import solve_eigenvalue
from xsarchive_runtime.iteration.fixed_point import AdjointAcceleration, FixedSource, Iteration
from xsarchive_runtime.iteration.group_pass import GroupPass, reverse_groups
from xsarchive_runtime.iteration.two_grid import compute_transport_totals, transpose_error_mode
from xsarchive_runtime.level_solver import LevelSolution
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.operators.blend_programs import estimate_premixed_bytes, merge_terms
from xsarchive_runtime.operators.terms import MaterialOperator, Term
from xsarchive_runtime.problem.problem import Settings

_MAX_MERGED_MATERIALS = 8  # beyond this number, unshielded materials share the transposes of their entries


class AdjointSolution(NamedTuple):
    """The adjoint flux on the cells of the forward solution, fastest group first."""

    # [moment, cell, group]: 2l + 1 times each moment of psi*, which is the worth of that moment of a source
    importance: np.ndarray
    k: float | None
    iteration_count: int


def solve_adjoint(
    forward: LevelSolution, degrees: np.ndarray, settings: Settings, source: np.ndarray | None = None
) -> AdjointSolution:
    """Solve the adjoint equation on the discretisation of `forward`, to the same tolerance.

    Parameters
    ----------
    forward : LevelSolution
        The forward solution. Its materials must be linear.
    degrees : numpy.ndarray
        Legendre order of each flux moment, shape [moment].
    settings : Settings
        Its `max_iterations` limits the solve.
    source : numpy.ndarray or None
        The response function of a subcritical system, shape [cell, group]; None for the eigenvalue problem.
    """
    mesh, flux = forward.discretisation.mesh, forward.fields["flux"]
    group_count = flux.shape[1]
    padded_count = (
        group_count if group_count <= GROUP_BLOCK_SIZE else group_count - group_count % -GROUP_BLOCK_SIZE
    )
    materials = list(dict.fromkeys(material for blend in forward.layout.blends for material, _ in blend))
    transposes = _transpose_materials(materials, padded_count)
    layout = CellLayout(
        [
            tuple((transposes[material], fraction) for material, fraction in blend)
            for blend in forward.layout.blends
        ],
        forward.layout.cell_blend,
    )
    group_pass = GroupPass(layout, padded_count, degrees, is_adjoint=True)
    transport = forward.discretisation.build_transport(group_pass.cross_sections)
    acceleration = _build_acceleration(forward, padded_count)
    iteration, k = Iteration(mesh, layout, group_pass, transport, settings, acceleration), None
    if source is None:
        iteration.flux[0] = layout.tile_by_cell(np.abs(flux.sum(axis=1)))[:, None]
        k = solve_eigenvalue(iteration, forward.tolerance, False)
    else:
        volume = allocate_aligned(*iteration.flux.shape[1:])
        layout.scatter_cells(reverse_groups(source, padded_count), volume)
        iteration.iterate_to_tolerance(forward.tolerance, FixedSource(volume))
    importance = np.stack([layout.gather_cells(tiles[:, ::-1][:, :group_count]) for tiles in iteration.flux])
    importance *= ((2 * degrees + 1) * (-1) ** degrees)[:, None, None]
    return AdjointSolution(importance, k, iteration.pass_count)


def _build_acceleration(forward: LevelSolution, padded_count: int) -> AdjointAcceleration:
    """Weight the groups by the forward spectrum, scaled so that it keeps the sum of the fission source."""
    layout, volumes = forward.layout, forward.discretisation.mesh.volumes
    production = np.bincount(layout.cell_blend, volumes) @ layout.mix_by_blend(lambda m: m.nu_fission)
    spectrum = np.abs(volumes @ forward.fields["flux"])
    return AdjointAcceleration(
        forward.error_mode and transpose_error_mode(forward.error_mode, layout, padded_count),
        reverse_groups(compute_transport_totals(layout), padded_count),
        reverse_groups(spectrum * production.sum() / (spectrum @ production or 1.0), padded_count),
    )


def _transpose_materials(materials: Sequence[Material], padded_count: int) -> dict[Material, Material]:
    """Return each material with transposed matrices, in `padded_count` reversed groups."""
    # A factor on the incoming groups would become one on the outgoing groups, so it is multiplied in.
    merged = {
        operator
        for material in materials
        for operator in (*material.scatter, material.fission)
        if len(materials) <= _MAX_MERGED_MATERIALS or any(term.factor is not None for term in operator.exact)
    }
    check_memory(
        f"the adjoint of {len(materials):,} materials", 2 * sum(map(estimate_premixed_bytes, merged))
    )
    transpose_shared = cache(_transpose_matrix)

    def transpose_operator(operator: MaterialOperator) -> MaterialOperator:
        terms, transpose = list(operator.exact), transpose_shared
        if operator in merged:
            terms, transpose = merge_terms(terms, materials[0].group_count), _transpose_matrix  # type: ignore[assignment]
        return MaterialOperator(
            [Term(term.weight, transpose(term.apply_factor(), padded_count)) for term in terms]
        )

    return {
        material: replace(
            material,
            total=np.pad(material.total[::-1], (padded_count - material.group_count, 0), "edge"),
            scatter=tuple(map(transpose_operator, material.scatter)),
            fission=transpose_operator(material.fission),
        )
        for material in materials
    }


def _transpose_matrix(matrix: FactoredMatrix, padded_count: int) -> FactoredMatrix:
    """Return the matrix whose element [n - 1 - to, n - 1 - from] is `matrix[from, to]`, for n groups."""
    blocks = [
        LowRankBlock(
            padded_count - first_to - outgoing.shape[1],
            padded_count - first_from - incoming.shape[1],
            outgoing[:, ::-1],
            incoming[:, ::-1],
        )
        for first_from, first_to, incoming, outgoing in matrix.iterate_blocks()
    ]
    sources, sinks = (padded_count - 1 - groups[::-1] for groups in (matrix.get_sinks(), matrix.sources))
    return FactoredMatrix.from_parts(
        padded_count, sources, sinks, matrix.values[::-1], blocks, matrix.values.dtype.type
    )
