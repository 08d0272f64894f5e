"""Recognition of the files in which a result is saved, which are the only ones that a result replaces."""

import zipfile
import zlib
from pathlib import Path

from xsarchive_formats.support.atomic_write import OutputKind, file_contains_all, read_file_prefix

_FORMAT_PREFIX = "xsarchive result".encode("utf-32-le")  # as NumPy stores the array `format`
_JSON_KEYS = (b'"trusted":', b'"doubts":', b'"absorption_rate":', b'"balance":')


def _is_result_file(path: Path) -> bool:
    if read_file_prefix(path, 1) == b"{":
        return file_contains_all(path, _JSON_KEYS)
    try:
        with zipfile.ZipFile(path) as zip_file, zip_file.open("format.npy") as stream:
            return _FORMAT_PREFIX in stream.read(1024)
    except (KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return False


RESULT_KIND = OutputKind("a result saved by xsarchive", _is_result_file)
