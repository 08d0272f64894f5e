"""Resumable writing of a flux dataset in a `.partial` directory next to its final path."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import InputError, LimitError, XsArchiveError
from xsarchive_formats.support.atomic_write import (
    PathLike,
    open_atomic_directory,
    read_zarr_attributes,
    replace_directory,
    reserve_output,
)
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_formats.support.formatting import format_names
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Mixture, Problem
from xsarchive_training.datasets.group_order import check_group_order, compute_imbalances

FORMAT = "xsarchive-flux"
VERSION = 1
CHUNK_SAMPLE_COUNT = 256

_FLUSH_SAMPLE_COUNT = 4 * CHUNK_SAMPLE_COUNT
_ORDER_CHECK_CASE_COUNT = 200  # cases whose group order is examined
_ARRAYS = {
    "flux": (
        "f4",
        "group",
        "scalar flux of one cell, fastest group first, scaled so that its magnitudes sum to 1",
    ),
    "scatter_source": ("f4", "group", "P0 scattering source of that flux, per cm"),
    "fission_source": ("f4", "group", "fission source of that flux, per cm, not divided by k"),
    "label": ("f8", "entry", "density of each entry, in atoms per barn-cm"),
    "temperature": ("f8", None, "kelvin, or 0 where none was stated"),
    "case": ("i4", None, "the solve, or the block of samples, that this came from"),
}

SampleBlock = dict[str, np.ndarray]


def serialise_library(library: Library) -> bytes:
    """Return `library` as the bytes of a lossless archive, the form in which a dataset stores it."""
    if tabulated := [
        name for name, info in library.entries.items() if any(len(a.values) > 1 for a in info.axes)
    ]:
        raise InputError(
            f"a neural archive cannot hold the state axes of {format_names(tabulated)}: use the bounded "
            "model, omit them with --select, or train on an export of a problem's materials"
        )
    with tempfile.TemporaryDirectory() as directory:
        write_archive(Path(directory, "library.djx"), library)
        return Path(directory, "library.djx").read_bytes()


def build_sample_block(store: Store, mixture: Mixture, flux: np.ndarray) -> SampleBlock:
    """Compute the dataset rows of one material. Void and zero-flux cells give no rows.

    Parameters
    ----------
    store : Store
        Cross sections of the dataset.
    mixture : Mixture
        Composition and temperature of the material.
    flux : ndarray
        Scalar flux [cell, group], in any unit.

    Returns
    -------
    SampleBlock
        Arrays [sample, ...] by dataset name. The flux is normalised, and sources are per cm.
    """
    material = store.material(mixture.composition, mixture.temperature, 0, state=mixture.state)
    sums = np.abs(flux).sum(axis=1, dtype=np.float64)
    has_flux = (sums > 1e-300) & bool(material.composition)
    scaled = flux[has_flux] / sums[has_flux, None]
    densities = [material.composition.get(name, 0.0) for name in store.names]
    return {
        "flux": scaled.astype(np.float32),
        "scatter_source": material.scatter_source(scaled).astype(np.float32),
        "fission_source": material.fission_source(scaled).astype(np.float32),
        "label": np.tile(densities, (len(scaled), 1)),
        "temperature": np.full(len(scaled), mixture.temperature or 0.0),
    }


class DatasetWriter:
    """Appends cases to the unfinished dataset in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._group = import_optional("zarr", "train").open_group(directory, mode="r+")
        self._pending_blocks: list[SampleBlock] = []
        self.case_count: int = self._group.attrs["cases"]
        self.sample_count: int = self._group.attrs["samples"]
        self._resumed_at = self.case_count
        self._digest: str = self._group.attrs["digest"]

    def add_case(self, blocks: Iterable[SampleBlock]) -> None:
        """Append the sample `blocks` of one case."""
        digest = hashlib.sha256(self._digest.encode())
        for block in blocks:
            self._pending_blocks.append(block | {"case": np.full(len(block["flux"]), self.case_count)})
            for name in ("flux", "label", "temperature"):
                digest.update(block[name].tobytes())
        self._digest = digest.hexdigest()
        self.case_count += 1
        if sum(len(block["flux"]) for block in self._pending_blocks) >= _FLUSH_SAMPLE_COUNT:
            self.flush_samples()

    def flush_samples(self, **attributes: Any) -> None:
        """Write the pending samples, then the counts and `attributes`.

        Rows beyond the stored counts, left by an interruption, are overwritten.
        """
        pending_count = sum(len(block["flux"]) for block in self._pending_blocks)
        for name in _ARRAYS:
            array = self._group[name]
            array.resize((self.sample_count + pending_count, *array.shape[1:]))
            if pending_count:
                array[self.sample_count :] = np.concatenate([block[name] for block in self._pending_blocks])
        self._pending_blocks.clear()
        self.sample_count += pending_count
        self._group.attrs.update(
            {"cases": self.case_count, "samples": self.sample_count, "digest": self._digest, **attributes}
        )

    def build_summary(self) -> dict[str, Any]:
        """Return the main attributes, and the index of the case at which writing resumed."""
        attributes = self._group.attrs
        keys = ("groups", "entries", "legendre_order", "samples", "cases", "held_back")
        return {key: attributes[key] for key in keys} | {"resumed_at": self._resumed_at}


@contextmanager
def open_dataset_writer(
    path: PathLike,
    library: bytes,
    problems: Mapping[str, Sequence[Problem]],
    recipe: Mapping[str, Any] | None = None,
) -> Iterator[DatasetWriter]:
    """Open a writer whose dataset is moved to `path` if the `with` block succeeds.

    Parameters
    ----------
    path : PathLike
        Output directory.
    library : bytes
        Result of `serialise_library`.
    problems : Mapping[str, Sequence[Problem]]
        Problems under the keys "given" and "held_back".
    recipe : Mapping[str, Any] | None
        Parameters that, with the library and the problems, determine every sample. If specified, an
        interrupted run leaves `path`.partial, from which an identical call resumes.

    Yields
    ------
    DatasetWriter
        Writer positioned after the last stored case.
    """
    target = Path(path).resolve()
    partial = target.with_name(target.name + ".partial")
    with reserve_output(path), reserve_output(partial):
        for directory in (target, partial):
            _check_replaceable(directory)
        problem_dicts = {
            key: [problem.to_stored_dict() for problem in problem_list]
            for key, problem_list in problems.items()
        }
        fingerprint = hashlib.sha256(library + json.dumps([problem_dicts, recipe]).encode()).hexdigest()
        if recipe is None or read_zarr_attributes(partial, FORMAT).get("fingerprint") != fingerprint:
            shutil.rmtree(partial, ignore_errors=True)
            with open_atomic_directory(partial) as directory:
                _create_dataset(
                    directory,
                    library,
                    problem_dicts,
                    {"fingerprint": fingerprint, "digest": fingerprint, "recipe": recipe},
                )
        try:
            writer = DatasetWriter(partial)
            yield writer
            writer.flush_samples(complete=True)
            if not writer.sample_count:
                raise InputError("there is no sample to write: every cell is void or has no flux")
        except BaseException as error:
            if recipe is None or (isinstance(error, XsArchiveError) and not isinstance(error, LimitError)):
                shutil.rmtree(partial)
            raise
        _check_replaceable(target)  # another program may have added a file in the meantime
        replace_directory(partial, target)


def _check_replaceable(directory: Path) -> None:
    child_names = {child.name for child in directory.iterdir()} if directory.is_dir() else set()
    dataset_names = (
        {*_ARRAYS, "library", "problems", "zarr.json"} if read_zarr_attributes(directory, FORMAT) else set()
    )
    # Zarr's temporary files, left by a killed process, end in .partial.
    unexpected = sorted(
        name for name in child_names - dataset_names if not (dataset_names and name.endswith(".partial"))
    )
    if unexpected or directory.is_file():
        reason = f"contains {unexpected[0]}" if unexpected else "is a file"
        raise InputError(f"cannot write {directory}: it {reason}, which is not part of a flux dataset")


def _create_dataset(
    directory: Path, library: bytes, problems: Mapping[str, Any], attributes: Mapping[str, Any]
) -> None:
    zarr = import_optional("zarr", "train")
    archive = Archive(library)
    description = {
        "format": FORMAT,
        "version": VERSION,
        "complete": False,
        "groups": archive.groups,
        "entries": list(archive.entries),
        "legendre_order": max(info.order for info in archive.entries.values()),
        "sources": archive.provenance["sources"],
        "given": len(problems["given"]),
        "held_back": len(problems["held_back"]),
        "cases": 0,
        "samples": 0,
    }
    group = zarr.create_group(directory, zarr_format=3, attributes=description | dict(attributes))
    group.create_group("problems", attributes=dict(problems))
    group.create_array(
        "library",
        data=np.frombuffer(library, np.uint8),
        chunks=(min(len(library), 1 << 24),),
        compressors=None,
        dimension_names=["byte"],
        attributes={"description": "the library, as the bytes of a lossless .djx archive"},
    )
    lengths = {"group": (archive.groups,), "entry": (len(archive.entries),), None: ()}
    for name, (dtype, axis, array_description) in _ARRAYS.items():
        group.create_array(
            name,
            shape=(0, *lengths[axis]),
            chunks=(CHUNK_SAMPLE_COUNT, *lengths[axis]),
            dtype=dtype,
            fill_value=-1 if dtype == "i4" else np.nan,  # makes a missing chunk detectable
            compressors=[
                zarr.codecs.BloscCodec(cname="zstd", clevel=2, shuffle="shuffle"),
                zarr.codecs.Crc32cCodec(),
            ],
            dimension_names=["sample", axis] if axis else ["sample"],
            attributes={"description": array_description},
        )


def write_dataset(
    path: PathLike,
    library: Library,
    samples: Iterable[tuple[Mixture | Mapping[str, float], ArrayLike]],
    problems: Sequence[Problem] = (),
) -> dict[str, Any]:
    """Write a flux dataset from fluxes computed by another solver.

    Parameters
    ----------
    path : PathLike
        Output directory.
    library : Library
        Cross sections, stored in full.
    samples : Iterable[tuple[Mixture | Mapping[str, float], ArrayLike]]
        Pairs of a material (densities in atoms per barn-cm) and its flux [cell, group], fastest group first,
        in any unit. Iterated once, one pair at a time.
    problems : Sequence[Problem]
        Problems on which `train` validates the archive. They are not used for training.

    Returns
    -------
    dict[str, Any]
        Summary of the dataset.
    """
    library_bytes = serialise_library(library)
    store = Store(Archive(library_bytes))
    for problem in problems:
        check_materials(store, problem)
    with open_dataset_writer(path, library_bytes, {"given": [], "held_back": list(problems)}) as writer:
        imbalances = np.zeros(2)
        for material, values in samples:
            mixture = material if isinstance(material, Mixture) else Mixture(material)
            flux = _validate_flux(values, store.groups, writer.case_count + 1)
            writer.add_case([build_sample_block(store, mixture, flux)])
            if writer.case_count <= _ORDER_CHECK_CASE_COUNT:
                mixed = store.material(mixture.composition, mixture.temperature, 0)
                imbalances += compute_imbalances(mixed, flux)
        check_group_order(imbalances)
    return writer.build_summary()


def _validate_flux(values: ArrayLike, group_count: int, pair_number: int) -> np.ndarray:
    try:
        flux = np.asarray(values).astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the flux of pair {pair_number} is not an array of real numbers: {error}"
        ) from error
    if flux.shape[-1:] != (group_count,) or not np.isfinite(flux).all():
        raise InputError(
            f"the flux of pair {pair_number} must be finite and [cell, {group_count}]; "
            f"its shape is {flux.shape}"
        )
    return flux.reshape(-1, group_count)


def check_materials(store: Store, problem: Problem) -> None:
    """Raise InputError if `store` cannot build a material that `problem` uses."""
    for name in problem.geometry.materials:
        mixture = problem.get_mixture(name)
        store.material(mixture.composition, mixture.temperature, 0, state=mixture.state)
