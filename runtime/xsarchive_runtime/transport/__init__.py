"""The discretisations of each geometry, and their within-group transport solvers."""
