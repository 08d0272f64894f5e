"""Native materials of entries over state axes."""

import ctypes
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.native import export_native, require_programs, run_program
from helpers.state_libraries import make_state, make_state_library
from tools.support.library_files import write_file
from tools.support.native_library import FISSION, NativeError, NativeLibrary, pack_composition
from xsarchive_formats.image import ROOT_OFFSET, ImageEntry, ImageRoot

pytestmark = pytest.mark.slow
FORTRAN_PROGRAM = """
program states
    use xsarchive
    type(c_ptr) :: archive, material
    real(c_double) :: total(2)
    if (xsa_open_archive("archive.dji", archive) /= 0) error stop
    if (xsa_create_material_at_state(archive, 1, ["fuel"], [1d0], 500d0, 2, ["void  ", "burnup"], &
                                     [0.1d0, 25d0], material=material) /= 0) error stop
    if (xsa_get_total_xs(material, total) /= 0) error stop
    print *, total
end program
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return export_native(make_state_library(), tmp_path_factory.mktemp("states") / "exported")


@pytest.fixture(scope="module")
def library(directory):
    return NativeLibrary(directory)


def create_material(library, composition, temperature, state):
    material = ctypes.c_void_p()
    arguments = (*pack_composition(composition), float(temperature), *pack_composition(state), None)
    library.call_function("create_material_at_state", library.archive, *arguments, ctypes.byref(material))
    return material


@given(
    burnup=st.floats(0, 40) | st.sampled_from([0, 10, 40, 40.000001]),
    void=st.floats(-0.2, 0.6) | st.sampled_from([-0.20000001, 0.6]),
    temperature=st.floats(300, 900),
)
def test_a_native_material_equals_that_of_the_runtime(library, burnup, void, temperature):
    composition, state = {"steel": 3, "fuel": 1, "water": 2}, {"Void": void, "burnup": burnup}
    expected = xsarchive.Store(make_state_library()).material(composition, temperature, state=state)
    material, flux = create_material(library, composition, temperature, state), np.eye(2)
    assert library.get_vector("get_total_xs", material) == pytest.approx(expected.total, rel=1e-12)
    assert library.compute_source(material, flux, moment=1) == pytest.approx(expected.scatter_source(flux, 1))
    assert library.compute_source(material, flux, FISSION) == pytest.approx(expected.fission_source(flux))
    library.functions.xsa_free_material(material)


def test_an_update_replaces_the_state(library):
    material, fuel = create_material(library, {"water": 1}, 0, {"void": 0}), pack_composition({"fuel": 1})
    state = pack_composition({"burnup": 25, "void": 0.1})
    library.call_function("update_material_at_state", material, *fuel, 500.0, *state, None)
    with pytest.raises(NativeError, match="fuel is tabulated over burnup, from 0 to 40"):
        library.call_function("update_material", material, *fuel, 500.0, None)
    assert library.compute_source(material, np.eye(2)) == pytest.approx(make_state(25, 0.1, 500).scatter[0])
    library.functions.xsa_free_material(material)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"burnup": 1}, "fuel is tabulated over void"),
        ({"burnup": 40.01, "void": 0}, "burnup = 40.01 lies outside"),
        ({"burnup": np.nan, "void": 0}, "burnup = nan lies outside"),
        ({"burnup": 1, "void": 0, "boron": 0}, "boron, which is not an axis"),
        ({"burnup": 1, "void": 0, "VOID": 0}, "lists VOID twice"),
    ],
)
def test_an_invalid_state_is_refused_by_name(library, state, message):
    with pytest.raises(NativeError, match=message) as failure:
        create_material(library, {"fuel": 1}, 300, state)
    assert failure.value.status == 2


def test_null_state_arrays_are_refused(library):
    count, names, coordinates = pack_composition({"void": 0})
    for state in ((count, None, coordinates), (count, names, None), (count, np.zeros(1), coordinates)):
        arguments = (*pack_composition({"water": 1}), 0.0, *state, None, ctypes.byref(ctypes.c_void_p()))
        with pytest.raises(NativeError, match="NULL"):
            library.call_function("create_material_at_state", library.archive, *arguments)


def test_axes_that_exceed_their_image_are_refused(directory, tmp_path):
    words = np.fromfile(directory / "archive.dji", np.int64)
    entry = words[ROOT_OFFSET // 8 + ImageRoot._fields.index("entries")] // 8
    axis = words[entry + ImageEntry._fields.index("axes")] // 8
    for index in (
        *(entry + ImageEntry._fields.index(name) for name in ("axis_count", "axes")),
        *range(axis, axis + 3),
    ):
        for value in (-1, words.nbytes, 2**62):
            damaged = words.copy()
            damaged[index] = value
            damaged[3] = zlib.crc32(damaged[4:])
            damaged.tofile(tmp_path / "damaged.dji")
            with pytest.raises(NativeError, match="tables of entry 0 are invalid"):
                NativeLibrary(directory, tmp_path / "damaged.dji")


def test_fortran_passes_a_state(directory, tmp_path):
    require_programs("gfortran")
    sources = [directory / "xsarchive.f90", write_file(tmp_path / "states.f90", FORTRAN_PROGRAM)]
    run_program(
        "gfortran", *sources, f"-L{directory}", f"-Wl,-rpath,{directory}", "-lxsarchive", cwd=tmp_path
    )
    total = np.array(run_program(tmp_path / "a.out", cwd=directory).split(), float)
    assert total == pytest.approx(make_state(25, 0.1, 500).total)
