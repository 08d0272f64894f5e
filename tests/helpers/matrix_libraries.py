"""Synthetic libraries for codec tests, with realistic structure or with deliberate edge cases."""

from dataclasses import replace

import numpy as np

from xsarchive_formats.data.library import CrossSections, Entry, Library


def make_moderator(group_count, temperature=300.0, order=3, fissile=True):
    """Hydrogen-like slowing down on an uneven grid, a thermal kernel, a threshold, and a fission matrix."""
    rng = np.random.default_rng(group_count)
    widths = rng.uniform(0.5, 1.5, group_count) * 20 / group_count
    energy = 2e7 * np.exp(-np.cumsum(widths))
    ratio = energy / energy[:, None]
    p0 = np.triu(ratio * widths) * (4 + np.log1p(1e4 / energy))[:, None]
    p0 *= 1 + 0.3 * np.cos(np.log(ratio) / 3)
    p0[ratio < 1e-7] = 0
    thermal = slice(group_count - group_count // 4, group_count)
    spread = np.log(ratio[thermal, thermal]) ** 2 * 300 / temperature
    p0[thermal, thermal] = np.exp(-spread) * widths[thermal] * (spread < 12)
    p0[rng.random(p0.shape) < 0.01] *= 1.02
    cosine = np.sqrt(np.minimum(ratio, 1 / ratio))
    scatter = np.stack(
        [p0 * np.polynomial.legendre.Legendre.basis(moment)(cosine) for moment in range(order + 1)]
    )
    total = 1.05 * p0.sum(axis=1) + 0.2
    chi = widths * energy**1.5 * np.exp(-energy / (1.3e6 + 0.02 * energy[:, None]))
    fission = 0.3 * chi / chi.sum(axis=1, keepdims=True) if fissile else None
    return CrossSections(total, scatter, fission, extras={"absorption": total - p0.sum(axis=1)})


def add_noise(state, seed, noise=0.0, zeros=0.0, negative=0.0, decades=0.0):
    """Return `state` with log-normal noise, zeroed elements, sign changes and rows scaled over `decades`."""
    rng = np.random.default_rng(seed)
    row_scales = 10 ** rng.uniform(-decades, 0, (len(state.total), 1))

    def perturb_matrix(matrix):
        signs = np.where(rng.random(matrix.shape) < negative, -1, 1) * (rng.random(matrix.shape) >= zeros)
        return matrix * row_scales * signs * np.exp(noise * rng.standard_normal(matrix.shape))

    fission = None if state.nu_fission is None else perturb_matrix(state.nu_fission)
    return replace(state, scatter=perturb_matrix(state.scatter), nu_fission=fission)


def make_library(temperatures=(), **entries):
    """A library of entries given by name, each as a list of states."""
    group_count = len(next(iter(entries.values()))[0].total)
    library_entries = [
        Entry.from_states(name, states, temperatures[: len(states)]) for name, states in entries.items()
    ]
    return Library(group_count, np.geomspace(2e7, 1e-2, group_count + 1), library_entries)


def make_full_feature_library(group_count=70):
    """Build a library that uses blocks, corrections, exact elements, fission vectors and extras."""
    temperatures = (300.0, 600.0, 900.0)
    fuel = [make_moderator(group_count, temperature) for temperature in temperatures]
    fuel[1] = replace(fuel[1], extras={**fuel[1].extras, "fission": fuel[1].total / 9})
    for index, state in enumerate(fuel):
        state.scatter[:, 3 + 4 * index :: 16, 30:] = state.scatter[:, :32, 40:41] = 0
        state.scatter[0, 2, 9 + index] *= -1
        state.scatter[0, 22, 44 + index :: 9] *= 1.004
        state.scatter[1, 30, 5] = 1e-3
    matrix_state = make_moderator(group_count, order=1)
    vector_state = replace(
        matrix_state, nu_fission=matrix_state.nu_fission.sum(axis=1), chi=matrix_state.nu_fission[-1] / 0.3
    )
    return make_library(temperatures, fuel=fuel, vector=[vector_state])
