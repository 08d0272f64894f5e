"""Builders of small library files, written from each format's specification and not with the writers."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from xsarchive_formats.data.library import CrossSections

EDGES = np.array([2e7, 1e5, 10.0, 0.5, 1e-5])
GROUP_COUNT = 4


def assert_cross_sections_close(
    actual: CrossSections, expected: CrossSections, rtol: float = 1e-12, atol: float = 1e-37
) -> None:
    """Assert that two sets of cross sections give the same operators."""
    np.testing.assert_allclose(actual.total, expected.total, rtol=rtol)
    np.testing.assert_allclose(actual.scatter, expected.scatter, rtol=rtol, atol=atol)
    assert (actual.nu_fission is None) == (expected.nu_fission is None)
    actual_fission, expected_fission = actual.get_fission_matrix(), expected.get_fission_matrix()
    if actual_fission is not None and expected_fission is not None:
        np.testing.assert_allclose(actual_fission, expected_fission, rtol=rtol, atol=1e-17)


def write_file(path: Path, content: str | bytes) -> Path:
    """Write `content` to `path`, without newline translation, and return `path`."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_openmc_file(
    path: Path,
    datasets: Mapping[str, Any],
    temperatures: Sequence[float] = (294.0,),
    family_count: int = 0,
    name: str = "m",
    **attributes: Any,
) -> Path:
    """Write an OpenMC MGXS file with one material, and return its path.

    Parameters
    ----------
    path : Path
        Output file.
    datasets : Mapping[str, Any]
        Arrays by dataset name. "scatter" is [..., from, to, angular value]; every band is written in full.
    temperatures : Sequence[float]
        In K. The total cross section increases by 1 with each.
    family_count : int
        Number of delayed families.
    name : str
        Name of the material.
    **attributes : Any
        HDF5 attributes of the material.
    """
    datasets = dict(datasets)
    scatter = np.asarray(datasets.pop("scatter"), float)
    group_count = scatter.shape[-2]
    with h5py.File(path, "w") as root:
        root.attrs.update(filetype=np.bytes_("mgxs"), energy_groups=group_count, delayed_groups=family_count)
        root.attrs["group structure"] = np.geomspace(1e-5, 2e7, group_count + 1)
        material = root.create_group(name)
        fissionable = any("nu-fission" in key for key in datasets)
        material.attrs.update({"fissionable": fissionable, "order": scatter.shape[-1] - 1, **attributes})
        for state_index, temperature in enumerate(temperatures):
            material[f"kTs/{temperature:g}K"] = temperature * 8.617333262e-5
            state = material.create_group(f"{temperature:g}K")
            state["scatter_data/g_min"] = np.full(scatter.shape[:-2], 1)
            state["scatter_data/g_max"] = np.full(scatter.shape[:-2], group_count)
            state["scatter_data/scatter_matrix"] = scatter.ravel()
            for key, values in datasets.items():
                state[key] = np.asarray(values, float) + state_index * (key == "total")
    return path


def build_isotxs_file(
    isotopes: Sequence[Mapping[str, Any]],
    ordering: str = "standard",
    sub_block_count: int = 1,
    marker_format: str = "<i",
    file_chi: np.ndarray | None = None,
) -> bytes:
    """Build the contents of an ISOTXS file with `GROUP_COUNT` groups.

    Parameters
    ----------
    isotopes : Sequence[Mapping[str, Any]]
        Each has name, total, capture and blocks ({IDSCT: [l, from, to]}), and optionally fission, nu, chi,
        n2n and temperature. Cross sections are in barns.
    ordering : str
        "standard" or "njoy".
    sub_block_count : int
        Records per scattering block (NSBLOK).
    marker_format : str
        The `struct` format of the byte counts, or "text".
    file_chi : np.ndarray | None
        File-wide fission spectrum, shape (GROUP_COUNT,).
    """
    block_count = max(len(isotope["blocks"]) for isotope in isotopes)
    records: list[list[Any]] = [
        [("ISOTXS", 24), 1],
        [GROUP_COUNT, len(isotopes), 3, 3, 3, int(file_chi is not None), block_count, sub_block_count],
    ]
    names = [(isotope["name"], 8) for isotope in isotopes]
    records.append(
        [("title", 96), *names, *_flatten_reals(file_chi, [4e9, 3e8, 2e6, 2e5], EDGES), *[0] * len(names)]
    )
    for isotope in isotopes:
        blocks = list(isotope["blocks"].items())
        blocks += [(200, np.zeros((0, GROUP_COUNT, GROUP_COUNT)))] * (block_count - len(blocks))
        bands = [
            [_find_band_sources(matrices, sink) for sink in range(GROUP_COUNT)] for _, matrices in blocks
        ]
        flags = [0, "chi" in isotope, "fission" in isotope, 0, 0, "n2n" in isotope, 0, 0, 1, 1, 0]
        records.append(
            [
                *[(isotope["name"], 8)] * 3,
                *_flatten_reals([235, 3.2e-11, 0, isotope.get("temperature", 300), 0, 0]),
                *map(int, flags),
                *[block_id for block_id, _ in blocks],
                *[len(matrices) for _, matrices in blocks],
                *[len(band) for block in bands for band in block],
                *[band[0] - sink + 1 if band else 1 for block in bands for sink, band in enumerate(block)],
            ]
        )
        rows = ("total", "capture", "fission", "nu", "chi", "n2n")
        records.append(_flatten_reals(0.9 * isotope["total"], *map(isotope.get, rows)))
        sinks_per_record = -(-GROUP_COUNT // sub_block_count)
        for (_, matrices), block in zip(blocks, bands, strict=True):
            for first in range(
                0, sinks_per_record * sub_block_count if len(matrices) else 0, sinks_per_record
            ):
                order_sink_pairs = [
                    (order, sink)
                    for order in range(len(matrices))
                    for sink in range(GROUP_COUNT)[first : first + sinks_per_record]
                ]
                order_sink_pairs.sort(key=lambda pair: pair[::-1] if ordering == "njoy" else pair)
                values = [
                    float(matrices[order, source, sink])
                    for order, sink in order_sink_pairs
                    for source in block[sink]
                ]
                records += [values] if values or ordering == "standard" else []
    return b"".join(_encode_cccc_record(record, marker_format) for record in records)


def _flatten_reals(*arrays: Iterable[float] | None) -> list[float]:
    return [float(value) for array in arrays if array is not None for value in array]


def _find_band_sources(matrices: np.ndarray, sink: int) -> list[int]:
    """Return the source groups of the band of `sink`, from the lowest energy to the highest."""
    sources = np.flatnonzero(matrices[:, :, sink].any(axis=0)).tolist()
    return list(range(sources[-1], sources[0] - 1, -1)) if sources else []


def _encode_cccc_record(items: Sequence[Any], marker_format: str) -> bytes:
    size = sum(item[1] if isinstance(item, tuple) else 4 for item in items)
    if marker_format == "text":
        styles: dict[type, Callable[[Any], str]] = {
            int: " {:+10d}".format,
            float: " {:+.16E}".format,
            tuple: lambda s: " " + s[0].ljust(s[1]),
        }
        return "".join([*(styles[type(item)](item) for item in [size, *items, size]), "\n"]).encode()
    body = b"".join(
        item[0].encode().ljust(item[1])
        if isinstance(item, tuple)
        else struct.pack(marker_format[0] + ("i" if isinstance(item, int) else "f"), item)
        for item in items
    )
    return struct.pack(marker_format, size) + body + struct.pack(marker_format, size)


def format_endf_number(value: float) -> str:
    """Format `value` as an 11-column ENDF field."""
    if isinstance(value, int):
        return f"{value:11d}"
    mantissa, exponent = f"{value: .6e}".split("e")
    return f"{mantissa[: 9 if abs(int(exponent)) < 10 else 8]}{int(exponent):+d}"


def build_gendf_tape(
    blocks: Iterable[tuple[int, int, float, Mapping[tuple[int, int], Any]]],
    sigma_zeros: Sequence[float] = (1e10,),
) -> str:
    """Build the text of a GENDF tape with `GROUP_COUNT` groups.

    Parameters
    ----------
    blocks : Iterable[tuple[int, int, float, Mapping[tuple[int, int], Any]]]
        Each is (MAT, ZA, temperature in K, {(MF, MT): data}), with the highest-energy group first. MF3 data
        are [sigma-zero, group], MF5 [family, to], and MF6 [sigma-zero, l, from, to] or a tuple of that, a
        production and a spectrum.
    sigma_zeros : Sequence[float]
        In barns.
    """
    lines = ["a title".ljust(66) + "   0 0  0"]

    def append_rows(label: str, *rows: Sequence[float]) -> None:
        for row in rows:
            lines.extend(
                "".join(map(format_endf_number, row[start : start + 6])).ljust(66) + label
                for start in range(0, len(row), 6)
            )

    for mat, za, temperature, sections in blocks:
        header_values = _flatten_reals([0], sigma_zeros, EDGES[::-1], [0])
        header = [float(za), 0.99 * (za % 1000), 0, len(sigma_zeros), -1, 1]
        append_rows(
            f"{mat:4} 1451",
            header,
            [float(temperature), 0.0, GROUP_COUNT, 0, len(header_values), 0],
            header_values,
        )
        for (mf, mt), data in sections.items():
            label, lists = f"{mat:4}{mf:2}{mt:3}", _build_gendf_lists(mf, mt, data)
            append_rows(label, [float(za), 0.0, *lists[0][2].shape[:0:-1], 0, GROUP_COUNT])
            for source, lowest_sink, values in lists:
                append_rows(
                    label,
                    [float(temperature), 0.0, len(values), lowest_sink, values.size, source],
                    _flatten_reals(values.ravel()),
                )
            lines.append(" " * 66 + f"{mat:4}{mf:2}  0")
        lines.append(" " * 66 + "   0 0  0")
    lines.append(" " * 66 + "  -1 0  0")
    return "".join(f"{line}{number:5}\n" for number, line in enumerate(lines))


def _build_gendf_lists(mf: int, mt: int, data: Any) -> list[tuple[int, int, np.ndarray]]:
    """Return (IG, IG2LO, values[position, sigma-zero, l]) for each LIST record."""
    if mf == 5:
        decay = [0.1 * np.arange(1, len(data) + 1)] * (mt == 455)
        return [(GROUP_COUNT, 1, np.array([*decay, *np.transpose(data)[::-1]])[:, None, :])]
    if mf != 6:
        data = np.atleast_2d(data)
        return [
            (GROUP_COUNT - g, 1, np.array([np.ones(len(data)), data[:, g]])[..., None])
            for g in range(GROUP_COUNT)[::-1]
        ]
    matrices, production, spectrum = data if isinstance(data, tuple) else (data, np.zeros(GROUP_COUNT), None)
    lists = [] if spectrum is None else [(0, 1, np.reshape(spectrum[::-1], (-1, 1, 1)))]
    for source in range(GROUP_COUNT)[::-1]:
        sinks = np.flatnonzero(matrices[:, :, source].any(axis=(0, 1)))
        if production[source]:
            lists.append((GROUP_COUNT - source, 0, np.reshape([1.0, production[source]], (2, 1, 1))))
        elif len(sinks):
            row = [matrices[:, :, source, sink] for sink in range(sinks[-1], sinks[0] - 1, -1)]
            lists.append(
                (GROUP_COUNT - source, GROUP_COUNT - int(sinks[-1]), np.array([np.ones_like(row[0]), *row]))
            )
    return lists


def build_matxs_file(
    submaterials: Sequence[tuple[str, float, float, Mapping[str, Any], Mapping[str, Any]]],
) -> str:
    """Build the text of a MATXS file with one material and `GROUP_COUNT` groups.

    Parameters
    ----------
    submaterials : Sequence[tuple[str, float, float, Mapping[str, Any], Mapping[str, Any]]]
        Each is (data type, temperature in K, sigma-zero in barns, {name: vector}, {name: matrix}). A matrix
        is [l, from, to], or a tuple of that, a production for the last sources and a spectrum.
    """
    data_types = ["nscat", "ntherm"]

    def wrap_fields(fields: Sequence[str], fields_per_line: int) -> list[str]:
        return [
            "".join(fields[start : start + fields_per_line])
            for start in range(0, len(fields), fields_per_line)
        ]

    def format_control_record(tag: str, names: Iterable[str], integers: Iterable[int]) -> list[str]:
        words = [word.ljust(8) for word in (tag, *names)]
        return [*wrap_fields(words, 9), *wrap_fields([f"{value:6}" for value in integers], 12)]

    def format_real_record(tag: str, values: Iterable[float]) -> list[str]:
        return wrap_fields([tag.ljust(12), *(f"{value:12.5E}" for value in values)], 6)

    lines = [
        " 0v   matxs *test            *     1",
        " 1d        1     2     9     1  5000    58",
        " 2d ",
        "a title",
    ]
    lines += format_control_record(
        " 3d", ["n", *data_types, "nuc"], [GROUP_COUNT, 1, 1, 1, 1, len(submaterials), 0]
    )
    lines += [*format_real_record(" 4d", EDGES), " 5d nuc      2.33025E+02"]
    for data_type, temperature, sigma_zero, vectors, matrices in submaterials:
        lines.append(
            f"{temperature:12.5E}{sigma_zero:12.5E}{data_types.index(data_type) + 1:6}"
            f"{len(vectors):6}{len(matrices):6}     0"
        )
    for *_, vectors, matrices in submaterials:
        if vectors:
            lines += format_control_record(" 6d", vectors, [1] * len(vectors) + [GROUP_COUNT] * len(vectors))
            for vector in vectors.values():
                lines += format_real_record(" 7d", vector)
        for name, data in matrices.items():
            matrix, production, spectrum = data if isinstance(data, tuple) else (data, [], [])
            bands = [_find_band_sources(matrix, sink) for sink in range(GROUP_COUNT)]
            starts = [band[0] + 1 if band else 0 for band in bands]
            lines += format_control_record(
                " 8d", [name], [len(matrix), len(production), *map(len, bands), *starts]
            )
            lines += format_real_record(
                " 9d", [moment[g, sink] for sink, band in enumerate(bands) for moment in matrix for g in band]
            )
            lines += format_real_record("10d", [*spectrum, *production]) if len(production) else []
    return "\n".join(lines) + "\n"


# A synthetic fissile nuclide. No matrix is symmetric, and each value is exact in six significant digits.
ELASTIC = np.array([[3, 1, 0, 0], [0, 5, 0.5, 0], [0, 0, 7, 2], [0, 0, 0, 9]]) * np.reshape(
    [1, -0.25], (2, 1, 1)
)
N2N = np.array([[[0.125, 0.25, 0.125, 0], [0] * 4, [0] * 4, [0] * 4]])  # emitted neutrons
FREE_GAS = np.array([[[0] * 4, [0] * 4, [0, 0.25, 6, 3], [0, 0, 1.5, 8]]])
FISSION = np.array([1, 2, 8, 40.0])
CAPTURE = np.array([0.25, 1, 4, 10])
TOTAL = ELASTIC[0].sum(axis=1) + N2N[0].sum(axis=1) / 2 + FISSION + CAPTURE
CHI = np.array([0.75, 0.25, 0, 0])
FAST_FISSION = np.array([[[2.5, 0.5, 0, 0], [0] * 4, [0] * 4, [0] * 4]])
SLOW_PRODUCTION = np.array([0, 5, 20, 100.0])
PROMPT = FAST_FISSION[0] + np.outer(SLOW_PRODUCTION, CHI)
NU_DELAYED = np.array([0.01, 0.02, 0.02, 0.02])
DELAYED_SPECTRA = np.array([[0.125, 0.125, 0, 0], [0.25, 0.375, 0.125, 0]])
SCATTER = ELASTIC + np.pad(N2N, ((0, 1), (0, 0), (0, 0)))

# The same nuclide in the representations of ISOTXS, GENDF and MATXS.
NUCLIDE = {
    "name": "U 235",
    "total": TOTAL,
    "capture": CAPTURE,
    "fission": FISSION,
    "nu": np.full(4, 2.5),
    "chi": CHI,
    "n2n": N2N[0].sum(axis=1) / 2,
    "blocks": {100: ELASTIC, 300: N2N},
}
SECTIONS = {
    (3, 1): TOTAL,
    (3, 18): FISSION,
    (3, 102): CAPTURE,
    (6, 2): ELASTIC[None],
    (6, 16): N2N[None],
    (6, 18): (FAST_FISSION[None], SLOW_PRODUCTION, CHI),
}
VECTORS = {"nwt0": np.ones(4), "ntot0": TOTAL, "nftot": FISSION, "ng": CAPTURE}
MATRICES = {"nelas": ELASTIC, "n2n": N2N, "nftot": (FAST_FISSION, SLOW_PRODUCTION[1:], CHI)}

OPENSN = """\
NUM_GROUPS 2
NUM_MOMENTS 2
NUM_PRECURSORS 2
SIGMA_T_BEGIN
0 0.5
1 1.25
SIGMA_T_END
SIGMA_F_BEGIN
0 0.01
1 0.2
SIGMA_F_END
NU_PROMPT_BEGIN
0 2.7
1 2.4
NU_PROMPT_END
NU_DELAYED_BEGIN
0 0.01
1 0.02
NU_DELAYED_END
CHI_PROMPT_BEGIN
0 1.0
CHI_PROMPT_END
CHI_DELAYED_BEGIN
G_PRECURSOR_VAL 0 0 1.0
G_PRECURSOR_VAL 0 1 0.5
G_PRECURSOR_VAL 1 1 0.5
CHI_DELAYED_END
PRECURSOR_DECAY_CONSTANTS_BEGIN
0 0.08
1 0.2
PRECURSOR_DECAY_CONSTANTS_END
PRECURSOR_FRACTIONAL_YIELDS_BEGIN
0 0.25
1 0.75
PRECURSOR_FRACTIONAL_YIELDS_END
TRANSFER_MOMENTS_BEGIN
M_GFROM_GTO_VAL 0 0 0 0.4
M_GFROM_GTO_VAL 0 0 1 0.05
M_GFROM_GTO_VAL 0 1 1 0.9
M_GFROM_GTO_VAL 1 0 1 -1.5e-3
TRANSFER_MOMENTS_END
"""
