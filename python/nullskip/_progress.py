"""Progress bars that need no other package."""

import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from nullskip._table import printable

Progress = Callable[[float, str], None]  # takes the fraction that is done, and what is being done

_BAR_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"
_REDRAW_S = 0.1
_LOG_S = 15.0
_SHORTEST_PACE_S = 2.0  # a pace that was kept for less says little


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _draw(line: str) -> None:
    if _on_terminal():
        print(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)


def _bar(fraction: float) -> str:
    return f"[{'#' * int(_BAR_WIDTH * fraction):{_BAR_WIDTH}}]"


def tell(line: str) -> None:
    """A line on stderr that stays."""
    _draw("")
    print(printable(line), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives `show(done, label)`. It draws only if stderr is a terminal, and leaves nothing behind."""
    try:
        yield lambda done, label: _draw(f"{_bar(done / total)} {done}/{total} {printable(label)}")
    finally:
        _draw("")


class _Pace:
    """Goes by the last two thirds of the time, and so forgets a quick start, as that of a run that resumes."""

    def __init__(self, start: float) -> None:
        self._start = start
        self._samples: deque[tuple[float, float]] = deque()

    def seconds_left(self, now: float, fraction: float) -> float | None:
        self._samples.append((now, fraction))
        while len(self._samples) > 2 and self._samples[1][0] <= self._start + (now - self._start) / 3:
            self._samples.popleft()
        then, before = self._samples[0]
        if now - then < _SHORTEST_PACE_S or fraction <= before:
            return None
        return (1 - fraction) * (now - then) / (fraction - before)


@contextmanager
def timed_progress(title: str) -> Iterator[Progress]:
    """Shows on stderr how far a task is, and the time left: a bar on a terminal, and elsewhere a line now and then."""
    start = shown = monotonic()
    pace, on_terminal = _Pace(start), _on_terminal()

    def show(fraction: float, label: str) -> None:
        nonlocal shown
        now = monotonic()
        left = pace.seconds_left(now, fraction)
        if now - shown < (_REDRAW_S if on_terminal else _LOG_S):
            return
        shown = now
        parts = f"{int(100 * fraction)}%", left is not None and f"about {duration(left)} left", label
        line = printable(f"{title}: {', '.join(part for part in parts if part)}")
        if on_terminal:
            _draw(f"{_bar(fraction)} {line}")
        else:
            tell(line)

    (_draw if on_terminal else tell)(f"{printable(title)} ...")
    try:
        yield show
    finally:
        _draw("")
    tell(f"{title}: done in {duration(monotonic() - start)}")
