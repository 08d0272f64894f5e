"""Sharing between entries and states. docs/methods/sharing.md gives the method."""
