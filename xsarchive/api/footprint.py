"""An archive's contents and its sizes on disk and in memory, computed from its header alone."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Self

from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.codecs.shared.sections import SHARED_CODECS
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.axes import format_axes
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.support.formatting import (
    MAX_REPORT_ROWS,
    Report,
    ReportDisplay,
    Table,
    describe_omitted_rows,
    format_bytes,
    format_count,
    format_legendre_orders,
    format_temperatures,
)

if TYPE_CHECKING:
    from xsarchive.inputs import SourceLike

_MAX_VALUE_LENGTH = 90  # characters of one provenance value in the text report
_MAX_FULL_LIST_LENGTH = 60  # a longer list of entries, sources or notes is cut to `MAX_REPORT_ROWS`
_MAX_LISTED_ITEMS = 12  # a provenance mapping with more items is wrapped, not listed one item per line


@dataclass(frozen=True, repr=False)
class Footprint(ReportDisplay):
    """The return value of `xsarchive.inspect`.

    Memory sizes are for the whole archive; a solve loads only the entries that it uses.
    """

    archive: Archive
    name: str

    @classmethod
    def from_archive(cls, archive: Archive) -> Self:
        """Return the footprint of `archive`."""
        content = archive.container.sections[0].content
        footprint = cls(archive, "archive" if isinstance(content, bytes) else content.name)
        footprint.components()  # validates the array directories
        return footprint

    @cached_property
    def _components(self) -> dict[str, dict[str, int]]:
        totals = _sum_component_sizes(self.archive.container.sections)
        return totals | {"header": {"disk_bytes": self.archive.container.header_bytes, "memory_bytes": 0}}

    @property
    def file_bytes(self) -> int:
        """Size of the archive file."""
        return self.archive.container.file_bytes

    @property
    def memory_bytes(self) -> int:
        """Size of all components after decoding."""
        return sum(sizes["memory_bytes"] for sizes in self._components.values())

    @property
    def dense_bytes(self) -> int:
        """Size of the source library's matrices as dense G x G arrays of float64."""
        return sum(section.meta["dense_bytes"] for section in self.archive.get_sections("entry"))

    @property
    def nonzero_bytes(self) -> int:
        """Size of the source library's non-zero elements as float64, without indices."""
        return sum(section.meta["nonzero_bytes"] for section in self.archive.get_sections("entry"))

    def components(self) -> dict[str, dict[str, int]]:
        """Return `disk_bytes` and `memory_bytes` by component, in descending order of `disk_bytes`."""
        ordered = sorted(self._components.items(), key=lambda item: -item[1]["disk_bytes"])
        return {component: dict(sizes) for component, sizes in ordered}

    def summary(self) -> dict[str, Any]:
        """Return the dict that `inspect --json` prints."""
        return self._build_summary(None)

    def _build_summary(self, max_entry_count: int | None) -> dict[str, Any]:
        archive, entry_sections = self.archive, self.archive.get_sections("entry")
        shared_sections = [section for section in entry_sections if section.meta["codec"] in SHARED_CODECS]
        user_counts = Counter(
            shared.name
            for section in shared_sections
            for shared in archive.shared_sections.get_sections(section)
        )

        def describe_section(section: StoredSection) -> dict[str, Any]:
            components = _sum_component_sizes([section])
            sizes = {
                key: sum(item[key] for item in components.values()) for key in ("disk_bytes", "memory_bytes")
            }
            info = _describe_entry(archive.entries[section.name]) if section.kind == "entry" else {}
            if section.kind == "entry" and section.meta["codec"] in SHARED_CODECS:
                shared = archive.shared_sections.get_sections(section)
                sizes["shared_bytes"] = sum(item.stored_bytes // user_counts[item.name] for item in shared)
            return {**section.meta, **info, "name": section.name, **sizes, "components": components}

        return {
            "model": archive.model,
            "format_version": ".".join(map(str, archive.container.version)),
            "tolerance": archive.tolerance,
            "groups": archive.groups,
            "file_bytes": self.file_bytes,
            "memory_bytes": self.memory_bytes,
            "dense_bytes": self.dense_bytes,
            "nonzero_bytes": self.nonzero_bytes,
            "components": self.components(),
            "entries": [describe_section(section) for section in entry_sections[:max_entry_count]],
            "shared": [describe_section(section) for section in archive.get_sections("shared")],
            "networks": [describe_section(section) for section in archive.get_sections("network")],
            "provenance": dict(archive.provenance),
        }

    def build_overview(self) -> Report:
        """Return the short report that `convert` prints: total sizes and the readers' notes."""
        facts = {
            "on disk": f"{format_bytes(self.file_bytes)} ({self.file_bytes:,} bytes)",
            "in memory": format_bytes(self.memory_bytes),
            "dense matrices": self._format_relative_size(self.dense_bytes),
            "their non-zeros": self._format_relative_size(self.nonzero_bytes),
        }
        archive = self.archive
        if tables := self.components().get("shielding"):
            disk, memory = _format_sizes(tables)
            facts["self-shielding tables"] = f"{disk} of the file, {memory} in memory"
        if shared := archive.get_sections("shared"):
            user_count = sum(
                section.meta["codec"] in SHARED_CODECS for section in archive.get_sections("entry")
            )
            shared_bytes = format_bytes(sum(section.stored_bytes for section in shared))
            facts["shared sections"] = (
                f"{shared_bytes} of the file, for {format_count(user_count, 'entry', 'entries')}"
            )
        validation = archive.provenance.get("validation")
        if isinstance(validation, Mapping) and validation.get("k_pcm") is not None:
            facts["validation problems"] = f"k within {_format_value(validation['k_pcm'])} pcm"
        entries = format_count(len(archive.entries), "entry", "entries")
        model = archive.describe_model()
        orders = format_legendre_orders(max(info.order for info in archive.entries.values()))
        title = f"{self.name}: {model}, {format_count(archive.groups, 'group')}, {orders}, {entries}"
        notes = archive.provenance.get("notes", ())
        listed_notes = [
            *notes[: _count_listed_items(len(notes))],
            *_describe_unlisted_items(len(notes), "notes"),
        ]
        return Report(title, facts, notes=listed_notes)

    def build_report(self) -> Report:
        """Return the report that `inspect` prints: sizes by component, entry and network."""
        entry_count = len(self.archive.entries)
        summary, overview = self._build_summary(_count_listed_items(entry_count)), self.build_overview()
        components = [
            (name, *_format_sizes(sizes), f"{sizes['disk_bytes'] / self.file_bytes:.1%}")
            for name, sizes in summary["components"].items()
        ]
        infos = self.archive.entries
        has_axes = any(info.axes for info in infos.values())
        has_tables = "shielding" in summary["components"]
        entry_labels = (
            "Entry",
            "Orders",
            "Kelvin",
            *["State axes"] * has_axes,
            *["Sigma-zeros"] * has_tables,
            "Fissile",
        )
        has_shared = bool(summary["shared"])
        entry_sizes = (
            *["Tables on disk"] * has_tables,
            *["Part of shared"] * has_shared,
            "Disk",
            "Memory",
            "Dense",
            "Non-zeros",
        )
        entries = [
            (
                entry["name"],
                format_legendre_orders(entry["order"]),
                format_temperatures(entry["temperatures"]),
                *[format_axes(infos[entry["name"]].axes)] * has_axes,
                *[_format_sigma_zeros(entry["sigma_zeros"])] * has_tables,
                "yes" if entry["fissile"] else "no",
                *[format_bytes(entry["components"].get("shielding", {}).get("disk_bytes", 0))] * has_tables,
                *[format_bytes(entry.get("shared_bytes", 0))] * has_shared,
                *_format_sizes(entry),
                format_bytes(entry["dense_bytes"]),
                format_bytes(entry["nonzero_bytes"]),
            )
            for entry in summary["entries"]
        ]
        networks = [
            (network["name"], _format_value(network.get("entries")), *_format_sizes(network))
            for network in summary["networks"]
        ]
        provenance = [row for row in _flatten_provenance(summary["provenance"]) if row[0] != "notes"]
        tables = [
            Table(("Component", "Disk", "Memory", "Of file"), components),
            Table((*entry_labels, *entry_sizes), entries, len(entry_labels)),
            Table(("Network", "Serves", "Disk", "Memory"), networks, 2),
            Table(("Provenance", ""), [("format version", summary["format_version"]), *provenance], 2),
        ]
        notes = [*_describe_unlisted_items(entry_count, "entries"), *overview.notes]
        return Report(overview.title, overview.facts, [table for table in tables if table.rows], notes)

    def _format_relative_size(self, size: int) -> str:
        ratio = size / self.file_bytes
        return f"{format_bytes(size)} ({ratio:,.{0 if ratio > 99 else 1}f} times the file)"


def _count_listed_items(count: int) -> int:
    return count if count <= _MAX_FULL_LIST_LENGTH else MAX_REPORT_ROWS


def _describe_unlisted_items(count: int, plural_noun: str) -> list[str]:
    notes = describe_omitted_rows(count, plural_noun) if count > _MAX_FULL_LIST_LENGTH else []
    return [f"{note}; `inspect --json` lists all" for note in notes]


def _describe_entry(info: EntryInfo) -> dict[str, Any]:
    values = {item.name: getattr(info, item.name) for item in fields(info) if item.compare}
    return values | {"axes": [axis._asdict() for axis in info.axes], "record": info.record.to_dict()}


def _sum_component_sizes(sections: Iterable[StoredSection]) -> dict[str, dict[str, int]]:
    """Return `disk_bytes` and `memory_bytes` by component, such as scatter, encoder or djinn."""
    disk, memory = defaultdict[str, int](int), defaultdict[str, int](int)
    for section in sections:
        for component, size in section.memory.items():
            memory[component] += size
        for key, record in section.records.items():
            component = key.partition("/")[0]
            disk[component] += record.stored_bytes
            memory[component] += 0 if component in section.memory else record.nbytes
    return {name: {"disk_bytes": disk[name], "memory_bytes": size} for name, size in memory.items()}


def _format_sigma_zeros(sigma_zeros: Sequence[float]) -> str:
    if len(sigma_zeros) > 1:
        return f"{len(sigma_zeros)}, down to {sigma_zeros[-1]:g} b"
    return f"{sigma_zeros[0]:g} b" if sigma_zeros else "-"


def _format_sizes(sizes: Mapping[str, int]) -> tuple[str, str]:
    return format_bytes(sizes["disk_bytes"]), format_bytes(sizes["memory_bytes"])


def _flatten_provenance(provenance: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in provenance.items():
        if isinstance(value, Mapping) and len(value) > _MAX_LISTED_ITEMS:
            pairs = " ".join(f"{inner_key}={_format_value(item)}" for inner_key, item in value.items())
            yield from zip_longest(
                [key], textwrap.wrap(pairs, _MAX_VALUE_LENGTH, break_on_hyphens=False), fillvalue=""
            )
        elif isinstance(value, Mapping):
            yield from ((f"{key}: {inner_key}", _format_value(item)) for inner_key, item in value.items())
        elif key == "sources":
            for origin in value[: _count_listed_items(len(value))]:
                yield "source", _format_value(list(origin.values()), 200)
            yield from (("source", note) for note in _describe_unlisted_items(len(value), "sources"))
        else:
            yield key, _format_value(value)


def _format_value(value: Any, max_length: int = _MAX_VALUE_LENGTH, depth: int = 1) -> str:
    if isinstance(value, Mapping | list) and (depth < 0 or any(isinstance(item, Mapping) for item in value)):
        return f"{len(value):,} listed by --json"
    if isinstance(value, Mapping):
        text = ", ".join(f"{key} {_format_value(item, depth=depth - 1)}" for key, item in value.items())
    elif isinstance(value, list):
        text = ", ".join(_format_value(item, depth=depth - 1) for item in value)
    else:
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def inspect(archive: "SourceLike") -> Footprint:
    """Return an archive's contents and sizes. Only its header is read.

    Parameters
    ----------
    archive : path, Archive or Store
        The `.djx` archive.

    Returns
    -------
    Footprint
        Sizes in bytes, on disk and in memory.
    """
    from xsarchive.inputs import as_archive  # deferred: `xsarchive inspect` does not need the runtime

    return Footprint.from_archive(as_archive(archive))
