"""The within-group solver for x-y meshes."""
