"""One streaming pass over an ISOXML file, which checks its syntax and locates its blocks of reactions."""

from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple
from xml.parsers import expat

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError

MAX_DEPTH = 32
MAX_BLOCKS = 5_000_000  # of a file
_MAX_SETTING_CHARACTERS = 1 << 20
_CHUNK_BYTES = 1 << 20
_COLLECTION, _LIBRARY = "Multigroup_Cross_Section_Libraries", "Multigroup_Cross_Section_Library"
_CONTAINERS = ("ISOXML", "YakXs")
_TRANSPORT_REACTIONS = frozenset({"Total", "Removal", "Scattering", "nuFission"})


@dataclass(slots=True)
class Block:
    """An Isotope, Tablewise or Librarywise element. Its bytes `start` to `end` exclude the closing tag."""

    tag: str
    start: int
    end: int = 0
    is_empty: bool = True
    has_transport_data: bool = False  # whether it has a reaction that a solve uses


class IndexedTable(NamedTuple):
    """The blocks of one state."""

    grid_index: str
    isotopes: dict[str, Block]
    shared: list[Block]  # Tablewise


@dataclass
class IndexedLibrary:
    """One Multigroup_Cross_Section_Library."""

    identifier: str
    settings: dict[str, str] = field(default_factory=dict)  # the text of Tabulation, each axis and so on
    tables: list[IndexedTable] = field(default_factory=list)
    shared: list[Block] = field(default_factory=list)  # Librarywise


class FileIndex:
    """The libraries of an ISOXML file. A document type, and so any entity declaration, is refused.

    Parameters
    ----------
    stream : BinaryIO
        The file, at its start.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self.group_counts: set[str] = set()  # the NGroup of each collection
        self.libraries: list[IndexedLibrary] = []
        self.ignored_tags: dict[str, None] = {}
        self._roles = [""]  # of the open elements: a tag that is read, "setting" or "ignored"
        self._block, self._block_count = Block("", 0), 0
        self._text: list[str] = []
        self._text_length = 0
        self._parser = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = _reject_document_type
        parser.StartElementHandler, parser.EndElementHandler = self._open_element, self._close_element
        try:
            while chunk := stream.read(_CHUNK_BYTES):
                parser.Parse(chunk)
            parser.Parse(b"", True)
        except InputError as error:
            raise type(error)(f"line {parser.CurrentLineNumber}: {error}") from error
        except (expat.ExpatError, LookupError, ValueError) as error:
            raise InputError(f"it is truncated or is not well-formed XML: {error}") from error

    def _open_element(self, tag: str, attributes: dict[str, str]) -> None:
        parent = self._roles[-1]
        limits.check_limit("the nesting depth", len(self._roles), MAX_DEPTH)
        if tag.rpartition(":")[2] == "include":
            raise InputError(f"{tag} is an external reference, which is never followed")
        if parent == "block":
            self._block.is_empty = False
            self._block.has_transport_data |= tag in _TRANSPORT_REACTIONS
        self._roles.append(
            "ignored" if parent in ("block", "ignored") else self._select_role(parent, tag, attributes)
        )

    def _select_role(self, parent: str, tag: str, attributes: dict[str, str]) -> str:
        def get_attribute(name: str) -> str:
            if not attributes.get(name, "").strip():
                raise InputError(f"{tag} has no attribute {name}")
            return attributes[name].strip()

        if not parent and tag in _CONTAINERS:
            return ""
        if not parent and tag == _COLLECTION:
            self.group_counts.add(get_attribute("NGroup"))
        elif (parent, tag) == (_COLLECTION, _LIBRARY):
            self.libraries.append(IndexedLibrary(get_attribute("ID")))
            limits.check_limit("the number of libraries", len(self.libraries), limits.MAX_ENTRIES)
        elif (parent, tag) == (_LIBRARY, "Table"):
            self.libraries[-1].tables.append(IndexedTable(attributes.get("gridIndex", ""), {}, []))
            limits.check_limit("the number of states", len(self.libraries[-1].tables), limits.MAX_STATES)
        elif (parent, tag) in ((_LIBRARY, "Librarywise"), ("Table", "Tablewise"), ("Table", "Isotope")):
            self._block = Block(tag, self._parser.CurrentByteIndex)
            self._block_count += 1
            limits.check_limit("the number of blocks of reactions", self._block_count, MAX_BLOCKS)
            library = self.libraries[-1]
            if tag != "Isotope":
                shared = library.shared if parent == _LIBRARY else library.tables[-1].shared
                if shared:
                    raise InputError(f"{tag} is given twice")
                shared.append(self._block)
            elif (
                library.tables[-1].isotopes.setdefault(get_attribute("Name"), self._block) is not self._block
            ):
                raise InputError(f"the isotope {get_attribute('Name')} is given twice in one Table")
            return "block"
        elif parent == _LIBRARY:
            self._text, self._text_length = [], 0
            self._parser.CharacterDataHandler = self._append_text
            return "setting"
        else:
            self.ignored_tags[tag] = None
            return "ignored"
        return tag

    def _append_text(self, text: str) -> None:
        self._text_length += len(text)
        limits.check_limit("the length of an element's text", self._text_length, _MAX_SETTING_CHARACTERS)
        self._text.append(text)

    def _close_element(self, tag: str) -> None:
        role = self._roles.pop()
        if role == "block":
            self._block.end = self._parser.CurrentByteIndex
        elif role == "setting":
            self._parser.CharacterDataHandler = None
            text = "".join(self._text)
            if self.libraries[-1].settings.setdefault(tag, text) != text:
                raise InputError(f"{tag} is given twice in one library")


def _reject_document_type(*_: object) -> None:
    raise InputError("it has a DOCTYPE: XML entities and external references are refused")
