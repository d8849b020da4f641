"""The matrices in whatever `load` reads, each loaded only when it is wanted."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import nullskip as ns
from nullskip._checkpoint._entry import Entries, read
from nullskip._checkpoint._find import KINDS, find_parts
from nullskip._checkpoint._packing import guess_layers
from nullskip._double import factors
from nullskip._torch_sparse import read_blocks
from nullskip.bench._terminal import UsageError, first_line
from nullskip.bench._weights import UNSTRUCTURED, Factor

_MOST_ENTRIES = 1 << 30  # every matrix is made dense, for the dense product and for the check


class UnsuitableError(Exception):
    """A matrix is sound, but is not one to time."""


class Source(NamedTuple):
    name: str
    load: Callable[[], list[Factor]]


def find(path: Path) -> list[Source]:
    sources: list[Source] = []
    try:
        for label, entries in find_parts(path):
            transposed = guess_layers(entries)
            sources += (
                Source(f"{label}:{name}" if label else name, partial(_load, entries, name, transposed.get(name, False)))
                for name, entry in entries.items()
                if entry.rank == 2 and entry.same_as is None
            )
    except ValueError as refusal:
        raise UsageError(f"cannot read {str(refusal).removeprefix('load: ')}") from refusal
    except OSError as error:
        raise UsageError(f"cannot read {str(path)!r}: {first_line(error)}") from error
    if not sources:
        raise UsageError(f"{str(path)!r} holds no matrix; give {KINDS}, or a folder of such")
    return sources


def _load(entries: Entries, name: str, transposed: bool) -> list[Factor]:
    value = read(entries, name)
    if isinstance(value, tuple):
        return [factor for matrix in value for factor in _factors(matrix, UNSTRUCTURED)]
    return _factors(value.t() if transposed else value)


def _factors(weight: Tensor, pattern: str = "auto") -> list[Factor]:
    """A matrix of any kind, made dense, or the two of a double. A packed one is `[out, in]`, however it is held."""
    if isinstance(weight, ns.SparseWeight):
        weight = weight.t() if weight._transposed else weight
        assert isinstance(weight, ns.SparseWeight)
        parts = factors(weight) if weight.pattern == "double" else (weight,)
        for matrix in (weight, *parts):
            _check_size(matrix)
        coded = [part.storage_dtype if part.storage_dtype.itemsize == 1 else None for part in parts]
        return [Factor(part.to_dense(), part.pattern, codes, part) for part, codes in zip(parts, coded, strict=True)]
    _check_size(weight)
    if not weight.is_floating_point() or weight.itemsize == 1:
        raise UnsuitableError(f"it is {weight.dtype}, not a float of 16 bits or more")
    if weight.layout != torch.strided:
        return [Factor(read_blocks("load", weight).to_dense(weight.shape), UNSTRUCTURED)]
    return [Factor(weight, pattern)]


def _check_size(matrix: Tensor) -> None:
    if matrix.numel() > _MOST_ENTRIES:
        raise UnsuitableError(f"{matrix.shape[0]}×{matrix.shape[1]} is too large to set beside a dense matrix")
