"""Choosing among estimators and models."""
