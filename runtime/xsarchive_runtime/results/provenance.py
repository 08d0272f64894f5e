"""The notes of a result, from the records of the entries that its problem uses."""

from collections import defaultdict
from dataclasses import replace

from xsarchive_formats.data.moments import describe_missing_moments
from xsarchive_formats.data.record import summarise_notes
from xsarchive_formats.data.states import compute_axis_weights, compute_temperature_weights
from xsarchive_formats.support.formatting import format_names
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem


def collect_entry_notes(store: Store, problem: Problem, order: int) -> list[str]:
    """Return the notes on the entries that `problem` uses, in a solve of Legendre order `order`."""
    records = {}
    for name in problem.get_entry_names():
        info = store.get_entry_info(name)
        record, notes = info.record, describe_missing_moments(info, order)
        if record.has_unknown_error:
            notes.append("its matrices are approximate, with no known bound against the original")
        elif record.error_bound and store.model in ("library", "lossless"):
            notes.append(f"its matrices are approximate, within {record.error_bound:.7g} of the original")
        records[name] = replace(record, notes=(*record.notes, *notes))
    return summarise_notes(records)


def describe_interpolation(store: Store, problem: Problem) -> list[str]:
    """Return a note for each interval of a stored axis in which `problem` interpolates."""
    labels_by_note: dict[str, dict[str, None]] = defaultdict(dict)
    for material_name in problem.geometry.materials:
        mixture = problem.get_mixture(material_name)
        coordinates = {name.casefold(): value for name, value in (mixture.state or {}).items()}
        for name in (name for name, density in mixture.composition.items() if density > 0):
            info = store.get_entry_info(name)
            state_count = len(compute_temperature_weights(info, mixture.temperature))
            if state_count > 1 and mixture.temperature is not None:
                lower = max(stored for stored in info.temperatures if stored < mixture.temperature)
                upper = min(stored for stored in info.temperatures if stored > mixture.temperature)
                rule = "linearly" if state_count == 2 else "quadratically"
                note = f"interpolated {rule} between the stored {lower:g} and {upper:g} K"
                labels_by_note[note][f"{material_name} at {mixture.temperature:g} K"] = None
            for axis in info.axes:
                coordinate = coordinates.get(axis.name.casefold(), axis.values[0])
                nodes = [axis.values[index] for index, _ in compute_axis_weights(info, axis, coordinate)]
                if len(nodes) > 1:
                    note = (
                        f"interpolated linearly between the stored {axis.name} {nodes[0]:g} and {nodes[1]:g}"
                    )
                    alternative = replace(info, has_alternative_weights=True)
                    if len(compute_axis_weights(alternative, axis, coordinate)) < 3:
                        note += ", with no third value from which to estimate the error"
                    labels_by_note[note][f"{material_name} at {coordinate:g}"] = None
    return [f"{format_names(list(labels))}: {note}" for note, labels in labels_by_note.items()]
