"""The options of `nullskip bench llm`, and its report."""

import argparse
import json
from dataclasses import asdict
from typing import Any

import torch

from nullskip._format import type_name
from nullskip._sparsify import _LEAST_SPARSITY
from nullskip._table import printable
from nullskip.bench import _llm, _machine, _options, _report, _terminal
from nullskip.bench._llm import Run, Setup, Variant
from nullskip.bench._weights import STORAGE_TYPES

_VARIANTS = ("2:4", "2:4,int8", "unstructured,0.5", "double,0.5", "double,0.7,int8")
_COLUMNS = {
    "ms a token": ("ms_per_token", 1, "{:,.2f}"),
    "tokens a second": ("tokens_per_s", 1, "{:,.1f}"),
    "over dense": ("speedup", 1, "{:.2f}×"),
    "prompt ms": ("prompt_ms", 1, "{:,.1f}"),
    "peak MiB": ("peak_bytes", 2**20, "{:,.0f}"),
    "weights MiB": ("weight_bytes", 2**20, "{:,.0f}"),
    "logits off by": ("logits_error", 1, "{:.2%}"),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models = "a transformers folder or name (default: Llama-2-7B's shape, with random weights)"
    add("model", nargs="?", metavar="MODEL", help=models)
    variants = (
        "2:4, or unstructured, double or such as block:64 with a sparsity; then any storage type, where 8 bits are "
        f"weight-only (default: {' '.join(_VARIANTS)})"
    )
    _options.add_list(parser, "--variant", "PATTERN[,SPARSITY][,TYPE]", variants, type=_variant)
    add("--layers", type=_options.count, metavar="COUNT", help="keep only the first decoder layers")
    add("--dtype", choices=_options.FLOATS, help="the model's type (default: float16 on a GPU, float32 on a CPU)")
    add("--prompt-tokens", type=_options.tokens, default=128, metavar="COUNT", help="(default: %(default)s)")
    add("--new-tokens", type=_options.tokens, default=64, metavar="COUNT", help="(default: %(default)s)")
    compiling = parser.add_mutually_exclusive_group().add_argument
    compiling("--no-compile", action="store_true", help="leave the layers uncompiled; a GPU still replays a graph")
    compiling("--generate", action="store_true", help="time transformers' own generate(), uncompiled and with no graph")
    compiling(
        "--tune", action="store_true", help="let the compiler tune its kernels, dense products too, which is slow"
    )


def run(options: argparse.Namespace, device: torch.device) -> list[str]:
    _terminal.require("transformers", "models", "bench llm")
    import transformers

    dtype = getattr(torch, options.dtype) if options.dtype else _machine.default_dtype(device)
    tokens = options.prompt_tokens, options.new_tokens
    setup = Setup(
        options.model,
        options.layers,
        dtype,
        *tokens,
        compiled=not (options.no_compile or options.generate),
        tuned=options.tune,
        tuned_kernel_params=options.tune_kernel_params,
        generate=options.generate,
    )
    runs = _llm.measure(setup, list(dict.fromkeys(options.variant or map(_variant, _VARIANTS))), device)
    rows = [_row(each, runs[0]) for each in runs]
    failures = [printable(f"{each.name}: {each.problem}") for each in runs if each.problem]
    machine = _machine.describe(device, setup.tuned_kernel_params)
    machine["versions"]["transformers"] = transformers.__version__
    if options.json:
        head = _report.json_head(_llm.NAME, machine, ok=not failures)
        print(json.dumps(head | asdict(setup) | {"dtype": type_name(dtype), "results": rows}, indent=2))
    else:
        _report.print_machine(machine)
        _report.print_models(_title(setup), _COLUMNS, rows)
        print("Logits are set against the pruned dense model's. Doubles have random factors.", *failures, sep="\n")
    return failures


def _variant(text: str) -> Variant:
    pattern, *rest = text.split(",")
    storage = getattr(torch, rest.pop()) if rest and rest[-1] in STORAGE_TYPES else None
    if pattern == "2:4" and not rest:
        return Variant(pattern, 0.5, storage)
    if pattern == "2:4" or len(rest) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no variant; write it as one of {' '.join(_VARIANTS)}")
    if (sparsity := _options.sparsity(rest[0])) < _LEAST_SPARSITY:
        raise argparse.ArgumentTypeError(f"{text!r} is under {_LEAST_SPARSITY} sparse, where layers stay dense")
    return Variant(_options.pattern(pattern), sparsity, storage)


def _row(run: Run, dense: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "ms_per_token": run.us and run.us / 1e3,
        "tokens_per_s": run.us and 1e6 / run.us,
        "speedup": run.us and dense.us and dense.us / run.us,
        "prompt_ms": run.prompt_us and run.prompt_us / 1e3,
        "peak_bytes": run.peak_bytes,
        "weight_bytes": run.weight_bytes,
        "logits_error": run.logits_error,
        "problem": run.problem,
    }


def _title(setup: Setup) -> str:
    model = setup.model or "Llama-2-7B's shape with random weights"
    layers = f", at most {setup.layers} layers" if setup.layers else ""
    way = "through generate" if setup.generate else "compiled" if setup.compiled else "uncompiled"
    return (
        f"{model}{layers}, {type_name(setup.dtype)}, {way}; "
        f"{setup.new_tokens} tokens after a prompt of {setup.prompt_tokens}"
    )
