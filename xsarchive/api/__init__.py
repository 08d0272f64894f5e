"""The implementations of the public functions."""
