"""Grouping a library's entries into families that share a basis or a pack, where that is smaller."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from xsarchive_formats.archive.writer import (
    EncodedEntry,
    Encoder,
    SharedEntries,
    count_nonzeros,
    pack_entry,
    pack_shared_entry,
)
from xsarchive_formats.codecs.bounded.stream import StreamReader
from xsarchive_formats.codecs.shared.basis_streams import read_basis, write_residuals
from xsarchive_formats.codecs.shared.layout import Layout, count_values, get_matrices, get_vectors
from xsarchive_formats.codecs.shared.pack import MAX_STATE_SIZE
from xsarchive_formats.codecs.shared.sections import build_basis_section, build_pack_section
from xsarchive_formats.container.sections import PackedSection
from xsarchive_formats.data.library import CrossSections, Entry
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.formatting import Progress
from xsarchive_training.bounded.sharing import subspace
from xsarchive_training.bounded.sharing.basis_encoder import BasisEncoder
from xsarchive_training.bounded.sharing.pack_encoder import quantise_pack

_LOGGER = logging.getLogger("xsarchive")

_MIN_TOLERANCE = 1e-5
_MAX_PACK_GROUP_COUNT = 64
_MIN_PACK_STATE_COUNT = 8  # of the library
# These bound what is decoded to open one entry. Sizes count the zeros of matrices too.
_MAX_PACK_MEMBER_COUNT, _MAX_PACK_SIZE = 256, 1 << 20
# Where packs are possible, a basis must be well worth its slower encoding of each state.
_MIN_BASIS_GROUP_COUNT, _MAX_FEW_GROUP_BASIS_STATE_COUNT, _MAX_FEW_GROUP_BASIS_FRACTION = 20, 1024, 0.4
_MAX_BASIS_FRACTION = 0.85  # of the estimated size of the entries apart
_BASIS_STATE_COUNT, _MAX_BASIS_ENTRY_STATE_COUNT = 512, 4096
_MAX_FITTED_STATE_COUNT = 256
_PROBE_ENTRY_COUNT, _PROBE_STATE_COUNT = 3, 8  # encoded apart, to estimate the size of a family


class _BasisCandidate(NamedTuple):
    """What the first pass keeps of an entry."""

    entry: Entry
    sketches: list[subspace.Sketch]
    layout: Layout
    patterns: dict[str, np.ndarray]  # packed bits, by matrix name
    nonzero_count: int


@dataclass
class _PackFamily:
    """The entries, with equal shapes, that await their pack."""

    members: list[tuple[Entry, list[CrossSections]]] = field(default_factory=list)
    is_smaller: bool | None = None  # than the entries apart; decided by the first pack


@dataclass(frozen=True)
class EntrySharer:
    """The `share` argument of `write_archive` for the bounded model.

    Parameters
    ----------
    group_count : int
    tolerance : float
        The relative bound of the guarantee.
    effective_tolerance : float
        The tighter tolerance that the quantisers aim at.
    encode : Encoder
        Encodes an entry apart, for comparison.
    progress : callable, optional
    """

    group_count: int
    tolerance: float
    effective_tolerance: float
    encode: Encoder
    progress: Progress | None = None

    def __call__(self, entries: Sequence[Entry]) -> SharedEntries:
        result = SharedEntries({}, [])
        entries = [entry for entry in entries if not entry.info.sigma_zeros]
        if self.tolerance < _MIN_TOLERANCE:
            return result
        can_pack = self.group_count <= _MAX_PACK_GROUP_COUNT
        if not can_pack or (
            self.group_count >= _MIN_BASIS_GROUP_COUNT
            and _count_states(entries) <= _MAX_FEW_GROUP_BASIS_STATE_COUNT
        ):
            max_fraction = _MAX_FEW_GROUP_BASIS_FRACTION if can_pack else _MAX_BASIS_FRACTION
            for family in _iterate_basis_families(entries):
                self._share_basis(family, max_fraction, result)
        entries = [entry for entry in entries if entry.info.name not in result.entries]
        if can_pack and _count_states(entries) >= _MIN_PACK_STATE_COUNT:
            self._share_packs(entries, result)
        return result

    def _iterate_with_progress(self, stage: str, items: Sequence) -> Iterator:
        for done, item in enumerate(items, start=1):
            yield item
            if self.progress:
                self.progress(stage, done, len(items))

    def _read_state(self, entry: Entry, index: int) -> CrossSections:
        state = entry.read(index)
        state.check_consistency(entry.info, self.group_count)
        return state

    def _is_smaller(self, shared_bytes: float, entries: Sequence[Entry], nonzero_count: int) -> bool:
        """Test that `entries`, with this many non-zeros, would take more than `shared_bytes` apart."""
        for index in sorted(set(np.linspace(0, len(entries) - 1, _PROBE_ENTRY_COUNT).astype(int))):
            info, read = entries[index]
            states = [read(state) for state in range(min(info.state_count, _PROBE_STATE_COUNT))]
            probe = Entry.from_states(info.name, states, range(len(states)))
            packed = pack_entry(probe, self.group_count, self.encode, self.tolerance)
            bytes_per_nonzero = _measure_bytes([packed]) / max(sum(map(count_nonzeros, states)), 1)
            if (apart_bytes := bytes_per_nonzero * nonzero_count) <= shared_bytes:
                return False
            if apart_bytes > 8 * shared_bytes:
                break
        return True

    def _summarise_entry(self, entry: Entry, sketcher: subspace.Sketcher) -> _BasisCandidate | None:
        """Return None if the shape of a vector differs between the states of `entry`."""
        sketches, layout, patterns, nonzero_count = [], Layout(), dict[str, np.ndarray](), 0
        for index in range(entry.info.state_count):
            state = self._read_state(entry, index)
            if not _merge_layout(layout, {name: array.shape for name, array in get_vectors(state).items()}):
                return None
            sketches.append(sketcher.compute_sketch(state))
            for name, moments in get_matrices(state).items():
                patterns[name] = np.packbits((moments != 0).any(axis=0)) | patterns.get(name, 0)
            nonzero_count += count_nonzeros(state)
        return _BasisCandidate(entry, sketches, layout, patterns, nonzero_count)

    def _share_basis(self, entries: Sequence[Entry], max_fraction: float, result: SharedEntries) -> None:
        sketcher = subspace.Sketcher(self.group_count)
        summaries = (
            self._summarise_entry(e, sketcher)
            for e in self._iterate_with_progress("comparing entries", entries)
        )
        candidates = list(filter(None, summaries))
        try:
            # Overflow on extreme data is detected by the check of each state.
            with np.errstate(all="ignore"):
                fitted = self._fit_basis(candidates)
        except np.linalg.LinAlgError:
            return
        if not fitted:
            return
        encoder, members = fitted
        section, packed, nonzero_count = build_basis_section(encoder.basis), {}, 0
        # States are encoded and checked against the basis that a reader gets from the final bytes.
        reader = StreamReader(np.frombuffer(section.payload, np.uint8))
        encoder.basis = read_basis(reader, encoder.basis.layout, self.group_count)
        for candidate, weights in self._iterate_with_progress("encoding related entries", members):
            if encoded := self._encode_with_basis(candidate.entry, weights, encoder, section):
                info = candidate.entry.info
                packed[info.name] = pack_shared_entry(
                    info, self.group_count, encoded, candidate.nonzero_count, self.tolerance
                )
                nonzero_count += candidate.nonzero_count
        shared_bytes = _measure_bytes([section, *packed.values()])
        shared = [entry for entry in entries if entry.info.name in packed]
        if shared and self._is_smaller(shared_bytes / max_fraction, shared, nonzero_count):
            _LOGGER.info("%d entries share a basis, in %d bytes", len(shared), shared_bytes)
            result.entries.update(packed)
            result.sections.append(section)

    def _fit_basis(
        self, candidates: list[_BasisCandidate]
    ) -> tuple[BasisEncoder, list[tuple[_BasisCandidate, np.ndarray]]] | None:
        """Return the encoder of the related `candidates`, and each of those with its weights."""
        tolerance, layout = self.effective_tolerance, Layout()
        related = (
            subspace.select_related_entries([c.sketches for c in candidates], tolerance) if candidates else []
        )
        members = [candidates[index] for index in related if _merge_layout(layout, candidates[index].layout)]
        sketches = [sketch for member in members for sketch in member.sketches]
        if len(sketches) < subspace.MIN_STATE_COUNT:
            return None
        if (weights := subspace.compute_weights(sketches, tolerance)) is None:
            return None
        weights = np.column_stack([weights, np.ones(len(weights))])
        patterns = {}
        for name in ("scatter", "fission"):
            if bits := [member.patterns[name] for member in members if name in member.patterns]:
                pattern = np.unpackbits(np.bitwise_or.reduce(bits), count=self.group_count**2)
                patterns[name] = pattern.reshape(self.group_count, -1) != 0
        readers: list[Callable[[], CrossSections]] = [
            partial(member.entry.read, index) for member in members for index in range(len(member.sketches))
        ]
        order = subspace.order_by_diversity(sketches, _MAX_FITTED_STATE_COUNT)
        encoder = BasisEncoder([readers[i] for i in order], weights[order], layout, patterns, tolerance)
        weights = weights[:, : encoder.basis.vectors.weight_count]
        boundaries = np.cumsum([len(member.sketches) for member in members])[:-1]
        return encoder, list(zip(members, np.split(weights, boundaries), strict=True))

    def _encode_with_basis(
        self, entry: Entry, weights: np.ndarray, encoder: BasisEncoder, section: PackedSection
    ) -> EncodedEntry | None:
        arrays, memory = {"weights": weights}, dict[str, int]()
        for index, state_weights in enumerate(weights):
            state = entry.read(index)
            try:
                with np.errstate(all="ignore"):
                    encoded = encoder.encode_state(state, state_weights, self.tolerance)
            except InputError:  # a decoded value is not finite
                return None
            if not encoded:
                return None
            residuals, operators = encoded
            arrays[f"residuals/{index}"] = write_residuals(residuals)
            sizes = _measure_vector_memory(state) | {"scatter": sum(m.nbytes for m in operators.scatter)}
            sizes |= {"fission": operators.fission.nbytes} if operators.fission else {}
            memory |= {name: memory.get(name, 0) + size for name, size in sizes.items()}
        return EncodedEntry("basis", arrays, memory, {"shared": [section.description["name"]]})

    def _share_packs(self, entries: Sequence[Entry], result: SharedEntries) -> None:
        families: dict[Hashable, _PackFamily] = {}
        for entry in self._iterate_with_progress("packing entries", entries):
            states = [self._read_state(entry, index) for index in range(entry.info.state_count)]
            layout, *other_layouts = map(_describe_shapes, states)
            state_size = count_values(layout) + 2 * self.group_count
            if state_size > MAX_STATE_SIZE or any(other != layout for other in other_layouts):
                continue
            family = families.setdefault((_get_grid_shape(entry), *layout.items()), _PackFamily())
            if family.is_smaller is False:
                continue
            family.members.append((entry, states))
            capacity = min(_MAX_PACK_MEMBER_COUNT, _MAX_PACK_SIZE // (len(states) * state_size))
            if len(family.members) >= capacity:
                self._flush_family(family, result)
        for family in families.values():
            state_count = sum(len(states) for _, states in family.members)
            if state_count >= (1 if family.is_smaller else 2):
                self._flush_family(family, result)

    def _flush_family(self, family: _PackFamily, result: SharedEntries) -> None:
        members, family.members = family.members, []
        states = [state for _, member_states in members for state in member_states]
        max_state_count = _MAX_PACK_SIZE // count_values(_describe_shapes(states[0]))
        step, sections = 2 * self.effective_tolerance / (1 + self.effective_tolerance), []
        for shape in _split_grid((len(members), *_get_grid_shape(members[0][0])), max_state_count):
            parts, states = states[: math.prod(shape)], states[math.prod(shape) :]
            named = [get_matrices(state) | get_vectors(state) for state in parts]
            arrays = {name: np.array([item[name] for item in named], np.float64) for name in named[0]}
            with np.errstate(all="ignore"):
                pack = quantise_pack(arrays, shape, step, self.tolerance)
            if pack is None:
                return
            try:
                sections.append(build_pack_section(pack))
            except InputError:
                return
        counts = [sum(map(count_nonzeros, member_states)) for _, member_states in members]
        if family.is_smaller is None:
            family.is_smaller = self._is_smaller(
                _measure_bytes(sections), [e for e, _ in members], sum(counts)
            )
        if not family.is_smaller:
            return
        names = [section.description["name"] for section in sections]
        for member, ((entry, member_states), count) in enumerate(zip(members, counts, strict=True)):
            encoded = EncodedEntry(
                "pack", {}, _measure_pack_memory(member_states), {"shared": names, "member": member}
            )
            result.entries[entry.info.name] = pack_shared_entry(
                entry.info, self.group_count, encoded, count, self.tolerance
            )
        result.sections.extend(sections)


def _count_states(entries: Sequence[Entry]) -> int:
    return sum(entry.info.state_count for entry in entries)


def _iterate_basis_families(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Yield runs of entries of one Legendre order, of about equal size, that could share a basis."""
    for order in sorted({entry.info.order for entry in entries}):
        family = [
            e for e in entries if e.info.order == order and e.info.state_count <= _MAX_BASIS_ENTRY_STATE_COUNT
        ]
        if (state_count := _count_states(family)) >= subspace.MIN_STATE_COUNT:
            starts = np.cumsum([0, *(entry.info.state_count for entry in family[:-1])])
            runs = starts * -(-state_count // _BASIS_STATE_COUNT) // state_count
            yield from ([family[index] for index in np.flatnonzero(runs == run)] for run in np.unique(runs))


def _merge_layout(layout: Layout, other: Layout) -> bool:
    """Add the vectors of `other` to `layout`, unless one has a different shape there."""
    is_compatible = all(layout.get(name, shape) == shape for name, shape in other.items())
    layout.update(other if is_compatible else {})
    return is_compatible


def _describe_shapes(state: CrossSections) -> Layout:
    return {name: array.shape for name, array in (get_matrices(state) | get_vectors(state)).items()}


def _get_grid_shape(entry: Entry) -> tuple[int, ...]:
    return tuple(len(axis.values) for axis in entry.info.grid if len(axis.values) > 1)


def _split_grid(shape: tuple[int, ...], max_state_count: int) -> list[tuple[int, ...]]:
    """Return the shapes of packs for consecutive states. Only a single entry can need several."""
    if math.prod(shape) <= max_state_count:
        return [shape]
    axis = next(axis for axis in range(1, len(shape) + 1) if math.prod(shape[axis:]) <= max_state_count)
    line_count, max_length = math.prod(shape[:axis]), max_state_count // math.prod(shape[axis:])
    return [(1, min(max_length, line_count - i), *shape[axis:]) for i in range(0, line_count, max_length)]


def _measure_bytes(sections: Sequence[PackedSection]) -> float:
    """Return the bytes of `sections`, without what all entries have. The header compresses by about half."""
    return sum(
        len(payload) + (len(description["arrays"]) + len(str(description["meta"].get("layout", "")))) / 2
        for description, payload in sections
    )


def _measure_vector_memory(state: CrossSections) -> dict[str, int]:
    extras = {"extras": 8 * sum(map(np.size, state.extras.values()))} if state.extras else {}
    return {"total": 8 * len(state.total), **extras}


def _measure_pack_memory(states: Sequence[CrossSections]) -> dict[str, int]:
    """Return the loaded bytes of each component of a pack's member."""
    memory = {name: size * len(states) for name, size in _measure_vector_memory(states[0]).items()}
    for state in states:
        for name, moments in get_matrices(state).items():
            size = 10 * int(np.count_nonzero(moments)) + 8 * len(moments) * (len(state.total) + 1)
            memory[name] = memory.get(name, 0) + size
        if state.chi is not None:
            memory["fission"] = memory.get("fission", 0) + 24 * len(state.total)
    return memory
