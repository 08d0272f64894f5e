"""The bounded model: archives whose every element is within a tolerance, for any flux."""

from xsarchive_training.bounded.encoder import encode_entry, write_bounded

__all__ = ["encode_entry", "write_bounded"]
