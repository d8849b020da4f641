import sys

import pytest

from nullskip import _progress


def show(monkeypatch, steps, label="layer"):
    """`steps` are pairs of a time and the fraction that is done by then."""
    now = 0
    monkeypatch.setattr(_progress, "monotonic", lambda: now)
    with _progress.timed_progress("Task") as progress:
        for now, fraction in steps:  # noqa: B007
            progress(fraction, label)


def test_a_log_gets_a_line_now_and_then(capsys, monkeypatch):
    show(monkeypatch, [(second, second / 128) for second in range(33)])
    assert capsys.readouterr().err.splitlines() == [
        "Task ...",
        "Task: 11%, about 1 min 53 s left, layer",
        "Task: 23%, about 1 min 38 s left, layer",
        "Task: done in 32 s",
    ]


def test_the_quick_start_of_a_resumed_run_is_forgotten(capsys, monkeypatch):
    show(monkeypatch, [(0, 0), *((1 + second, 0.5 + second / 100) for second in range(15))])
    assert "about 36 s left" in capsys.readouterr().err


def test_a_terminal_gets_a_bar_that_a_label_cannot_steer(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "120")
    show(monkeypatch, [(0, 0), (10, 0.5)], label="\x1b[2J")
    frames = capsys.readouterr().err.split("\r\x1b[K")
    assert r"[############            ] Task: 50%, about 10 s left, \x1b[2J" in frames
    assert frames[-1] == "Task: done in 10 s\n"


@pytest.mark.parametrize(("seconds", "text"), [(59.4, "59 s"), (59.6, "1 min 00 s"), (3725, "1 h 02 min")])
def test_durations(seconds, text):
    assert _progress.duration(seconds) == text
