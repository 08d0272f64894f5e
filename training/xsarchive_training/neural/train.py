"""Training, validation and writing of a neural archive from a flux dataset."""

import hashlib
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.writer import EncodedEntry, write_archive
from xsarchive_formats.codecs.neural.network import NetworkModel
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import AccuracyError, InputError, XsArchiveError
from xsarchive_formats.support.atomic_write import PathLike, check_output
from xsarchive_formats.support.formatting import Progress
from xsarchive_runtime.materials.store import Store
from xsarchive_training.bounded import encoder as bounded_encoder
from xsarchive_training.datasets.reader import Dataset
from xsarchive_training.neural.checkpoint import TrainingCheckpoint
from xsarchive_training.neural.entries import encode_entry
from xsarchive_training.neural.precision import choose_precision, measure_shares
from xsarchive_training.neural.search import search_settings
from xsarchive_training.neural.settings import TrainSettings
from xsarchive_training.neural.split import choose_bands, compute_default_band_count
from xsarchive_training.neural.tasks import TrainingTask, plan_tasks
from xsarchive_training.neural.validation import (
    ArchiveValidator,
    compute_misplaced_fraction,
    describe_accuracy_failure,
    round_significant,
)

_LOGGER = logging.getLogger("xsarchive")

_BAND_SAMPLE_COUNT = 512


def train_archive(
    dataset_path: PathLike,
    path: PathLike,
    settings: TrainSettings | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Train, validate and write a neural archive, or resume an interrupted run.

    Parameters
    ----------
    dataset_path : PathLike
        Directory of the flux dataset.
    path : PathLike
        Output file.
    settings : TrainSettings | None
        Training settings.
    progress : Progress | None
        Called with (stage, completed count, total count).

    Returns
    -------
    dict[str, Any]
        Model, size in bytes, number of resumed models, settings and validation errors.

    Raises
    ------
    AccuracyError
        If a validation problem does not meet `settings.accuracy`. No archive is written.
    """
    settings = settings or TrainSettings()
    check_output(path, [dataset_path])
    dataset = Dataset(dataset_path)
    group_count = dataset.archive.groups
    is_accuracy_requested = settings.search or settings.accuracy not in (None, TrainSettings.accuracy)
    if is_accuracy_requested and not dataset.validation_problems:
        raise InputError(f"{dataset_path} has no validation problems, which accuracy and search require")
    settings = replace(
        settings,
        bands=min(settings.bands or compute_default_band_count(group_count), group_count),
        depth=settings.tree_depth,
    )
    checkpoint = TrainingCheckpoint(path, group_count)
    trainer = _ArchiveTrainer(dataset, checkpoint, progress or (lambda stage, completed_count, total: None))
    try:
        # One thread gives a reproducible summation order, and these matrices are small.
        with threadpool_limits(1):
            best = (
                search_settings(settings, group_count, trainer.run_trial)
                if settings.search
                else trainer.run_trial(settings)
            )
        if failure := describe_accuracy_failure(best.validation, settings.accuracy):
            raise AccuracyError(
                f"the archive was not written: {failure}. Collect more variations, or train with more steps, "
                "bands or latent values, or enable search"
            )
    except XsArchiveError:
        checkpoint.remove_file()
        raise
    search_record = {"search": trainer.trials} if settings.search else {}
    provenance = best.provenance | {"validation": best.validation} | search_record
    best.write_file(path, provenance)
    checkpoint.remove_file()
    return {
        "model": settings.model,
        "bytes": Path(path).stat().st_size,
        "resumed_models": checkpoint.resumed_count,
    } | provenance


@dataclass(eq=False)
class _CandidateArchive:
    settings: TrainSettings
    library: Library
    entries: Mapping[str, EncodedEntry]
    models: Sequence[NetworkModel]
    provenance: dict[str, Any]
    validation: dict[str, Any]
    size: int = 0

    @property
    def is_usable(self) -> bool:
        is_trusted = self.validation["trusted"] == self.validation["problems"]
        return is_trusted and describe_accuracy_failure(self.validation, self.settings.accuracy) is None

    def write_file(self, path: PathLike, provenance: Mapping[str, Any]) -> None:
        sections = [model.to_section() for model in self.models]
        write_archive(
            path,
            self.library,
            self.settings.model,
            lambda info, _: self.entries[info.name],
            provenance,
            sections,
            bounded_encoder.DEFAULT_TOLERANCE,
        )


class _ArchiveTrainer:
    def __init__(self, dataset: Dataset, checkpoint: TrainingCheckpoint, progress: Progress) -> None:
        self.dataset, self.checkpoint, self.progress = dataset, checkpoint, progress
        self.library = dataset.archive.library()
        self.validation = ArchiveValidator(dataset, progress)
        self.shares = measure_shares(dataset, self.library)
        self.trials: list[dict[str, Any]] = []
        self._bounded_entries: dict[str, EncodedEntry] = {}

    def run_trial(self, settings: TrainSettings) -> _CandidateArchive:
        tasks = list(plan_tasks(self.dataset, self.library, settings))
        operators = dict.fromkeys(task.operator for task in tasks)
        bands = {
            operator: _choose_operator_bands([task for task in tasks if task.operator == operator])
            for operator in operators
        }
        models = [
            self.checkpoint.load_or_fit(
                task, bands[task.operator], partial(self._fit_model, task, bands[task.operator])
            )
            for task in tasks
        ]
        entries = self._encode_entries(settings, tasks, bands)
        dataset_summary = {
            key: self.dataset.attributes.get(key) for key in ("samples", "given", "recipe", "digest")
        }
        provenance = {
            "settings": asdict(settings),
            "trained_on": dataset_summary | {"models": [model.name for model in models]},
        }
        misplaced = {
            model.name: round_significant(compute_misplaced_fraction(model, task))
            for model, task in zip(models, tasks, strict=True)
        }
        candidate = _CandidateArchive(settings, self.library, entries, models, provenance, {})
        with tempfile.TemporaryDirectory() as directory:
            candidate.write_file(Path(directory, "candidate.djx"), provenance)
            content = Path(directory, "candidate.djx").read_bytes()
        candidate.size = len(content)
        candidate.validation = self.validation.measure_errors(Store(Archive(content))) | {
            "misplaced_source": misplaced
        }
        search_record = {name: getattr(settings, name) for name in ("latent", "bands", "trees", "depth")}
        outcome = {
            "bytes": candidate.size,
            "k_pcm": candidate.validation["k_pcm"],
            "usable": candidate.is_usable,
        }
        _LOGGER.info("trial with %s: %s", search_record, outcome)
        self.trials.append(search_record | outcome)
        return candidate

    def _encode_entries(
        self, settings: TrainSettings, tasks: Sequence[TrainingTask], bands: Mapping[str, np.ndarray]
    ) -> dict[str, EncodedEntry]:
        """Encode the entries that the samples contain with their band rates, and the others as bounded."""
        _LOGGER.info("encoding %d entries", len(self.library.entries))
        entries = {}
        for completed_count, (name, info) in enumerate(self.library.entries.items(), 1):
            states = [self.library.read(name, state) for state in range(info.state_count)]
            if name in self.shares:
                entry_bands = {task.operator: bands[task.operator] for task in tasks if name in task.entries}
                precision = choose_precision(self.shares[name], settings.transfer_error)
                entries[name] = encode_entry(entry_bands, settings.exact_near, precision, info, states)
            else:
                if name not in self._bounded_entries:
                    self._bounded_entries[name] = bounded_encoder.encode_entry(
                        info, states, bounded_encoder.DEFAULT_TOLERANCE
                    )
                entries[name] = self._bounded_entries[name]
            self.progress("encoding entries", completed_count, len(self.library.entries))
        return entries

    def _fit_model(self, task: TrainingTask, bands: np.ndarray) -> NetworkModel:
        from xsarchive_training.neural.fitting import ModelFitter  # loads TensorFlow

        _LOGGER.info("training model %s with %d bands", task.name, len(bands) - 1)
        return ModelFitter(
            task, bands, _make_task_rng(task), partial(self.progress, f"training {task.name}")
        ).fit_model()


def _make_task_rng(task: TrainingTask) -> np.random.Generator:
    """Return an independent generator for `task`, so that resuming gives identical results."""
    return np.random.default_rng([task.settings.seed, *hashlib.sha256(task.name.encode()).digest()[:8]])


def _choose_operator_bands(tasks: Sequence[TrainingTask]) -> np.ndarray:
    """Return the band edges of one operator. Its models share them, since they share rate vectors."""
    examples = [task.draw_examples(_BAND_SAMPLE_COUNT, _make_task_rng(task)) for task in tasks]
    sources, weights = (
        np.concatenate([getattr(part, name) for part in examples]) for name in ("sources", "weights")
    )
    assert tasks[0].settings.bands is not None
    return choose_bands(tasks[0].settings.bands, sources, weights)
