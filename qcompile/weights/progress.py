"""A progress bar that appears only on a terminal, and only once the wait is long enough to notice."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
PATIENCE_SECONDS = 2.0


def with_progress(items: Sequence[T], description: str) -> Iterator[T]:
    start = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - start >= PATIENCE_SECONDS and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            with Progress(console=Console(stderr=True), transient=True) as bar:
                yield from bar.track(items[done:], total=len(items), completed=done, description=description)
            return
        yield item
