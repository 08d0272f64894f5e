"""Shared parts of the writers: notes on data loss, and derived quantities that the formats require.

A fission matrix F[g, h], from group g to group h, is collapsed to a production vector and one spectrum by

    nu Sigma_f[g] = sum_h F[g, h]
    chi[h]        = sum_g phi[g] F[g, h] / sum_gh phi[g] F[g, h]

which preserves the production of each group, and the fission source of the flux phi. Without a problem to
supply the flux, phi = 1.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.axes import TEMPERATURE_AXIS
from xsarchive_formats.data.balance import IMBALANCE_EXTRA, compute_imbalance
from xsarchive_formats.data.delayed import DELAYED_EXTRAS, DelayedData, get_group_vector
from xsarchive_formats.data.library import CrossSections, Library
from xsarchive_formats.data.matrix_errors import FLOAT32_ROUNDING
from xsarchive_formats.data.record import INFINITE_DILUTION_DEFECT, Defect
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.support.formatting import Progress, format_names

ASSUMED_NU = 2.5  # used where a format requires a fission cross section and the library has none
SPLIT_FISSION_EXTRAS = ("prompt_nu_fission", "chi_prompt", *DELAYED_EXTRAS)


class ExportState(NamedTuple):
    """One entry at one state. `temperature` is in K."""

    name: str
    temperature: float | None
    data: CrossSections


@dataclass
class ExportJob:
    """One export: its library, and notes on the data that the target format cannot represent."""

    library: Library
    tolerance: float = 0.0  # relative agreement of the library's matrices with its per-group vectors
    progress: Progress | None = None
    # If given, each entry's fission is collapsed to one spectrum, weighted by its [group] flux.
    spectrum_fluxes: Mapping[str, np.ndarray] | None = None
    scatter_format: str = "legendre"  # OpenMC: or "tabular"
    # OpenSn: all materials of the problem, if `library` is a selection of them.
    problem_library: Library | None = None
    provenance: Mapping[str, str] = field(default_factory=dict)  # the program's version, and digests
    _names_by_note: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    def iterate_states(self) -> Iterator[ExportState]:
        """Yield every entry at every state, with one in memory at a time."""
        for completed_count, (name, info) in enumerate(self.library.entries.items(), 1):
            for index in range(info.state_count):
                temperature = info.get_coordinates(index).get(TEMPERATURE_AXIS)
                data = self.library.read(name, index)
                if compute_imbalance(data.total, data.scatter[0].sum(axis=1), data.extras).any():
                    self.add_note(
                        "some scattering rows miss their balance, and are written as stored. "
                        "The other code will not check whether they affect its result",
                        name,
                    )
                yield ExportState(name, temperature, self._collapse_fission(name, data))
            if self.progress:
                self.progress("Exporting", completed_count, len(self.library.entries))

    def _collapse_fission(self, name: str, data: CrossSections) -> CrossSections:
        if self.spectrum_fluxes is None or data.nu_fission is None:
            return data
        extras = {key: values for key, values in data.extras.items() if key not in SPLIT_FISSION_EXTRAS}
        if len(extras) < len(data.extras):
            self.add_note("prompt and delayed fission are written combined", name)
        if data.chi is not None:
            return replace(data, extras=extras)
        self.add_note("the fission matrix is reduced to one spectrum, weighted by the problem's flux", name)
        production, chi = collapse_fission_matrix(data.nu_fission, self.spectrum_fluxes[name])
        return replace(data, nu_fission=production, chi=chi, extras=extras)

    def build_exported_info(self, name: str, is_isotxs: bool = False) -> EntryInfo:
        """Return the metadata of the entry `name`, with the approximations of this export in its record."""
        info = self.library.entries[name]
        record = info.record.add_errors(FLOAT32_ROUNDING, FLOAT32_ROUNDING) if is_isotxs else info.record
        has_one_spectrum = is_isotxs or self.spectrum_fluxes is not None
        if self.scatter_format != "legendre" or (
            has_one_spectrum and info.fissile and self.library.read(name).chi is None
        ):
            record = replace(record, has_unknown_error=True)
        if len(info.sigma_zeros) > 1:
            message = (
                f"exported without its self-shielding table, at sigma-zero {info.sigma_zeros[0]:g} barns"
            )
            record = replace(record, defects=(*record.defects, Defect(INFINITE_DILUTION_DEFECT, message)))
        return replace(info, record=record)

    def add_note(self, text: str, name: str | None = None) -> None:
        """Record the note `text` for the entry `name`, or for the entire library if `name` is None."""
        self._names_by_note[text].update({name: None} if name else {})

    def note_dropped(self, state: ExportState, written: Iterable[str]) -> None:
        """Record the extras of `state` that are not in `written`."""
        if dropped := sorted(state.data.extras.keys() - {*written, IMBALANCE_EXTRA}):
            self.add_note(
                f"not written, as the format has no field for them: {format_names(dropped)}", state.name
            )

    def format_notes(self) -> list[str]:
        """Return each distinct note once, prefixed with the names of its entries."""
        return [
            f"{format_names(list(names))}: {text}" if names else text
            for text, names in self._names_by_note.items()
        ]

    def get_edges(self) -> np.ndarray:
        """Return the descending group edges in eV, or placeholders if the library has none."""
        if self.library.edges is not None:
            return self.library.edges
        self.add_note("the format needs group edges and the source has none: those written are placeholders")
        return np.geomspace(2e7, 1e-5, self.library.groups + 1)


def get_atomic_weight_ratio(data: CrossSections) -> float:
    """Return the atomic weight ratio of `data`, or zero if unknown, as for macroscopic data."""
    ratio = data.extras.get("atomic_weight_ratio", np.zeros(1))
    return max(0.0, float(ratio.sum())) if ratio.size == 1 else 0.0


def get_fission_cross_section(state: ExportState, job: ExportJob) -> np.ndarray:
    """Return the stored fission cross section, or production / `ASSUMED_NU` if it is unusable.

    It is usable if it implies nu > 1 in every group with non-zero production.

    Parameters
    ----------
    state : ExportState
        One entry at one state.
    job : ExportJob
        The export, which receives the notes on data loss.

    Returns
    -------
    np.ndarray
        Shape (group_count,), in the units of the entry (barns or 1/cm).
    """
    fission, production = get_group_vector(state.data, "fission"), state.data.get_production()
    if fission is not None and np.where(production == 0, True, (fission > 0) & (production > fission)).all():
        return fission
    job.add_note(
        f"no usable fission cross section is stored: it is written as production / {ASSUMED_NU}", state.name
    )
    return production / ASSUMED_NU


def normalise_fission_vectors(production: np.ndarray, chi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale the spectrum to sum to 1, and the production inversely, so that the operator is unchanged.

    Parameters
    ----------
    production : np.ndarray
        Shape (group_count,), in barns or 1/cm.
    chi : np.ndarray
        Fission spectrum, shape (group_count,).

    Returns
    -------
    tuple[np.ndarray, np.ndarray]
        The scaled `production` and `chi`.
    """
    scale = chi.sum() if chi.sum() > 0 and abs(chi.sum() - 1) > 1e-14 else 1
    return production * scale, chi / scale


def collapse_fission_matrix(
    matrix: np.ndarray, flux: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Collapse a fission matrix to a production vector and its mean spectrum.

    Parameters
    ----------
    matrix : np.ndarray
        Fission matrix [from, to], in barns or 1/cm.
    flux : np.ndarray | None
        Weight of each row, shape (group_count,). Ignored if it causes no fission.

    Returns
    -------
    tuple[np.ndarray, np.ndarray]
        The row sums and the normalised spectrum, each of shape (group_count,).
    """
    production = matrix.sum(axis=1)
    emission = flux @ matrix if flux is not None and flux @ production > 0 else matrix.sum(axis=0)
    return production, emission / emission.sum() if emission.sum() > 0 else np.eye(1, len(emission))[0]


def compute_prompt_vectors(
    data: CrossSections, delayed: DelayedData, tolerance: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Factor the prompt fission matrix into a production vector and one spectrum.

    Parameters
    ----------
    data : CrossSections
        Cross sections of one entry at one state.
    delayed : DelayedData
        The delayed data to subtract from the fission matrix.
    tolerance : float
        Relative tolerance of the fission matrix.

    Returns
    -------
    tuple[np.ndarray, np.ndarray] | None
        The prompt production and spectrum, each of shape (group_count,), or None if their product does not
        reproduce the prompt matrix within twice `tolerance`.
    """
    prompt = delayed.compute_prompt_matrix(data)
    rate, chi = get_group_vector(data, "prompt_nu_fission"), get_group_vector(data, "chi_prompt")
    if rate is None or chi is None:
        rate, chi = collapse_fission_matrix(prompt)
    error = abs(np.outer(rate, chi) - prompt).sum(axis=1)
    return (
        normalise_fission_vectors(rate, chi)
        if (error <= (2 * tolerance + 1e-12) * abs(data.get_production())).all()
        else None
    )


def make_unique_label(
    label: str, used_names: set[str], width: int = 200, key: Callable[[str], str] = str
) -> str:
    """Truncate a label, and append a number if it is already in use.

    Parameters
    ----------
    label : str
        The preferred label.
    used_names : set[str]
        Keys of the labels in use. The key of the result is added.
    width : int
        Maximum length in characters.
    key : Callable[[str], str]
        Maps a label to the form in which labels are compared.

    Returns
    -------
    str
        The unique label.
    """
    candidate, suffix_number = label[:width], 1
    while key(candidate) in used_names:
        suffix_number += 1
        candidate = f"{label[: width - len(str(suffix_number)) - 1]}_{suffix_number}"
    used_names.add(key(candidate))
    return candidate
