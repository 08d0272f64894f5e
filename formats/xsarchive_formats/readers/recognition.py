"""Detection of a library's format from its contents."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE

from xsarchive_formats.container.sections import MAGIC
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.cccc import detect_marker_dtype
from xsarchive_formats.readers.files import LibraryFile
from xsarchive_formats.readers.hdf5 import open_hdf5

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUPPORTED_FORMATS = (
    "OpenMC MGXS HDF5, OpenSn, ISOTXS, GENDF, MATXS, ISOXML, Serpent's _res.m and .coe, and .npz"
)
_TEXT_FORMATS = {
    "isoxml": rb"(?s)\A\s*(?=<).*?<(?:Multigroup_Cross_Section_Librar|!DOCTYPE\s+(?:ISOXML|YakXs)|!ENTITY)",
    "isotxs-text": rb"(?i)\A\s*\+?28 ISOTXS",
    "matxs": rb"(?i)\A\s*0v +matxs",
    "gendf": rb"\A(?:[^\n]*\n){0,3}[^\n]{44} {9}-1[^\n]{15} 1451",
    "opensn": rb"(?im)^[^\w#\n]{0,200}(NUM_GROUPS|SIGMA_T_BEGIN)\b",
    "serpent-results": rb"(?m)^\w{1,40} {0,40}\(idx, ",
    "serpent-branches": rb"\A\s*1(?:[ \t]+\d+){4}[ \t]*\n\s*\d+[ \t]",
}
_UNSUPPORTED_TEXT_FORMATS = {
    "an ENDF or PENDF tape, not yet grouped: run NJOY's GROUPR on it": rb"\A(?:[^\n]*\n){0,3}[^\n]{70} 1451",
    "a CCCC card-image file; ISOTXS is read in binary and in ARMI's text form": rb"(?i)\A\s*0v ",
    "an XML file without ISOXML's Multigroup_Cross_Section_Libraries": rb"\A\s*<[?!A-Za-z]",
}


def detect_format(file: LibraryFile) -> str:
    """Detect the format of a library file.

    Parameters
    ----------
    file : LibraryFile
        The file to read.

    Returns
    -------
    str
        "djx", "npz", "openmc", "isotxs", "isotxs-text", "matxs", "gendf", "opensn", "isoxml",
        "serpent-results" or "serpent-branches".

    Raises
    ------
    InputError
        If the format is unsupported. The message names the format if it is a known one.
    """
    with file.open_stream() as stream:
        header = stream.read(1 << 20)
    if header.startswith(MAGIC):
        return "djx"
    if header.startswith(b"PK\x03\x04"):
        return "npz"
    if any(header.startswith(_HDF5_SIGNATURE, offset) for offset in (0, 512, 1024, 2048)):
        return _detect_hdf5_format(file)
    if (marker := detect_marker_dtype(header)) is not None:
        label = header[marker.itemsize :][:8].strip().upper()
        if label.startswith(b"ISOTXS"):
            return "isotxs"
        if label.isalpha():
            raise InputError(f"it is a binary {label.decode()} file; ISOTXS is the only one that is read")
        raise InputError("it is a Fortran binary file; if it is an NJOY tape, convert it to text with MODER")
    if header.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise InputError("it is UTF-16 text: save it as UTF-8")
    text = header.removeprefix(BOM_UTF8).replace(b"\r", b"\n")
    for name, pattern in _TEXT_FORMATS.items():
        if re.search(pattern, text):
            return name
    for description, pattern in _UNSUPPORTED_TEXT_FORMATS.items():
        if re.search(pattern, text):
            raise InputError(f"it is {description}")
    raise InputError(
        f"it is {'in none of the formats read' if header else 'empty; the formats read are'}: "
        f"{_SUPPORTED_FORMATS}"
    )


def _detect_hdf5_format(file: LibraryFile) -> str:
    with open_hdf5(file) as root:
        file_type = root.read_attribute("filetype", str, "")
        if file_type == "mgxs":
            return "openmc"
        if file_type:
            description = f"an OpenMC file of type {file_type!r}, not a multigroup library ('mgxs')"
        elif root.read_attribute_array("# groups") is not None:
            description = "an OpenMOC library"
        elif any(root.is_group(name) and "capture" in root.get_group(name) for name in root.names[:1]):
            description = "an MC/DC library"
        else:
            description = (
                "an HDF5 file with no 'filetype' attribute, so from another code or an OpenMC before 2017"
            )
    raise InputError(f"it is {description}; the formats read are {_SUPPORTED_FORMATS}")
