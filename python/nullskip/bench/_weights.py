"""Pruned weights for the benchmarks of any pattern: random ones, and what it takes to pack and check any."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import nullskip as ns
from nullskip.bench._options import EIGHT_BITS, FLOATS

UNSTRUCTURED = "unstructured"
DOUBLE = "double"
STORAGE_TYPES = (*FLOATS, *EIGHT_BITS)
LONGEST_OVER_MEAN = 5  # of a skewed mask's rows

# The density of a double's square factor, in a square layer and in any other, as Double Sparse Factorization has it.
_SQUARE_DENSITY = {True: 0.16, False: 0.25}
_MOST_IN_SQUARE = 0.6  # of both factors' non-zeros, so that some are left for the other at any sparsity


class Factor(NamedTuple):
    """A weight is one of these or, if it is a double, a and b."""

    matrix: Tensor  # dense, with zeros
    pattern: str = UNSTRUCTURED
    storage: torch.dtype | None = None
    packed: ns.SparseWeight | None = None  # if a checkpoint held it so

    def rounded(self) -> "Factor":
        """With only such values as its storage holds, so that a check need not allow for quantizing."""
        if self.storage is None or self.storage.itemsize > 1:
            return self._replace(matrix=self.matrix.to(self.storage).to(self.matrix.dtype))
        largest_code = 127 if self.storage == torch.int8 else torch.finfo(self.storage).max
        scales = self.matrix.abs().amax(1, keepdim=True).float() / largest_code
        codes = self.matrix / scales.masked_fill(scales == 0, 1)
        codes = codes.round_() if self.storage == torch.int8 else codes.to(self.storage).float()
        return self._replace(matrix=codes.mul_(scales).to(self.matrix.dtype))


def pack(factors: Sequence[Factor], activations: torch.dtype | None = None) -> ns.SparseWeight:
    a, *others = (ns.pack(f.matrix, f.pattern, dtype=f.storage, activations=activations) for f in factors)
    return ns.pack((a, others[0])) if others else a


def double_densities(out_features: int, in_features: int, sparsity: float) -> tuple[float, float]:
    """Of a and b, whose inner size is the smaller of the two. `sparsity` counts both against the whole."""
    inner, budget = min(out_features, in_features), (1 - sparsity) * out_features * in_features
    in_square = min(_SQUARE_DENSITY[out_features == in_features] * inner**2, _MOST_IN_SQUARE * budget)
    square, other = in_square / inner**2, (budget - in_square) / (out_features * in_features)
    return (other, square) if inner == in_features else (square, other)


class RandomWeights:
    """Makes matrices on the device. Products with them keep their input's variance, as in a real model."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
        self.dtype, self.device = dtype, device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, dtype=self.dtype, device=self.device)

    def even(self, rows: int, columns: int, density: float) -> Tensor:
        """Each entry is kept by chance, as when a random matrix is pruned by magnitude."""
        return self._masked(self._uniform(rows, columns) < density, density)

    def pruned(self, rows: int, columns: int, pattern: str, sparsity: float = 0.5) -> Tensor:
        """To 2:4, to blocks, or unstructured."""
        if pattern == UNSTRUCTURED:
            return self.even(rows, columns, 1 - sparsity)
        return ns.prune(self._scaled(rows, columns, 1 - sparsity), pattern, sparsity)

    def skewed(self, rows: int, columns: int, non_zeros: int) -> Tensor:
        """Half of the rows are empty, and the others' lengths rise to LONGEST_OVER_MEAN times the mean of all."""
        live = (rows + 1) // 2
        # The live rows average twice the mean, and u^p averages 1 / (p + 1) of its largest value.
        rise = (torch.arange(live, dtype=torch.float64) + 0.5) ** (LONGEST_OVER_MEAN / 2 - 1)
        ends = (rise.cumsum(0) * non_zeros / rise.sum()).round().long()
        lengths = torch.cat((ends.new_zeros(rows - live + 1), ends)).diff().to(self.device)
        lengths = lengths[self._uniform(rows).argsort()]
        return self._masked(self._uniform(rows, columns).argsort() < lengths[:, None], non_zeros / (rows * columns))

    def double(self, out_features: int, in_features: int, sparsity: float) -> tuple[Tensor, Tensor]:
        inner, (of_a, of_b) = min(out_features, in_features), double_densities(out_features, in_features, sparsity)
        return self.even(out_features, inner, of_a), self.even(inner, in_features, of_b)

    def factors(
        self, rows: int, columns: int, pattern: str, sparsity: float, storage: torch.dtype | None = None
    ) -> list[Factor]:
        """Of a weight in any pattern."""
        if pattern == DOUBLE:
            return [Factor(matrix, storage=storage) for matrix in self.double(rows, columns, sparsity)]
        return [Factor(self.pruned(rows, columns, pattern, sparsity), pattern, storage)]

    def _uniform(self, *size: int) -> Tensor:
        return torch.rand(size, generator=self._generator, device=self.device)

    def _masked(self, mask: Tensor, density: float) -> Tensor:
        return self._scaled(mask.shape[0], mask.shape[1], density).mul_(mask)

    def _scaled(self, rows: int, columns: int, density: float) -> Tensor:
        return self.normal(rows, columns).mul_(max(density * columns, 1) ** -0.5)
