"""One level of the method of characteristics: its cells, and the maps to and from other meshes."""

from functools import cached_property
from typing import Self

import numpy as np

from xsarchive_runtime.mesh.mesh import CellComposition, Mesh
from xsarchive_runtime.mesh.source_regions import UnitGrid, merge_coordinates
from xsarchive_runtime.transport.moc import projection
from xsarchive_runtime.transport.moc.basis import (
    multiply_by_ring,
    to_coefficients,
    to_node_values,
)
from xsarchive_runtime.transport.moc.group_solver import CharacteristicSolver
from xsarchive_runtime.transport.moc.response import Expansion
from xsarchive_runtime.transport.moc.spatial_level import SpatialLevel
from xsarchive_runtime.transport.protocol import Transport, WithinGroupCrossSections
from xsarchive_runtime.transport.scheme import Discretisation

# A fixed-source problem is monitored for ray effects on a uniform grid of boxes no smaller than its source.
_MAX_MONITOR_BOXES = 32  # along each axis
_MONITOR_FLOOR = 1e-6  # of the largest box flux: added to every box, so that negligible ones do not count
_MONITOR_EXPONENT = 0.2  # so boxes are held to 5 times `flux_accuracy`


class CharacteristicDiscretisation(Discretisation):
    """`is_fuel[unit]` marks the fuel pins of `grid`. `source_width` is in cm, or None for an eigenvalue."""

    def __init__(
        self,
        grid: UnitGrid,
        space: SpatialLevel,
        expansion: Expansion,
        result_mesh: Mesh,
        is_fuel: np.ndarray,
        source_width: float | None,
        max_table_bytes: float,
    ) -> None:
        self._space, self._max_table_bytes, blocks = space, max_table_bytes, space.blocks
        self._grid, self._blocks, self._expansion = grid, blocks, expansion
        self._result_edges, self._is_fuel, self._source_width = result_mesh.edges, is_fuel, source_width
        self._bases = bases = space.bases
        node_volumes, names = bases.volumes[:, None] * bases.node_fractions, grid.material_names
        self.mesh = Mesh(
            "xy",
            blocks.edges,
            blocks.widths,
            result_mesh.sides,
            result_mesh.side_areas,
            result_mesh.inflow,
            node_volumes[blocks.region_ring].ravel(),
            [CellComposition({name: 1.0}) for name in names],
            np.repeat(blocks.region_material, node_volumes.shape[1]),
            names,
            [{index: 1.0} for index in range(len(names))],
            node_volumes.shape[1],
            projection.locate_nodes(blocks, bases),
        )

    def build_transport(self, cross_sections: WithinGroupCrossSections) -> Transport:
        return CharacteristicSolver(
            self.mesh, self._space, self._expansion, cross_sections, self._max_table_bytes
        )

    def transfer_flux(self, previous: Self, flux: np.ndarray) -> np.ndarray:
        blocks, bases = self._blocks, self._bases
        if previous._space is self._space:
            return flux
        coefficients = to_coefficients(previous._blocks, previous._bases, flux)
        points = self._get_positions()
        values = projection.evaluate_at_points(previous._blocks, previous._bases, coefficients, points)
        values = values.reshape(len(blocks.region_ring), -1, flux.shape[1])
        return multiply_by_ring(bases.points_to_nodes, blocks.region_ring, values).reshape(len(points), -1)

    def project_to_result(self, values: np.ndarray) -> np.ndarray:
        return projection.compute_means(
            self._result_integrals, to_coefficients(self._blocks, self._bases, values)
        )

    def sample_from_result(self, values: np.ndarray) -> np.ndarray:
        return values[projection.find_cells(self._result_edges, self._get_positions())]

    def limit_flux(self, flux: np.ndarray) -> np.ndarray:
        coefficients = to_coefficients(self._blocks, self._bases, flux)
        projection.limit_undershoots(self._result_integrals, coefficients)
        return to_node_values(self._blocks, self._bases, coefficients)

    def to_orthonormal(self, values: np.ndarray) -> np.ndarray:
        volumes = self.mesh.volumes.reshape(len(self._blocks.region_ring), -1, 1).sum(axis=1, keepdims=True)
        return (to_coefficients(self._blocks, self._bases, values) * np.sqrt(volumes)).reshape(values.shape)

    def compute_pin_power(self, fission_rate: np.ndarray) -> np.ndarray | None:
        grid, blocks = self._grid, self._blocks
        region_power = (fission_rate * self.mesh.volumes).reshape(len(blocks.region_block), -1).sum(axis=1)
        unit_power = np.bincount(blocks.block_unit[blocks.region_block], region_power, len(grid.is_pin))
        if not unit_power[self._is_fuel].any():
            return None
        (x, columns), (y, rows) = map(merge_coordinates, grid.centres[grid.is_pin].T)
        pin_power = np.zeros((len(y), len(x)))
        pin_power[rows, columns] = unit_power[grid.is_pin] / unit_power[self._is_fuel].mean()
        return pin_power

    def compute_monitors(self, flux: np.ndarray, fission_rate: np.ndarray) -> np.ndarray:
        pin_power = self.compute_pin_power(fission_rate)
        monitors = np.empty(0) if pin_power is None else pin_power.ravel() + _MONITOR_FLOOR
        if self._source_width is None:
            return monitors
        extents = np.array([lines[-1] for lines in self._blocks.edges])
        counts = np.clip(extents / self._source_width, 1, _MAX_MONITOR_BOXES).astype(np.int64)
        edges = tuple(
            np.linspace(0, extent, count + 1) for extent, count in zip(extents, counts, strict=True)
        )
        integrals = projection.build_cell_integrals(self._blocks, self._bases, self._expansion.degree, edges)
        coefficients = to_coefficients(self._blocks, self._bases, flux.sum(axis=1, keepdims=True))
        boxes = np.maximum(projection.compute_means(integrals, coefficients)[:, 0], 0)
        return np.concatenate([monitors, (boxes + _MONITOR_FLOOR * boxes.max()) ** _MONITOR_EXPONENT])

    def _get_positions(self) -> np.ndarray:
        assert self.mesh.positions is not None
        return self.mesh.positions

    @cached_property
    def _result_integrals(self) -> projection.Functionals:
        return projection.build_cell_integrals(
            self._blocks, self._bases, self._expansion.degree, self._result_edges
        )
