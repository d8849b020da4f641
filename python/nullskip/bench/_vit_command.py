"""The options of `nullskip bench vit`, named as in torchao's superblock benchmark, and its report."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from nullskip._format import type_name
from nullskip._sparsify import _LEAST_SPARSITY
from nullskip._table import printable
from nullskip.bench import _machine, _options, _report, _terminal, _vit
from nullskip.bench._block import USUAL_SPARSITY
from nullskip.bench._labels import percent
from nullskip.bench._terminal import UsageError
from nullskip.bench._vit import Run, Setup

_BLOCK = 64
_BATCH_SIZES = {"cuda": 256, "cpu": 2}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=_vit.MODELS, default=_vit.MODELS[0], help="torchvision's model (default: %(default)s)")
    add("-b", "--batch-size", type=_options.count, metavar="IMAGES", help="(default: 256 on a GPU, 2 on a CPU)")
    add("--sparsity", choices=("bsr", "semi_structured"), default="bsr", help="blocks or 2:4 (default: %(default)s)")
    add(
        "--sparsity-linear",
        type=_options.sparsity,
        metavar="FRACTION",
        help=f"the share of each MLP weight's tiles to prune (default: {USUAL_SPARSITY})",
    )
    add(
        "--sp-linear-tile-size",
        type=_options.count,
        metavar="SIDE",
        help="the side of the tiles that are pruned; a multiple of --bsr (default: the same)",
    )
    add(
        "--bsr",
        type=_options.count,
        nargs="?",
        const=256,
        metavar="SIDE",
        help=f"the side of the blocks that are packed (default: the tiles', or {_BLOCK}; with no value, %(const)s)",
    )
    add("--quantization", action="store_true", help="int8 weights and activations in the MLPs")
    add("--projections", action="store_true", help="also prune attention's projections, to 2:4")
    add("--no-compile", action="store_true", help="run all contenders eagerly")


def run(options: argparse.Namespace, device: torch.device) -> list[str]:
    setup = _setup(options, device)
    _terminal.require("torchvision", "bench", "bench vit")
    machine, runs = _machine.describe(device, setup.tuned_kernel_params), _vit.measure(setup, device)
    rows = [_row(each, setup, runs[0]) for each in runs]
    failures = [_describe_problem(each) for each in runs if each.ours and each.problem]
    if options.json:
        head = _report.json_head(_vit.NAME, machine, ok=not failures)
        print(json.dumps(head | asdict(setup) | {"dtype": type_name(_vit.DTYPE), "results": rows}, indent=2))
    else:
        _report.print_machine(machine)
        _print_table(setup, rows)
        _print_checks(runs)
    return failures


def _setup(options: argparse.Namespace, device: torch.device) -> Setup:
    patterns = _semi_structured(options) if options.sparsity == "semi_structured" else _blocks(options)
    batch_size = options.batch_size or _BATCH_SIZES[device.type]
    return Setup(
        options.model,
        batch_size,
        *patterns,
        int8=options.quantization,
        compiled=not options.no_compile,
        tuned_kernel_params=options.tune_kernel_params,
        projections=options.projections,
    )


def _semi_structured(options: argparse.Namespace) -> tuple[str, str, float]:
    for flag, value in {"--bsr": options.bsr, "--sp-linear-tile-size": options.sp_linear_tile_size}.items():
        if value:
            raise UsageError(f"{flag} is for blocks, but --sparsity is semi_structured; leave one of them out")
    if options.sparsity_linear not in (None, 0.5):
        raise UsageError(f"--sparsity-linear is {options.sparsity_linear}, but semi_structured is 0.5; leave it out")
    return "2:4", "2:4", 0.5


def _blocks(options: argparse.Namespace) -> tuple[str, str, float]:
    block = options.bsr or options.sp_linear_tile_size or _BLOCK
    tile = options.sp_linear_tile_size or block
    sparsity = USUAL_SPARSITY if options.sparsity_linear is None else options.sparsity_linear
    if tile % block:
        raise UsageError(
            f"--sp-linear-tile-size is {tile}, but must be a multiple of --bsr, which is {block}, for a pruned tile to "
            "empty whole blocks; leave one of them out"
        )
    if sparsity < _LEAST_SPARSITY:
        raise UsageError(f"--sparsity-linear is {sparsity}, but under {_LEAST_SPARSITY} layers stay dense; raise it")
    return f"block:{tile}", f"block:{block}", sparsity


def _row(run: Run, setup: Setup, dense: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "ms": run.us and run.us / 1e3,
        "images_per_s": run.us and setup.batch_size * 1e6 / run.us,
        "speedup": run.us and dense.us and dense.us / run.us,
        "peak_bytes": run.peak_bytes,
        "weight_bytes": run.weight_bytes,
        "first_call_s": run.first_call_s,
        "mlp_error": run.mlp_error,
        "model_error": run.model_error,
        "problem": run.problem,
    }


def _print_table(setup: Setup, rows: Sequence[dict[str, Any]]) -> None:
    columns = {
        "ms a batch": ("ms", 1, "{:,.1f}"),
        "images a second": ("images_per_s", 1, "{:,.1f}"),
        "over dense": ("speedup", 1, "{:.2f}×"),
        "peak MiB": ("peak_bytes", 2**20, "{:,.0f}"),
        "weights MiB": ("weight_bytes", 2**20, "{:,.0f}"),
    }
    title = (
        f"{setup.model}, batch {setup.batch_size}, {type_name(_vit.DTYPE)}, {'compiled' if setup.compiled else 'eager'}"
        f"; MLPs {percent(setup.sparsity)} sparse as {setup.pattern}{' in int8' * setup.int8}"
        f"{'; projections 2:4' * setup.projections}"
    )
    _report.print_models(title, columns, rows)


def _print_checks(runs: Sequence[Run]) -> None:
    for each in runs:
        if each.problem:
            print(_describe_problem(each))
        elif each.ours:
            print(
                f"Against the pruned dense model, the worst token checked is off by {each.mlp_error:.1%} after one "
                f"MLP, and by {each.model_error:.1%} after the encoder."
            )


def _describe_problem(run: Run) -> str:
    return printable(f"{run.name}: {run.problem}")
