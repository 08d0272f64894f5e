"""Results, reaction rates and error estimates."""
