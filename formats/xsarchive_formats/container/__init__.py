"""The .djx container: header, sections and array filters."""
