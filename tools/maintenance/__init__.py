"""Regeneration of examples, fixtures and figures, and installation checks."""
