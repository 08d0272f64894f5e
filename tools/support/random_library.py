"""A small seeded library, for fuzzing and tests."""

import numpy as np

from xsarchive_formats.data.library import Library


def make_random_library(seed: int = 0, groups: int = 6, order: int = 1, upscatter: int = 2) -> Library:
    """Build a library with asymmetric matrices: "fuel" (with a full fission matrix) and "water".

    Parameters
    ----------
    seed : int
        Seed of the values.
    groups : int
        Number of energy groups, as in `Library.groups`.
    order : int
        Highest Legendre moment.
    upscatter : int
        Number of lowest-energy groups with upscattering.
    """
    rng = np.random.default_rng(seed)
    total = rng.uniform(0.5, 1.5, (2, groups))
    allowed = np.triu(np.ones((groups, groups), bool))
    allowed[groups - min(upscatter, groups) :, groups - min(upscatter, groups) :] = True
    p0 = rng.uniform(0.1, 1, (2, groups, groups)) * allowed + 2 * np.eye(groups)
    p0 *= (total * [[0.7], [0.95]] / p0.sum(axis=2))[..., None]
    scatter = np.stack(
        [p0 * rng.uniform(-0.2, 0.5, p0.shape) ** moment for moment in range(order + 1)], axis=1
    )
    nu_fission = np.zeros((2, groups, groups))
    spectra = rng.uniform(0.5, 1, (groups, groups)) * np.exp(-4 * np.arange(groups) / groups)
    nu_fission[0] = 0.4 * total[0, :, None] * spectra / spectra.sum(axis=1, keepdims=True)
    return Library.from_arrays(
        ["fuel", "water"], total, scatter, np.geomspace(2e7, 1e-3, groups + 1), nu_fission
    )
