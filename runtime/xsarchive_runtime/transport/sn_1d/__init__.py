"""Within-group solvers for slabs, spheres and cylinders."""
