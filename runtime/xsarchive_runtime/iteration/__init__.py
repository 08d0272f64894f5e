"""The outer iteration over groups and fission generations, common to all geometries and models."""
