"""Scattering blocks of an ISOTXS isotope, whose conventions depend on the code that wrote them.

The ordering of the Legendre moments and the weight w of the (n,2n) block are inferred from the balance

    sum_h S_0[g, h] = sigma_t[g] - sigma_a[g]      for the reactions that conserve neutrons
    w sum_h S_n2n[g, h] = 2 sigma_n2n[g]

where g is the source group and h the sink group. w is 2 if the block counts reactions, and 1 if it counts
emitted neutrons.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.options import ORDERINGS, ReadOptions
from xsarchive_formats.support.ragged import index_runs

_TOTAL, _N2N = 0, 300
BLOCK_TYPES = {_TOTAL: "total", 100: "elastic", 200: "inelastic", _N2N: "(n,2n)"}


class ScatteringBlock(NamedTuple):
    """One banded scattering block, with `values` in file order, in barns."""

    kind: int
    first_order: int
    order_count: int
    lengths: np.ndarray  # [sink]
    first_sources: np.ndarray  # [sink]
    sinks_per_record: int
    values: np.ndarray

    def get_elements(self, ordering: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the sources, the sinks and the [order, element] values, given the file's `ordering`."""
        sink, offset = index_runs(self.lengths)
        if self.order_count == 1:
            return self.first_sources[sink] - offset, sink, self.values[None]
        # The orders are contiguous per sink in NJOY's ordering, and per record in the standard one.
        sinks_per_run = 1 if ordering == "njoy" else self.sinks_per_record
        sizes = np.add.reduceat(self.lengths, np.arange(0, len(self.lengths), sinks_per_run))
        run, run_offset = index_runs(sizes)
        start = (np.arange(len(run)) - run_offset) * self.order_count + run_offset
        values = self.values[start + np.arange(self.order_count)[:, None] * sizes[run]]
        return self.first_sources[sink] - offset, sink, values


BlockSelection = list[tuple[ScatteringBlock, list[int]]]  # each block with its selected Legendre orders


@dataclass(frozen=True, eq=False)
class IsotxsScattering:
    """The scattering blocks of one isotope, with their conventions resolved."""

    selection: BlockSelection
    ordering: str
    n2n_weight: int
    shape: tuple[int, int, int]
    row_sums: np.ndarray  # [from]: emitted neutrons at P0

    @classmethod
    def from_blocks(
        cls,
        blocks: list[ScatteringBlock],
        total: np.ndarray,
        absorption: np.ndarray,
        n2n: np.ndarray | None,
        options: ReadOptions,
        log: ImportLog,
    ) -> Self:
        """Resolve the conventions that the format leaves unspecified, from the neutron balance.

        Parameters
        ----------
        blocks : list[ScatteringBlock]
            The blocks of one isotope.
        total : np.ndarray
            Total cross section in barns, shape (group_count,).
        absorption : np.ndarray
            Absorption cross section in barns, shape (group_count,).
        n2n : np.ndarray | None
            (n,2n) cross section in barns, shape (group_count,), if the file has one.
        options : ReadOptions
            Reader options.
        log : ImportLog
            Receives the notes on the entry.
        """
        selection, scattering_total, group_count = _select_blocks(blocks), total - absorption, len(total)
        ordering = _detect_ordering(selection, scattering_total, options, log)
        rates = _compute_row_sums(selection, ordering, group_count)
        n2n_rates = rates.pop(_N2N, np.zeros(group_count))
        other_rates = sum(rates.values(), np.zeros(group_count))
        reactions = scattering_total - other_rates if n2n is None or not n2n.any() else n2n
        weight = _detect_n2n_weight(n2n_rates, reactions, log) if n2n_rates.any() else 1
        moment_count = max((block.first_order + block.order_count for block in blocks), default=1)
        return cls(
            selection,
            ordering,
            weight,
            (moment_count, group_count, group_count),
            other_rates + weight * n2n_rates,
        )

    def build_matrices(self) -> np.ndarray:
        """Return the dense scattering matrices [l, from, to], in barns."""
        scatter = np.zeros(self.shape)
        for block, orders in self.selection:
            sources, sinks, values = block.get_elements(self.ordering)
            weight = self.n2n_weight if block.kind == _N2N else 1
            for order in orders:
                scatter[order, sources, sinks] += weight * values[order - block.first_order]
        return scatter


def _select_blocks(blocks: list[ScatteringBlock]) -> BlockSelection:
    """Select the orders of each block to sum. A total block supersedes the partial blocks of its orders."""
    spans = [
        (block, range(block.first_order, block.first_order + block.order_count))
        for block in blocks
        if block.values.any()
    ]
    present = {(block.kind, order) for block, span in spans for order in span}
    if len(present) < sum(len(span) for _, span in spans):
        raise InputError("two of its scattering blocks have the same type and order")
    selection = (
        (block, [order for order in span if block.kind == _TOTAL or (_TOTAL, order) not in present])
        for block, span in spans
    )
    return [(block, orders) for block, orders in selection if orders]


def _compute_row_sums(selection: BlockSelection, ordering: str, group_count: int) -> dict[int, np.ndarray]:
    """Return the P0 row sums by block type."""
    rates = {}
    for block, orders in selection:
        if 0 in orders:
            sources, _, values = block.get_elements(ordering)
            rates[block.kind] = np.bincount(sources, values[0], group_count)
    return rates


def _detect_ordering(
    selection: BlockSelection, scattering_total: np.ndarray, options: ReadOptions, log: ImportLog
) -> str:
    """Return the ordering of the multi-order blocks. Both orderings have the same record length."""
    if all(
        block.order_count == 1
        or np.array_equal(block.get_elements("standard")[2], block.get_elements("njoy")[2])
        for block, _ in selection
    ):
        return "standard"
    if options.isotxs_ordering:
        log.add_note(f"Legendre orders are read in the {options.isotxs_ordering} ordering, as requested")
        return options.isotxs_ordering
    # A partial block's P0 also enters the balance, even where a total block supersedes it.
    with_p0 = [(block, [0]) for block, _ in selection if block.first_order == 0]

    def compute_imbalance(ordering: str) -> float:
        rates = _compute_row_sums(with_p0, ordering, len(scattering_total))
        sums = [rates.pop(_TOTAL)] if _TOTAL in rates else []
        sums += [np.sum(list(rates.values()), axis=0)] if rates else []
        return sum(abs(rate - scattering_total).sum() for rate in sums)

    (min_imbalance, best_ordering), (max_imbalance, _) = sorted(
        (compute_imbalance(ordering), ordering) for ordering in ORDERINGS
    )
    if not 3 * min_imbalance < max_imbalance:
        raise InputError(
            "its scattering blocks could be in either ordering, "
            "and the neutron balance does not determine which: "
            "give --isotxs-ordering standard or njoy"
        )
    log.add_note(f"Legendre orders are read in the {best_ordering} ordering, the one that balances the total")
    return best_ordering


def _detect_n2n_weight(row_sums: np.ndarray, reactions: np.ndarray, log: ImportLog) -> int:
    """Return 2 if the (n,2n) block's `row_sums` count reactions, and 1 if they count emitted neutrons."""
    ratio = row_sums.sum() / reactions[row_sums != 0].sum()
    if 0.75 < ratio < 1.25:
        log.add_note("the (n,2n) block counts reactions, and is doubled")
        return 2
    if 1.6 < ratio < 3.2:  # above 2 where it includes (n,3n)
        log.add_note("the (n,2n) block already counts emitted neutrons")
        return 1
    raise InputError(
        f"its (n,2n) block sums to {ratio:.3g} times its (n,2n) cross section, "
        "so it counts neither reactions (1) nor emitted neutrons (2)"
    )
