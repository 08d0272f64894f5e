"""The marker by which exported files are recognised. They are the only files that an export replaces."""

import re
import zipfile
from pathlib import Path

from xsarchive_formats.support.atomic_write import OutputKind, read_file_prefix
from xsarchive_formats.support.dependencies import import_optional

EXPORT_MARKER = b"exported by xsarchive"  # the comment of an .npz file, and an attribute of an HDF5 file
HDF5_MARKER_ATTRIBUTE = "generator"

_HEADER_PATTERN = re.compile(
    rb"# [^\n]*exported by xsarchive"  # OpenSn: the first line
    rb"|.{4}ISOTXS.{40,80}Exported by xsarchive"  # ISOTXS: the title
    rb"|\x08.\x12\x09xsarchive",  # ONNX: the fields ir_version and producer_name
    re.DOTALL,
)


def _is_exported_file(path: Path) -> bool:
    header = read_file_prefix(path, 1 << 16)
    try:
        if header.startswith(b"\x89HDF"):
            with import_optional("h5py", "convert").File(path, "r") as root:
                return repr(EXPORT_MARKER) in repr(root.attrs[HDF5_MARKER_ATTRIBUTE])
        if header.startswith(b"PK"):
            with zipfile.ZipFile(path) as zip_file:
                return zip_file.comment == EXPORT_MARKER
    except (OSError, KeyError, zipfile.BadZipFile):
        return False
    return bool(_HEADER_PATTERN.match(header))


EXPORT_KIND = OutputKind("a file exported by xsarchive", _is_exported_file)
