"""libnullskip.so through its C ABI (include/nullskip/c_api.h), and its refusals as Python exceptions."""

import ctypes
import math
import sys
from ctypes import POINTER, c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch


class Device(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("index", c_int32))


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rows", c_int64),
        ("cols", c_int64),
        ("device", Device),
        ("row_stride", c_int64),
        ("col_stride", c_int64),
    )


class Weight(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("pattern", c_int32),
        ("layout", c_int32),
        ("dtype", c_int32),
        ("out_features", c_int64),
        ("in_features", c_int64),
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("device", Device),
        ("block_rows", c_int32),
        ("block_cols", c_int32),
        ("blocks", c_int64),
        ("activations", c_int32),
        ("entries", c_int64),
        ("gapped", c_int32),
        ("fast_accum", c_int64),
    )


class Epilogue(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("bias", POINTER(Matrix)),
        ("activation", c_int32),
        ("residual", POINTER(Matrix)),
        ("x_scale", POINTER(Matrix)),
        ("out_scale", POINTER(c_float)),
    )


class Context(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("parallel_for", c_void_p),
        ("user", c_void_p),
        ("threads", c_int64),
    )


# These two are src/torch/explain.cpp's.
class Verdict(ctypes.Structure):
    _fields_ = (("kernel", c_char_p), ("reason", c_int32), ("stages", c_int32), ("splits", c_int32))


class CandidateRow(ctypes.Structure):
    _fields_ = (("kernel", c_char_p), ("refusal", c_char_p), ("estimated_us", c_double), ("measured_us", c_double))


def _load() -> ctypes.CDLL:
    # An editable install keeps the sources and the built library in different folders of the package's path.
    folders = list(sys.modules["nullskip"].__path__)
    for folder in folders:
        path = Path(folder, "libnullskip.so")
        if path.exists():
            return ctypes.CDLL(str(path))
    raise ImportError(f"nullskip: libnullskip.so is not in {', '.join(folders)}; build it with `pip install .`")


library = _load()
library.nullskip_last_error.restype = c_char_p
library.nullskip_version.restype = c_char_p
library.nullskip_kernel_count.restype = c_size_t

_EXCEPTIONS: dict[int, type[Exception]] = {1: ValueError, 2: TypeError, 3: ValueError, 5: torch.OutOfMemoryError}


def _last_error() -> str:
    return str(library.nullskip_last_error().decode(errors="replace"))


def check(status: int) -> None:
    """Raises the refusal that a C function's status stands for."""
    if status != 0:
        raise _EXCEPTIONS.get(status, RuntimeError)(_last_error())


def reraise_refusal(error: RuntimeError) -> None:
    """Gives a refusal from one of our ops its own type again: torch turns each into a RuntimeError."""
    kind = _EXCEPTIONS.get(library.nullskip_torch_take_refusal())
    message = _last_error()
    # The status may be left over from an earlier refusal inside a compiled graph, where nothing takes it.
    if kind is not None and message in str(error):
        raise kind(message) from None


def load_cpu(multiply_adds: int, values: torch.Tensor) -> None:
    """Has torch's threads share float32 multiply-adds, and then read contiguous float32 `values`, at the CPU's peak."""
    check(library.nullskip_torch_load_cpu(c_int64(multiply_adds), c_void_p(values.data_ptr()), c_int64(values.numel())))


def known(us: float) -> float | None:
    """The library gives NaN for a time that it does not have."""
    return None if math.isnan(us) else us


def version() -> str:
    return str(library.nullskip_version().decode())
