"""Spatial meshes, rays, self-shielding in the geometry, and the assignment of materials to cells."""
