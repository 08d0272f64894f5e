"""The P1 equations on discontinuous Galerkin elements, for synthetic acceleration.

    (1/A) d(A J)/dr + removal phi = source,    (1/3) d(phi)/dr + transport J = 0.

Faces are upwinded by the partial currents j+- = phi/4 +- J/2, with J = j+ - j- and phi = 2 (j+ + j-) on the
face. This is consistent with the transport sweep, so the acceleration is stable in elements of any optical
thickness. Each element is reduced to a response matrix, and the partial currents are found by elimination.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.transport.sn_1d.galerkin.elements import FACE_VALUES, NODES, Elements
from xsarchive_runtime.transport.source_iteration import MIN_REMOVAL_RATIO, compute_void_total

# A response maps the nodal sources and the two incoming partial currents to the nodal fluxes and the two
# outgoing ones. These are the indices of the faces.
_LEFT, _RIGHT = NODES, NODES + 1
RESPONSE_SIZE = (NODES + 2) ** 2


class ElementDiffusion(NamedTuple):
    """The factored P1 equations of some groups."""

    responses: np.ndarray  # [group, element, output, input]
    albedos: np.ndarray  # [group, face]: j+ for a unit j-, from all that lies left of the face
    right_albedo: float  # 1 if the right side is reflective, else 0
    currents: np.ndarray  # scratch [2, face]


def factor_element_diffusion(
    elements: Elements, is_reflective: np.ndarray, transport: np.ndarray, removal: np.ndarray
) -> ElementDiffusion:
    """Factor the equations for `is_reflective[side]`, and cross sections [group, element] in 1/cm."""
    transport = np.maximum(transport, compute_void_total(elements.edges[-1]))
    removal = np.maximum(removal, MIN_REMOVAL_RATIO * transport)
    interior, (left, right) = elements.compute_weak_derivative()
    # In the order (phi, J): what leaves through each face, and how each face's j+ or j- enters the equations.
    leftward = np.concatenate([FACE_VALUES[0] / 4, -FACE_VALUES[0] / 2])
    rightward = np.concatenate([FACE_VALUES[1] / 4, FACE_VALUES[1] / 2])
    streaming = np.zeros((len(interior), 2 * NODES, 2 * NODES))
    streaming[:, :NODES, NODES:] = interior
    streaming[:, NODES:, :NODES] = (interior - elements.curvature[..., None] * np.eye(NODES)) / 3
    streaming += np.hstack([left, -2 / 3 * left])[..., None] * leftward
    streaming += np.hstack([right, 2 / 3 * right])[..., None] * rightward
    inputs = np.zeros((len(interior), 2 * NODES, NODES + 2))
    inputs[:, :NODES, :NODES] = elements.widths[:, None, None] * np.eye(NODES)
    inputs[..., _LEFT], inputs[..., _RIGHT] = (
        np.hstack([left, 2 / 3 * left]),
        np.hstack([right, -2 / 3 * right]),
    )
    responses = np.empty((*transport.shape, NODES + 2, NODES + 2))
    albedos = np.full((len(transport), len(interior) + 1), float(is_reflective[0]))
    outputs = np.stack([leftward, rightward])
    thicknesses = (np.ascontiguousarray(values * elements.widths) for values in (removal, transport))
    _factor_groups(streaming, inputs, outputs, *thicknesses, responses, albedos)
    return ElementDiffusion(responses, albedos, float(is_reflective[1]), np.empty((2, len(interior) + 1)))


def build_element_diffusion_solver(
    elements: Elements, is_reflective: np.ndarray, transport: np.ndarray, removal: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a one-group solver from source to flux. These and the cross sections are all [cell]."""
    factors = factor_element_diffusion(
        elements, is_reflective, transport[None, ::NODES], removal[None, ::NODES]
    )

    def solve_diffusion(source: np.ndarray) -> np.ndarray:
        flux = np.zeros(len(source))
        add_element_diffusion(factors, 0, source, flux)
        return flux

    return solve_diffusion


@kernel
def _factor_groups(
    streaming: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    removal: np.ndarray,
    transport: np.ndarray,
    responses: np.ndarray,
    albedos: np.ndarray,
) -> None:
    size, width = 2 * NODES, 3 * NODES + 2
    system = np.empty((size, width))
    for group in range(len(responses)):
        for element in range(len(streaming)):
            for row in range(size):
                for column in range(size):
                    system[row, column] = streaming[element, row, column]
                for column in range(NODES + 2):
                    system[row, size + column] = inputs[element, row, column]
                system[row, row] += removal[group, element] if row < NODES else transport[group, element]
            # Gauss-Jordan elimination. The scaled matrix is positive definite, so it needs no pivoting.
            for pivot in range(size):
                inverse = 1 / system[pivot, pivot]
                for column in range(width):
                    system[pivot, column] *= inverse
                for row in range(size):
                    factor = system[row, pivot] * (row != pivot)
                    for column in range(width):
                        system[row, column] -= factor * system[pivot, column]
            response = responses[group, element]
            for column in range(NODES + 2):
                for row in range(NODES):
                    response[row, column] = system[row, size + column]
                for face in range(2):
                    value = 0.0
                    for row in range(size):
                        value += outputs[face, row] * system[row, size + column]
                    response[_LEFT + face, column] = value
            albedo = albedos[group, element]
            returned = albedo * response[_LEFT, _RIGHT] / (1 - albedo * response[_LEFT, _LEFT])
            albedos[group, element + 1] = response[_RIGHT, _RIGHT] + response[_RIGHT, _LEFT] * returned


@kernel
def add_element_diffusion(
    factors: ElementDiffusion, group: int, source: np.ndarray, flux: np.ndarray
) -> None:
    """Add to `flux[cell]` the solution for `source[cell]`."""
    responses, albedos, right_albedo, currents = factors
    count = responses.shape[1]
    # On each face, j+ = albedo * j- + emitted. `escaping` is the j- that an element's source causes.
    emitted, escaping = currents[0], currents[1]
    emitted[0] = 0.0
    for element in range(count):
        response, albedo = responses[group, element], albedos[group, element]
        leftward, rightward = response[_LEFT, _LEFT] * emitted[element], 0.0
        for node in range(NODES):
            leftward += response[_LEFT, node] * source[element * NODES + node]
            rightward += response[_RIGHT, node] * source[element * NODES + node]
        escaping[element] = leftward / (1 - albedo * response[_LEFT, _LEFT])
        entering = emitted[element] + albedo * escaping[element]
        emitted[element + 1] = rightward + response[_RIGHT, _LEFT] * entering
    from_right = right_albedo * emitted[count] / (1 - right_albedo * albedos[group, count])
    for element in range(count - 1, -1, -1):
        response, albedo = responses[group, element], albedos[group, element]
        transmitted = response[_LEFT, _RIGHT] / (1 - albedo * response[_LEFT, _LEFT])
        leftward = escaping[element] + transmitted * from_right
        from_left = emitted[element] + albedo * leftward
        for row in range(NODES):
            value = response[row, _LEFT] * from_left + response[row, _RIGHT] * from_right
            for node in range(NODES):
                value += response[row, node] * source[element * NODES + node]
            flux[element * NODES + row] += value
        from_right = leftward
