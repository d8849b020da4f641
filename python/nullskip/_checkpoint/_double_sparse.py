"""The layers that double_sparse_kernel saves: a pickled module each or, in its older layout, two CSR files."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullskip._checkpoint._files import unpickle
from nullskip._format import check_size

PICKLED = "double_sparse_kernel"
CSR_PAIR = "double_sparse_kernel, CSR"


class _SparsifiedLinear:
    """Stands in for the class of the pickles."""


def holds_layer(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return any(b"SparsifiedLinear" in archive.open(name).read(256) for name in pickles)
    except Exception:  # noqa: BLE001  (a damaged archive may raise anything, and is refused when it is read)
        return False


def is_named_as_layer(file: Path) -> bool:
    """Such a file is read whatever it holds, so that a damaged layer is never passed over."""
    return file.parent.name.isdecimal() and (file.name.endswith("_proj") or file.stat().st_size < 4)


def _factor(layer: Any, name: str, rows: int, columns: int) -> Tensor:
    """An entry has its column in the low 16 bits, and a float16 in the high ones. b's missing rows are empty."""
    starts, entries = (layer._parameters[f"{name}_{part}"].detach() for part in ("row_offsets", "col_vals"))
    if starts.dim() != 1 or entries.dim() != 1 or entries.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"the offsets and entries of its factor {name} are no lists of integers")
    stored_rows = rows if name == "a" else getattr(layer, "non_zero_rows", rows)
    if len(starts) != stored_rows + 1 or not 0 <= stored_rows <= rows:
        raise ValueError(f"its factor {name} has {len(starts)} row offsets, for {stored_rows} of {rows} rows")
    starts = torch.cat((starts, starts[-1:].expand(rows - stored_rows)))
    indices, values = entries & 0xFFFF, (entries >> 16).short().view(torch.float16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
        return torch.sparse_csr_tensor(starts, indices, values, (rows, columns), check_invariants=False)


def read_layer(file: Path, _device: torch.device) -> tuple[Tensor, Tensor]:
    stand_in = _SparsifiedLinear, "double_sparse_compression.inference.SparsifiedLinear"
    with torch.serialization.safe_globals([stand_in]):
        layer = unpickle(file)
    try:
        check_size("load", layer.m, layer.k)
        check_size("load", layer.k, layer.n)
        return _factor(layer, "a", layer.m, layer.k), _factor(layer, "b", layer.k, layer.n)
    except (AttributeError, KeyError) as error:
        raise ValueError(f"it is no whole SparsifiedLinear ({error!r}); save each layer with torch.save") from error


def read_pair(folder: Path, _device: torch.device) -> tuple[Tensor, Tensor]:
    for name in "ab":
        if not (folder / name).is_file():
            raise ValueError(f"the file of its factor {name} is missing")
    a, b = (unpickle(folder / name) for name in "ab")
    if not all(isinstance(factor, Tensor) and factor.dim() == 2 for factor in (a, b)):
        raise ValueError("its files a and b must each hold one matrix")
    return a.detach(), b.detach()
