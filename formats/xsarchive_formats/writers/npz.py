"""Writer of the .npz layout, with one row per entry and state."""

import re
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from xsarchive_formats.data.delayed import get_group_vector
from xsarchive_formats.data.library import EXTRAS
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.readers.exported_records import RECORD_KEY, format_json_record
from xsarchive_formats.readers.npz import ARRAYS
from xsarchive_formats.writers.common import ExportJob, ExportState
from xsarchive_formats.writers.marker import EXPORT_MARKER


def write_npz(path: Path, job: ExportJob) -> None:
    """Write an .npz library, with all entries zero-padded to the highest Legendre order.

    Parameters
    ----------
    path : Path
        Output file.
    job : ExportJob
        The export, which receives the notes on data loss.
    """
    library = job.library
    row_count = sum(info.state_count for info in library.entries.values())
    moment_count = max(info.order for info in library.entries.values()) + 1
    if any(info.order + 1 < moment_count for info in library.entries.values()):
        job.add_note(f"entries of a lower order are padded with zeros to P{moment_count - 1}")
    states: list[ExportState] = []
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_file:
        zip_file.comment = EXPORT_MARKER
        # The one large array is streamed, so that only one entry's scattering is in memory at a time.
        with zip_file.open("scatter.npy", "w", force_zip64=True) as stream:
            shape = (row_count, moment_count, library.groups, library.groups)
            np.lib.format.write_array_header_1_0(
                stream, {"descr": "<f8", "fortran_order": False, "shape": shape}
            )
            for state in job.iterate_states():
                scatter = state.data.scatter
                stream.write(
                    np.pad(scatter, ((0, moment_count - len(scatter)), (0, 0), (0, 0))).astype("<f8").data
                )
                states.append(state._replace(data=replace(state.data, scatter=np.empty(0))))
        arrays = {
            "names": np.array([state.name for state in states]),
            "total": np.array([state.data.total for state in states]),
            **({} if library.edges is None else {"edges": library.edges}),
            **_build_fission_data(states),
            **_stack_extras(states, job),
        }
        records = "\n".join(
            format_json_record(job.build_exported_info(name), job.provenance) for name in library.entries
        )
        arrays[RECORD_KEY] = np.frombuffer(records.encode(), np.uint8)
        if any(state.temperature is not None for state in states):
            arrays["temperatures"] = np.array([state.temperature for state in states], np.float64)
        for name, array in (arrays | _build_axis_arrays(library.entries.values())).items():
            with zip_file.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, allow_pickle=False)


def _build_axis_arrays(infos: Collection[EntryInfo]) -> dict[str, np.ndarray]:
    """Return `axis_names` and `state_values`, with NaN where an entry lacks an axis; nothing if all do."""
    names = list(dict.fromkeys(axis.name for info in infos for axis in info.axes))
    if not names:
        return {}
    points = (info.get_coordinates(index) for info in infos for index in range(info.state_count))
    values = [[point.get(name, np.nan) for name in names] for point in points]
    return {"axis_names": np.array(names), "state_values": np.array(values, np.float64)}


def _build_fission_data(states: list[ExportState]) -> dict[str, np.ndarray]:
    fissile = {row: state.data for row, state in enumerate(states) if state.data.nu_fission is not None}
    if not fissile:
        return {}
    group_count = len(states[0].data.total)
    if all(data.chi is not None for data in fissile.values()):
        rates, spectra = np.zeros((2, len(states), group_count))
        for row, data in fissile.items():
            rates[row], spectra[row] = data.nu_fission, data.chi
        return {"nu_fission": rates, "chi": spectra}
    matrices = np.zeros((len(states), group_count, group_count))
    for row, data in fissile.items():
        matrices[row] = data.get_fission_matrix()
    return {"nu_fission": matrices}


def _stack_extras(states: list[ExportState], job: ExportJob) -> dict[str, np.ndarray]:
    """Stack each extra along a leading row axis, with NaN where an entry lacks it or has fewer families."""
    rows_by_name: dict[str, dict[int, np.ndarray]] = {}
    for row, state in enumerate(states):
        written = [name for name in state.data.extras if _is_storable(state, name)]
        job.note_dropped(state, written)
        for name in written:
            rows_by_name.setdefault(name, {})[row] = state.data.extras[name]
    arrays = {}
    for name, rows in rows_by_name.items():
        arrays[name] = np.full((len(states), *max(extra.shape for extra in rows.values())), np.nan)
        for row, extra in rows.items():
            arrays[name][row, : len(extra)] = extra
    return arrays


def _is_storable(state: ExportState, name: str) -> bool:
    axes, extra = EXTRAS.get(name, "[group]"), state.data.extras[name]
    if axes != "[group]":
        return extra.ndim > 0 and extra.shape[1:] == state.data.total.shape * axes.count(",")
    is_safe_name = re.fullmatch(r"\w[\w .,()+-]{0,99}", name) is not None  # as a zip member name
    return (
        is_safe_name and name not in (*ARRAYS, RECORD_KEY) and get_group_vector(state.data, name) is not None
    )
