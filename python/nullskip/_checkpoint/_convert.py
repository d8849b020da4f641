"""Any checkpoint as ours, or as plain safetensors. It holds one shard in memory at a time, and builds no model."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from nullskip._checkpoint._atomic import is_single_file, staged
from nullskip._checkpoint._entry import CPU, Item
from nullskip._checkpoint._files import CONFIG, read_config, write_json
from nullskip._checkpoint._find import holds_single_layers, open_checkpoint
from nullskip._checkpoint._listing import Listing
from nullskip._checkpoint._load import read_each, read_tensor
from nullskip._checkpoint._models import marked
from nullskip._checkpoint._save import check_tensor, shard_limit, write_weights

# What goes with a model's weights: its configs, tokenizer, code, card and licence.
_COMPANION_SUFFIXES = (".json", ".txt", ".model", ".spm", ".tiktoken", ".codes", ".jinja", ".py", ".md")
_COMPANION_NAMES = ("LICENSE", "LICENCE", "NOTICE")


def _copy_companions(source: Path, folder: Path, ours: bool) -> None:
    if (config := read_config(source)) is None:
        return
    for file in source.iterdir():
        wanted = file.suffix in _COMPANION_SUFFIXES or file.name in _COMPANION_NAMES
        if wanted and file.is_file() and not file.name.startswith(".") and not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
    write_json(folder / CONFIG, marked(config, ours))


def _storable(items: Iterable[Item]) -> Iterator[Item]:
    for name, value in items:
        if not isinstance(value, str):
            check_tensor(name, value)
        yield name, value


def convert(
    source: Path, path: Path, dense: bool, overwrite: bool, follow: Callable[[list[str]], Iterable[str]] = iter
) -> Listing:
    """Lists what it wrote. `follow(names)` gives the same names, and may show the progress."""
    entries, listing = open_checkpoint(source), Listing()
    with staged(path, overwrite) as folder, torch.no_grad():
        if not is_single_file(path) and source.is_dir() and not holds_single_layers(entries):
            _copy_companions(source, folder, ours=not dense)
        names = follow(list(entries))
        # Plain safetensors have no ties, so there each name gets a copy.
        unpacked = ((name, read_tensor(entries, name, CPU, None).to_dense()) for name in names)
        items = listing.counting(unpacked if dense else read_each(entries, names))
        write_weights(_storable(items), folder, shard_limit(path), ours=not dense)
    return listing
