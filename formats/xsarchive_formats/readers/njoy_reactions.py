"""The separate reactions of an NJOY library, and their completion over temperature and sigma-zero.

A state is a temperature T and a sigma-zero z. NJOY writes a reaction only for the states in which it was
requested. A missing one is taken from its origin: the first of (T, z_0), (T_0, z) and (T_0, z_0) that has it,
where T_0 and z_0 are the first in the file. It then follows the data that the state does have:

    M[g, h] = M_origin[g, h] sigma[g] / sigma_origin[g]                   for the fission and elastic matrices
    sum[g]  = sum_origin[g] + sum over parts (part[g] - part_origin[g])   for a summed reaction, such as MT101

Other matrices are inherited unchanged. A tape shields at most the first inelastic level, so the remainder of
the total's shielding is assigned to them where sigma-zero is computed, in the runtime.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

# Reactions are identified by their ENDF MT numbers.
TOTAL, ELASTIC, INELASTIC, N2N, FISSION, ABSORPTION, DISAPPEARANCE = 1, 2, 4, 16, 18, 27, 101
NU_TOTAL, NU_DELAYED, NU_PROMPT, INVERSE_VELOCITY = 452, 455, 456, 259
LEVELS, N2N_LEVELS, PARTIAL_FISSION = range(50, 92), range(875, 892), (19, 20, 21, 38)
# The parts of each summed reaction. A sum that is itself a part precedes the sum that contains it.
_PARTS = {
    INELASTIC: LEVELS,
    N2N: N2N_LEVELS,
    FISSION: PARTIAL_FISSION,
    **{103 + index: range(600 + 50 * index, 650 + 50 * index) for index in range(5)},
    DISAPPEARANCE: (*range(102, 118), 155, 182, 191, 192, 193, 197),
    ABSORPTION: (FISSION, DISAPPEARANCE),
}
# The vectors that determine a solution or its absorption rate. Any other is dropped if it is invalid.
REQUIRED_VECTORS = frozenset(
    {TOTAL, ABSORPTION, NU_TOTAL, NU_DELAYED, NU_PROMPT}.union(
        PARTIAL_FISSION, _PARTS[DISAPPEARANCE], _PARTS[ABSORPTION]
    )
)
# The cross section that the rows of an inherited matrix follow.
_SCALING_VECTORS = {ELASTIC: ELASTIC, **dict.fromkeys((FISSION, *PARTIAL_FISSION), FISSION)}
# The matrices that only repeat others.
SUMMED_MATRICES = frozenset({TOTAL, 3, 10, ABSORPTION, 201, *range(452, 459)})


class State(NamedTuple):
    """A point of an NJOY table."""

    temperature: float  # K
    sigma_zero: float  # barns


class TransferMatrix(NamedTuple):
    """One reaction's sparse matrix in barns. Group 0 has the highest energy. Duplicates are summed."""

    sources: np.ndarray
    sinks: np.ndarray
    values: np.ndarray  # [l, element]

    def accumulate_into(self, matrices: np.ndarray) -> None:
        """Add the elements to `matrices[l, from, to]`."""
        flat_indices = self.sources * matrices.shape[1] + self.sinks
        for matrix, values in zip(matrices, self.values, strict=False):
            np.add.at(matrix.ravel(), flat_indices, values)

    def compute_row_sums(self, group_count: int) -> np.ndarray:
        """Return the P0 row sums in barns, shape (group_count,)."""
        return np.bincount(self.sources, self.values[0], group_count)

    def scale_rows(self, factors: np.ndarray) -> Self:
        """Return the matrix with each row multiplied by its element of `factors`, shape (group_count,)."""
        return self._replace(values=self.values * factors[self.sources])


class ConstantBlock(NamedTuple):
    """The rows of a matrix that share one spectrum, such as low-energy fission."""

    production: np.ndarray  # [from], barns
    spectrum: np.ndarray  # [to]

    def scale_rows(self, factors: np.ndarray) -> Self:
        """Return the block with each row multiplied by its element of `factors`, shape (group_count,)."""
        return self._replace(production=self.production * factors)


@dataclass
class NuclideReactions:
    """A nuclide in one state. The dictionaries are keyed by MT number, except `extras`."""

    vectors: dict[int, np.ndarray] = field(default_factory=dict)
    higher_totals: list[np.ndarray] = field(default_factory=list)  # weighted with flux moments 1, 2...
    matrices: dict[int, TransferMatrix] = field(default_factory=dict)
    # Added to P0 of the matrix of the same MT. None states that the matrix has no such block.
    constants: dict[int, ConstantBlock | None] = field(default_factory=dict)
    # [family, to] under NU_DELAYED, summing to 1 together; [1, to] under FISSION.
    spectra: dict[int, np.ndarray] = field(default_factory=dict)
    extras: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ReactionTable:
    """The reactions that a file gives for each state of one nuclide, in file order."""

    states: Mapping[State, NuclideReactions]

    @property
    def first_state(self) -> State:
        return next(iter(self.states))

    def complete_vectors(self, state: State) -> dict[int, np.ndarray]:
        """Return the cross sections of `state` by MT number, including every sum of which it has a part."""
        origins = self._find_origins(state, "vectors")
        vectors = {mt: self.states[origin].vectors[mt] for mt, origin in origins.items()}
        at_origin = {origin: self.complete_vectors(origin) for origin in set(origins.values()) - {state}}
        for mt, part_numbers in _PARTS.items():
            parts = [part for part in part_numbers if part in vectors]
            if parts and mt not in vectors:
                vectors[mt] = np.sum([vectors[part] for part in parts], axis=0)
            elif parts and origins[mt] != state:
                earlier = at_origin[origins[mt]]
                changes = (vectors[part] - earlier[part] for part in parts if part in earlier)
                vectors[mt] = vectors[mt] + sum(changes)
        return vectors

    def complete_reactions(self, state: State) -> NuclideReactions:
        """Return all reactions of `state`. A matrix that needs no scaling is shared with its origin."""
        vectors = self.complete_vectors(state)
        at_origin = {origin: self.complete_vectors(origin) for origin in self._list_fallbacks(state)[1:]}
        reactions = NuclideReactions(vectors)
        for part in ("matrices", "constants"):
            for mt, origin in self._find_origins(state, part).items():
                matrix = getattr(self.states[origin], part)[mt]
                vector_mt = _SCALING_VECTORS.get(mt, 0)
                earlier = at_origin.get(origin, {}).get(vector_mt)
                if not (matrix is None or earlier is None or np.array_equal(vectors[vector_mt], earlier)):
                    matrix = matrix.scale_rows(compute_ratios(vectors[vector_mt], earlier))
                getattr(reactions, part)[mt] = matrix
        for part in ("spectra", "extras"):
            for key, origin in self._find_origins(state, part).items():
                getattr(reactions, part)[key] = getattr(self.states[origin], part)[key]
        reactions.higher_totals = self.states[self._find_origins(state, "vectors")[TOTAL]].higher_totals
        return reactions

    def _list_fallbacks(self, state: State) -> list[State]:
        """Return `state`, then the states from which it inherits, in order of preference."""
        first = self.first_state
        candidates = (
            state,
            State(state.temperature, first.sigma_zero),
            State(first.temperature, state.sigma_zero),
            first,
        )
        return [candidate for candidate in dict.fromkeys(candidates) if candidate in self.states]

    def _find_origins(self, state: State, part: str) -> dict:
        """Map each key of the field `part` of `NuclideReactions` to the state that supplies it."""
        return {
            key: origin
            for origin in reversed(self._list_fallbacks(state))
            for key in getattr(self.states[origin], part)
        }


def compute_ratios(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `values / reference`, with 1 where `reference` is zero."""
    return np.divide(values, reference, out=np.ones(values.shape), where=reference != 0)
