"""A mixture of stored entries, as an operator from flux to source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xsarchive_formats.errors import InputError, UntrustedError
from xsarchive_formats.support.validation import check_count
from xsarchive_runtime.operators.network_check import SOURCE_ERROR_LIMIT
from xsarchive_runtime.operators.row_operator import ErrorCheck, apply_operator
from xsarchive_runtime.operators.term_table import BandedMatrix, TermTable
from xsarchive_runtime.operators.terms import MaterialOperator


@dataclass(eq=False)
class Material:
    """Macroscopic cross sections in 1/cm, fastest group first. Created by `Store.material`."""

    composition: Mapping[str, float]
    temperature: float | None
    total: np.ndarray
    # absorption, fission and kappa_fission [group], where the source has them
    reactions: Mapping[str, np.ndarray] = field(repr=False)
    scatter: tuple[MaterialOperator, ...] = field(repr=False)  # by Legendre order; only P0 may be neural
    fission: MaterialOperator = field(repr=False)
    # Barns by group, for each entry that is interpolated in a self-shielding table
    sigma_zero: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    allow_untrusted: bool = field(default=False, repr=False, kw_only=True)  # neural sources are not checked
    state: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # on axes other than temperature
    # `Store.material`, with this material's arguments other than the composition as defaults
    remix: Callable[..., "Material"] | None = field(default=None, repr=False, kw_only=True)

    @property
    def group_count(self) -> int:
        return len(self.total)

    @property
    def order(self) -> int:
        """The highest Legendre order."""
        return len(self.scatter) - 1

    @property
    def fissile(self) -> bool:
        return not self.fission.is_empty

    @property
    def is_linear(self) -> bool:
        """Whether the sources are linear in the flux."""
        return self.scatter[0].is_linear and self.fission.is_linear

    def get_operator(self, reaction: str) -> MaterialOperator:
        """Return the P0 operator of a reaction.

        Parameters
        ----------
        reaction : str
            ``"scatter"`` or ``"fission"``.

        Returns
        -------
        MaterialOperator
            Its exact and neural terms.
        """
        return {"scatter": self.scatter[0], "fission": self.fission}[reaction]

    @cached_property
    def scatter_rate(self) -> np.ndarray:
        """The P0 scattering matrix summed over outgoing groups, in 1/cm, shape [group]."""
        return self.scatter[0].compute_row_sums(self.group_count)

    @cached_property
    def nu_fission(self) -> np.ndarray:
        """The fission matrix summed over outgoing groups, in 1/cm, shape [group]."""
        return self.fission.compute_row_sums(self.group_count)

    def update(
        self, composition: Mapping[str, float] | None = None, temperature: float | None = None, **options: Any
    ) -> None:
        """Change the material in place. What is not given is kept, and an error leaves it unchanged.

        Parameters
        ----------
        composition : Mapping[str, float] or None
            The complete new composition, in atoms/(b cm). Self-shielding is computed again.
        temperature : float or None
            Temperature in K.
        **options : Any
            Other arguments of `Store.material`, such as `escape_xs`. `state` gives the coordinates to change.
        """
        if self.remix is None:
            raise InputError("only a material from Store.material can be updated")
        self.__dict__ = vars(
            self.remix(
                self.composition if composition is None else composition,
                temperature,
                **options,
            )
        )

    def scatter_source(
        self,
        flux: ArrayLike,
        moment: int = 0,
        out: np.ndarray | None = None,
        *,
        groups: range | None = None,
        transpose: bool = False,
        allow_untrusted: bool = False,
    ) -> np.ndarray:
        """Compute ``flux @ S[moment]``, including self-scattering and without the factor 2l + 1.

        Parameters
        ----------
        flux : ArrayLike
            Flux moment in 1/(cm^2 s), shape [..., group].
        moment : int
            Legendre order l, from 0 to `order`.
        out : numpy.ndarray or None
            float32 or float64 array to overwrite, with the shape of the source; may be `flux` itself.
        groups : range or None
            The consecutive groups of the source to compute; None for all.
        transpose : bool
            Whether to apply the transposed matrix, as an adjoint solver does. Not for a neural operator.
        allow_untrusted : bool
            Whether to skip the check of a neural operator, as for an iterate that is far from converged.

        Returns
        -------
        numpy.ndarray
            Source in 1/(cm^3 s), shape [..., len(groups)]. Without `out`, float32 if `flux` is, else float64.

        Raises
        ------
        UntrustedError
            If the estimated error of a neural source is beyond its limit in a cell. `out` is then undefined.
        """
        operator = self._get_moment(moment)
        check = self._select_check(operator, "scatter", allow_untrusted)
        return apply_operator(operator, len(self.total), flux, out, groups, transpose, check)

    def fission_source(
        self,
        flux: ArrayLike,
        out: np.ndarray | None = None,
        *,
        groups: range | None = None,
        transpose: bool = False,
        allow_untrusted: bool = False,
    ) -> np.ndarray:
        """Compute ``flux @ F``, prompt plus delayed, not divided by k.

        Parameters
        ----------
        flux : ArrayLike
            Scalar flux in 1/(cm^2 s), shape [..., group].
        out, groups, transpose, allow_untrusted
            As in `scatter_source`.

        Returns
        -------
        numpy.ndarray
            Source in 1/(cm^3 s), shape [..., len(groups)]. Without `out`, float32 if `flux` is, else float64.
        """
        check = self._select_check(self.fission, "fission", allow_untrusted)
        return apply_operator(self.fission, len(self.total), flux, out, groups, transpose, check)

    def estimate_source_error(self, flux: ArrayLike) -> np.ndarray:
        """Estimate the relative error that networks cause in the P0 and fission sources of each cell.

        Parameters
        ----------
        flux : ArrayLike
            Scalar flux, shape [..., group].

        Returns
        -------
        numpy.ndarray
            The larger of the two, shape [...]; zero without networks. Above 0.05, a source is refused.
        """
        errors = np.zeros(np.shape(flux)[:-1])

        def record_errors(first_cell: int, batch_errors: np.ndarray) -> None:
            batch = errors.reshape(-1)[first_cell : first_cell + len(batch_errors)]
            np.maximum(batch, batch_errors, out=batch)

        for operator in (self.scatter[0], self.fission):
            apply_operator(operator, len(self.total), flux, None, range(1), False, record_errors)
        return errors

    def _select_check(
        self, operator: MaterialOperator, reaction: str, allow_untrusted: bool
    ) -> ErrorCheck | None:
        if allow_untrusted or self.allow_untrusted:
            return None
        self.check_stored_errors()
        return None if operator.neural is None else partial(self._check_errors, reaction)

    def check_stored_errors(self) -> None:
        """Raise UntrustedError if a neural archive stores an entry too coarsely for this mixture."""
        neural = self.scatter[0].neural
        if neural and neural.stored_errors and (doubt := neural.stored_errors.doubt):
            raise UntrustedError(
                f"{doubt}. Use a bounded archive, or train on problems that hold this material"
            )

    def _check_errors(self, reaction: str, first_cell: int, errors: np.ndarray) -> None:
        if not errors.max() <= SOURCE_ERROR_LIMIT:
            raise UntrustedError(
                f"the {reaction} source of cell {first_cell + errors.argmax()} has an estimated error of "
                f"{errors.max():.1%}, above the limit of {SOURCE_ERROR_LIMIT:.0%}, in "
                f"{self.describe_extrapolation(reaction)}. Use a bounded archive, train on problems like "
                "this one, or pass allow_untrusted=True for an iterate that is not converged"
            )

    def describe_extrapolation(self, reaction: str) -> str:
        """Describe the material, and what lies outside the training of the network of `reaction`."""
        neural = self.get_operator(reaction).neural
        assert neural is not None
        name = " + ".join(f"{entry} {density:.4g}" for entry, density in self.composition.items())
        violations = neural.network.list_label_violations(self.composition, self.temperature)
        if not violations:
            return f"{name}, where the spectrum is unlike those in training"
        return f"{name}, whose {' and whose '.join(f'{text} of the training' for text in violations)}"

    def compute_self_scatter(self, moment: int = 0) -> np.ndarray:
        """Return the diagonal of S[moment] in 1/cm, shape [group], without a network's contribution."""
        return TermTable.from_terms(self._get_moment(moment).exact, self.group_count).compute_diagonal()

    def compute_scatter_bands(self, moment: int = 0) -> BandedMatrix:
        """Return S[moment] in 1/cm as a band for each outgoing group. Not for a neural operator."""
        return self._compute_bands(self._get_moment(moment))

    def compute_fission_bands(self) -> BandedMatrix:
        """Return F in 1/cm as a band for each outgoing group. Not for a neural operator."""
        return self._compute_bands(self.fission)

    def _compute_bands(self, operator: MaterialOperator) -> BandedMatrix:
        operator.check_linear("banded matrix")
        return TermTable.from_terms(operator.exact, self.group_count).compute_bands()

    def _get_moment(self, moment: int) -> MaterialOperator:
        if type(moment) is not int or not 0 <= moment < len(self.scatter):
            check_count("moment", moment, minimum=0)
            if moment > self.order:
                raise InputError(f"moment={moment} was requested, but the material holds P0 to P{self.order}")
        return self.scatter[moment]
