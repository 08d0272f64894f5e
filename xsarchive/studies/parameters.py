"""The numeric values of a problem that a study can vary, resolved by name."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

from xsarchive_formats.data.axes import TEMPERATURE_AXIS, split_state
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_number
from xsarchive_runtime.problem.problem import Problem

KeyPath = tuple[str | int, ...]  # the keys that lead to a number in `Problem.to_dict()`

_NAME_FORMS = (
    "MATERIAL.width, regionN.width, MATERIAL.temperature, MATERIAL.state.AXIS, MATERIAL.density, "
    "MATERIAL.ENTRY, MATERIAL.ENTRY/ENTRY+ENTRY, temperature, or the path of a number in the problem file"
)
_LENGTH_PATTERN = re.compile("width|height|radi|pitch")


@dataclass(frozen=True)
class Target:
    """The numbers of a problem that one name denotes.

    Attributes
    ----------
    name : str
        The name, such as "fuel.width".
    units : str
        The units of its values.
    key_paths : tuple of KeyPath
        The numbers that it changes; for "scale", the table of them.
    action : {"set", "scale", "share"}
        Assign the value, multiply by it, or make the first number that fraction of their constant sum.
    """

    name: str
    units: str
    key_paths: tuple[KeyPath, ...]
    action: Literal["set", "share", "scale"] = "set"

    def check_value(self, value: float) -> None:
        """Raise `InputError` if `value` is outside the target's domain."""
        if self.key_paths[0][::2] == ("materials", "state"):  # a coordinate may be negative
            split_state(None, {str(self.key_paths[0][-1]): value})
            return
        check_number(self.name, value, positive=self.key_paths[0][-1] == "width")
        if self.action == "share" and value > 1:
            raise InputError(f"{self.name} is a fraction and must be 1 or less, not {value:g}")

    def apply_value(self, problem_dict: dict[str, Any], value: float) -> None:
        """Set the target to `value` in `problem_dict`, in place."""
        values: list[Any]
        if self.action == "set":
            values = [value] * len(self.key_paths)
        elif self.action == "scale":
            tables = (_get_by_key_path(problem_dict, key_path) for key_path in self.key_paths)
            values = [{key: value * number for key, number in table.items()} for table in tables]
        else:
            first, *others = (_get_by_key_path(problem_dict, key_path) for key_path in self.key_paths)
            total = first + sum(others)
            # The others keep their proportions; a single other entry takes the remainder even if it was zero.
            fractions = [other / sum(others) for other in others] if len(others) > 1 else [1.0]
            values = [value * total, *((1 - value) * total * fraction for fraction in fractions)]
        for key_path, number in zip(self.key_paths, values, strict=True):
            _get_by_key_path(problem_dict, key_path[:-1])[key_path[-1]] = number


@dataclass(frozen=True)
class Parameter:
    """One variable of a study: its name, and the targets that all take its value."""

    name: str
    targets: tuple[Target, ...]

    @property
    def units(self) -> str:
        """The units of its values; empty if they are unknown."""
        return max(target.units for target in self.targets)

    @property
    def is_ratio(self) -> bool:
        """Whether its values are fractions or factors."""
        return all(target.action != "set" for target in self.targets)

    @property
    def label(self) -> str:
        """The name of its Zarr array and CSV column: `name`, with `_` for ASCII punctuation and spaces."""
        printable = "".join(character if character.isprintable() else "_" for character in self.name)
        return re.sub(r"[^\w\x80-\U0010ffff]", "_", printable).lstrip("_") or "parameter"

    def check_value(self, value: float) -> None:
        """Raise `InputError` if `value` is outside the domain of a target."""
        for target in self.targets:
            target.check_value(value)


def build_varied_problem(
    problem_dict: Mapping[str, Any], parameters: Sequence[Parameter], values: Sequence[float]
) -> Problem:
    """Return the problem of `problem_dict` with each of `parameters` set to its element of `values`."""
    changed = copy.deepcopy(dict(problem_dict))
    for material in changed["materials"].values():
        material.setdefault("state", {})
    changes = [
        (target, float(value))
        for parameter, value in zip(parameters, values, strict=True)
        for target in parameter.targets
    ]
    # Density factors are applied last, so that they also scale the densities that other parameters set.
    for target, value in sorted(changes, key=lambda change: change[0].action == "scale"):
        target.apply_value(changed, value)
    return Problem.from_dict(changed)


def find_parameters(
    names: Sequence[str], problem: Problem, entries: Mapping[str, EntryInfo]
) -> list[Parameter]:
    """Resolve parameter names.

    Parameters
    ----------
    names : sequence of str
        Names such as "fuel.width".
    problem : Problem
        The base problem.
    entries : mapping of str to EntryInfo
        The entries of the cross-section source.

    Returns
    -------
    list of Parameter
        One for each name.

    Raises
    ------
    InputError
        If a name is unknown, or two names change the same number.
    """
    parameters = [resolve_parameter(name, problem, entries) for name in names]
    for first, other in combinations((target for parameter in parameters for target in parameter.targets), 2):
        if set(first.key_paths) & set(other.key_paths):
            raise InputError(f"{first.name} and {other.name} change the same number; vary only one of them")
    for earlier, later in combinations(parameters, 2):
        if earlier.label.lower() == later.label.lower():
            raise InputError(f"{earlier.name} and {later.name} would both be stored as {earlier.label}")
    return parameters


def resolve_parameter(name: str, problem: Problem, entries: Mapping[str, EntryInfo]) -> Parameter:
    """Resolve one name of `find_parameters`, which may link several as in "fuel.width=water.width"."""
    try:
        targets = [_resolve_in_any_case(name.strip(), problem, entries)]
    except InputError:  # the name of a material or an entry may itself contain "="
        if "=" not in name.strip("= "):
            raise
        targets = [_resolve_in_any_case(part.strip(), problem, entries) for part in name.split("=")]
    if len(units := {target.units for target in targets} - {""}) > 1:
        raise InputError(f"cannot link {name!r}: its parts have the units {' and '.join(sorted(units))}")
    return Parameter("=".join(target.name for target in targets), tuple(targets))


def _resolve_in_any_case(name: str, problem: Problem, entries: Mapping[str, EntryInfo]) -> Target:
    """Resolve `name` as written or, failing that, with the letter case of the problem and the source."""

    def restore_case(word: re.Match[str]) -> str:
        known = problem.geometry.materials if word.start() == 0 else entries
        matches = [candidate for candidate in known if candidate.casefold() == word[0].casefold()]
        return word[0] if len(matches) > 1 else next(iter(matches), word[0].lower())

    try:
        return _resolve_target(name, problem, entries)
    except InputError:
        with suppress(InputError):
            return _resolve_target(re.sub(r"[^./+()]+", restore_case, name), problem, entries)
        raise


def _resolve_target(name: str, problem: Problem, entries: Mapping[str, EntryInfo]) -> Target:
    problem_dict = problem.to_dict()
    if name == TEMPERATURE_AXIS:
        key_paths = tuple(
            ("materials", material, "temperature")
            for material in problem.geometry.materials
            if any(entries[entry].temperatures for entry in problem.get_mixture(material).composition)
        )
        if not key_paths:
            raise InputError(f"cannot vary {name!r}: the source states no temperatures for the materials")
        return Target(name, "K", key_paths)
    for material in sorted(problem.geometry.materials, key=len, reverse=True):
        for prefix in (f"{material}.", f"materials.{material}."):
            if name.startswith(prefix):
                return _resolve_material_target(
                    name, material, name.removeprefix(prefix), problem_dict, entries
                )
    path = re.sub(r"^regions?\.?(\d+)\.", r"geometry.regions.\1.", name, flags=re.IGNORECASE)
    for key_path in _iterate_numeric_paths(problem_dict):
        if _format_key_path(key_path) == path and key_path[0] != "materials":
            return Target(name, "cm" if _LENGTH_PATTERN.search(path) else "", (key_path,))
    raise InputError(
        f"cannot vary {name!r}: expected {_NAME_FORMS}. "
        f"The materials in use are {', '.join(problem.geometry.materials)}"
    )


def _resolve_material_target(
    name: str,
    material: str,
    attribute: str,
    problem_dict: Mapping[str, Any],
    entries: Mapping[str, EntryInfo],
) -> Target:
    if attribute.lower() == "width":
        regions = enumerate(problem_dict["geometry"].get("regions", ()))
        widths = [
            ("geometry", "regions", index, "width")
            for index, region in regions
            if region["material"] == material
        ]
        if not widths:
            raise InputError(f"cannot vary {name!r}: in x-y, give the path of a length in the problem file")
        return Target(name, "cm", tuple(widths))
    composition = problem_dict["materials"].get(material, {}).get("composition")
    if not composition:
        raise InputError(f"cannot vary {name!r}: {material} is a void")

    def make_key_paths(members: Sequence[str]) -> tuple[KeyPath, ...]:
        return tuple(("materials", material, "composition", member) for member in members)

    entry = attribute if attribute in entries else attribute.removeprefix("composition.")
    if entry in entries:
        return Target(name, "atoms/barn-cm", make_key_paths([entry]))
    if attribute.lower() == "density":
        return Target(name, "times the given density", (("materials", material, "composition"),), "scale")
    axis_name = attribute.casefold().removeprefix("state.")
    if axis_name == TEMPERATURE_AXIS:
        if not any(entries[member].temperatures for member in composition):
            raise InputError(f"cannot vary {name!r}: the source states no temperatures for that material")
        return Target(name, "K", (("materials", material, "temperature"),))
    axes = {
        axis.name.casefold(): axis.name
        for member in composition
        if member in entries
        for axis in entries[member].axes
    }
    if axis_name in axes:
        stated_names = {key.casefold(): key for key in problem_dict["materials"][material].get("state", {})}
        return Target(name, "", (("materials", material, "state", (axes | stated_names)[axis_name]),))
    if "/" in attribute:
        return Target(
            name,
            "atom fraction",
            make_key_paths(_parse_fraction_entries(name, attribute, composition)),
            "share",
        )
    for key_path in _iterate_numeric_paths(problem_dict["materials"][material]):
        if _format_key_path(key_path) == attribute:
            return Target(name, "", (("materials", material, *key_path),))
    raise InputError(
        f"cannot vary {name!r}: {attribute!r} is not width, temperature, density or an entry of the source; "
        f"{material} contains {', '.join(composition)}"
        + f", and has the state axes {', '.join(axes.values())}"
        * bool(axes)
    )


def _parse_fraction_entries(name: str, fraction: str, composition: Mapping[str, float]) -> list[str]:
    """Return the entries of the fraction "A/A+B+C", with the numerator first."""
    numerator, _, denominator = fraction.partition("/")
    members = [member.strip() for member in denominator.strip("() ").split("+")]
    others = [member for member in dict.fromkeys(members) if member != numerator.strip()]
    if not others or len(members) != len(others) + 1:
        raise InputError(f"cannot vary {name!r}: a fraction is written as a part of a sum, as U235/U235+U238")
    for member in members:
        if member not in composition:
            raise InputError(
                f"cannot vary {name!r}: the material contains {', '.join(composition)}, not {member!r}"
            )
    if not any(composition[member] for member in (others if len(others) > 1 else members)):
        raise InputError(f"cannot vary {name!r}: the densities in the sum are all zero")
    return [numerator.strip(), *others]


def _iterate_numeric_paths(node: Any, key_path: KeyPath = ()) -> Iterator[KeyPath]:
    if isinstance(node, Mapping | list):
        for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _iterate_numeric_paths(value, (*key_path, key))
    elif isinstance(node, int | float) and not isinstance(node, bool):
        yield key_path


def _format_key_path(key_path: KeyPath) -> str:
    """Format `key_path` as users write it, with list indices starting at 1."""
    return ".".join(str(key + 1) if isinstance(key, int) else key for key in key_path)


def _get_by_key_path(node: Any, key_path: KeyPath) -> Any:
    for key in key_path:
        node = node[key]
    return node
