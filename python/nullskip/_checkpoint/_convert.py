"""Any checkpoint as ours, or as plain safetensors. It holds one shard in memory at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from nullskip._checkpoint._atomic import is_single_file, staged
from nullskip._checkpoint._companions import copy_companions, left_behind
from nullskip._checkpoint._entry import Item, check_baked
from nullskip._checkpoint._files import CONFIG, read_config, write_json
from nullskip._checkpoint._find import holds_single_layers, open_checkpoint
from nullskip._checkpoint._listing import Listing
from nullskip._checkpoint._load import read_each
from nullskip._checkpoint._models import marked, merged_names
from nullskip._checkpoint._save import check_tensor, shard_limit, write_weights


def _storable(items: Iterable[Item]) -> Iterator[Item]:
    for name, value in items:
        if not isinstance(value, str):
            check_tensor(name, value)
        yield name, value


def convert(
    source: Path, path: Path, dense: bool, overwrite: bool, follow: Callable[[list[str]], Iterable[str]] = iter
) -> tuple[Listing, list[str]]:
    """Lists what it wrote, and what it left behind. `follow(names)` gives the same names, and may show the progress."""
    entries, listing = open_checkpoint(source), Listing()
    if dense:
        check_baked("convert", entries)
    whole = source.is_dir() and not is_single_file(path) and not holds_single_layers(entries)
    config = read_config(source) if whole else None
    with staged(path, overwrite) as folder, torch.no_grad():
        if config is not None:
            copy_companions(source, folder)
            write_json(folder / CONFIG, marked(config, ours=not dense))
        left = left_behind(source, entries, folder, path)
        unpacked = entries if dense else merged_names(config or {}, entries)
        items = listing.counting(read_each(entries, follow(list(entries)), unpacked=unpacked))
        write_weights(_storable(items), folder, shard_limit(path), ours=not dense)
    return listing, left
