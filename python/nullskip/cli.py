"""The `nullskip` command."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict

import nullskip as ns
from nullskip import _tune_command
from nullskip._checkpoint_commands import convert, inspection
from nullskip._model_commands import compress, evaluate
from nullskip._table import printable, table
from nullskip.bench import _command, _machine
from nullskip.bench._terminal import UsageError

__all__: list[str] = []

_INFO_FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 if a result was wrong, or 2 if the command could not start."""
    options = _parser().parse_args(argv)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"nullskip: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nullskip", description=ns.__doc__)
    parser.add_argument("--version", action="version", version=f"nullskip {ns.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    compress.add_options(commands.add_parser("compress", help="prune or factorize a text model, and save it packed"))
    evaluate.add_options(commands.add_parser("eval", help="measure perplexity, and the divergence from dense"))
    convert.add_options(commands.add_parser("convert", help="turn a checkpoint into ours, or into dense safetensors"))
    inspection.add_options(commands.add_parser("inspect", help="list a checkpoint's layers, and draw their patterns"))
    _command.add_benchmarks(commands.add_parser("bench", help="time nullskip beside dense and other libraries"))
    _tune_command.add_options(commands.add_parser("tune", help="find and save the quickest kernels for some layers"))
    info = commands.add_parser("info", help="list the backends and kernels of this build")
    info.add_argument("--json", action="store_true", help="print JSON instead of tables")
    info.set_defaults(run=_info)
    return parser


def _info(options: argparse.Namespace) -> int:
    versions, backends, kernels = _machine.versions(), ns.backends(), ns.kernels()
    if options.json:
        report = {
            "format_version": _INFO_FORMAT_VERSION,
            "versions": versions,
            "backends": {name: asdict(backend) for name, backend in backends.items()},
            "kernels": [asdict(kernel) for kernel in kernels],
        }
        print(json.dumps(report, indent=2))
        return 0
    backend_rows = [(name, "yes" if b.available else "no", b.version, b.detail) for name, b in backends.items()]
    print(
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        table(("backend", "available", "version", "detail"), backend_rows),
        table(("kernel", "pattern", "device"), [(kernel.name, kernel.pattern, kernel.device) for kernel in kernels]),
        sep="\n\n",
    )
    return 0
