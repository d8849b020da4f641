"""What a weight is pruned to, and the choice of its mask from magnitudes."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from nullskip._format import PATTERNS, PORTABLE, Format, parse_block
from nullskip._ops import call, ops

_SAMPLE_SIZE = 1 << 16


def check_sparsity(operation: str, pattern: str, sparsity: object) -> float:
    if pattern == "2:4":
        if sparsity not in (None, 0.5):
            raise ValueError(f"{operation}: the sparsity is {sparsity!r}, but that of 2:4 is 0.5; leave it out")
        return 0.5
    if not isinstance(sparsity, Real) or not 0 <= float(sparsity) <= 1:
        raise ValueError(f"{operation}: the sparsity is {sparsity!r}, but {pattern} needs a fraction from 0 to 1")
    return float(sparsity)


def rough_mask(values: Tensor, sparsity: float) -> Tensor:
    """Drops about that share of the magnitudes. A sample gives the threshold, which is far quicker than all would."""
    stride = max(values.numel() // _SAMPLE_SIZE, 1)
    while math.gcd(stride, values.numel()) != 1:  # or it would meet only some of the columns
        stride += 1
    sample = values.flatten()[::stride].abs()
    dropped = round(sparsity * len(sample))
    return values.abs() > (sample.kthvalue(dropped).values if dropped else 0)


class Target(NamedTuple):
    pattern: str  # "2:4", "unstructured", or a block with its size
    sparsity: float

    def project(self, values: Tensor) -> Tensor:
        """The nearest matrix that fits."""
        if self.pattern == "2:4":
            return call(ops.prune.default, values, PATTERNS.index(self.pattern))
        if self.pattern == "unstructured":
            return call(ops.prune_unstructured.default, values, self.sparsity)
        tag = Format.of(self.pattern, PORTABLE, values.dtype, 0, 0).tag
        return call(ops.prune_blocks.default, values, tag, self.sparsity)

    def obstacle(self, shape: Sequence[int]) -> str | None:
        """Why a layer of this shape should not be pruned so, if it should not."""
        if (block := parse_block(self.pattern)) is None:
            return None
        grid = [-(-size // side) for size, side in zip(shape, block, strict=True)]
        kept = self._replace(pattern="block:1").project(torch.ones(grid, dtype=torch.float32, device="cpu"))
        return None if kept.any() else "it would lose every block; choose a smaller block, or a lower sparsity"

    def mask(self, values: Tensor) -> Tensor:
        """True for the non-zeros that `project` keeps."""
        return self.project(values) != 0

    def looser_mask(self, values: Tensor, share: float) -> Tensor:
        """Drops only the least `share` of what `mask` drops."""
        if self.pattern == "unstructured":
            return rough_mask(values, share * self.sparsity)
        if self.pattern == "2:4":
            return rough_mask(values.masked_fill(self.mask(values), torch.inf), share * self.sparsity)
        return self._replace(sparsity=share * self.sparsity).mask(values)
