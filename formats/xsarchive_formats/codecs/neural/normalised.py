"""The "normalised" entry codec of neural archives: coarse spectra, scaled to accurate row sums.

With the decoded elements E of a part and its row sums s from the vector stream,

    M[g', g] = s[g'] E[g', g] / sum_g E[g', g].

The diagonal is a vector too, and the total is the scattering row sum plus a remainder, which is the
absorption that a solver sees. An error in a transfer therefore changes only where removed neutrons arrive.
"""

import numpy as np

from xsarchive_formats.codecs.bounded import decode_scatter, get_stream_key
from xsarchive_formats.codecs.neural.rates import OPERATORS, has_rates, normalise_rows, read_band_rates
from xsarchive_formats.codecs.neural.vector_stream import (
    SUM_NAMES,
    VectorStream,
    read_family_counts,
    read_vector_stream,
)
from xsarchive_formats.codecs.vectors import decode_extras
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.source import CodingErrors, EntryInfo, EntryOperators
from xsarchive_formats.errors import InputError

FEATURE = "normalised-entries"

_REMAINDER_FLOOR = 2.0**-8  # of the scattering cross section; below it, the remainder's lattice is linear
_MIN_REMAINDER_UNIT = 1e-30


def compute_remainder_unit(positive_sums: np.ndarray) -> np.ndarray:
    """Return u in `remainder = u sinh(asinh(absorption / u) + value)`, for the scattering `positive_sums`."""
    return _REMAINDER_FLOOR * positive_sums + _MIN_REMAINDER_UNIT


def decode_operators(
    section: StoredSection, info: EntryInfo, group_count: int, state: int, order: int
) -> EntryOperators:
    """Decode one state without its self-shielding table. Parameters are as in `lossless.decode_entry`."""
    vectors = read_vector_stream(section, info.state_count, group_count)
    extras, step_by_name, start = decode_extras(section, info, group_count, state), {}, 0
    for name, count in read_family_counts(section).items():
        extras[name] = np.array(
            vectors.rows[state, start : start + count] if count else vectors.rows[state, start]
        )
        step_by_name[name] = float(vectors.steps[start])
        start += max(1, count)
    if vectors.rows[state, -len(SUM_NAMES) :].min() < 0:
        raise InputError("a row sum is negative")
    # Overflow in a damaged stream gives a non-finite value, which is rejected below or by FactoredMatrix.
    with np.errstate(all="ignore"):
        scatter = _decode_parts(section, info, vectors, "scatter", state, order)
        learned_sums = vectors.get_sums(state, "scaling/scatter")
        positive_diagonal = vectors.get_sums(state, "scatter/diagonal")
        positive_sums = positive_diagonal + vectors.get_sums(state, "scatter/near") + learned_sums
        scatter[0].append(_build_diagonal(positive_diagonal))
        for parts, means in zip(scatter[1:], vectors.linear_values[state, 1:], strict=False):
            shortfall = means * positive_sums - sum(part.compute_row_sums() for part in parts)
            parts.append(_build_diagonal(shortfall * (positive_sums > 0)))
        matrices = tuple(_add_matrices(parts, group_count) for parts in scatter)
        unit = compute_remainder_unit(positive_sums)
        absorption = extras["absorption"] if read_family_counts(section).get("absorption") == 0 else 0.0
        remainder = unit * np.sinh(np.arcsinh(absorption / unit) + vectors.linear_values[state, 0])
        row_sums = matrices[0].compute_row_sums() + learned_sums
        fission = None
        if info.fissile:
            fission = _add_matrices(
                _decode_parts(section, info, vectors, "fission", state, 0)[0], group_count
            )
    if not np.isfinite(remainder).all():
        raise InputError("its total is not finite")
    band_rates = {
        operator: read_band_rates(section, operator, info.state_count, group_count, state).to_matrix(
            operator == "scatter"
        )
        for operator in OPERATORS[: 1 + info.fissile]
        if has_rates(section, operator)
    }
    nominal_error = section.meta.get("nominal_error")
    if type(nominal_error) is not float or not 0 < nominal_error < 1:
        raise InputError("its nominal_error is not a number between 0 and 1")
    diagonal = matrices[0].compute_sparse_diagonal()
    production = vectors.get_sums(state, "fission/near") + vectors.get_sums(state, "scaling/fission")
    steps = [step_by_name.get("absorption", vectors.remainder_step), vectors.steps[-1]]
    errors = CodingErrors(
        np.array([abs(remainder) + abs(row_sums - diagonal), abs(remainder), production]),
        np.vstack([vectors.transfer_errors, np.outer(steps, np.ones(group_count)) / np.sqrt(12)]),
        nominal_error,
    )
    return EntryOperators(remainder + row_sums, matrices, fission, extras, band_rates, coding_errors=errors)


def _decode_parts(
    section: StoredSection, info: EntryInfo, vectors: VectorStream, operator: str, state: int, order: int
) -> list[list[FactoredMatrix]]:
    """Return the stored parts of each Legendre moment of `operator`."""
    parts: list[list[FactoredMatrix]] = [[] for _ in range(order + 1)]
    for name in ("near", "peaks", "negative", "far")[: 3 + (order > 0)]:
        key = f"{operator}/{name}"
        if get_stream_key(key, state) not in section:
            continue
        moments = decode_scatter(section, key, vectors.rows.shape[2], state, order, info.state_count)
        if name in ("near", "peaks"):
            factors = normalise_rows(
                moments[0].compute_row_sums(), vectors.get_sums(state, f"{operator}/near")
            )
            moments = tuple(matrix.scale_rows(factors) for matrix in moments)
        elif name == "far":
            moments = tuple(
                matrix.scale_rows(vectors.get_sums(state, "scaling/scatter")) for matrix in moments
            )
        for moment in range(name == "far", order + 1):
            parts[moment].append(moments[moment])
    return parts


def _build_diagonal(values: np.ndarray) -> FactoredMatrix:
    (groups,) = np.nonzero(values)
    return FactoredMatrix.from_parts(len(values), groups, groups, values[groups])


def _add_matrices(parts: list[FactoredMatrix], group_count: int) -> FactoredMatrix:
    """Return the sum of `parts` in float32, with one sparse element for each position."""
    positions = [part.get_sinks() * group_count + part.sources for part in parts]
    unique, inverse = np.unique(np.concatenate([np.empty(0, np.int64), *positions]), return_inverse=True)
    values = np.bincount(inverse, np.concatenate([np.empty(0), *(part.values for part in parts)]))
    blocks = [block for part in parts for block in part.iterate_blocks()]
    sinks, sources = np.divmod(unique, group_count)
    return FactoredMatrix.from_parts(group_count, sources, sinks, values, blocks, np.float32)
