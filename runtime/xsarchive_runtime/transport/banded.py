"""Cholesky factorisation of symmetric positive definite band matrices.

Row n of a band array holds row n of the matrix up to its diagonal, which is the last column.
"""

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import load_scalar, store


@kernel
def add_elements(nodes: np.ndarray, terms: np.ndarray, scales: np.ndarray, band: np.ndarray) -> None:
    """Add `scales[element] @ terms[:, i, j]` to the entry of `nodes[element, i]` and `[element, j]`."""
    for element in range(len(nodes)):
        for i in range(nodes.shape[1]):
            for j in range(nodes.shape[1]):
                row, column = nodes[element, i], nodes[element, j]
                for term in range(len(terms) if column <= row else 0):
                    band[row, band.shape[1] - 1 + column - row] += scales[element, term] * terms[term, i, j]


@kernel
def factorise_band(band: np.ndarray, shift: float) -> None:
    """Factorise in place, with the diagonal increased by the fraction `shift`. It is stored inverted."""
    size, width = band.shape
    last = width - 1
    for row in range(size):
        first = max(0, last - row)
        band[row, last] *= 1 + shift
        for column in range(first, width):
            other = row - last + column
            row_start, other_start = row * width + first, other * width + last - column + first
            entry = 0.0
            for index in range(column - first):
                entry += load_scalar(band, row_start + index) * load_scalar(band, other_start + index)
            entry = band[row, column] - entry
            band[row, column] = entry * band[other, last] if column < last else 1 / np.sqrt(entry)


@kernel
def solve_band(factor: np.ndarray, values: np.ndarray) -> None:
    """Replace the right-hand side `values` with the solution, given the result of `factorise_band`."""
    size, width = factor.shape
    last = width - 1
    for row in range(size):
        value = 0.0
        for column in range(max(0, last - row), last):
            value += load_scalar(factor, row * width + column) * load_scalar(values, row - last + column)
        values[row] = (values[row] - value) * factor[row, last]
    for row in range(size - 1, -1, -1):
        value = values[row] = values[row] * factor[row, last]
        for column in range(max(0, last - row), last):
            other = row - last + column
            store(
                values, other, load_scalar(values, other) - value * load_scalar(factor, row * width + column)
            )
