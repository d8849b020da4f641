"""A CPU's peak rates on torch's threads. Each takes its turns in a contest, since a CPU's clock drifts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from nullskip import _native
from nullskip.bench import _timing
from nullskip.bench._contest import Contender

NAME = "peak"
MULTIPLY_ADDS = 1 << 29  # of each thread in one call: about 10 ms


class Peak(NamedTuple):
    unit: str
    amount: int  # of one call
    call: Callable[[], None]

    def contender(self) -> Contender:
        """It has no result to check."""
        return Contender(NAME, lambda: [self.call], lambda _: None, ours=True)


def reading() -> Peak:
    # Written to, since all pages that never were stand for the same page of zeros.
    values = torch.ones(_timing.COLD_BYTES // torch.float32.itemsize, dtype=torch.float32)
    return Peak("bytes", values.nbytes, partial(_native.load_cpu, 0, values))


def multiplying() -> Peak:
    count = MULTIPLY_ADDS * torch.get_num_threads()
    return Peak("multiply-adds", count, partial(_native.load_cpu, count, torch.empty(0, dtype=torch.float32)))
