"""The `nullskip` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import nullskip as ns
from nullskip._commands import info, tune
from nullskip._commands.checkpoints import convert, inspection
from nullskip._commands.models import compress, evaluate
from nullskip._table import printable
from nullskip.bench import _command
from nullskip.bench._terminal import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 if a result was wrong, or 2 if the command could not start."""
    try:
        options = _parser().parse_args(argv)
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
    tune.add_options(commands.add_parser("tune", help="find and save the quickest kernels for some layers"))
    info.add_options(commands.add_parser("info", help="list the backends and kernels of this build"))
    return parser
