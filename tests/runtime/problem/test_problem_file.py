import pytest

from xsarchive_formats.errors import InputError
from xsarchive_runtime.problem.geometry_1d import Geometry, Region
from xsarchive_runtime.problem.problem import Mixture, Problem, Settings

CLEAN = """[materials.fuel]
temperature = 296
composition = { Pu241 = 0.03, Pu240 = 0.005 }

[geometry]
kind = "slab"
left = "vacuum"
right = "reflective"
regions = [{ material = "fuel", width = 1.5, cells = 150 }]

[solver]
angles = 8
"""
EXPECTED = Problem(
    {"fuel": Mixture({"Pu241": 0.03, "Pu240": 0.005}, 296)},
    Geometry("slab", "vacuum", "reflective", (Region("fuel", 1.5, 150),)),
    Settings(angles=8),
)


def write_and_parse(tmp_path, text, encoding="utf-8"):
    (tmp_path / "problem.toml").write_bytes(text.encode(encoding))
    return Problem.from_file(tmp_path / "problem.toml")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.replace("\n", "  \n\n\t"),
        CLEAN.replace('"vacuum"', '" Vacuum "').replace("slab", "SLAB").replace("[geometry]", "[Geometry]"),
        CLEAN + 'self_shielding = "Geometry"\nspatial_scheme = "AUTO"\n',
        CLEAN.replace("width", "Width").replace("150", "1.5e2").replace("0.03", "3E-2"),
    ],
)
def test_encoding_whitespace_and_case_variants_parse_identically(tmp_path, text):
    assert write_and_parse(tmp_path, text) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5", "-1.5", "regions: item 1: width must be a number above 0, not -1.5"),
        ("1.5", "nan", "width must be a number"),
        ("1.5", '"1,5"', "width must be a number"),
        ("0.03", "true", "density of Pu241"),
        ("150", "150.5", "cells must be a whole number"),
        ("150", "10_000_000_000", "above the limit"),
        ("width", "widht", "unknown key 'widht'; did you mean width"),
        ("width = 1.5,", "width = 1.5, WIDTH = 2,", "given twice"),
        ("width = 1.5,", "", "width is missing"),
        ("angles = 8", "angles = 7", "must be even"),
        ("angles = 8", "angles = 100000", "above the limit"),
        ('"vacuum"', '"white"', "left must be one of vacuum, reflective"),
        ("slab", "sphere", "centre of a sphere"),
        ('material = "fuel"', 'material = "Fuel"', "'Fuel', which is not defined"),
        ('kind = "slab"', "inflow = { right = 1.0 }", "needs a vacuum side"),
        ("[materials.fuel]", "My first slab\n[materials.fuel]", "line 1"),
        ("0.03", ".03", "line 3"),
        ("angles = 8", "angles =\u00a08", r"line 12.*angles =\\xa08"),
    ],
)
def test_invalid_values_raise_with_the_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        write_and_parse(tmp_path, CLEAN.replace(old, new))


def test_utf16_is_rejected(tmp_path):
    with pytest.raises(InputError, match="save it as UTF-8"):
        write_and_parse(tmp_path, CLEAN, "utf-16")


def test_problem_round_trips_through_a_dict():
    assert Problem.from_dict(EXPECTED.to_dict()) == EXPECTED
