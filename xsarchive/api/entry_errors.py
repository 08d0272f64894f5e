"""The comparison of one state of two entries, for `verify` and `diff`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.codecs.neural.normalised_errors import measure_normalised_errors
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.matrix_errors import (
    FLOAT32_ROUNDING,
    Deviation,
    MatrixErrors,
    iterate_matrix_deviations,
)
from xsarchive_formats.data.shielding import MatrixTable
from xsarchive_formats.data.source import EntryOperators

BAND_RATE_ROUNDING = 3 * FLOAT32_ROUNDING  # a neural archive's row sums add several rounded rates


class ReactionDeviation(NamedTuple):
    """The deviation of one array. `column` indexes the sigma-zeros of the reference."""

    reaction: str
    column: int
    is_shielded: bool  # whether the array is part of a self-shielding table
    deviation: Deviation


def expand_operators(stored: EntryOperators) -> CrossSections:
    """Return `stored` as dense matrices. Where a network predicts the spectrum, a band has its mean."""
    matrices = {"scatter": np.stack([moment.to_dense() for moment in stored.scatter])}
    if stored.fission is not None or "fission" in stored.band_rates:
        matrices["fission"] = (stored.fission or FactoredMatrix.from_parts(len(stored.total))).to_dense()[
            None
        ]
    shielding = stored.shielding
    for operator, rates in stored.band_rates.items():
        learned = np.zeros(matrices[operator].shape)
        learned[0] = compute_band_means(rates)
        if shielding and (table := getattr(shielding, operator)):  # a table applies to the stored part alone
            columns = [
                table.expand_column(matrices[operator], z) + learned for z in range(len(shielding.total))
            ]
            changes: dict[str, Any] = {operator: MatrixTable.from_columns(columns)}
            shielding = replace(shielding, **changes)
        matrices[operator] += learned
    fission = matrices["fission"][0] if "fission" in matrices else None
    return CrossSections(stored.total, matrices["scatter"], fission, None, stored.extras, shielding)


def compute_band_means(rates: FactoredMatrix) -> np.ndarray:
    """Return the [from, to] matrix that divides each of the band `rates` equally among its groups."""
    means = np.zeros((rates.group_count, rates.group_count))
    for first_from, first_to, incoming, bands in rates.iterate_blocks():
        block = incoming.T @ (bands / bands.sum(axis=1, keepdims=True, dtype=np.float64))
        means[first_from:, first_to:][: len(block), : block.shape[1]] += block
    return means


def format_moment_name(moment: int) -> str:
    """Return the reaction name of the scattering moment `moment`: "scatter", "scatter_p1" and so on."""
    return f"scatter_p{moment}" if moment else "scatter"


def iterate_state_deviations(
    reference: CrossSections,
    other: CrossSections,
    column_pairs: Sequence[tuple[int, int]],
    neural_operators: Collection[str] = (),
) -> Iterator[ReactionDeviation]:
    """Compare every array that both states have, one at a time.

    Parameters
    ----------
    reference, other : CrossSections
    column_pairs : sequence of (int, int)
        The indices of the same sigma-zero in each. An entry without a table has only column 0.
    neural_operators : collection of str
        "scatter" or "fission", if only the row sums of that P0 matrix are stored.
    """
    reference, other = (
        replace(data, nu_fission=data.get_fission_matrix(), chi=None) for data in (reference, other)
    )
    for column, other_column in column_pairs:
        is_shielded = bool(column or other_column)
        for reaction, deviation in _iterate_column_deviations(
            reference.select_column(column), other.select_column(other_column), neural_operators
        ):
            yield ReactionDeviation(reaction, column, is_shielded, deviation)
        if reference.shielding and other.shielding:
            totals = zip(reference.shielding.total[column], other.shielding.total[other_column], strict=False)
            for moment, pair in list(enumerate(totals))[1:]:
                yield ReactionDeviation(f"total_p{moment}", column, True, _compare_vectors("totals", *pair))


def _iterate_column_deviations(
    reference: CrossSections, other: CrossSections, neural_operators: Collection[str]
) -> Iterator[tuple[str, Deviation]]:
    yield "total", _compare_vectors("totals", reference.total, other.total)
    matrices = {"scatter": (reference.scatter, other.scatter)}
    if reference.nu_fission is not None and other.nu_fission is not None:
        matrices["fission"] = (reference.nu_fission[None], other.nu_fission[None])
    for operator, pair in matrices.items():
        for deviation in iterate_matrix_deviations(*pair, diagonal=operator == "scatter"):
            if operator not in neural_operators or deviation.kind in ("moments", "row_sums"):
                yield (
                    "nu_fission" if operator == "fission" else format_moment_name(deviation.moment),
                    deviation,
                )
    yield from _compare_extras(reference, other)


def _compare_extras(
    reference: CrossSections, other: CrossSections | EntryOperators
) -> Iterator[tuple[str, Deviation]]:
    for name, array in reference.extras.items():
        if name in other.extras:
            yield name, _compare_vectors("extras", array, other.extras[name])


def _compare_vectors(kind: str, reference: np.ndarray, other: np.ndarray) -> Deviation:
    """Return the deviation of `other`; an infinite one if the shapes differ."""
    difference = other - reference if reference.shape == other.shape else np.full(reference.shape, np.inf)
    return Deviation(kind, *np.atleast_1d(reference, difference, abs(reference)))


def measure_state_errors(
    reference: CrossSections, stored: EntryOperators
) -> tuple[MatrixErrors, dict[str, float]]:
    """Compare one state of an entry, at every sigma-zero that both tabulate.

    Parameters
    ----------
    reference : CrossSections
    stored : EntryOperators
        With all its Legendre moments.

    Returns
    -------
    errors : MatrixErrors
    extra_errors : dict of str to float
        The relative error of each extra that both have, in column 0; infinity if its shapes differ.
    """
    extra_errors = {
        name: deviation.compute_max_error() for name, deviation in _compare_extras(reference, stored)
    }
    if stored.coding_errors is not None:
        max_extra_error = max(extra_errors.values(), default=0.0)
        return measure_normalised_errors(reference, stored)._replace(extras=max_extra_error), extra_errors
    errors, column_count = MatrixErrors()._asdict(), 1
    if reference.shielding and stored.shielding:
        if reference.shielding.total.shape == stored.shielding.total.shape:
            column_count = stored.shielding.column_count
        else:
            errors["shielded_vectors"] = np.inf
    column_pairs = [(column, column) for column in range(column_count)]
    for _, _, is_shielded, deviation in iterate_state_deviations(
        reference, expand_operators(stored), column_pairs, stored.band_rates
    ):
        kind = "shielded_vectors" if is_shielded and not deviation.is_matrix else deviation.kind
        errors[kind] = max(errors[kind], deviation.compute_max_error())
    return MatrixErrors(**errors), extra_errors
