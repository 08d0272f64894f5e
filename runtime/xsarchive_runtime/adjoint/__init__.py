"""The adjoint flux, and the sensitivities and kinetics parameters that it gives."""
