"""Progress bars that appear only when someone is waiting."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mapml.arrays import under_trace

_PATIENCE_SECONDS = 3.0


@contextmanager
def progress_bar(
    show: bool | None, title: str, unit: str, total: int | None = None
) -> Iterator[Callable[[int], object]]:
    """Yields `advance(count)`. With `show=None` the bar appears on long work at a terminal or in a notebook."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if under_trace() or not (watched if show is None else show):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=title, unit=f" {unit}", total=total, leave=bool(show), delay=0 if show else _PATIENCE_SECONDS
    ) as bar:
        yield bar.update
