"""Reader of the .npz layout: the arguments of `Library.from_arrays`, plus states and extras."""

import math
import tokenize
import zipfile
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import partial
from warnings import catch_warnings

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.axes import TEMPERATURE_AXIS
from xsarchive_formats.data.balance import compute_imbalance
from xsarchive_formats.data.library import EXTRAS, CrossSections, Entry, Library
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.checks import note_imbalance, select_finite_extras
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.exported_records import RECORD_KEY, ExportedRecord, parse_json_record
from xsarchive_formats.readers.files import MAX_DENSE_BYTES, LibraryFile, check_size
from xsarchive_formats.readers.options import ReadOptions

ARRAYS = (
    "names",
    "total",
    "scatter",
    "edges",
    "nu_fission",
    "chi",
    "temperatures",
    "axis_names",
    "state_values",
)
MAX_ROWS = 1_000_000  # of a file with axes
MAX_AXIS_NAMES = 64  # of a file; its entries may have different axes
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError, EOFError)


def read_npz(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read an .npz library.

    Parameters
    ----------
    file : LibraryFile
        The file to read.
    options : ReadOptions
        Reader options.

    Returns
    -------
    LibraryContents
        The entries. Rows with the same name and different states form one entry.
    """
    try:
        # NumPy warns about Python 2 syntax in a header, which does not affect the data.
        with (
            file.open_stream() as stream,
            zipfile.ZipFile(stream) as zip_file,
            catch_warnings(action="ignore"),
        ):
            shapes = {
                item.filename.removesuffix(".npy"): _read_shape(zip_file, item)
                for item in zip_file.infolist()
            }
            selected = _select_arrays(shapes)
            arrays = {
                key: np.lib.format.read_array(zip_file.open(f"{key}.npy"), allow_pickle=False)
                for key in selected
            }
            names = _decode_names(arrays.pop("names"))
            axis_names = [name.strip() for name in _decode_names(arrays.pop("axis_names", np.zeros(0)))]
            exported = _read_exported_records(zip_file) if shapes.pop(RECORD_KEY, None) else {}
    except InputError:
        raise
    except (*_CORRUPTION_ERRORS, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"it is not a valid .npz file: {error}") from error
    extras = {key: arrays.pop(key) for key in selected if key not in ARRAYS}
    temperatures = arrays.pop("temperatures", np.full(len(names), np.nan))
    points, edges = arrays.pop("state_values", np.zeros((len(names), 0))), arrays.pop("edges", None)
    if any(array is not None and array.dtype.kind not in "fiu" for array in (temperatures, points, edges)):
        raise InputError("state_values, temperatures and edges must contain real numbers")
    if not names:
        raise InputError("the library has no entries")
    if not np.isnan(temperatures).all():
        axis_names, points = [*axis_names, TEMPERATURE_AXIS], np.column_stack([points, temperatures])
    extras = {key: array for key, array in extras.items() if array.dtype.kind in "fiu"}
    rows_by_entry: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for row, (name, has_no_state) in enumerate(zip(names, np.isnan(points).all(axis=1), strict=True)):
        rows_by_entry[name, row if has_no_state else None].append(row)
    limits.check_limit("the number of entries", len(rows_by_entry), limits.MAX_ENTRIES)

    def read_row(row: int) -> CrossSections:
        label, name = f"row {row} ({names[row]})", names[row]
        row_arrays = {key: array[row : row + 1] for key, array in arrays.items()}
        row_extras = {
            key: _remove_padding(array[row], EXTRAS.get(key, "[group]") == "[group]")
            for key, array in extras.items()
        }
        state = Library.from_arrays([label], **row_arrays).get_entry(label).read(0)
        if name in exported and not state.scatter[exported[name].order + 1 :].any():
            state = replace(state, scatter=state.scatter[: exported[name].order + 1])  # remove the padding
        return replace(state, extras={key: array for key, array in row_extras.items() if array.size})

    materials = [
        PendingEntry(name, partial(_prepare_entry, name, list(map(read_row, rows)), axis_names, points[rows]))
        for (name, _), rows in rows_by_entry.items()
    ]
    notes = (
        [f"not kept: {', '.join(dropped)}"]
        if (dropped := sorted(shapes.keys() - set(ARRAYS) - extras.keys()))
        else []
    )
    if unknown := sorted(extras.keys() - EXTRAS.keys()):
        notes.append(f"carried as extras, and not used in solving: {', '.join(unknown)}")
    records = {name: item.record for name, item in exported.items()}
    edges = None if edges is None else edges.astype(np.float64)
    return LibraryContents(arrays["total"].shape[1], edges, materials, notes, records)


def _decode_names(array: np.ndarray) -> list[str]:
    """Return `array` as strings. Raise ValueError for an invalid code point, which NumPy does not check."""
    names = array.astype(str)
    names.astype(names.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    return names.tolist()


def _read_exported_records(zip_file: zipfile.ZipFile) -> dict[str, ExportedRecord]:
    lines = np.lib.format.read_array(zip_file.open(f"{RECORD_KEY}.npy"), allow_pickle=False).tobytes()
    return {item.name: item for item in map(parse_json_record, lines.splitlines())}


def _prepare_entry(
    name: str, states: list[CrossSections], axis_names: list[str], points: np.ndarray, log: ImportLog
) -> Entry:
    """Build an entry from its rows. It lacks the axes whose column of `points` (row, axis) is all NaN."""
    finite_states = [replace(state, extras=select_finite_extras(state.extras, log)) for state in states]
    for state in finite_states:
        note_imbalance(compute_imbalance(state.total, state.scatter[0].sum(axis=1), state.extras), log)
    columns = np.flatnonzero(~np.isnan(points).all(axis=0))
    return Entry.from_points(
        name, finite_states, [axis_names[i] for i in columns], points[:, columns].tolist()
    )


def _remove_padding(array: np.ndarray, is_per_group: bool) -> np.ndarray:
    """Remove the trailing NaN rows that pad an extra to the shape it has in other entries."""
    count = np.flatnonzero(~np.isnan(array).all(axis=tuple(range(1, array.ndim)))).max(initial=-1) + 1
    return array[: len(array) if is_per_group and count else count].astype(np.float64)


def _read_shape(zip_file: zipfile.ZipFile, item: zipfile.ZipInfo) -> tuple[int, ...]:
    """Read and validate an array's shape from its header, without loading the data."""
    if not item.filename.endswith(".npy"):
        raise InputError(f"it is a zip file that contains {item.filename!r}, not NumPy arrays alone")
    if item.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            f"{item.filename} has zip compression method {item.compress_type}, which NumPy does not use"
        )
    with zip_file.open(item) as stream:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        if not is_version_1:
            raise InputError(f"{item.filename} has a header too long for a plain array")
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.hasobject:
        raise InputError(
            f"{item.filename} contains Python objects, which are never loaded: save text or numbers"
        )
    limits.check_limit(f"the size in bytes of one item of {item.filename}", dtype.itemsize, 4096)
    limits.check_limit(
        f"the size in bytes of {item.filename}", math.prod(shape) * max(8, dtype.itemsize), MAX_DENSE_BYTES
    )
    if math.prod(shape) * dtype.itemsize > item.file_size:
        raise InputError(f"{item.filename} is too short for its shape {shape}")
    return shape


def _select_arrays(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """Check that `shapes` are consistent, and return the names of the arrays to load."""
    if missing := [key for key in ARRAYS[:3] if key not in shapes]:
        raise InputError(f"it has no array named {', '.join(missing)}; it contains {', '.join(shapes)}")
    if len(shapes["total"]) != 2 or len(shapes["scatter"]) != 4:
        raise InputError(
            f"total has shape {shapes['total']} and scatter {shapes['scatter']}, "
            "expected [m, g] and [m, l, from, to]"
        )
    (row_count, group_count), moment_count = shapes["total"], shapes["scatter"][1]
    has_axes = "state_values" in shapes
    if has_axes != ("axis_names" in shapes):
        raise InputError("axis_names [axis] and state_values [row, axis] must be given together")
    if has_axes:
        limits.check_limit("the number of rows", row_count, MAX_ROWS)
    else:
        limits.check_limit("the number of entries", row_count, limits.MAX_ENTRIES)
    axis_count = math.prod(shapes.get("axis_names", ()))
    limits.check_limit("the number of axis names", axis_count, MAX_AXIS_NAMES)
    check_size(group_count, moment_count)
    expected = {
        "names": (row_count,),
        "scatter": (row_count, moment_count, group_count, group_count),
        "edges": (group_count + 1,),
        "nu_fission": (row_count, group_count) if "chi" in shapes else (row_count, group_count, group_count),
        "chi": (row_count, group_count),
        "temperatures": (row_count,),
        "axis_names": (axis_count,),
        "state_values": (row_count, axis_count),
    }
    selected = []
    for key, shape in shapes.items():
        if shape != expected.get(key, shape):
            hint = ": give a matrix, or a vector with chi" * (key == "nu_fission")
            raise InputError(f"{key} has shape {shape}, expected {expected[key]}{hint}")
        by_family = key in EXTRAS and "family" in EXTRAS[key] and len(shape) == 2 + EXTRAS[key].count(",")
        is_small_extra = (
            (by_family or key == "atomic_weight_ratio") and len(shape) > 1 and shape[0] == row_count
        )
        if (
            key in ARRAYS
            or shape == (row_count, group_count)
            or (is_small_extra and math.prod(shape[1:]) <= 64 * group_count)
        ):
            selected.append(key)
        elif len(shape) > 2 and "nu_fission" not in shapes:  # it may be a misnamed fission matrix
            raise InputError(f"it contains a matrix named {key!r}; the names are {', '.join(ARRAYS)}")
    return selected
