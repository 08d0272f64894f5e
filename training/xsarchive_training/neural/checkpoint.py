"""Checkpoint of completed models, from which an interrupted `train` resumes."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from xsarchive_formats.codecs.neural.network import NetworkModel
from xsarchive_formats.container.sections import Section, read_container, write_container
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_training.neural.settings import TrainSettings
from xsarchive_training.neural.tasks import TrainingTask

_LOGGER = logging.getLogger("xsarchive")

_META = {"model": "unfinished training: run the same train again to complete it"}


class TrainingCheckpoint:
    """Completed models, stored in `output`.partial until the archive is written.

    Parameters
    ----------
    output : PathLike
        Path of the archive.
    group_count : int
        Number of energy groups.
    """

    def __init__(self, output: PathLike, group_count: int) -> None:
        self._path = Path(output).absolute().with_name(Path(output).name + ".partial")
        self._models: dict[str, NetworkModel] = {}
        self.resumed_count = 0
        if self._path.exists():
            try:
                container = read_container(self._path)
                if container.meta != _META:
                    raise InputError("it is not a checkpoint")
            except (InputError, OSError) as error:
                raise InputError(
                    f"the checkpoint path {self._path} exists and cannot be used: {error}"
                ) from error
            if all(section.meta.get("groups") == group_count for section in container.sections):
                self._models = {
                    s.meta["key"]: NetworkModel.from_section(s, group_count) for s in container.sections
                }
        self._loaded_keys = set(self._models)

    def load_or_fit(
        self, task: TrainingTask, bands: np.ndarray, fit: Callable[[], NetworkModel]
    ) -> NetworkModel:
        """Return the model stored for the same version, dataset, task and bands, or fit and store it.

        Parameters
        ----------
        task : TrainingTask
            Model to train.
        bands : ndarray
            Band edges [band + 1], as group indices.
        fit : Callable[[], NetworkModel]
            Trains the model.
        """
        settings = asdict(
            replace(task.settings, accuracy=None, search=False, transfer_error=TrainSettings.transfer_error)
        )
        identity = [
            version("xsarchive"),
            task.dataset.attributes.get("digest"),
            task.name,
            settings,
            bands.tolist(),
        ]
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        self.resumed_count += key in self._loaded_keys
        if key in self._loaded_keys:
            _LOGGER.info("resuming model %s from %s", task.name, self._path)
        self._loaded_keys.discard(key)
        if key not in self._models:
            self._models[key] = fit()
            write_container(self._path, _META, map(self._build_section, self._models))
        return self._models[key]

    def remove_file(self) -> None:
        """Delete the checkpoint file, if it exists."""
        self._path.unlink(missing_ok=True)

    def _build_section(self, key: str) -> Section:
        section = self._models[key].to_section()
        return replace(
            section, meta={**section.meta, "key": key, "groups": len(self._models[key].flux_scale)}
        )
