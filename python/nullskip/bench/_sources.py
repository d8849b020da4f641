"""The matrices in a checkpoint or a folder, each loaded only when it is wanted. No file's code is ever run."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import nullskip as ns
from nullskip._double import factors
from nullskip._format import check_size
from nullskip._matrix_files import READERS
from nullskip._torch_sparse import read_blocks
from nullskip.bench._terminal import UsageError, first_line, require
from nullskip.bench._weights import UNSTRUCTURED, Factor

_MOST_ENTRIES = 1 << 30  # every matrix is made dense, for the dense product and for the check
_STATE_DICTS = (".pt", ".pth", ".bin", ".ckpt")
_KINDS = f"safetensors, a torch state dict ({', '.join(_STATE_DICTS)}) or a matrix ({', '.join(READERS)})"


class UnsuitableError(Exception):
    """A matrix is sound, but is not one to time."""


class Source(NamedTuple):
    name: str
    load: Callable[[], list[Factor]]


class _SparsifiedLinear:
    """Stands in for the class of double_sparse_kernel's pickles."""


def find(path: Path) -> list[Source]:
    try:
        if path.is_dir():
            sources = list(_in_folder(path))
        else:
            path.stat()
            sources = list(_in_file(path, path.name, prefix=""))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot read {str(path)!r}: {first_line(error)}") from error
    if not sources:
        raise UsageError(f"{str(path)!r} holds no matrix; give {_KINDS}, or a folder of such")
    return sources


def _in_folder(folder: Path) -> Iterator[Source]:
    """A model's folder may hold its weights twice, and an optimizer's too. Its index or its safetensors then count."""
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json"):
        if files := _visible(folder, pattern):
            for file in files:
                yield from _in_file(file, file.name, prefix=f"{file.name}:" * (len(files) > 1))
            return
    for file in _visible(folder, "**/*"):
        name = file.relative_to(folder).as_posix()
        if file.is_file() and file.name != "training_args.bin":
            yield from _in_file(file, name, prefix=f"{name}:")


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Without hidden files and folders, such as the ._model.safetensors that macOS leaves in a copy."""
    found = sorted(folder.glob(pattern))
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _in_file(file: Path, name: str, prefix: str) -> Iterator[Source]:
    """`name` is for a file that is one layer, and `prefix` for the tensors of any other."""
    suffix = file.suffix.lower()
    if suffix in READERS:
        yield Source(name, partial(_matrix_file, file))
    elif suffix == ".safetensors":
        yield from _weights(_safetensors(file), prefix)
    elif suffix in _STATE_DICTS:
        yield from _weights(_state_dict(file), prefix)
    elif file.name.endswith(".index.json"):
        tensors: dict[str, Callable[[], Tensor]] = {}
        for shard in dict.fromkeys(json.loads(file.read_bytes())["weight_map"].values()):
            tensors |= (_safetensors if shard.endswith(".safetensors") else _state_dict)(file.with_name(shard))
        yield from _weights(tensors, prefix)
    elif file.name == "a" and file.with_name("b").is_file():
        yield Source(".".join(Path(name).parts[:-1]) or file.parent.name, partial(_csr_pair, file.parent))
    elif _holds_sparsified_linear(file):
        yield Source(name.replace("/", ".") + ".weight", partial(_sparsified_linear, file))


def _safetensors(file: Path) -> dict[str, Callable[[], Tensor]]:
    require("safetensors", "bench", "a safetensors file")
    from safetensors import safe_open

    opened: Any = safe_open(file, "pt")
    names = [name for name in opened.keys() if len(opened.get_slice(name).get_shape()) == 2]  # noqa: SIM118
    return {name: partial(opened.get_tensor, name) for name in names}


def _state_dict(file: Path) -> dict[str, Callable[[], Tensor]]:
    def walk(name: str, value: object) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        if isinstance(value, Mapping):
            for key, inner in value.items():
                yield from walk(f"{name}.{key}" if name else str(key), inner)
        elif isinstance(value, Tensor) and value.dim() == 2:
            yield name or file.stem, value.detach

    return dict(walk("", _unpickle(file)))


def _unpickle(file: Path) -> Any:
    try:
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise ValueError(f"{file.name} is damaged, or holds more than tensors; save a state_dict()") from error


def _weights(tensors: Mapping[str, Callable[[], Tensor]], prefix: str) -> Iterator[Source]:
    """torch.nn.utils.prune leaves a weight as two tensors: the unpruned values, and a mask."""

    def load(name: str, mask: str | None) -> list[Factor]:
        return _factors(tensors[name]() * tensors[mask]() if mask else tensors[name]())

    if any(name.endswith(".bitmask") for name in tensors):
        raise ValueError("it is in a bitmask format of compressed-tensors; save its weights dense, with their zeros")
    for name in tensors:
        stem, _, ending = name.rpartition("_")
        if ending == "orig" and f"{stem}_mask" in tensors:
            yield Source(prefix + stem, partial(load, name, f"{stem}_mask"))
        elif not (ending == "mask" and f"{stem}_orig" in tensors):
            yield Source(prefix + name, partial(load, name, None))


def _factors(weight: Tensor, pattern: str = "auto") -> list[Factor]:
    if weight.numel() > _MOST_ENTRIES:
        raise UnsuitableError(f"{weight.shape[0]}×{weight.shape[1]} is too large to set beside a dense matrix")
    if isinstance(weight, ns.SparseWeight):
        weight = weight.t() if weight._transposed else weight
        assert isinstance(weight, ns.SparseWeight)
        parts = factors(weight) if weight.pattern == "double" else (weight,)
        coded = [part.storage_dtype if part.storage_dtype.itemsize == 1 else None for part in parts]
        return [Factor(part.to_dense(), part.pattern, codes, part) for part, codes in zip(parts, coded, strict=True)]
    if not weight.is_floating_point() or weight.itemsize == 1:
        raise UnsuitableError(f"it is {weight.dtype}, not a float of 16 bits or more")
    if weight.layout != torch.strided:
        return [Factor(read_blocks("load", weight).to_dense(weight.shape), UNSTRUCTURED)]
    return [Factor(weight, pattern)]


def _matrix_file(file: Path) -> list[Factor]:
    return _factors(ns.read_matrix(file))


def _csr_pair(folder: Path) -> list[Factor]:
    return [factor for name in "ab" for factor in _factors(_unpickle(folder / name), UNSTRUCTURED)]


def _holds_sparsified_linear(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return any(b"SparsifiedLinear" in archive.open(name).read(256) for name in pickles)


def _sparsified_linear(file: Path) -> list[Factor]:
    stand_in = _SparsifiedLinear, "double_sparse_compression.inference.SparsifiedLinear"
    with torch.serialization.safe_globals([stand_in]):
        layer = _unpickle(file)

    def factor(name: str, rows: int, columns: int) -> list[Factor]:
        """An entry has its column in the low 16 bits, and a float16 in the high ones. Missing rows are empty."""
        starts, entries = (layer._parameters[f"{name}_{part}"].detach() for part in ("row_offsets", "col_vals"))
        starts = torch.cat((starts, starts[-1:].expand(max(rows + 1 - len(starts), 0))))
        indices, values = entries & 0xFFFF, (entries >> 16).short().view(torch.float16)
        return _factors(torch.sparse_csr_tensor(starts, indices, values, (rows, columns), check_invariants=False))

    check_size("load", layer.m, layer.k)
    return factor("a", layer.m, layer.k) + factor("b", layer.k, layer.n)
