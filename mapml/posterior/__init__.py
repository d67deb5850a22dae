"""The whole posterior: the Laplace approximation, and NUTS."""
