"""The files that go with a model's weights."""

import json
import shutil
from pathlib import Path

from nullskip._checkpoint._entry import Entries, blaming
from nullskip._checkpoint._find import visible

# Its configs, tokenizer, processor, code, card and licence.
PATTERNS = (
    *(f"*.{suffix}" for suffix in ("json", "txt", "model", "spm", "tiktoken", "codes", "jinja", "py", "md")),
    *("LICENSE", "LICENCE", "NOTICE"),
)
_INDEX = "*.index.json"


def _module_folders(source: Path) -> list[Path]:
    """sentence-transformers keeps each module after the first in a folder, and lists them all in one file."""
    if not (file := source / "modules.json").is_file():
        return []
    with blaming(file):
        named = [module.get("path") for module in json.loads(file.read_bytes()) if isinstance(module, dict)]
    return [folder for folder in visible(source, "*") if folder.is_dir() and folder.name in named]


def copy_companions(source: Path, folder: Path) -> None:
    files = [file for pattern in PATTERNS for file in visible(source, pattern) if not file.match(_INDEX)]
    files += [file for module in _module_folders(source) for file in visible(module, "**/*")]
    for file in filter(Path.is_file, files):
        (copy := folder / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def left_behind(source: Path, entries: Entries, folder: Path, output: Path) -> list[str]:
    """The names in `source` that are neither among the weights that were read, nor copied to `folder`."""
    if not source.is_dir() or source.resolve() == output.resolve():
        return []
    read = {path for file in {entry.file for entry in entries.values()} for path in (file, *file.parents)}
    taken = {copy.name for copy in folder.iterdir()}
    others = (path for path in visible(source, "*") if path not in read and path.resolve() != output.resolve())
    return [path.name + "/" * path.is_dir() for path in others if path.name not in taken and not path.match(_INDEX)]
