"""Boundary conditions and source spectra."""

from collections.abc import Mapping, Sequence
from typing import Any

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_choice, check_number

BOUNDARIES = ("vacuum", "reflective")
Spectrum = float | Sequence[float]  # one value for each group, or the same in all


def check_spectrum(quantity: str, spectrum: Any) -> None:
    """Raise InputError unless a spectrum is None, a non-negative number or a list of them.

    Parameters
    ----------
    quantity : str
        Names the spectrum in the error message.
    spectrum : Any
        The value to check.
    """
    if spectrum is not None:
        is_list = hasattr(spectrum, "__len__") and not isinstance(spectrum, str | Mapping)
        for value in spectrum if is_list else [spectrum]:
            check_number(quantity, value)


def check_inflow(inflow: Mapping[str, Spectrum], sides: Mapping[str, str]) -> None:
    """Raise InputError unless each inflow is a valid spectrum on a vacuum side.

    Parameters
    ----------
    inflow : Mapping[str, Spectrum]
        Incoming current on each side, in neutrons/(cm^2 s).
    sides : Mapping[str, str]
        Boundary condition of each side.
    """
    if not isinstance(inflow, Mapping):
        raise InputError(f"inflow must map sides to spectra, not {inflow!r}")
    for side, spectrum in inflow.items():
        check_choice("the side of an inflow", side, list(sides))
        if sides[side] != "vacuum":
            raise InputError(f"inflow needs a vacuum side, but {side} is {sides[side]}")
        check_spectrum(f"inflow on the {side}", spectrum)
