"""Synthetic self-shielding tables, with their dense columns as the reference."""

import numpy as np

from helpers.matrix_libraries import add_noise, make_moderator
from xsarchive_formats.data.library import CrossSections, Entry, Library

SIGMA_ZEROS = (1e10, 1e3, 30.0, 1.0)


def make_column(group_count, temperature, sigma_zero, order=2, fission="matrix"):
    """Return one column, and the totals of its three flux moments, for narrow resonances of random strength.

    Only elements next to the diagonal are shielded, as in a heavy nuclide. `fission` is
    "matrix", "vector" or None.
    """
    base, rng = make_moderator(group_count, temperature, order), np.random.default_rng(1)
    strengths = 10 ** rng.uniform(-1, 3, group_count) * np.sqrt(300 / temperature)
    factors = (1 + strengths / sigma_zero) ** -0.5
    distances = np.arange(group_count) - np.arange(group_count)[:, None]
    exponents = np.where((distances >= 0) & (distances < 3), 0.3 + 0.2 * distances, 0)
    scatter = np.array(
        [m * factors[:, None] ** (exponents * (1 + 0.1 * i)) for i, m in enumerate(base.scatter)]
    )
    extras = {
        "capture": 0.01 * np.sqrt(strengths) * factors,
        "inverse_velocity": np.geomspace(1e-9, 1e-5, group_count),
    }
    nu_fission = chi = None
    if fission:
        nu_fission = base.nu_fission * factors[:, None] ** 0.8
        nu_fission[0, -1] *= factors[0] ** 0.1
        extras["fission"] = nu_fission.sum(axis=1) / 2.4
        extras["delayed_nu_fission"] = np.outer([0.002, 0.011], extras["fission"])
    if fission == "vector":
        nu_fission, chi = nu_fission.sum(axis=1), base.nu_fission[0] / 0.3
    extras["absorption"] = extras["capture"] + extras.get("fission", 0)
    total = scatter[0].sum(axis=1) + extras["absorption"]
    return CrossSections(total, scatter, nu_fission, chi, extras), [
        total * factors ** (0.2 * k) for k in range(3)
    ]


def make_columns(group_count, temperatures, sigma_zeros=SIGMA_ZEROS, seed=0, noise=None, **options):
    """Return [state][column] of `make_column`. `noise` is options of `add_noise` for the later columns."""
    states = []
    for index, temperature in enumerate(temperatures):
        states.append([make_column(group_count, temperature, each, **options) for each in sigma_zeros])
        for z, (column, totals) in list(enumerate(states[-1]))[1:] if noise else ():
            states[-1][z] = add_noise(column, [seed, index, z], **noise), totals
    return states


def make_shielded_library(temperatures, sigma_zeros=SIGMA_ZEROS, **entries):
    """Return a library of entries given by name, each as the result of `make_columns`."""
    library_entries = []
    for name, states in entries.items():
        pairs = [zip(*columns, strict=True) for columns in states]
        tables = [CrossSections.from_columns(columns, np.array(totals)) for columns, totals in pairs]
        library_entries.append(Entry.from_states(name, tables, temperatures, sigma_zeros))
    group_count = len(tables[0].total)
    return Library(group_count, np.geomspace(2e7, 1e-2, group_count + 1), library_entries)
