"""Reading a CSV table of cases, as spreadsheets save it.

The header is the first row that names a parameter; it also determines the separator. The decimal mark is the
one, of point and comma, with which every cell is a number. A cell whose value is then ambiguous is an error.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xsarchive.studies.design import MAX_CASES
from xsarchive.studies.parameters import Parameter
from xsarchive_formats import limits
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.validation import prefix_errors

_MAX_FILE_BYTES = 64 << 20
_MAX_TITLE_ROWS = 50
_SEPARATORS = ";\t|,"  # the comma is last, so that a single column may have decimal commas
_ANNOTATION_HEADER = re.compile(r"#.*|(case|name|label|id|index|description|note|comment)s?", re.IGNORECASE)
# Matches a row whose cells are joined by NUL. "#" as a header, "#1" and "#N/A" are not comments.
_COMMENT = re.compile(r"#+(\s|$)|#[^\0]*[a-z][^\0]*$")
_NUMBER_START = re.compile(r"\W*\d")
_SUMMARY_LABEL = re.compile(r"(grand |sub-?)?(totals?|sum|average|mean):?", re.IGNORECASE)
_HEADER_WITH_UNITS = re.compile(r"(.+?)\s*[(\[]([^()\[\]]*)[)\]]")
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '][0-9]{{3}})+)"
        rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:[eE][+-]?[0-9]{1,3})?"
    )
    for mark, grouping in (".,", ",.")
}

ParameterResolver = Callable[[str], Parameter]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_case_table(path: PathLike, resolve_parameter: ParameterResolver) -> dict[str, np.ndarray]:
    """Read a UTF-8 table with a column for each parameter and a row for each case.

    Parameters
    ----------
    path : path
        The CSV file.
    resolve_parameter : callable
        Returns the parameter of a name, or raises `InputError`.

    Returns
    -------
    dict of str to ndarray
        The values of each parameter by name, of shape (cases,), in the order of the file.

    Raises
    ------
    InputError
        If a column or a cell is invalid or ambiguous. The message gives the line.
    """
    with prefix_errors(path):
        with Path(path).open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        limits.check_limit("the size in bytes", len(content), _MAX_FILE_BYTES)
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError("it is not UTF-8 text: save it as CSV UTF-8") from None
        separator, header = _find_header(text, resolve_parameter)
        body = (row for row in _iterate_rows(text, separator) if row.line > header.line)
        rows = [row for row in islice(body, MAX_CASES + 1) if row.cells != header.cells]
        limits.check_limit("the number of cases", len(rows), MAX_CASES)
        with prefix_errors(f"line {header.line}"):
            columns = _resolve_columns(header.cells, rows, resolve_parameter)
        parameters = list(columns.values())
        rows = [_select_cells(row, header, columns) for row in rows]
        if rows and _is_units_row(rows[0], parameters):
            del rows[0]
        if not rows:
            raise InputError(f"there is no case below the header on line {header.line}")
        values = _parse_cells(rows, parameters, separator)
        return {parameter.name: column for parameter, column in zip(parameters, values.T, strict=True)}


def _iterate_rows(text: str, separator: str) -> Iterator[_Row]:
    """Yield the rows that are neither empty nor comments, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for raw_cells in reader:
            cells = [cell.strip().lstrip("\ufeff") for cell in raw_cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not _COMMENT.match("\0".join(cells)):
                yield _Row(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None


def _find_header(text: str, resolve_parameter: ParameterResolver) -> tuple[str, _Row]:
    """Return the separator and the first row that names a parameter."""
    headers, rejected = [], []
    for separator in _SEPARATORS:
        for row in islice(_iterate_rows(text, separator), _MAX_TITLE_ROWS):
            parameter_count = 0
            for cell in filter(None, row.cells[:1000]):
                try:
                    _resolve_header_cell(cell, resolve_parameter)
                    parameter_count += 1
                except InputError as error:
                    rejected.append((row.line, len(cell), str(error)))
            if parameter_count:
                headers.append((separator, row, parameter_count))
                break
    if not headers:
        cause = "line {0}: {2}".format(*min(rejected)) if rejected else "the file is empty"
        raise InputError(f"no row is a header of parameter names; {cause}")
    return min(headers, key=lambda header: (header[1].line, -header[2]))[:2]


def _resolve_header_cell(cell: str, resolve_parameter: ParameterResolver) -> tuple[Parameter, str]:
    """Return the parameter that `cell` names, and the units that follow the name in brackets, if any."""
    try:
        return resolve_parameter(cell), ""
    except InputError:
        if not (match := _HEADER_WITH_UNITS.fullmatch(cell)):
            raise
        return resolve_parameter(match[1]), match[2].strip()


def _resolve_columns(
    cells: Sequence[str], rows: Sequence[_Row], resolve_parameter: ParameterResolver
) -> dict[int, Parameter]:
    """Return the parameters by column index. Annotations, and other columns without numbers, are omitted."""
    columns: dict[int, Parameter] = {}
    for index, cell in enumerate(cells):
        if cell and not _ANNOTATION_HEADER.fullmatch(cell):
            try:
                parameter, units = _resolve_header_cell(cell, resolve_parameter)
            except InputError as error:
                if not any(
                    _NUMBER_START.match(text) for row in rows for text in row.cells[index : index + 1]
                ):
                    continue
                raise InputError(f"{error}. To ignore column {index + 1}, name it 'notes'") from None
            if units and parameter.units and units.casefold() != parameter.units.casefold():
                raise InputError(f"{parameter.name} has the units '{parameter.units}', not '{units}'")
            if parameter.name in (other.name for other in columns.values()):
                raise InputError(f"two columns are named {parameter.name}")
            columns[index] = parameter
    return columns


def _select_cells(row: _Row, header: _Row, columns: dict[int, Parameter]) -> _Row:
    """Return the cells of `row` that are in `columns`."""
    for index, cell in enumerate(row.cells):
        if index and cell and not any(header.cells[index : index + 1]):
            raise InputError(
                f"line {row.line}: {cell!r:.60} is in column {index + 1}, which has no name. "
                "A number that contains the separator needs quotes"
            )
        if _SUMMARY_LABEL.fullmatch(cell):
            raise InputError(f"line {row.line}: {cell!r} marks a summary, not a case: delete that row")
    return _Row(row.line, [row.cells[index] if index < len(row.cells) else "" for index in columns])


def _is_units_row(row: _Row, parameters: Sequence[Parameter]) -> bool:
    """Return whether `row` states the units of some of `parameters`, and nothing else."""
    stated = [
        (cell.strip("()[]- "), parameter) for cell, parameter in zip(row.cells, parameters, strict=True)
    ]
    return any(row.cells) and all(units in ("", parameter.units) for units, parameter in stated)


def _parse_number(cell: str, parameter: Parameter) -> dict[str, float]:
    """Return the value of `cell` with each decimal mark for which it is a number."""
    text = re.sub(r"\s", " ", cell).replace("\u2212", "-").replace("\u2019", "'").removeprefix("'")
    text = re.sub("[\uff01-\uff5e]", lambda match: unicodedata.normalize("NFKC", match[0]), text)
    exponent = 0
    if text.endswith("%") and parameter.is_ratio:
        text, exponent = text[:-1].rstrip(), -2
    return {
        mark: float(Decimal(re.sub(rf"[^0-9eE+{mark}-]", "", text).replace(",", ".")).scaleb(exponent))
        for mark, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(text)
    }


def _parse_cells(rows: Sequence[_Row], parameters: Sequence[Parameter], separator: str) -> np.ndarray:
    """Return the numbers of `rows`, of shape (cases, parameters)."""
    has_comma = any("," in cell for row in rows for cell in row.cells)
    marks = ".," if has_comma or separator != "," else "."
    values = {mark: np.empty((len(rows), len(parameters))) for mark in marks}
    mark_evidence = ""
    for case, (line, cells) in enumerate(rows):
        for column, (cell, parameter) in enumerate(zip(cells, parameters, strict=True)):
            readings = _parse_number(cell, parameter)
            if not readings.keys() & values.keys():
                cause = f"but {mark_evidence} has another decimal mark" if readings else "not a number"
                raise InputError(f"line {line}: {parameter.name} is {cell!r:.60}, {cause}")
            if not readings.keys() >= values.keys():
                values = {mark: values[mark] for mark in readings}
                mark_evidence = f"{cell!r} on line {line}"
            for mark, array in values.items():
                array[case, column] = readings[mark]
    first, *others = values.values()
    if others and (differs := first != others[0]).any():
        case, column = np.argwhere(differs)[0]
        low, high = sorted((first[case, column], others[0][case, column]), key=abs)
        raise InputError(
            f"line {rows[case].line}: {parameters[column].name} is {rows[case].cells[column]!r}, which may "
            f"mean {low:g} or {high:g}. Write it as {low:.4f} or {high:.0f}"
        )
    for parameter, numbers in zip(parameters, first.T, strict=True):
        for case in (int(numbers.argmin()), int(numbers.argmax())):
            with prefix_errors(f"line {rows[case].line}"):
                parameter.check_value(float(numbers[case]))
    return first
