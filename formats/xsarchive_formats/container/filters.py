"""Lossless compression filters for the arrays of the container."""

import numpy as np
import zstandard

FILTERS = ("raw", "zstd", "shuffle-zstd", "delta-zstd")
# Maximum ratio of decoded to stored size, so that a small file cannot exhaust memory.
MAX_COMPRESSION_RATIO = 256
# Level 19 saves a few percent at a tenth of the speed, so it is used only below this size.
_HIGH_COMPRESSION_MAX_BYTES = 1 << 14


def compress_array(array: np.ndarray) -> tuple[str, bytes]:
    """Compress an array with the filter that gives the fewest bytes.

    Parameters
    ----------
    array : ndarray
        Of any shape and numeric type. A one-dimensional uint8 array is stored uncompressed.

    Returns
    -------
    filter_name : str
        One of `FILTERS`.
    stored : bytes
    """
    array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
    candidates = {"raw": array.tobytes()}
    if array.size and not (array.dtype == np.uint8 and array.ndim == 1):
        compressor = zstandard.ZstdCompressor(level=19 if array.nbytes < _HIGH_COMPRESSION_MAX_BYTES else 7)
        uncompressed = {"zstd": [candidates["raw"]]}
        if array.itemsize > 1:
            uncompressed |= {
                "shuffle-zstd": _split_byte_planes(array),
                "delta-zstd": _split_byte_planes(_encode_differences(array)),
            }
        for name, blocks in uncompressed.items():
            # Byte planes have different statistics, so each starts a new block of the zstd frame.
            frame = compressor.compressobj(size=array.nbytes)
            parts = [frame.compress(b) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for b in blocks]
            candidates[name] = b"".join([*parts, frame.flush()]).ljust(
                -(-array.nbytes // MAX_COMPRESSION_RATIO), b"\0"
            )
    return min(candidates.items(), key=lambda candidate: len(candidate[1]))


def decompress_array(
    stored: bytes, filter_name: str, dtype: str, shape: tuple[int, ...], nbytes: int
) -> np.ndarray:
    """Invert `compress_array`.

    Parameters
    ----------
    stored : bytes
    filter_name : str
        One of `FILTERS`.
    dtype : str
        Type code without byte order, such as "f8".
    shape : tuple of int
    nbytes : int
        Decoded size in bytes, which is checked before decompression.

    Returns
    -------
    ndarray
        In native byte order.

    Raises
    ------
    ValueError
        If `stored` does not decode to this type and shape.
    """
    stored_dtype = np.dtype("<" + dtype)
    if filter_name != "raw":
        try:
            if zstandard.frame_content_size(stored) != nbytes:
                raise ValueError("its compressed frame does not have the size of its shape")
            stored = zstandard.ZstdDecompressor().decompress(stored)
        except zstandard.ZstdError as error:
            raise ValueError(error) from error
    raw_bytes = np.frombuffer(stored, np.uint8)
    if filter_name in ("shuffle-zstd", "delta-zstd"):
        raw_bytes = raw_bytes.reshape(stored_dtype.itemsize, -1).T
    array = raw_bytes.copy().reshape(-1).view(stored_dtype).reshape(shape)
    if filter_name == "delta-zstd" and array.size:
        zigzag_codes = _view_as_unsigned_rows(array)
        rows = (zigzag_codes >> 1) ^ -(zigzag_codes & 1)
        rows[0] = rows[0].cumsum(dtype=rows.dtype)
        zigzag_codes[:] = rows.cumsum(axis=0, dtype=rows.dtype)
    return array.astype(dtype, copy=False)


def _split_byte_planes(array: np.ndarray) -> list[bytes]:
    return [plane.tobytes() for plane in array.reshape(-1).view(np.uint8).reshape(-1, array.itemsize).T]


def _view_as_unsigned_rows(array: np.ndarray) -> np.ndarray:
    """View `array` as unsigned integers, with one row per index of axis 0; a vector is a single row."""
    return array.reshape(len(array) if array.ndim > 1 else 1, -1).view(f"<u{array.itemsize}")


def _encode_differences(array: np.ndarray) -> np.ndarray:
    rows = _view_as_unsigned_rows(array)
    differences = rows.copy()
    differences[1:] -= rows[:-1]
    differences[0, 1:] -= rows[0, :-1]
    return ((differences << 1) ^ -(differences >> 8 * array.itemsize - 1)).astype(rows.dtype)
