"""Documented limits on input size, each well above practical use."""

from xsarchive_formats.errors import LimitError

MAX_GROUPS = 20_000
MAX_ENTRIES = 20_000
MAX_SIGMA_ZEROS = 64
MAX_TEMPERATURES = 1_000
MAX_AXES = 8  # of an entry, besides temperature
MAX_STATES = 20_000  # of an entry
MAX_LEGENDRE_ORDER = 64
MAX_CELLS = 20_000_000
MAX_ANGLES = 512
MAX_HEADER_BYTES = 64 << 20
MAX_HEADER_DEPTH = 32
MAX_HEADER_ITEMS = 6_000_000  # total over all lists and maps; each container adds six
MAX_HEADER_LIST_ITEMS = 200_000  # in a single list or map


def check_limit(quantity: str, value: int, limit: int) -> None:
    """Raise LimitError if `value` exceeds `limit`.

    Parameters
    ----------
    quantity : str
        Description of the value, for the error message.
    value, limit : int
        The actual value and its inclusive maximum.
    """
    if value > limit:
        raise LimitError(f"{quantity} is {value:,}, above the limit of {limit:,}")
