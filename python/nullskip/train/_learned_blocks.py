"""A layer that learns which blocks of its weight to keep."""

from typing import Any

import torch
from torch import Tensor, nn

from nullskip._format import Block, Format, Packed, block_pattern, layout_on
from nullskip._gradient import as_rows, bias_gradient, first_order_only, input_gradient, product
from nullskip._ops import call
from nullskip._pack import pack
from nullskip._solvers.masks import check_sparsity
from nullskip._train_ops import Index, grid_of, ops
from nullskip._weight import SparseWeight
from nullskip.train._blocks import as_dense, as_grid, block_of
from nullskip.train._layer import DenseWeightLayer, dense_gradient


def first_scores(matrix: Tensor, block: Block) -> nn.Parameter:
    """Each block's root mean square, so that the first mask is that of pruning by magnitude."""
    squares = as_grid(matrix.detach().float().square(), block).sum((2, 3))
    counts = as_grid(matrix.new_ones((), dtype=torch.float32).expand(matrix.shape), block).sum((2, 3))
    return nn.Parameter((squares / counts).sqrt())


def _packed(matrix: Tensor, places: Tensor, block: Block, dtype: torch.dtype) -> Packed:
    shape = matrix.shape[0], matrix.shape[1]
    form = Format.of(block_pattern(*block), layout_on("linear", matrix.device), dtype, *shape)
    return call(ops.pack_indexed.default, *Index.of(places, shape, block), matrix, form.tag), form


def _masked(matrix: Tensor, places: Tensor, block: Block) -> Tensor:
    shape = matrix.shape[0], matrix.shape[1]
    rows, columns = grid_of(shape, block)
    kept = places.new_zeros(rows * columns, dtype=torch.bool).index_fill(0, places, True)
    return as_dense(torch.where(kept.view(rows, columns, 1, 1), as_grid(matrix, block), 0), shape)


class _Product(torch.autograd.Function):
    """The mask is 0 or 1 for each block, and its gradient goes straight to the scores. That takes a dense product."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, _scores: Tensor, bias: Tensor | None, places: Tensor, block: Block
    ) -> Tensor:
        ctx.save_for_backward(x, matrix, places)
        ctx.block = block
        return product(x, *_packed(matrix, places, block, x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        (x, matrix, places), block = ctx.saved_tensors, ctx.block
        of_x = of_matrix = of_scores = None
        if ctx.needs_input_grad[0]:
            of_x = input_gradient(gradient, *_packed(matrix, places, block, gradient.dtype))
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            dense = dense_gradient(as_rows(gradient), as_rows(x), transposed=False)
            if ctx.needs_input_grad[1]:
                of_matrix = _masked(dense, places, block)
            if ctx.needs_input_grad[2]:
                of_scores = as_grid(dense.float() * matrix, block).sum((2, 3))
        return of_x, of_matrix, of_scores, bias_gradient(gradient) if ctx.needs_input_grad[3] else None, None, None


class LearnedBlockLinear(DenseWeightLayer):
    """An nn.Linear that on every call zeroes the fraction `sparsity` of its blocks, those with the lowest `scores`.

    The scores are parameters, one a block, and learn straight through that choice. `sparsity` may be changed.
    """

    __module__ = "nullskip.train"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        pattern: str,
        sparsity: float,
    ) -> None:
        block = block_of("LearnedBlockLinear", pattern)
        sparsity = check_sparsity("LearnedBlockLinear", pattern, sparsity)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._block, self.sparsity = block, sparsity
        self.scores = first_scores(self.weight, block)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if "scores" in self._parameters:
            self.scores.detach().copy_(first_scores(self._matrix(self.weight), self._block).detach())

    @property
    def pattern(self) -> str:
        return block_pattern(*self._block)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.t() if self._transposed else weight

    def _places(self) -> Tensor:
        """Of the blocks that are kept. Their number is known to the host, so nothing waits. Ties keep the earlier."""
        blocks, sparsity = self.scores.numel(), check_sparsity("linear", self.pattern, self.sparsity)
        if torch.compiler.is_compiling():  # It makes a float that has changed symbolic, but no shape can follow one.
            sparsity = torch.fx.experimental.symbolic_shapes.guard_scalar(sparsity)
        kept = blocks - round(sparsity * blocks)
        return self.scores.detach().flatten().argsort(descending=True, stable=True)[:kept].sort().values

    def _product(self, x: Tensor) -> Tensor:
        matrix = self._matrix(self._weight_for(x))
        y: Tensor = _Product.apply(x, matrix, self.scores, self.bias, self._places(), self._block)
        return y

    def to_sparse(self) -> SparseWeight:
        """The packed `[out, in]` weight that the layer multiplies by, as it is now."""
        return pack(_masked(self._matrix(self.weight.detach()), self._places(), self._block), self.pattern)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pattern={self.pattern!r}, sparsity={self.sparsity}"
