"""The worth of the scattering rows that miss their neutron balance by more than noise.

The imbalance d[g] of `xsarchive_formats.data.balance` acts as an absorption that the library does not have.
Its worth is the change in k when the problem is solved again with

    sigma_t[g] <- sigma_t[g] - d[g]

which leaves those neutrons in their group. For a fixed source it is the relative change in the total flux.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Concatenate, ParamSpec

import numpy as np

from xsarchive_formats.data.balance import IMBALANCE_EXTRA, NOISE_LIMIT, compute_imbalance
from xsarchive_formats.data.mixing import compute_entry_weights
from xsarchive_formats.data.source import EntryOperators
from xsarchive_formats.errors import ConvergenceError, InputError, UntrustedError
from xsarchive_formats.support.formatting import format_names
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.result import Result

WORTH_LIMIT = 1e-3  # 100 pcm
_MAX_IMPORTANCE = 10  # bounds the worth of a lost neutron, relative to that of a source neutron
_Options = ParamSpec("_Options")
_logger = logging.getLogger("xsarchive")


def _compute_entry_imbalance(entry: EntryOperators) -> np.ndarray:
    row_sums = entry.scatter[0].compute_row_sums() + entry.compute_learned_sums("scatter")
    return compute_imbalance(entry.total, row_sums, entry.extras)


class _BalancedStore(Store):
    """A view of a store whose totals are corrected for the imbalance."""

    def __init__(self, store: Store) -> None:
        vars(self).update(vars(store))  # shares the decoded entries

    def load_operators(self, name: str, state: int, order: int) -> EntryOperators:
        entry = super().load_operators(name, state, order)
        imbalance = _compute_entry_imbalance(entry)
        return replace(entry, total=(entry.total - imbalance).clip(0)) if imbalance.any() else entry


def _bound_lost_neutrons(store: Store, problem: Problem, result: Result) -> dict[str, np.ndarray]:
    """Return an upper bound on each unbalanced entry's misplaced neutrons per second, by group."""
    rates: dict[str, np.ndarray] = {}
    for material in problem.geometry.materials:
        mixture = problem.get_mixture(material)
        flux = result.region_flux[[name == material for name in result.region_names]]
        flux_bound = abs(flux).max(axis=0, initial=0) * result.volumes.sum()
        for name, state, weight in compute_entry_weights(
            store.source.entries, mixture.composition, mixture.temperature, mixture.state
        ):
            if (imbalance := _compute_entry_imbalance(store.load_operators(name, state, 0))).any():
                rates[name] = rates.get(name, 0) + weight * abs(imbalance) * flux_bound
    return rates


def _integrate_flux(result: Result) -> float:
    return float((result.flux.sum(axis=-1) * result.volumes).sum())


def check_row_balance(
    solve: Callable[Concatenate[Store, Problem, _Options], Result],
) -> Callable[Concatenate[Store, Problem, _Options], Result]:
    """Decorate a solver so that it refuses a result whose unbalanced rows are worth over `WORTH_LIMIT`.

    The decorated function raises `UntrustedError` or, given `allow_untrusted=True`, marks its result.
    """

    solve_with_options: Callable[..., Result] = solve

    @wraps(solve)
    def solve_and_check(
        store: Store, problem: Problem, /, *args: _Options.args, **options: _Options.kwargs
    ) -> Result:
        result = solve(store, problem, *args, **options)
        rates = _bound_lost_neutrons(store, problem, result)
        lost = sum(rates.values(), np.zeros(store.groups))
        # In an eigenvalue problem, the balance has 1 / k source neutrons for each fission neutron.
        produced = (result.balance["absorption"] + result.balance["leakage"]) * (result.k or 1.0)
        scale = 1.0 if result.k is None else max(result.k, result.k**2)
        if _MAX_IMPORTANCE * scale * lost.sum() <= WORTH_LIMIT * abs(produced):
            return result
        _logger.info(
            "solving again to measure the worth of the unbalanced rows of %s", format_names(list(rates))
        )
        try:
            balanced = solve_with_options(
                _BalancedStore(store), problem, start=result, estimate_error=False, allow_untrusted=True
            )
        except (ConvergenceError, InputError):
            effect = "the problem has no solution once they are balanced"
        else:
            if result.k is not None and balanced.k is not None:
                worth, quantity = abs(balanced.k - result.k), "k"
            else:
                worth, quantity = abs(_integrate_flux(balanced) / _integrate_flux(result) - 1), "the flux"
            if worth <= WORTH_LIMIT:
                return result
            effect = f"they are worth {1e5 * worth:,.0f} pcm in {quantity} (limit {1e5 * WORTH_LIMIT:.0f})"
        reason = _describe_imbalance(store, rates, int(lost.argmax()), effect)
        if not options.get("allow_untrusted"):
            raise UntrustedError(reason)
        return replace(result, trusted=False, doubts=(*result.doubts, reason))

    return solve_and_check


def _describe_imbalance(store: Store, rates: dict[str, np.ndarray], group: int, effect: str) -> str:
    names = sorted(rates, key=lambda name: -rates[name].sum())
    stored = store.load_operators(names[0], 0, 0).extras.get(IMBALANCE_EXTRA)
    if stored is not None and stored[group] < 0:
        cause = (
            "More neutrons scatter than collide: if the matrix counts (n,2n) neutrons and has no "
            "multiplicity, read the file with --scatter-normalisation stored"
        )
    else:
        cutoff = "" if store.edges is None else f" (the groups stop at {store.edges[-1]:g} eV)"
        cause = (
            "Those neutrons neither scatter nor are absorbed: "
            f"the library lacks thermal groups{cutoff}, or some of its transfers"
        )
    return (
        f"scattering rows of {format_names(names)} miss their balance with the total and absorption by over "
        f"{NOISE_LIMIT:.0%}, mainly in group {group} (counted from 0), and {effect}. {cause}"
    )
