"""Syntax of OpenSn and Chi-Tech files: headers, and blocks of indexed values."""

import io
import re
from dataclasses import dataclass

import numpy as np

from xsarchive_formats.errors import InputError

_HEADERS = ("NUM_GROUPS", "NUM_MOMENTS", "NUM_PRECURSORS")
# The keywords that may start a data line, by block name.
KEYWORDS = {
    "TRANSFER_MOMENTS": ("M_GFROM_GTO_VAL", "M_GPRIME_G_VAL"),
    "PRODUCTION_MATRIX": ("GPRIME_G_VAL", "G_GPRIME_VAL"),
    "CHI_DELAYED": ("G_PRECURSOR_VAL", "G_PRECURSORJ_VAL"),
}
# Chi-Tech's older names of the blocks.
_LEGACY_NAMES = {
    "PRECURSOR_LAMBDA": "PRECURSOR_DECAY_CONSTANTS",
    "PRECURSOR_YIELD": "PRECURSOR_FRACTIONAL_YIELDS",
    "PRECURSOR_GAMMA": "PRECURSOR_FRACTIONAL_YIELDS",
}
# Chi-Tech allows unmarked comments in a matrix block. A line that ends in two numbers is never one.
_PROSE_LINE = re.compile(r"^[ \t]*+(?!.*_VAL|.*\d[ \t]+[-+.\d][-+.,\dED]*[ \t]*$)[^-+.\d\s].*", re.MULTILINE)
_MARKER = re.compile(r"_(BEGIN|END)\b")
_DATA_LINE = re.compile(r"(\w+_VAL\b.*|[-+.\d][-+.,\dED\s]*\s[-+.,\dED]+)")


@dataclass(frozen=True)
class OpenSnBlock:
    """The text between NAME_BEGIN and NAME_END. `first_line` is the line number of NAME_BEGIN."""

    name: str
    first_line: int
    body: str

    def to_dense(self, *shape: int) -> np.ndarray:
        """Return an array of `shape` with the block's values at their indices, and zero elsewhere."""
        indices, values = self._parse_table(len(shape))
        for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
            if len(invalid_rows := np.flatnonzero((index < 0) | (index >= size))):
                cause = f"index {axis + 1} must be from 0 to {size - 1}, according to the NUM_ lines"
                raise self._make_row_error(invalid_rows[0], cause)
        flat = np.ravel_multi_index(indices, shape)
        order = np.argsort(flat, kind="stable")
        if len(conflicts := order[1:][(np.diff(flat[order]) == 0) & (np.diff(values[order]) != 0)]):
            raise self._make_row_error(conflicts[0], "an earlier line has the same indices and another value")
        array = np.zeros(shape)
        array.ravel()[flat] = values
        return array

    def read_edges(self) -> np.ndarray:
        """Return the group edges, from OpenSn's one edge per line or Chi-Tech's `group high low`."""
        lines = self._get_numbered_lines()
        if not lines or len(lines[0][1].split()) != 3:
            return self._parse_table(0)[1]
        try:
            table = np.sort(
                _load_table(self.body, np.dtype([("group", "i8"), ("bounds", "f8", 2)])), order="group"
            )
        except ValueError:
            raise InputError(f"expected `group high low` on each line of {self.name}") from None
        low, high = np.sort(table["bounds"], axis=1).T
        if not np.allclose(high[1:], low[:-1], rtol=1e-4, atol=0):
            raise InputError(f"the groups of {self.name} are not adjacent, with the highest first")
        return np.append(high, low[-1])

    def remove_prose(self) -> "OpenSnBlock":
        """Return the block without the unmarked comments that Chi-Tech allows among its transfer lines."""
        is_chi_tech = self.name == "TRANSFER_MOMENTS" and "M_GPRIME_G_VAL" in self.body
        if not is_chi_tech or self.body.count("_VAL") == len(self._get_numbered_lines()):
            return self
        return OpenSnBlock(self.name, self.first_line, _PROSE_LINE.sub("", self.body))

    def _parse_table(self, axis_count: int) -> tuple[list[np.ndarray], np.ndarray]:
        keywords = KEYWORDS.get(self.name, ())
        columns = [("word", "S20")] * bool(keywords) + [(f"index{axis}", "i8") for axis in range(axis_count)]
        dtype = np.dtype([*columns, ("value", "f8")])
        try:
            table = _load_table(self.body, dtype)
        except ValueError:
            layout = " ".join([*keywords[:1], *["index"] * axis_count, "value"])
            cause = f"expected `{layout}`, with integer indices and a value such as 1.5e-3"
            raise self._make_row_error(self._find_first_invalid_row(dtype), cause) from None
        if keywords and len(
            invalid_rows := np.flatnonzero(~np.isin(table["word"], np.array(keywords, "S20")))
        ):
            raise self._make_row_error(invalid_rows[0], f"expected it to start with {keywords[0]}")
        if len(invalid_rows := np.flatnonzero(~np.isfinite(table["value"]))):
            raise self._make_row_error(invalid_rows[0], "its value is not finite")
        return [table[f"index{axis}"] for axis in range(axis_count)], table["value"].copy()

    def _get_numbered_lines(self) -> list[tuple[int, str]]:
        numbered = enumerate(self.body.split("\n"), self.first_line)
        return [(line_number, line.strip()) for line_number, line in numbered if line.strip()]

    def _find_first_invalid_row(self, dtype: np.dtype) -> int:
        lines = [line for _, line in self._get_numbered_lines()]
        low, high = 0, len(lines)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                _load_table("\n".join(lines[low:middle]), dtype)
                low = middle
            except ValueError:
                high = middle
        return low

    def _make_row_error(self, row: int, cause: str) -> InputError:
        line_number, line = self._get_numbered_lines()[row]
        return InputError(f"line {line_number}, in {self.name}, reads {line[:80]!r}: {cause}")


def _load_table(body: str, dtype: np.dtype) -> np.ndarray:
    if not body.strip():
        return np.empty(0, dtype)
    # No keyword has a D, so any D is a Fortran exponent.
    return np.loadtxt(io.StringIO(body.replace("D", "E")), dtype, comments=None, ndmin=1)


def parse_blocks(text: str) -> tuple[dict[str, int], dict[str, OpenSnBlock], list[int]]:
    """Split a file into its headers and blocks.

    Parameters
    ----------
    text : str
        The contents of the file, with LF line endings.

    Returns
    -------
    headers : dict[str, int]
        The NUM_ headers.
    blocks : dict[str, OpenSnBlock]
        The blocks by upper-case name.
    ignored_lines : list[int]
        Line numbers of the free text outside the blocks.
    """
    text = re.sub("#.*", "", text).upper()
    headers: dict[str, int] = {}
    blocks: dict[str, OpenSnBlock] = {}
    ignored_lines: list[int] = []
    open_block = None
    position, line = 0, 1  # start of the unconsumed text
    search_start = 0
    while marker := _MARKER.search(text, search_start):
        start = text.rfind("\n", 0, marker.start()) + 1
        search_start = end if (end := text.find("\n", marker.end())) >= 0 else len(text)
        tokens = text[start:search_start].split()
        if len(tokens) > 1 and not tokens[0].endswith(("_BEGIN", "_END")):
            continue  # free text that mentions a block, or invalid data that its block will reject
        name, _, marker_type = tokens[0].rpartition("_")
        preceding_text, marker_line = text[position:start], line + text.count("\n", position, start)
        if len(tokens) > 1 or marker_type not in ("BEGIN", "END"):
            raise InputError(
                f"line {marker_line}: {tokens[0][:80]!r} must be a block's name alone on its line"
            )
        if open_block is None and marker_type == "BEGIN":
            _parse_outside_blocks(preceding_text, line, headers, ignored_lines)
            open_block = name
        elif open_block == name and marker_type == "END":
            _add_block(blocks, OpenSnBlock(_LEGACY_NAMES.get(name, name), line, preceding_text))
            open_block = None
        elif open_block is not None:
            raise InputError(f"line {marker_line}: expected {open_block}_END, found {tokens[0]}")
        else:
            raise InputError(f"line {marker_line}: {tokens[0]} has no {name}_BEGIN")
        position, line = search_start, marker_line
    remainder = text[position:]
    if open_block is None:
        _parse_outside_blocks(remainder, line, headers, ignored_lines)
    elif (
        open_block == "PRODUCTION_MATRIX"
        and remainder.count("_VAL") == headers.get("NUM_GROUPS", 0) ** 2
        and remainder.rstrip(" \t").endswith("\n")
    ):
        # OpenSn's exporter writes every element of this last block, and omits its end marker.
        _add_block(blocks, OpenSnBlock(open_block, line, remainder))
    else:
        raise InputError(f"it is truncated: it ends before {open_block}_END")
    return headers, blocks, ignored_lines


def _add_block(blocks: dict[str, OpenSnBlock], block: OpenSnBlock) -> None:
    block = block.remove_prose()
    earlier = blocks.setdefault(block.name, block)
    if earlier is not block and earlier.body.split() != block.body.split():
        raise InputError(f"line {block.first_line}: {block.name} is given twice, with different contents")


def _parse_outside_blocks(
    text: str, first_line: int, headers: dict[str, int], ignored_lines: list[int]
) -> None:
    for line_number, line in enumerate(text.split("\n"), first_line):
        tokens = line.split()
        if not tokens:
            continue
        if tokens[0].startswith("NUM_"):
            name = tokens[0]
            if (
                name not in _HEADERS
                or not re.fullmatch(r"\+?[0-9]{1,9}", " ".join(tokens[1:]))
                or headers.setdefault(name, int(tokens[1])) != int(tokens[1])
            ):
                raise InputError(
                    f"line {line_number} reads {line.strip()[:80]!r}: "
                    f"expected one of {', '.join(_HEADERS)}, each with one integer value"
                )
        elif _DATA_LINE.fullmatch(" ".join(tokens[:5])[:200]):
            raise InputError(f"line {line_number} reads {line.strip()[:80]!r}: data outside any block")
        else:
            ignored_lines.append(line_number)
