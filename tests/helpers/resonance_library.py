"""A two-group library with one resonant group, as a self-shielding table and as explicit subgroups.

Every neutron that enters group 0 is spread over its subgroups by their widths, which is the narrow-resonance
approximation. A solve on the subgroups is therefore the exact answer that self-shielding approximates.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.library import CrossSections, Entry, Library

SIGMA_ZEROS = (1e10, 1e4, 1e3, 1e2, 10, 1, 0.1)
_EDGES = np.array([0, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 400])  # half-widths from the resonance
WIDTHS = np.diff(_EDGES) / _EDGES[-1]
_PROFILE = np.diff(np.arctan(_EDGES)) / np.diff(_EDGES)


class Nuclide(NamedTuple):
    """Cross sections in barns. The first three are by subgroup of group 0; the last two are of group 1."""

    scatter: np.ndarray | float
    absorption: np.ndarray | float
    nu_fission: np.ndarray | float = 0.0
    mean_cosine: float = 0.0
    removal: float = 0.0  # the fraction of scattering that goes to group 1
    thermal_absorption: float = 0.3
    thermal_nu_fission: float = 0.0


NUCLIDES = {
    "absorber": Nuclide(10 + 300 * _PROFILE, 3000 * _PROFILE, thermal_absorption=8, thermal_nu_fission=14),
    "moderator": Nuclide(20.0, 0.0, removal=0.2),
    "iron": Nuclide(np.array([20, 20, 20, 12, 12, 8, 8, 6, 0.6, 4.0]), 0.004, mean_cosine=0.25),
    "fuel": Nuclide(5.0, 1.5, 3.3),
}


def _build_state(nuclide, scatter, absorption, nu_fission, total, spectrum):
    """`scatter` is [l, from] and `spectrum` is [to], over the groups that represent group 0."""
    size = len(spectrum) + 1
    matrices = np.zeros((4, size, size))
    for moment in range(2):
        matrices[moment, :-1, :-1] = np.outer(scatter[moment], spectrum) * (1 - nuclide.removal)
    matrices[1] *= nuclide.mean_cosine
    matrices[0, :, -1] = [*scatter[0] * nuclide.removal, 10]
    production = np.append(nu_fission, nuclide.thermal_nu_fission)
    return CrossSections(
        np.append(total, 10 + nuclide.thermal_absorption),
        matrices,
        *((production, np.append(spectrum, 0)) if production.any() else (None, None)),
        {"absorption": np.append(absorption, nuclide.thermal_absorption)},
    )


def _get_subgroups(nuclide):
    scatter, absorption, nu_fission = (values + 0 * WIDTHS for values in nuclide[:3])
    return scatter, absorption, nu_fission, scatter + absorption


def average_subgroups(name, sigma_zero, flux_moment=0):
    """Return scattering, absorption, nu-fission and total in barns, with the narrow-resonance flux."""
    subgroups = _get_subgroups(NUCLIDES[name])
    flux = WIDTHS / (subgroups[-1] + sigma_zero) ** (flux_moment + 1)
    return np.array(subgroups) @ flux / flux.sum()


def build_subgroup_library():
    entries = []
    for name, nuclide in NUCLIDES.items():
        scatter, *others = _get_subgroups(nuclide)
        entries.append(Entry.from_states(name, [_build_state(nuclide, [scatter, scatter], *others, WIDTHS)]))
    return Library(len(WIDTHS) + 1, None, entries)


def build_table_library(sigma_zeros=SIGMA_ZEROS):
    entries = []
    for name, nuclide in NUCLIDES.items():
        columns, totals = [], []
        for sigma_zero in sigma_zeros:
            averages = np.array([average_subgroups(name, sigma_zero, moment) for moment in range(2)])
            columns.append(_build_state(nuclide, averages[:, :1], *averages[0, 1:], np.ones(1)))
            totals.append([[total, columns[-1].total[1]] for total in averages[:, 3]])
        if np.ndim(nuclide.scatter):
            data = CrossSections.from_columns(columns, np.array(totals))
            entries.append(Entry.from_states(name, [data], sigma_zeros=sigma_zeros))
        else:
            entries.append(Entry.from_states(name, columns[:1]))
    return Library(2, np.array([2e7, 1, 1e-5]), entries)
