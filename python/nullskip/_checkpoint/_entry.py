"""What every reader gives: a checkpoint's tensors by name, each read only when it is wanted."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nullskip._layers import memory_of
from nullskip._share import Share
from nullskip._table import printable
from nullskip._weight import SparseWeight

CPU = torch.device("cpu")

# A dense, torch sparse or packed tensor, or the factors (a, b) of a double.
Value = Tensor | tuple[Tensor, Tensor]

# A name with its tensor or, if that is tied, with its earlier name.
Item = tuple[str, Tensor | str]

# Calls a function on a tensor as it is mapped from its file. What that gives must not use the mapping.
Peek = Callable[[Callable[[Tensor], Any]], Any]

OURS = "nullskip"
PLAIN = "plain"


class Entry(NamedTuple):
    file: Path
    rank: int
    # Gives memory of its own. The device is a wish: only our own packed weights are sure to arrive there.
    read: Callable[[torch.device], Value]
    source: str = PLAIN  # the format that it is stored in
    same_as: str | None = None  # the earlier name of the same tensor
    shape: tuple[int, ...] | None = None  # of a weight that is stored packed in our format
    masked: "tuple[Entry, Entry] | None" = None  # the values and the mask that it is the product of
    peek: Peek | None = None  # of safetensors
    # Of our format: reads one rank's share, and little else.
    read_share: Callable[[Share, torch.device], Tensor] | None = None


Entries = dict[str, Entry]


class MissingError(FileNotFoundError, ValueError):
    pass


class ExistsError(FileExistsError, ValueError):
    pass


def quoted(text: object) -> str:
    return f"'{printable(str(text))}'"


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def as_path(operation: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{operation}: the path is a {type(path).__name__}, but must be a str or a Path")
    if path == "":
        raise ValueError(f"{operation}: the path is empty; name a file or a folder")
    return Path(os.path.expanduser(path))  # noqa: PTH111, as Path.expanduser raises on an unknown user


@contextmanager
def blaming(file: Path, name: str | None = None) -> Iterator[None]:
    """Puts the file, and the tensor, into the message of whatever is refused. A wrong type in a file is a bad value."""
    place = f"load: {quoted(file)}"
    try:
        yield
    except (ValueError, TypeError) as error:
        if str(error).startswith("load: '"):
            raise
        reason = str(error).removeprefix("load: ").removeprefix("pack: ").removeprefix("validate: ")
        raise ValueError(f"{place}{'' if name is None else f', {quoted(name)}'}: {printable(reason)}") from error


def read(entries: Entries, name: str, device: torch.device = CPU) -> Value:
    with blaming(entries[name].file, name):
        return entries[name].read(device)


def check_shape(operation: str, name: str, stored: Iterable[int], needed: Iterable[int]) -> None:
    if list(stored) != list(needed):
        raise ValueError(
            f"{operation}: {quoted(name)} is {list(stored)} in the checkpoint, but {list(needed)} in the model; build "
            "the model as it was saved"
        )


def check_baked(operation: str, entries: Entries) -> None:
    """A `SparseLinear` is saved as its values and its packed mask, which only another one can take."""
    masks = (name for name, entry in entries.items() if entry.shape is not None and name.rpartition(".")[2] == "mask")
    if values := [name for mask in masks if (name := f"{mask.removesuffix('mask')}values") in entries]:
        raise ValueError(
            f"{operation}: the checkpoint is of a model in training, with {listed(values)} in place of weights; load "
            "it into the unfrozen model, call nullskip.train.bake(), and save that"
        )


def without_loose_ties(entries: Entries) -> Entries:
    """Unties whatever is tied to a name that is gone."""
    return {name: each if each.same_as in entries else each._replace(same_as=None) for name, each in entries.items()}


def find_ties(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each tensor that is an earlier one again, that one's name."""
    firsts: dict[Hashable, str] = {}
    ties = {}
    for name, tensor in tensors.items():
        strides = tensor.stride() if tensor.layout == torch.strided else None
        packing = (tensor._format, tensor._transposed) if isinstance(tensor, SparseWeight) else None
        first = firsts.setdefault((memory_of(tensor), tensor.shape, strides, tensor.dtype, packing), name)
        if first != name:
            ties[name] = first
    return ties
