"""Builds the image of a store.

The rules for temperatures, self-shielded vectors and refusals are not repeated in the native library: this
module evaluates the runtime's own functions, and stores their results as tables.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt

import numpy as np

from xsarchive_formats.codecs.neural.rates import OPERATORS
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.mixing import ADDITIVE_EXTRAS, FISSION_EXTRAS
from xsarchive_formats.data.source import EntryInfo, EntryOperators
from xsarchive_formats.data.states import compute_temperature_weights
from xsarchive_formats.errors import InputError
from xsarchive_formats.image import (
    CURVATURE_COUNT,
    ImageAxis,
    ImageBuilder,
    ImageEntry,
    ImageNetwork,
    ImageRoot,
    ImageState,
    ImageVector,
)
from xsarchive_formats.support.formatting import Progress
from xsarchive_runtime.materials.coding_errors import TRANSFER_ERROR_LIMIT, get_coding_errors
from xsarchive_runtime.materials.mixture_terms import TermDirectory
from xsarchive_runtime.materials.shielded_entry import FISSION, MixturePart
from xsarchive_runtime.materials.shielding import SCALE_ROW_COUNT
from xsarchive_runtime.materials.store import Store, check_records
from xsarchive_runtime.operators.network import Network
from xsarchive_runtime.operators.program_builder import get_shared_program

REACTIONS = ("total", "scatter", "nu_fission", *ADDITIVE_EXTRAS)


def build_image(
    store: Store, names: Sequence[str], legendre_order: int | None = None, progress: Progress | None = None
) -> bytearray:
    """Return the contents of a `.dji` file.

    Parameters
    ----------
    store : Store
    names : Sequence[str]
        The entries to include.
    legendre_order : int or None
        The highest moment to keep, which then counts as stated for every material. None keeps all.
    progress : callable or None
        Called as ``progress(stage, done, total)``.
    """
    infos = [store.get_entry_info(name) for name in names]
    writer, entries = _ImageWriter(store, infos, legendre_order), []
    for info in infos:
        entries.append(writer.add_entry(info))
        if progress is not None:
            progress("Writing the image", len(entries), len(infos))
    builder = writer.builder
    networks = [writer.add_network(network, names) for network in writer.networks]
    root = ImageRoot(
        group_count=store.groups,
        order=writer.order,
        edges=0 if store.edges is None else builder.add_floats(store.edges),
        source_digest=builder.add_string(store.sha256),
        entry_count=len(entries),
        entries=builder.add_integers(entries),
        sorted_entries=builder.add_integers(sorted(range(len(names)), key=lambda i: names[i].encode())),
        reaction_count=len(REACTIONS),
        reaction_names=builder.add_integers([builder.add_string(name) for name in REACTIONS]),
        curve_row_count=len(writer.curve_sigma_zeros),
        curve_sigma_zeros=builder.add_floats(writer.curve_sigma_zeros),
        curves=writer.curves,
        network_count=len(networks),
        networks=builder.add_integers(networks),
    )
    return builder.finish_image(root)


class _ImageWriter:
    """Adds entries to an image."""

    def __init__(self, store: Store, infos: Sequence[EntryInfo], legendre_order: int | None) -> None:
        self.store, self.builder, self.is_order_stated = store, ImageBuilder(), legendre_order is not None
        stored_order = max((info.order for info in infos), default=0)
        self.order = stored_order if legendre_order is None else min(legendre_order, stored_order)
        row_count = sum(
            info.state_count * (len(info.sigma_zeros) + SCALE_ROW_COUNT) for info in infos if info.sigma_zeros
        )
        self.curves = self.builder.reserve_bytes(8 * row_count * store.groups)
        self.curve_sigma_zeros: list[float] = []
        self.registry = store.network_registry
        self.networks = [] if self.registry is None else self.registry.load_networks()

    def add_network(self, network: Network, names: Sequence[str]) -> ImageNetwork:
        assert self.registry is not None
        builder, model, arguments = self.builder, network.model, network.arguments
        windows = self.registry.get_check_table(model.entries[0], 0, model.operator).edges
        indices = {name: index for index, name in enumerate(names)}
        return ImageNetwork(
            matrix=OPERATORS.index(model.operator),
            entry_count=len(model.entries),
            entries=builder.add_integers([indices.get(name, -1) for name in model.entries]),
            label_count=model.label_count,
            step_count=len(arguments.steps),
            steps=builder.add_integers(arguments.steps),
            weight_count=len(arguments.weights),
            weights=builder.add_floats(arguments.weights),
            input_start=arguments.input_start,
            label_start=arguments.label_start,
            scratch_count=network.scratch_count,
            scales=builder.add_floats(
                [model.flux_scale, arguments.inverse_flux_scale, arguments.source_scale]
            ),
            transform=arguments.transform,
            output_range=builder.add_floats(arguments.output_range),
            band_count=len(arguments.bands) - 1,
            bands=builder.add_integers(arguments.bands),
            window_count=len(windows) - 1,
            windows=builder.add_integers(windows),
        )

    def add_entry(self, info: EntryInfo) -> ImageEntry:
        refusals = [
            self._add_refusal(info, order, is_stated or self.is_order_stated)
            for is_stated in (False, True)
            for order in range(self.order + 1)
        ]
        axes = [
            ImageAxis(self.builder.add_string(name), len(values), self.builder.add_floats(values))
            for name, values in info.axes
        ]
        return ImageEntry(
            name=self.builder.add_string(info.name),
            order=min(info.order, self.order),
            is_fissile=info.fissile,
            column_count=len(info.sigma_zeros),
            temperature_count=len(info.temperatures),
            temperatures=self.builder.add_floats(info.temperatures),
            curvatures=self.builder.add_floats(_compute_curvatures(info)),
            axis_count=len(axes),
            axes=self.builder.add_integers(axes),
            states=self.builder.add_integers([self._add_state(info, i) for i in range(info.state_count)]),
            refusals=self.builder.add_integers(refusals),
        )

    def _add_refusal(self, info: EntryInfo, order: int, is_stated: bool) -> int:
        try:
            check_records([info], order, is_stated)
        except InputError as error:
            return self.builder.add_string(str(error))
        return 0

    def _add_state(self, info: EntryInfo, state: int) -> ImageState:
        builder, part = self.builder, self.store.load_part(info.name, state, 1.0, self.order)
        entry, table, row = part.entry, part.table, len(self.curve_sigma_zeros)
        table_fields = [0, 0, 0]
        if table is not None:
            curve = self.curves + 8 * row * self.store.groups
            builder.write_bytes(curve, table.curve.astype("<f8").tobytes())
            self.curve_sigma_zeros += [*info.sigma_zeros, *[0.0] * SCALE_ROW_COUNT]
            table_fields = [len(info.sigma_zeros), builder.add_floats(info.sigma_zeros), curve]
        directories = [
            self._add_directory(part.get_directory(operator), table_fields)
            for operator in (*range(self.order + 1), FISSION)
        ]
        columns = [_compute_reactions(column, info.fissile) for column in _list_columns(part)]
        vectors = [self._add_vector([column.get(name) for column in columns]) for name in REACTIONS]
        rates = [
            self._add_program(entry.band_rates[kind]) if kind in entry.band_rates else 0 for kind in OPERATORS
        ]
        return ImageState(
            directories=builder.add_integers(directories),
            curve_row=row,
            vectors=builder.add_integers(vectors),
            band_rates=builder.add_integers(rates),
            check_tables=builder.add_integers(
                [self._add_check_table(info.name, state, kind) for kind in OPERATORS]
            ),
            transfer_errors=self._add_transfer_errors(entry),
        )

    def _add_transfer_errors(self, entry: EntryOperators) -> int:
        if self.registry is None:
            return 0
        rates, errors, _ = get_coding_errors(entry)
        return self.builder.add_floats([rates[0], rates[0] * errors[0] / TRANSFER_ERROR_LIMIT])

    def _add_check_table(self, name: str, state: int, operator: str) -> int:
        if self.registry is None or all(network.model.operator != operator for network in self.networks):
            return 0
        table = self.registry.get_check_table(name, state, operator)
        return self.builder.add_bytes(table.vectors.astype("<f4").tobytes())

    def _add_program(self, matrix: FactoredMatrix) -> int:
        return self.builder.add_bytes(get_shared_program(matrix).buffer.tobytes())

    def _add_directory(self, directory: TermDirectory, table_fields: list[int]) -> int:
        fields = [len(directory.terms), *table_fields]
        for matrix, column, factors in directory.terms:
            fields += [
                self._add_program(matrix),
                column,
                0 if factors is None else self.builder.add_floats(factors),
            ]
        return self.builder.add_integers(fields)

    def _add_vector(self, columns: list[np.ndarray | None]) -> ImageVector:
        if columns[0] is None:
            return ImageVector(0, 0)
        values = np.array(columns)
        values = values[:1] if (values == values[0]).all() else values
        return ImageVector(len(values), self.builder.add_floats(values))


def _list_columns(part: MixturePart) -> list[MixturePart]:
    """Return the part at each sigma-zero of its table. Its vectors are linear in the column weights."""
    if part.table is None:
        return [part]
    return [part.apply_shielding(np.full(len(part.entry.total), value)) for value in part.table.sigma_zeros]


def _compute_reactions(part: MixturePart, is_fissile: bool) -> dict[str, np.ndarray]:
    entry, group_count = part.entry, len(part.entry.total)
    reactions = {} if is_fissile else dict.fromkeys(FISSION_EXTRAS, np.zeros(group_count))
    reactions |= {name: vector for name, vector in entry.extras.items() if vector.shape == (group_count,)}
    return reactions | {
        "total": entry.total,
        "scatter": part.compute_row_sums("scatter"),
        "nu_fission": part.compute_row_sums("fission"),
    }


def _compute_curvatures(info: EntryInfo) -> np.ndarray:
    """Return c [interval, CURVATURE_COUNT], such that the state weights are linear in u plus c u (1 - u).

    u rises from 0 to 1 across the interval, linearly in sqrt(T). Both interpolation rules have this form.
    """
    curvatures = np.zeros((max(0, len(info.temperatures) - 1), CURVATURE_COUNT))
    for lower, (low, high) in enumerate(pairwise(info.temperatures)):
        curvatures[lower, 1:3] = -2.0
        for state, weight in compute_temperature_weights(info, ((sqrt(low) + sqrt(high)) / 2) ** 2):
            curvatures[lower, state - lower + 1] += 4 * weight
    return curvatures
