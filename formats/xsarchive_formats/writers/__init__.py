"""Writers of third-party library formats. The entry points are in `dispatch`."""
