"""An independent reader that follows shared-sections.md in docs/reference/formats.

It imports nothing from the package. One-letter names are the symbols of the specification.
"""

import math
from bisect import bisect
from itertools import accumulate, islice, product

import numpy as np

from helpers.spec_reader import FieldReader, decode_float, read_header, read_sections


def read_shared_state(content, name, state):
    """The arrays of one state of the entry `name`, by their names in the layout. Matrices are full."""
    group_count = read_header(content)[0]["meta"]["groups"]
    sections = {
        (item["kind"], item["name"]): (item["meta"], arrays) for item, arrays in read_sections(content)
    }
    meta, arrays = sections["entry", name]
    for shared_meta, shared_arrays in (sections["shared", key] for key in meta["shared"]):
        fields = FieldReader(shared_arrays[meta["codec"]].tobytes())
        if meta["codec"] == "basis":
            residuals = FieldReader(arrays[f"residuals/{state}"].tobytes())
            return decode_basis(
                fields, residuals, arrays["weights"][state], shared_meta["layout"], group_count
            )
        count = math.prod(shared_meta["shape"][1:])
        if state < count:
            return decode_pack(fields, shared_meta, meta["member"] * count + state)
        state -= count
    raise AssertionError("no pack has the state")


def read_positions(fields):
    return [end - 1 for end in accumulate(gap + 1 for gap in fields.read_naturals(*fields.read_naturals(1)))]


def split_arrays(values, layout):
    source = iter(values)
    return {key: np.reshape(list(islice(source, math.prod(shape))), shape) for key, shape in layout.items()}


def decode_pack(fields, meta, row):
    shape, layout = meta["shape"], meta["layout"]
    h, positions, row_count = fields.read_naturals(1)[0] / 2**32, read_positions(fields), math.prod(shape)
    n = len(positions)
    kinds, signs = fields.read_series([n])[0], [v + 1 for v in fields.read_integers(n)]
    signs = [fields.read_integers(row_count)[row] + 1 if sign == 2 else sign for sign in signs]
    offsets, orders = fields.read_series([n])[0], [fields.read_naturals(n) for _ in shape]
    distances = [fields.read_naturals(n) for _ in range(4)]
    weights = [[fields.read_integers(1)[0] if distance else 0 for distance in line] for line in distances]
    d, size = [], sum(map(math.prod, layout.values()))
    values, is_ratio = [0.0] * size, [False] * size
    for c, position in enumerate(positions):
        references = [(weights[k][c], d[c - distances[k][c]]) for k in range(4) if distances[k][c]]
        residuals = enumerate(fields.read_integers(row_count))
        d.append([e + ((2048 + sum(w * column[r] for w, column in references)) >> 12) for r, e in residuals])
        code = list(d[c])
        for axis, length in enumerate(shape):
            stride = math.prod(shape[axis + 1 :])
            for level, r in product(range(orders[axis][c], 0, -1), range(row_count)):
                if r // stride % length >= level:
                    code[r] += code[r - stride]
        values[position] = signs[c] * dequantise_code(code[row] + offsets[c], kinds[c], h)
        is_ratio[position] = kinds[c] == 2
    arrays, is_ratio = split_arrays(values, layout), split_arrays(is_ratio, layout)["scatter"]
    for moment, i, j in np.argwhere(is_ratio):
        arrays["scatter"][moment, i, j] *= abs(arrays["scatter"][0, i, j])
    for key in {"scatter", "fission"} & set(arrays):
        for i, line in enumerate(arrays[key][0]):
            movable = np.array([abs(v) * (key == "fission" or j != i) for j, v in enumerate(line)])
            if movable.any():
                line += arrays[f"shifts/{key}"][i] * 2.0**-23 * sum(abs(line)) * movable / sum(movable)
    return arrays


def dequantise_code(code, kind, h):
    if kind > 3:
        m = 10 ** (kind - 4)
        return (m + code % (9 * m)) * 10.0 ** (code // (9 * m))
    return (
        decode_float(code)
        if kind == 0
        else math.exp(code * h)
        if kind == 1
        else code * h
        if kind == 2
        else code
    )


def read_codes(fields):
    positions = read_positions(fields)
    return dict(zip(positions, fields.read_integers(len(positions)), strict=True))


def decode_table(fields, residuals, w, n):
    """The values v[l][e] of one state."""
    order, weight_count, s, cluster_count = fields.read_naturals(4)
    starts = read_positions(fields)
    labels = list(accumulate(fields.read_integers(len(starts))))
    zero_clusters, v = read_positions(residuals), np.zeros((order + 1, n))
    for cluster in range(cluster_count):
        members = [e for e in range(n) if labels[bisect(starts, e) - 1] == cluster]
        cluster_s, last_term = fields.read_naturals(2)
        exponents = fields.read_integers(last_term + 1)
        u = [2.0**x * np.dot(fields.read_integers(weight_count), w[:weight_count]) for x in exponents]
        level, *q = fields.read_series([len(members)] * (1 + len(u) * (order + 1)))
        for moment, (m, e) in product(range(order + 1), enumerate(members)):
            total = sum(u[a] * q[a * (order + 1) + moment][m] for a in range(len(u)))
            v[moment, e] = math.exp(level[m] * 2 ** (-cluster_s / 2)) * total * (cluster not in zero_clusters)
    corrections, exact, h = read_codes(residuals), read_codes(residuals), 2 ** (-s / 2)
    for position, (moment, e) in enumerate(product(range(order + 1), range(n))):
        c = corrections.get(position, 0)
        if position in exact:
            v[moment, e] = decode_float(exact[position])
        elif moment == 0:
            v[0, e] *= math.exp(c * h)
        else:
            v[moment, e] = v[moment, e] + c * h * abs(v[0, e]) if v[0, e] else 0
    return v


def decode_basis(fields, residuals, w, layout, group_count):
    _, matrix_count, *present = residuals.read_naturals(2 + len(layout))
    size = sum(map(math.prod, layout.values()))
    vectors = split_arrays(decode_table(fields, residuals, w, size)[0], layout)
    arrays = {key: vectors[key] for key, flag in zip(layout, present, strict=True) if flag}
    for key in ("scatter", "fission")[:matrix_count]:
        positions, (s, block_count) = read_positions(fields), fields.read_naturals(2)
        blocks = list(zip(*(fields.read_naturals(block_count) for _ in range(5)), strict=True))
        levels, h = fields.read_series([block[3] for block in blocks]), 2 ** (-s / 2)
        outgoing = iter(fields.read_series([block[3] for block in blocks for _ in range(block[4])]))
        v = decode_table(fields, residuals, w, len(positions) + sum(b[1] * b[4] for b in blocks))
        sparse = [
            (moment, *divmod(p, group_count), v[moment, e])
            for moment in range(len(v))
            for e, p in enumerate(positions)
        ]
        shape = (len(v), group_count, group_count)
        sparse += [(*np.unravel_index(p, shape), decode_float(c)) for p, c in read_codes(residuals).items()]
        matrices, e = np.zeros(shape), len(positions)
        for (top, height, left, width, rank), level in zip(blocks, levels, strict=True):
            for q in islice(outgoing, rank):
                column = np.exp(np.array(level) * h) * q * h
                matrices[:, top : top + height, left : left + width] += (
                    v[:, e : (e := e + height), None] * column
                )
        movable = matrices[0].copy()
        for moment, i, j, value in sparse:
            if not (key == "scatter" and moment == 0 and i == j):
                matrices[moment, i, j] += value
                movable[i, j] += abs(value) * (moment == 0)
        for i, line in enumerate(matrices[0]):
            if sum(movable[i]):
                line += (vectors[f"row_sums/{key}"][i] - sum(line)) * movable[i] / sum(movable[i])
            line[i] += vectors["diagonal"][i] * (key == "scatter")
        arrays[key] = matrices
    return arrays
