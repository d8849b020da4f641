"""torch's sparse layouts at their best: with 32-bit indices, and with nothing left to transpose in a call."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from nullskip.bench import _timing


class Product(NamedTuple):
    """One way to multiply a sparse matrix and x."""

    name: str
    multiply: Callable[[Tensor, Tensor], Tensor]
    arrange: Callable[[Tensor], Tensor]  # gives x as `multiply` takes it

    def calls(self, matrices: Sequence[Tensor], x: Tensor, cold: bool) -> list[_timing.Call]:
        """`matrices` are in the order that x meets them."""
        operand = self.arrange(x)

        def call(copies: Sequence[Tensor]) -> Tensor:
            return reduce(lambda y, matrix: self.multiply(matrix, y), copies, operand).view(-1, len(x)).t()

        count = _timing.cold_copies(sum(part.nbytes for matrix in matrices for part in _parts(matrix))) if cold else 1
        return [partial(call, [matrix.clone() for matrix in matrices]) for _ in range(count)]


def _feature_major(x: Tensor) -> Tensor:
    return x.t().clone(memory_format=torch.contiguous_format)


def _mm_token_major(matrix: Tensor, columns: Tensor) -> Tensor:
    """torch copies x to the order of the result, so that must be token-major too."""
    return torch.mm(matrix, columns, out=columns.new_empty(columns.shape[1], matrix.shape[0]).t())


MV = Product("mv", torch.mv, lambda x: x[0])
MM = Product("mm", torch.mm, _feature_major)
MM_TOKEN_MAJOR = Product("mm, token-major", _mm_token_major, Tensor.t)
MM_REDUCING = Product("mm, reducing", lambda matrix, x: torch.sparse.mm(matrix, x, "sum"), _feature_major)


def convert(matrix: Tensor, layout: torch.layout, block_side: int | None = None) -> Tensor:
    """COO has only 64-bit indices."""
    sparse = matrix.to_sparse(layout=layout, blocksize=(block_side, block_side) if block_side else None)
    if layout == torch.sparse_coo:
        return sparse
    starts, indices, values = _parts(sparse)
    return torch.sparse_compressed_tensor(
        starts.int(), indices.int(), values, matrix.shape, layout=layout, device=matrix.device, check_invariants=False
    )


@contextmanager
def without_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (invariant checks|.* tensor support is in beta)")
        yield


def _parts(sparse: Tensor) -> tuple[Tensor, ...]:
    if sparse.layout == torch.sparse_coo:
        return sparse.indices(), sparse.values()
    if sparse.layout == torch.sparse_csc:
        return sparse.ccol_indices(), sparse.row_indices(), sparse.values()
    return sparse.crow_indices(), sparse.col_indices(), sparse.values()
