"""A reference slab solver, independent of the runtime, that solves one dense linear system.

    (I - T S) phi = T F phi / k    or    (I - T S - T F) phi = T q

T is the diamond-difference transport operator on Legendre moments, S is scattering and F is fission.
"""

import numpy as np
from numpy.polynomial.legendre import leggauss, legvander


def _compute_response(total, widths, mu, is_reflective):
    """[angle, cell, angle, cell]: the angular flux of an angular source, by diamond difference."""
    angle_count, cell_count = len(mu), len(widths)
    mean = (np.eye(cell_count, cell_count + 1) + np.eye(cell_count, cell_count + 1, 1)) / 2
    slope = np.diff(np.eye(cell_count + 1), axis=0) / widths[:, None]
    system = np.zeros((angle_count, cell_count + 1, angle_count, cell_count + 1))
    for m in range(angle_count):
        system[m, :cell_count, m] = mu[m] * slope + total[:, None] * mean
        side, face = (0, 0) if mu[m] > 0 else (1, cell_count)
        system[m, cell_count, m, face] = 1
        system[m, cell_count, angle_count - 1 - m, face] = -1.0 * is_reflective[side]
    faces = np.linalg.inv(system.reshape(angle_count * (cell_count + 1), -1)).reshape(system.shape)
    return np.einsum("if,mfnj->minj", mean, faces[..., :cell_count])


def solve_slab(library, problem, order):
    """Return k and the flux of shape (cell, group). k is None for a fixed-source problem."""
    geometry, group_count = problem.geometry, library.groups
    cell_regions = [region for region in geometry.regions for _ in range(region.cells)]
    widths = np.array([region.width / region.cells for region in cell_regions])
    total = np.zeros((len(cell_regions), group_count))
    scatter = np.zeros((len(cell_regions), order + 1, group_count, group_count))
    fission = np.zeros((len(cell_regions), group_count, group_count))
    for index, region in enumerate(cell_regions):
        for name, density in problem.get_mixture(region.material).composition.items():
            data = library.read(name)
            total[index] += density * data.total
            scatter[index] += density * data.scatter[: order + 1]
            fission[index] += 0 if data.nu_fission is None else density * data.get_fission_matrix()
    mu, weights = leggauss(problem.solver.angles)
    legendre = legvander(mu, order)
    is_reflective = [side == "reflective" for side in (geometry.left, geometry.right)]
    moment_to_discrete, discrete_to_moment = (
        legendre * (np.arange(order + 1) + 0.5),
        legendre * weights[:, None],
    )
    transport = np.stack(
        [
            np.einsum(
                "ml,minj,nk->likj",
                discrete_to_moment,
                _compute_response(total[:, g], widths, mu, is_reflective),
                moment_to_discrete,
                optimize=True,
            )
            for g in range(group_count)
        ]
    )
    unknown_count = group_count * (order + 1) * len(cell_regions)
    loss = np.eye(unknown_count) - np.einsum("glikj,jkfg->glifkj", transport, scatter).reshape(
        unknown_count, unknown_count
    )
    production = np.zeros((group_count, order + 1, len(cell_regions)) * 2)
    production[:, :, :, :, 0] = np.einsum("glij,jfg->glifj", transport[:, :, :, 0], fission)
    production = production.reshape(unknown_count, unknown_count)
    if any(region.source is not None for region in cell_regions):
        source = np.array([np.zeros(group_count) + (region.source or 0) for region in cell_regions])
        uncollided = np.einsum("glij,jg->gli", transport[:, :, :, 0], source).ravel()
        return None, np.linalg.solve(loss - production, uncollided).reshape(group_count, order + 1, -1)[
            :, 0
        ].T
    values, vectors = np.linalg.eig(np.linalg.solve(loss, production))
    flux = vectors[:, values.real.argmax()].real.reshape(group_count, order + 1, -1)[:, 0].T
    return values.real.max(), flux / np.einsum("i,if,ifg->", widths, flux, fission)
