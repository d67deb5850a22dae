"""Results in files. docs/saving.md describes the format."""

from mapml.saving.files import load, save

__all__ = ["load", "save"]
