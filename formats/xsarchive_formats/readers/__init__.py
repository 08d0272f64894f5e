"""Readers of other codes' library files."""
