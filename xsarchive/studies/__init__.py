"""Design studies: many variations of one problem. `xsarchive.sweep` runs them."""
