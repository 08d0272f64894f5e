"""Parser fuzzing and archive corruption."""
