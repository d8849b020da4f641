"""Performs runs of `nullskip bench`, and keeps the JSON of each as soon as it ends."""

import argparse
import gc
import io
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch

from figures import masks
from figures.runs import MASKS, MEASURED, RUNS, Run
from nullskip import cli

_WHOLE_MODELS = ("vit", "llm")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python3 -m figures.measure", description=__doc__)
    names = f"any of {', '.join(RUNS)}, or the first word of some (default: all for a GPU or, with none, for a CPU)"
    parser.add_argument("runs", nargs="*", metavar="RUN", help=names)
    parser.add_argument("--into", type=Path, default=MEASURED, metavar="FOLDER", help="(default: %(default)s)")
    parser.add_argument("--missing", action="store_true", help="leave out the runs that the folder has already")
    options = parser.parse_args(argv)
    try:
        chosen = _choose(options.runs)
        options.into.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if not os.access(options.into, os.W_OK):
        parser.error(f"cannot write into {str(options.into)!r}; name another folder")

    failed = []
    for name in chosen:
        if options.missing and (options.into / f"{name}.json").exists():
            continue
        start = time.perf_counter()
        ok = _keep(name, _output(RUNS[name]), options.into)
        print(f"{name}: {'done' if ok else 'FAILED'} in {time.perf_counter() - start:.1f} s", flush=True)
        if not ok:
            failed.append(name)
    if failed:
        print(f"These runs failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _choose(words: Sequence[str]) -> list[str]:
    chosen = [name for name, run in RUNS.items() if not words and run.on_gpu == torch.cuda.is_available()]
    for word in words:
        found = [name for name in RUNS if word in (name, name.partition("-")[0])]
        if not found:
            raise ValueError(f"there is no run {word!r}; --help lists them")
        chosen += found
    return list(dict.fromkeys(chosen))


def _output(run: Run) -> str:
    """Starting torch takes seconds, so runs share this process, unless its settings or its memory would matter."""
    arguments = ["bench", *run.arguments.split(), "--json"]
    if run.environment or "--threads" in arguments or arguments[1] in _WHOLE_MODELS:
        environment = os.environ | dict(setting.split("=") for setting in run.environment.split())
        command = [sys.executable, "-m", "nullskip", *arguments]
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False).stdout
    with redirect_stdout(io.StringIO()) as output:
        try:
            if MASKS in arguments:
                masks.ensure(Path(MASKS))
            cli.main(arguments)
        except SystemExit:  # argparse has said why
            pass
        except Exception:  # noqa: BLE001, so that the later runs are not lost
            traceback.print_exc()
    return output.getvalue()


def _keep(name: str, output: str, folder: Path) -> bool:
    """The output of a run that has failed is kept for reading, and does not replace an earlier run's."""
    partial, failed = folder / f"{name}.partial", folder / f"{name}.failed"
    try:
        report = RUNS[name]._asdict() | json.loads(output)
    except ValueError:
        failed.write_text(output)
        return False
    partial.write_text(json.dumps(report, separators=(",", ":")) + "\n")
    failed.unlink(missing_ok=True)
    partial.replace(folder / f"{name}.json" if report["ok"] else failed)
    entries = (entry for result in report["results"] for entry in result.get("contenders", ()))
    for problem in dict.fromkeys(f"{entry['name']}: {entry['problem']}" for entry in entries if entry["problem"]):
        print(f"{name}: {problem!r}")
    return bool(report["ok"])


if __name__ == "__main__":
    sys.exit(main())
