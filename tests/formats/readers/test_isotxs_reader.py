import numpy as np
import pytest

from tools.support.library_files import (
    CAPTURE,
    CHI,
    EDGES,
    ELASTIC,
    FISSION,
    N2N,
    NUCLIDE,
    SCATTER,
    TOTAL,
    build_isotxs_file,
    write_file,
)
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library


@pytest.fixture
def read_isotxs(tmp_path):
    return lambda content, **options: read_library(write_file(tmp_path / "ISOTXS", content), **options)


def make_nuclide_without(key):
    return {name: value for name, value in NUCLIDE.items() if name != key}


@pytest.mark.parametrize("marker_format", ["<i", ">i", "<q", ">q", "text"])
@pytest.mark.parametrize("sub_block_count", [1, 2, 3, 4])
@pytest.mark.parametrize("ordering", ["standard", "njoy"])
def test_every_layout_gives_the_same_data(read_isotxs, ordering, sub_block_count, marker_format):
    library = read_isotxs(
        build_isotxs_file([NUCLIDE, NUCLIDE | {"name": "other"}], ordering, sub_block_count, marker_format)
    )
    assert library.edges == pytest.approx(EDGES)
    for name in ("U 235", "other"):
        data = library.read(name)
        np.testing.assert_array_equal(data.total, TOTAL)
        np.testing.assert_array_equal(data.scatter, SCATTER)
        np.testing.assert_array_equal(data.get_fission_matrix(), np.outer(2.5 * FISSION, CHI))
        np.testing.assert_array_equal(data.extras["absorption"], CAPTURE + FISSION)


@pytest.mark.parametrize("nuclide", [NUCLIDE, make_nuclide_without("n2n")])
@pytest.mark.parametrize(
    "blocks",
    [
        {100: ELASTIC, 300: N2N / 2},
        {100: ELASTIC[:1], 101: ELASTIC[1:], 300: N2N},
        {0: SCATTER, 100: ELASTIC, 300: N2N},
        {0: SCATTER[:1], 100: ELASTIC},
    ],
)
def test_each_neutron_is_counted_once(read_isotxs, nuclide, blocks):
    np.testing.assert_array_equal(
        read_isotxs(build_isotxs_file([nuclide | {"blocks": blocks}])).read("U 235").scatter, SCATTER
    )


def test_upscatter_and_the_file_wide_spectrum(read_isotxs):
    scatter = SCATTER[:1] + np.array([[0] * 4, [0] * 4, [0] * 4, [0, 0.5, 1, -1.5]])
    data = read_isotxs(
        build_isotxs_file([make_nuclide_without("chi") | {"blocks": {0: scatter}}], file_chi=CHI[::-1])
    ).read("U 235")
    np.testing.assert_array_equal(data.scatter, scatter)
    np.testing.assert_array_equal(data.chi, CHI[::-1])


def test_ambiguous_ordering_requires_the_option(read_isotxs):
    content = build_isotxs_file([NUCLIDE | {"total": 100 * TOTAL}], "njoy")
    with pytest.raises(InputError, match="--isotxs-ordering"):
        read_isotxs(content)
    library = read_isotxs(content, isotxs_ordering="njoy")
    np.testing.assert_array_equal(library.read("U 235").scatter, SCATTER)
    assert any("miss the total" in note for note in library.notes)


def test_duplicate_names_are_numbered_in_file_order(read_isotxs):
    names = ["A", "A", "A_2", "A"]
    library = read_isotxs(
        build_isotxs_file(
            [NUCLIDE | {"name": name, "temperature": 300 + index} for index, name in enumerate(names)]
        )
    )
    assert {name: info.temperatures[0] for name, info in library.entries.items()} == {
        "A": 300,
        "A_3": 301,
        "A_2": 302,
        "A_4": 303,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_isotxs_file([make_nuclide_without("chi")]), "neither it nor the file has a fission spectrum"),
        (build_isotxs_file([NUCLIDE | {"chi": 2 * CHI}]), "sums to 2"),
        (build_isotxs_file([NUCLIDE | {"blocks": {100: ELASTIC, 300: 0.7 * N2N}}]), "neither reactions"),
        (
            build_isotxs_file([NUCLIDE | {"total": TOTAL * [1, np.nan, 1, 1]}]),
            "total is not a number in group 2",
        ),
        (build_isotxs_file([NUCLIDE])[:-3], "truncated"),
        (build_isotxs_file([NUCLIDE])[:-1] + b"\1", "byte counts differ"),
        (build_isotxs_file([NUCLIDE], marker_format="text").rsplit(b"\n", 2)[0], "unexpected end of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_are_rejected(read_isotxs, content, message):
    with pytest.raises(InputError, match=message):
        read_isotxs(content)
