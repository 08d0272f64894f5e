"""The named axes over which an entry is tabulated, and the order of its states.

The states of an entry are the points of a full rectangular grid in row-major order: the last axis varies
fastest. Temperature, if the entry has one, is the last axis. Axis names are compared without letter case.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from math import isfinite, prod
from numbers import Real
from typing import Any, NamedTuple, cast

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError

TEMPERATURE_AXIS = "temperature"  # in K
SIGMA_ZERO_AXIS = "sigma_zero"  # in barns; it names the columns of a self-shielding table in reports

State = Mapping[str, float]  # a coordinate for each axis name


class StateAxis(NamedTuple):
    """One axis of a state grid. `values` ascend strictly, in the unit of the source."""

    name: str
    values: tuple[float, ...]


class StateGrid(NamedTuple):
    """The grid of a list of points; see `arrange_points`."""

    axes: tuple[StateAxis, ...]  # without temperature
    temperatures: tuple[float, ...]
    point_indices: list[int]  # for each state index, the index of its point in the list


def check_axes(axes: Sequence[StateAxis]) -> None:
    """Raise InputError unless `axes`, which exclude temperature, have valid names and values."""
    limits.check_limit("the number of axes", len(axes), limits.MAX_AXES)
    _check_axis_names([*(axis.name for axis in axes), TEMPERATURE_AXIS])
    for name, values in axes:
        if not (values and all(map(isfinite, values)) and all(a < b for a, b in pairwise(values))):
            raise InputError(
                f"the values of the axis {name} must be finite and ascending, not {values!r:.200}"
            )


def _check_axis_names(names: Sequence[Any]) -> None:
    folded_names = set()
    for name in names:
        if not (
            isinstance(name, str) and 0 < len(name) <= 64 and name.isprintable() and name == name.strip()
        ):
            raise InputError(
                f"an axis name must be 1 to 64 printable characters without outer spaces, not {name!r:.80}"
            )
        if name.casefold() in folded_names:
            raise InputError(f"the axis {name} is given twice")
        folded_names.add(name.casefold())


def arrange_points(axis_names: Sequence[str], points: Sequence[Sequence[float]]) -> StateGrid:
    """Find the grid that a list of points fills.

    Parameters
    ----------
    axis_names : sequence of str
        An axis named "temperature" gives the temperatures, in K.
    points : sequence of sequence of float
        Shape (point, axis), in any order.

    Raises
    ------
    InputError
        If a point is repeated, or a point of the grid is missing.
    """
    _check_axis_names(axis_names)
    limits.check_limit("the number of states", len(points), limits.MAX_STATES)
    columns = sorted(range(len(axis_names)), key=lambda i: axis_names[i].casefold() == TEMPERATURE_AXIS)
    names = [axis_names[column] for column in columns]

    def format_point(point: Sequence[float]) -> str:
        return format_state(dict(zip(names, point, strict=True)))

    indices: dict[tuple[float, ...], int] = {}
    for index, unordered in enumerate(points):
        point = tuple(float(unordered[column]) for column in columns)
        if not all(map(isfinite, point)):
            raise InputError(f"the state {format_point(point)} is not finite")
        if indices.setdefault(point, index) != index:
            raise InputError(f"the state {format_point(point)} is given twice; states must be distinct")
    grids = [tuple(sorted(set(values))) for values in zip(*indices, strict=True)]
    if prod(map(len, grids)) > len(indices):
        missing = next(point for point in product(*grids) if point not in indices)
        raise InputError(
            f"its {len(indices):,} states do not fill a grid of {' x '.join(str(len(g)) for g in grids)}: "
            f"{format_point(missing)} is missing"
        )
    axes = list(map(StateAxis, names, grids))
    temperatures = axes.pop().values if names and names[-1].casefold() == TEMPERATURE_AXIS else ()
    return StateGrid(tuple(axes), temperatures, [indices[point] for point in product(*grids)])


def split_state(temperature: float | None, state: Any) -> tuple[float | None, dict[str, float] | None]:
    """Validate a material's `state`, and move its "temperature" coordinate, if any, to `temperature` (K).

    Returns
    -------
    tuple
        The temperature, and the other coordinates; None if there are none.
    """
    if state is None:
        return temperature, None
    if not isinstance(state, Mapping):
        raise InputError(f"state must map axis names to numbers, not {state!r:.80}")
    _check_axis_names(list(state))
    coordinates = {}
    for name, value in state.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not abs(cast(float, value)) < 1e100:
            raise InputError(f"the state coordinate {name} must be a finite number, not {value!r:.80}")
        if name.casefold() != TEMPERATURE_AXIS:
            coordinates[name] = float(value)
        elif temperature not in (None, value):
            raise InputError(f"temperature is {temperature!r}, and the state gives {name} = {value!r}")
        else:
            temperature = float(value)
    return temperature, coordinates or None


def merge_states(state: State | None, changes: State | None) -> dict[str, float]:
    """Return `state` with the coordinates of `changes` added or replaced."""
    changed_names = {name.casefold() for name in changes or ()}
    kept = {name: value for name, value in (state or {}).items() if name.casefold() not in changed_names}
    return kept | dict(changes or {})


def format_state(state: State) -> str:
    """Format coordinates, such as "burnup = 12, Tfuel = 900"."""
    return ", ".join(f"{name} = {value:.9g}" for name, value in state.items())


def format_axes(axes: Sequence[StateAxis]) -> str:
    """Format `axes` on one line; see `format_axis`."""
    return "; ".join(map(format_axis, axes))


def format_axis(axis: StateAxis) -> str:
    """Format an axis with its values, or with their range if there are over five."""
    name, values = axis
    if len(values) > 5:
        return f"{name}: {len(values)} from {values[0]:.9g} to {values[-1]:.9g}"
    return f"{name}: {', '.join(f'{value:.9g}' for value in values)}"
