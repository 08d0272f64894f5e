"""The stored form of neural archives. docs/reference/formats/neural-codec.md is the specification."""
