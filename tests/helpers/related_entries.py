"""Small synthetic libraries whose entries or states are related."""

import numpy as np

from tools.support.related_libraries import build_blends
from xsarchive_formats.data.library import CrossSections, Entry, Library


def build_nuclides(count=3, group_count=70, seed=0):
    """P1 nuclides with a smooth down-scatter, a noisy band, and fission in all but the first."""
    generator = np.random.default_rng(seed)
    offsets = np.arange(group_count) - np.arange(group_count)[:, None]
    entries = []
    for index in range(count):
        rates, spectrum, absorption, production = generator.uniform(0.5, 2, (4, group_count))
        band = generator.uniform(0.1, 1, offsets.shape) * (offsets >= -index) * (offsets < 4 + index)
        p0 = np.outer(rates, spectrum) * np.exp(-0.1 * offsets) * (offsets > 0) * (index != 1) + band
        scatter = np.stack([p0, 0.4 * p0 - band * generator.random(offsets.shape)])
        chi = spectrum * (np.arange(group_count) < 40)
        fission = np.outer(production, chi / chi.sum()) if index else None
        state = CrossSections(p0.sum(axis=1) + absorption, scatter, fission, None, {"absorption": absorption})
        entries.append(Entry.from_states(f"n{index}", [state]))
    return Library(group_count, None, entries)


def build_mixtures(count, group_count=70, seed=0, absent_fraction=0.0):
    """Mixtures of three nuclides, with densities that span three decades."""
    generator = np.random.default_rng(seed)
    weights = 10 ** generator.uniform(-4, -1, (count, 3)) * (generator.random((count, 3)) >= absent_fraction)
    weights[~weights.any(axis=1), 0] = 0.01
    return build_blends(build_nuclides(3, group_count, seed), ["n0", "n1", "n2"], weights)


def build_grid_entry(name, shape, group_count=4, seed=0):
    """An entry whose values are smooth functions of two axes and of temperature."""
    generator = np.random.default_rng(seed)
    base = np.triu(generator.uniform(0.1, 1, (2, group_count, group_count)), -1)
    slopes = generator.normal(0, 0.01, (3, *base.shape))
    states = []
    for point in np.ndindex(shape):
        scatter = base * np.exp(np.tensordot(np.sqrt(np.add(point, 2)), slopes, 1))
        nu_fission, chi = 0.1 * scatter[0, 0], np.eye(group_count)[0]
        states.append(CrossSections(1.1 * scatter[0].sum(axis=1), scatter, nu_fission, chi))
    axes = [("burnup", range(shape[0])), ("density", range(shape[1]))]
    return Entry.from_states(name, states, 300 + 100 * np.arange(shape[2]), axes=axes)
