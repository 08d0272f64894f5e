"""The dominant eigenpair of a linear operator A, by Arnoldi's method with thick restarts.

For an orthonormal basis V, the eigenpairs (theta, y) of H = V^T A V give the Ritz pairs (theta, V y).
The residual A V y - theta V y of the pair with the largest real part extends the basis. A full basis is
restarted from the third of the Ritz vectors with the largest real parts.
"""

from collections.abc import Callable, Iterator

import numpy as np

_BASIS_BYTES = 128 << 20
_DEPTH_RANGE = (12, 60)


def iterate_ritz_pairs(
    apply_operator: Callable[[np.ndarray], np.ndarray], start: np.ndarray
) -> Iterator[tuple[float, np.ndarray, float]]:
    """Generate successive approximations of the dominant eigenpair.

    Parameters
    ----------
    apply_operator : Callable[[numpy.ndarray], numpy.ndarray]
        Computes A x for x of shape [n]. Called once per approximation.
    start : numpy.ndarray
        Initial vector, shape [n].

    Returns
    -------
    Iterator[tuple[float, numpy.ndarray, float]]
        An endless sequence of (eigenvalue, eigenvector [n], relative residual).
    """
    depth = int(np.clip(_BASIS_BYTES // (16 * len(start)), *_DEPTH_RANGE))
    basis, images = np.empty((2, depth, len(start)))
    projected = np.empty((depth, depth))
    direction, count = start, 0
    while True:
        for _ in range(2):  # reorthogonalise, to correct for cancellation
            direction = direction - (basis[:count] @ direction) @ basis[:count]
        basis[count] = direction / np.linalg.norm(direction)
        images[count] = apply_operator(basis[count])
        projected[count, :count] = images[:count] @ basis[count]
        projected[: count + 1, count] = basis[: count + 1] @ images[count]
        count += 1
        values, vectors = np.linalg.eig(projected[:count, :count])
        order = np.argsort(-values.real)
        value, coefficients = values[order[0]].real, vectors[:, order[0]].real
        vector = coefficients @ basis[:count]
        direction = coefficients @ images[:count] - value * vector
        yield float(value), vector, float(np.linalg.norm(direction) / np.linalg.norm(value * vector))
        if count == depth:
            dominant = order[: depth // 3]
            pairs = vectors[:, dominant].imag[:, values[dominant].imag != 0]
            left_vectors, singular_values, _ = np.linalg.svd(
                np.hstack([vectors[:, dominant].real, pairs]), full_matrices=False
            )
            retained = left_vectors[:, singular_values > 1e-13]
            count = retained.shape[1]
            basis[:count], images[:count] = retained.T @ basis, retained.T @ images
            projected[:count, :count] = retained.T @ projected @ retained
