"""Reading a .djx archive. The header is read on opening, and each entry on demand."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.archive.version_1 import build_version_1_records
from xsarchive_formats.codecs import bounded, lossless_tables
from xsarchive_formats.codecs.shared.sections import SHARED_CODECS, SharedSections
from xsarchive_formats.codecs.vectors import decode_vectors
from xsarchive_formats.container.sections import StoredSection, read_container
from xsarchive_formats.data.axes import StateAxis
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.data.record import EntryRecord, Origin, summarise_notes
from xsarchive_formats.data.source import EntryInfo, EntryOperators, check_group_structure
from xsarchive_formats.errors import DamagedArchiveError, InputError, LimitError
from xsarchive_formats.support.atomic_write import PathLike

NEURAL_MODELS = ("ae-djinn", "djinn")
MODELS = ("bounded", "lossless", *NEURAL_MODELS)

# Each module defines decode_entry(section, info, group_count, state, order), as codecs/lossless.py does;
# "normalised" has its own vectors, and defines decode_operators with those parameters.
_CODECS = {
    "bounded": "xsarchive_formats.codecs.bounded",
    "lossless": "xsarchive_formats.codecs.lossless",
    "neural": "xsarchive_formats.codecs.neural.codec",
    "normalised": "xsarchive_formats.codecs.neural.normalised",
}


class Archive:
    """An open .djx archive.

    Parameters
    ----------
    file : path-like or bytes
        The file's path or its contents.
    """

    def __init__(self, file: PathLike | bytes) -> None:
        self.container = read_container(file)
        meta = self.container.meta
        self._entry_sections = {section.name: section for section in self.get_sections("entry")}
        try:
            self.model: str = meta["model"]
            self.groups: int = meta["groups"]
            provenance = _parse_provenance(meta["provenance"])
            if self.model not in MODELS:
                raise InputError(f"its model {self.model!r} is not one of {', '.join(MODELS)}")
            check_group_structure(self.groups, None)
            self.shared_sections = SharedSections(self.get_sections("shared"), self.groups)
            limits.check_limit("the number of entries", len(self._entry_sections), limits.MAX_ENTRIES)
            if not 0 < len(self._entry_sections) == len(self.get_sections("entry")):
                raise InputError("it has no entries, or two of the same name")
            records = self._parse_records(provenance)
            self.entries = {
                name: _parse_entry_info(section, records[name], self.container.version[0])
                for name, section in self._entry_sections.items()
            }
            # The largest bound on the relative error of an element, against the original data.
            self.tolerance = max(record.error_bound for record in records.values())
            self.provenance: Mapping[str, Any] = {"notes": summarise_notes(records)} | provenance
        except LimitError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            cause = error if isinstance(error, InputError) else f"its header is malformed: {error!r}"
            label = "the archive" if isinstance(file, bytes) else file
            raise DamagedArchiveError(f"{label} cannot be read: {cause}") from error

    def _parse_records(self, provenance: Mapping[str, Any]) -> Mapping[str, EntryRecord]:
        for name in self._entry_sections:
            if not 0 <= (tolerance := self.get_encoding_tolerance(name)) < 1:
                raise InputError(f"its tolerance {tolerance} is not between 0 and 1")
        if self.container.version[0] == 1:
            return build_version_1_records(
                self._entry_sections, provenance, tolerance, self.model in NEURAL_MODELS
            )
        table = dict(enumerate(map(EntryRecord.from_dict, self.container.meta["records"])))
        return {name: table[section.meta["record"]] for name, section in self._entry_sections.items()}

    def describe_model(self) -> str:
        """Return the model with its error bound against the original data, such as "bounded to 0.001"."""
        if any(info.record.has_unknown_error for info in self.entries.values()):
            return f"{self.model} encoding of data with an unknown error"
        if self.model == "bounded":
            return f"bounded to {self.tolerance:.7g}"
        if self.model == "lossless" and self.tolerance:
            return f"exact encoding of data bounded to {self.tolerance:.7g}"
        return self.model

    def get_encoding_tolerance(self, name: str) -> float:
        """Return the relative tolerance with which the entry `name` was last encoded; 0 if losslessly."""
        meta = self.container.meta if self.container.version[0] == 1 else self._entry_sections[name].meta
        return float(meta.get("tolerance", 0.0))

    def get_entry_section(self, name: str) -> StoredSection:
        """Return the section of the entry `name`."""
        return self._entry_sections[name]

    @cached_property
    def sha256(self) -> str:
        """The hexadecimal SHA-256 digest of the file."""
        return self.container.compute_sha256()

    def get_sections(self, kind: str) -> list[StoredSection]:
        """Return the sections of one `kind`, such as "entry" or "network", in file order."""
        return [section for section in self.container.sections if section.kind == kind]

    @cached_property
    def edges(self) -> np.ndarray | None:
        """Group edges in eV, descending, with shape (group + 1,); None if the archive has none."""
        for section in self.get_sections("groups"):
            edges = section.read_array("edges", (self.groups + 1,)).astype(np.float64)
            check_group_structure(self.groups, edges)
            return edges
        return None

    def check_integrity(self) -> None:
        """Check every array's checksum, and the group edges. Entries are checked as they are decoded."""
        for section in self.container.sections:
            for key in section.records:
                section.read_bytes(key)
        _ = self.edges

    def load_operators(self, name: str, state: int, order: int) -> EntryOperators:
        """Decode one state as factored matrices; see `Source.load_operators`."""
        section, info = self._entry_sections[name], self.entries[name]
        try:
            if section.meta["codec"] in SHARED_CODECS:
                return self.shared_sections.load_operators(section, info, state, min(order, info.order))
            codec = importlib.import_module(_CODECS[section.meta["codec"]])
            arguments = (section, info, self.groups, state, min(order, info.order))
            if section.meta["codec"] == "normalised":
                operators = codec.decode_operators(*arguments)
            else:
                total, extras = decode_vectors(section, info, self.groups, state)
                scatter, fission, *band_rates = codec.decode_entry(*arguments)
                operators = EntryOperators(total, scatter, fission, extras, *band_rates)
            if not info.sigma_zeros:
                return operators
            table_codec = bounded if "shielded_extras" in section.meta else lossless_tables
            table = table_codec.decode_table(section, info, state, operators)
            table.check_consistency("its table", len(info.sigma_zeros), len(operators.scatter), self.groups)
        except (DamagedArchiveError, LimitError):
            raise
        except InputError as error:
            raise section.make_damage_error(str(error)) from error
        except MemoryError as error:
            raise LimitError(f"entry {name!r} is too large for this machine's memory: {error}") from error
        return replace(operators, shielding=table)

    def library(self) -> Library:
        """Return a library that expands each entry to dense matrices when it is read.

        Raises
        ------
        InputError
            If the archive is neural.
        """
        if self.model in NEURAL_MODELS:
            raise InputError(f"an archive of model {self.model} stores networks instead of matrices")
        entries = (Entry(info, StoredEntryReader(self, name)) for name, info in self.entries.items())
        content = self.container.sections[0].content
        origins = [] if isinstance(content, bytes) else [Origin(content.name, "djx", self.sha256)._asdict()]
        paths = [] if isinstance(content, bytes) else [content.path]
        return Library(self.groups, self.edges, entries, origins, paths=paths)

    def expand_state(self, name: str, state: int) -> CrossSections:
        """Decode the state index `state` of the entry `name` to dense matrices."""
        stored = self.load_operators(name, state, self.entries[name].order)
        scatter = np.stack([moment.to_dense() for moment in stored.scatter])
        fission, table = stored.fission, stored.shielding
        if table is not None:
            # Column 0 of the table and the dense matrices can differ in their last bit.
            scatter = table.scatter.expand_column(scatter, 0)
        data = CrossSections(stored.total, scatter, extras=stored.extras, shielding=table)
        if fission is None:
            return data
        is_outer = len(fission.values) == 0 and fission.blocks.tolist() == [
            [0, self.groups, 0, self.groups, 1]
        ]
        if is_outer and not (table and table.fission and len(table.fission.sources)):
            nu_fission, chi = fission.factors.astype(np.float64).reshape(2, self.groups)
            if abs(chi.sum() - 1) <= 1e-3:
                return replace(data, nu_fission=nu_fission, chi=chi)
        return replace(data, nu_fission=fission.to_dense())


@dataclass(frozen=True)
class StoredEntryReader:
    """The `Entry.read` of an archive's entry. It identifies the section, so that a writer can copy it."""

    archive: Archive
    name: str

    def __call__(self, state: int) -> CrossSections:
        return self.archive.expand_state(self.name, state)


def _parse_provenance(stored: Any) -> dict[str, Any]:
    """Validate the types of the provenance fields that are copied into other files."""
    provenance = dict(stored)
    for key, item_type, type_name in (("notes", str, "strings"), ("sources", dict, "maps")):
        items = provenance.get(key, [])
        if not (isinstance(items, list) and all(isinstance(item, item_type) for item in items)):
            raise InputError(f"its {key} are not a list of {type_name}")
    return provenance


def _parse_entry_info(section: StoredSection, record: EntryRecord, major_version: int) -> EntryInfo:
    meta = section.meta
    if meta["codec"] not in _CODECS and meta["codec"] not in SHARED_CODECS:
        raise InputError(f"entry {section.name!r} uses the unknown codec {meta['codec']!r}")
    if any(type(meta[key]) is not int for key in ("dense_bytes", "nonzero_bytes")):
        raise InputError(f"entry {section.name!r} has sizes that are not integers")
    return EntryInfo(
        section.name,
        tuple(map(float, meta["temperatures"])),
        meta["order"],
        bool(meta["fissile"]),
        tuple(map(float, meta.get("sigma_zeros", ()))),
        tuple(StateAxis(axis["name"], tuple(map(float, axis["values"]))) for axis in meta.get("axes", ())),
        record=record,
        is_always_linear=major_version == 1,
    )
