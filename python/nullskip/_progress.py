"""A progress bar that needs no other package."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nullskip._table import printable

_BAR_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives `show(done, label)`. It draws only if stderr is a terminal, and leaves nothing behind."""
    stream = sys.stderr
    on_terminal = stream is not None and stream.isatty()

    def draw(line: str) -> None:
        if on_terminal:
            print(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=stream, flush=True)

    def show(done: int, label: str) -> None:
        draw(f"[{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}] {done}/{total} {printable(label)}")

    try:
        yield show
    finally:
        draw("")
