"""Applying stored operators to a flux, and the S_N solvers."""
