"""Applying factored matrices to the fluxes of many cells at once."""
