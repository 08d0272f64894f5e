"""Coarse-mesh acceleration of the fission source in x-y.

A pass removes little of an error that varies slowly over the core. Write that error as a phi, with phi the
current flux and a a smooth amplitude. As phi nearly solves the eigenproblem, the absorption and fission terms
cancel in the diffusion equation of a phi. Summed over groups and weighted with the total flux w, it becomes

    -div (w sum_g D_g phi_g grad a) = w r,

with no flux of a through any side. r is the change that the pass made to the normalised fission source. The
equation is solved with bilinear elements, and the flux and the source are multiplied by 1 + a. The fixed
point, where r = 0, is unchanged.
"""

import numpy as np

from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.mesh.mesh import Mesh, coarsen_edges
from xsarchive_runtime.transport.banded import add_elements, factorise_band, solve_band
from xsarchive_runtime.transport.source_iteration import compute_void_total

_MAX_ELEMENTS = 32  # along each axis
_AMPLITUDE_RANGE = (-0.5, 1.0)  # beyond it the linearisation does not hold
_DIAGONAL_SHIFT = 1e-10  # fixes the constant in a, which the normalisation then removes
_MASS, _STIFFNESS = np.array([[2, 1], [1, 2]]) / 6, np.array([[1.0, -1.0], [-1.0, 1.0]])
_TERMS = np.array([np.kron(_MASS, _STIFFNESS), np.kron(_STIFFNESS, _MASS)])


class SourceRebalance:
    """The coarse mesh of one problem.

    Parameters
    ----------
    mesh : Mesh
        An x-y mesh with `positions`. Each rectangle between its edges holds at least one cell.
    layout : CellLayout
        The mapping from cells to tiles.
    transport_totals : numpy.ndarray
        Transport cross sections in 1/cm, shape [blend, group].
    group_weights : numpy.ndarray or float
        The weight of each group in the sum: 1 for a forward flux, and the forward spectrum for an adjoint.
    """

    def __init__(
        self, mesh: Mesh, layout: CellLayout, transport_totals: np.ndarray, group_weights: np.ndarray | float
    ) -> None:
        assert mesh.positions is not None
        x, y = (coarsen_edges(edges, _MAX_ELEMENTS) for edges in mesh.edges)
        (columns, u), (rows, v) = (
            _locate_points(x, mesh.positions[:, 0]),
            _locate_points(y, mesh.positions[:, 1]),
        )
        self._layout, self._volumes, self._element = layout, mesh.volumes, rows * (len(x) - 1) + columns
        corners = np.arange(len(y) - 1)[:, None] * len(x) + np.arange(len(x) - 1)
        self._nodes = corners.reshape(-1, 1) + np.array([0, 1, len(x), len(x) + 1])
        self._cell_nodes = self._nodes[self._element]
        self._shapes = np.column_stack([(1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v])
        self._band_shape = (len(x) * len(y), len(x) + 2)
        widths, heights = (values.ravel() for values in np.meshgrid(np.diff(x), np.diff(y)))
        self._scales = 1 / np.column_stack([widths, heights]) ** 2
        fractions = np.zeros((len(widths), len(layout.blends)))
        np.add.at(
            fractions, (self._element, layout.cell_blend), mesh.volumes / (widths * heights)[self._element]
        )
        totals = np.maximum(fractions @ transport_totals, compute_void_total(max(x[-1], y[-1])))
        self._coefficients = np.zeros((layout.tile_count, totals.shape[1], LANES))
        layout.scatter_cells(group_weights / (3 * totals[self._element]), self._coefficients)

    def correct_source(self, previous_bands: np.ndarray, bands: np.ndarray, flux: np.ndarray) -> None:
        """Multiply the fission source and the flux by 1 + a.

        Parameters
        ----------
        previous_bands, bands : numpy.ndarray
            The normalised fission source before and after a pass, shape [fissile tile, band, lane].
        flux : numpy.ndarray
            The flux after the pass, shape [moment, tile, group, lane].
        """
        slots, first_tile = self._layout.slots, flux.shape[1] - len(bands)
        weight = flux[0].sum(axis=1).ravel()[slots]
        conductance = np.einsum("tgl,tgl->tl", flux[0], self._coefficients).ravel()[slots]
        source, previous = (
            np.pad(values.sum(axis=1), [(first_tile, 0), (0, 0)]).ravel()[slots] * self._volumes
            for values in (bands, previous_bands)
        )
        coefficients = np.bincount(self._element, np.abs(weight * conductance) * self._volumes)
        band = np.zeros(self._band_shape)
        add_elements(self._nodes, _TERMS, self._scales * coefficients[:, None], band)
        band[:, -1] += 1e-100 * band[:, -1].max()  # where the flux is zero
        factorise_band(band, _DIAGONAL_SHIFT)
        # The equation has a solution only if its source sums to zero, which rescales the previous source.
        residual = weight * (source - previous * (weight * source).sum() / (weight * previous).sum())
        nodal = np.bincount(self._cell_nodes.ravel(), (self._shapes * residual[:, None]).ravel(), len(band))
        solve_band(band, nodal)
        amplitude = np.einsum("cn,cn->c", self._shapes, nodal[self._cell_nodes])
        factor = 1 + np.clip(amplitude - (amplitude * source).sum(), *_AMPLITUDE_RANGE)
        tiled = self._layout.tile_by_cell(factor / (factor * source).sum())[:, None]
        flux *= tiled
        bands *= tiled[first_tile:]


def _locate_points(edges: np.ndarray, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the interval of `edges` that holds each coordinate, and the position within it, from 0 to 1."""
    index = edges[1:-1].searchsorted(coordinates)
    return index, (coordinates - edges[index]) / np.diff(edges)[index]
