"""Optax transformations and the one loop that drives them. They know nothing of models."""
