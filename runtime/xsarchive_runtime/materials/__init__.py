"""Materials mixed from the entries of a library or an archive."""
