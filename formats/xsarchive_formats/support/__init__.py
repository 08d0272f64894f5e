"""Validation, atomic output, formatting and array helpers."""
