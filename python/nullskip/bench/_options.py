"""The options that benchmarks share, and parsers for their values."""

import argparse
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch

from nullskip._format import MAX_FEATURES, block_pattern, parse_block
from nullskip.bench import _machine
from nullskip.bench._contest import Shape
from nullskip.bench._labels import counted
from nullskip.bench._layer import Block

FLOATS = ("float32", "float16", "bfloat16")
EIGHT_BITS = ("int8", "float8_e4m3fn")


def add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str, **rules: Any) -> None:
    """An option that takes several values, and may be repeated."""
    parser.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=text, **rules)


def add_choices(parser: argparse.ArgumentParser, flag: str, metavar: str, names: Collection[str], default: str) -> None:
    add_list(parser, flag, metavar, f"any of {', '.join(names)} (default: {default})", choices=names)


def add_common(parser: argparse.ArgumentParser) -> None:
    """A benchmark for one device has set that as its default, and gets no flag for it."""
    if parser.get_default("device") is None:
        parser.add_argument("--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--threads", type=count, help="CPU threads (default: PyTorch's)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def dtypes(names: Iterable[str] | None, default: torch.dtype) -> list[torch.dtype]:
    return [getattr(torch, name) for name in dict.fromkeys(names or [])] or [default]


def block(text: str) -> Block:
    match = re.fullmatch(r"([1-9][0-9]{0,3})(?:[x×]([1-9][0-9]{0,3}))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not one or two sizes from 1 to 9999; write it as 64 or 32x64")
    return Block(int(match[1]), int(match[2] or match[1]))


def pattern(text: str) -> str:
    if sides := parse_block(text):
        return block_pattern(*sides)
    if text not in ("2:4", "unstructured", "double"):
        raise argparse.ArgumentTypeError(f"{text!r} is not unstructured, double, 2:4 or a block such as block:64")
    return text


def sparsity(text: str) -> float:
    if not re.fullmatch(r"0|0?\.[0-9]{1,6}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction from 0 to under 1; write 80% as 0.8")
    return float(text)


def shape(text: str) -> Shape:
    return Shape(*_sizes(text, 3, "three positive sizes; write it as 4096x11008x16"))


def weight_shape(text: str) -> tuple[int, ...]:
    return tuple(_sizes(text, 2, "two positive sizes; write it as 4096x11008"))


def attention_shape(text: str) -> tuple[int, ...]:
    return tuple(_sizes(text, 4, "four positive sizes; write it as 4x16x4096x64"))


def tokens(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 999999")
    return int(text)


def _sizes(text: str, rank: int, expected: str) -> list[int]:
    match = re.fullmatch("[x×]".join(["([0-9]+)"] * rank), text)
    sizes = [int(size) for size in match.groups()] if match else []
    if not sizes or min(sizes) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
    if max(sizes[:2]) > MAX_FEATURES:
        raise argparse.ArgumentTypeError(f"{text!r} is too large: out and in are each at most {MAX_FEATURES:,}")
    return sizes


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 9999")
    return int(text)


def _device(text: str) -> torch.device:
    if text == "cpu":
        return torch.device(text)
    match = re.fullmatch(r"cuda(?::(0|[1-9][0-9]*))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not supported; use cpu, cuda or cuda:N")
    backend = _machine.backends()["cuda"]
    if not backend.available:
        raise argparse.ArgumentTypeError(f"{text!r} is unavailable ({backend.detail}); use cpu")
    if int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"{text!r} is unavailable: PyTorch sees {counted(count, 'GPU')}")
    return torch.device(text)
