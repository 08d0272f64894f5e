"""A library over state axes, whose cross sections are multilinear so that interpolation is exact."""

from itertools import product

import numpy as np

from tools.support import state_files
from xsarchive_formats.data.library import CrossSections, Entry, Library

AXES = {"burnup": (0.0, 10.0, 40.0), "void": (-0.2, 0.6)}
TEMPERATURES = (300.0, 900.0)


def make_state(burnup, void, temperature):
    scatter = state_files.SCATTER * (1 - 0.1 * void) * (0.9 - temperature * 1e-5)
    production = state_files.NU_FISSION * (2 - burnup / 50) * (1 + void)
    return CrossSections(state_files.TOTAL * (1 + burnup / 400), scatter, production, state_files.CHI)


def compute_k_infinity(burnup, void, temperature):
    data = make_state(burnup, void, temperature)
    return data.nu_fission @ np.linalg.solve((np.diag(data.total) - data.scatter[0]).T, data.chi)


def make_state_library():
    """Return "fuel", over AXES and TEMPERATURES; "water", over void alone; and "steel", with one state."""
    states = [make_state(*point) for point in product(*AXES.values(), TEMPERATURES)]
    water = [CrossSections(state_files.TOTAL * (1 - v), state_files.SCATTER * (1 - v)) for v in AXES["void"]]
    entries = [
        Entry.from_states("fuel", states, TEMPERATURES, axes=AXES.items()),
        Entry.from_states("water", water, axes=[("void", AXES["void"])]),
        Entry.from_states("steel", [CrossSections(state_files.TOTAL, state_files.SCATTER / 2)]),
    ]
    return Library(2, np.array([2e7, 0.625, 0]), entries)
