"""Invalid arguments, refused entries and damaged images give a status and a message."""

import ctypes
import os
import zlib
from contextlib import suppress

import numpy as np
import pytest

import xsarchive
from helpers.native import export_native, load_native
from helpers.support import VERSION_1_FIXTURES
from tools.support.native_library import FISSION, NativeError, NativeLibrary, Options, pack_composition
from tools.support.random_library import make_random_library
from xsarchive_formats.data.record import Defect
from xsarchive_formats.image import HEADER_BYTES
from xsarchive_runtime.capi.exports import read_prototypes

pytestmark = pytest.mark.slow


def assert_refused(pattern, function, *arguments):
    with pytest.raises(NativeError, match=pattern) as caught:
        function(*arguments)
    assert caught.value.status == 2


@pytest.mark.parametrize(
    ("composition", "temperature", "options", "pattern"),
    [
        ({"%s%n": 1.0}, 300, None, "unknown entry '%s%n'"),
        ({"x" * 5000: 1.0}, 300, None, "unknown entry"),
        ({"fuel": -1.0}, 300, None, "density of fuel"),
        ({"fuel": np.nan}, 300, None, "density of fuel"),
        ({"fuel": np.inf}, 300, None, "density of fuel"),
        ({"fuel": 1.0}, None, None, "fuel is stored from 300 to 3000 K"),
        ({"fuel": 1.0}, 3000.6, None, "outside"),
        ({"water": 1.0}, np.nan, None, "temperature"),
        ({"water": 1.0}, -1, None, "temperature"),
        ({"fuel": 1.0}, 300, Options(1, -1), "legendre_order must"),
        ({"fuel": 1.0}, 300, Options(0, 1), "has_legendre_order"),
        ({"fuel": 1.0}, 300, Options(escape_xs=np.nan), "escape_xs"),
    ],
)
def test_invalid_materials(native, composition, temperature, options, pattern):
    assert_refused(pattern, native.create_material, composition, temperature, options)


def test_invalid_arguments(native):
    call, handle, count = (
        native.call_function,
        native.create_material({"fuel": 1, "water": 1}, 300),
        ctypes.c_size_t,
    )
    values, created = np.ones((3, native.group_count)), ctypes.c_void_p(1)
    twice = (ctypes.c_char_p * 4)(*[b"water"] * 4)
    assert_refused(
        "twice", call, "create_material", native.archive, 4, twice, values, 0.0, ctypes.byref(created)
    )
    assert created.value is None
    assert_refused(
        "entry_count", call, "create_material", native.archive, -1, twice, values, 0.0, ctypes.byref(created)
    )
    options = Options(sigma_zeros=values.ctypes.data)
    assert_refused("no self-shielding table", native.create_material, {"water": 1.0}, 300, options)
    for moment in (-1, 3):
        assert_refused("P0 to P2", call, "compute_scatter_source", handle, moment, count(1), values, values)
        assert_refused("P0 to P2", call, "compute_self_scatter_xs", handle, moment, values)
    assert_refused("too large", call, "compute_fission_source", handle, count(-1), values, values)
    assert_refused("overlaps", call, "compute_fission_source", handle, count(2), values, values[1:])
    assert_refused(
        "not a result of", call, "compute_fission_source", native.archive, count(1), values, values
    )
    for first, end in ((-1, 2), (2, 2), (0, 24)):
        assert_refused("range", call, "compute_source", handle, 0, 0, 0, first, end, count(1), values, values)
    assert_refused("XSA_FISSION", native.compute_source, handle, values, FISSION, 1)
    assert_refused("matrix", native.compute_source, handle, values, 2)
    assert_refused("entry_index", call, "get_entry_name", native.archive, 3, values)
    assert_refused("unknown reaction", call, "compute_reaction_xs", handle, "elastic", values)
    assert_refused("water has no capture", call, "compute_reaction_xs", handle, "capture", values)
    assert_refused("no positive density", call, "compute_entry_xs", handle, "clad", "total", values)
    assert_refused("no self-shielding table", call, "get_sigma_zero", handle, "water", values)
    call("compute_fission_source", handle, count(0), None, None)
    values[0, 3] = -1
    assert_refused("in group 3", native.create_material, {"fuel": 1.0}, 300, options)


def test_each_required_pointer_may_be_null(native, exported_directory):
    handle, (_, names, _) = native.create_material({"fuel": 1}, 300), pack_composition({"fuel": 1})
    by_name = {"image_path": exported_directory / "archive.dji", "entry_names": names, "reaction": "total"}
    by_type = {"int": 1, "size_t": ctypes.c_size_t(1), "double": 300.0, "char *": "fuel"}
    by_type |= {"xsa_archive *": native.archive, "xsa_material *": handle, "xsa_options *": None}
    by_name |= {"matrix": 0, "first_group": 0, "values": None}
    by_name |= {"axis_count": 0, "axis_names": None, "coordinates": None}
    for name, result_type, parameters in read_prototypes():
        arguments = {
            key: by_name.get(key, by_type.get(c_type.removeprefix("const "), np.ones(100)))
            for key, c_type in parameters.items()
        }
        if result_type == "void":
            getattr(native.functions, name)(None)
        elif result_type == "int":
            native.call_function(name.removeprefix("xsa_"), *arguments.values())
            for key, c_type in parameters.items():
                if "*" in c_type and arguments[key] is not None:
                    assert_refused(
                        "NULL",
                        native.call_function,
                        name.removeprefix("xsa_"),
                        *(arguments | {key: None}).values(),
                    )


@pytest.mark.parametrize(
    "record",
    [
        {"defects": (Defect("truncated", "100% of %s is missing"),)},
        {"defects": (Defect("bad-moments", "P1 is invalid", 1),)},
        {"defects": (Defect("infinite-dilution", "not shielded"),)},
        {"source_order": 3},
        {"source_order": 3, "is_order_chosen": True},
    ],
)
def test_entries_are_refused_as_in_python(tmp_path, record):
    fuel, library = make_random_library(order=1).get_entry("fuel"), make_random_library(order=2)
    fuel = fuel._replace(info=fuel.info.with_record(**record))
    store = xsarchive.Store(library.with_entries([fuel, library.get_entry("water")]))
    native = load_native(store, tmp_path / "out")
    for composition in ({"fuel": 1.0}, {"fuel": 1.0, "water": 1.0}, {"fuel": 0.0, "water": 1.0}):
        for order in (None, 0, 1, 2):
            expected = actual = None
            try:
                store.material(composition, None, order)
            except xsarchive.InputError as error:
                expected = str(error)
            try:
                native.create_material(composition, None, Options(order is not None, order or 0))
            except NativeError as error:
                actual = str(error)
            assert actual == expected


def test_unreadable_images(tmp_path, exported_directory):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "absent", tmp_path, tmp_path / "pipe"):
        assert_refused("cannot read", NativeLibrary, exported_directory, path)
    content, path = (exported_directory / "archive.dji").read_bytes(), tmp_path / "damaged.dji"
    for damaged, pattern in (
        (b"", "not a .dji image"),
        (xsarchive.examples.library("uh3-87").read_bytes(), "not a .dji image"),
        (content[:8] + b"\2" + content[9:], "image version 2"),
        (content[:-64], "bytes instead of"),
        (content + b"\0", "bytes instead of"),
    ):
        path.write_bytes(damaged)
        assert_refused(pattern, NativeLibrary, exported_directory, path)


def test_any_flipped_bit_is_detected(tmp_path, exported_directory):
    content, path = np.fromfile(exported_directory / "archive.dji", np.uint8), tmp_path / "damaged.dji"
    for offset in [*range(200), *np.random.default_rng(0).integers(len(content), size=100), len(content) - 1]:
        damaged = content.copy()
        damaged[offset] ^= 1 << offset % 8
        damaged.tofile(path)
        assert_refused("damaged|image", NativeLibrary, exported_directory, path)


def use_every_table(native, names, temperature):
    flux = np.ones((9, native.group_count))
    for composition in (dict.fromkeys(names, 0.1), {names[0]: 0.1}):
        with suppress(NativeError):
            handle = native.create_material(composition, temperature, Options(1, 1))
            for matrix, moment in ((0, 0), (1, 0), (0, 1)):
                with suppress(NativeError):
                    native.compute_source(handle, flux, matrix, moment)
                    native.compute_source(
                        handle, flux, matrix, moment, range(native.group_count - 1, native.group_count), True
                    )
                    native.get_vector("compute_self_scatter_xs", handle, moment)
            native.functions.xsa_free_material(handle)


@pytest.mark.parametrize("kind", ["shielded", "low-rank", "neural"])
def test_inconsistent_image_with_a_valid_checksum_is_refused_or_safe(tmp_path, store, kind):
    paths = {"low-rank": xsarchive.examples.library("pu-618"), "neural": VERSION_1_FIXTURES / "ae-djinn.djx"}
    source, temperature = (xsarchive.open(paths[kind]), None) if kind in paths else (store, 750)
    names = ["U235", "H1"] if kind == "neural" else source.names[:2]
    directory = export_native(source, tmp_path / "out", select=names, legendre_order=int(kind == "shielded"))
    content, rng, refusal_count = (
        np.fromfile(directory / "archive.dji", np.int32),
        np.random.default_rng(0),
        0,
    )
    words, path = content.view(np.int64), tmp_path / "damaged.dji"
    # Offsets, counts and indices are small integers, unlike the bit patterns of floats.
    integers = np.flatnonzero((words > 0) & (words < 2**48))
    for index in rng.choice(integers[integers >= 8], 300):
        damaged = content.copy()
        damaged[2 * index + rng.integers(2)] += rng.choice([1, -1, 4, 64, -64, 1 << 16, 1 << 30])
        damaged.view(np.int64)[3] = zlib.crc32(damaged.view(np.uint8)[HEADER_BYTES:])
        damaged.tofile(path)
        try:
            native = NativeLibrary(directory, path)
        except NativeError as error:
            assert "invalid" in str(error)
            refusal_count += 1
        else:
            use_every_table(native, names, temperature)
            native.functions.xsa_close_archive(native.archive)
    assert 100 < refusal_count < 300
