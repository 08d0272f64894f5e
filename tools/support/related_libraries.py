"""Seeded libraries of related materials, which hold only their macroscopic matrices."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.data.source import EntryInfo


def blend_states(states: Sequence[CrossSections], weights: np.ndarray, _: int = 0) -> CrossSections:
    """Return the weighted sum of `states`, with a fission matrix and with absorption as the only extra."""
    terms = [(weight, state) for weight, state in zip(weights, states, strict=True) if weight]
    total, scatter, absorption = (
        np.zeros_like(a) for a in (states[0].total, states[0].scatter, states[0].total)
    )
    for weight, state in terms:
        total += weight * state.total
        scatter += weight * state.scatter
        absorption += weight * state.extras["absorption"]
    fission = [w * matrix for w, state in terms if (matrix := state.get_fission_matrix()) is not None]
    return CrossSections(
        total, scatter, sum(fission[1:], fission[0]) if fission else None, None, {"absorption": absorption}
    )


def build_blends(nuclides: Library, names: Sequence[str], weights: np.ndarray) -> Library:
    """Return one material for each row of `weights`, whose columns are the states of the entries `names`."""
    states = [nuclides.read(name, s) for name in names for s in range(nuclides.entries[name].state_count)]
    is_fissile = np.array([state.nu_fission is not None for state in states])
    order = len(states[0].scatter) - 1
    entries = [
        Entry(
            EntryInfo(f"m{index}", (), order, bool(row[is_fissile].any())), partial(blend_states, states, row)
        )
        for index, row in enumerate(weights)
    ]
    return Library(nuclides.groups, nuclides.edges, entries)


def build_random_mixtures(nuclides: Library, count: int, seed: int = 0) -> Library:
    """Mix all `nuclides`, which share their temperatures, at random densities and temperatures.

    Densities are log-uniform from 1e-5 to 0.1 atoms/(b cm). Interpolation is linear in temperature.
    """
    generator, names = np.random.default_rng(seed), list(nuclides.entries)
    nodes = nuclides.entries[names[0]].temperatures
    temperatures = generator.uniform(nodes[0], nodes[-1], count)
    fractions = np.column_stack([np.interp(temperatures, nodes, unit) for unit in np.eye(len(nodes))])
    densities = 10 ** generator.uniform(-5, -1, (count, len(names)))
    return build_blends(nuclides, names, (densities[:, :, None] * fractions[:, None]).reshape(count, -1))


def build_few_group_library(count: int, group_count: int, seed: int = 0) -> Library:
    """Return `count` P1 materials, each an independent 5% perturbation of every value of one material."""
    generator = np.random.default_rng(seed)
    offsets = np.arange(group_count) - np.arange(group_count)[:, None]
    mean_p0 = 0.3 * np.exp(-1.5 * abs(offsets)) * (offsets >= -1)
    chi = np.exp(-np.arange(group_count)) / np.exp(-np.arange(group_count)).sum()
    entries = []
    for index in range(count):
        p0, cosines = mean_p0 * generator.lognormal(0, 0.05, (2, group_count, group_count))
        absorption, nu_fission = 0.02 * generator.lognormal(0, 0.05, (2, group_count))
        state = CrossSections(
            p0.sum(axis=1) + absorption,
            np.stack([p0, 0.3 * cosines]),
            nu_fission,
            chi,
            {"absorption": absorption},
        )
        entries.append(Entry.from_states(f"m{index}", [state]))
    return Library(group_count, None, entries)
