"""The method of characteristics in x-y, on exact circles. docs/methods/characteristics.md derives it."""
