"""What `compress` is asked for, and what it makes of a layer."""

from typing import NamedTuple

import torch

from nullskip._pack import Options, check_pattern
from nullskip._prune import check_method
from nullskip._solvers import METHODS
from nullskip._solvers.masks import Target, check_sparsity
from nullskip._weight import SparseWeight


class Recipe(NamedTuple):
    pattern: str
    sparsity: float | None = None
    method: str = "auto"
    dtype: torch.dtype | None = None
    activations: torch.dtype | None = None
    seed: int = 0

    @property
    def target(self) -> Target:
        return Target(self.pattern, check_sparsity("compress", self.pattern, self.sparsity))

    @property
    def options(self) -> Options:
        """For each factor, in a double."""
        return Options("unstructured" if self.pattern == "double" else self.pattern, self.dtype, self.activations)

    def check(self, operation: str) -> None:
        check_pattern(operation, self.pattern, ("2:4", "unstructured", "double"))
        check_sparsity(operation, self.pattern, self.sparsity)
        check_method(operation, self.method, ("auto", "admm") if self.pattern == "double" else ("auto", *METHODS))
        self.options.check(operation)
        if not isinstance(self.seed, int):
            raise TypeError(f"{operation}: the seed is {self.seed!r}, but must be an int")
        if not 0 <= self.seed < 1 << 63:
            raise ValueError(f"{operation}: the seed is {self.seed}, but must be from 0 to 2**63 - 1")


class Result(NamedTuple):
    name: str  # the weight's key in the state dict
    weight: SparseWeight | None  # [out, in], or None if it stays dense
    error: float | None  # of its outputs on the calibration inputs, relative by norm
    note: str
