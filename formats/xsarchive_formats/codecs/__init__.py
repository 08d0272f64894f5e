"""The encodings of an entry's matrices."""
