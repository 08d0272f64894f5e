"""The few-group constants of one solved case, and the eigenvalue that they give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from xsarchive.few_group.constants import Constants, WeightedZone, collapse_zones
from xsarchive.few_group.groups import CoarseGroups
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.data.record import DEFERRED_DEFECTS
from xsarchive_formats.data.states import select_coordinates
from xsarchive_formats.errors import XsArchiveError
from xsarchive_formats.support.formatting import format_names
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.assignment import mix_materials
from xsarchive_runtime.problem.problem import Mixture, Problem
from xsarchive_runtime.results.entry_rates import MaterialZone, integrate_region_flux, list_zones
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem

_FLUX_FLOOR = 1e-100  # relative to the largest; gives equal weights to the groups that no neutron reaches
_DENSITY_FLOOR = 1e-30  # atoms/barn-cm; gives a weight to an entry of zero density


class CollapsedEntry(NamedTuple):
    """One entry of the output in one case."""

    constants: Constants
    flux: np.ndarray  # [coarse group]: the weight of the constants
    source_entries: tuple[str, ...]
    temperature: float | None  # K, if all of its zones have the same


class CollapsedCase(NamedTuple):
    """The entries of one case, its fine-group k, and the k of the same problem with those entries."""

    entries: dict[str, CollapsedEntry]
    k: float | None
    few_group_k: float | None
    notes: tuple[str, ...]
    critical_value: float | None = None  # of a criticality search


@dataclass(frozen=True)
class CaseCollapser:
    """The picklable function that collapses a solved case. `collapse` describes the attributes."""

    groups: CoarseGroups
    materials: Sequence[str]
    homogenised_name: str | None
    by_entry: bool
    legendre_order: int | None

    def __call__(self, store: Store, problem: Problem, result: Result) -> CollapsedCase:
        """Collapse the cross sections of `store` with the flux of `result`, the solution of `problem`."""
        order = _find_valid_order(store, problem, result.legendre_order)
        integrals = integrate_region_flux(result.region_flux, result.region_volumes)
        floor, notes = _FLUX_FLOOR * integrals.max(), list(result.notes)
        if (empty := np.flatnonzero(self.groups.sum_groups(integrals.max(axis=0)) <= floor)).size:
            numbers = format_names([str(group + 1) for group in empty])
            notes.append(f"fine groups have equal weights in the coarse groups without flux: {numbers}")
        integrals = np.maximum(integrals, floor)
        materials = mix_materials(store, problem, order)
        zones_by_entry: dict[str, list[WeightedZone]] = {}
        for zone in list_zones(store, problem, materials, result.region_names, order):
            if zone.name in self.materials:
                weighted = WeightedZone(zone, integrals[zone.regions].sum(axis=0))
                for name, part in self._assign_zone(store, problem.get_mixture(zone.name), weighted, order):
                    zones_by_entry.setdefault(name, []).append(part)
        entries = {name: self._collapse_entry(zones) for name, zones in zones_by_entry.items()}
        few_group_k = None
        if result.k is not None and set(self.materials) == set(problem.geometry.materials):
            try:
                few_group_k = self._solve_few_groups(entries, problem, result)
            except XsArchiveError as error:
                notes.append(f"the problem has no few-group k to compare with: {error}")
        return CollapsedCase(entries, result.k, few_group_k, tuple(notes))

    def count_entries(self, problem: Problem) -> int:
        """Return the number of entries into which `problem` is collapsed."""
        compositions = [problem.get_mixture(name).composition for name in set(self.materials)]
        if self.by_entry:
            return len({name for composition in compositions for name in composition})
        return 1 if self.homogenised_name else sum(map(bool, compositions))

    def _assign_zone(
        self, store: Store, mixture: Mixture, weighted: WeightedZone, order: int
    ) -> Iterator[tuple[str, WeightedZone]]:
        """Yield each entry of the output to which a zone of `mixture` contributes, and the contribution."""
        zone = weighted.zone
        if not self.by_entry:
            if self.homogenised_name or mixture.composition:
                yield self.homogenised_name or zone.name, weighted
            return
        for name, density in mixture.composition.items():
            info = store.get_entry_info(name)
            nuclide = Mixture(
                {name: 1.0}, mixture.temperature, state=select_coordinates([info], mixture.state)
            )
            is_tabulated = len(info.sigma_zeros) > 1
            material = store.material(
                nuclide.composition,
                nuclide.temperature,
                order,
                state=nuclide.state,
                sigma_zero={name: zone.material.sigma_zero.get(name, np.inf)} if is_tabulated else None,
            )
            nuclide_zone = MaterialZone(
                name, material, zone.regions, partial(store.load_parts, nuclide, order)
            )
            yield name, WeightedZone(nuclide_zone, max(density, _DENSITY_FLOOR) * weighted.flux)

    def _collapse_entry(self, zones: Sequence[WeightedZone]) -> CollapsedEntry:
        materials = [zone.material for zone, _ in zones]
        temperatures = {material.temperature for material in materials if material.composition}
        return CollapsedEntry(
            collapse_zones(zones, self.groups, self.by_entry),
            self.groups.sum_groups(np.sum([flux for _, flux in zones], axis=0)),
            tuple(dict.fromkeys(name for material in materials for name in material.composition)),
            temperatures.pop() if len(temperatures) == 1 else None,
        )

    def _solve_few_groups(
        self, entries: Mapping[str, CollapsedEntry], problem: Problem, result: Result
    ) -> float | None:
        """Return k of `problem` with the few-group `entries`, on the mesh and angles of `result`."""
        compositions: dict[str, Mapping[str, float]] = {}
        for name in problem.geometry.materials:
            entry = self.homogenised_name or name
            compositions[name] = (
                problem.get_mixture(name).composition
                if self.by_entry
                else {entry: 1.0}
                if entry in entries
                else {}
            )
        library = Library(
            self.groups.group_count,
            self.groups.edges,
            (Entry.from_states(name, [entry.constants.data]) for name, entry in entries.items()),
        )
        order = result.legendre_order
        settings = replace(
            problem.solver,
            legendre_order=order if self.legendre_order is None else min(order, self.legendre_order),
        )
        few_group_problem = Problem(
            {name: Mixture(composition) for name, composition in compositions.items()},
            problem.geometry,
            settings,
        )
        return solve_problem(
            Store(library),
            few_group_problem,
            discretisation=result.discretisation,
            estimate_error=False,
            allow_untrusted=True,
        ).k


def _find_valid_order(store: Store, problem: Problem, solved_order: int) -> int:
    """Return the highest Legendre order up to which every entry of `problem` has complete, valid data."""
    infos = list(map(store.get_entry_info, problem.get_entry_names()))
    limits = [max((info.order for info in infos), default=0)]
    for info in infos:
        limits += [
            defect.min_order - 1 for defect in info.record.defects if defect.code not in DEFERRED_DEFECTS
        ]
        limits += [info.order] if info.order < (info.record.source_order or 0) else []
    return max(solved_order, min(limits))
