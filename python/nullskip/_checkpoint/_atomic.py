"""Writes a file or a folder so that it appears whole or not at all.

All is written into a hidden folder first. A new destination then takes one rename. In an existing folder, the old files
are moved aside and the new ones in, the weights' main file last, so that no mix of the two can ever be loaded.
"""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nullskip._checkpoint._entry import ExistsError, as_path, quoted

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"

_WEIGHT_FILE = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors|model\.safetensors\.index\.json")
_STAGE = re.compile(r"\.nullskip-[0-9a-f]{16}\.partial")


def is_single_file(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def check_destination(
    path: str | os.PathLike[str], overwrite: bool, operation: str = "save", mend: str = "pass overwrite=True"
) -> Path:
    """Refuses now what writing a checkpoint there would refuse later. It gives the path with its links followed."""
    named = as_path(operation, path)
    path, single = Path(os.path.realpath(named)), is_single_file(named)
    try:
        existing = next(each for each in (path, *path.parents) if each.exists())
        taken = existing == path and (not path.is_dir() or any(not _STAGE.fullmatch(x.name) for x in path.iterdir()))
    except OSError as error:
        raise ValueError(f"{operation}: {quoted(named)} cannot be written: {error.strerror}") from error
    if existing == path and single and not path.is_file():
        raise ExistsError(f"{operation}: {quoted(named)} exists, and is no file; choose another name")
    if existing == path and not single and not path.is_dir():
        raise ExistsError(f"{operation}: {quoted(named)} exists, and is no folder; name one, or a .safetensors file")
    if taken and not overwrite:
        raise ExistsError(f"{operation}: {quoted(named)} exists already; {mend}, or choose another name")
    folder = path.parent if existing == path and single else existing
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError(f"{operation}: {quoted(named)} cannot be written, as {quoted(folder)} is no writable folder")
    return path


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(*paths: Path) -> None:
    for path in paths:
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    """Its writer holds a lock on it. One that has files but no lock is what a killed writer left, and is removed.

    That is, unless its "old" has files: they are the user's, moved aside for a merge that never ended.
    """
    for left in filter(lambda each: _STAGE.fullmatch(each.name), parent.iterdir()):
        with suppress(OSError), _descriptor(left) as descriptor:
            if (left / "new").exists() and not any(left.glob("old/*")):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(left)
    folder = parent / f".nullskip-{secrets.token_hex(8)}.partial"
    try:
        folder.mkdir()
        with _descriptor(folder) as descriptor:
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            (folder / "new").mkdir()
            yield folder
    finally:
        if not any(folder.glob("old/*")):  # which could not be put back
            shutil.rmtree(folder, ignore_errors=True)


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    def back() -> None:
        if not os.path.lexists(source):
            target.rename(source)

    undo.callback(back)
    source.rename(target)


def _merge(new: Path, folder: Path, aside: Path) -> None:
    """Replaces the folder's weights, and any other file that `new` has too. All else stays."""
    files = [file.relative_to(new) for file in new.rglob("*") if not file.is_dir()]
    files.sort(key=lambda file: (str(file) in (WEIGHTS, INDEX), bool(_WEIGHT_FILE.fullmatch(str(file)))))
    old = [Path(file.name) for file in folder.iterdir() if _WEIGHT_FILE.fullmatch(file.name)]
    old.sort(key=lambda file: str(file) not in (WEIGHTS, INDEX))
    old += [file for file in files if file not in old and os.path.lexists(folder / file)]
    if blocked := [file for file in old if (folder / file).is_dir()]:
        raise ExistsError(f"save: {quoted(folder / blocked[0])} is a folder, but a file must go there; move it away")
    aside.mkdir()
    with ExitStack() as undo:
        for number, file in enumerate(old):
            _move(folder / file, aside / f"{number}-{file.name}", undo)
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            _move(new / file, folder / file, undo)
        _move(aside, aside.with_name("replaced"), undo)
        undo.pop_all()


@contextmanager
def staged(path: Path, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, whose files become `path`. For a single file, that folder gets just `WEIGHTS`."""
    target = check_destination(path, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    with _hidden_folder(target if target.is_dir() else target.parent) as hidden:
        yield (new := hidden / "new")
        _flush(*new.rglob("*"), new)
        check_destination(path, overwrite)  # It may have come to be meanwhile.
        if is_single_file(path):
            (new / WEIGHTS).replace(target)
        elif target.is_dir():
            _merge(new, target, hidden / "old")
        else:
            new.rename(target)
        _flush(hidden.parent)
