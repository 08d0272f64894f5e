"""Reading TOML files and filling dataclasses from their tables."""

import dataclasses
import difflib
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.validation import prefix_errors

T = TypeVar("T")

_MAX_FILE_BYTES = 64 << 20
# Keys whose values are case-insensitive keywords, not user-defined names.
_ENUMERATED_KEYS = ("kind", "spatial_scheme", "self_shielding", "left", "right", "top", "bottom")
_INTEGER_KEYS = ("cells", "angles", "legendre_order", "max_iterations")


def read_toml(path: PathLike) -> dict[str, Any]:
    """Read a UTF-8 TOML file of at most 64 MiB.

    Parameters
    ----------
    path : PathLike
        Path of the file.

    Returns
    -------
    dict[str, Any]
        The top-level table.

    Raises
    ------
    InputError
        If the file is unreadable, too large or invalid.
    """
    with prefix_errors(str(path)):
        try:
            limits.check_limit("the file's size in bytes", Path(path).stat().st_size, _MAX_FILE_BYTES)
            text = Path(path).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise InputError("is not UTF-8 text, as TOML must be; save it as UTF-8") from error
        try:
            tree = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            # The escaped line reveals invisible characters, such as a no-break space.
            line_match = re.search(r"at line (\d+)", str(error))
            quoted = ": " + ascii(text.split("\n")[int(line_match[1]) - 1][:100]) if line_match else ""
            raise InputError(f"is not valid TOML: {error}{quoted}") from error
        return tree


def build_dataclass(cls: type[T], table: Any, **parsers: Callable[[Any], Any]) -> T:
    """Construct a dataclass from a table whose keys may be in any letter case.

    Parameters
    ----------
    cls : type[T]
        The dataclass.
    table : Any
        A TOML table.
    **parsers : Callable[[Any], Any]
        Converters for the values of some keys.

    Returns
    -------
    T
        The instance.

    Raises
    ------
    InputError
        If a key is unknown or missing, or a value is invalid.
    """
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    values = lower_keys(table)
    for key, value in values.items():
        if key not in fields:
            matches = difflib.get_close_matches(key, fields, n=1)
            hint = f"did you mean {matches[0]}?" if matches else f"the keys are {', '.join(fields)}"
            raise InputError(f"unknown key {key!r}; {hint}")
        if key in parsers:
            with prefix_errors(key):
                values[key] = parsers[key](value)
        elif key in _ENUMERATED_KEYS and isinstance(value, str):
            values[key] = value.strip().lower()
        elif key in _INTEGER_KEYS and isinstance(value, float) and value.is_integer():
            values[key] = int(value)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"the key {name} is missing")
    return cls(**values)


def build_named(parse: Callable[[Any], T], table: Any) -> dict[str, T]:
    """Parse each value of a table whose keys are user-defined names.

    Parameters
    ----------
    parse : Callable[[Any], T]
        Converts one value.
    table : Any
        A TOML table.

    Returns
    -------
    dict[str, T]
        The parsed values, under the unchanged keys.
    """
    parsed = {}
    for name, value in _check_table(table).items():
        with prefix_errors(name):
            parsed[name] = parse(value)
    return parsed


def build_list(parse: Callable[[Any], T], items: Any) -> tuple[T, ...]:
    """Parse each item of a list.

    Parameters
    ----------
    parse : Callable[[Any], T]
        Converts one value.
    items : Any
        A TOML array.

    Returns
    -------
    tuple[T, ...]
        The parsed items.
    """
    if not isinstance(items, list | tuple):
        raise InputError(f"expected a list, not {items!r}")
    return tuple(
        build_named(parse, {f"item {number}": item for number, item in enumerate(items, 1)}).values()
    )


def lower_keys(table: Any) -> dict[str, Any]:
    """Strip and lower-case the keys of a table.

    Parameters
    ----------
    table : Any
        A TOML table.

    Returns
    -------
    dict[str, Any]
        A copy of the table.

    Raises
    ------
    InputError
        If two keys become equal.
    """
    lowered: dict[str, Any] = {}
    for key, value in _check_table(table).items():
        lowered_key = str(key).strip().lower()
        if lowered_key in lowered:
            raise InputError(f"the key {lowered_key} is given twice, in different letter case")
        lowered[lowered_key] = value
    return lowered


def _check_table(table: Any) -> Mapping[str, Any]:
    if not isinstance(table, Mapping):
        raise InputError(f"expected a table, not {table!r}")
    return table
