"""Checks of user input, and the context of their error messages."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np

from xsarchive_formats.errors import InputError, LimitError
from xsarchive_formats.support.formatting import format_names


def check_number(name: str, value: Any, positive: bool = False) -> None:
    """Raise InputError unless `value` is a non-negative real number below 1e100.

    Parameters
    ----------
    name : str
        The parameter name, for the error message.
    value : object
    positive : bool
        Also require that `value` exceeds 1e-100.
    """
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < 1e100 and (value > 1e-100 or not positive)):
        raise InputError(
            f"{name} must be a number {'above 0' if positive else 'of 0 or more'}, not {value!r}"
        )


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise InputError unless `value` is an integer of at least `minimum`.

    Parameters
    ----------
    name : str
        The parameter name, for the error message.
    value : object
    minimum : int
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of {minimum} or more, not {value!r}")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Raise InputError unless `value` is one of `choices`.

    Parameters
    ----------
    name : str
        The parameter name, for the error message.
    value : object
    choices : sequence of str
    """
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix the message of any InputError raised in the `with` block.

    MemoryError is converted to LimitError, and OSError to InputError.

    Parameters
    ----------
    subject : object
        The file, entry or reaction being processed.
    """
    try:
        # Overflow gives non-finite values, which the entry's consistency check reports by name.
        with np.errstate(all="ignore"):
            yield
    except InputError as error:
        raise type(error)(f"{subject}: {error}") from error
    except MemoryError as error:
        raise LimitError(f"{subject}: too large for this machine's memory. {error}") from error
    except OSError as error:
        raise InputError(f"{subject}: it cannot be read: {error.strerror or error}") from error


def check_entry_names(requested: Iterable[str], available: Collection[str]) -> None:
    """Raise InputError, listing the `available` entries, unless each `requested` name is one of them."""
    for name in requested:
        if name not in available:
            raise InputError(f"no entry is named {name!r}; there are {format_names(list(available), 60)}")
