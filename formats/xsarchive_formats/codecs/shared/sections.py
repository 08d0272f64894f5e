"""Shared sections in a container: building them, decoding the entries that use them, and copying them."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.codecs.bounded.backend import get_backend
from xsarchive_formats.codecs.bounded.stream import StreamReader
from xsarchive_formats.codecs.shared.basis import Basis
from xsarchive_formats.codecs.shared.basis_streams import read_basis, read_residuals, write_basis
from xsarchive_formats.codecs.shared.layout import Layout, parse_layout
from xsarchive_formats.codecs.shared.pack import Pack
from xsarchive_formats.codecs.shared.pack_streams import read_pack, write_pack
from xsarchive_formats.container.sections import PackedSection, Section, StoredSection, pack_section
from xsarchive_formats.data.source import EntryInfo, EntryOperators
from xsarchive_formats.errors import DamagedArchiveError, InputError

FEATURE = "shared-sections"
SHARED_CODECS = ("basis", "pack")
_CACHED_SECTION_COUNT = 16


def build_basis_section(basis: Basis) -> PackedSection:
    """Serialise `basis` as a shared section."""
    tables = [basis.vectors, *(matrix.table for matrix in basis.matrices.values())]
    memory = sum(16 * cluster.coefficients.size for table in tables for cluster in table.clusters)
    return _build_section("basis", write_basis(basis), basis.layout, {}, memory)


def build_pack_section(pack: Pack) -> PackedSection:
    """Serialise `pack` as a shared section. Raise InputError unless the stream gives the same codes."""
    stream = write_pack(pack)
    decoded = read_pack(StreamReader(stream), pack.layout, pack.shape, pack.layout["scatter"][1])
    if not np.array_equal(decoded.codes * decoded.signs, pack.codes * pack.signs):
        raise InputError("a pack has a code that is too large for its stream")
    return _build_section("pack", stream, pack.layout, {"shape": pack.shape}, 9 * pack.codes.size)


def _build_section(
    codec: str, stream: np.ndarray, layout: Layout, meta: dict[str, Any], memory: int
) -> PackedSection:
    meta = {"layout": layout, **meta}
    name = hashlib.sha256(msgpack.packb(meta) + stream.tobytes()).hexdigest()[:32]
    return pack_section(Section("shared", name, {codec: stream}, meta, {codec: memory}, (FEATURE,)))


class SharedSections:
    """The shared sections of an open archive. The most recently decoded ones are cached.

    Parameters
    ----------
    sections : iterable of StoredSection
    group_count : int
    """

    def __init__(self, sections: Iterable[StoredSection], group_count: int) -> None:
        self._sections, self._group_count = {section.name: section for section in sections}, group_count
        self._decoded: dict[tuple[str, str], Any] = {}

    def get_sections(self, entry: StoredSection) -> list[StoredSection]:
        """Return the shared sections that the section `entry` lists."""
        names = entry.meta.get("shared")
        if not (type(names) is list and names and all(type(n) is str and n in self._sections for n in names)):
            raise entry.make_damage_error("a shared section that it needs is missing")
        return [self._sections[name] for name in names]

    def load_operators(self, entry: StoredSection, info: EntryInfo, state: int, order: int) -> EntryOperators:
        """Decode the moments up to `order` of the state index `state` of the section `entry`."""
        if info.sigma_zeros:
            raise InputError("an entry with shared sections cannot have sigma-zeros")
        # Overflow in a damaged stream gives a value that is not finite, which is rejected.
        with np.errstate(all="ignore"):
            if entry.meta["codec"] == "basis":
                basis: Basis = self._decode_section(self.get_sections(entry)[0], "basis")
                tables = [basis.vectors, *(matrix.table for matrix in basis.matrices.values())]
                shape = (info.state_count, max(table.weight_count for table in tables))
                weights = entry.read_array("weights", shape)[state].astype(np.float64)
                residuals = read_residuals(_open_stream(entry, f"residuals/{state}"), basis)
                operators = basis.expand_state(weights, residuals, order)
            else:
                operators = self._load_pack_member(entry, state, order)
        if len(operators.scatter) != order + 1 or (operators.fission is not None) != info.fissile:
            raise InputError("its Legendre order or fission data differ from those of its shared section")
        return operators

    def _load_pack_member(self, entry: StoredSection, state: int, order: int) -> EntryOperators:
        for section in self.get_sections(entry):
            member_count, *axis_lengths = _parse_shape(section)
            if state < (state_count := math.prod(axis_lengths)):
                pack: Pack = self._decode_section(section, "pack")
                return pack.expand_state(_parse_member(entry, member_count) * state_count + state, order)
            state -= state_count
        raise InputError("its packs have too few states")

    def _decode_section(self, section: StoredSection, codec: str) -> Any:
        if (decoded := self._decoded.pop((section.name, codec), None)) is None:
            try:
                reader, layout = _open_stream(section, codec), parse_layout(section.meta.get("layout"))
                if codec == "basis":
                    decoded = read_basis(reader, layout, self._group_count)
                else:
                    decoded = read_pack(reader, layout, _parse_shape(section), self._group_count)
            except DamagedArchiveError:
                raise
            except InputError as error:
                raise section.make_damage_error(str(error)) from error
        self._decoded[section.name, codec] = decoded
        for key in list(self._decoded)[:-_CACHED_SECTION_COUNT]:
            with suppress(KeyError):  # another thread may have removed it
                del self._decoded[key]
        return decoded

    def copy_sections(
        self, entries: Iterable[StoredSection]
    ) -> tuple[list[PackedSection], Mapping[str, Mapping[str, Any]]]:
        """Copy the shared sections that `entries` need. A pack loses the members that are not among them.

        Returns
        -------
        sections : list of PackedSection
        changes : mapping of str to mapping
            By entry name, the keys of its metadata that change.
        """
        users: dict[tuple[str, ...], list[StoredSection]] = {}
        for entry in entries:
            users.setdefault(tuple(section.name for section in self.get_sections(entry)), []).append(entry)
        copies, changes = [], dict[str, Mapping[str, Any]]()
        for group in users.values():
            sections = self.get_sections(group[0])
            if "pack" in sections[0]:
                member_count = _parse_shape(sections[0])[0]
                members = sorted({_parse_member(entry, member_count) for entry in group})
                if len(members) < member_count:
                    packs = [self._decode_section(section, "pack") for section in sections]
                    if any(pack.shape[0] != member_count for pack in packs):
                        raise group[0].make_damage_error("its packs have different numbers of members")
                    reduced = [build_pack_section(pack.select_members(members)) for pack in packs]
                    names = [section.description["name"] for section in reduced]
                    changes |= {
                        entry.name: {"shared": names, "member": members.index(entry.meta["member"])}
                        for entry in group
                    }
                    copies += reduced
                    continue
            copies += [section.copy_packed(section.name) for section in sections]
        return copies, changes


def _open_stream(section: StoredSection, key: str) -> StreamReader:
    if key not in section:
        raise section.make_damage_error(f"array {key} is missing")
    return get_backend().reader_type(np.frombuffer(section.read_bytes(key), np.uint8))


def _parse_shape(section: StoredSection) -> tuple[int, ...]:
    shape = section.meta.get("shape")
    if not (
        type(shape) is list
        and 1 <= len(shape) <= limits.MAX_AXES + 2
        and all(type(length) is int and length > 0 for length in shape)
    ):
        raise section.make_damage_error("its shape is not a list of positive integers")
    return tuple(shape)


def _parse_member(entry: StoredSection, member_count: int) -> int:
    member = entry.meta.get("member")
    if not (type(member) is int and 0 <= member < member_count):
        raise entry.make_damage_error(f"its member index is not between 0 and {member_count - 1}")
    return member
