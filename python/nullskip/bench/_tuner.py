"""The tuner, as benchmarks use it: with a table of their own, so that no figure depends on what was tuned before."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any

from torch import Tensor, nn

import nullskip as ns

_FOLDER_VARIABLE = "NULLSKIP_CACHE_DIR"


@contextmanager
def empty_table() -> Iterator[None]:
    """Stands in for the table that is in use, which is neither read nor changed meanwhile."""
    before = os.environ.get(_FOLDER_VARIABLE)
    with tempfile.TemporaryDirectory(prefix="nullskip-bench-") as folder:
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            if before is None:
                del os.environ[_FOLDER_VARIABLE]
            else:
                os.environ[_FOLDER_VARIABLE] = before


def tune(target: nn.Module | ns.SparseWeight, tokens: Sequence[int], *, bar: bool = False) -> None:
    """The tuner's `bar` is for a benchmark that shows none of its own, since two would garble each other."""
    with nullcontext() if bar else redirect_stderr(io.StringIO()):
        report = ns.tune(target, tokens)
    for shape, count, candidate in sorted({(row.shape, row.tokens, each) for row in report.rows for each in row.wrong}):
        print(f"{shape[0]}×{shape[1]}×{count}: tuning left out {candidate} for a wrong result", file=sys.stderr)


def choice(x: Tensor, weight: ns.SparseWeight, bias: Tensor | None = None, **epilogue: Any) -> str:
    """The kernel that a call takes, with any settings that tuning gave it."""
    explanation = ns.explain(x, weight, bias, **epilogue)
    _, joint, settings = explanation.reason.partition(" with ")
    return explanation.kernel + joint + settings
