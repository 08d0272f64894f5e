"""Cubic discontinuous Galerkin elements of a slab, cylinder or sphere.

The unknowns of an element are its values at the four Gauss points r_i, whose Lagrange polynomials are b_i.
With the face area A(r) ~ r^m and the node volumes V_i = w_i h A(r_i), the weak form of (1/A) d(A f)/dr is

    ([A b_i f]_faces - sum_j V_j b_i'(r_j) f_j) / V_i,

where f on a face is the upwind value. Every other term is diagonal. The equations of one direction in one
element are then (K + tau I) psi = source + inflow, with tau the optical path across the element. K does not
depend on the group, and (K + tau I)^-1 = (C_0 + C_1 tau + C_2 tau^2 + I tau^3) / det(K + tau I).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.polynomial import legendre

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import fma, load4, load_scalar, store, sum_lanes
from xsarchive_runtime.mesh.mesh_1d import compute_face_areas

NODES = 4  # in each element: one SIMD vector
AREA_EXPONENTS = {"slab": 0, "cylinder": 1, "sphere": 2}
# The rows of an element table, each of NODES values: the columns of C_0 to C_2, C_k times the inflow vector
# for k = 0 to 3, the coefficients of the determinant, and the weights that give the value on the exit face.
_INFLOW, _DETERMINANT, _EXIT, _TABLE_ROWS = 12, 16, 17, 18
TABLE_SIZE = _TABLE_ROWS * NODES
_NO_REDISTRIBUTION = np.zeros((1, 1))

_GAUSS_POINTS, _GAUSS_WEIGHTS = legendre.leggauss(NODES)
NODE_POSITIONS, NODE_WEIGHTS = (_GAUSS_POINTS + 1) / 2, _GAUSS_WEIGHTS / 2  # on [0, 1]
_TO_LEGENDRE = np.linalg.inv(legendre.legvander(_GAUSS_POINTS, NODES - 1))
_SLOPES = 2 * legendre.legval(_GAUSS_POINTS, legendre.legder(_TO_LEGENDRE))  # [i, j]: b_i' at node j


def evaluate_basis(positions: np.ndarray) -> np.ndarray:
    """Return the Lagrange polynomials [..., node] at `positions` between 0 and 1 across an element."""
    return legendre.legvander(2 * positions - 1, NODES - 1) @ _TO_LEGENDRE


FACE_VALUES = evaluate_basis(np.array([0.0, 1.0]))  # [face, node]


@dataclass(frozen=True, eq=False)
class Elements:
    """The elements of a 1-D geometry.

    A coordinate is the index of a region plus the fraction of its width. It is independent of the widths, so
    that a thin region far from the origin loses no digits.
    """

    kind: str
    region_widths: np.ndarray  # [region], cm
    coordinates: np.ndarray  # [element + 1]; every whole number up to the region count is one of them

    @cached_property
    def regions(self) -> np.ndarray:
        """[element]: the index of its region."""
        return self.coordinates[:-1].astype(np.int64)

    @cached_property
    def widths(self) -> np.ndarray:
        """[element], cm."""
        return np.diff(self.coordinates) * self.region_widths[self.regions]

    @cached_property
    def edges(self) -> np.ndarray:
        """[element + 1], cm."""
        return np.concatenate([[0.0], np.cumsum(self.widths)])

    @cached_property
    def radii(self) -> np.ndarray:
        """[element, node], cm."""
        return self.edges[:-1, None] + self.widths[:, None] * NODE_POSITIONS

    @cached_property
    def areas(self) -> np.ndarray:
        """[element + 1]: the area of each face."""
        return compute_face_areas(self.kind, self.edges)

    @cached_property
    def volumes(self) -> np.ndarray:
        """[element, node]."""
        return self.widths[:, None] * NODE_WEIGHTS * compute_face_areas(self.kind, self.radii)

    @cached_property
    def curvature(self) -> np.ndarray:
        """[element, node]: h A'(r) / A(r)."""
        return AREA_EXPONENTS[self.kind] * self.widths[:, None] / self.radii

    def compute_weak_derivative(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the two terms of the weak derivative, each times the element's width.

        Returns
        -------
        interior : ndarray [element, i, j]
            -V_j b_i'(r_j) h / V_i.
        faces : ndarray [face, element, i]
            A b_i h / V_i on the left face, and on the right face.
        """
        weights = self.volumes / self.widths[:, None]
        areas = np.stack([self.areas[:-1], self.areas[1:]])
        return (
            -_SLOPES * weights[:, None, :] / weights[:, :, None],
            areas[:, :, None] * FACE_VALUES[:, None, :] / weights,
        )

    def locate_coordinates(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the element that holds each of `coordinates`, and the position in it from 0 to 1."""
        indices = np.searchsorted(self.coordinates[1:-1], coordinates, "right")
        return indices, (coordinates - self.coordinates[indices]) / np.diff(self.coordinates)[indices]


def build_element_tables(
    elements: Elements, is_outward: bool, redistribution_out: np.ndarray = _NO_REDISTRIBUTION
) -> np.ndarray:
    """Return the tables [direction, element, TABLE_SIZE] of `solve_element`.

    Parameters
    ----------
    elements : Elements
    is_outward : bool
        Whether the directions point towards larger x or r.
    redistribution_out : ndarray [direction, element]
        The coefficient of `Elements.curvature` in K: the loss by angular redistribution, over |cosine|.
        By default there is one direction, with no redistribution.
    """
    interior, faces = elements.compute_weak_derivative()
    exit_face, identity = int(is_outward), np.eye(NODES)
    streaming = (interior if is_outward else -interior) + faces[exit_face, ..., None] * FACE_VALUES[exit_face]
    matrix = streaming + (redistribution_out[..., None] * elements.curvature)[..., None] * identity
    tables = np.empty((*matrix.shape[:2], _TABLE_ROWS, NODES))
    tables[:, :, _EXIT] = FACE_VALUES[exit_face]
    adjugate = np.broadcast_to(identity, matrix.shape)
    for power in range(NODES - 1, -1, -1):  # the Faddeev-LeVerrier recurrence
        if power < NODES - 1:
            tables[:, :, power * NODES : (power + 1) * NODES] = adjugate.mT
        tables[:, :, _INFLOW + power] = np.einsum("deij,ej->dei", adjugate, faces[1 - exit_face])
        product = matrix @ adjugate
        coefficient = np.einsum("deii->de", product) / (NODES - power)
        tables[:, :, _DETERMINANT, power] = coefficient
        adjugate = coefficient[..., None, None] * identity - product
    return tables.reshape(*matrix.shape[:2], TABLE_SIZE)


@kernel
def solve_element(
    tables: np.ndarray, offset: int, tau: float, source: Any, scratch: np.ndarray
) -> tuple[Any, Any, float, float]:
    """Solve one element in one direction, for the vector `source` and for a unit inflow.

    `offset` is the flat index of the element's table, and `scratch` holds NODES values. Returns the nodal
    fluxes of the source and of the inflow, and then the value of each on the exit face.
    """
    store(scratch, 0, source)
    particular, determinant = source, tau + load_scalar(tables, offset + _DETERMINANT * NODES + NODES - 1)
    homogeneous = load4(tables, offset + (_INFLOW + NODES - 1) * NODES)
    for power in range(NODES - 2, -1, -1):
        term = load4(tables, offset + power * NODES * NODES) * load_scalar(scratch, 0)
        for node in range(1, NODES):
            term += load4(tables, offset + (power * NODES + node) * NODES) * load_scalar(scratch, node)
        particular = particular * tau + term
        homogeneous = homogeneous * tau + load4(tables, offset + (_INFLOW + power) * NODES)
        determinant = fma(determinant, tau, load_scalar(tables, offset + _DETERMINANT * NODES + power))
    inverse, exit_weights = 1 / determinant, load4(tables, offset + _EXIT * NODES)
    particular, homogeneous = particular * inverse, homogeneous * inverse
    return (
        particular,
        homogeneous,
        sum_lanes(particular * exit_weights),
        sum_lanes(homogeneous * exit_weights),
    )
