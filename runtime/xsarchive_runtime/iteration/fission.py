"""The fission source, represented in the iteration state by its sums over a few energy bands.

    e_g = sum_g' F[g', g] phi_g',    b_n = sum of e_g over the groups g of band n.

The spectrum within a band depends weakly on the flux, so it is taken from the latest pass and rescaled to
the accelerated b_n. The size of the accelerated state is then independent of the number of groups.
"""

from collections.abc import Callable

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import LANES, load8, splat8, store, vector_abs
from xsarchive_runtime.backend.threads import STREAM_OPERATIONS, run_in_chunks
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.operators.cell_operator import CellOperator
from xsarchive_runtime.operators.term_table import LazyTerms, TermTable, apply_to_rows
from xsarchive_runtime.operators.terms import MaterialOperator

_BAND_COUNT = 4
_NO_FISSION = MaterialOperator()


class FissionSource:
    """The fission source in the tiles from `first_tile`, the first fissile one, to the last.

    Parameters
    ----------
    layout : CellLayout
        The mapping from cells to tiles.
    group_count : int
        Number of energy groups.
    """

    def __init__(self, layout: CellLayout, group_count: int) -> None:
        self.first_tile = first = layout.first_fissile_tile
        # The shielding factors of many materials would outweigh the materials, so each pass recomputes them.
        self._deferred = {
            material: blends
            for material, blends in layout.find_minor_materials().items()
            if isinstance(material.fission.exact, LazyTerms)
            and material.fissile
            and material.fission.is_linear
        }
        jobs = layout.build_jobs(
            lambda material: _NO_FISSION if material in self._deferred else material.fission,
            group_count,
            False,
        )
        self._operator = CellOperator(
            [job._replace(first_tile=job.first_tile - first) for job in jobs], group_count
        )
        self.emission = allocate_aligned(layout.tile_count - first, group_count, LANES)
        self.bands = np.zeros((len(self.emission), min(group_count, _BAND_COUNT), LANES))
        yields = np.abs(layout.mix_by_blend(lambda material: material.nu_fission)).sum(axis=1)
        self.is_fissile = layout.tile_by_cell(yields[layout.cell_blend])[first:] > 0  # [tile, lane]
        self._edges: np.ndarray | None = None

    @property
    def is_linear(self) -> bool:
        """Whether the fission operator is independent of the flux."""
        return self._operator.is_linear

    def compute_emission(self, flux: np.ndarray, update_operator: bool = True) -> None:
        """Compute `emission` [tile, group, lane] and `bands` [tile, band, lane], per cm^3 and s.

        Parameters
        ----------
        flux : numpy.ndarray
            Flux moments, shape [moment, tile, group, lane].
        update_operator : bool
            Whether to update a nonlinear operator with `flux` first.
        """
        fissile = flux[0, self.first_tile :][None]
        if update_operator:
            self._operator.update(fissile)
        self._operator.compute_source(fissile, self.emission[None])
        self._add_deferred_emission(flux[0])
        if self._edges is None:
            self._edges = _compute_band_edges(np.abs(self.emission).sum(axis=(0, 2)), self.bands.shape[1])
        self._run_on_tiles(_sum_bands, self.bands)

    def _add_deferred_emission(self, flux: np.ndarray) -> None:
        for material, blends in self._deferred.items():
            table = TermTable.from_terms(material.fission.exact, material.group_count)
            for slots, fraction in blends:
                tiles, lanes = np.divmod(np.arange(slots.start, slots.stop), LANES)
                rows = np.ascontiguousarray(flux[tiles, :, lanes])
                apply_to_rows(table.rows, rows, rows, 0, False, 0, 0)
                self.emission[tiles - self.first_tile, :, lanes] += fraction * rows

    def set_bands(self, bands: np.ndarray) -> None:
        """Rescale `emission` to the given band sums.

        Parameters
        ----------
        bands : numpy.ndarray
            Neutrons/(cm^3 s), shape [tile, band, lane].
        """
        self._run_on_tiles(_rescale_bands, bands)

    def _run_on_tiles(self, function: Callable[..., None], bands: np.ndarray) -> None:
        operation_count = self.emission.size * STREAM_OPERATIONS
        run_in_chunks(
            lambda tiles: function(self.emission[tiles], self._edges, bands[tiles]),
            len(bands),
            operation_count,
        )


def _compute_band_edges(spectrum: np.ndarray, band_count: int) -> np.ndarray:
    """Return band edges that divide `spectrum` about equally, with at least one group per band."""
    cumulative = np.cumsum(spectrum)
    inner = np.searchsorted(cumulative, cumulative[-1] * np.arange(1, band_count) / band_count) + 1
    offsets = np.clip(inner - np.arange(1, band_count), 0, len(spectrum) - band_count)
    return np.concatenate([[0], np.maximum.accumulate(offsets) + np.arange(1, band_count), [len(spectrum)]])


@kernel
def _sum_bands(emission: np.ndarray, edges: np.ndarray, bands: np.ndarray) -> None:
    tile_count, group_count, _ = emission.shape
    for tile in range(tile_count):
        for band in range(len(edges) - 1):
            rate = splat8(0.0)
            for group in range(edges[band], edges[band + 1]):
                rate += load8(emission, (tile * group_count + group) * LANES)
            store(bands, (tile * (len(edges) - 1) + band) * LANES, rate)


@kernel
def _rescale_bands(emission: np.ndarray, edges: np.ndarray, bands: np.ndarray) -> None:
    # The correction is distributed by absolute value. This equals a rescaling for a positive source, and
    # remains finite where the band sum cancels.
    tile_count, group_count, _ = emission.shape
    for tile in range(tile_count):
        for band in range(len(edges) - 1):
            rate, absolute_sum = splat8(0.0), splat8(1e-290)
            for group in range(edges[band], edges[band + 1]):
                value = load8(emission, (tile * group_count + group) * LANES)
                rate += value
                absolute_sum += vector_abs(value)
            correction = (load8(bands, (tile * (len(edges) - 1) + band) * LANES) - rate) / absolute_sum
            for group in range(edges[band], edges[band + 1]):
                value = load8(emission, (tile * group_count + group) * LANES)
                store(emission, (tile * group_count + group) * LANES, value + vector_abs(value) * correction)
