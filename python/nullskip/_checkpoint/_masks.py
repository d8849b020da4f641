"""torch.nn.utils.prune leaves a weight as two tensors: `_orig`, the unpruned values, and `_mask`."""

from collections.abc import Container
from functools import partial

import torch
from torch import Tensor

from nullskip._checkpoint._entry import Entries, Entry, without_loose_ties


def _masked(values: Entry, mask: Entry, device: torch.device) -> Tensor:
    weight, kept = values.read(device), mask.read(device)
    assert isinstance(weight, Tensor) and isinstance(kept, Tensor)  # noqa: PT018
    if weight.shape != kept.shape:
        raise ValueError(f"its mask has shape {list(kept.shape)}, but its values have {list(weight.shape)}")
    return weight * kept.to(weight.dtype)


def without_masks(entries: Entries) -> Entries:
    """Each pair as one weight."""
    found: Entries = {}
    for name, entry in entries.items():
        stem, _, ending = name.rpartition("_")
        if ending == "orig" and (mask := entries.get(f"{stem}_mask")):
            found[stem] = Entry(entry.file, entry.rank, partial(_masked, entry, mask), masked=(entry, mask))
        elif not (ending == "mask" and f"{stem}_orig" in entries):
            found[name] = entry
    return found


def masked_like(entries: Entries, keys: Container[str]) -> Entries:
    """A pair where a model with these `keys` has one, and elsewhere one weight."""
    found: Entries = {}
    for name, entry in without_masks(entries).items():
        if entry.masked is not None and f"{name}_orig" in keys:
            found[f"{name}_orig"], found[f"{name}_mask"] = entry.masked
        else:
            found[name] = entry
    return without_loose_ties(found)
