"""The quantisation errors of a mixture from a neural archive, which no check of its networks can see.

Entries are rounded independently. With the density N, a cross section sigma and its relative error e,

    error[g] = sqrt(sum over entries of (N sigma[g] e[g])^2) / sum over entries of N sigma[g].

An entry that was a trace in training has coarse transfers, so the error is large where it dominates.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from xsarchive_formats.data.source import CodingErrors, EntryOperators

TRANSFER_ERROR_LIMIT = 0.05  # of a group's removal cross section


class MixtureCodingErrors:
    """Mixes the errors of a material on first use.

    Parameters
    ----------
    list_parts : Callable
        Returns the entry's name, the weight and the operators of each stored state of the mixture.
    """

    def __init__(self, list_parts: Callable[[], Iterable[tuple[str, float, EntryOperators]]]) -> None:
        self._list_parts = list_parts

    def compute_errors(self) -> tuple[CodingErrors, list[str]]:
        """Return the errors, and for each group the entry with the largest error in its transfers."""
        rates: dict[str, np.ndarray] = {}
        errors: dict[str, np.ndarray] = {}
        nominal_error = 0.0
        for name, weight, entry in self._list_parts():
            coding = get_coding_errors(entry)
            rates[name] = rates.get(name, 0) + weight * coding.rates
            errors[name] = errors.get(name, 0) + weight * coding.rates * coding.errors
            nominal_error = max(nominal_error, coding.nominal_error)
        names, by_entry = list(errors), np.abs(list(errors.values()))
        total_rates = np.abs(list(rates.values())).sum(axis=0)
        relative = np.linalg.norm(by_entry / np.maximum(total_rates, 1e-300), axis=0)
        worst_names = [names[index] for index in by_entry[:, 0].argmax(axis=0)]
        return CodingErrors(total_rates, relative, nominal_error), worst_names

    @cached_property
    def doubt(self) -> str | None:
        """Why the stored transfers are too coarse for this mixture; None if they are not."""
        mixed, worst_names = self.compute_errors()
        group = int(mixed.errors[0].argmax())
        if mixed.errors[0, group] <= TRANSFER_ERROR_LIMIT:
            return None
        return (
            f"the stored transfers from group {group}, counted from 0, have an error of "
            f"{mixed.errors[0, group]:.0%}, above the limit of {TRANSFER_ERROR_LIMIT:.0%}, because "
            f"{worst_names[group]} has a larger share of this material than of any in training"
        )


def get_coding_errors(entry: EntryOperators) -> CodingErrors:
    """Return the errors of `entry`. Those of any codec but "normalised" are negligible, and given as 0."""
    if entry.coding_errors is not None:
        return entry.coding_errors
    scatter = entry.scatter[0]
    row_sums = scatter.compute_row_sums() + entry.compute_learned_sums("scatter")
    production = entry.compute_learned_sums("fission") + (
        entry.fission.compute_row_sums() if entry.fission else 0
    )
    rates = np.abs([entry.total - scatter.compute_sparse_diagonal(), entry.total - row_sums, production])
    return CodingErrors(rates, np.zeros(rates.shape), 0.0)
