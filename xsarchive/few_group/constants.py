"""Flux-weighted constants of one entry, from fine groups g, h to coarse groups G, H.

With the flux Phi_z integrated over each zone z, and Phi_G its sum over the zones and over g in G,

    Sigma_G = sum_z sum_(g in G) Sigma_z,g Phi_z,g / Phi_G
    S_l[G, H] = sum_z sum_(g in G, h in H) S_l,z[g, h] Phi_z,g / Phi_G

and likewise for fission, so every reaction rate is preserved. The transport cross section preserves the
current J that a unit gradient of the spectrum Phi drives in the P1 equation of the homogenised zones:

    Sigma_t,h J_h - sum_g S_1[g, h] J_g = Phi_h,    Sigma_tr,G = Phi_G / J_G.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from xsarchive.few_group.groups import CoarseGroups
from xsarchive_formats.data.balance import IMBALANCE_EXTRA, compute_imbalance
from xsarchive_formats.data.delayed import DelayedData, get_group_vector, mix_families
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.mixing import FISSION_EXTRAS
from xsarchive_runtime.backend.memory import check_memory
from xsarchive_runtime.materials.shielded_entry import MixturePart
from xsarchive_runtime.results.entry_rates import MaterialZone, Reactions, compute_part_cross_sections

# A sum of one of these is incomplete if an entry lacks it. Any other missing reaction is zero.
_UNIVERSAL_REACTIONS = ("absorption", "capture", "heating", "transport")
_DENSE_MATRIX_COUNT = 4  # of the fine groups, to solve the P1 equation


class WeightedZone(NamedTuple):
    """A zone, and its positive weight in each fine group: the flux integrated over it."""

    zone: MaterialZone
    flux: np.ndarray


class Constants(NamedTuple):
    """The few-group data of one entry in one case."""

    data: CrossSections  # fission is a matrix
    incomplete_extras: frozenset[str]  # the reactions that an entry of the source lacks, and must have
    stated_extras: frozenset[str]  # the reactions that any entry of the source has
    notes: tuple[str, ...]


def collapse_zones(zones: Sequence[WeightedZone], groups: CoarseGroups, is_nuclide: bool) -> Constants:
    """Collapse `zones` to one set of constants.

    Parameters
    ----------
    zones : sequence of WeightedZone
        The zones to homogenise.
    groups : CoarseGroups
    is_nuclide : bool
        Whether the result will be mixed with others, so that its transport cross section must be additive.

    Returns
    -------
    Constants
        In the units of the zones' materials.
    """
    fine_flux = np.sum([flux for _, flux in zones], axis=0)
    coarse_flux = groups.sum_groups(fine_flux)
    order = max(zone.material.order for zone, _ in zones)
    scatter, fission = (
        np.zeros((order + 1, groups.group_count, groups.group_count)),
        np.zeros((groups.group_count,) * 2),
    )
    for zone, flux in zones:
        spectra = groups.split_spectrum(flux) / coarse_flux[:, None]
        for moment in range(zone.material.order + 1):
            scatter[moment] += groups.sum_groups(zone.material.scatter_source(spectra, moment))
        fission += groups.sum_groups(zone.material.fission_source(spectra))
    collisions = np.sum([zone.material.total * flux for zone, flux in zones], axis=0)
    total = groups.sum_groups(collisions) / coarse_flux

    parts = [
        _WeightedPart.from_part(part, flux) for zone, flux in zones for part in zone.iterate_shielded_parts()
    ]
    rates, incomplete_extras = _sum_reaction_rates(parts)
    extras = {name: groups.sum_groups(rate) / coarse_flux for name, rate in rates.items()}
    fissile_parts = [part for part in parts if part.data.nu_fission is not None]
    extras |= _collapse_fission_spectra(fissile_parts, groups, coarse_flux)
    if (inverse_velocity := _average_inverse_velocity(parts)) is not None:
        extras["inverse_velocity"] = groups.sum_groups(inverse_velocity * fine_flux) / coarse_flux
    notes = []
    if "chi_delayed" in extras and not all(DelayedData.from_cross_sections(p.data) for p in fissile_parts):
        notes.append("the delayed families omit the fissile entries that have no delayed data")
    if not order and "transport" not in rates and total.any():
        notes.append("the source has no P1 moment, so the transport cross section assumes isotropy")
    if order or "transport" not in rates:
        extras["transport"] = total - scatter[1:2].sum(axis=(0, 2))  # the out-scatter approximation
    if not is_nuclide:
        fine_total = (collisions if order else rates.get("transport", collisions)) / fine_flux
        current = groups.sum_groups(_solve_current(zones, fine_total, fine_flux))
        np.divide(coarse_flux, current, out=extras["transport"], where=np.isfinite(current) & (current > 0))
    elif (mass := parts[0].data.extras.get("atomic_weight_ratio")) is not None:
        extras["atomic_weight_ratio"] = np.asarray(mass, np.float64)
    data = CrossSections(total, scatter, fission if fissile_parts else None, None, extras)
    stated_extras = frozenset(name for part in parts for name in part.reactions)
    return Constants(data, frozenset(incomplete_extras - {"transport"}), stated_extras, tuple(notes))


class _WeightedPart(NamedTuple):
    """One stored state of an entry, shielded as in a zone, and its weight times the zone's flux."""

    data: CrossSections  # without matrices: `nu_fission` holds the row sums
    reactions: Reactions
    flux: np.ndarray

    @classmethod
    def from_part(cls, part: MixturePart, zone_flux: np.ndarray) -> Self:
        reactions, extras = compute_part_cross_sections(part._replace(weight=1.0)), part.entry.extras
        total, row_sums = reactions.pop("total"), reactions.pop("nu_scatter", np.zeros(len(zone_flux)))
        data = CrossSections(total, np.empty(0), reactions.pop("nu_fission", None), None, extras)
        reactions.pop("delayed_nu_fission", None)
        if (imbalance := compute_imbalance(total, row_sums, extras)).any():
            reactions[IMBALANCE_EXTRA] = imbalance
        return cls(data, reactions, part.weight * zone_flux)


def _sum_reaction_rates(parts: Sequence[_WeightedPart]) -> tuple[Reactions, set[str]]:
    """Return the fine-group rate of each reaction, and the names of those whose sum would be incomplete."""
    rates: Reactions = {}
    missing: set[str] = set()
    for data, reactions, flux in parts:
        required = _UNIVERSAL_REACTIONS + (() if data.nu_fission is None else FISSION_EXTRAS)
        missing |= set(required) - reactions.keys()
        for name, values in reactions.items():
            rates[name] = rates.get(name, 0) + values * flux
    return {name: rate for name, rate in rates.items() if name not in missing}, missing


def _collapse_fission_spectra(
    fissile_parts: Sequence[_WeightedPart], groups: CoarseGroups, coarse_flux: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the delayed families and the prompt spectrum. Spectra are weighted by their emission rates."""
    extras: dict[str, np.ndarray] = {}
    families, prompt_emission = [], []
    for data, reactions, flux in fissile_parts:
        if delayed := DelayedData.from_cross_sections(data):
            rates, spectra = groups.sum_groups(delayed.rates * flux), groups.sum_groups(delayed.spectra)
            families.append((1.0, DelayedData(rates, spectra, delayed.decay)))
        if (chi := get_group_vector(data, "chi_prompt")) is not None and "prompt_nu_fission" in reactions:
            prompt_emission.append((reactions["prompt_nu_fission"] @ flux, groups.sum_groups(chi)))
    if families:
        mixed = mix_families(families)
        extras |= mixed._replace(rates=mixed.rates / coarse_flux).to_extras()
    if len(prompt_emission) == len(fissile_parts) and sum(rate for rate, _ in prompt_emission) > 0:
        weights, chis = zip(*prompt_emission, strict=True)
        extras["chi_prompt"] = np.average(chis, axis=0, weights=weights)
    return extras


def _average_inverse_velocity(parts: Sequence[_WeightedPart]) -> np.ndarray | None:
    """Return the mean inverse velocity of each fine group in s/cm, over the parts that state it."""
    stated = [
        (values, flux)
        for data, _, flux in parts
        if (values := get_group_vector(data, "inverse_velocity")) is not None
    ]
    if not stated:
        return None
    vectors, weights = zip(*stated, strict=True)
    return np.average(vectors, axis=0, weights=weights)


def _solve_current(zones: Sequence[WeightedZone], total: np.ndarray, fine_flux: np.ndarray) -> np.ndarray:
    """Solve the P1 equation for J, of shape (fine group,). It is not finite if there is no solution."""
    anisotropic_zones = [(zone.material, flux) for zone, flux in zones if zone.material.order]
    if not anisotropic_zones:
        return np.divide(fine_flux, total, out=np.full(len(total), np.inf), where=total > 0)
    check_memory(f"the P1 equation of {len(total):,} groups", _DENSE_MATRIX_COUNT * 8 * len(total) ** 2)
    matrix = np.diag(total)
    for material, flux in anisotropic_zones:
        matrix -= material.scatter_source(np.diag(flux / fine_flux), 1)
    with suppress(np.linalg.LinAlgError):
        return np.linalg.solve(matrix.T, fine_flux)
    return np.full(len(total), np.inf)
