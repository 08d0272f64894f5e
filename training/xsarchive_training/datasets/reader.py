"""Reading of flux datasets. The schema is in docs/reference/formats/flux-dataset.md."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.errors import InputError, SourceChangedError, XsArchiveError
from xsarchive_formats.support.atomic_write import PathLike, read_zarr_attributes
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_runtime.problem.problem import Problem
from xsarchive_training.datasets.writer import CHUNK_SAMPLE_COUNT, FORMAT, VERSION

_MAX_SAMPLE_COUNT = 1_000_000_000
_MAX_LIBRARY_BYTES = 16 << 30
_EXTERNAL_HINT = "To train on a plain Zarr dataset of fluxes, give --library"


class FluxSamples(NamedTuple):
    """Rows of a dataset. Densities are in atoms per barn-cm."""

    flux: np.ndarray  # [sample, group]
    densities: np.ndarray  # [sample, entry]
    temperature: np.ndarray  # [sample]: K, or 0 if unspecified

    def select_rows(self, rows: np.ndarray) -> "FluxSamples":
        """Return the samples at the integer indices `rows`."""
        return FluxSamples(*(array[rows] for array in self))


class Dataset:
    """An open flux dataset, read one chunk at a time.

    Parameters
    ----------
    path : PathLike
        Directory of a complete dataset.
    """

    def __init__(self, path: PathLike) -> None:
        self.path, self._directory = path, Path(path).resolve()
        self.attributes = read_zarr_attributes(path, FORMAT)
        if not self.attributes:
            raise InputError(
                f"{path} is not a flux dataset: it has no zarr.json of format {FORMAT}. {_EXTERNAL_HINT}"
            )
        if self.attributes.get("version") != VERSION:
            raise InputError(
                f"{path} has version {self.attributes.get('version')}; this release reads {VERSION}"
            )
        if not self.attributes.get("complete"):
            raise InputError(f"{path} is unfinished: run the same collect again to complete it")
        if missing := [name for name in ("library", "problems") if not (self._directory / name).exists()]:
            raise InputError(
                f"the dataset {path} is damaged or cut: it has no {missing[0]}. {_EXTERNAL_HINT}"
            )
        with self._translate_errors():
            self._group = import_optional("zarr", "train").open_group(
                self._directory, mode="r", zarr_format=3
            )
            limits.check_limit(
                "the size of a dataset's library", self._group["library"].nbytes, _MAX_LIBRARY_BYTES
            )
            self.archive = Archive(self._group["library"][:].tobytes())
            self.names = list(self.archive.entries)
            self._arrays = [self._group[name] for name in ("flux", "label", "temperature")]
            self.sample_count: int = self._arrays[0].shape[0]
            limits.check_limit("the number of samples", self.sample_count, _MAX_SAMPLE_COUNT)
            expected = [
                (self.sample_count, self.archive.groups),
                (self.sample_count, len(self.names)),
                (self.sample_count,),
            ]
            if [array.shape for array in self._arrays] != expected or not self.sample_count:
                raise InputError(f"its arrays are empty, or do not have the expected shapes {expected}")

    @property
    def chunk_count(self) -> int:
        return -(-self.sample_count // CHUNK_SAMPLE_COUNT)

    @cached_property
    def validation_problems(self) -> list[Problem]:
        """Problems that contributed no samples, used to validate an archive."""
        with self._translate_errors():
            return [
                Problem.from_stored_dict(problem_dict)
                for problem_dict in self._group["problems"].attrs["held_back"]
            ]

    def read_chunk(self, chunk_index: int, with_flux: bool = True) -> FluxSamples:
        """Read and validate one chunk of at most CHUNK_SAMPLE_COUNT samples.

        Parameters
        ----------
        chunk_index : int
            Index below `chunk_count`.
        with_flux : bool
            If False, the flux is not read and has shape [sample, 0].

        Returns
        -------
        FluxSamples
            The samples of the chunk.
        """
        rows = slice(chunk_index * CHUNK_SAMPLE_COUNT, (chunk_index + 1) * CHUNK_SAMPLE_COUNT)
        with self._translate_errors():
            densities, temperature = (np.asarray(array[rows], np.float64) for array in self._arrays[1:])
            flux = (
                np.asarray(self._arrays[0][rows], np.float32) if with_flux else np.empty((len(densities), 0))
            )
            if not all(np.isfinite(array).all() for array in (flux, densities, temperature)):
                raise InputError(f"chunk {chunk_index} is missing, or contains a value that is not finite")
            if densities.min() < 0 or not densities.any(axis=1).all() or temperature.min() < 0:
                raise InputError(f"chunk {chunk_index} contains a negative or empty label")
        return FluxSamples(flux, densities, temperature)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
            if isinstance(error, ImportError):
                raise
            cause = error if isinstance(error, XsArchiveError) else repr(error)
            raise InputError(f"the dataset {self.path} is damaged: {cause}") from error
        finally:
            # Chunks are read by path. The attributes include a digest of all samples.
            if read_zarr_attributes(self._directory, FORMAT) != self.attributes:
                raise SourceChangedError(f"the dataset {self.path} was replaced or removed while it was open")
