"""Reaction rates by entry, detector responses, and the scaling of a result to a power.

A *zone* is the regions of one material that have the same sigma-zeros. With the flux Phi integrated over a
zone, the rate of reaction x of entry e in group g is

    rate[e, x, g] = sum over zones of N_e sigma_e,x,g(sigma_0) Phi_g.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.data.balance import IMBALANCE_EXTRA
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.formatting import format_names
from xsarchive_formats.support.validation import prefix_errors
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.materials.shielded_entry import MixturePart
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.assignment import expand_spectrum, get_region_material
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.problem.response import Response
from xsarchive_runtime.results.result import Result

_JOULES_PER_EV = 1.602176634e-19
# Extras that are not cross sections: spectra, speeds, constants, yields, and mean cosines and lethargy gains.
_NON_REACTION_EXTRAS = re.compile(
    rf"chi.*|inverse_velocity|decay_rate|atomic_weight_ratio|{IMBALANCE_EXTRA}|beta|nu|mubar|xi|gamma|mt25\d"
)
_SCALED_FIELDS = ("flux", "current", "region_flux", "scatter_rate", "fission_production", "absorption_rate")

Reactions = dict[str, np.ndarray]  # reaction -> [group]


class MaterialZone(NamedTuple):
    """The regions of the material `name` that are shielded alike."""

    name: str
    material: Material
    regions: list[int]
    load_parts: Callable[[], tuple[list[MixturePart], int]]  # `Store.load_parts` of its mixture

    @property
    def parts(self) -> list[MixturePart]:
        """The stored states, not yet shielded. They are not kept, as they would outweigh the material."""
        return self.load_parts()[0]

    def iterate_shielded_parts(self, entry: str | None = None) -> Iterator[MixturePart]:
        """Yield the stored states of `entry`, or of all entries, shielded as in the solve."""
        for part in self.parts:
            if entry in (None, part.name):
                yield part.apply_shielding(self.material.sigma_zero.get(part.name))

    def compute_cross_sections(self, entry: str | None = None) -> Reactions:
        """Return the cross sections of `entry`, or their sum over all entries, in 1/cm."""
        sums: Reactions = {}
        for part in self.iterate_shielded_parts(entry):
            for reaction, values in compute_part_cross_sections(part).items():
                sums[reaction] = sums.get(reaction, 0) + values
        return sums


def list_zones(
    store: Store, problem: Problem, materials: Mapping[str, Material], region_names: Sequence[str], order: int
) -> list[MaterialZone]:
    """Group the regions, whose materials are `region_names`, by the result of `mix_materials`."""
    regions: dict[tuple[str, Material], list[int]] = {}
    for region, name in enumerate(region_names):
        regions.setdefault((name, get_region_material(materials, name, region)), []).append(region)
    return [
        MaterialZone(name, material, indices, partial(store.load_parts, problem.get_mixture(name), order))
        for (name, material), indices in regions.items()
    ]


def compute_part_cross_sections(part: MixturePart) -> Reactions:
    """Return each cross section of a shielded `part` times its weight, in 1/cm."""
    entry, group_count = part.entry, len(part.entry.total)
    reactions = {"total": part.weight * entry.total, "nu_scatter": part.compute_row_sums("scatter")}
    if entry.fission is not None or "fission" in entry.band_rates:
        reactions["nu_fission"] = part.compute_row_sums("fission")
    for name, values in entry.extras.items():
        by_group = values.sum(axis=0) if name == "delayed_nu_fission" and values.ndim == 2 else values
        if by_group.shape == (group_count,) and not _NON_REACTION_EXTRAS.fullmatch(name):
            reactions.setdefault(name, part.weight * np.asarray(by_group, np.float64))
    return reactions


class EntryReactionRates(Mapping[str, Reactions]):
    """`Result.entry_reaction_rates`. Each item is computed on access, as all can outweigh the flux.

    Parameters
    ----------
    zones : Sequence[MaterialZone]
    region_integrals : numpy.ndarray
        The flux integrated over each region, in cm/s, shape [region, group].
    """

    def __init__(self, zones: Sequence[MaterialZone], region_integrals: np.ndarray) -> None:
        self._zones: dict[str, list[tuple[MaterialZone, np.ndarray]]] = {}
        for zone in zones:
            self._zones.setdefault(zone.name, []).append((zone, region_integrals[zone.regions].sum(axis=0)))

    @cached_property
    def _keys(self) -> dict[str, tuple[str, str]]:
        compositions = {name: zones[0][0].material.composition for name, zones in self._zones.items()}
        return {f"{name}/{entry}": (name, entry) for name in compositions for entry in compositions[name]}

    def __getitem__(self, key: str) -> Reactions:
        name, entry = self._keys[key]
        rates: Reactions = {}
        for zone, flux in self._zones[name]:
            for reaction, values in zone.compute_cross_sections(entry).items():
                rates[reaction] = rates.get(reaction, 0) + values * flux
        return rates

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<reaction rates of {format_names(list(self))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the rates and not the decoded entries."""
        return dict, (dict(self),)


def build_response_functions(problem: Problem, zones: Sequence[MaterialZone], group_count: int) -> np.ndarray:
    """Return the factors on the flux of each of `problem.responses`, shape [response, region, group]."""
    functions = np.zeros((len(problem.responses), sum(len(zone.regions) for zone in zones), group_count))
    for function, (name, response) in zip(functions, problem.responses.items(), strict=True):
        with prefix_errors(f"response {name}"):
            weights = 1.0 if response.weights is None else response.weights
            for zone in (zone for zone in zones if zone.name == response.material):
                function[zone.regions] = _select_cross_section(zone, response)
            function *= expand_spectrum("weights", weights, group_count)
    return functions


def _select_cross_section(zone: MaterialZone, response: Response) -> np.ndarray | float:
    if response.reaction is None:
        return 1.0
    reactions, reaction = zone.compute_cross_sections(response.entry), response.reaction
    if reaction not in reactions:
        raise InputError(
            f"{response.entry or zone.name} has no reaction {reaction!r}; "
            f"it has {', '.join(reactions) or 'none'}"
        )
    # A missing threshold reaction is zero, but every entry absorbs and every fissile entry fissions.
    is_required = reaction in ("absorption", "fission", "kappa_fission")
    if response.entry is None and is_required and reaction not in zone.material.reactions:
        raise InputError(f"only some entries of {zone.name} have {reaction!r}: state the entry")
    return reactions[reaction]


def build_power_function(problem: Problem, zones: Sequence[MaterialZone], group_count: int) -> np.ndarray:
    """Return the fission energy for each unit of path length, in J/cm, shape [region, group]."""
    reaction = "kappa_fission" if problem.energy_per_fission is None else "fission"
    function = np.zeros((sum(len(zone.regions) for zone in zones), group_count))
    for zone in (zone for zone in zones if zone.material.fissile):
        if not np.any(zone.material.reactions.get(reaction, 0)):
            hint = ": state energy_per_fission, in eV" * (problem.energy_per_fission is None)
            raise InputError(f"power needs {reaction!r} for each fissile entry of {zone.name}{hint}")
        function[zone.regions] = zone.material.reactions[reaction]
    return function * (problem.energy_per_fission or 1.0) * _JOULES_PER_EV


def integrate_region_flux(region_flux: np.ndarray, region_volumes: np.ndarray | None) -> np.ndarray:
    """Return the volume integrals [region, group] of the mean fluxes `region_flux`."""
    assert region_volumes is not None
    return region_flux * region_volumes[:, None]


def scale_to_power(result: Result, power_function: np.ndarray, power: float) -> Result:
    """Return `result` with its flux and rates scaled to `power` in W, given `build_power_function`."""
    factor = power / float(
        np.vdot(power_function, integrate_region_flux(result.region_flux, result.region_volumes))
    )
    scaled = {name: factor * getattr(result, name) for name in _SCALED_FIELDS}
    for name in ("reaction_rates", "leakage", "balance"):
        scaled[name] = {key: factor * values for key, values in getattr(result, name).items()}
    return replace(result, **scaled)
