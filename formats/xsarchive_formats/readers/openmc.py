"""Reader of OpenMC's multigroup (MGXS) HDF5 files, one entry and temperature at a time.

Angle-dependent data are averaged with the solid-angle fraction of each bin as its weight.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.balance import IMBALANCE_EXTRA, remove_noise
from xsarchive_formats.data.delayed import MAX_DELAYED_FAMILIES
from xsarchive_formats.data.library import CrossSections, Entry
from xsarchive_formats.data.record import MACROSCOPIC, MICROSCOPIC
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.checks import note_imbalance, select_finite_extras
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.exported_records import RECORD_KEY, parse_json_record
from xsarchive_formats.readers.files import LibraryFile, check_size
from xsarchive_formats.readers.hdf5 import Hdf5Group, open_hdf5
from xsarchive_formats.readers.openmc_datasets import DatasetLayout
from xsarchive_formats.readers.openmc_fission import OpenMcFission
from xsarchive_formats.readers.openmc_scattering import (
    MAX_BIN_COUNT,
    ScatteringElements,
    build_moment_projection,
)
from xsarchive_formats.readers.options import ReadOptions

BOLTZMANN = 8.617333262e-5  # eV per kelvin
SCATTER_SHAPE = "[G][G'][Order]"
# The datasets that the reader interprets, which are not carried as named extras.
DATASETS = frozenset(
    {"total", "scatter_data", "nu-fission", "chi", "beta", "decay-rate"}
    | {"prompt-nu-fission", "chi-prompt", "delayed-nu-fission", "chi-delayed"}
)
EXTRA_NAMES = {"kappa-fission": "kappa_fission", "inverse-velocity": "inverse_velocity"}
_MAX_PREVIEW_VALUE_COUNT = 1 << 14  # of the slowest scattering rows, whose balance is checked on opening
_MAX_EAGER_GROUP_COUNT = 10  # up to this size, eager reading costs less than reopening the file


def read_openmc(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read an OpenMC MGXS file.

    Parameters
    ----------
    file : LibraryFile
        The file to read.
    options : ReadOptions
        Reader options.

    Returns
    -------
    LibraryContents
        One entry per material, in the units of the file (barns or 1/cm).
    """
    with open_hdf5(file) as root:
        group_count = root.read_attribute("energy_groups", int)
        check_size(group_count)
        family_count = root.read_attribute("delayed_groups", int, 0)
        limits.check_limit("the number of delayed families", abs(family_count), MAX_DELAYED_FAMILIES)
        limits.check_limit("the number of entries", len(root), limits.MAX_ENTRIES)
        edges = np.asarray(root.read_attribute_array("group structure"), np.float64)
        if edges.shape != (group_count + 1,) or not (np.diff(edges) > 0).all():
            raise InputError(f"its 'group structure' is not {group_count + 1} ascending edges")
        # The files of 2017 store their type as an array, and put the delayed axis last.
        layout = DatasetLayout(
            group_count,
            family_count,
            families_last=np.asarray(root.read_attribute_array("filetype")).ndim > 0,
        )
        materials = [
            PendingEntry(name, partial(_prepare_entry, file, options, layout, name)) for name in root.names
        ]
        records = {
            name: parse_json_record(root.get_group(name).read_attribute(RECORD_KEY, str, "")).record
            for name in (root.names if root.read_attribute(RECORD_KEY, bool, False) else ())
            if root.is_group(name) and root.get_group(name).read_attribute(RECORD_KEY, str, "")
        }
    return LibraryContents(group_count, edges[::-1].copy(), materials, records=records)


def _prepare_entry(
    file: LibraryFile, options: ReadOptions, layout: DatasetLayout, name: str, log: ImportLog
) -> Entry:
    with open_hdf5(file) as root:
        material = root.get_group(name)
        layout = replace(layout, directions=_compute_direction_weights(material, options, log))
        if (
            shape := material.read_attribute("scatter_shape", str, SCATTER_SHAPE)
        ).lower() != SCATTER_SHAPE.lower():
            raise InputError(f"its scatter_shape is {shape}; only {SCATTER_SHAPE} is read")
        projection = build_moment_projection(material, log)
        kt_group = material.get_group("kTs")
        check_size(layout.group_count, projection.shape[0], len(kt_group))
        states = sorted(
            (_convert_to_kelvin(float(kt_group.read_dataset(label, (), (1,)).sum())), label)
            for label in kt_group.names
        )
        if not states:
            raise InputError("it has no temperatures under kTs")
        temperatures, labels = zip(*states, strict=True)
        log.note_dropped(sorted(set(material.names) - {"kTs", *labels}))
        info = EntryInfo(
            name, temperatures, len(projection) - 1, material.read_attribute("fissionable", bool)
        )
        weight_ratio = material.read_attribute("atomic_weight_ratio", float, 0.0)
        hint = f"with an atomic weight ratio, so probably {MICROSCOPIC}"
        log.add_note(hint if weight_ratio > 0 else f"with no atomic weight ratio, so probably {MACROSCOPIC}")
        scales_rows = options.scatter_normalisation == "absorption"
        reader = _OpenMcStateReader(file, layout, info, labels, projection, weight_ratio, scales_rows)
        for label in labels:
            reader.log_notes(material.get_group(label), log)
        reader.log_balance(material.get_group(labels[0]), log)
        if layout.group_count <= _MAX_EAGER_GROUP_COUNT:
            return Entry.from_states(
                name, [reader.from_group(material.get_group(label)) for label in labels], temperatures
            )
    return Entry(info, reader)


def _convert_to_kelvin(energy: float) -> float:
    """Convert kT in eV to K. Rounding absorbs seventh-digit differences in the Boltzmann constant."""
    temperature = energy / BOLTZMANN
    return round(temperature, 1 if math.isclose(temperature, round(temperature, 1), rel_tol=2e-6) else 3)


def _compute_direction_weights(
    material: Hdf5Group, options: ReadOptions, log: ImportLog
) -> np.ndarray | None:
    representation = material.read_attribute("representation", str, "isotropic").lower()
    if representation == "isotropic":
        return None
    if representation != "angle":
        raise InputError(f"its representation is {representation!r}, not 'isotropic' or 'angle'")
    if not options.average_angles:
        raise InputError(
            "its cross sections depend on the neutron's direction: "
            "give --average-angles, or --select other entries"
        )
    polar_count, azimuthal_count = (
        material.read_attribute(key, int) for key in ("num_polar", "num_azimuthal")
    )
    if min(polar_count, azimuthal_count) < 1:
        raise InputError(f"it has {polar_count} polar and {azimuthal_count} azimuthal bins")
    limits.check_limit("the number of directions", polar_count * azimuthal_count, MAX_BIN_COUNT)
    log.add_note("angle-dependent data are averaged over solid angle, as if the flux were isotropic")
    polar_weights = -np.diff(np.cos(np.linspace(0, np.pi, polar_count + 1))) / 2
    return np.outer(polar_weights, np.full(azimuthal_count, 1 / azimuthal_count))


@dataclass(frozen=True, eq=False)
class _OpenMcStateReader:
    file: LibraryFile
    layout: DatasetLayout
    info: EntryInfo
    labels: tuple[str, ...]
    projection: np.ndarray
    weight_ratio: float
    scales_rows: bool

    def __call__(self, state_index: int) -> CrossSections:
        with open_hdf5(self.file) as root:
            return self.from_group(root.get_group(self.info.name).get_group(self.labels[state_index]))

    def _read_extras(self, data: Hdf5Group, log: ImportLog) -> dict[str, np.ndarray]:
        others = [name for name in data.names if name not in DATASETS]
        names = [name for name in others if data.get_shape(name) == self.layout.stored_vector_shape]
        log.note_dropped(sorted(set(others) - set(names)))
        vectors = {name: self.layout.read_array(data, name, require_finite=False) for name in names}
        finite = select_finite_extras(vectors, log)
        return {EXTRA_NAMES.get(name, name): values for name, values in finite.items()}

    def _compute_imbalance(
        self, data: Hdf5Group, total: np.ndarray, elements: ScatteringElements
    ) -> np.ndarray:
        """Return the total less absorption and scattering collisions, or zero where that is unknown."""
        if "absorption" not in data or data.get_shape("absorption") != self.layout.stored_vector_shape:
            return np.zeros(len(total))
        absorption = self.layout.read_array(data, "absorption", require_finite=False)
        return np.nan_to_num(total - absorption - elements.collisions, posinf=0, neginf=0)

    def log_notes(self, data: Hdf5Group, log: ImportLog) -> None:
        """Add to `log` the choices made and the data discarded when the temperature `data` is read."""
        self._read_extras(data, log)
        if "multiplicity_matrix" in data.get_group("scatter_data"):
            log.add_note("the multiplicity matrix is not kept: scattering already counts emitted neutrons")
        if "total" not in data:
            log.add_note("the total is absorption plus scattering, since the file has none")
        if self.info.fissile:
            OpenMcFission(data, self.layout).log_notes(log)

    def log_balance(self, data: Hdf5Group, log: ImportLog) -> None:
        """Add to `log` how the slowest rows balance. Reading all rows would make opening a library slow."""
        if "total" not in data:
            return
        elements = ScatteringElements.from_bands(
            data.get_group("scatter_data"), self.layout, self.projection, _MAX_PREVIEW_VALUE_COUNT
        )
        total = self.layout.read_array(data, "total")
        imbalance = self._compute_imbalance(data, total, elements)
        large = remove_noise(imbalance, total)
        exported = self._read_extras(data, log).get(IMBALANCE_EXTRA, 0)
        note_imbalance(exported + (large if self.scales_rows else large.clip(0)), log)
        if self.scales_rows and (elements.compute_row_factors(total, imbalance - large) != 1).any():
            log.add_note(
                "scattering rows are scaled to the total less absorption, as in OpenMC; "
                "--scatter-normalisation stored keeps them"
            )

    def from_group(self, data: Hdf5Group) -> CrossSections:
        """Read the cross sections from `data`, the HDF5 group of one temperature."""
        extras = self._read_extras(data, ImportLog())
        if self.weight_ratio > 0:
            extras["atomic_weight_ratio"] = np.array([self.weight_ratio])
        elements = ScatteringElements.from_bands(data.get_group("scatter_data"), self.layout, self.projection)
        scatter = elements.build_matrices()
        if "total" in data:
            total = self.layout.read_array(data, "total")
        else:
            total = self.layout.read_array(data, "absorption") + scatter[0].sum(axis=1)
        imbalance = self._compute_imbalance(data, total, elements)
        large = remove_noise(imbalance, total) * ("total" in data)
        if not self.scales_rows:
            large = large.clip(0)  # an excess is then taken for (n,2n)
        elif ((factors := elements.compute_row_factors(total, imbalance - large)) != 1).any():
            scatter *= factors[:, None]
        if large.any():
            extras[IMBALANCE_EXTRA] = large + extras.get(IMBALANCE_EXTRA, 0)
        state, fission = CrossSections(total, scatter, extras=extras), OpenMcFission(data, self.layout)
        if self.info.fissile:
            return fission.add_to(state)
        fission.check_absent()
        return state
