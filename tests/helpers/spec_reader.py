"""An independent reader that follows djx.md and bounded-codec.md in docs/reference/formats.

It imports nothing from the package. One-letter names are the symbols of the specification.
"""

import math
import struct
import zlib
from collections import defaultdict
from itertools import accumulate, islice, product

import msgpack
import numpy as np
import zstandard

# See also spec_normalised_reader.py, spec_table_reader.py and spec_shared_reader.py.
FEATURES = {"normalised-entries", "packed-extras", "shared-sections", "shielding-tables", "state-axes"}


def read_header(content):
    """The header, and the offset of the first array."""
    tag, major, _, length = struct.unpack_from("<8sHHI", content)
    assert tag == bytes.fromhex("89444A580D0A1A0A")
    assert major in (1, 2)
    assert struct.unpack_from("<I", content, 16 + length)[0] == zlib.crc32(content[: 16 + length])
    stored = content[16 : 16 + length]
    header = msgpack.unpackb(stored if major == 1 else zstandard.ZstdDecompressor().decompress(stored))
    assert set(header.get("requires", ())) <= FEATURES
    return header, 20 + length


def read_records(content):
    """For each entry of a version 2 archive: its record."""
    header, _ = read_header(content)
    entries = (section for section in header["sections"] if section["kind"] == "entry")
    return {entry["name"]: header["meta"]["records"][entry["meta"]["record"]] for entry in entries}


def read_grid_points(content):
    """For each entry: the coordinates of each state."""
    points = {}
    for entry in (section for section in read_header(content)[0]["sections"] if section["kind"] == "entry"):
        axes = {axis["name"]: axis["values"] for axis in entry["meta"].get("axes", ())}
        axes |= {"temperature": entry["meta"]["temperatures"]} if entry["meta"]["temperatures"] else {}
        points[entry["name"]] = [dict(zip(axes, point, strict=True)) for point in product(*axes.values())]
    return points


def read_sections(content):
    """Yield each section of the header, with its decoded arrays."""
    header, offset = read_header(content)
    for section in header["sections"]:
        arrays = {}
        directory = msgpack.unpackb(section["arrays"]) if "bytes" in section else section["arrays"]
        for key, (kind, shape, method, size, checksum) in directory.items():
            stored, offset = content[offset : offset + size], offset + size
            assert zlib.crc32(stored) == checksum
            arrays[key] = decode_array(stored, kind, shape, method)
        yield section, arrays
    assert offset == len(content)


def read_entries(content):
    """For each entry: its totals, scatter[state][l] and fission[state], as full matrices."""
    group_count, entries = read_header(content)[0]["meta"]["groups"], {}
    for section, arrays in read_sections(content):
        if section["kind"] == "entry":
            meta, states = section["meta"], range(len(arrays["total"]))
            entries[section["name"]] = (
                arrays["total"],
                [decode_matrices(arrays, "scatter", state, group_count, meta["order"]) for state in states],
                [
                    decode_matrices(arrays, "fission", state, group_count, 0)[0]
                    for state in states
                    if meta["fissile"]
                ],
            )
    return entries


def decode_array(stored, kind, shape, method):
    width, count = int(kind[1]), math.prod(shape)
    data = stored if method == "raw" else zstandard.ZstdDecompressor().decompress(stored)
    if method in ("shuffle-zstd", "delta-zstd"):
        words = [int.from_bytes(data[index::count], "little") for index in range(count)]
        row = count // shape[0] if len(shape) > 1 else count
        for index, z in enumerate(words if method == "delta-zstd" else []):
            before = words[index - row] if index >= row else words[index - 1] if index else 0
            words[index] = (before + ((z >> 1) ^ -(z & 1))) % 256**width
        data = b"".join(word.to_bytes(width, "little") for word in words)
    return np.frombuffer(data, "<" + kind).reshape(shape)


def decode_matrices(arrays, key, state, group_count, order):
    if f"{key}/{state // 8}" in arrays:
        return next(
            islice(decode_states(arrays[f"{key}/{state // 8}"].tobytes(), group_count), state % 8, None)
        )
    if f"{key}/{state}/vectors" in arrays:
        return [np.outer(*arrays[f"{key}/{state}/vectors"].astype(float))]
    matrices = np.zeros((order + 1, group_count, group_count))
    for moment in range(order + 1):
        name = f"{key}/{state}/{moment}" if key == "scatter" else f"{key}/{state}"
        values = iter(arrays[f"{name}/values"])
        for to, (first, count) in enumerate(arrays[f"{name}/bands"].T.tolist()):
            matrices[moment, first : first + count, to] = list(islice(values, count))
    return matrices


def decode_integers(data):
    (lane_count,) = struct.unpack_from("<I", data)
    x, offset = list(struct.unpack_from(f"<{lane_count}I", data, 4)), 4 + 4 * lane_count
    count = [[512 >> min(abs(t - c * c // 64), 10) for t in range(80)] for c in range(72)] + [[32] * 80]
    context, fast, slow, tokens = (
        [72] * lane_count,
        [0] * lane_count,
        [0] * lane_count,
        [0] * (256 * lane_count),
    )
    for k in range(256):
        if k in (0, 2, 6, 16, 32, 64, 112, 176):
            freq = [
                [1 + n * 16304 // total for n in row]
                for row, total in zip(count, map(sum, count), strict=True)
            ]
            for row, frequencies in zip(count, freq, strict=True):
                frequencies[row.index(max(row))] += 16384 - sum(frequencies)
            cumulative = [[0, *accumulate(frequencies)] for frequencies in freq]
        for a, c in enumerate(context):
            slot = x[a] & 16383
            tokens[256 * a + k] = t = next(t for t in range(80) if slot < cumulative[c][t + 1])
            x[a] = freq[c][t] * (x[a] >> 14) + slot - cumulative[c][t]
            if x[a] < 65536:
                x[a], offset = x[a] * 65536 + struct.unpack_from("<H", data, offset)[0], offset + 2
            count[c][t] += 64
            fast[a] = (fast[a] + 256 * t) >> 1 if k else 256 * t
            slow[a] += (256 * t - slow[a]) // min(k + 1, 12)
            context[a] = math.isqrt((fast[a] + slow[a]) >> 3)
    assert all(state >> 16 == 1 for state in x)
    raw = b"".join(struct.pack("<H", state & 65535) for state in x) + data[offset:]
    bits = (byte >> bit_index & 1 for byte in raw for bit_index in range(8))
    for t in tokens:
        sign, b = -1 if t and next(bits) else 1, t // 2 - 1
        yield sign * (
            t if t < 4 else ((2 + t % 2) << b) + sum(next(bits) << bit_index for bit_index in range(b))
        )


class FieldReader:
    def __init__(self, data):
        self.source = decode_integers(data)

    def read_integers(self, n):
        return list(islice(self.source, n))

    def read_naturals(self, n):
        return [2 * v - 1 if v > 0 else -2 * v for v in self.read_integers(n)]

    def read_series(self, lengths):
        orders = self.read_naturals(len(lengths))
        runs = [self.read_integers(min(n, 1)) for n in lengths]
        for run, n, order in zip(runs, lengths, orders, strict=True):
            run += self.read_integers(n - len(run))
            for d in range(order, 0, -1):
                for p in range(d, n):
                    run[p] += run[p - 1]
        return runs

    def read_run_edges(self, group_count):
        halves = self.read_series([group_count])[0]
        rows = [i for rank in range(2 * max(halves)) for i in range(group_count) if rank < 2 * halves[i]]
        return set(zip(rows, accumulate(self.read_integers(len(rows))), strict=True))

    def read_elements(self, previous):
        toggled = {
            end - 1 for end in accumulate(gap + 1 for gap in self.read_naturals(*self.read_naturals(1)))
        }
        return {
            position: previous.get(position, 0) + self.read_integers(1)[0]
            for position in sorted(set(previous) ^ toggled)
        }

    def read_side(self, lengths, terms):
        """Return codes by (field, block, line), where field is "absent", "scale" or (moment, term)."""
        side = {
            ("absent", b, p): v for b, n in enumerate(lengths) for p, v in enumerate(self.read_naturals(n))
        }
        side |= {
            ("scale", b, p): v for b, run in enumerate(self.read_series(lengths)) for p, v in enumerate(run)
        }
        for moment, counts in enumerate(terms):
            owners = [(b, k) for b, n in enumerate(counts) for k in range(n)]
            for (b, k), run in zip(owners, self.read_series([lengths[b] for b, _ in owners]), strict=True):
                side |= {((moment, k), b, p): v for p, v in enumerate(run)}
        return side


def iterate_neighbourhoods(pattern):
    """For each element: its base and then its other eight neighbours, and its family's triple."""

    def find_neighbour(position, up, left):
        neighbour = position and (position[0] - up, position[1] - left)
        return (
            neighbour
            if neighbour in pattern
            and (neighbour[0] // 64, neighbour[1] // 64) == (position[0] // 64, position[1] // 64)
            else None
        )

    for i, j in sorted(pattern):
        w, n, nw, ne = (find_neighbour((i, j), *move) for move in ((0, 1), (1, 0), (1, 1), (1, -1)))
        neighbours = [
            w,
            n,
            nw,
            ne,
            find_neighbour(w, 0, 1),
            find_neighbour(n, 1, 0),
            find_neighbour(nw, 1, 1),
            find_neighbour(nw, 0, 1),
            find_neighbour(nw, 1, 0),
        ]
        base = (
            w
            or n
            or nw
            or ne
            or next(filter(None, (find_neighbour((i, j), 0, left) for left in range(1, 64))), None)
        )
        kind = 8 if all(neighbours) else bool(w) + 2 * bool(n) + 4 * bool(nw)
        yield (i, j), ([position or base for position in neighbours], (kind, i // 16, j // 16))


def read_levels(fields, neighbourhood, related, previous_residuals):
    predictor_count = fields.read_naturals(1)[0] + 1
    weights = [fields.read_integers(predictor_count) for _ in range(8 + 3 * len(related))]
    families = sorted({family for _, family in neighbourhood.values()})
    choice = dict(zip(families, fields.read_naturals(len(families)), strict=True))

    def compute_sort_key(position):
        (base, north, *_), family = neighbourhood[position]
        size = sum(
            abs(previous_residuals.get(other_position, 0))
            for other_position in (position, position, base, north)
        )
        return choice[family], min(size.bit_length() // 2, 3), family, position[1] % 16 // 4, position

    residual, level = (
        dict(
            zip(
                sorted(neighbourhood, key=compute_sort_key),
                fields.read_integers(len(neighbourhood)),
                strict=True,
            )
        ),
        {},
    )
    for position, ((base, *others), family) in neighbourhood.items():
        features = [level.get(other_position, 0) - level.get(base, 0) for other_position in others]
        features += [
            r.get(other_position, 0) - r.get(base, 0)
            for r in related
            for other_position in (position, *others[:2])
        ]
        total = sum(w[choice[family]] * feature for w, feature in zip(weights, features, strict=True))
        level[position] = residual[position] + level.get(base, 0) + ((128 + total) >> 8)
    return level, residual


def decode_float(code):
    return math.copysign(struct.unpack("<d", struct.pack("<q", abs(code) << 29))[0], code)


def decode_states(data, group_count):
    fields = FieldReader(data)
    order, _, has_diagonal, s, block_count = fields.read_naturals(5)
    top, height, left, width = (fields.read_naturals(block_count) for _ in range(4))
    moments, h, u = range(order + 1), s / 2**32, max(1, 2**32 // s)
    terms = [fields.read_naturals(block_count) for _ in moments]
    gain = [fields.read_series(counts) for counts in terms]
    columns, rows, run_edges, previous_states = fields.read_side(width, terms), defaultdict(int), set(), []
    shifts, diagonal = np.zeros((2, group_count), int), np.zeros((order + 1, group_count * has_diagonal), int)
    corrections, exact = [{} for _ in moments], [{} for _ in moments]
    block_elements = [
        (b, p, q) for b in range(block_count) for p, q in product(range(height[b]), range(width[b]))
    ]

    def evaluate_block(moment, b, p, q):
        if rows["absent", b, p] % 2 or columns["absent", b, q]:
            return 0
        scale = (rows["scale", b, p] + columns["scale", b, q]) * h / 8 + shifts[0, top[b] + p] / 2**24
        parts = (
            2 ** (-g / 4) * rows[(moment, k), b, p] * columns[(moment, k), b, q]
            for k, g in enumerate(gain[moment][b])
        )
        return math.exp(scale) * ((moment == 0) + sum(parts))

    def dequantise_level(i, code):
        return math.exp(code * h + shifts[1, i] / 2**24)

    while True:
        for key, change in fields.read_side(height, terms).items():
            rows[key] += change
        shifts += [fields.read_integers(group_count), fields.read_integers(group_count)]
        run_edges ^= fields.read_run_edges(group_count)
        ends = sorted(run_edges)
        runs = zip(ends[::2], ends[1::2], strict=True)
        neighbourhood = dict(
            iterate_neighbourhoods({(i, j) for (i, first), (_, end) in runs for j in range(first, end)})
        )
        level, residuals, matrices = [], [], np.zeros((order + 1, group_count, group_count))
        for m in moments:
            fields.read_naturals(1)
            diagonal[m] += np.array(fields.read_series([group_count * has_diagonal])[0], int)
            corrections[m], exact[m] = fields.read_elements(corrections[m]), fields.read_elements(exact[m])
            related = [levels[m] for levels, _ in previous_states[:2]] + level[-1:]
            if m >= 2:
                q = level[m - 2] if m > 2 else dict.fromkeys(neighbourhood, u)
                related.append(
                    {
                        position: (
                            (2 * m - 1) * (level[1][position] * level[m - 1][position] // u)
                            - (m - 1) * q[position]
                        )
                        // m
                        for position in neighbourhood
                    }
                )
            previous_residuals = residuals[-1] if m else previous_states[0][1][0] if previous_states else {}
            for history, values in zip(
                (level, residuals),
                read_levels(fields, neighbourhood, related, previous_residuals),
                strict=True,
            ):
                history.append(values)

            for index, (b, p, q) in enumerate(block_elements):
                i, j = top[b] + p, left[b] + q
                z = evaluate_block(0, b, p, q) * (
                    dequantise_level(i, corrections[0][index]) if index in corrections[0] else 1
                )
                matrices[m, i, j] += (
                    evaluate_block(m, b, p, q) + z * corrections[m].get(index, 0) * h * 31 / 32 if m else z
                )
            for position, code in level[0].items():
                matrices[m][position] += dequantise_level(position[0], code) * (
                    level[m][position] * h if m else 1
                )
            for i, code in enumerate(diagonal[0].tolist()):
                matrices[m, i, i] += (
                    abs(decode_float(code)) * diagonal[m, i] * h / 16 if m else decode_float(code)
                )
            for position, code in exact[m].items():
                matrices[m][divmod(position, group_count)] += decode_float(code)
        previous_states.insert(0, (level, residuals))
        yield matrices
