"""An open library or archive, from which materials are mixed."""

import copy
import difflib
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from xsarchive_formats.archive.reader import NEURAL_MODELS, Archive
from xsarchive_formats.codecs.bounded.backend import use_backend
from xsarchive_formats.container.sections import MAGIC
from xsarchive_formats.data.axes import State, format_axes, merge_states
from xsarchive_formats.data.library import Library
from xsarchive_formats.data.moments import check_default_order
from xsarchive_formats.data.record import DEFERRED_DEFECTS, summarise_notes
from xsarchive_formats.data.source import EntryInfo, EntryOperators, Source
from xsarchive_formats.data.states import select_coordinates
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.formatting import (
    MAX_REPORT_ROWS,
    Report,
    Table,
    describe_omitted_rows,
    format_bytes,
    format_count,
    format_legendre_orders,
    format_temperatures,
)
from xsarchive_formats.support.validation import check_count
from xsarchive_runtime.materials.compiled_decoder import select_decoder_backend
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.materials.shielded_entry import (
    MixturePart,
    build_mixture_shieldings,
    build_mixture_terms,
    get_shielded_entry,
)
from xsarchive_runtime.materials.shielding import MAX_SIGMA_ZERO
from xsarchive_runtime.operators.terms import MaterialOperator
from xsarchive_runtime.problem.problem import Mixture

if TYPE_CHECKING:
    from xsarchive_runtime.materials.network_registry import NetworkRegistry

_logger = logging.getLogger("xsarchive")


class Store:
    """An open library or archive. Entries are decoded on first use and shared by all materials.

    Parameters
    ----------
    source : Source
        The library or archive.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._loaded: dict[tuple[str, int], EntryOperators] = {}
        self._check_tables: dict[tuple[str, int, str], Any] = {}  # of the network registry
        self._decoder_backend = select_decoder_backend(source)

    def __repr__(self) -> str:
        return str(build_store_report(self))

    def _repr_html_(self) -> str:
        return build_store_report(self)._repr_html_()

    @property
    def model(self) -> str:
        return self.source.model

    @property
    def names(self) -> list[str]:
        return list(self.source.entries)

    @property
    def groups(self) -> int:
        """The number of energy groups."""
        return self.source.groups

    @property
    def edges(self) -> np.ndarray | None:
        """Group edges in eV, descending."""
        return self.source.edges

    @property
    def loaded_bytes(self) -> int:
        """The size of the decoded matrices, in bytes."""
        return sum(
            matrix.nbytes
            for entry in self._loaded.values()
            for matrix in (*entry.scatter, entry.fission, *entry.band_rates.values())
            if matrix is not None
        )

    @cached_property
    def network_registry(self) -> "NetworkRegistry | None":
        """The networks of a neural archive; None for any other source."""
        if not (isinstance(self.source, Archive) and self.model in NEURAL_MODELS):
            return None
        from xsarchive_runtime.materials.network_registry import NetworkRegistry

        return NetworkRegistry(self.source, self.load_operators, self._check_tables, self._decoder_backend)

    @cached_property
    def sha256(self) -> str:
        """The SHA-256 digest of the source's file; of the digests of several files; or of data in memory."""
        from xsarchive_formats.archive.portable import compute_source_digest

        assert isinstance(self.source, Library | Archive)
        return compute_source_digest(self.source)

    def with_alternative_weights(self) -> "Store":
        """Return a store that shares the decoded entries, and interpolates by the rule of error estimates."""
        source: Any = copy.copy(self.source)
        source.entries = {
            name: replace(info, has_alternative_weights=True) for name, info in source.entries.items()
        }
        store = Store(source)
        store._loaded, store._check_tables = self._loaded, self._check_tables
        return store

    def get_entry_info(self, name: str) -> EntryInfo:
        """Return the metadata of an entry.

        Parameters
        ----------
        name : str
            The entry's name.

        Returns
        -------
        EntryInfo
            Its temperatures, Legendre order and whether it is fissile.

        Raises
        ------
        InputError
            If there is no such entry. The message suggests similar names.
        """
        if name not in self.source.entries:
            similar = [known for known in self.names if known.casefold() == str(name).casefold()]
            similar = similar or difflib.get_close_matches(str(name), self.names, n=3)
            listing = ", ".join(self.names[:20]) + (", ..." if len(self.names) > 20 else "")
            hint = f"did you mean {' or '.join(similar)}? " if similar else ""
            raise InputError(f"unknown entry {name!r}; {hint}The source holds {listing}")
        return self.source.entries[name]

    def material(
        self,
        composition: Mapping[str, float],
        temperature: float | None = None,
        legendre_order: int | None = None,
        *,
        state: State | None = None,
        escape_xs: ArrayLike = 0.0,
        sigma_zero: Mapping[str, ArrayLike] | None = None,
        allow_untrusted: bool = False,
    ) -> Material:
        """Mix entries into a material. Entries with self-shielding tables are shielded by the mixture.

        Parameters
        ----------
        composition : Mapping[str, float]
            Density of each entry, in atoms/(b cm), or a multiplier for macroscopic entries.
        temperature : float or None
            Temperature in K; None if each entry has at most one.
        legendre_order : int or None
            Highest scattering moment to keep; None keeps all.
        state : Mapping[str, float] or None
            The coordinates on the entries' other axes, such as ``{"burnup": 12.0}``.
        escape_xs : float or ArrayLike
            Escape cross section in 1/cm, for all groups or shape [group]. Zero is an infinite mixture.
        sigma_zero : Mapping[str, float or ArrayLike] or None
            Background cross sections in barns by entry, for all groups or shape [group]. They replace the
            computed ones; ``math.inf`` is infinite dilution.
        allow_untrusted : bool
            Whether the material returns neural sources without checking them.

        Returns
        -------
        Material
            Macroscopic cross sections and operators, which share the decoded entries.
        """
        mixture = Mixture(composition, temperature, state=state)
        temperature = mixture.temperature
        parts, order = self.load_parts(mixture, legendre_order)
        present = {name: float(density) for name, density in composition.items() if density > 0}
        stated = {} if sigma_zero is None else sigma_zero
        names, values = self._find_sigma_zeros(parts, escape_xs, stated)
        sigma_zeros = dict(zip(names, values, strict=True))
        *scatter, fission = build_mixture_terms(parts, order, names, values)
        parts = [part.apply_shielding(sigma_zeros.get(part.name)) for part in parts]
        entries = [(part.weight, part.entry) for part in parts]
        registry = self.network_registry
        neural = {} if registry is None else registry.build_neural_terms(present, temperature, entries)
        if any(kind not in neural for _, entry in entries for kind in entry.band_rates):
            raise InputError(f"the archive has no network for a mixture of {', '.join(present)}")
        total = sum((weight * entry.total for weight, entry in entries), np.zeros(self.groups))
        return Material(
            present,
            temperature,
            total,
            _mix_reactions(entries, self.groups),
            tuple(
                MaterialOperator(terms, None if moment else neural.get("scatter"))
                for moment, terms in enumerate(scatter)
            ),
            MaterialOperator(fission, neural.get("fission")),
            sigma_zeros,
            allow_untrusted=allow_untrusted,
            state=mixture.state or {},
            remix=partial(
                self._remix_material,
                temperature,
                mixture.state,
                allow_untrusted=allow_untrusted,
                legendre_order=legendre_order,
                escape_xs=np.array(escape_xs),
                sigma_zero={
                    name: sigma_zeros[name] if name in sigma_zeros else np.array(value)
                    for name, value in stated.items()
                },
            ),
        )

    def _remix_material(
        self,
        old_temperature: float | None,
        old_state: State | None,
        composition: Mapping[str, float],
        temperature: float | None,
        state: State | None = None,
        **options: Any,
    ) -> Material:
        """Call `material`, keeping the old coordinates that are not given and that `composition` has."""
        if old_state or state is not None:
            changes = Mixture(composition, temperature, state=state)
            kept = select_coordinates(map(self.get_entry_info, composition), old_state)
            temperature, state = changes.temperature, merge_states(kept, changes.state)
        temperature = old_temperature if temperature is None else temperature
        return self.material(composition, temperature, state=state, **options)

    def load_parts(self, mixture: Mixture, legendre_order: int | None) -> tuple[list[MixturePart], int]:
        """Load the stored states that `material` mixes for this `mixture` and `legendre_order`.

        Returns
        -------
        tuple[list[MixturePart], int]
            The states, not yet shielded, and the Legendre order of the mixture.
        """
        # Imported here so that opening a store does not load the library mixer.
        from xsarchive_formats.data.mixing import compute_entry_weights

        composition = mixture.composition
        if legendre_order is not None:
            check_count("legendre_order", legendre_order, minimum=0)
        infos = [self.get_entry_info(name) for name in composition]
        stored_order = max((info.order for info in infos), default=0)
        order = stored_order if legendre_order is None else legendre_order
        check_records(
            [info for info in infos if composition[info.name] > 0], order, legendre_order is not None
        )
        states = compute_entry_weights(self.source.entries, composition, mixture.temperature, mixture.state)
        return [self.load_part(*state, order) for state in states], min(order, stored_order)

    def load_part(self, name: str, state: int, weight: float, order: int) -> MixturePart:
        """Load one stored state up to Legendre order `order`, without checking the entry's record."""
        entry = self.load_operators(name, state, order)
        table = get_shielded_entry(entry, self.source.entries[name].sigma_zeros) if entry.shielding else None
        return MixturePart(name, weight, entry, table)

    def _find_sigma_zeros(
        self, parts: list[MixturePart], escape_xs: ArrayLike, stated: Mapping[str, ArrayLike]
    ) -> tuple[list[str], np.ndarray]:
        """Return the shielded entries, and their sigma-zeros in float32, shape [entry, group]."""
        if not isinstance(stated, Mapping):
            raise InputError(f"sigma_zero must map entry names to barns, not {stated!r:.60}")
        escape = _expand_to_groups("escape_xs", escape_xs, self.groups)
        names = list(dict.fromkeys(part.name for part in parts if part.is_tabulated))
        values = np.empty((len(names), self.groups), np.float32)
        if not stated.keys() >= set(names):
            (shielding,) = build_mixture_shieldings([parts], self.groups)
            shielding.solve_sigma_zeros(escape)
            values[:] = shielding.sigma_zero
        rows = dict(zip(names, values, strict=True))
        for name, sigma_zero in stated.items():
            if len(self.get_entry_info(name).sigma_zeros) < 2:
                raise InputError(f"sigma_zero is given for {name}, which has no self-shielding table")
            if name in rows:
                expanded = _expand_to_groups(f"the sigma_zero of {name}", sigma_zero, self.groups)
                rows[name][:] = np.minimum(expanded, MAX_SIGMA_ZERO)
        return names, values

    def load_operators(self, name: str, state: int, order: int) -> EntryOperators:
        """Return one stored state of entry `name`, decoded once, to at least Legendre order `order`."""
        loaded = self._loaded.get((name, state))
        if loaded is None or len(loaded.scatter) <= min(order, self.get_entry_info(name).order):
            _logger.info("loading entry %r, state %d", name, state)
            with use_backend(self._decoder_backend):
                loaded = self._loaded[name, state] = self.source.load_operators(name, state, order)
        return loaded


def _expand_to_groups(name: str, values: ArrayLike, group_count: int) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" or array.shape not in ((), (group_count,)) or not (array >= 0).all():
        raise InputError(f"{name} must be one number, or one for each of {group_count} groups, and 0 or more")
    return array + np.zeros(group_count)


def check_records(infos: list[EntryInfo], order: int, is_order_stated: bool) -> None:
    """Raise InputError if an entry has a defect, or would have moments of its source replaced by zeros."""
    if not is_order_stated:
        check_default_order(infos, order, order)
    for info in infos:
        for code, message, min_order in info.record.defects:
            if code not in DEFERRED_DEFECTS and order >= min_order:
                raise InputError(
                    f"{info.name}: {message}. To use it regardless, read or convert it with "
                    f"--accept-defect {code}"
                )


def _mix_reactions(parts: list[tuple[float, EntryOperators]], group_count: int) -> dict[str, np.ndarray]:
    """Mix each reaction that all entries have. The fission reactions are required only of fissile entries."""
    mixed = {}
    for name in ("absorption", "fission", "kappa_fission"):
        vectors = [
            (weight, entry.extras.get(name))
            for weight, entry in parts
            if name == "absorption" or entry.fission is not None or "fission" in entry.band_rates
        ]
        known = [
            weight * vector
            for weight, vector in vectors
            if vector is not None and vector.shape == (group_count,)
        ]
        if len(known) == len(vectors):
            mixed[name] = sum(known, np.zeros(group_count))
    return mixed


def open_store(path: PathLike | bytes, **reader_options: Any) -> Store:
    """Open an archive or a library file; the format is detected from the content.

    Parameters
    ----------
    path : PathLike or bytes
        Path of the file, or the contents of an archive.
    **reader_options : Any
        Options of `read_library`; not valid for an archive.

    Returns
    -------
    Store
        The store, with no entry decoded yet.
    """
    if isinstance(path, bytes):
        if reader_options:
            raise InputError(
                f"{', '.join(reader_options)} applies to library files, not to the bytes of an archive"
            )
        return Store(Archive(path))
    try:
        with Path(path).open("rb") as file:
            is_archive = file.read(len(MAGIC)) == MAGIC or Path(path).suffix.lower() == ".djx"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    _logger.info("opening %s %s", "archive" if is_archive else "library", path)
    if is_archive:
        if reader_options:
            raise InputError(
                f"{', '.join(reader_options)} applies to library files, and {path} is an archive"
            )
        return Store(Archive(path))
    from xsarchive_formats.readers.merge import read_library

    return Store(read_library(path, **reader_options))


def build_store_report(store: Store) -> Report:
    """Build the summary that a store prints as.

    Parameters
    ----------
    store : Store
        The open library or archive.

    Returns
    -------
    Report
        The energy range, the sizes and a table of the entries.
    """
    source, edges = store.source, store.edges
    properties = {
        "energies": None if edges is None else f"{edges[0]:.4g} to {edges[-1]:.4g} eV",
        "on disk": format_bytes(source.container.file_bytes) if isinstance(source, Archive) else None,
        "loaded so far": format_bytes(store.loaded_bytes),
    }
    has_axes = any(info.axes for info in source.entries.values())
    rows = [
        (
            info.name,
            format_legendre_orders(info.order),
            format_temperatures(info.temperatures),
            *[format_axes(info.axes)] * has_axes,
            "yes" if info.fissile else "no",
        )
        for info in islice(source.entries.values(), MAX_REPORT_ROWS)
    ]
    kind = f"{store.model} archive" if isinstance(source, Archive) else store.model
    notes = [
        *describe_omitted_rows(len(source.entries), "entries"),
        *summarise_notes({name: info.record for name, info in source.entries.items()}),
    ]
    header = ("Entry", "Orders", "Kelvin", *["State axes"] * has_axes, "Fissile")
    table = Table(header, rows, label_column_count=len(header))
    return Report(f"{kind}, {format_count(store.groups, 'group')}", properties, [table], notes)
