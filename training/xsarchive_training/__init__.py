"""Everything that fits a model: flux datasets, networks and the bounded factorisation."""
