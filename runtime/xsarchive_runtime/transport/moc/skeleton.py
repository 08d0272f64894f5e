"""Interpolates the responses of a shape between a few of its cases.

A *case* is one total cross section for each ring: a group of one block type. Every entry of T, R and C is an
integral of exp(-sigma . l) over the vectors l of path lengths in the rings, with weights that do not depend
on the case. So if

    exp(-sigma_i . l) = sum_j w_ij exp(-sigma_j . l)

for all paths l through the shape, the responses of case i are the same combination of those of the *skeleton*
cases j. The skeleton is selected by pivoted Gram-Schmidt on a sample of paths. Its size depends on the range
of the cross sections, and hardly on the number of cases.
"""

from math import hypot
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.mesh.source_regions import Shape
from xsarchive_runtime.transport.moc.basis import select_pivots

# The limit of the root-mean-square error of exp(-sigma . l), times tau + 1 / tau for the optical size tau.
# In a thick block the error is integrated over tau mean free paths, and a thin one attenuates only by tau.
_TOLERANCE = 1e-6
_MIN_THICKNESS = 1e-5  # of tau in that factor, which keeps the limit above rounding
_MIN_CASE_COUNT = 48
_MAX_SKELETON_FRACTION, _MAX_SKELETON_SIZE = 2 / 3, 256  # with a larger skeleton, all cases are integrated
_PATHS_PER_MATERIAL_PAIR, _MAX_PATH_COUNT = 200, 3200
_EMPTY_PATH_WEIGHT = 1e3  # of l = 0, so that the weights of a case sum to 1


class Skeleton(NamedTuple):
    """The cases that are integrated."""

    totals: np.ndarray  # [skeleton case, ring], per cm
    weights: np.ndarray | None  # [case, skeleton case]; None if every case is in the skeleton, in order
    median_total: float  # over all cases, of the largest total of any ring

    def interpolate_values(self, cases: slice, values: np.ndarray, out: np.ndarray) -> None:
        """Set `out[case, :]` for `cases`, from `values[skeleton case, :]`."""
        if self.weights is None:
            out[:] = values[cases]
        else:
            np.matmul(self.weights[cases].astype(values.dtype), values, out=out)


def select_skeleton(shape: Shape, totals: np.ndarray, min_sine: float) -> Skeleton:
    """Return the skeleton of `totals[case, ring]`, for directions whose polar sine is at least `min_sine`."""
    complete = Skeleton(totals, None, float(np.median(totals.max(axis=1))))
    if len(totals) < _MIN_CASE_COUNT:
        return complete
    distinct_totals, ring_material = np.unique(totals, axis=1, return_inverse=True)
    outer_radius = hypot(shape.centre_x + shape.width / 2, shape.centre_y + shape.height / 2)
    ring_chords = 2 * np.sqrt(np.diff(np.square([0, *shape.radii, outer_radius])))
    chords = np.minimum(np.bincount(ring_material.ravel(), ring_chords), hypot(shape.width, shape.height))
    thicknesses = distinct_totals * chords  # [case, material]
    fractions = _sample_path_fractions(np.abs(thicknesses).max(axis=0), min_sine)
    optical_sizes = np.maximum(thicknesses.sum(axis=1, keepdims=True), _MIN_THICKNESS)
    scales = optical_sizes + 1 / optical_sizes
    kernels = scales * np.exp(-thicknesses @ fractions.T) / np.sqrt(len(fractions))
    kernels[:, 0] *= _EMPTY_PATH_WEIGHT
    max_size = min(int(_MAX_SKELETON_FRACTION * len(totals)), _MAX_SKELETON_SIZE)
    pivots, coefficients = select_pivots(kernels, max_size, _TOLERANCE)
    if len(pivots) == max_size:
        return complete
    weights = np.linalg.solve(coefficients[pivots].T, coefficients.T).T
    return complete._replace(totals=totals[pivots], weights=weights * scales[pivots].T / scales)


def _sample_path_fractions(max_thicknesses: np.ndarray, min_sine: float) -> np.ndarray:
    """Return [path, material]: lengths over the longest chord of the material. The first path is empty."""
    rng, material_count = np.random.default_rng(0), len(max_thicknesses)
    path_count = min(_PATHS_PER_MATERIAL_PAIR * material_count**2, _MAX_PATH_COUNT)
    # The exponent covers all lengths from a hundredth of a mean free path, and favours long ones.
    fractions = (0.01 / (1 + max_thicknesses)) ** rng.random((path_count, material_count)) ** 2
    fractions /= min_sine ** rng.random((path_count, 1)) ** 2
    fractions[0] = 0
    return fractions
