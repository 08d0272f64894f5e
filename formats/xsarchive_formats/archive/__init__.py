"""Reading and writing .djx archives."""
