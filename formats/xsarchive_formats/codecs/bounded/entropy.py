"""Entropy coding of integers by adaptive rANS, in independent lanes that NumPy processes together.

Each integer is split into a token, which encodes its magnitude, and raw bits. With M = 2^14, a token of
frequency f and cumulative frequency c transforms the state x of its lane as

    encode:  x' = M floor(x / f) + (x mod f) + c
    decode:  x  = f floor(x' / M) + (x' mod M) - c

and 16-bit words are written or read to keep 2^16 <= x < 2^32. The frequencies depend on the running mean of
the previous tokens in the lane, and are re-estimated from all lanes at `UPDATE_STEPS`.
"""

from itertools import pairwise

import numpy as np

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.ragged import compute_offsets, concatenate_ranges

LANE_LENGTH = 256
_PROBABILITY_BITS = 14
_MIN_STATE = 1 << 16
_TOKEN_COUNT = 80  # magnitudes below 2**40
_TOKEN_VALUES = np.arange(_TOKEN_COUNT)
_LOW_BITS = np.maximum(_TOKEN_VALUES // 2 - 1, 0)
MIN_MAGNITUDES = np.where(_TOKEN_VALUES < 4, _TOKEN_VALUES, (2 + _TOKEN_VALUES % 2) << _LOW_BITS)
RAW_BITS = _LOW_BITS + (_TOKEN_VALUES > 0)  # with the sign
_RAW_MASKS = (1 << RAW_BITS) - 1
CONTEXT_TABLE = np.sqrt(np.arange(512 * _TOKEN_COUNT) // 8).astype(np.int64)
_CONTEXT_COUNT = int(CONTEXT_TABLE[-1]) + 2  # the last is for the start of a lane
PRIOR_COUNTS = 512 >> np.minimum(abs(_TOKEN_VALUES - np.arange(_CONTEXT_COUNT)[:, None] ** 2 // 64), 10)
PRIOR_COUNTS[-1] = 32
_SYMBOLS = np.arange(_CONTEXT_COUNT * _TOKEN_COUNT)
_SYMBOL_TOKENS = _SYMBOLS % _TOKEN_COUNT
_SCALED_TOKENS = _SYMBOL_TOKENS << 8
_GUIDE_BITS = 7
_BUFFER_LENGTH = 1 << 14
UPDATE_STEPS = (0, 2, 6, 16, 32, 64, 112, 176, LANE_LENGTH)


class _ProbabilityModel:
    """Adaptive token probabilities. A symbol is the index `context * _TOKEN_COUNT + token`."""

    def __init__(self, lane_count: int) -> None:
        self.counts = PRIOR_COUNTS.copy()
        self.context = np.full(lane_count, _CONTEXT_COUNT - 1)
        self.fast_mean = np.zeros(lane_count, np.int64)
        self.slow_mean = np.zeros(lane_count, np.int64)

    def compute_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the frequency and the exclusive cumulative frequency of each symbol."""
        frequencies = 1 + self.counts * ((1 << _PROBABILITY_BITS) - _TOKEN_COUNT) // self.counts.sum(
            axis=1, keepdims=True
        )
        frequencies[np.arange(_CONTEXT_COUNT), self.counts.argmax(axis=1)] += (
            1 << _PROBABILITY_BITS
        ) - frequencies.sum(axis=1)
        return frequencies.ravel(), compute_offsets(frequencies.ravel())[:-1]

    def update_context(self, step: int, symbols: np.ndarray) -> None:
        scaled = _SCALED_TOKENS[symbols]
        self.fast_mean = (self.fast_mean + scaled) >> 1 if step else scaled
        self.slow_mean += (scaled - self.slow_mean) // min(step + 1, 12)
        self.context = CONTEXT_TABLE[self.fast_mean + self.slow_mean]

    def update_counts(self, symbols: np.ndarray) -> None:
        self.counts += 64 * np.bincount(symbols.ravel(), minlength=self.counts.size).reshape(-1, _TOKEN_COUNT)


def encode_integers(values: np.ndarray) -> np.ndarray:
    """Entropy-code a sequence of integers.

    Parameters
    ----------
    values : ndarray of int64, shape (value,)
        Magnitudes must be below 2**40. Zeros are appended up to a multiple of `LANE_LENGTH`.

    Returns
    -------
    ndarray of uint8, shape (byte,)
    """
    lane_count = -(-len(values) // LANE_LENGTH)
    values = np.pad(values, (0, lane_count * LANE_LENGTH - len(values)))
    tokens = np.searchsorted(MIN_MAGNITUDES, abs(values), side="right") - 1
    fields, widths = (abs(values) - MIN_MAGNITUDES[tokens]) << 1 | (values < 0), RAW_BITS[tokens]
    bits = (np.repeat(fields, widths) >> concatenate_ranges(0, widths) & 1).astype(np.uint8)
    raw = np.packbits(bits, bitorder="little")
    raw = np.pad(raw, (0, max(0, 2 * lane_count - len(raw))))

    model = _ProbabilityModel(lane_count)
    tokens = np.ascontiguousarray(tokens.reshape(lane_count, LANE_LENGTH).T)
    symbols, frequency, cumulative = (np.empty_like(tokens) for _ in range(3))
    for first, end in pairwise(UPDATE_STEPS):
        for step in range(first, end):
            symbols[step] = model.context * _TOKEN_COUNT + tokens[step]
            model.update_context(step, symbols[step])
        frequency[first:end], cumulative[first:end] = (
            table[symbols[first:end]] for table in model.compute_tables()
        )
        model.update_counts(symbols[first:end])
    cumulative &= (1 << _PROBABILITY_BITS) - 1

    # The initial state of a lane is arbitrary, so it stores two bytes of the raw bits.
    state = raw[: 2 * lane_count].view("<u2").astype(np.int64) + _MIN_STATE
    words = []
    for step in reversed(range(LANE_LENGTH)):
        overflows = state >= frequency[step] << (32 - _PROBABILITY_BITS)
        words.append(state[overflows].astype("<u2"))
        state[overflows] >>= 16
        state = (state // frequency[step] << _PROBABILITY_BITS) + state % frequency[step] + cumulative[step]
    parts = [np.array([lane_count], "<u4"), state.astype("<u4"), *reversed(words), raw[2 * lane_count :]]
    return np.concatenate([part.view(np.uint8) for part in parts])


class IntegerDecoder:
    """Sequential reader of the integers, including padding, that `encode_integers` stored.

    Tokens are decoded on construction and occupy one byte each until they are read.

    Parameters
    ----------
    stored : ndarray of uint8, shape (byte,)
    """

    def __init__(self, stored: np.ndarray) -> None:
        self._tokens, raw = _decode_tokens(stored)
        self._windows = np.ndarray(len(raw) + 1, "<i8", np.pad(raw, (0, 8)), strides=(1,))
        self._bit_offset, self._bit_count = 0, 8 * len(raw)
        self._buffer = np.empty(0, np.int64)  # integers that are expanded but not yet read

    def check_remaining(self, count: int) -> None:
        """Raise InputError unless `count` integers remain. Call this before allocating that many."""
        if not 0 <= count <= len(self._buffer) + len(self._tokens):
            raise InputError("a stream ends before its last field")

    def read_integers(self, count: int) -> np.ndarray:
        """Read the next `count` integers, as an int64 array."""
        if not 0 <= count <= len(self._buffer):
            self.check_remaining(count)
            expanded = self._expand_tokens(max(count - len(self._buffer), _BUFFER_LENGTH))
            self._buffer = np.concatenate([self._buffer, expanded])
        values, self._buffer = self._buffer[:count], self._buffer[count:]
        return values

    def _expand_tokens(self, count: int) -> np.ndarray:
        tokens, self._tokens = self._tokens[:count], self._tokens[count:]
        values = np.zeros(len(tokens), np.int64)
        (indices,) = (tokens != 0).nonzero()
        tokens = tokens[indices].astype(np.intp)
        widths = RAW_BITS[tokens]
        starts = self._bit_offset + widths.cumsum() - widths
        self._bit_offset += int(widths.sum())
        if self._bit_offset > self._bit_count:
            raise InputError("a stream ends before its last bit")
        fields = self._windows[starts >> 3] >> (starts & 7) & _RAW_MASKS[tokens]
        values[indices] = (MIN_MAGNITUDES[tokens] + (fields >> 1)) * (1 - 2 * (fields & 1))
        return values


def read_lane_states(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int64 state of each lane of the uint8 stream `stored`, and the bytes that follow them."""
    lane_count = int.from_bytes(stored[:4].tobytes(), "little")
    if not 0 < lane_count < len(stored) // 4:
        raise InputError(f"a stream of {len(stored):,} bytes cannot have {lane_count:,} lanes")
    return stored[4 : 4 + 4 * lane_count].view("<u4").astype(np.int64), stored[4 + 4 * lane_count :]


def _decode_tokens(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens of a stream and the bytes that contain its raw bits."""
    state, rest = read_lane_states(stored)
    lane_count = len(state)
    words, word_offset = rest[: len(rest) & ~1].view("<u2").astype(np.int64), 0
    model = _ProbabilityModel(lane_count)
    tokens = np.empty((LANE_LENGTH, lane_count), np.uint8)
    # NumPy converts a Python integer on every call, which takes as long as the operation on a few lanes.
    probability_bits, slot_mask, guide_bits, min_state, word_bits = map(
        np.array, (_PROBABILITY_BITS, (1 << _PROBABILITY_BITS) - 1, _GUIDE_BITS, _MIN_STATE, 16)
    )
    for first, end in pairwise(UPDATE_STEPS):
        frequency, cumulative = model.compute_tables()
        cumulative_end = cumulative + frequency
        # The first symbol in each range of 2**_GUIDE_BITS slots. It is the right one for most slots.
        guide = np.repeat(_SYMBOLS, (-cumulative >> _GUIDE_BITS) - (-cumulative_end >> _GUIDE_BITS))
        symbols = np.empty((end - first, lane_count), np.int64)
        for step in range(first, end):
            slot = model.context << probability_bits | state & slot_mask
            symbol = guide[slot >> guide_bits]
            (misses,) = (slot >= cumulative_end[symbol]).nonzero()
            symbol[misses] = cumulative_end.searchsorted(slot[misses], "right")
            symbols[step - first] = symbol
            state = frequency[symbol] * (state >> probability_bits) + slot - cumulative[symbol]
            (underflows,) = (state < min_state).nonzero()
            new_words = words[word_offset : (word_offset := word_offset + len(underflows))]
            if len(new_words) < len(underflows):
                raise InputError("a stream ends before its last token")
            state[underflows] = state[underflows] << word_bits | new_words
            model.update_context(step, symbol)
        model.update_counts(symbols)
        tokens[first:end] = _SYMBOL_TOKENS[symbols]
    if (state >> 16 != 1).any():
        raise InputError("a stream's lanes do not end in their initial state")
    raw = np.concatenate([state.astype("<u2").view(np.uint8), rest[2 * word_offset :]])
    return tokens.T.ravel(), raw
