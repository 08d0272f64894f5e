"""Scattering matrices of an OpenMC MGXS file.

Histogram and tabular scattering distributions f(mu) are projected onto Legendre moments,

    S_l[g, h] = integral from -1 to 1 of P_l(mu) f[g, h](mu) dmu

by Gauss quadrature on each interval, which is exact for a piecewise constant or linear f.

OpenMC scatters every neutron that is not absorbed, so every moment of row g is scaled by

    (sigma_t[g] - sigma_a[g]) / sum_h (S_0[g, h] / m[g, h])

where m is the multiplicity. S counts emitted neutrons, so the denominator counts collisions.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial import legendre

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.files import MAX_DENSE_BYTES, check_size
from xsarchive_formats.readers.hdf5 import Hdf5Group
from xsarchive_formats.readers.openmc_datasets import DatasetLayout
from xsarchive_formats.support.ragged import compute_offsets, index_runs

MAX_BIN_COUNT = 4096
PADDED_ATTRIBUTE = "xsarchive_padded_from_p0"  # marks an exported P0 entry that is written with a zero P1
_PROJECTED_ORDER = 7  # a histogram or table has moments of every order, however few its bins
_ROUNDING_LIMIT = 1e-7  # an imbalance below this fraction of the total is single-precision rounding


def build_moment_projection(material: Hdf5Group, log: ImportLog) -> np.ndarray:
    """Return the [moment, stored value] matrix that maps a transfer's angular values to Legendre moments."""
    scatter_format = material.read_attribute("scatter_format", str, "legendre").lower()
    value_count = material.read_attribute("order", int)
    if scatter_format == "legendre":
        check_size(1, value_count + 1)
        return np.eye(value_count + 1)[
            : 1 if material.read_attribute(PADDED_ATTRIBUTE, bool, False) else None
        ]
    if scatter_format not in ("histogram", "tabular") or value_count < 1 + (scatter_format == "tabular"):
        raise InputError(
            f"its scatter_format {scatter_format!r} with order {value_count} is not one that OpenMC defines"
        )
    limits.check_limit("the number of scattering cosines", value_count, MAX_BIN_COUNT)
    order = _PROJECTED_ORDER
    log.add_note(f"{scatter_format} scattering is projected onto Legendre moments up to P{order}")
    # Gauss points on each interval integrate a polynomial times a constant or a line exactly.
    bounds = np.linspace(-1, 1, value_count + (scatter_format == "histogram"))
    points, weights = legendre.leggauss(order // 2 + 2)
    unit_points = (points + 1) / 2
    width = bounds[1] - bounds[0]
    polynomials = legendre.legvander(bounds[:-1, None] + width * unit_points, order).transpose(2, 0, 1)
    if scatter_format == "histogram":
        return polynomials @ weights / 2
    projection = np.zeros((order + 1, value_count))
    projection[:, :-1] += polynomials @ (weights * (1 - unit_points)) * width / 2
    projection[:, 1:] += polynomials @ (weights * unit_points) * width / 2
    return projection


class ScatteringElements(NamedTuple):
    """The stored elements of one temperature, weighted by their directions' solid-angle fractions."""

    sources: np.ndarray  # [element]
    sinks: np.ndarray  # [element]
    values: np.ndarray  # [moment, element]
    collisions: np.ndarray  # [from]: the P0 row sums over the multiplicity; NaN for a row that was not read

    @classmethod
    def from_bands(
        cls, bands: Hdf5Group, layout: DatasetLayout, projection: np.ndarray, value_limit: int | None = None
    ) -> Self:
        """Read the HDF5 group `scatter_data`.

        Parameters
        ----------
        bands : Hdf5Group
            The group.
        layout : DatasetLayout
            The material's axes.
        projection : np.ndarray
            The result of `build_moment_projection`.
        value_limit : int | None
            If given, only the slowest rows of isotropic data are read, up to this number of values.
        """
        group_count, width = layout.group_count, projection.shape[1]
        first, last = (
            bands.read_dataset(key, layout.stored_vector_shape).ravel().astype(np.int64)
            for key in ("g_min", "g_max")
        )
        if not ((first >= 1) & (first <= last) & (last <= group_count)).all():
            raise InputError(f"g_min and g_max do not give bands within groups 1 to {group_count}")
        lengths = last - first + 1
        offsets = compute_offsets(lengths)
        element_count, first_row = int(offsets[-1]), 0
        limits.check_limit("the size in bytes of scatter_matrix", 8 * element_count * width, MAX_DENSE_BYTES)
        if value_limit is not None and layout.directions is None:
            first_row = min(int(offsets.searchsorted(element_count - value_limit // width)), group_count - 1)
        start, lengths[:first_row] = int(offsets[first_row]), 0
        stored = bands.read_dataset("scatter_matrix", (element_count * width,), start=start * width)
        values = projection @ stored.reshape(-1, width).T
        row, offset = index_runs(lengths)
        if layout.directions is not None:
            values *= layout.directions.ravel()[row // group_count]
        sources, collision_values = row % group_count, values[0]
        if "multiplicity_matrix" in bands:
            multiplicity = bands.read_dataset(
                "multiplicity_matrix", (element_count,), require_finite=False, start=start
            )
            # An element that a tally never scored has a multiplicity of 0 or NaN.
            collision_values = values[0] / np.where(multiplicity > 0, multiplicity, 1)
        collisions = np.bincount(sources, collision_values, group_count)
        collisions[:first_row] = np.nan
        return cls(sources, first[row] - 1 + offset, values, collisions)

    def compute_row_factors(self, total: np.ndarray, imbalance: np.ndarray) -> np.ndarray:
        """Return the row factors that remove `imbalance`, the total less absorption and collisions."""
        is_scaled = (abs(imbalance) > _ROUNDING_LIMIT * abs(total)) & (self.collisions != 0)
        return (1 + np.divide(imbalance, self.collisions, out=np.zeros(len(total)), where=is_scaled)).clip(0)

    def build_matrices(self) -> np.ndarray:
        """Return the dense scattering matrices [l, from, to]."""
        group_count = len(self.collisions)
        scatter, flat = (
            np.empty((len(self.values), group_count, group_count)),
            self.sources * group_count + self.sinks,
        )
        for matrix, moment in zip(scatter, self.values, strict=True):
            matrix.ravel()[:] = np.bincount(flat, moment, group_count**2)
        return scatter
