"""`nullskip info`: the backends and kernels of this build."""

import argparse
import json
from dataclasses import asdict

import nullskip as ns
from nullskip._table import table
from nullskip.bench import _machine

_FORMAT_VERSION = 1


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    versions, backends, kernels = _machine.versions(), _machine.backends(), ns.kernels()
    if options.json:
        report = {
            "format_version": _FORMAT_VERSION,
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
