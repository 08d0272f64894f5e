"""The default scheme of 1-D geometries: discontinuous Galerkin elements on graded meshes."""
