"""The data model: libraries, entries, states and factored matrices."""
