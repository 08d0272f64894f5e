"""One Gauss-Seidel pass over the groups, fastest first.

Group g is solved with the source q_g + sum_(g' < g) S[g', g] phi_new_g' + sum_(g' > g) S[g', g] phi_old_g'.
Self-scattering S[g, g] belongs to the within-group solver.
"""

from functools import partial

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.iteration.lookahead import Lookahead
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.operators.cell_operator import CellOperator
from xsarchive_runtime.operators.kernels import Workspace
from xsarchive_runtime.operators.terms import MaterialOperator
from xsarchive_runtime.transport.protocol import GroupSolver, Tallies, WithinGroupCrossSections

# Of the largest group's flux. The two-grid correction leaves rounding noise in groups that are far smaller.
_GROUP_FLUX_FLOOR = 1e-14


def _get_scatter_operator(degree: int, material: Material) -> MaterialOperator:
    return material.scatter[degree] if degree <= material.order else MaterialOperator()


def reverse_groups(values: np.ndarray, group_count: int) -> np.ndarray:
    """Return `values[..., group]` in the order of an adjoint: reversed, after zeros up to `group_count`."""
    reversed_values = np.zeros((*values.shape[:-1], group_count))
    reversed_values[..., group_count - values.shape[-1] :] = values[..., ::-1]
    return reversed_values


class GroupPass:
    """Owns the flux moments [moment, tile, group, lane] and the scattering operator.

    Parameters
    ----------
    layout : CellLayout
        The mapping from cells to tiles.
    group_count : int
        Number of energy groups.
    degrees : numpy.ndarray
        Legendre order of each flux moment, shape [moment].
    is_adjoint : bool
        Whether the groups are reversed, so that the lagged ones are the first instead of the last.
    """

    def __init__(
        self, layout: CellLayout, group_count: int, degrees: np.ndarray, is_adjoint: bool = False
    ) -> None:
        by_degree = [
            layout.build_jobs(partial(_get_scatter_operator, degree), group_count, True)
            for degree in range(degrees.max() + 1)
        ]
        jobs = [
            job._replace(moment=moment) for moment, degree in enumerate(degrees) for job in by_degree[degree]
        ]
        self.scatter = CellOperator(jobs, group_count)
        diagonals = [
            layout.sum_by_blend(part, lambda program: program.diagonal, group_count) for part in by_degree
        ]
        self.cross_sections = WithinGroupCrossSections(
            layout.slots,
            layout.cell_blend,
            np.ascontiguousarray(layout.mix_by_blend(lambda material: material.total).T),
            np.ascontiguousarray(np.transpose(diagonals, (2, 0, 1))),
        )
        # [blend, from]: the P0 transfers that use the flux of the previous pass, in 1/cm
        self.upscatter = layout.sum_by_blend(by_degree[0], lambda program: program.lagged, group_count)
        lagged = [indices for job in jobs if len(indices := np.flatnonzero(job.program.lagged))]
        self.lagged_groups = (
            slice(0, max((int(indices[-1]) + 1 for indices in lagged), default=0))
            if is_adjoint
            else slice(min((int(indices[0]) for indices in lagged), default=group_count), group_count)
        )
        self.flux = allocate_aligned(len(degrees), layout.tile_count, group_count, LANES)
        self._lookahead = Lookahead(self.scatter, self.flux)
        self.workspace = Workspace(
            self.scatter.plan,
            self.flux,
            self._lookahead.sources,
            allocate_aligned(len(degrees), layout.tile_count * LANES),
            allocate_aligned(len(degrees), layout.tile_count * LANES),
            np.zeros((group_count, 2)),
        )

    def sweep_groups(
        self,
        solver: GroupSolver,
        isotropic_source: np.ndarray,
        tallies: Tallies,
        compute_tallies: bool,
        first: int = 0,
        end: int | None = None,
    ) -> None:
        """Solve the groups in order, updating `flux` in place.

        Parameters
        ----------
        solver : GroupSolver
            The within-group solver.
        isotropic_source : numpy.ndarray
            Source of the trailing tiles in neutrons/(cm^3 s), shape [tile, group, lane].
        tallies : Tallies
            The inflow to read, and the leakage and current to fill.
        compute_tallies : bool
            Whether to fill the leakage and current.
        first : int
            Index of the first group to solve.
        end : int or None
            Index one past the last group to solve; by default the number of groups.
        """
        end = self.flux.shape[2] if end is None else end
        for run in self._lookahead.iterate_runs(
            first // GROUP_BLOCK_SIZE, isotropic_source, -(-end // GROUP_BLOCK_SIZE)
        ):
            solver.solve_groups(
                self.workspace,
                max(first, run * GROUP_BLOCK_SIZE),
                min(end, run * GROUP_BLOCK_SIZE + GROUP_BLOCK_SIZE),
                tallies,
                compute_tallies,
            )

    def compute_max_change(self) -> float:
        """Return the largest relative 1-norm change of any group's scalar flux in the last pass."""
        change, size = self.workspace.change.T
        return float((change / (size + _GROUP_FLUX_FLOOR * size.max() + 1e-300)).max())
