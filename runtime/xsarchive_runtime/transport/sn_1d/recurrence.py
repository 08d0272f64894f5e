"""The first-order linear recurrence of every 1-D sweep: psi_out = transmission * psi_in + gain.

Cells are composed four at a time, so that only one multiply-add in four is on the dependency chain.
"""

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import fma, load_scalar, store


@kernel
def solve_recurrence(transmission: np.ndarray, gain: np.ndarray, faces: np.ndarray, step: int) -> None:
    """Compute the exit face of each cell from its entry face.

    Parameters
    ----------
    transmission : numpy.ndarray
        Shape [cell].
    gain : numpy.ndarray
        Shape [cell].
    faces : numpy.ndarray
        Shape [cell + 1]. The first entry face is read, and all others are overwritten.
    step : int
        1 to sweep rightwards, -1 leftwards.
    """
    cell_count, exit_face = len(faces) - 1, (step + 1) // 2
    cell = (1 - exit_face) * (cell_count - 1)
    entry = load_scalar(faces, cell + 1 - exit_face)
    for _ in range(cell_count // 4):
        block_transmission, block_gain = load_scalar(transmission, cell), load_scalar(gain, cell)
        for _ in range(3):
            store(faces, cell + exit_face, fma(block_transmission, entry, block_gain))
            cell += step
            block_transmission, block_gain = (
                load_scalar(transmission, cell) * block_transmission,
                fma(load_scalar(transmission, cell), block_gain, load_scalar(gain, cell)),
            )
        entry = fma(block_transmission, entry, block_gain)
        store(faces, cell + exit_face, entry)
        cell += step
    for _ in range(cell_count % 4):
        entry = fma(load_scalar(transmission, cell), entry, load_scalar(gain, cell))
        store(faces, cell + exit_face, entry)
        cell += step
