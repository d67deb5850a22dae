"""The one place where a model and data become a negative log posterior and its curvature."""
