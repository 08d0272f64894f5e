"""Selection and lazy loading of the networks of a neural archive."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.codecs.bounded.backend import DecoderBackend, use_backend
from xsarchive_formats.codecs.neural import rates
from xsarchive_formats.codecs.neural.network import NetworkModel, compute_label, read_scope
from xsarchive_formats.container.sections import StoredSection
from xsarchive_formats.data.mixing import compute_entry_weights
from xsarchive_formats.data.source import EntryOperators
from xsarchive_formats.errors import InputError
from xsarchive_runtime.materials.coding_errors import MixtureCodingErrors
from xsarchive_runtime.operators.network import Network
from xsarchive_runtime.operators.terms import NeuralTerms, Term

WeightedEntry = tuple[float, EntryOperators]

_MIXED_TABLE_BUDGET_BYTES = 8_000_000


class NetworkRegistry:
    """The networks and window rates of an archive.

    Parameters
    ----------
    archive : Archive
        An archive with a neural model.
    load_operators : Callable[[str, int, int], EntryOperators]
        Returns the decoded operators for an entry's name, a state and a Legendre order.
    entry_tables : dict
        The cache of `get_check_table`, which the stores of one archive can share.
    decoder_backend : DecoderBackend
        Decodes the window rates.
    """

    def __init__(
        self,
        archive: Archive,
        load_operators: Callable[[str, int, int], EntryOperators],
        entry_tables: dict[tuple[str, int, str], rates.BandRates],
        decoder_backend: DecoderBackend,
    ) -> None:
        self.archive, self._load_operators = archive, load_operators
        self._entries = {section.name: section for section in archive.get_sections("entry")}
        self._scopes = [(*read_scope(section), section) for section in archive.get_sections("network")]
        self._networks: dict[int, Network] = {}
        self._window_edges: dict[str, np.ndarray] = {}
        self._entry_tables, self._decoder_backend = entry_tables, decoder_backend
        self._mixed_tables: dict[object, rates.BandRates] = {}

    def select_networks(
        self, composition: Mapping[str, float], temperature: float | None
    ) -> Mapping[str, tuple[Network, np.ndarray]]:
        """Select the networks of a mixture.

        Parameters
        ----------
        composition : Mapping[str, float]
            Density of each entry, in atoms/(b cm), or a multiplier for macroscopic entries.
        temperature : float or None
            Temperature in K; None if each entry has a single state.

        Returns
        -------
        Mapping[str, tuple[Network, numpy.ndarray]]
            The network and its label vector under "scatter" and, for a fissile mixture, "fission".

        Raises
        ------
        InputError
            If no stored model covers all entries of the mixture.
        """
        present = [name for name, density in composition.items() if density > 0]
        # Without a stated temperature, the entries have only one.
        stored = [value for name in present for value in self.archive.entries[name].temperatures]
        if temperature is None and stored:
            temperature = stored[0]
        selected = {}
        for operator in rates.OPERATORS:
            if names := self._filter_entries(operator, present):
                network = self._find_network(operator, names)
                model = network.model
                selected[operator] = (
                    network,
                    compute_label(model.entries, composition, temperature)[: model.label_count],
                )
        return selected

    def _filter_entries(self, operator: str, names: Sequence[str]) -> list[str]:
        """Return those of `names` whose `operator` has a learned part."""
        return [name for name in names if rates.has_rates(self._entries[name], operator)]

    def _find_network(self, operator: str, names: Sequence[str]) -> Network:
        """Return the first stored network whose entries include all of `names`."""
        for index, (kind, entries, _) in enumerate(self._scopes):
            if kind == operator and set(names) <= set(entries):
                return self._load_network(index)
        available = "; ".join(" + ".join(entries) for kind, entries, _ in self._scopes if kind == operator)
        raise InputError(
            f"no {operator} model of this archive spans a mixture of {', '.join(names)}: its models are for "
            f"{available or 'nothing'}. Train on problems that hold this material, or use a bounded archive"
        )

    def load_networks(self) -> list[Network]:
        """Return all networks, in the order in which `select_networks` tries them."""
        return [self._load_network(index) for index in range(len(self._scopes))]

    def _load_network(self, index: int) -> Network:
        if index not in self._networks:
            self._networks[index] = Network(self._load_model(self._scopes[index][2]))
        return self._networks[index]

    def _load_model(self, section: StoredSection) -> NetworkModel:
        group_count = self.archive.groups
        model = NetworkModel.from_section(section, group_count)
        for name in model.entries:
            if name not in self._entries:
                raise section.make_damage_error(f"it is for the entry {name!r}, which the archive lacks")
            edges = rates.read_edges(self._entries[name], f"scaling/{model.operator}/edges", group_count)
            if not np.array_equal(edges, model.bands):
                raise section.make_damage_error(f"its bands are not those of the entry {name!r}")
        return model

    def build_neural_terms(
        self, composition: Mapping[str, float], temperature: float | None, entries: Sequence[WeightedEntry]
    ) -> dict[str, NeuralTerms]:
        """Build the neural part of each operator of a mixture that has one.

        Parameters
        ----------
        composition, temperature
            As in `select_networks`.
        entries : Sequence[WeightedEntry]
            The weight and the operators of each stored state of the mixture.
        """
        neural = {}
        for operator, (network, label) in self.select_networks(composition, temperature).items():
            band_rates = tuple(
                Term(weight, entry.band_rates[operator])
                for weight, entry in entries
                if operator in entry.band_rates
            )
            mix_table = partial(self.mix_check_table, tuple(composition.items()), temperature, operator)
            neural[operator] = NeuralTerms(band_rates, network, label, mix_table)
        if "scatter" in neural and any(entry.coding_errors for _, entry in entries):
            stored_errors = MixtureCodingErrors(partial(self._list_parts, composition, temperature))
            neural["scatter"] = neural["scatter"]._replace(stored_errors=stored_errors)
        return neural

    def _list_parts(
        self, composition: Mapping[str, float], temperature: float | None
    ) -> list[tuple[str, float, EntryOperators]]:
        weights = compute_entry_weights(self.archive.entries, composition, temperature)
        return [(name, weight, self._load_operators(name, state, 0)) for name, state, weight in weights]

    def get_check_table(self, name: str, state: int, operator: str) -> rates.BandRates:
        """Return the window edges, and the `table` of `measure_source_errors` for one state of an entry.

        Parameters
        ----------
        name : str
            The entry's name.
        state : int
            Index of its stored state.
        operator : str
            "scatter" or "fission". If the entry has no learned part, its window rates are zero.
        """
        if (key := (name, state, operator)) not in self._entry_tables:
            entry, group_count = self._load_operators(name, state, 0), self.archive.groups
            edges = self._read_window_edges(operator)
            table = np.zeros((len(edges), group_count), np.float32)
            if self._filter_entries(operator, [name]):
                section, state_count = self._entries[name], self.archive.entries[name].state_count
                with use_backend(self._decoder_backend):
                    windows = rates.read_window_rates(section, operator, state_count, group_count, state)
                if not np.array_equal(edges, windows.edges):
                    raise section.make_damage_error("its windows are not those of the other entries")
                table[:-1], table[-1] = windows.vectors, windows.vectors.sum(axis=0)
            if (stored := entry.scatter[0] if operator == "scatter" else entry.fission) is not None:
                table[-1] += stored.compute_row_sums()
            self._entry_tables[key] = rates.BandRates(edges, table)
        return self._entry_tables[key]

    def _read_window_edges(self, operator: str) -> np.ndarray:
        if operator not in self._window_edges:
            name = self._filter_entries(operator, list(self._entries))[0]
            self._window_edges[operator] = rates.read_window_rates(
                self._entries[name], operator, self.archive.entries[name].state_count, self.archive.groups, 0
            ).edges
        return self._window_edges[operator]

    def mix_check_table(
        self, composition: tuple[tuple[str, float], ...], temperature: float | None, operator: str
    ) -> rates.BandRates:
        """Return the sum of `get_check_table` over a mixture, in 1/cm. The latest tables are cached.

        Parameters
        ----------
        composition : tuple of (str, float)
            Each entry's name and density, in atoms/(b cm).
        temperature : float or None
            Temperature in K.
        operator : str
            "scatter" or "fission".
        """
        key = (composition, temperature, operator)
        if (mixed := self._mixed_tables.get(key)) is None:
            weights = compute_entry_weights(self.archive.entries, dict(composition), temperature)
            tables = [
                (weight, self.get_check_table(name, state, operator)) for name, state, weight in weights
            ]
            vectors = sum(np.float64(weight) * table.vectors for weight, table in tables)
            mixed = rates.BandRates(tables[0][1].edges, np.asarray(vectors, np.float32))
            if len(self._mixed_tables) * mixed.vectors.nbytes > _MIXED_TABLE_BUDGET_BYTES:
                self._mixed_tables.clear()
            self._mixed_tables[key] = mixed
        return mixed
