"""The error in k that a neural archive's stored values cause, and that its check solve shares.

The rounding of absorption and of production is independent between groups, and a neutron's importance is
about 1. With the integrated error A[g] or P[g] of each rate, the source rate S and the production rate F,

    c = v max(1, t / t_0) + DEVIATION_COUNT sqrt(sum_g (A[g] / S)^2 + (P[g] / F)^2).

The first term stands for the transfers: v is the largest error in k on the archive's validation problems, t
the mean error of the transfers, weighted with the removal rate, and t_0 its nominal value.
"""

from collections.abc import Mapping

import numpy as np

from xsarchive_formats.archive.reader import Archive
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.assignment import MaterialAssignment

_PCM = 1e-5
_MIN_ERROR_PCM = 1.0
_MAX_CODING_PCM = 10.0  # above the errors that the default steps cause
_DEVIATION_COUNT = 2.0


def estimate_coding_error(
    archive: Archive,
    assignment: MaterialAssignment,
    volumes: np.ndarray,
    flux: np.ndarray,
    k: float | None,
    source_rate: float,
) -> float:
    """Return the relative error c in k.

    Parameters
    ----------
    archive : Archive
        The neural archive.
    assignment : MaterialAssignment
        The materials of the cells.
    volumes, flux : numpy.ndarray
        The cell volumes [cell], and the converged scalar flux [cell, group].
    k : float or None
        The eigenvalue; None in a fixed-source problem.
    source_rate : float
        The neutrons per second from fission, divided by k in an eigenvalue problem, and from fixed sources.
    """
    validation_error = _PCM * _get_validation_pcm(archive)
    errors, nominal_error = np.zeros((3, archive.groups)), 0.0
    for material, cells, fractions in assignment.get_material_cells():
        neural = material.scatter[0].neural
        if neural is None or neural.stored_errors is None:
            continue
        mixed, _ = neural.stored_errors.compute_errors()
        # The material's own cross sections are self-shielded, and those of `mixed` are not.
        removal = material.total - material.compute_self_scatter()
        cross_sections = np.abs([removal, material.total - material.scatter_rate, material.nu_fission])
        rates = cross_sections * np.abs((volumes[cells] * fractions) @ flux[cells])
        errors += rates * mixed.errors
        nominal_error += rates[0].sum() * mixed.nominal_error
    deviation = np.linalg.norm([errors[1], errors[2] / (k or 1)]) / source_rate
    return float(
        validation_error * max(1, errors[0].sum() / (nominal_error + 1e-300)) + _DEVIATION_COUNT * deviation
    )


def _get_validation_pcm(archive: Archive) -> float:
    """Return v in pcm. A large error is the networks' own as far as the check solves of validation saw it."""
    validation = archive.provenance.get("validation")
    values = (
        {key: value for key, value in validation.items() if isinstance(value, float)}
        if isinstance(validation, dict)
        else {}
    )
    k_pcm = values.get("k_pcm", 0.0)
    unestimated_pcm = max(_MAX_CODING_PCM, values.get("unestimated_k_pcm", k_pcm))
    return max(_MIN_ERROR_PCM, min(k_pcm, unestimated_pcm))


def list_coding_doubts(materials: Mapping[str, Material]) -> list[str]:
    """Return a message for each of the named `materials` whose stored transfers are too coarse for it."""
    return [
        f"in {name}, {neural.stored_errors.doubt}"
        for name, material in materials.items()
        if (neural := material.scatter[0].neural) and neural.stored_errors and neural.stored_errors.doubt
    ]
