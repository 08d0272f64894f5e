"""The "neural" entry codec, of format version 1: explicitly stored transfers and band rates."""

import numpy as np

from xsarchive_formats.codecs.bounded import decode_scatter
from xsarchive_formats.codecs.neural.rates import OPERATORS, read_band_rates
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.source import EntryInfo

# Array-name prefixes of the explicitly stored part of each P0 operator, and of the Legendre moments.
STORED_P0_KEY = {"scatter": "scatter/near", "fission": "fission/negative"}
MOMENTS_KEY = "scatter/moments"


def decode_entry(
    section: StoredSection, info: EntryInfo, group_count: int, state: int, order: int
) -> tuple[tuple[FactoredMatrix, ...], FactoredMatrix | None, dict[str, FactoredMatrix]]:
    """Decode one state of an entry. Parameters are as in `lossless.decode_entry`.

    Returns
    -------
    scatter : tuple of FactoredMatrix
        The explicitly stored part of P0, followed by the complete higher moments.
    fission : FactoredMatrix or None
        The explicitly stored part of the fission matrix.
    band_rates : dict of str to FactoredMatrix
        For each operator, the band rates of the part that a network predicts.
    """
    stored, rates = {}, {}
    for operator in OPERATORS[: 1 + info.fissile]:
        stored[operator] = FactoredMatrix.from_parts(group_count, dtype=np.float32)
        if any(key.startswith(f"{STORED_P0_KEY[operator]}/") for key in section.records):
            stored[operator] = decode_scatter(section, STORED_P0_KEY[operator], group_count, state, 0)[0]
        rates[operator] = read_band_rates(section, operator, info.state_count, group_count, state).to_matrix(
            operator == "scatter"
        )
    moments = decode_scatter(section, MOMENTS_KEY, group_count, state, order)[1:] if order else ()
    return (stored["scatter"], *moments), stored.get("fission"), rates
