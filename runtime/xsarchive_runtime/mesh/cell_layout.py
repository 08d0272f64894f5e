"""Sorts the cells into tiles of LANES cells by blend, and builds the operator jobs over the tiles.

A slot is the position of a cell in the tiles: slot = tile * LANES + lane.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.operators.blend_programs import (
    BlendProgram,
    build_premixed_programs,
    build_shared_programs,
    estimate_premixed_bytes,
)
from xsarchive_runtime.operators.cell_operator import Job
from xsarchive_runtime.operators.program_builder import StagedProgram
from xsarchive_runtime.operators.terms import MaterialOperator

Blend = tuple[tuple[Material, float], ...]  # materials and their volume fractions
OperatorSelector = Callable[[Material], MaterialOperator]

_MIN_PREMIXED_BLENDS = 8
_PREMIX_BUDGET_BYTES = 12e6
_MANY_BLENDS = 64  # beyond this number, the memory of a small blend matters more than its speed


class _TileBatch(NamedTuple):
    first_tile: int
    end_tile: int
    blends: Sequence[int]


class CellLayout:
    """The mapping between cells and slots.

    The 8 most frequent blends get their own tiles and a premixed program, which is fastest. So do further
    blends that fill a tile, while their programs fit in 12 MB or in the size of the scalar flux. All other
    cells share one program per stored matrix, weighted per cell, so that memory grows with the entries.
    Among more than 64 blends, none is premixed that does not fill a tile.

    Parameters
    ----------
    blends : Sequence[Blend]
        The distinct blends.
    cell_blend : numpy.ndarray
        Blend index of each cell, shape [cell].
    template : CellLayout or None
        Another layout of the same blends, whose premixed blends and programs are reused.
    """

    def __init__(
        self, blends: Sequence[Blend], cell_blend: np.ndarray, template: "CellLayout | None" = None
    ) -> None:
        self.blends, self.cell_blend = blends, cell_blend
        counts = np.bincount(cell_blend, minlength=len(blends))
        self._premixed: list[int] = (
            template._premixed if template else sorted(self._select_premixed(counts), key=self._get_sort_key)
        )
        self._programs: dict[object, list[BlendProgram]] = template._programs if template else {}
        others = sorted(set(range(len(blends))) - set(self._premixed))
        first_slot = np.empty(len(blends), np.int64)
        self._batches: list[_TileBatch] = []
        self.tile_count = 0
        for members in [[blend] for blend in self._premixed] + [others] * bool(others):
            first_slot[members] = self.tile_count * LANES + np.cumsum(counts[members]) - counts[members]
            self._batches.append(
                _TileBatch(self.tile_count, self.tile_count - (-int(counts[members].sum()) // LANES), members)
            )
            self.tile_count = self._batches[-1].end_tile
        by_blend = np.argsort(cell_blend, kind="stable")
        self.slots = np.empty(len(cell_blend), np.int64)
        self.slots[by_blend] = np.arange(len(cell_blend)) + np.repeat(
            first_slot - np.cumsum(counts) + counts, counts
        )
        self._first_slot, self._cell_counts = first_slot, counts
        self._slot_blend = np.full(self.tile_count * LANES, len(blends))
        self._slot_blend[self.slots] = cell_blend
        fissile = (batch.first_tile for batch in self._batches if any(map(self._is_fissile, batch.blends)))
        self.first_fissile_tile = min(fissile, default=self.tile_count)

    def _select_premixed(self, counts: np.ndarray) -> list[int]:
        by_frequency = np.argsort(-counts, kind="stable").tolist()
        if len(by_frequency) <= _MIN_PREMIXED_BLENDS:
            return by_frequency
        remaining_bytes = max(_PREMIX_BUDGET_BYTES, 8 * counts.sum() * self.blends[0][0][0].group_count)
        has_many = len(by_frequency) > _MANY_BLENDS
        for rank, blend in enumerate(by_frequency):
            remaining_bytes -= sum(
                estimate_premixed_bytes(operator)
                for material, _ in self.blends[blend]
                for operator in (*material.scatter, material.fission)
            )
            is_small = counts[blend] < LANES
            if (is_small or remaining_bytes < 0) if rank >= _MIN_PREMIXED_BLENDS else (is_small and has_many):
                return by_frequency[:rank]
        return by_frequency

    def find_minor_materials(self) -> dict[Material, list[tuple[slice, float]]]:
        """Return the materials that no premixed blend contains, if there are more than 64 blends.

        Returns
        -------
        dict[Material, list[tuple[slice, float]]]
            The slots of each of a material's blends, and its volume fraction there.
        """
        premixed = {material for blend in self._premixed for material, _ in self.blends[blend]}
        minor: dict[Material, list[tuple[slice, float]]] = {}
        for blend, parts in enumerate(self.blends if len(self.blends) > _MANY_BLENDS else ()):
            slots = slice(self._first_slot[blend], self._first_slot[blend] + self._cell_counts[blend])
            for material, fraction in parts:
                if material not in premixed:
                    minor.setdefault(material, []).append((slots, fraction))
        return minor

    def _is_fissile(self, blend: int) -> bool:
        return any(material.fissile for material, _ in self.blends[blend])

    def _get_sort_key(self, blend: int) -> tuple[bool, list[str]]:
        """Order fissile blends last, and blends of the same entries, which share networks, adjacently."""
        return self._is_fissile(blend), sorted(
            name for material, _ in self.blends[blend] for name in material.composition
        )

    def mix_by_blend(self, get_vector: Callable[[Material], np.ndarray]) -> np.ndarray:
        """Average a group-wise material property over each blend, by volume.

        Parameters
        ----------
        get_vector : Callable[[Material], numpy.ndarray]
            Returns the property of a material, shape [group].

        Returns
        -------
        numpy.ndarray
            Shape [blend, group].
        """
        return np.stack(
            [sum(fraction * get_vector(material) for material, fraction in blend) for blend in self.blends]
        )

    def tile_by_blend(self, by_blend: np.ndarray) -> np.ndarray:
        """Expand values per blend to tiles.

        Parameters
        ----------
        by_blend : numpy.ndarray
            Shape [blend, group].

        Returns
        -------
        numpy.ndarray
            Shape [tile, group, lane], zero in unused lanes.
        """
        padded = np.concatenate([by_blend, np.zeros((1, by_blend.shape[1]))])
        return np.ascontiguousarray(padded[self._slot_blend.reshape(-1, LANES)].transpose(0, 2, 1))

    def scatter_cells(self, by_cell: np.ndarray, tiles: np.ndarray) -> None:
        """Copy values per cell into tiles.

        Parameters
        ----------
        by_cell : numpy.ndarray
            Shape [cell, group].
        tiles : numpy.ndarray
            Shape [tile, group, lane]; unused lanes are left unchanged.
        """
        tiles[self.slots // LANES, :, self.slots % LANES] = by_cell

    def gather_cells(self, tiles: np.ndarray) -> np.ndarray:
        """Copy tiled values to mesh cell order.

        Parameters
        ----------
        tiles : numpy.ndarray
            Shape [tile, group, lane].

        Returns
        -------
        numpy.ndarray
            Shape [cell, group].
        """
        return tiles[self.slots // LANES, :, self.slots % LANES]

    def tile_by_cell(self, by_cell: np.ndarray) -> np.ndarray:
        """Arrange one value per cell in tiles.

        Parameters
        ----------
        by_cell : numpy.ndarray
            Shape [cell].

        Returns
        -------
        numpy.ndarray
            Shape [tile, lane], zero in unused lanes.
        """
        values = np.zeros(self.tile_count * LANES)
        values[self.slots] = by_cell
        return values.reshape(self.tile_count, LANES)

    def build_jobs(
        self, select_operator: OperatorSelector, group_count: int, gauss_seidel: bool
    ) -> list[Job]:
        """Build the jobs that apply one operator of each material.

        Parameters
        ----------
        select_operator : OperatorSelector
            Returns that operator of a material.
        group_count : int
            Number of energy groups.
        gauss_seidel : bool
            Whether to separate the transfers within a run for a Gauss-Seidel pass.

        Returns
        -------
        list[Job]
            Jobs on moment 0.
        """
        return [
            job
            for batch in self._batches
            for job in self._build_batch_jobs(batch, select_operator, group_count, gauss_seidel)
        ]

    def sum_by_blend(
        self, jobs: Sequence[Job], get_vector: Callable[[StagedProgram], np.ndarray], group_count: int
    ) -> np.ndarray:
        """Sum a group-wise property of the exact programs, with the weights of each blend.

        Parameters
        ----------
        jobs : Sequence[Job]
            The result of `build_jobs`.
        get_vector : Callable[[StagedProgram], numpy.ndarray]
            Returns the property of a program, shape [group].
        group_count : int
            Number of energy groups.

        Returns
        -------
        numpy.ndarray
            Shape [blend, group].
        """
        sums = np.zeros((len(self.blends), group_count))
        for job in jobs:
            if job.network is None:
                offsets = self._first_slot - job.first_tile * LANES
                covered = (offsets >= 0) & (offsets < job.weights.size)
                vector = get_vector(job.program) * (1 if job.factor is None else job.factor)
                sums[covered] += job.weights.ravel()[offsets[covered], None] * vector
        return sums

    def _build_batch_jobs(
        self, batch: _TileBatch, select_operator: OperatorSelector, group_count: int, gauss_seidel: bool
    ) -> Iterator[Job]:
        operators = tuple(
            tuple((select_operator(material), fraction) for material, fraction in self.blends[blend])
            for blend in batch.blends
        )
        if (operators, gauss_seidel) not in self._programs:
            build_programs = build_premixed_programs if len(operators) == 1 else build_shared_programs
            self._programs[operators, gauss_seidel] = build_programs(operators, group_count, gauss_seidel)
        slot_blend = self._slot_blend.reshape(-1, LANES)
        slot_rows = np.searchsorted(batch.blends, slot_blend[batch.first_tile : batch.end_tile])
        for part in self._programs[operators, gauss_seidel]:
            first, last = batch.blends[part.first_row], batch.blends[part.first_row + len(part.weights) - 1]
            first_tile = int(self._first_slot[first]) // LANES
            end_tile = -(-int(self._first_slot[last] + self._cell_counts[last]) // LANES)
            rows = slot_rows[first_tile - batch.first_tile : end_tile - batch.first_tile]
            weights = np.concatenate([[0], part.weights, [0]]).take(rows - part.first_row + 1, mode="clip")
            labels = None if part.labels is None else part.labels.take(rows, axis=0, mode="clip")
            if len(weights):
                yield Job(part.program, 0, first_tile, weights, part.network, labels, part.factor)

    def clear_programs(self) -> None:
        """Release the cached programs that no operator uses."""
        self._programs.clear()
