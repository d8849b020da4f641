"""Finds the files of any checkpoint that we read, and the tensors in them."""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nullskip._checkpoint import _compressed_tensors, _double_sparse, _manifest
from nullskip._checkpoint._atomic import INDEX, WEIGHTS
from nullskip._checkpoint._entry import Entries, Entry, MissingError, blaming, quoted, without_loose_ties
from nullskip._checkpoint._files import (
    CONFIG,
    natural_order,
    read_config,
    read_json,
    read_safetensors,
    read_state_dict,
)
from nullskip._checkpoint._masks import without_masks
from nullskip._matrix_files import READERS, read_matrix

MATRIX = "matrix file"
_SINGLE_LAYERS = (MATRIX, _double_sparse.PICKLED, _double_sparse.CSR_PAIR)

STATE_DICTS = (".pt", ".pth", ".bin", ".ckpt")
KINDS = f"safetensors, a torch state dict ({', '.join(STATE_DICTS)}) or a matrix ({', '.join(READERS)})"

# A model's folder may hold its weights twice, and an optimizer's too. The first of these that it has then counts.
_WEIGHT_FILES = (
    WEIGHTS,
    INDEX,
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
    "pytorch_model.bin",
)
_SHARD = re.compile(r"(.*)-[0-9]+-of-([0-9]+)\.safetensors")


class Part(NamedTuple):
    """One file's tensors, or those of one file's shards."""

    label: str | None  # tells it from the other parts, unless the names do
    entries: Entries


def _foreign(entries: Entries, folder: Path) -> Entries:
    config = read_config(folder) or {}
    with blaming(folder / CONFIG):
        scheme = _compressed_tensors.scheme_of(config)
        if scheme.get("quant_method") != _manifest.KEY:
            _compressed_tensors.check_scheme(scheme)
    for name, entry in entries.items():
        if name.endswith("a_col_vals"):
            with blaming(entry.file, name):
                raise ValueError("a SparsifiedLinear's state dict lacks its sizes; torch.save the layer itself")
    return without_loose_ties(_compressed_tensors.interpret(without_masks(entries), config))


def read_shards(files: Sequence[Path], index: tuple[Path, dict[str, Any]] | None = None) -> Entries:
    """The tensors of files that belong together. `index` is the file that lists them, and its map."""
    stored: Entries = {}
    ours = {}
    for file in files:
        is_safetensors = file.suffix.lower() == ".safetensors"
        metadata, entries = read_safetensors(file) if is_safetensors else ({}, read_state_dict(file))
        with blaming(file):
            if _manifest.KEY in metadata:
                ours[file] = _manifest.parse(metadata[_manifest.KEY]), entries
            if twice := next((name for name in entries if name in stored), None):
                raise ValueError(f"it holds {quoted(twice)}, but so does {quoted(stored[twice].file.name)}")
        stored |= entries
    for name, shard in index[1].items() if index else ():
        if name not in stored or stored[name].file.name != shard:
            assert index is not None
            raise ValueError(f"load: {quoted(index[0])}: it puts {quoted(name)} in {quoted(shard)}, which lacks it")
    if not ours:
        return _foreign(stored, files[0].parent) if files else {}
    if strangers := [file for file in files if file not in ours]:
        raise ValueError(f"load: {quoted(strangers[0])}: it has no manifest, but the other shards are nullskip's")
    return _manifest.interpret(ours)


def _indexed(index: Path) -> Entries:
    shards = read_json(index).get("weight_map")
    with blaming(index):
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise ValueError("it has no 'weight_map' from tensors to files")
        names = list(dict.fromkeys(shards.values()))
        for name in names:
            if Path(name).name != name or not (index.parent / name).is_file():
                raise ValueError(f"its shard {quoted(name)} is not in its folder; copy or download it again")
    return read_shards([index.parent / name for name in names], (index, shards))


def _is_pickle(file: Path, named: bool) -> bool:
    """Whether a file of no known suffix is torch.save's, even a cut one. Only a file that was named may be no zip."""
    with file.open("rb") as opened:
        head = opened.read(256)
    if head.startswith(b"PK\3\4"):
        return b"/data.pkl" in head or not zipfile.is_zipfile(file)
    return named and head.startswith(b"\x80")


def _matrix(file: Path, _device: torch.device) -> Tensor:
    return read_matrix(file)


def _in_file(file: Path, name: str, label: str | None) -> Iterator[Part]:
    """`name` is for a file that is one layer, and `label` for any other."""
    suffix = file.suffix.lower()
    if suffix in READERS:
        yield Part(None, {name: Entry(file, 2, partial(_matrix, file), MATRIX)})
    elif suffix in (".safetensors", *STATE_DICTS) and not _double_sparse.holds_layer(file):
        yield Part(label, read_shards([file]))
    elif file.name.endswith(".index.json"):
        yield Part(label, _indexed(file))
    elif file.name in ("a", "b") and _is_pickle(file, named=True):
        if file.name == "a" or label is None or not file.with_name("a").is_file():
            layer = ".".join(Path(name).parts[:-1]) or file.absolute().parent.name
            read = partial(_double_sparse.read_pair, file.parent)
            yield Part(None, {f"{layer}.weight": Entry(file.parent, 2, read, _double_sparse.CSR_PAIR)})
    elif _double_sparse.holds_layer(file) or _double_sparse.is_named_as_layer(file):
        read = partial(_double_sparse.read_layer, file)
        yield Part(None, {f"{name.replace('/', '.')}.weight": Entry(file, 2, read, _double_sparse.PICKLED)})
    elif _is_pickle(file, named=label is None):
        yield Part(label, read_shards([file]))


def visible(folder: Path, pattern: str) -> list[Path]:
    """Without hidden files and folders, such as the ._model.safetensors that macOS leaves in a copy."""
    found = sorted(folder.glob(pattern), key=natural_order)
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _unindexed(files: list[Path]) -> Entries:
    """Shards whose index is lost."""
    if (shard := _SHARD.fullmatch(files[0].name)) and int(shard[2]) != len(files):
        raise ValueError(f"load: {quoted(files[0])}: it is one of {int(shard[2])} shards, but {len(files)} are there")
    return read_shards(files)


def _in_folder(folder: Path) -> Iterator[Part]:
    for pattern in _WEIGHT_FILES:
        files = visible(folder, pattern)
        if len({shard and shard.groups() for shard in (_SHARD.fullmatch(file.name) for file in files)} - {None}) == 1:
            yield Part(None, _unindexed([file for file in files if _SHARD.fullmatch(file.name)]))
            return
        if files:
            for file in files:
                yield from _in_file(file, file.name, file.name if len(files) > 1 else None)
            return
    for file in visible(folder, "**/*"):
        if file.is_file() and file.name != "training_args.bin":
            name = file.relative_to(folder).as_posix()
            yield from _in_file(file, name, name)


def find_parts(path: Path) -> list[Part]:
    if not os.path.exists(path):  # noqa: PTH110, as Path.exists raises on a name that is too long
        raise MissingError(f"load: {quoted(path)}: No such file or folder")
    if not path.is_dir() and not path.is_file():
        raise ValueError(f"load: {quoted(path)}: it is no regular file; copy it into one")
    return list(_in_folder(path) if path.is_dir() else _in_file(path, path.name, None))


def holds_single_layers(entries: Entries) -> bool:
    """Such a checkpoint is not all of a model."""
    return bool(entries) and all(entry.source in _SINGLE_LAYERS for entry in entries.values())


def open_checkpoint(path: Path) -> Entries:
    """The tensors of a file or a folder. Several files are one checkpoint, unless they hold the same names."""
    parts = find_parts(path)
    if not parts:
        raise ValueError(f"load: {quoted(path)}: it holds no checkpoint; give {KINDS}, or a folder of such")
    entries: Entries = {}
    for part in parts:
        if twice := next((name for name in part.entries if name in entries), None):
            files = f"{quoted(entries[twice].file.name)} and {quoted(part.entries[twice].file.name)}"
            raise ValueError(f"load: {quoted(path)}: both {files} hold {quoted(twice)}; name one of the files")
        entries |= part.entries
    return entries
