"""Accuracy studies and comparisons with other codes."""
