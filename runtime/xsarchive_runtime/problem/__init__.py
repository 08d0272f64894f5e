"""Problem definitions and problem files."""
