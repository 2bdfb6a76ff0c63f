"""What actually runs a model."""
