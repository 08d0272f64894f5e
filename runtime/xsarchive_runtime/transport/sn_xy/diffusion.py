"""The diffusion equation on bilinear elements that each span one or more cells of an x-y mesh.

For each basis function v, with D = 1 / (3 sigma_tr),

    integral of (D grad f . grad v + sigma_r f v) + integral over vacuum sides of f v / 2 = integral of q v.

Integrals use one point at each cell centre. With one cell per element this is consistent with diamond
differencing, and coarser elements can only under-correct, so the acceleration is unconditionally stable.

Sources and fluxes are *padded* to [rows + 2, columns + 2]; the border represents the boundary faces.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import load_scalar
from xsarchive_runtime.mesh.mesh import Mesh, coarsen_edges
from xsarchive_runtime.transport.banded import factorise_band, solve_band
from xsarchive_runtime.transport.source_iteration import (
    MARSHAK_COEFFICIENT,
    MIN_REMOVAL_RATIO,
    compute_void_total,
)

_TOTAL_FACTOR_BUDGET = 8 << 20  # values that all factors together may always use
_VALUES_PER_CELL = (6, 60)  # lower and upper bounds of the budget of one factor, per cell
_MIN_ELEMENT_MFP = 0.5  # in mean free paths; the sweeps damp shorter wavelengths


class _ElementAxis(NamedTuple):
    """The interpolation data of each padded point along one axis."""

    node: np.ndarray  # the offset of its element's lower node
    upper_weight: np.ndarray  # the weight of the upper node
    slope: np.ndarray  # 1 / the element's width
    stride: int


class BilinearDiffusion:
    """The finite-element mesh, coarsened until its banded factors are small relative to the flux.

    Parameters
    ----------
    mesh : Mesh
        The spatial mesh.
    max_cross_section : float
        Cross section in 1/cm whose mean free path sets the smallest element size.
    factor_count : int
        Number of factors that will be stored.
    """

    def __init__(self, mesh: Mesh, max_cross_section: float, factor_count: int) -> None:
        min_budget, max_budget = (mesh.cell_count * values for values in _VALUES_PER_CELL)
        budget = min(max(_TOTAL_FACTOR_BUDGET / max(factor_count, 1), min_budget), max_budget)
        extent = max(edges[-1] for edges in mesh.edges)
        size = min(_MIN_ELEMENT_MFP / max(max_cross_section, 1e-30), extent)
        while True:
            nodes = [_select_nodes(edges, size) for edges in mesh.edges]
            x_node_count, y_node_count = map(len, nodes)
            if (
                x_node_count * y_node_count * (min(x_node_count, y_node_count) + 2) <= budget
                or size >= extent
            ):
                break
            size *= 1.15
        strides = (1, x_node_count) if x_node_count <= y_node_count else (y_node_count, 1)
        self._x, self._y = (
            _build_axis(*arguments) for arguments in zip(mesh.edges, nodes, strides, strict=True)
        )
        self._shape = (x_node_count * y_node_count, sum(strides) + 1)
        self._nodal = np.empty(x_node_count * y_node_count)
        self._mesh, self._void_total = mesh, compute_void_total(extent)
        self.volumes = mesh.volumes.reshape(mesh.shape)

    def allocate_padded(self) -> np.ndarray:
        """Return zeros of shape [rows + 2, columns + 2]."""
        return np.zeros((len(self._y.node), len(self._x.node)))

    def factor_matrix(self, transport: np.ndarray, removal: np.ndarray) -> np.ndarray:
        """Assemble and factor the diffusion matrix.

        Parameters
        ----------
        transport : numpy.ndarray
            Transport cross section in 1/cm, shape [cell].
        removal : numpy.ndarray
            Removal cross section in 1/cm, shape [cell].

        Returns
        -------
        numpy.ndarray
            The banded Cholesky factor, shape [node, bandwidth + 1].
        """
        sigma = np.maximum(transport, self._void_total).reshape(self.volumes.shape)
        stiffness, mass = self.allocate_padded(), self.allocate_padded()
        stiffness[1:-1, 1:-1] = self.volumes / (3 * sigma)
        mass[1:-1, 1:-1] = self.volumes * np.maximum(removal.reshape(sigma.shape), MIN_REMOVAL_RATIO * sigma)
        widths, heights = self._mesh.widths
        faces = (
            (mass[1:-1, 0], heights),
            (mass[1:-1, -1], heights),
            (mass[0, 1:-1], widths),
            (mass[-1, 1:-1], widths),
        )
        for (face, areas), boundary in zip(faces, self._mesh.sides.values(), strict=True):
            face[:] = MARSHAK_COEFFICIENT * areas * (boundary == "vacuum")
        band = np.zeros(self._shape)
        _assemble_matrix(self._x, self._y, stiffness, mass, band)
        # One-point integration leaves the checkerboard mode undetermined; it is zero at every cell centre.
        factorise_band(band, 1e-10)
        return band

    def solve_in_place(self, factor: np.ndarray, padded: np.ndarray) -> None:
        """Replace a source by its flux.

        Parameters
        ----------
        factor : numpy.ndarray
            The result of `factor_matrix`.
        padded : numpy.ndarray
            Shape [rows + 2, columns + 2]: the source integrated over each cell or face, then the flux
            there.
        """
        _solve_banded(self._x, self._y, factor, self._nodal, padded)


def _select_nodes(edges: np.ndarray, size: float) -> np.ndarray:
    """The mesh edges nearest to an even spacing of about `size`."""
    return coarsen_edges(edges, int(np.clip(edges[-1] / size, 1, 4 * len(edges))))


def _build_axis(edges: np.ndarray, nodes: np.ndarray, stride: int) -> _ElementAxis:
    points = np.concatenate([edges[:1], (edges[:-1] + edges[1:]) / 2, edges[-1:]])
    element = np.clip(np.searchsorted(nodes, points) - 1, 0, len(nodes) - 2)
    slope = 1 / np.diff(nodes)[element]
    return _ElementAxis(element * stride, (points - nodes[element]) * slope, slope, stride)


@kernel
def _assemble_matrix(
    x: _ElementAxis, y: _ElementAxis, stiffness: np.ndarray, mass: np.ndarray, band: np.ndarray
) -> None:
    """Row n of `band` holds the matrix's row n up to its diagonal, which comes last."""
    diagonal = band.shape[1] - 1
    offsets = (0, x.stride, y.stride, x.stride + y.stride)
    for row in range(mass.shape[0]):
        v, dv = y.upper_weight[row], y.slope[row]
        for column in range(mass.shape[1]):
            u, du = x.upper_weight[column], x.slope[column]
            values = ((1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v)
            x_gradients = (-du * (1 - v), du * (1 - v), -du * v, du * v)
            y_gradients = (-dv * (1 - u), -dv * u, dv * (1 - u), dv * u)
            for a in range(4):
                node = x.node[column] + y.node[row] + offsets[a]
                for b in range(4):
                    if offsets[b] <= offsets[a]:
                        entry = stiffness[row, column] * (
                            x_gradients[a] * x_gradients[b] + y_gradients[a] * y_gradients[b]
                        )
                        entry += mass[row, column] * values[a] * values[b]
                        band[node, diagonal + offsets[b] - offsets[a]] += entry


@kernel
def _solve_banded(
    x: _ElementAxis, y: _ElementAxis, factor: np.ndarray, nodal: np.ndarray, padded: np.ndarray
) -> None:
    for node in range(len(nodal)):
        nodal[node] = 0.0
    for row in range(padded.shape[0]):
        v = y.upper_weight[row]
        lower = upper = 0.0
        for column in range(padded.shape[1]):
            upper += x.upper_weight[column] * padded[row, column]
            lower += (1 - x.upper_weight[column]) * padded[row, column]
            if column + 1 == padded.shape[1] or x.node[column + 1] != x.node[column]:
                node = x.node[column] + y.node[row]
                nodal[node] += (1 - v) * lower
                nodal[node + x.stride] += (1 - v) * upper
                nodal[node + y.stride] += v * lower
                nodal[node + x.stride + y.stride] += v * upper
                lower = upper = 0.0
    solve_band(factor, nodal)
    for row in range(padded.shape[0]):
        v = y.upper_weight[row]
        for column in range(padded.shape[1]):
            u, node = x.upper_weight[column], x.node[column] + y.node[row]
            lower = (1 - u) * load_scalar(nodal, node) + u * load_scalar(nodal, node + x.stride)
            upper = (1 - u) * load_scalar(nodal, node + y.stride) + u * load_scalar(
                nodal, node + x.stride + y.stride
            )
            padded[row, column] = (1 - v) * lower + v * upper
