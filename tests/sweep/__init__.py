"""Seeded random problems, and a solver in NumPy that shares no code with mapml to check its answers against."""
