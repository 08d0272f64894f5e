"""Writer of OpenMC's multigroup (MGXS) HDF5 files.

OpenMC scatters every neutron that is not absorbed, and multiplies its weight by the multiplicity m. It has
the library's P0 matrix if, in each group g,

    m[g] (Sigma_t[g] - Sigma_a[g]) = sum_h S_0[g, h]
"""

import re
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.delayed import get_group_vector
from xsarchive_formats.data.library import EXTRAS
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.exported_records import RECORD_KEY, format_json_record
from xsarchive_formats.readers.files import MAX_DENSE_BYTES
from xsarchive_formats.readers.openmc import BOLTZMANN, DATASETS, EXTRA_NAMES, SCATTER_SHAPE
from xsarchive_formats.readers.openmc_scattering import PADDED_ATTRIBUTE
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_formats.support.ragged import find_row_extents, index_runs
from xsarchive_formats.writers.angular import TABLE_POINT_COUNT, build_tables, compute_clipping_shift
from xsarchive_formats.writers.common import (
    ASSUMED_NU,
    ExportJob,
    ExportState,
    get_atomic_weight_ratio,
    make_unique_label,
)
from xsarchive_formats.writers.marker import EXPORT_MARKER, HDF5_MARKER_ATTRIBUTE
from xsarchive_formats.writers.openmc_fission import build_fission_datasets, get_writable_delayed_data

_DEFAULT_TEMPERATURE = 294.0  # K
_MIN_REPORTED_SHIFT = 0.005  # of a mean cosine
_DATASET_NAMES = {extra: dataset for dataset, extra in EXTRA_NAMES.items()}


def write_openmc(path: Path, job: ExportJob) -> None:
    """Write an OpenMC MGXS file with one HDF5 group per entry.

    Parameters
    ----------
    path : Path
        Output file.
    job : ExportJob
        The export, which receives the notes on data loss.
    """
    library = job.library
    for name, info in library.entries.items():
        for lower, upper in pairwise(info.temperatures):
            if _format_temperature_label(lower) == _format_temperature_label(upper):
                raise InputError(
                    f"{name}: OpenMC rounds temperatures to 1 K, and cannot distinguish {lower:g} K from "
                    f"{upper:g} K. Export one at a time with --temperature, or use another format"
                )
    family_count = _count_families(job)
    # OpenMC cannot mix a P0 entry with one of a higher order.
    min_order = min(1, max(info.order for info in library.entries.values()))
    # HDF5 itself cannot recover from a failed write, so Python does the writing and reports a full disk.
    with path.open("w+b") as stream, import_optional("h5py", "convert").File(stream, "w") as root:
        root.attrs.update({"filetype": np.bytes_("mgxs"), "version": [1, 0], "delayed_groups": family_count})
        root.attrs[HDF5_MARKER_ATTRIBUTE] = np.bytes_(EXPORT_MARKER)
        root.attrs[RECORD_KEY] = True
        root.attrs["energy_groups"] = library.groups
        root.attrs["group structure"] = job.get_edges()[::-1]
        used_names: set[str] = set()
        for name, states in groupby(job.iterate_states(), lambda state: state.name):
            info = library.entries[name]
            material = root.create_group(_sanitise_name(name, used_names, job))
            is_tabular, order = job.scatter_format == "tabular", max(info.order, min_order)
            material.attrs.update(
                {"fissionable": info.fissile, "order": TABLE_POINT_COUNT if is_tabular else order}
            )
            if order > info.order and not is_tabular:
                material.attrs[PADDED_ATTRIBUTE] = True
            text_attributes = {
                "representation": "isotropic",
                "scatter_format": job.scatter_format,
                "scatter_shape": SCATTER_SHAPE,
            }
            material.attrs.update({key: np.bytes_(text) for key, text in text_attributes.items()})
            # A variable-length string, as a fixed-length attribute is limited to 64 kB.
            material.attrs[RECORD_KEY] = format_json_record(job.build_exported_info(name), job.provenance)
            shift = max(_write_state(material, state, family_count, order, job) for state in states)
            if shift >= _MIN_REPORTED_SHIFT:
                job.add_note(
                    "OpenMC clips negative Legendre series, which moves a group's mean cosine by up to "
                    f"{shift:.2f}; --scatter-format tabular writes non-negative distributions that keep it",
                    name,
                )
        nuclides = [
            name
            for name in root
            if root[name].attrs["fissionable"] and "atomic_weight_ratio" in root[name].attrs
        ]
        if len(nuclides) > 1:
            job.add_note(
                "OpenMC mixes the spectra of fissile nuclides with the same weights in every group, "
                "and their delayed families by index: --problem writes exact mixtures"
            )


def _count_families(job: ExportJob) -> int:
    if job.spectrum_fluxes is not None:
        return 0
    fissile = (job.library.read(name) for name, info in job.library.entries.items() if info.fissile)
    return max(
        (len(delayed.rates) for delayed in map(get_writable_delayed_data, fissile) if delayed), default=0
    )


def _format_temperature_label(temperature: float) -> str:
    """Return the label that OpenMC derives from kT, whose rounding decides a half-kelvin value."""
    return f"{int(temperature * BOLTZMANN / BOLTZMANN + 0.5)}K"


def _sanitise_name(name: str, used_names: set[str], job: ExportJob) -> str:
    """Return a unique HDF5 name. In HDF5, a slash separates groups and "." denotes the containing group."""
    safe_name = make_unique_label(re.sub(r"[/\x00-\x1f]|^\.$", "_", name), used_names)
    if safe_name != name:
        job.add_note(f"{name!r} is written as {safe_name!r}")
    return safe_name


def _write_state(material: Any, state: ExportState, family_count: int, order: int, job: ExportJob) -> float:
    """Write one temperature, and return the largest shift of a mean cosine by OpenMC's clipping."""
    data, temperature = state.data, _DEFAULT_TEMPERATURE if state.temperature is None else state.temperature
    if state.temperature is None:
        job.add_note(
            f"the format needs a temperature and the source has none: {temperature:g} K is written",
            state.name,
        )
    if ratio := get_atomic_weight_ratio(data):
        material.attrs["atomic_weight_ratio"] = ratio
    if data.scatter[0].min() < 0:
        job.add_note(
            "negative P0 transfers are written unclipped, but Monte Carlo cannot sample them", state.name
        )
    material.require_group("kTs")[_format_temperature_label(temperature)] = temperature * BOLTZMANN

    fission, written = (
        build_fission_datasets(state, family_count, job) if data.nu_fission is not None else ({}, [])
    )
    written += ["atomic_weight_ratio"] * bool(ratio)
    arrays, used_names = {}, set(DATASETS)
    for name in data.extras:
        per_group = EXTRAS.get(name, "[group]") == "[group]" and name not in (
            "prompt_nu_fission",
            "chi_prompt",
        )
        if per_group and (values := get_group_vector(data, name)) is not None:
            arrays[_sanitise_name(_DATASET_NAMES.get(name, name), used_names, job)] = values
            written.append(name)
    job.note_dropped(state, written)

    absorption, multiplicity = _compute_absorption_and_multiplicity(state, job)
    first, last = find_row_extents((data.scatter != 0).any(axis=0))
    source, offset = index_runs(last - first + 1)
    moments, shift = data.scatter[:, source, first[source] + offset], 0.0
    if job.scatter_format == "tabular":
        limits.check_limit(
            "the size in bytes of scatter_matrix", 8 * len(source) * TABLE_POINT_COUNT, MAX_DENSE_BYTES
        )
        job.add_note(
            "scattering is tabulated: P0 and the mean cosines are kept, and higher moments are approximate"
        )
        angular_values = build_tables(moments, source)
    else:
        shift = compute_clipping_shift(moments, source) if len(moments) > 1 else 0.0
        angular_values = np.pad(moments.T, ((0, 0), (0, order + 1 - len(moments))))
    arrays |= {
        **fission,
        "total": data.total,
        "absorption": absorption,
        "scatter_data/g_min": first + 1,
        "scatter_data/g_max": last + 1,
        "scatter_data/scatter_matrix": angular_values.ravel(),
        "scatter_data/multiplicity_matrix": multiplicity[source],
    }
    group = material.create_group(_format_temperature_label(temperature))
    for name, values in arrays.items():
        is_compressible = values.size > 4096 and (name.endswith("multiplicity_matrix") or values.ndim > 1)
        group.create_dataset(name, data=values, **({"compression": 1} if is_compressible else {}))
    return shift


def _compute_absorption_and_multiplicity(state: ExportState, job: ExportJob) -> tuple[np.ndarray, np.ndarray]:
    """Return the absorption and the multiplicity per group that reproduce the P0 row sums."""
    data = state.data
    emitted, fission, stored = (
        data.scatter[0].sum(axis=1),
        get_group_vector(data, "fission"),
        get_group_vector(data, "absorption"),
    )
    # One of OpenMC's estimates of k scores fission at each absorption, so fissile groups need some.
    min_absorption = np.minimum(
        data.get_production() / ASSUMED_NU if fission is None else fission, data.total / 2
    )
    absorption = np.where(data.total > emitted, data.total - emitted, min_absorption)
    if stored is None:
        job.add_note("absorption is not stored: it is written as the total less scattering", state.name)
    else:
        scattering = data.total - stored
        is_consistent = (stored >= 0) & (
            abs(emitted - 3 * scattering) <= 2.5 * scattering + 1e-6 * data.total
        )
        if not is_consistent.all():
            job.add_note(
                "where the stored absorption is far from balance, total less scattering is written",
                state.name,
            )
        absorption = np.where(is_consistent, stored, absorption)
    scattering = data.total - absorption
    return absorption, np.divide(emitted, scattering, out=np.ones(len(emitted)), where=scattering > 0)
