"""The diffusion equation on the faces of a 1-D mesh, differenced consistently with diamond S_N.

For -div(D grad f) + sigma_r f = q with D = 1 / (3 sigma_t), a cell of volume V and width h contributes

    (D V / h^2) (f_a - f_b) + (sigma_r V / 4) (f_a + f_b) - q V / 2

to the equation of each of its faces a, where b is the other face. The cell flux is (f_a + f_b) / 2.
The tridiagonal system is factored once.
"""

from collections.abc import Callable

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import load_scalar
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.transport.sn_1d.recurrence import solve_recurrence
from xsarchive_runtime.transport.source_iteration import (
    MARSHAK_COEFFICIENT,
    MIN_REMOVAL_RATIO,
    compute_void_total,
)


def factor_diffusion(
    mesh: Mesh, total: np.ndarray, removal: np.ndarray, cell_blend: np.ndarray
) -> np.ndarray:
    """Factor the diffusion matrix of each group.

    Parameters
    ----------
    mesh : Mesh
        The spatial mesh.
    total : numpy.ndarray
        Total cross section in 1/cm, shape [group, blend].
    removal : numpy.ndarray
        Removal cross section in 1/cm, shape [group, blend].
    cell_blend : numpy.ndarray
        Blend index of each cell, shape [cell].

    Returns
    -------
    numpy.ndarray
        Elimination multipliers and inverse pivots, shape [group, 2, face].
    """
    total = np.maximum(total, compute_void_total(mesh.edges[0][-1]))
    boundary_leakage = MARSHAK_COEFFICIENT * mesh.side_areas * ~mesh.is_reflective
    factors = np.empty((len(total), 2, mesh.cell_count + 1))
    removal = np.maximum(removal, MIN_REMOVAL_RATIO * total)
    _factor_tridiagonal(
        mesh.volumes, mesh.widths[0], boundary_leakage, 1 / (3 * total), removal, cell_blend, factors
    )
    return factors


def build_diffusion_solver(
    mesh: Mesh, transport: np.ndarray, removal: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Factor a one-group diffusion operator.

    Parameters
    ----------
    mesh : Mesh
        The spatial mesh.
    transport : numpy.ndarray
        Transport cross section in 1/cm, shape [cell].
    removal : numpy.ndarray
        Removal cross section in 1/cm, shape [cell].

    Returns
    -------
    Callable[[numpy.ndarray], numpy.ndarray]
        Maps a source in 1/(cm^3 s) to a flux in 1/(cm^2 s), both of shape [cell].
    """
    (factor,) = factor_diffusion(mesh, transport[None], removal[None], np.arange(mesh.cell_count))
    scratch = np.empty((2, mesh.cell_count + 1))

    def solve_diffusion(source: np.ndarray) -> np.ndarray:
        flux = np.zeros(mesh.cell_count)
        add_diffusion_flux(factor, mesh.volumes, source, 0.0, scratch, flux)
        return flux

    return solve_diffusion


@kernel
def _factor_tridiagonal(
    volumes: np.ndarray,
    widths: np.ndarray,
    boundary_leakage: np.ndarray,
    diffusivity: np.ndarray,
    removal: np.ndarray,
    cell_blend: np.ndarray,
    factors: np.ndarray,
) -> None:
    cell_count = len(volumes)
    for group in range(len(factors)):
        # `loss` is the pivot minus its coupling to the next face, which avoids cancellation in a nearly
        # singular system.
        loss = boundary_leakage[0]
        for cell in range(cell_count):
            mass = 0.5 * volumes[cell] * removal[group, cell_blend[cell]]
            coupling = diffusivity[group, cell_blend[cell]] * volumes[cell] / widths[cell] ** 2 - 0.5 * mass
            inverse = 1 / (loss + mass + coupling)
            factors[group, 0, cell], factors[group, 1, cell] = coupling * inverse, inverse
            loss = mass + coupling * inverse * (loss + mass)
        factors[group, 1, cell_count] = 1 / (loss + boundary_leakage[1])


@kernel
def add_diffusion_flux(
    factor: np.ndarray,
    volumes: np.ndarray,
    source: np.ndarray,
    right_inflow: float,
    scratch: np.ndarray,
    flux: np.ndarray,
) -> float:
    """Solve the diffusion equation and add its solution to a flux.

    Parameters
    ----------
    factor : numpy.ndarray
        One group of `factor_diffusion`, shape [2, face].
    volumes : numpy.ndarray
        Cell volumes, shape [cell].
    source : numpy.ndarray
        Source in 1/(cm^3 s), shape [cell].
    right_inflow : float
        Source on the right face, in 1/s.
    scratch : numpy.ndarray
        Shape [2, face] or more rows.
    flux : numpy.ndarray
        Shape [cell]; updated in place.

    Returns
    -------
    float
        The solution on the right face.
    """
    transmission, inverse, gain, faces, cell_count = (
        factor[0],
        factor[1],
        scratch[0],
        scratch[1],
        len(volumes),
    )
    for cell in range(cell_count):
        gain[cell] = 0.5 * volumes[cell] * source[cell] * (1 + transmission[cell])
    faces[0] = 0.0
    solve_recurrence(transmission, gain, faces, 1)
    for cell in range(cell_count):
        gain[cell] = (faces[cell] + 0.5 * volumes[cell] * source[cell]) * inverse[cell]
    faces[cell_count] = (faces[cell_count] + right_inflow) * inverse[cell_count]
    solve_recurrence(transmission, gain, faces, -1)
    for cell in range(cell_count):
        flux[cell] += 0.5 * (load_scalar(faces, cell) + load_scalar(faces, cell + 1))
    return faces[cell_count]
