"""A compiled backend for the sequential steps of the bounded codec, for archives with many states.

The kernels are the scalar loops of docs/reference/formats/bounded-codec.md and shielding-tables.md, and use
their constants. In NumPy these steps take hundreds of short calls for each matrix.
"""

from collections.abc import Sequence

import numpy as np

from xsarchive_formats.codecs.bounded import entropy
from xsarchive_formats.codecs.bounded.backend import NUMPY_BACKEND, DecoderBackend
from xsarchive_formats.codecs.bounded.entropy import CONTEXT_TABLE, LANE_LENGTH, MIN_MAGNITUDES, RAW_BITS
from xsarchive_formats.codecs.bounded.prediction import MAX_PREDICTORS, NEIGHBOUR_COUNT, LevelFields, Stencil
from xsarchive_formats.codecs.bounded.stream import StreamReader
from xsarchive_formats.codecs.bounded.table_prediction import ChannelState
from xsarchive_formats.data.source import Source
from xsarchive_formats.errors import InputError
from xsarchive_runtime.backend.jit import kernel

# With fewer states, NumPy decodes a whole archive in less time than the kernels take to compile once.
_MIN_STATE_COUNT = 64
_UPDATE_STEPS = np.array(entropy.UPDATE_STEPS)
_CONTEXT_ROOTS = CONTEXT_TABLE[::8].astype(np.uint8)


def select_decoder_backend(source: Source) -> DecoderBackend:
    """Return the compiled backend if `source` has many states, and the NumPy backend otherwise."""
    state_count = sum(info.state_count for info in source.entries.values())
    return COMPILED_BACKEND if state_count >= _MIN_STATE_COUNT else NUMPY_BACKEND


class _CompiledReader(StreamReader):
    """Expands all integers on construction."""

    def __init__(self, stored: np.ndarray) -> None:
        states, rest = entropy.read_lane_states(stored)
        tokens = np.empty((len(states), LANE_LENGTH), np.uint8)
        word_bytes = _decode_tokens(states, rest.copy(), entropy.PRIOR_COUNTS.copy(), tokens)
        if word_bytes < 0 or (states >> 16 != 1).any():
            raise InputError(
                "a stream ends before its last token, or its lanes do not end in their initial state"
            )
        raw = np.concatenate([states.astype("<u2").view(np.uint8), rest[word_bytes:]])
        self._buffer, self._tokens = np.empty(tokens.size, np.int64), np.empty(0, np.uint8)
        if not _expand_tokens(tokens.ravel(), raw, self._buffer):
            raise InputError("a stream ends before its last bit")


@kernel
def _decode_tokens(states: np.ndarray, words: np.ndarray, counts: np.ndarray, tokens: np.ndarray) -> int:
    """Fill `tokens[lane, step]` and advance `states`. Return the bytes of `words` used, or -1 if too few."""
    context_count, token_count = counts.shape
    cumulative = np.zeros((context_count, token_count + 1), np.int64)
    guide = np.zeros((context_count, 256), np.uint8)  # the token of each multiple of 64 slots
    means = np.zeros((len(states), 2), np.int64)
    offset = update = 0
    for step in range(LANE_LENGTH):
        if step == _UPDATE_STEPS[update]:
            update += 1
            _update_tables(counts, cumulative, guide)
        for lane in range(len(states)):
            fast, slow = means[lane, 0], means[lane, 1]
            context = np.int64(_CONTEXT_ROOTS[(fast + slow) >> 3]) if step else context_count - 1
            slot = states[lane] & 16383
            token = np.int64(guide[context, slot >> 6])
            while slot >= cumulative[context, token + 1]:
                token += 1
            below = cumulative[context, token]
            state = (cumulative[context, token + 1] - below) * (states[lane] >> 14) + slot - below
            if state < 65536:
                if offset + 2 > len(words):
                    return -1
                state = state << 16 | np.int64(words[offset]) | np.int64(words[offset + 1]) << 8
                offset += 2
            states[lane], tokens[lane, step] = state, token
            counts[context, token] += 64
            means[lane, 0] = (fast + (token << 8)) >> 1 if step else token << 8
            difference = (token << 8) - slow
            means[lane, 1] = slow + (difference // 12 if step >= 11 else difference // (step + 1))
    return offset


@kernel
def _update_tables(counts: np.ndarray, cumulative: np.ndarray, guide: np.ndarray) -> None:
    token_count = counts.shape[1]
    for context in range(len(counts)):
        total = mode = 0
        for token in range(token_count):
            total += counts[context, token]
            mode = token if counts[context, token] > counts[context, mode] else mode
        for token in range(token_count):
            cumulative[context, token + 1] = (
                cumulative[context, token] + 1 + counts[context, token] * 16304 // total
            )
        remainder = 16384 - cumulative[context, token_count]
        for token in range(mode, token_count):
            cumulative[context, token + 1] += remainder
        token = 0
        for index in range(guide.shape[1]):
            while index << 6 >= cumulative[context, token + 1]:
                token += 1
            guide[context, index] = token


@kernel
def _expand_tokens(tokens: np.ndarray, raw: np.ndarray, values: np.ndarray) -> bool:
    """Fill `values` from `tokens` and the bits of `raw`. Return whether `raw` has enough bits."""
    bits, bit_count, offset = np.int64(0), 0, 0
    for index in range(len(tokens)):
        width = RAW_BITS[tokens[index]]
        while bit_count < width:
            if offset == len(raw):
                return False
            bits |= np.int64(raw[offset]) << bit_count
            bit_count, offset = bit_count + 8, offset + 1
        field = bits & ((1 << width) - 1)
        values[index] = (MIN_MAGNITUDES[tokens[index]] + (field >> 1)) * (1 - 2 * (field & 1))
        bits, bit_count = bits >> width, bit_count - width
    return True


class _CompiledStencil(Stencil):
    """A stencil for decoding only, whose decoding order is that of the positions."""

    def __init__(self, positions: np.ndarray, group_count: int) -> None:
        self.order = np.arange(len(positions))
        self.neighbours = np.empty((len(positions), NEIGHBOUR_COUNT), np.int32)
        self.family, self._family_order = np.empty((2, len(positions)), np.int64)
        self.family_count = _build_stencil(
            positions, group_count, self.neighbours, self.family, self._family_order
        )

    def reconstruct_levels(
        self, fields: LevelFields, related: Sequence[np.ndarray], previous_residuals: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        # The last column is zero: it is the value at a base of -1.
        rows = np.zeros((3 + len(related), len(self.order) + 1), np.int64)
        for index, values in enumerate((previous_residuals, *related), start=2):
            rows[index, :-1] = 0 if values is None else values
        weights, predictors = np.ascontiguousarray(fields.weights.T), fields.choices[self.family]
        _reconstruct_levels(self.neighbours, self._family_order, predictors, weights, fields.residuals, rows)
        return rows[0, :-1], rows[1, :-1]


@kernel
def _build_stencil(
    positions: np.ndarray,
    group_count: int,
    neighbours: np.ndarray,
    family: np.ndarray,
    family_order: np.ndarray,
) -> int:
    """Fill `neighbours[element, 9]`, each element's `family`, and `family_order`. Return the family count."""
    # The latest element in each column of the last three rows. Columns are offset by 2.
    recent = np.full((3, group_count + 3), -1, np.int64)
    keys, patch_count = np.empty(len(positions), np.int64), (group_count + 15) // 16
    row = -1
    for element in range(len(positions)):
        while positions[element] >= (row + 1) * group_count:
            row += 1
            for index in range(group_count + 3):
                above, current = recent[1, index], recent[0, index]
                recent[2, index], recent[1, index] = (above, current) if row & 63 else (-1, -1)
                recent[0, index] = -1
        column = positions[element] - row * group_count
        at, in_square = column + 2, column & 63
        west, north_west = (recent[0, at - 1], recent[1, at - 1]) if in_square else (-1, -1)
        north, north_east = recent[1, at], recent[1, at + 1] if in_square < 63 else -1
        found = (
            west,
            north,
            north_west,
            north_east,
            recent[0, at - 2] if west >= 0 and in_square > 1 else -1,
            recent[2, at] if north >= 0 else -1,
            recent[2, at - 2] if north_west >= 0 and in_square > 1 else -1,
            recent[1, at - 2] if north_west >= 0 and in_square > 1 else -1,
            recent[2, at - 1] if north_west >= 0 else -1,
        )
        base = element - 1 if element and positions[element - 1] >= positions[element] - in_square else -1
        for index in range(3, -1, -1):
            base = found[index] if found[index] >= 0 else base
        kind = 8
        for index in range(NEIGHBOUR_COUNT):
            neighbours[element, index] = found[index] if found[index] >= 0 else base
            kind = kind if found[index] >= 0 else (west >= 0) + 2 * (north >= 0) + 4 * (north_west >= 0)
        keys[element] = (kind * patch_count + (row >> 4)) * patch_count + (column >> 4)
        family[element] = column >> 2 & 3
        recent[0, at] = element
    # A radix sort by (kind, patch row, patch column, quarter of the patch).
    order = _sort_by_key(np.arange(len(positions)), family, 4)
    for element in range(len(positions)):
        family[element] = keys[element] % patch_count
    order = _sort_by_key(order, family, patch_count)
    for element in range(len(positions)):
        family[element] = keys[element] // patch_count
    order = _sort_by_key(order, family, 9 * patch_count)
    family_count = 0
    for index in range(len(order)):
        family_count += index == 0 or keys[order[index]] != keys[order[index - 1]]
        family_order[index], family[order[index]] = order[index], family_count - 1
    return family_count


@kernel
def _sort_by_key(elements: np.ndarray, keys: np.ndarray, key_count: int) -> np.ndarray:
    """Return `elements`, a permutation, stably sorted by `keys[element]`, which are below `key_count`."""
    starts, result = np.zeros(key_count + 1, np.int64), np.empty(len(elements), np.int64)
    for key in keys:
        starts[key + 1] += 1
    for key in range(key_count):
        starts[key + 1] += starts[key]
    for element in elements:
        result[starts[keys[element]]] = element
        starts[keys[element]] += 1
    return result


@kernel
def _reconstruct_levels(
    neighbours: np.ndarray,
    family_order: np.ndarray,
    predictors: np.ndarray,
    weights: np.ndarray,
    stored_residuals: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Fill `rows[0]` with levels and `rows[1]` with residuals, given earlier residuals and related levels."""
    levels, residuals, earlier = rows[0], rows[1], rows[2]
    keys = np.empty(len(neighbours), np.int64)
    for element in range(len(neighbours)):
        base, north = neighbours[element, 0], neighbours[element, 1]
        size = 2 * abs(earlier[element]) + abs(earlier[base]) + abs(earlier[north])
        keys[element] = 4 * predictors[element] + (size >= 2) + (size >= 8) + (size >= 32)
    for index, element in enumerate(_sort_by_key(family_order, keys, 4 * MAX_PREDICTORS)):
        residuals[element] = stored_residuals[index]
    for element in range(len(neighbours)):
        predictor, base, total = predictors[element], neighbours[element, 0], 128
        for index in range(1, NEIGHBOUR_COUNT):
            total += weights[predictor, index - 1] * (levels[neighbours[element, index]] - levels[base])
        for row in range(3, len(rows)):
            first, at_base = 3 * row - 1, rows[row, base]
            total += weights[predictor, first] * (rows[row, element] - at_base)
            total += weights[predictor, first + 1] * (rows[row, neighbours[element, 1]] - at_base)
            total += weights[predictor, first + 2] * (rows[row, neighbours[element, 2]] - at_base)
        levels[element] = residuals[element] + levels[base] + (total >> 8)


def _reconstruct_channel(
    weights: np.ndarray, residuals: np.ndarray, previous: ChannelState, related_changes: np.ndarray
) -> ChannelState:
    current = np.zeros((3, *previous.levels.shape), np.int64)
    _fill_channel(weights, residuals, *previous, related_changes, current)
    return ChannelState(*current)


@kernel
def _fill_channel(
    weights: np.ndarray,
    residuals: np.ndarray,
    previous_levels: np.ndarray,
    previous_changes: np.ndarray,
    previous_magnitudes: np.ndarray,
    related: np.ndarray,
    current: np.ndarray,
) -> None:
    """Fill `current[0]` with levels, `current[1]` with changes and `current[2]` with residual magnitudes."""
    levels, changes, magnitudes = current[0], current[1], current[2]
    elements, keys = np.arange(residuals.shape[1]), np.empty(residuals.shape[1], np.int64)
    for index in range(len(weights)):
        z, weight = len(levels) - 3 - index, weights[index]
        for e in elements:
            expected, size = (
                magnitudes[z + 1, e] + previous_magnitudes[z, e] + (abs(changes[z + 1, e]) >> 4),
                0,
            )
            while expected > 0:
                expected, size = expected >> 1, size + 1
            keys[e] = 63 - size if z & 1 else size
        for rank, e in enumerate(_sort_by_key(elements, keys, 64)):
            total = 32 + weight[0] * previous_levels[z, e] + weight[1] * previous_changes[z, e]
            total += weight[2] * related[z, e] + weight[3] * related[z + 1, e]
            total += weight[4] * changes[z + 1, e] + weight[5] * changes[z + 2, e]
            magnitudes[z, e], changes[z, e] = (
                abs(residuals[index, rank]),
                residuals[index, rank] + (total >> 6),
            )
            levels[z, e] = previous_levels[z, e] + changes[z, e]


COMPILED_BACKEND = DecoderBackend(_CompiledReader, _CompiledStencil, _reconstruct_channel)
