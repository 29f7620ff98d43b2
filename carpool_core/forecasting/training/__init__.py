"""Training configuration and optimization state."""
