"""Steady-state fission from NJOY's prompt matrices, yields and spectra.

    F[g, h] = F_prompt[g, h] + nu_d[g] sigma_f[g] sum_d chi_d[d, h]

The delayed spectra chi_d sum to 1 over families d and groups h. Without MT455, nu_d is the total nu less the
prompt nu. Without a matrix, F_prompt is the prompt nu times sigma_f times one spectrum.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.library import CrossSections, validate_spectrum
from xsarchive_formats.data.record import NO_DELAYED_NEUTRONS
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.fission import add_delayed_fission, normalise_spectrum
from xsarchive_formats.readers.njoy_reactions import (
    FISSION,
    NU_DELAYED,
    NU_PROMPT,
    NU_TOTAL,
    PARTIAL_FISSION,
    NuclideReactions,
)

# Total nu exceeds the matrix's yield by less than this only through rounding. Cm242 has the smallest
# delayed nu of the common actinides: 1.4e-3.
_MIN_DELAYED_NU = 3e-4


class FissionPlan(NamedTuple):
    """How the fission operator of every state of a nuclide is assembled."""

    matrices: list[int]  # the MT numbers that are summed; empty if `nu` is given
    nu: np.ndarray | None  # [from]: the yield with the spectrum of MF5 MT18, if there is no matrix
    delayed_nu: np.ndarray | None  # [from]: the yield that is added to either
    delayed_spectra: np.ndarray | None = None  # [family, to], summing to 1 together

    def add_fission(self, data: CrossSections, reactions: NuclideReactions) -> CrossSections:
        """Return `data` with the steady-state fission of the state that has `reactions`."""
        vectors, spectra = reactions.vectors, reactions.spectra
        if self.nu is None:
            data = replace(data, nu_fission=_sum_prompt_matrices(reactions, self.matrices, len(data.total)))
        else:
            data = replace(data, nu_fission=self.nu * vectors[FISSION], chi=spectra[FISSION][0])
        if self.delayed_nu is None or self.delayed_spectra is None:
            return data
        rate = self.delayed_nu * vectors[FISSION]
        delayed = np.outer(self.delayed_spectra.sum(axis=1), rate)
        return add_delayed_fission(
            data, delayed, normalise_spectrum("a delayed spectrum", self.delayed_spectra, delayed)
        )


def plan_fission(reactions: NuclideReactions, log: ImportLog) -> FissionPlan | None:
    """Validate the fission data of a nuclide and decide how it is assembled.

    Parameters
    ----------
    reactions : NuclideReactions
        The complete reactions of its first state.
    log : ImportLog
        Receives the notes and defects of the entry.

    Returns
    -------
    FissionPlan or None
        None if the nuclide is not fissile.
    """
    vectors, spectra = reactions.vectors, reactions.spectra
    matrices = [mt for mt in PARTIAL_FISSION if mt in reactions.matrices]
    if FISSION in reactions.matrices:
        matrices = [FISSION]
    elif not matrices and not (FISSION in vectors and vectors[FISSION].any()):
        return None
    elif matrices and (
        missing := [
            mt for mt in PARTIAL_FISSION if mt in vectors and vectors[mt].any() and mt not in matrices
        ]
    ):
        raise InputError(f"partial fission MT{missing[0]} has a cross section but no matrix")
    if not matrices and not (vectors.keys() & {NU_TOTAL, NU_PROMPT} and FISSION in spectra):
        raise InputError("it has a fission cross section, but neither a fission matrix nor nu and a spectrum")

    delayed_nu = vectors.get(NU_DELAYED)
    if delayed_nu is None and NU_TOTAL in vectors:
        delayed_nu = _subtract_prompt_nu(reactions, matrices, log)
    elif delayed_nu is None:
        log.add_defect(
            NO_DELAYED_NEUTRONS,
            "it has neither a delayed nor a total nu (MT455, MT452), so fission is prompt only, which lowers "
            "k by about 0.7%. Add these reactions to the GROUPR run",
        )
    if delayed_nu is not None and FISSION not in vectors:
        raise InputError("it has a delayed nu but no fission cross section to multiply it by")
    has_delayed_spectrum = delayed_nu is not None and NU_DELAYED in spectra
    if has_delayed_spectrum:
        validate_spectrum("the delayed spectrum", spectra[NU_DELAYED])
        log.add_note("delayed neutrons are added to the prompt fission matrix")
    elif delayed_nu is not None:
        log.add_note(
            "there is no delayed spectrum (MF5 MT455): delayed neutrons are given the mean prompt one"
        )
    if matrices and delayed_nu is not None and not has_delayed_spectrum:
        emission = _sum_prompt_matrices(reactions, matrices, len(delayed_nu)).sum(axis=0)[None]
        spectrum = normalise_spectrum("fission", emission, delayed_nu * vectors[FISSION])
        return FissionPlan(matrices, None, delayed_nu, spectrum)
    if matrices:
        return FissionPlan(matrices, None, delayed_nu, spectra.get(NU_DELAYED))

    validate_spectrum("the fission spectrum", spectra[FISSION])
    log.add_note("there is no fission matrix: fission is nu times one spectrum")
    delayed_part = 0 if delayed_nu is None else delayed_nu
    total_nu = vectors[NU_TOTAL] if NU_TOTAL in vectors else vectors[NU_PROMPT] + delayed_part
    if has_delayed_spectrum:
        return FissionPlan([], total_nu - delayed_part, delayed_nu, spectra[NU_DELAYED])
    return FissionPlan([], total_nu, None)


def _subtract_prompt_nu(
    reactions: NuclideReactions, matrices: list[int], log: ImportLog
) -> np.ndarray | None:
    """Return the total nu less the prompt nu, shape (from,), or None if they are equal."""
    vectors = reactions.vectors
    total_nu = vectors[NU_TOTAL]
    prompt_nu = vectors.get(NU_PROMPT, total_nu)
    if matrices and NU_PROMPT not in vectors:
        if FISSION not in vectors:
            raise InputError("it has a total nu but no fission cross section to multiply it by")
        production = _sum_prompt_matrices(reactions, matrices, len(total_nu)).sum(axis=1)
        prompt_nu = np.divide(production, vectors[FISSION], out=total_nu.copy(), where=vectors[FISSION] != 0)
    delayed_nu = (total_nu - prompt_nu).clip(0)
    if delayed_nu.max() < _MIN_DELAYED_NU:
        return None
    log.add_note("there is no delayed nu (MT455): it is the total nu (MT452) less the prompt nu")
    return delayed_nu


def _sum_prompt_matrices(reactions: NuclideReactions, matrices: list[int], group_count: int) -> np.ndarray:
    prompt = np.zeros((1, group_count, group_count))
    for mt in matrices:
        reactions.matrices[mt].accumulate_into(prompt)
        if constant := reactions.constants.get(mt):
            prompt[0] += np.outer(*constant)
    return prompt[0]
