"""The hardware and the versions that a measurement belongs to."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import nullskip as ns
from nullskip._info import Backend
from nullskip.bench._labels import counted
from nullskip.bench._terminal import UsageError

# What a kernel that only reads reaches on an H100: 3.08 of its 3.35 TB/s, after a fixed delay.
_REACHABLE_BANDWIDTH = 0.92
_LAUNCH_US = 1.6


def backends() -> dict[str, Backend]:
    try:
        return ns.backends()
    except ValueError as refusal:  # of an environment variable
        raise UsageError(str(refusal)) from refusal


def best_device() -> torch.device:
    return torch.device("cuda" if backends()["cuda"].available else "cpu")


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_processor()}, {counted(torch.get_num_threads(), 'thread')}"


def versions() -> dict[str, str]:
    return {"nullskip": ns.__version__, "torch": str(torch.__version__), "python": platform.python_version()}


def describe(device: torch.device, tuned: bool | None = None, **gpu_peers: Callable[[], str]) -> dict[str, Any]:
    """`tuned` is None for a run that is tuned only in part. Each of `gpu_peers` gives a library's version."""
    found = versions()
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda)} | {name: version() for name, version in gpu_peers.items()}
    machine = {"device": str(device), "hardware": hardware(device), "versions": found}
    return machine if tuned is None else machine | {"tuned_kernel_params": tuned}


def read_floor_us(nbytes: int, device: torch.device) -> float | None:
    """An estimate of the time to do nothing but read `nbytes` from a GPU's memory."""
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    transfers_per_us = 2 * card.memory_clock_rate / 1e3  # two a cycle, and the clock is in kHz
    bytes_per_us = _REACHABLE_BANDWIDTH * transfers_per_us * card.memory_bus_width / 8
    return _LAUNCH_US + nbytes / bytes_per_us if bytes_per_us else None


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
