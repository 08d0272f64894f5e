"""The optional features of the .djx format that this release reads.

A section lists in `requires` each feature without which a reader would decode it wrongly or incompletely.
"""

FEATURES: frozenset[str] = frozenset(
    {
        "identity-transform",
        "normalised-entries",
        "packed-extras",
        "shared-sections",
        "shielding-tables",
        "state-axes",
    }
)
