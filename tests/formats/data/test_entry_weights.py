"""Expansion of a composition into weighted states."""

from xsarchive_formats.data.mixing import compute_entry_weights
from xsarchive_formats.data.source import EntryInfo


def test_weights_are_density_times_interpolation_weight_and_zero_densities_are_omitted():
    entries = {
        "U238": EntryInfo("U238", (599.0, 600.0, 1200.0), 0, False),
        "H1": EntryInfo("H1", (), 0, False),
        "O16": EntryInfo("O16", (300.0,), 0, False),  # 750 K is out of range, but its density is zero
    }
    weights = compute_entry_weights(entries, {"H1": 3, "O16": 0, "U238": 2}, 750)
    assert weights == [("H1", 0, 3.0), ("U238", 1, 1.5), ("U238", 2, 0.5)]
