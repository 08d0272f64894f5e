import numpy as np
import pytest

import xsarchive
from helpers.native import export_native
from helpers.shielded_libraries import make_columns, make_shielded_library
from tools.support.native_library import NativeLibrary
from tools.support.random_library import make_random_library

GROUP_COUNT = 23
TEMPERATURES = (300.0, 600.0, 900.0, 1200.0, 1201.0, 3000.0)  # both interpolation rules occur


@pytest.fixture(scope="session")
def store():
    """Shielded entries of orders 2 and 1, and "water", which has no table, temperature or reaction."""
    library = make_shielded_library(
        TEMPERATURES,
        fuel=make_columns(GROUP_COUNT, TEMPERATURES),
        clad=make_columns(GROUP_COUNT, np.multiply(TEMPERATURES, 30), order=1, fission=None),
    )
    water = make_random_library(groups=GROUP_COUNT).get_entry("water")
    return xsarchive.Store(
        library.with_entries([library.get_entry("fuel"), water, library.get_entry("clad")])
    )


@pytest.fixture(scope="session")
def exported_directory(store, tmp_path_factory):
    return export_native(store, tmp_path_factory.mktemp("native") / "exported")


@pytest.fixture
def native(exported_directory):
    library = NativeLibrary(exported_directory)
    yield library
    library.functions.xsa_close_archive(library.archive)
