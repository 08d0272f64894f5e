"""A mixture's operator as weighted references to its entries' matrices, which are never copied."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from xsarchive_formats.codecs.neural.rates import BandRates
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.source import CodingErrors, sum_band_rates
from xsarchive_formats.errors import InputError


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """The operator ``weight * factor[from] * matrix[from, to]``."""

    weight: float  # the density times the interpolation weight of the state
    matrix: FactoredMatrix
    factor: np.ndarray | None = None  # [from]; None stands for ones

    def apply_factor(self) -> FactoredMatrix:
        """Return `matrix` with its rows scaled by `factor`."""
        return self.matrix if self.factor is None else self.matrix.scale_rows(self.factor)


Terms = Iterable[Term]  # can be iterated repeatedly, and is false if empty


class ShapeNetwork(Protocol):
    """Predicts each group's fraction of the source of its band."""

    operation_count: int  # cost per cell, in multiply-adds

    def compute_shapes(self, flux: np.ndarray, labels: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` [tile, group, lane] from `flux` [tile, group, lane] and `labels` [cell, label]."""

    def measure_errors(self, flux: np.ndarray, shapes: np.ndarray, table: BandRates) -> np.ndarray:
        """Return the estimated relative error of the source in each lane of the tiles, shape [slot]."""

    def list_label_violations(self, composition: Mapping[str, float], temperature: float | None) -> list[str]:
        """Describe each atom fraction, and the temperature in K, if it is outside the training range."""


class StoredErrors(Protocol):
    """The quantisation errors of a mixture; see `materials/coding_errors.py`."""

    @property
    def doubt(self) -> str | None:
        """Why the stored transfers are too coarse for this mixture; None if they are not."""

    def compute_errors(self) -> tuple[CodingErrors, list[str]]:
        """Return the errors, and for each group the entry with the largest error in its transfers."""


class NeuralTerms(NamedTuple):
    """The part of a P0 operator that is exact band rates times a network's shapes."""

    rates: Terms
    network: ShapeNetwork
    label: np.ndarray
    mix_check_table: Callable[[], BandRates]  # the windows and the table of `measure_source_errors`
    stored_errors: StoredErrors | None = None  # of the whole material, in its scattering operator


def _memoise_by_matrix(
    compute_vector: Callable[[FactoredMatrix], np.ndarray],
) -> Callable[[FactoredMatrix], np.ndarray]:
    cache: WeakKeyDictionary[FactoredMatrix, np.ndarray] = WeakKeyDictionary()

    def get_cached(matrix: FactoredMatrix) -> np.ndarray:
        if matrix not in cache:
            cache[matrix] = compute_vector(matrix)
        return cache[matrix]

    return get_cached


_get_row_sums = _memoise_by_matrix(FactoredMatrix.compute_row_sums)
_get_band_rate_sums = _memoise_by_matrix(sum_band_rates)


@dataclass(frozen=True, eq=False)
class MaterialOperator:
    """One reaction of a material at one Legendre order: exact terms plus an optional neural part."""

    exact: Terms = ()
    neural: NeuralTerms | None = None

    @property
    def is_linear(self) -> bool:
        return self.neural is None

    @property
    def is_empty(self) -> bool:
        return not self.exact and self.neural is None

    def check_linear(self, required: str) -> None:
        """Raise InputError, naming what is `required` of the operator, if it has a neural part."""
        if not self.is_linear:
            raise InputError(
                f"a neural operator is not linear in the flux, so it has no {required}: use a bounded archive"
            )

    def compute_row_sums(self, group_count: int) -> np.ndarray:
        """Sum the operator over outgoing groups. The sum is independent of the network's shapes.

        Parameters
        ----------
        group_count : int
            Number of energy groups.

        Returns
        -------
        numpy.ndarray
            Cross section in 1/cm, shape [from].
        """
        rate = np.zeros(group_count)
        rates = self.neural.rates if self.neural else ()
        for terms, get_sums in ((self.exact, _get_row_sums), (rates, _get_band_rate_sums)):
            for term in terms:
                rate += term.weight * get_sums(term.matrix) * (1 if term.factor is None else term.factor)
        return rate
