"""Tables of cases, as spreadsheets save them."""

import tomllib
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.commands import SLAB
from xsarchive.studies.case_table import read_case_table
from xsarchive.studies.parameters import resolve_parameter
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_runtime.problem.problem import Problem

PROBLEM = Problem.from_dict(tomllib.loads(SLAB))
ENTRIES = {name: EntryInfo(name, (300.0, 1500.0), 0, False) for name in ("fuel", "water", "B10")}
HEADER = "fuel.temperature,water.density,water.B10"
SEMICOLON_HEADER = HEADER.replace(",", ";")


@pytest.fixture(scope="module")
def read_table(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "cases.csv"

    def write_and_read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_case_table(path, partial(resolve_parameter, problem=PROBLEM, entries=ENTRIES))
        return {name: column.tolist() for name, column in table.items()}

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER}\n600,0.75,0\n1200,1.025,1.5e-5\n",
        f"\ufeff{HEADER}\r\n600,.75,0\r\n1200,1.025,1.50E-05",
        f"{HEADER}\r600,0.75,0\r1200,1.025,1.5e-5\r",
        f"sep=;\n{SEMICOLON_HEADER}\n600;0,75;0\n1.200;1,025;1,5E-05\n",
        f"{SEMICOLON_HEADER}\n600;75 %;0\n1\u202f200,0;102,5 %;0,000015\n",
        f'{HEADER}\n600,"0,75",0\n1200,"1,025","1,5e-5"\n',
        f'{HEADER}\n600,0.75,0\n"1,200",1.025,1.5e\u221205\n',
        f"{HEADER}\n600,0.75,0\n1200,1.025,1.5e-5\n".replace(",", "\t"),
        f"Boron, by density;,,\n,,,\n,{HEADER},,\n,600,0.75,0,,\n,,,\n# hot\n,1200,1.025,1.5e-5,,\n",
        f"#,{HEADER},Remarks\n,[K],-,atoms/barn-cm\n#1,600,0.75,0,see 2\n# 2,1,1,1\n#3,1200,1.025,1.5e-5\n",
        f",{HEADER}\n0,600,0.75,0\n1,1200,1.025,1.5e-5\n",
        'Case, FUEL.Temperature [K], Water.Density, water.b10, Notes\nA, 600, 0.75, 0, "a, b"\n'
        "B, 1200, 1.025, 1.5e-5\n",
    ],
)
def test_every_dialect_gives_the_same_cases(read_table, content):
    assert read_table(content) == {
        "fuel.temperature": [600, 1200],
        "water.density": [0.75, 1.025],
        "water.B10": [0, 1.5e-5],
    }


def test_a_single_column_may_have_decimal_commas(read_table):
    assert read_table("fuel.width\n1,5\n2\n") == {"fuel.width": [1.5, 2]}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (f"{SEMICOLON_HEADER}\n600;1;0\n1.200;1;0\n", "line 3: fuel.temperature is '1.200'.*1.2 or 1200"),
        (f'{HEADER}\n"1,200",1,0\n', "line 2: fuel.temperature is '1,200'.*1.2 or 1200"),
        (f"{SEMICOLON_HEADER}\n600;0,75;0\n600;0.5;0\n", "line 3.*'0,75' on line 2 has another decimal"),
        (f"{HEADER}\n600,0,75,0\n", "line 2: '0' is in column 4, which has no name"),
        (f"{HEADER}\n600,,0\n", "line 2: water.density is '', not a number"),
        (f"{HEADER}\n600,1\n", "line 2: water.B10 is '', not a number"),
        (f"{HEADER}\n600,nan,0\n", "line 2: water.density is 'nan'"),
        (f"{HEADER}\n#N/A,1,0\n", "line 2: fuel.temperature is '#N/A'"),
        (f"{HEADER}\nC,-,-\n300,1,0\n", "line 2: fuel.temperature is 'C'"),
        (f"{HEADER}\n600,1,5%\n", "line 2: water.B10 is '5%'"),
        (f"{HEADER}\n600,1,0\n600,-1,0\n", "line 3: water.density must be"),
        (f"case,{HEADER}\n1,600,1,0\nTotal,600,1,0\n", "line 3: 'Total' marks a summary"),
        ("fuel.temperature (°C)\n300\n", "line 1: fuel.temperature has the units 'K', not '°C'"),
        ("fuel.width,water.densty\n1,1\n", "line 1: cannot vary 'water.densty'"),
        ("fuel.width,FUEL.WIDTH\n1,1\n", "two columns are named fuel.width"),
        ("core.width\n1\n", "no row is a header.*line 1: cannot vary 'core.width'"),
        (f"{HEADER}\n", "no case below the header"),
        ("", "the file is empty"),
        (HEADER.encode("utf-16"), "save it as CSV UTF-8"),
    ],
)
def test_an_invalid_or_ambiguous_table_is_refused_with_its_cause(read_table, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_table(content)


@given(
    st.lists(st.floats(0, 1e9), min_size=1, max_size=5), st.sampled_from([".", ","]), st.sampled_from(";\t")
)
def test_numbers_are_read_exactly_or_refused_as_ambiguous(read_table, values, mark, separator):
    rows = "".join(f"1{separator}{value!r}\n".replace(".", mark) for value in values)
    try:
        assert read_table(f"fuel.width{separator}water.B10\n{rows}")["water.B10"] == values
    except InputError as error:
        assert "may mean" in str(error)
