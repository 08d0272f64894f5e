"""Fission data of an OpenMC MGXS file, in each of the forms that OpenMC accepts."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from xsarchive_formats.data.delayed import DELAYED_EXTRAS
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.fission import add_delayed_fission, normalise_spectrum, note_scaling
from xsarchive_formats.readers.hdf5 import Hdf5Group
from xsarchive_formats.readers.openmc_datasets import DatasetLayout

# OpenMC divides each fission row and delayed family by its sum, so the writer gives the empty ones this sum.
PLACEHOLDER_PRODUCTION = 1e-30
_DELAYED_DATASETS = ("beta", "delayed-nu-fission", "chi-delayed", "decay-rate")


@dataclass(frozen=True, eq=False)
class OpenMcFission:
    """The fission datasets of one material at one temperature.

    An invalid dataset is an error only if the steady-state fission matrix depends on it.
    """

    data: Hdf5Group
    layout: DatasetLayout

    @property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.layout.group_count,), (self.layout.group_count,) * 2

    @property
    def _has_separate_sets(self) -> bool:
        names = {"beta", "prompt-nu-fission", "delayed-nu-fission"} & set(self.data.names)
        return self.layout.family_count > 0 and names == {"prompt-nu-fission", "delayed-nu-fission"}

    def check_absent(self) -> None:
        """Raise `InputError` if a material that is marked as not fissionable produces neutrons."""
        for name in ("nu-fission", "prompt-nu-fission"):
            if name in self.data:
                production = self.layout.read_array(self.data, name, *self._shapes, require_finite=False)
                if np.nan_to_num(production).any():
                    raise InputError(f"it is marked as not fissionable, yet its {name} is not zero")

    def log_notes(self, log: ImportLog) -> None:
        """Add to `log` the choices made and the data discarded, without reading any matrix."""
        data, names = self.data, set(self.data.names)
        for name in ("chi", "chi-prompt"):
            if name in data and (spectrum := self._read_optional(name)) is not None:
                note_scaling(name, spectrum, log)
        if self._has_separate_sets and "chi-prompt" in data:
            log.add_note(
                "fission is the sum of the prompt and delayed sets; any nu-fission and chi are not kept"
            )
        elif self._has_separate_sets and "chi" not in data:
            log.add_note(
                "each delayed matrix counts in full, but is stored separately only as a rate and a spectrum"
            )
        if self.layout.family_count == 0:
            log.note_dropped([name for name in _DELAYED_DATASETS if name in data])
            names -= set(_DELAYED_DATASETS)
        vectors = [
            name
            for name in (*_DELAYED_DATASETS, "prompt-nu-fission", "chi-prompt")
            if name in names and not self._is_matrix(name)
        ]
        log.note_dropped([f"{name} (invalid)" for name in vectors if self._read_optional(name) is None])

    def _is_matrix(self, name: str) -> bool:
        axis_count = len(self.data.get_shape(name) or ()) - len(self.layout.stored_vector_shape) + 1
        return axis_count == {"prompt-nu-fission": 2, "delayed-nu-fission": 3}.get(name)

    def _read_dataset(self, name: str) -> np.ndarray:
        data, layout, (vector_shape, _) = self.data, self.layout, self._shapes
        match name:
            case "nu-fission" | "prompt-nu-fission":
                return _remove_placeholders(layout.read_array(data, name, *self._shapes))
            case "delayed-nu-fission":
                return _remove_placeholders(layout.read_by_family(data, name, *self._shapes))
            case "beta":
                beta = layout.read_by_family(data, name, (), vector_shape)
                return _remove_placeholders(beta.reshape(layout.family_count, -1))
            case "chi-delayed":
                return layout.read_by_family(data, name, vector_shape)
            case "decay-rate":
                return layout.read_array(data, name, (layout.family_count,))
        return layout.read_array(data, name)

    def _read_optional(self, name: str) -> np.ndarray | None:
        """Return the dataset `name`, or None if it is absent, has the wrong shape or is not finite."""
        try:
            return self._read_dataset(name) if name in self.data else None
        except InputError:
            return None

    def _add_production(self, state: CrossSections, production: np.ndarray, chi_name: str) -> CrossSections:
        if production.ndim == 2:
            return replace(state, nu_fission=production)
        # This is the only spectrum of one group. Without production, the spectrum is arbitrary.
        chi = np.eye(1, len(production))[0]
        if len(production) > 1 and production.any():
            chi = normalise_spectrum(chi_name, self._read_dataset(chi_name), production)
        return replace(state, nu_fission=production, chi=chi)

    def add_to(self, state: CrossSections) -> CrossSections:
        """Return `state` with steady-state fission, and with the prompt and delayed components as extras."""
        state = self._add_steady_state(state)
        return self._drop_empty_families(state) if "delayed_nu_fission" in state.extras else state

    def _add_steady_state(self, state: CrossSections) -> CrossSections:
        data, family_count = self.data, self.layout.family_count
        if self._has_separate_sets:
            prompt, delayed = (
                self._read_dataset("prompt-nu-fission"),
                self._read_dataset("delayed-nu-fission"),
            )
            if "chi" in data and "chi-prompt" not in data and (prompt.ndim, delayed.ndim) == (1, 2):
                # chi is the spectrum of all fission neutrons, so it already includes the delayed ones.
                state = self._add_production(state, prompt + delayed.sum(axis=0), "chi")
                return self._add_delayed_extras(state, delayed)
            state = self._add_production(state, prompt, "chi-prompt")
            return self._add_delayed_fission(state, delayed)
        production = self._read_dataset("nu-fission")
        if family_count and production.ndim == 1 and _has_prompt_spectrum_only(data.names):
            delayed = self._read_dataset("beta") * production
            state = self._add_production(state, production - delayed.sum(axis=0), "chi-prompt")
            return self._add_delayed_fission(state, delayed)
        state = self._add_production(state, production, "chi")
        if family_count and (beta := self._read_optional("beta")) is not None:
            return self._add_delayed_extras(state, beta * state.get_production())
        if family_count and (rates := self._read_optional("delayed-nu-fission")) is not None:
            rates = rates if rates.ndim == 2 else rates.sum(axis=2)
            return self._add_delayed_extras(state, rates)
        extras = dict(state.extras)
        if (rate := self._read_optional("prompt-nu-fission")) is not None:
            extras["prompt_nu_fission"] = rate if rate.ndim == 1 else rate.sum(axis=1)
        if (chi_prompt := self._read_optional("chi-prompt")) is not None:
            extras["chi_prompt"] = chi_prompt
        return replace(state, extras=extras)

    def _compute_default_spectra(self, state: CrossSections, delayed: np.ndarray) -> np.ndarray:
        mean = np.asarray(state.nu_fission).sum(axis=0) if state.chi is None else state.chi
        return np.tile(normalise_spectrum("chi", mean, delayed), (len(delayed), 1))

    def _add_delayed_fission(self, prompt: CrossSections, delayed: np.ndarray) -> CrossSections:
        """Add `delayed`, [family, from] or [family, from, to], to the prompt fission of `prompt`."""
        if delayed.ndim == 3:
            rates = delayed.sum(axis=2)
            spectra = normalise_spectrum("delayed-nu-fission", delayed.sum(axis=1), rates)
            return replace(
                prompt,
                nu_fission=prompt.get_fission_matrix() + delayed.sum(axis=0),
                chi=None,
                extras={**prompt.extras, "delayed_nu_fission": rates, "chi_delayed": spectra},
            )
        if "chi-delayed" in self.data and delayed.any() and self.layout.group_count > 1:
            spectra = normalise_spectrum("chi-delayed", self._read_dataset("chi-delayed"), delayed)
        else:
            spectra = self._compute_default_spectra(prompt, delayed)
        return add_delayed_fission(prompt, delayed, spectra)

    def _add_delayed_extras(self, state: CrossSections, delayed: np.ndarray) -> CrossSections:
        """Record `delayed` [family, from], which the fission matrix of `state` already includes."""
        spectra = self._compute_default_spectra(state, delayed)
        if (stored := self._read_optional("chi-delayed")) is not None:
            spectra = np.where(stored.sum(axis=1, keepdims=True) > 0, stored, spectra)
        spectra = normalise_spectrum("chi-delayed", spectra, delayed)
        return replace(state, extras={**state.extras, "delayed_nu_fission": delayed, "chi_delayed": spectra})

    def _drop_empty_families(self, state: CrossSections) -> CrossSections:
        """Add the decay rates, and remove the trailing families that pad an entry to the file's count."""
        extras = dict(state.extras)
        if (decay := self._read_optional("decay-rate")) is not None:
            extras["decay_rate"] = decay
        count = np.flatnonzero(extras["delayed_nu_fission"].any(axis=1)).max(initial=-1) + 1
        for name in extras.keys() & DELAYED_EXTRAS:
            extras[name] = extras[name][:count]
        return replace(state, extras={name: values for name, values in extras.items() if values.size})


def _has_prompt_spectrum_only(names: Collection[str]) -> bool:
    return "beta" in names and "chi-prompt" in names and "chi" not in names


def _remove_placeholders(values: np.ndarray) -> np.ndarray:
    """Zero the placeholders of an exported file: whole rows, and elements of a vector or of beta."""
    is_placeholder = abs(values.sum(axis=-1, keepdims=True) / PLACEHOLDER_PRODUCTION - 1) < 1e-9
    values[is_placeholder | (values == PLACEHOLDER_PRODUCTION)] = 0
    return values
