"""Zarr flux datasets: collecting, writing and reading."""
