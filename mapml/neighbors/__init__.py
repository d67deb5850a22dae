"""Exact nearest neighbours, and classification by their votes."""

from mapml.neighbors.searching import search
from mapml.neighbors.voting import Votes, classify

__all__ = ["Votes", "classify", "search"]
