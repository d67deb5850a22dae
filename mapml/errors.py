"""What mapml raises and warns with."""

import difflib
from collections.abc import Iterable

IF_ROWWISE = "If row i of the outputs depends on row i of x alone, pass Model(..., rowwise=True)."


class InputError(ValueError):
    """The model, the data or an option cannot be used. The message names which, and the remedy."""


class FitWarning(UserWarning):
    """A run ended without an answer that can be trusted. The message names the cause and the remedy."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names joined for a message, cut short when there are many."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(str, names[:most])) or "none") + rest


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence offering the known name nearest to a misspelt one, or nothing."""
    close = difflib.get_close_matches(str(name), [str(word) for word in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
