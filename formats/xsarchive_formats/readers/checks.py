"""Checks that several readers apply to the data that they have read."""

from collections.abc import Mapping

import numpy as np

from xsarchive_formats.data.balance import NOISE_LIMIT
from xsarchive_formats.readers.contents import ImportLog


def select_finite_extras(extras: Mapping[str, np.ndarray], log: ImportLog) -> dict[str, np.ndarray]:
    """Return the `extras` whose values are all finite, and add a note to `log` for the others."""
    finite = {name: values for name, values in extras.items() if np.isfinite(values).all()}
    log.note_dropped([f"{name} (not finite)" for name in extras if name not in finite])
    return finite


def note_imbalance(imbalance: np.ndarray, log: ImportLog) -> None:
    """Add a note to `log` if any row of `imbalance`, shape (group_count,), is not zero."""
    if imbalance.any():
        cause = "; the library may lack thermal groups" * bool(imbalance[-1] > 0)
        log.add_note(
            f"scattering and absorption miss the total by over {NOISE_LIMIT:.0%} in some groups{cause}. "
            "Those rows are kept as stored, and a solve is refused if they are worth over 100 pcm"
        )
