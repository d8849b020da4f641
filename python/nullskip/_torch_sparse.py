"""torch's sparse tensors as lists of blocks. torch trusts their indices, so these are checked before any is used."""

import torch
from torch import Tensor

from nullskip._format import SCALED_DTYPES, type_name
from nullskip._layouts.bsr import Blocks

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


def is_semi_structured(tensor: Tensor) -> bool:
    """Whether it is torch's own 2:4 tensor, or its stand-in from nullskip.compat. Both claim to be strided."""
    return hasattr(tensor, "SPARSE_DISPATCH")


def _require(operation: str, holds: object, rule: str) -> None:
    if not holds:
        raise ValueError(f"{operation}: the sparse tensor is damaged: {rule}")


def _check_indices(operation: str, axis: str, indices: Tensor, count: int, size: int) -> None:
    _require(operation, indices.shape == (count,), f"it has {indices.numel()} {axis} indices for {count} values")
    _require(operation, indices.dtype in (torch.int32, torch.int64), f"its {axis} indices are {indices.dtype}")
    if count > 0:
        for index in map(int, indices.aminmax()):
            _require(operation, 0 <= index < size, f"{axis} index {index} lies outside [0, {size})")


def _expand_offsets(operation: str, axis: str, offsets: Tensor, count: int, size: int) -> Tensor:
    """The index of each value along the compressed axis."""
    _require(operation, offsets.shape == (size + 1,), f"it has {offsets.numel()} {axis} offsets, but needs {size + 1}")
    _require(operation, offsets.dtype in (torch.int32, torch.int64), f"its {axis} offsets are {offsets.dtype}")
    _require(operation, (offsets[1:] >= offsets[:-1]).all(), f"its {axis} offsets must not decrease")
    first, last = int(offsets[0]), int(offsets[-1])
    rule = f"its {axis} offsets run from {first} to {last}, but must run from 0 to its {count} values"
    _require(operation, (first, last) == (0, count), rule)
    return torch.repeat_interleave(offsets.diff().long())


def read_blocks(operation: str, matrix: Tensor) -> Blocks:
    """The blocks of a BSR or BSC matrix, or the entries of a COO, CSR or CSC one as blocks of 1x1."""
    if matrix.dense_dim() != 0:
        raise ValueError(f"{operation}: the sparse tensor has dense dimensions; call to_dense() on it first")
    blocked = matrix.layout in _BLOCKED
    values = matrix._values() if matrix.is_sparse else matrix.values()
    _require(operation, values.dim() == (3 if blocked else 1), f"its values have shape {list(values.shape)}")
    blocks = values if blocked else values[:, None, None]
    count, height, width = blocks.shape
    tiles = height > 0 and width > 0 and matrix.shape[0] % height == 0 and matrix.shape[1] % width == 0
    _require(operation, tiles, f"blocks of {height}x{width} do not tile its shape {list(matrix.shape)}")
    rows, columns = matrix.shape[0] // height, matrix.shape[1] // width

    if matrix.is_sparse:
        row, column = matrix._indices()
    elif matrix.layout in _BY_ROWS:
        row, column = _expand_offsets(operation, "row", matrix.crow_indices(), count, rows), matrix.col_indices()
    else:
        row, column = matrix.row_indices(), _expand_offsets(operation, "column", matrix.ccol_indices(), count, columns)
    _check_indices(operation, "row", row, count, rows)
    _check_indices(operation, "column", column, count, columns)

    result = Blocks(row.long(), column.long(), blocks)
    if blocks.dtype in SCALED_DTYPES:
        rule = f"an index repeats, and {type_name(blocks.dtype)} codes cannot add up"
        _require(operation, len(result.places().unique()) == count, rule)
    return result
