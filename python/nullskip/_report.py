"""What `sparsify` or `compress` did to each layer."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from nullskip._format import type_name
from nullskip._layers import Layer
from nullskip._speed_warning import speed_warning
from nullskip._table import table
from nullskip._weight import SparseWeight


@dataclass(frozen=True)
class Row:
    name: str  # the weight's key in the state dict
    shape: tuple[int, ...]  # [out, in], or empty if the weight is computed on each call
    pattern: str | None  # None for a layer that is left dense
    dense_nbytes: int
    nbytes: int
    note: str  # why it is left dense, or what to know about it packed
    storage_dtype: torch.dtype | None = None  # None if the weight is computed on each call
    activations: torch.dtype | None = None  # the type that its input is quantized to, if any
    fused: str = ""  # what runs in one op with it: its activation, the "next layer" or "previous layer", or siblings
    error: float | None = None  # from `compress`: of its outputs on the calibration inputs, relative by norm


def _cells(row: Row) -> tuple[str, ...]:
    storage = "" if row.storage_dtype is None else type_name(row.storage_dtype)
    if row.activations is not None:
        storage += f", {type_name(row.activations)} x"
    shape = "x".join(map(str, row.shape))
    error = "" if row.error is None else f"{row.error:.3f}"
    pattern = row.pattern or ("dense" if row.nbytes == row.dense_nbytes > 0 else "")
    return row.name, shape, pattern, f"{row.nbytes:,}", error, storage, row.fused, row.note


@dataclass(frozen=True, repr=False)
class Report:
    layers: tuple[Row, ...]
    _outcome: str = "are packed"  # of the rows that have a pattern

    def __iter__(self) -> Iterator[Row]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        header = ("layer", "out x in", "pattern", "bytes", "error", "type", "fused with", "note")
        lines = [header, *map(_cells, self)]
        if all(row.error is None for row in self):
            at = header.index("error")
            lines = [line[:at] + line[at + 1 :] for line in lines]
        packed = sum(row.pattern is not None for row in self)
        now, dense = sum(row.nbytes for row in self), sum(row.dense_nbytes for row in self)
        sizes = f"all of them take {now:,} bytes, against {dense:,} dense"
        return f"{table(lines[0], lines[1:])}\n{packed} of {len(self)} layers {self._outcome}; {sizes}"


def describe(layer: Layer, note: str | None, fusions: dict[int, str]) -> Row:
    """The row for a layer as it is now. `fusions` is as `find_fusions` gives it."""
    first, *others = layer.slots
    notes = [note]
    weight = first.parameter
    shape: tuple[int, ...] = ()
    pattern, dense_nbytes, nbytes, storage_dtype, activations = None, 0, 0, None, None
    if weight is not None and not torch.nn.parameter.is_lazy(weight):
        shape = tuple(weight.shape)[:: -1 if first.transposed else 1]
        dense_nbytes = nbytes = weight.numel() * weight.element_size()
        storage_dtype = weight.dtype
    if isinstance(weight, SparseWeight):
        pattern, nbytes = weight.pattern, weight.nbytes
        storage_dtype, activations = weight.storage_dtype, weight.activations
        notes.extend(f"shared with {slot.name}" for slot in others)
        notes.append(speed_warning(weight.t() if weight._transposed else weight))
    note, fused = "; ".join(filter(None, notes)), fusions.get(id(weight), "")
    return Row(layer.name, shape, pattern, dense_nbytes, nbytes, note, storage_dtype, activations, fused)
