"""What a checkpoint holds, as the commands tell it. It is counted as the tensors go by, and keeps none of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nullskip._checkpoint._entry import Item
from nullskip._format import DTYPES, type_name
from nullskip._sparsify import _sparsity
from nullskip._table import table
from nullskip._weight import SparseWeight


@dataclass(frozen=True)
class Matrix:
    name: str
    shape: tuple[int, ...]  # as the model holds it
    pattern: str | None  # None if it is dense
    sparsity: float
    dtype: str
    storage_dtype: str
    nbytes: int
    dense_nbytes: int
    activations: str | None = None
    fast_accum: bool = False
    transposed: bool = False  # whether it is packed as the transpose of `shape`
    same_as: str | None = None


def _describe(name: str, matrix: Tensor) -> Matrix:
    shape, dtype, dense_nbytes = tuple(matrix.shape), type_name(matrix.dtype), matrix.numel() * matrix.element_size()
    if not isinstance(matrix, SparseWeight):
        sparsity = _sparsity(matrix if matrix.dtype in DTYPES else matrix.bool())
        return Matrix(name, shape, None, sparsity, dtype, dtype, dense_nbytes, dense_nbytes)
    return Matrix(
        name,
        shape,
        matrix.pattern,
        matrix.sparsity,
        dtype,
        type_name(matrix.storage_dtype),
        matrix.nbytes,
        dense_nbytes,
        type_name(matrix.activations) if matrix.activations else None,
        matrix.fast_accum,
        matrix._transposed,
    )


def _cells(matrix: Matrix) -> tuple[str, ...]:
    notes = (
        matrix.activations and f"{matrix.activations} x",
        matrix.fast_accum and "fast_accum",
        matrix.transposed and "held as [in, out]",
        matrix.same_as and f"tied to {matrix.same_as}",
    )
    return (
        matrix.name,
        "x".join(map(str, matrix.shape)),
        matrix.pattern or "dense",
        f"{matrix.sparsity:.1%}",
        matrix.storage_dtype,
        f"{matrix.nbytes:,}",
        f"{matrix.nbytes / matrix.dense_nbytes:.1%}" if matrix.dense_nbytes else "",
        ", ".join(note for note in notes if note),
    )


@dataclass
class Listing:
    matrices: dict[str, Matrix] = field(default_factory=dict)
    other_tensors: int = 0
    other_nbytes: int = 0

    def counting(self, items: Iterable[Item]) -> Iterator[Item]:
        """The same items, in which torch's sparse tensors are dense."""
        for name, value in items:
            if isinstance(value, str):
                if value in self.matrices:
                    self.matrices[name] = replace(self.matrices[value], name=name, same_as=value)
                yield name, value
                continue
            tensor = value if value.layout == torch.strided else value.to_dense()
            if tensor.dim() == 2:
                self.matrices[name] = _describe(name, tensor)
            else:
                self.other_tensors, self.other_nbytes = self.other_tensors + 1, self.other_nbytes + tensor.nbytes
            yield name, tensor

    def totals(self) -> dict[str, int]:
        """A tied tensor counts once."""
        own = [matrix for matrix in self.matrices.values() if matrix.same_as is None]
        return {
            "matrices": len(own),
            "packed": sum(matrix.pattern is not None for matrix in own),
            "other_tensors": self.other_tensors,
            "nbytes": sum(matrix.nbytes for matrix in own) + self.other_nbytes,
            "dense_nbytes": sum(matrix.dense_nbytes for matrix in own) + self.other_nbytes,
        }

    def table(self) -> str:
        header = ("layer", "shape", "pattern", "zeros", "type", "bytes", "of dense", "note")
        return table(header, [_cells(matrix) for matrix in self.matrices.values()])

    def summary(self) -> str:
        return (
            "{packed} of {matrices} matrices are packed; with {other_tensors} other tensors they take {nbytes:,} "
            "bytes, against {dense_nbytes:,} dense"
        ).format_map(self.totals())
