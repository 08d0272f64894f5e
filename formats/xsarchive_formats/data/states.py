"""Interpolation between the stored states of an entry.

The weight of a state is the product of one Lagrange weight for each axis:

    sigma = sum_s (prod_axes w_i(s)) sigma_s,    w_i = prod_(j != i) (x - x_j) / (x_i - x_j)

On the temperature axis, the nodes are the two temperatures that enclose T and one neighbour, with
x = sqrt(T). One weight is then negative, and errors of the stored data grow by up to sum_i |w_i|. If that can
exceed `MAX_WEIGHT_SUM` in the interval, or there is no neighbour, the nodes are the enclosing two, with
x = T: the mixture of two Maxwellian targets then has the correct mean energy.

On every other axis, x is the coordinate and the nodes are the enclosing two. There is no extrapolation.
"""

from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from math import prod, sqrt

from xsarchive_formats.data.axes import State, StateAxis, format_axes, format_axis
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.formatting import format_names

# In K. Libraries label temperatures with integers, so a request for 294 must match data at 293.6.
TEMPERATURE_TOLERANCE = 0.5
# Of the other axes, relative to the end of the grid: a request for 0.7 must match 0.7 rounded to float32.
AXIS_TOLERANCE = 1e-7
MAX_WEIGHT_SUM = 2.5

Weights = list[tuple[int, float]]


def compute_state_weights(info: EntryInfo, temperature: float | None, state: State | None = None) -> Weights:
    """Compute the interpolation weights of an entry's states.

    If `info.has_alternative_weights`, the rule is the one against which the interpolation error is estimated:
    linear in T instead of quadratic, or linear in sqrt(T) instead of linear in T.
    On the other axes it is quadratic where there is a third node.
    `info.is_always_linear` excludes the quadratic rule, as format version 1 specifies.

    Parameters
    ----------
    info : EntryInfo
    temperature : float or None
        In K. Ignored if the entry specifies no temperature. None is valid only if it has at most one.
    state : mapping of str to float, optional
        The coordinates on the other axes. An axis with one value may be omitted, and names of axes that the
        entry does not have are ignored; see `check_state_names`.

    Returns
    -------
    list of (int, float)
        Ascending state indices, with weights that sum to 1. Some weights may be negative.

    Raises
    ------
    InputError
        If a required coordinate is missing, or is outside the stored range by more than the tolerance.
    """
    weights = compute_temperature_weights(info, temperature)
    coordinates = {name.casefold(): value for name, value in (state or {}).items()}
    if missing := [a for a in info.axes if len(a.values) > 1 and a.name.casefold() not in coordinates]:
        raise InputError(
            f"{info.name} is tabulated over {format_axes(missing)}. "
            f"Give the material a state with {' and '.join(axis.name for axis in missing)}"
        )
    stride = max(1, len(info.temperatures))
    for axis in reversed(info.axes):
        coordinate = coordinates.get(axis.name.casefold(), axis.values[0])
        weights = [
            (node * stride + index, node_weight * weight)
            for node, node_weight in compute_axis_weights(info, axis, coordinate)
            for index, weight in weights
        ]
        stride *= len(axis.values)
    return weights


def check_state_names(infos: Iterable[EntryInfo], state: State | None) -> None:
    """Raise InputError if `state` has a coordinate that is an axis of none of the entries `infos`."""
    if not state:
        return
    entries = list(infos)
    axis_names = {axis.name.casefold(): axis.name for info in entries for axis in info.axes}
    if unknown := [name for name in state if name.casefold() not in axis_names]:
        raise InputError(
            f"the state gives {unknown[0]}, which is not an axis of "
            f"{format_names([info.name for info in entries]) or 'a void'}; "
            f"the axes other than temperature are: {', '.join(axis_names.values()) or 'none'}"
        )


def select_coordinates(infos: Iterable[EntryInfo], state: State | None) -> dict[str, float]:
    """Return the coordinates of `state` that are on an axis of one of the entries `infos`."""
    axis_names = {axis.name.casefold() for info in infos for axis in info.axes}
    return {name: value for name, value in (state or {}).items() if name.casefold() in axis_names}


def compute_axis_weights(info: EntryInfo, axis: StateAxis, coordinate: float) -> Weights:
    """Return the indices into `axis`, one of `info.axes`, and their weights at `coordinate`."""
    stored = axis.values
    lower_limit, upper_limit = (
        stored[i] + sign * AXIS_TOLERANCE * abs(stored[i]) for i, sign in ((0, -1), (-1, 1))
    )
    if not lower_limit <= coordinate <= upper_limit:
        raise InputError(
            f"{info.name} is tabulated over {format_axis(axis)}, "
            f"and {axis.name} = {coordinate:.9g} lies outside that range"
        )
    upper = bisect(stored, coordinate)
    if upper in (0, len(stored)) or stored[upper - 1] == coordinate:
        return [(max(upper - 1, 0), 1.0)]
    indices = _select_nodes(stored, upper, float) if info.has_alternative_weights else [upper - 1, upper]
    return list(
        zip(indices, _compute_lagrange_weights([stored[i] for i in indices], coordinate), strict=True)
    )


def compute_temperature_weights(info: EntryInfo, temperature: float | None) -> Weights:
    """Return one to three indices into `info.temperatures`, and their weights at `temperature` (K)."""
    stored = info.temperatures
    listing = ", ".join(f"{value:g}" for value in stored)
    if temperature is None and len(stored) > 1:
        raise InputError(f"{info.name} is stored at {listing} K: give the material a temperature")
    if temperature is None or not stored:
        return [(0, 1.0)]
    if not stored[0] - TEMPERATURE_TOLERANCE <= temperature <= stored[-1] + TEMPERATURE_TOLERANCE:
        raise InputError(
            f"{info.name} is stored at {listing} K, and {temperature:g} K lies outside that range"
        )
    upper = bisect(stored, temperature)
    if upper in (0, len(stored)) or stored[upper - 1] == temperature:
        return [(max(upper - 1, 0), 1.0)]
    states = [upper - 1, upper] if info.is_always_linear else _select_nodes(stored, upper, sqrt)
    abscissa = sqrt if (len(states) == 3) != info.has_alternative_weights else float
    if info.has_alternative_weights:
        states = [upper - 1, upper]
    nodes = [abscissa(stored[state]) for state in states]
    return list(zip(states, _compute_lagrange_weights(nodes, abscissa(temperature)), strict=True))


def _select_nodes(stored: Sequence[float], upper: int, abscissa: Callable[[float], float]) -> list[int]:
    """Return the node indices for the interval that ends at index `upper`; the same for all of it."""
    midpoint = (abscissa(stored[upper - 1]) + abscissa(stored[upper])) / 2
    candidates = [(float("inf"), [upper - 1, upper])]
    for first in range(max(upper - 2, 0), min(upper, len(stored) - 2)):
        nodes = [abscissa(value) for value in stored[first : first + 3]]
        # The sum of magnitudes peaks at the midpoint. The truncation error grows with the span.
        if (
            len(set(nodes)) == 3
            and sum(map(abs, _compute_lagrange_weights(nodes, midpoint))) <= MAX_WEIGHT_SUM
        ):
            candidates.append((nodes[2] - nodes[0], [first, first + 1, first + 2]))
    return min(candidates)[1]


def _compute_lagrange_weights(nodes: Sequence[float], point: float) -> list[float]:
    return [prod((point - other) / (node - other) for other in nodes if other != node) for node in nodes]
