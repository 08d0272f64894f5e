"""The ISOXML reader, on generated files and on other projects' files."""

import json
import tracemalloc

import numpy as np
import pytest

from helpers.support import get_shared_path
from tools.support import state_files as files
from tools.support.library_files import write_file
from xsarchive_formats.data.states import compute_state_weights
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library

AXES = {"Tfuel": [900, 300], "Rod": [0, 1, 2]}
REACTIONS = files.build_isoxml_reactions()
SAMPLE = files.build_isoxml_file(
    AXES, [files.build_isoxml_block(files.build_isoxml_reactions(1 + i, i % 2 == 0)) for i in range(6)]
)


def read_text(tmp_path, text, encoding="utf-8"):
    return read_library(write_file(tmp_path / "library.xml", text.encode(encoding)))


def read_blocks(tmp_path, *blocks, librarywise=""):
    return read_text(tmp_path, files.build_isoxml_file({"x": [1]}, ["".join(blocks)], librarywise))


def omit_reactions(*tags):
    return {tag: element for tag, element in REACTIONS.items() if tag not in tags}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SAMPLE, "utf-8"),
        (SAMPLE.replace("\n", "\r\n").replace(" ", "\t"), "utf-8-sig"),
        (
            '<?xml version="1.0" encoding="latin1"?><!-- é -->'
            + SAMPLE.replace("<Total>", "<Total><!-- é -->"),
            "latin1",
        ),
        (SAMPLE.replace("<ISOXML>", "").replace("</ISOXML>", "").replace(' L="1"', ""), "utf-8"),
    ],
    ids=["plain", "windows", "latin1", "no-root-or-order"],
)
def test_dense_and_banded_tables_are_arranged_on_ascending_axes(tmp_path, text, encoding):
    library = read_text(tmp_path, text, encoding)
    assert library.entries["7"].axes == (("Tfuel", (300, 900)), ("Rod", (0, 1, 2)))
    for state, scale in enumerate([4, 5, 6, 1, 2, 3]):
        data = library.read("7", state)
        assert data.scatter == pytest.approx(files.SCATTER)
        assert data.get_fission_matrix() == pytest.approx(scale * np.outer(files.NU_FISSION, files.CHI))
        assert data.extras["delayed_nu_fission"] == pytest.approx(
            scale * np.outer(files.BETA, files.NU_FISSION)
        )
        assert data.extras["kappa_fission"] == pytest.approx(scale * files.NU_FISSION / 2.5 * 2e8)
        assert data.extras["inverse_velocity"] == pytest.approx([1e-7, 2.5e-6])


def test_a_profile_gives_the_incoming_groups_of_each_outgoing_group(tmp_path):
    scattering = "<Scattering><Profile>1 1 1 2 2 2 0 0</Profile><Value>1 2 3 4</Value></Scattering>"
    library = read_blocks(tmp_path, files.build_isoxml_block(REACTIONS | {"Scattering": scattering}))
    assert library.read("7").scatter.tolist() == [[[1, 2], [0, 3]], [[0, 0], [4, 0]]]


def test_the_total_is_removal_plus_self_scattering_if_absent(tmp_path):
    block = files.build_isoxml_block(REACTIONS | {"Total": "<Removal>0.04 0.15</Removal>"})
    assert read_blocks(tmp_path, block).read("7").total == pytest.approx(files.TOTAL)


def test_several_isotopes_share_only_data_that_does_not_scale_with_density(tmp_path):
    isotopes = [files.build_isoxml_block(omit_reactions("DNPlambda"), name=name) for name in "ab"]
    shared = {"DNPlambda": REACTIONS["DNPlambda"], "Transport": "<Transport>1 1</Transport>"}
    library = read_blocks(tmp_path, *isotopes, librarywise=files.build_isoxml_block(shared, "Librarywise"))
    assert list(library.entries) == ["7/a", "7/b"]
    assert library.read("7/b").extras["decay_rate"] == pytest.approx(files.DECAY)
    assert "transport" not in library.read("7/b").extras
    with pytest.raises(InputError, match="both Tablewise and its several isotopes"):
        read_blocks(tmp_path, *isotopes, files.build_isoxml_block(REACTIONS, "Tablewise"))


@pytest.mark.parametrize("isotope_count", [0, 1, 2])
def test_tablewise_data_is_the_entry_if_no_isotope_has_transport_data(tmp_path, isotope_count):
    isotopes = [
        files.build_isoxml_block({"N2N": "<N2N>1 0</N2N>"}, name=name) for name in "ab"[:isotope_count]
    ]
    library = read_blocks(tmp_path, *isotopes, files.build_isoxml_block(REACTIONS, "Tablewise"))
    assert list(library.entries) == ["7"]
    assert library.read("7").scatter == pytest.approx(files.SCATTER)


def test_a_state_without_fission_gets_zeros(tmp_path):
    tables = [files.build_isoxml_block(omit_reactions("nuFission")), files.build_isoxml_block(REACTIONS)]
    library = read_text(tmp_path, files.build_isoxml_file({"Temperature": [300, 600]}, tables))
    assert library.entries["7"].temperatures == (300, 600)
    assert [library.read("7", state).nu_fission[1] for state in (0, 1)] == [0, 0.2]


def test_missing_physics_is_a_defect(tmp_path):
    reactions = omit_reactions("Scattering") | {"nuFission": "<Fission>1 1</Fission>"}
    record = read_blocks(tmp_path, files.build_isoxml_block(reactions)).entries["7"].record
    assert [defect.code for defect in record.defects] == ["no-scattering", "no-nu-fission"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "<ISOXML>",
            '<!DOCTYPE ISOXML [<!ENTITY a "1">]><ISOXML>',
            "entities and external references are refused",
        ),
        ("<ISOXML>", '<!DOCTYPE ISOXML SYSTEM "library.dtd"><ISOXML>', "entities and external references"),
        ("<Total>", "<Total>&a;", "undefined entity"),
        ("<Total>", '<xi:include href="total.xml"/><Total>', "external reference"),
        ("<Total>", "<a>" * 40, "nesting depth"),
        ("<Total>", "<Total>1 ", "Tfuel = 900, Rod = 0: Total has 3 values, expected 2"),
        ("<Total>5.", "<Total>5,", "Total has an invalid number"),
        ("<Total>", "<Total>1 1</Total><Total>", "Total is given twice"),
        ('gridIndex="1 1"', 'gridIndex="0 1"', "gridIndex '0 1' is outside the grid"),
        ('gridIndex="1 1"', 'gridIndex="1 2"', "Tfuel = 900, Rod = 1 is given twice"),
        ("<Rod>", "<Rod>-1 ", "6 tables for a grid of 8 points"),
        ("<Profile>1 2", "<Profile>1 3", "Profile has a range"),
        ("<Profile>1 2", "<Profile>2 2", "Value has 8 values, expected 7"),
        ('L="1"', 'L="2"', "Profile has 8 values, expected 6 x 2"),
        ('L="1"', 'L="99"', "Legendre order is 99"),
        ("<Scattering>", '<Scattering index="gpl">', "index='gpl'"),
        ("<FissionSpectrum>9", "<FissionSpectrum>5", "FissionSpectrum sums to 0.6"),
        ('NGroup="2"', 'NGroup="2000000"', "number of groups"),
    ],
)
def test_invalid_files_are_refused_with_the_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, SAMPLE.replace(old, new, 1))


def test_every_truncated_file_is_refused(tmp_path):
    for length in range(0, len(SAMPLE) - 1, 23):
        with pytest.raises(InputError):
            read_text(tmp_path, SAMPLE[:length])


@pytest.mark.slow
def test_a_large_file_is_not_loaded_into_memory(tmp_path):
    block = files.build_isoxml_block(REACTIONS | {"Flux": f"<Flux>{' ' * 100_000}1 1</Flux>"})
    path = write_file(tmp_path / "large.xml", files.build_isoxml_file({"x": range(300)}, [block] * 300))
    tracemalloc.start()
    try:
        read_library(path).read("7", 299)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "fast_reactor_33g.xml",
        "molten_salt_441.xml.gz",
        "pulse_reactor_494.xml.gz",
        "space_reactor_16g.xml.gz",
    ],
)
def test_samples_match_an_independent_reader(name):
    expected = json.loads(get_shared_path("states/expected.json").read_text())[name]
    library = read_library(get_shared_path(f"states/{name}"))
    assert len(library.entries) == expected["entries"]
    assert {info.state_count for info in library.entries.values()} == {expected["states"]}
    for sample in expected["samples"]:
        info = library.entries[sample["entry"]]
        ((index, _),) = compute_state_weights(info, None, sample["state"])
        assert (info.get_coordinates(index), info.order) == (sample["state"], sample["legendre_order"])
        data = library.read(info.name, index)
        actual = [data.total.sum(), data.scatter[0].sum(), data.scatter[0, 0, 1], data.get_production().sum()]
        keys = ("total_sum", "p0_sum", "p0_from_1_to_2", "nu_fission_sum")
        assert actual == pytest.approx([sample.get(key, 0) for key in keys], rel=1e-8)
