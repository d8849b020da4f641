"""The options of `nullskip bench cpu`, and its report."""

import argparse
import json
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch

from nullskip.bench import _cpu, _layouts, _machine, _options, _peak, _report, _terminal
from nullskip.bench._contest import MOST_DECODE_TOKENS, Result
from nullskip.bench._options import add_choices, add_list
from nullskip.bench._terminal import UsageError
from nullskip.bench._weights import DOUBLE, STORAGE_TYPES, UNSTRUCTURED

SHAPE = (4096, 4096)
_PATTERNS = ("2:4", UNSTRUCTURED, DOUBLE, "block:32")
_SPARSITY = 0.8
_DOUBLE_SPARSITY = 0.7
_DTYPES = ("float32", "int8")
_TOKENS = (1, 256)
_RATES = {"bytes": "GB/s", "multiply-adds": "G FMA/s"}
_NOTE = (
    f"Dense and {_cpu.TORCH} are float32. With up to {MOST_DECODE_TOKENS} tokens the peak is that of reading memory, "
    "and with more that of float32 multiply-adds."
)


def add_options(parser: argparse.ArgumentParser) -> None:
    patterns = f"2:4, unstructured, double or such as block:64 (default: {' '.join(_PATTERNS)})"
    add_list(parser, "--pattern", "NAME", patterns, type=_options.pattern)
    sparsities = f"of all but 2:4 (default: {_SPARSITY}; for a double, {_DOUBLE_SPARSITY})"
    add_list(parser, "--sparsity", "FRACTION", sparsities, type=_options.sparsity)
    add_list(parser, "--shape", "OUTxIN", f"(default: {SHAPE[0]}x{SHAPE[1]})", type=_options.weight_shape)
    add_choices(parser, "--dtype", "TYPE", STORAGE_TYPES, f"{' '.join(_DTYPES)}; x is always float32")
    add_list(parser, "--tokens", "COUNT", f"(default: {' '.join(map(str, _TOKENS))})", type=_options.tokens)
    parser.set_defaults(device=_cpu.DEVICE)


def run(options: argparse.Namespace, device: torch.device) -> list[str]:
    with _layouts.without_warnings():
        results = _measure(options)
    level = _machine.backends()["cpu"].version
    machine = _machine.describe(device, options.tune_kernel_params)
    if options.json:
        machine |= {"level": level, "threads": torch.get_num_threads()}
        print(json.dumps(_report.as_json(_cpu.NAME, machine, results), indent=2))
    else:
        machine["hardware"] += f", {level}"
        _report.print_tables(machine, _cpu.SECTIONS, results, _details)
        print(f"\n{_NOTE}")
    return _report.failures(results)


def _measure(options: argparse.Namespace) -> list[Result]:
    patterns = list(dict.fromkeys(options.pattern or _PATTERNS))
    if options.sparsity and patterns == ["2:4"]:
        raise UsageError("--sparsity does not apply to 2:4, which is always half zeros; leave it out")
    sizes, counts = dict.fromkeys(options.shape or [SHAPE]), list(dict.fromkeys(options.tokens or _TOKENS))
    points: list[Any] = [
        (pattern, sparsity, size, tokens)
        for pattern in patterns
        for sparsity, size, tokens in product(_sparsities(pattern, options.sparsity), sizes, counts)
    ]

    def describe(point: Any) -> str:
        pattern, sparsity, size, tokens = point
        return f"{weight(pattern, sparsity, size).name} {size[0]}×{size[1]}×{tokens}"

    dtypes = _options.dtypes(options.dtype or _DTYPES, torch.float32)
    weight = lru_cache(1)(partial(_cpu.Weight, dtypes=dtypes))  # only one weight's tensors are alive at a time
    results: list[Result] = []
    for *traits, tokens in _terminal.progress(points, describe):
        peak = _peak.reading() if tokens <= MOST_DECODE_TOKENS else _peak.multiplying()
        results += weight(*traits).measure(tokens, peak, tuned=options.tune_kernel_params)
    return sorted(results, key=lambda result: counts.index(result.case.shape.tokens))


def _sparsities(pattern: str, asked: list[float] | None) -> list[float]:
    if pattern == "2:4":
        return [0.5]
    return list(dict.fromkeys(asked or [_DOUBLE_SPARSITY if pattern == DOUBLE else _SPARSITY]))


def _details(result: Result) -> dict[str, str]:
    traits, best = result.case.traits, result.best_us.get(_cpu.TORCH)
    share, rate = traits["peak_share"], traits["peak_per_s"]
    layouts = (entry.variant for entry in result.entries if entry.name == _cpu.TORCH and best and entry.us == best)
    return {
        "of peak": f"{share:.0%} of {rate / 1e9:,.1f} {_RATES[traits['peak_unit']]}" if share else "",
        "torch's layout": next(layouts, None) or "",
    }
