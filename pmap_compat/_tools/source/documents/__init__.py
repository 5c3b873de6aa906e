"""Finding and reading modules and notebooks."""
