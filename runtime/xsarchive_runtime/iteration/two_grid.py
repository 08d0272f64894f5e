"""Two-grid acceleration of upscatter (Adams and Morel, 1993).

The slowest error mode of a Gauss-Seidel pass separates as xi_g eps(r), where the spectrum xi, which sums
to 1, is that mode in an infinite medium of the local material. Its amplitude solves

    -div(D grad eps) + sigma_a eps = sum_g sigma_up_g (phi_new_g - phi_old_g),

with D = sum_g xi_g / (3 sigma_tr_g) and sigma_a = sum_g xi_g sigma_a_g. Then phi_g += xi_g eps.
The adjoint has the same equation, with xi as a weight in its source and a flat spectrum in its correction.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, load8, splat8, store
from xsarchive_runtime.iteration.group_pass import GroupPass, reverse_groups
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.operators.kernels import Workspace, commit_solution, gather_source
from xsarchive_runtime.transport.protocol import Tallies, Transport

_SPECTRUM_PASS_COUNT = 8
_NEGLIGIBLE_FACTOR = 1e-30


class ErrorMode(NamedTuple):
    """The slowest error mode of each blend, and the coefficients of its diffusion equation, in 1/cm."""

    spectra: np.ndarray  # [blend, group]
    upscatter: np.ndarray  # [blend, group]
    transport: np.ndarray  # [blend]
    absorption: np.ndarray  # [blend]


def compute_error_mode(layout: CellLayout, group_pass: GroupPass) -> ErrorMode | None:
    """Return the error mode of the forward `group_pass`, or None if it has no upscatter."""
    if not group_pass.upscatter.any():
        return None
    first, total = group_pass.lagged_groups.start, group_pass.cross_sections.total.T
    spectra = np.zeros(total.shape)
    spectra[:, first:] = _compute_error_spectra(layout, total.shape[1], first)
    free_paths = 1 / np.maximum(compute_transport_totals(layout), 1e-30)
    absorption = total - layout.mix_by_blend(lambda material: material.scatter_rate)
    return ErrorMode(
        spectra,
        group_pass.upscatter,
        1 / (spectra * free_paths).sum(axis=1),
        (spectra * absorption).sum(axis=1),
    )


def transpose_error_mode(mode: ErrorMode, layout: CellLayout, group_count: int) -> ErrorMode:
    """Return the mode of the adjoint of the forward `layout`, in `group_count` reversed groups."""
    medium = _InfiniteMedium(layout, mode.spectra.shape[1])
    medium.samples.scatter_cells(mode.spectra, medium.group_pass.flux[0])
    # With a negligible new flux, the source of each group in a pass is its lagged part alone.
    medium.inverse_removal.fill(_NEGLIGIBLE_FACTOR)
    medium.sweep_groups(0)
    upscatter = medium.samples.gather_cells(medium.group_pass.flux[0]) / _NEGLIGIBLE_FACTOR
    return mode._replace(
        spectra=reverse_groups(np.ones(upscatter.shape), group_count),
        upscatter=reverse_groups(upscatter, group_count),
    )


class TwoGridAccelerator:
    """The error spectra and the one-group diffusion solver of a problem.

    Parameters
    ----------
    layout : CellLayout
        The mapping from cells to tiles.
    mode : ErrorMode
    groups : slice
        The lagged groups.
    transport : Transport
        Provides the diffusion solver.
    """

    def __init__(self, layout: CellLayout, mode: ErrorMode, groups: slice, transport: Transport) -> None:
        self._solve_diffusion = transport.build_diffusion_solver(
            mode.transport[layout.cell_blend], mode.absorption[layout.cell_blend]
        )
        self._layout, self._first_group = layout, groups.start
        self._spectra = layout.tile_by_blend(mode.spectra[:, groups])
        self._upscatter = layout.tile_by_blend(mode.upscatter[:, groups])

    def correct_flux(self, before: np.ndarray, after: np.ndarray) -> None:
        """Add the estimated iteration error to the scalar flux.

        Parameters
        ----------
        before : numpy.ndarray
            Scalar flux before the pass, shape [tile, group, lane], in all groups or the lagged ones.
        after : numpy.ndarray
            Scalar flux after the pass, shape [tile, group, lane]; updated in place.
        """
        residual = np.empty((len(after), LANES))
        _compute_upscatter_residual(self._upscatter, before, after, self._first_group, residual)
        amplitude = self._layout.tile_by_cell(self._solve_diffusion(residual.ravel()[self._layout.slots]))
        _add_spectra(self._spectra, amplitude, self._first_group, after)


def compute_transport_totals(layout: CellLayout) -> np.ndarray:
    """Return the total less the P1 scattering, and at least a tenth of the total, shape [blend, group]."""
    total = layout.mix_by_blend(lambda material: material.total)
    return np.maximum(total - layout.mix_by_blend(_compute_p1_rate), 0.1 * total)


def _compute_p1_rate(material: Material) -> np.ndarray:
    group_count = material.group_count
    return material.scatter[1].compute_row_sums(group_count) if material.order else np.zeros(group_count)


@kernel
def _compute_upscatter_residual(
    upscatter: np.ndarray, before: np.ndarray, after: np.ndarray, first_group: int, out: np.ndarray
) -> None:
    tile_count, lagged_count, _ = upscatter.shape
    first_before = 0 if before.shape[1] == lagged_count else first_group
    for tile in range(tile_count):
        rate = splat8(0.0)
        for group in range(lagged_count):
            change = load8(after, (tile * after.shape[1] + first_group + group) * LANES)
            change -= load8(before, (tile * before.shape[1] + first_before + group) * LANES)
            rate += change * load8(upscatter, (tile * lagged_count + group) * LANES)
        store(out, tile * LANES, rate)


@kernel
def _add_spectra(spectra: np.ndarray, amplitude: np.ndarray, first_group: int, flux: np.ndarray) -> None:
    tile_count, lagged_count, _ = spectra.shape
    for tile in range(tile_count):
        for group in range(lagged_count):
            index = (tile * flux.shape[1] + first_group + group) * LANES
            error = load8(spectra, (tile * lagged_count + group) * LANES) * load8(amplitude, tile * LANES)
            store(flux, index, load8(flux, index) + error)


class _InfiniteMedium:
    """One source-free cell of each blend of `layout`, without leakage."""

    is_exact = True
    boundary = np.empty((0, 0))

    def __init__(self, layout: CellLayout, group_count: int) -> None:
        self.samples = CellLayout(layout.blends, np.arange(len(layout.blends)), template=layout)
        self.group_pass = GroupPass(self.samples, group_count, np.zeros(1, np.int64))
        total = self.group_pass.cross_sections.total
        removal = np.maximum(total - self.group_pass.cross_sections.self_scatter[:, 0], 1e-6 * total)
        inverse = np.divide(1, removal, out=np.zeros_like(removal), where=removal > 0)
        self.inverse_removal = (
            self.samples.tile_by_blend(inverse.T).transpose(1, 0, 2).reshape(group_count, -1).copy()
        )

    def sweep_groups(self, first: int) -> None:
        no_source, no_tallies = np.empty((0, len(self.inverse_removal), LANES)), Tallies(*[np.empty(0)] * 3)
        self.group_pass.sweep_groups(self, no_source, no_tallies, False, first)

    def solve_groups(
        self, workspace: Workspace, first: int, end: int, tallies: Tallies, compute_tallies: bool
    ) -> None:
        _solve_infinite(workspace, first, end, self.inverse_removal)


@kernel
def _solve_infinite(workspace: Workspace, first: int, end: int, inverse_removal: np.ndarray) -> None:
    for group in range(first, end):
        gather_source(workspace, group)
        for slot in range(inverse_removal.shape[1]):
            workspace.solution[0, slot] = workspace.source[0, slot] * inverse_removal[group, slot]
        commit_solution(workspace, group)


def _compute_error_spectra(layout: CellLayout, group_count: int, first: int) -> np.ndarray:
    """Return xi [blend, lagged group], by power iteration in a source-free infinite medium."""
    medium = _InfiniteMedium(layout, group_count)
    group_pass = medium.group_pass
    flux = group_pass.flux[0, :, first:]
    group_pass.flux.fill(1)
    group_pass.scatter.update(group_pass.flux)
    group_pass.flux[0, :, :first] = 0
    for _ in range(_SPECTRUM_PASS_COUNT):
        medium.sweep_groups(first)
        flux[:] = np.abs(flux) / (np.abs(flux).sum(axis=1, keepdims=True) + 1e-300)
    spectra = medium.samples.gather_cells(flux)
    # A material without upscatter takes the summed spectrum of the others.
    spectra[~spectra.any(axis=1)] = spectra.sum(axis=0) + 1e-30
    return spectra / spectra.sum(axis=1, keepdims=True)
