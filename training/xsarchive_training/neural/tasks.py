"""Assignment of materials to models, and generation of training examples from a dataset.

For a normalised flux and entry weights a[e, s] (atom fraction times the weight of state s),

    source[g] = sum over e, s, h of a[e, s] flux[h] S_learned[e, s, h, g]
    weight[g] = m[g] / r[g] + 1 / mean(r),    r[g] = max(source[g], removal rate[g]),

where m[g] is 1 except in groups of negligible flux. The first term of the weight measures the relative
error of the group flux, and the second the error of k.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.neural.network import compute_label
from xsarchive_formats.codecs.neural.rates import OPERATORS
from xsarchive_formats.data.library import Library
from xsarchive_formats.data.mixing import compute_entry_weights
from xsarchive_training.datasets.reader import Dataset, FluxSamples
from xsarchive_training.neural.settings import TrainSettings
from xsarchive_training.neural.split import split_matrices

_VALIDATION_INTERVAL = 10
_MIXED_MATRIX_COUNT = 8  # materials whose matrices are mixed at once
_NEGLIGIBLE_FLUX = 1e-9  # fraction of the maximum group flux of a cell


class TrainingExamples(NamedTuple):
    flux: np.ndarray  # [sample, group], summing to 1
    labels: np.ndarray  # [sample, entry + 1]
    sources: np.ndarray  # [sample, group]: from the learned part of the operator
    weights: np.ndarray  # [sample, group]: weight of an error in the source


class _StateData(NamedTuple):
    """The states of the entries in a task's materials."""

    indices: dict[tuple[str, int], int]  # by entry name and state index
    matrices: np.ndarray  # [state, from, to]: the learned part
    removals: np.ndarray  # [state, group]


@dataclass(eq=False)
class TrainingTask:
    """The data of one model: the samples for which it is the first model to contain all the entries."""

    dataset: Dataset
    library: Library
    settings: TrainSettings
    operator: str
    entries: tuple[str, ...]
    mixtures: np.ndarray  # bool [mixture, dataset entry]: the entry sets of this model
    chunk_indices: np.ndarray  # indices of the dataset chunks that contain its samples

    @property
    def name(self) -> str:
        return f"{self.operator} in {' + '.join(self.entries)}"

    def draw_examples(
        self, sample_count: int, rng: np.random.Generator, validation: bool = False, unperturbed: bool = False
    ) -> TrainingExamples:
        """Draw random examples, reading only as many chunks as necessary.

        Parameters
        ----------
        sample_count : int
            Number of examples. Samples are repeated if there are fewer.
        rng : random.Generator
            Source of all random numbers.
        validation : bool
            Whether to draw from the validation samples, which are never perturbed.
        unperturbed : bool
            Whether to disable the perturbation of training samples.
        """
        parts, available_count = [], 0
        for chunk_index in rng.permutation(self.chunk_indices):
            parts.append(self._select_samples(self.dataset.read_chunk(chunk_index), validation))
            available_count += len(parts[-1].flux)
            if available_count >= sample_count:
                break
        if not available_count:  # too few samples for separate training and validation sets
            return self.draw_examples(sample_count, rng, not validation, unperturbed)
        pool = FluxSamples(*map(np.concatenate, zip(*parts, strict=True)))
        samples = pool.select_rows(
            rng.permutation(max(sample_count, available_count))[:sample_count] % available_count
        )
        if self.settings.perturb and not (validation or unperturbed):
            samples = _perturb_samples(samples, rng)
            if self.settings.transform == "cube-root" and not self.settings.group_scales:
                samples = samples._replace(flux=_add_background(samples.flux, rng))
        return self._build_examples(samples)

    def _select_samples(self, samples: FluxSamples, validation: bool) -> FluxSamples:
        rows = np.flatnonzero(((samples.densities > 0)[:, None] == self.mixtures).all(axis=2).any(axis=1))
        return samples.select_rows(
            rows[(rows % _VALIDATION_INTERVAL == _VALIDATION_INTERVAL - 1) == validation]
        )

    @cached_property
    def _state_data(self) -> _StateData:
        indices: dict[tuple[str, int], int] = {}
        matrices: list[np.ndarray] = []
        removals = []
        for name in np.array(self.dataset.names)[self.mixtures.any(axis=0)].tolist():
            states = [
                self.library.read(name, state) for state in range(self.library.entries[name].state_count)
            ]
            learned = np.zeros((len(states), *states[0].scatter.shape[1:]), np.float32)
            if name in self.entries:
                learned[:] = split_matrices(states, self.operator, self.settings.exact_near)[1]
            indices |= {(name, state): len(matrices) + state for state in range(len(states))}
            matrices += list(learned)
            removals += [np.abs(state.total - state.scatter[0].diagonal()) for state in states]
        return _StateData(indices, np.array(matrices), np.array(removals, np.float32))

    def _build_examples(self, samples: FluxSamples) -> TrainingExamples:
        flux = np.abs(samples.flux)
        flux /= np.maximum(flux.sum(axis=1, keepdims=True), 1e-30)
        flux[flux < 1e-25] = 0  # subnormal products are slow
        materials, material_indices = np.unique(np.column_stack(samples[1:]), axis=0, return_inverse=True)
        compositions = [
            dict(zip(self.dataset.names, row[:-1] / row[:-1].sum(), strict=True)) for row in materials
        ]
        temperatures = [temperature or None for temperature in materials[:, -1]]
        state_indices, matrices, removals = self._state_data
        state_weights = np.zeros((len(materials), len(matrices)), np.float32)
        for index, (composition, temperature) in enumerate(zip(compositions, temperatures, strict=True)):
            for name, state, weight in compute_entry_weights(self.library.entries, composition, temperature):
                state_weights[index, state_indices[name, state]] = weight
        sources, removal = np.empty_like(flux), flux * (state_weights @ removals)[material_indices]
        for first in range(0, len(materials), _MIXED_MATRIX_COUNT):
            mixed = np.tensordot(state_weights[first : first + _MIXED_MATRIX_COUNT], matrices, 1)
            for index, matrix in enumerate(mixed, first):
                rows = np.flatnonzero(material_indices == index)
                sources[rows] = flux[rows] @ matrix
        np.maximum(sources, 0, out=sources)  # temperature weights can be negative
        stored_temperatures = [
            temperature for name in self.entries for temperature in self.library.entries[name].temperatures
        ] or [0.0]
        labels = [
            compute_label(self.entries, composition, temperature or stored_temperatures[0])
            for composition, temperature in zip(compositions, temperatures, strict=True)
        ]
        return TrainingExamples(
            flux,
            np.array(labels, np.float32)[material_indices],
            sources,
            _compute_error_weights(flux, sources, removal),
        )


def _compute_error_weights(flux: np.ndarray, sources: np.ndarray, removal: np.ndarray) -> np.ndarray:
    """Return the error weights [sample, group] defined in the module docstring."""
    reference_rate = np.maximum(sources, removal) + np.float32(1e-18)
    significance = flux / (flux + _NEGLIGIBLE_FLUX * flux.max(axis=1, keepdims=True) + np.float32(1e-30))
    return significance / reference_rate + 1 / reference_rate.mean(axis=1, keepdims=True)


def _perturb_samples(samples: FluxSamples, rng: np.random.Generator) -> FluxSamples:
    """Randomly combine and perturb fluxes, and exchange materials. Sources are exact for any such pair."""
    sample_count, group_count = samples.flux.shape
    flux = np.abs(samples.flux)
    draw_amplitudes = partial(_draw_amplitudes, sample_count, rng=rng)
    flux += draw_amplitudes(0.3, 1e-3, 1) * flux[rng.permutation(sample_count)]
    cosine_basis = _build_cosine_basis(64, group_count)
    log_factors = draw_amplitudes(0.5, 0.03, 1) * (
        rng.standard_normal((sample_count, len(cosine_basis)), np.float32) @ cosine_basis
    )
    log_factors += draw_amplitudes(0.5, 0.01, 0.2) * (2 * rng.random(flux.shape, np.float32) - 1)
    material_rows = np.where(
        rng.random(sample_count) < 0.25, rng.permutation(sample_count), np.arange(sample_count)
    )
    return FluxSamples(
        flux * np.exp(log_factors), samples.densities[material_rows], samples.temperature[material_rows]
    )


def _add_background(flux: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a random spectrum of 1e-7 to 0.1 of the total to most rows of `flux[sample, group]`.

    The cube root is steep at negligible fluxes. A network that depends on those groups amplifies the solver's
    iteration error in them, and the solve does not converge.
    """
    sample_count, group_count = flux.shape
    basis = _build_cosine_basis(16, group_count)
    spectra = np.exp(2 * rng.standard_normal((sample_count, len(basis)), np.float32) @ basis)
    spectra *= 1 - rng.random(flux.shape, np.float32)
    spectra *= flux.sum(axis=1, keepdims=True) / spectra.sum(axis=1, keepdims=True)
    return flux + _draw_amplitudes(sample_count, 0.7, 1e-7, 0.1, rng) * spectra


def _draw_amplitudes(
    sample_count: int, probability: float, low: float, high: float, rng: np.random.Generator
) -> np.ndarray:
    """Return [sample, 1] values that are log-uniform from `low` to `high` with `probability`, and else 0."""
    amplitudes = np.exp(rng.uniform(np.log(low), np.log(high), sample_count))
    return (amplitudes * (rng.random(sample_count) < probability))[:, None].astype(np.float32)


def _build_cosine_basis(mode_count: int, group_count: int) -> np.ndarray:
    """Return cosines [mode, group] whose amplitudes are inversely proportional to their frequencies."""
    modes = np.arange(1, mode_count + 1)
    cosines = np.cos(np.pi * np.outer(modes, np.arange(group_count) + 0.5) / group_count)
    return (cosines / modes[:, None]).astype(np.float32)


def plan_tasks(dataset: Dataset, library: Library, settings: TrainSettings) -> Iterator[TrainingTask]:
    """Determine the models that the dataset's materials require.

    Parameters
    ----------
    dataset : Dataset
        Training samples.
    library : Library
        Cross sections of the dataset.
    settings : TrainSettings
        Training settings.

    Yields
    ------
    TrainingTask
        One task for each model, in the order in which the runtime selects models.
    """
    chunks: dict[tuple[bool, ...], list[int]] = {}
    for chunk_index in range(dataset.chunk_count):
        for mixture in np.unique(
            dataset.read_chunk(chunk_index, with_flux=False).densities > 0, axis=0
        ).tolist():
            chunks.setdefault(tuple(mixture), []).append(chunk_index)
    fissile = {name for name, info in library.entries.items() if info.fissile}
    # Self-shielding scales the rows of a fission matrix, which is therefore stored whole.
    learned_fissile = {name for name in fissile if len(library.entries[name].sigma_zeros) < 2}
    for operator in OPERATORS:
        operator_entries = set(dataset.names) if operator == "scatter" else learned_fissile
        mixture_entries = {
            mixture: frozenset(np.array(dataset.names)[list(mixture)].tolist()) & operator_entries
            for mixture in chunks
        }
        unassigned = {mixture: names for mixture, names in mixture_entries.items() if names}
        for scope in _choose_scopes(set(unassigned.values()), fissile, settings.share):
            assigned = [mixture for mixture, names in unassigned.items() if names <= scope]
            unassigned = {mixture: names for mixture, names in unassigned.items() if not names <= scope}
            entries = tuple(name for name in dataset.names if name in scope)
            chunk_indices = np.unique(
                [chunk_index for mixture in assigned for chunk_index in chunks[mixture]]
            )
            yield TrainingTask(
                dataset,
                library,
                settings.specialise_for_operator(operator),
                operator,
                entries,
                np.array(assigned),
                chunk_indices,
            )


def _choose_scopes(mixtures: set[frozenset[str]], fissile: set[str], share: str) -> list[frozenset[str]]:
    if share == "kind":
        kinds = [
            [names for names in mixtures if bool(names & fissile) == is_fuel] for is_fuel in (False, True)
        ]
        return [frozenset().union(*kind) for kind in kinds if kind]
    largest = [names for names in mixtures if not any(names < other for other in mixtures)]
    return sorted(largest, key=lambda names: (len(names), sorted(names)))
