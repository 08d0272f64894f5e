"""One state of an entry with a self-shielding table, as shared matrices and per-group factors.

With the weight w_z[g] of column z for the incoming group g, moment l of the scattering matrix is

    S_l[g, h] = (sum_z w_z[g] f_z[g]) S_l,base[g, h] + sum_z w_z[g] R_l,z[g, h]

where f_z are the table's row factors and R_l,z its sparse residuals. Fission rows are scaled to the
interpolated production, and keep the spectrum of column 0. Two corrections are part of f and R.

1. Balance. A tape shields its total but not its inelastic matrices, which would create neutrons. The change
   of (total - absorption - row sum) from column 0 is returned to scattering.
2. Consistent P. A solver has one total, so sigma_t,0 - sigma_t,l is added to the diagonal of moment l. With
   X_l = sigma_t,l + sigma_0, the narrow-resonance flux gives the moment that tapes omit, and corrects the P1
   scattering source s, whose current is weighted like the scalar flux:

       X_2 = 2 X_1 / (2 + d sigma_t,1 / d sigma_0),    s -> s X_1 / (X_0 - s (X_0 - X_1) / X_1)

   A table of one column gets neither of these two.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.shielding import ShieldingTable
from xsarchive_formats.data.source import EntryOperators
from xsarchive_runtime.materials.mixture_terms import MixtureTerms, StoredTerm, TermDirectory
from xsarchive_runtime.materials.shielding import (
    MixtureCurves,
    MixtureShielding,
    build_curve,
    compute_column_weights,
)
from xsarchive_runtime.operators.terms import MaterialOperator, Term, Terms

FISSION = -1  # in place of a scattering moment

BALANCE_ROUNDING = 2e-3  # of the total: the tolerance of NJOY's integration, and of the differences in MATXS
_MAX_INELASTIC_CHANGE = 0.5
_MAX_MOMENT_DROP = 0.7  # from sigma_t,1 to sigma_t,2, relative; keeps the latter positive


class ShieldedEntry:
    """The part of a shielded state that does not depend on the material. Use `get_shielded_entry`."""

    def __init__(self, entry: EntryOperators, sigma_zeros: tuple[float, ...]) -> None:
        table = entry.shielding
        assert table is not None
        self.sigma_zeros = np.array(sigma_zeros, np.float64)
        self.totals, self.extras, self._bases = table.total, table.extras, entry.scatter
        absorption = table.extras.get("absorption")
        self.curve = build_curve(self.sigma_zeros, table.total[:, 0], absorption)
        self._scatter, self._diagonal = table.scatter, np.zeros(table.total[:, 0].shape)
        if absorption is not None:
            self._close_balance(
                absorption, entry.scatter[0].compute_row_sums(), entry.compute_learned_sums("scatter")
            )
        self._has_row_factors = bool((self._scatter.row_factors != 1).any())
        self._residuals: dict[int, list[tuple[int, FactoredMatrix]]] = {}
        self.production = np.zeros(self._diagonal.shape)  # [column, group], barns
        if entry.fission is not None and table.fission is not None:
            self.production = table.fission.compute_row_sums(entry.fission.compute_row_sums())

    def _close_balance(self, absorption: np.ndarray, row_sums: np.ndarray, learned_sums: np.ndarray) -> None:
        table, total = self._scatter, self.totals[:, 0]
        deficit = total - absorption - table.compute_row_sums(row_sums) - learned_sums
        # A deficit in column 0 shows that `absorption` is incomplete, so it cannot define the balance.
        remainder = np.where(deficit[0] <= 5 * BALANCE_ROUNDING * total[0], deficit - deficit[0], 0)
        self._diagonal = remainder.clip(-BALANCE_ROUNDING * abs(total), BALANCE_ROUNDING * abs(total))
        # The rest belongs to the reactions that the tape does not shield, in proportion to their size.
        inelastic = (row_sums - np.bincount(table.sources, table.values[0, 0], len(row_sums))).clip(0)
        unshielded = np.maximum(inelastic + abs(absorption[0]), 1e-30)
        change = ((remainder - self._diagonal) / unshielded).clip(
            -_MAX_INELASTIC_CHANGE, _MAX_INELASTIC_CHANGE
        )
        self._scatter = replace(
            table, row_factors=table.row_factors + change * (inelastic > BALANCE_ROUNDING * total[0])
        )

    def compute_weights(self, sigma_zero: np.ndarray) -> np.ndarray:
        """Return the [column, group] weights for `sigma_zero` in barns, shape [group]."""
        weights = np.empty(self._diagonal.shape)
        compute_column_weights(self.sigma_zeros, self.curve, sigma_zero.astype(np.float64), weights)
        return weights

    def compute_extrapolation(self, sigma_zero: np.ndarray) -> np.ndarray:
        """Return the change of the [column, group] weights if the table were extended linearly in y."""
        low, high = self.curve[-2:]
        y = np.sqrt((sigma_zero + low) / (sigma_zero + high))
        nodes = np.sqrt((self.sigma_zeros[:, None] + low) / (self.sigma_zeros[:, None] + high))
        changes = np.zeros(nodes.shape)
        for end, inner, is_outside in (
            (0, 1, sigma_zero > self.sigma_zeros[0]),
            (-1, -2, sigma_zero < self.sigma_zeros[-1]),
        ):
            distance = np.where(is_outside, (y - nodes[end]) / (nodes[end] - nodes[inner]), 0)
            changes[end] += distance
            changes[inner] -= distance
        return changes

    def interpolate_vectors(self, entry: EntryOperators, weights: np.ndarray) -> EntryOperators:
        """Return `entry` with its total and its extras by incoming group at the columns' `weights`."""
        extras = dict(entry.extras)
        for name, columns in self.extras.items():
            if columns.shape[-1:] == weights.shape[1:] and not name.startswith("chi"):
                extras[name] = np.einsum("z...g,zg->...g", columns, weights)
        total = entry.total + (np.einsum("zg,zg->g", self.totals[:, 0], weights) - self.totals[0, 0])
        return replace(entry, total=total, extras=extras)

    def list_scatter_terms(self, moment: int) -> list[StoredTerm]:
        """Return the matrices of `moment`. A moment that the entry lacks has the consistent-P term alone."""
        factors = (
            np.ascontiguousarray(self._scatter.row_factors, np.float64) if self._has_row_factors else None
        )
        bases = [StoredTerm(matrix, column_factors=factors) for matrix in self._bases[moment : moment + 1]]
        return bases + [StoredTerm(matrix, column) for column, matrix in self._get_residuals(moment)]

    def compute_fission_factors(self) -> np.ndarray:
        """Return the factor on each fission row in each column, shape [column, group]."""
        base = self.production[0]
        return np.divide(self.production, base, out=np.ones(self.production.shape), where=base != 0)

    def _compute_consistent_p(self, moment: int) -> np.ndarray:
        """Return the term on the diagonal of `moment`, 1 or more, in barns, shape [column, group]."""
        column_count, flux_moment_count, _ = self.totals.shape
        scalar, weighted = self.totals[:, 0], self.totals[:, min(moment, flux_moment_count - 1)]
        if column_count == 1 or flux_moment_count == 1:
            return scalar - weighted
        sigma_zeros = self.sigma_zeros[:, None]
        if moment == 1 and len(self._bases) > 1:
            source = self._scatter.row_factors * self._bases[1].compute_row_sums()
            for row, residuals in zip(source, self._scatter.compute_residuals(1), strict=True):
                row += np.bincount(self._scatter.sources, residuals, len(row))
            ratio = (scalar - weighted) / np.maximum(weighted + sigma_zeros, 1e-30)  # X_0 / X_1 - 1
            isotropy = (1 - source / np.maximum(weighted + sigma_zeros, 1e-30)).clip(0)
            return scalar - weighted + source * (1 / (1 + ratio.clip(0) * isotropy) - 1)
        if moment >= flux_moment_count == 2:
            slopes = self.compute_slopes(weighted).clip(0)
            drop = np.minimum((weighted + sigma_zeros) * slopes / (2 + slopes), _MAX_MOMENT_DROP * weighted)
            return scalar - weighted + drop
        return scalar - weighted

    def compute_slopes(self, values: np.ndarray) -> np.ndarray:
        """Return the derivative of `values[column, group]` with respect to sigma-zero; 0 in column 0."""
        slopes = np.zeros(values.shape)
        for column, sigma_zero in enumerate(self.sigma_zeros[1:], 1):
            step = np.minimum(0.01 * (sigma_zero + self.curve[-2]), self.sigma_zeros[column - 1] - sigma_zero)
            changes = values - values[column]
            slopes[column] = np.einsum("zg,zg->g", self.compute_weights(sigma_zero + step), changes) / step
        return slopes

    def _get_residuals(self, moment: int) -> list[tuple[int, FactoredMatrix]]:
        """Return the index and the matrix R of each column in which R is not zero."""
        if moment not in self._residuals:
            table, group_count = self._scatter, len(self._diagonal[0])
            values = self._compute_consistent_p(moment) if moment else self._diagonal
            sources = sinks = np.arange(group_count)
            if moment < len(self._bases):
                sources, sinks = np.r_[sources, table.sources], np.r_[sinks, table.sinks]
                values = np.hstack([values, table.compute_residuals(moment)])
            dtype = self._bases[0].values.dtype.type
            self._residuals[moment] = [
                (
                    column,
                    FactoredMatrix.from_parts(group_count, sources[used], sinks[used], row[used], (), dtype),
                )
                for column, row in enumerate(values)
                if len(used := np.flatnonzero(row))
            ]
        return self._residuals[moment]


_CACHE: WeakKeyDictionary[ShieldingTable, ShieldedEntry] = WeakKeyDictionary()
_DIRECTORIES: WeakKeyDictionary[EntryOperators, dict[int, TermDirectory]] = WeakKeyDictionary()


def get_shielded_entry(entry: EntryOperators, sigma_zeros: tuple[float, ...]) -> ShieldedEntry:
    """Return the `ShieldedEntry` of `entry`, whose table has `sigma_zeros`. It lives as long as the table."""
    assert entry.shielding is not None
    if entry.shielding not in _CACHE:
        _CACHE[entry.shielding] = ShieldedEntry(entry, sigma_zeros)
    return _CACHE[entry.shielding]


class MixturePart(NamedTuple):
    """One stored state of an entry in a mixture."""

    name: str
    weight: float  # the density times the interpolation weight of the state
    entry: EntryOperators
    table: ShieldedEntry | None
    column_weights: np.ndarray | None = None  # [column, group], once `apply_shielding` has set it

    @property
    def is_tabulated(self) -> bool:
        """Whether the part depends on sigma-zero. A table of one column only has the flux moments."""
        return self.table is not None and len(self.table.sigma_zeros) > 1

    def apply_shielding(self, sigma_zero: np.ndarray | None) -> "MixturePart":
        """Return the part at `sigma_zero` in barns, shape [group]. None selects the first column."""
        if self.table is None:
            return self
        values = np.full(len(self.entry.total), np.inf) if sigma_zero is None else sigma_zero
        weights = self.table.compute_weights(values)
        return self._replace(
            entry=self.table.interpolate_vectors(self.entry, weights), column_weights=weights
        )

    def build_scatter_terms(self, moment: int) -> list[Term]:
        """Return the terms of scattering moment `moment` after `apply_shielding`."""
        return self._build_terms(moment)

    def build_fission_terms(self) -> list[Term]:
        """Return the term of the fission matrix, if it has one, after `apply_shielding`."""
        return self._build_terms(FISSION)

    def compute_row_sums(self, operator: str) -> np.ndarray:
        """Return `weight` times the shielded P0 row sums [from] of `operator`, "scatter" or "fission"."""
        terms = self._build_terms(0 if operator == "scatter" else FISSION)
        exact_sums = MaterialOperator(terms).compute_row_sums(len(self.entry.total))
        return exact_sums + self.weight * self.entry.compute_learned_sums(operator)

    def get_directory(self, operator: int) -> TermDirectory:
        """Return the shared directory of scattering moment `operator`, or of FISSION."""
        directories = _DIRECTORIES.setdefault(self.entry, {})
        if operator not in directories:
            table = (
                () if self.table is None else (self.table.sigma_zeros, np.ascontiguousarray(self.table.curve))
            )
            directories[operator] = TermDirectory(self._list_stored_terms(operator), table)
        return directories[operator]

    def _list_stored_terms(self, operator: int) -> list[StoredTerm]:
        if operator == FISSION:
            if self.entry.fission is None:
                return []
            factors = None if self.table is None else self.table.compute_fission_factors()
            return [StoredTerm(self.entry.fission, column_factors=factors)]
        if self.table is None:
            return [StoredTerm(matrix) for matrix in self.entry.scatter[operator : operator + 1]]
        return self.table.list_scatter_terms(operator)

    def _build_terms(self, operator: int) -> list[Term]:
        terms, weights = [], self.column_weights
        for matrix, column, factors in self._list_stored_terms(operator):
            if column < 0:
                factor = None if weights is None or factors is None else (factors * weights).sum(axis=0)
                terms.append(Term(self.weight, matrix, factor))
            elif weights is not None and weights[column].any():
                terms.append(Term(self.weight, matrix, weights[column]))
        return terms


def build_mixture_terms(
    parts: Sequence[MixturePart], order: int, names: Sequence[str], sigma_zero: np.ndarray
) -> list[Terms]:
    """Return the terms of a mixture for each scattering moment up to `order`, and then for fission.

    Parameters
    ----------
    parts : Sequence[MixturePart]
        As loaded, before `apply_shielding`.
    order : int
    names : Sequence[str]
        The entries of the rows of `sigma_zero`.
    sigma_zero : numpy.ndarray
        In barns, float32, shape [entry, group]. The terms refer to it.
    """
    operators = [*range(order + 1), FISSION]
    if all(part.table is None for part in parts):
        return [
            tuple(term for part in parts for term in part._build_terms(operator)) for operator in operators
        ]
    rows = {name: row for row, name in enumerate(names)}
    arrays = (
        np.array([part.weight for part in parts], np.float64),
        np.array([rows.get(part.name, -1) for part in parts], np.int64),
        sigma_zero,
    )
    return [MixtureTerms([part.get_directory(operator) for part in parts], arrays) for operator in operators]


def build_mixture_shieldings(
    mixtures: Sequence[Sequence[MixturePart]], group_count: int
) -> list[MixtureShielding]:
    """Prepare the Bondarenko iteration of each of `mixtures`. The results share one copy of the curves."""
    tables = list(
        dict.fromkeys(part.table for parts in mixtures for part in parts if part.table and part.is_tabulated)
    )
    curves = np.concatenate([np.empty((0, group_count)), *(table.curve for table in tables)])
    sigma_zeros, rows, row = np.zeros(len(curves)), {}, 0
    for table in tables:
        rows[table] = (row, len(table.sigma_zeros))
        sigma_zeros[row : row + len(table.sigma_zeros)] = table.sigma_zeros
        row += len(table.curve)
    # One block for all mixtures returns to the system when it is freed, where many small arrays would not.
    starts = np.cumsum([0, *(len({part.name for part in parts if part.table in rows}) for parts in mixtures)])
    backgrounds, totals = (np.full((starts[-1], group_count), np.nan) for _ in range(2))
    shieldings = []
    for parts, first, end in zip(mixtures, starts[:-1], starts[1:], strict=True):
        tabulated = [(part.name, part.weight, rows[part.table]) for part in parts if part.table in rows]
        part_counts = Counter(name for name, _, _ in tabulated)  # the states of an entry are consecutive
        part_entries = np.repeat(np.arange(len(part_counts)), list(part_counts.values()))
        weights = np.array([weight for _, weight, _ in tabulated], np.float64)
        densities = np.bincount(part_entries, weights).astype(np.float64)
        mixture = MixtureCurves(
            densities,
            np.cumsum([0, *part_counts.values()]),
            weights / densities[part_entries],
            np.array([part_rows for _, _, part_rows in tabulated], np.int64).reshape(-1, 2),
            sigma_zeros,
            curves,
            sum(
                (part.weight * part.entry.total for part in parts if part.table not in rows),
                np.zeros(group_count),
            ),
        )
        shieldings.append(
            MixtureShielding(list(part_counts), mixture, backgrounds[first:end], totals[first:end])
        )
    return shieldings
