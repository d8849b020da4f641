"""The files that checkpoints are made of: safetensors, torch's pickles and JSON. No file's code is ever run."""

import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nullskip._checkpoint._entry import Entries, Entry, blaming, find_ties
from nullskip._torch_sparse import is_semi_structured

CONFIG = "config.json"
_AGAIN = "copy or download it again or, in a git clone, run git lfs pull"


def read_json(file: Path) -> dict[str, Any]:
    with blaming(file):
        try:
            content = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is cut short or no JSON ({error})") from error
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        return content


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_config(folder: Path) -> dict[str, Any] | None:
    return read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None


def _identity(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt") as opened:
            yield opened
    except SafetensorError as error:
        raise ValueError(f"it is cut short or no safetensors file ({error}); {_AGAIN}") from error


def read_safetensors(file: Path) -> tuple[dict[str, str], Entries]:
    """The metadata and the tensors."""

    def peek(name: str, function: Callable[[Tensor], Any]) -> Any:
        # The file is mapped anew each time, since every page that was read counts as our memory until it is unmapped.
        with _opened(file) as opened:
            if _identity(file) != identity:
                raise ValueError("the file was replaced while it was read; load it again")
            return function(opened.get_tensor(name))

    def entry(name: str, rank: int) -> Entry:
        return Entry(file, rank, lambda _device: peek(name, Tensor.clone), peek=partial(peek, name))

    identity = _identity(file)
    with blaming(file), _opened(file) as opened:
        ranks = {name: len(opened.get_slice(name).get_shape()) for name in sorted(opened.keys(), key=natural_order)}
        return opened.metadata() or {}, {name: entry(name, rank) for name, rank in ranks.items()}


def natural_order(name: object) -> list[tuple[int, str]]:
    """A key by which layer 2 comes before layer 10."""
    return [(len(part) * (index % 2), part) for index, part in enumerate(re.split(r"([0-9]+)", str(name)))]


def unpickle(file: Path) -> Any:
    with blaming(file), warnings.catch_warnings(), torch.sparse.check_sparse_tensor_invariants():
        warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta|Detected pickle protocol")
        try:
            return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except (PermissionError, MemoryError):
            raise
        except Exception as error:
            if str(error).startswith("load: "):  # a SparseWeight's own refusal
                raise
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise ValueError(
                    f"it holds more than tensors: a pickled {found[1]}, whose code is never run; save a state_dict()"
                ) from error
            cause = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
            raise ValueError(f"it is cut short, damaged or not from torch.save ({cause}); {_AGAIN}") from error


def read_state_dict(file: Path) -> Entries:
    """Nested dicts and lists give dotted names, and whatever is no tensor is passed over."""

    def walk(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Mapping | list | tuple):
            for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(f"{name}.{key}" if name else str(key), inner)
        elif isinstance(value, Tensor):
            yield name or file.stem, value

    def read(tensor: Tensor, _device: torch.device) -> Tensor:
        if tensor.is_meta:
            raise ValueError("it was saved on the meta device, and has no values")
        if tensor.is_quantized:
            raise ValueError("it is one of torch's quantized tensors; save it after dequantize()")
        return tensor.detach().to_dense() if is_semi_structured(tensor) else tensor.detach().clone()

    with blaming(file):
        try:
            tensors = dict(walk("", unpickle(file)))
        except RecursionError:
            raise ValueError("its dicts or lists hold themselves; save a state_dict()") from None
    ties = find_ties(tensors)
    return {
        name: Entry(file, each.dim(), partial(read, each), same_as=ties.get(name)) for name, each in tensors.items()
    }
