"""The library data model, the .djx container, and other codes' file formats."""
