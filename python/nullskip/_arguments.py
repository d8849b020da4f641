"""The rules for the types of a product's arguments. The core checks shapes, devices and overlaps."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nullskip._format import (
    ACTIVATIONS,
    CODED_DTYPES,
    DTYPES,
    SCALED_DTYPES,
    STORAGE_DTYPES,
    Format,
    Packed,
    check_dtype,
    type_name,
)
from nullskip._ops import repack
from nullskip._tracing import is_exporting
from nullskip._weight import SparseWeight


class Problem(NamedTuple):
    """A call to `linear`, with its types settled."""

    x: Tensor
    parts: tuple[Packed, ...]  # a double's two factors, or the one matrix
    bias: Tensor | None
    residual: Tensor | None
    activation: int
    out_dtype: torch.dtype
    x_scale: Tensor | None  # [tokens]
    out_scale: float | None


def check_dense(operation: str, name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or isinstance(tensor, SparseWeight):
        raise TypeError(f"{operation}: {name} is a {type(tensor).__name__}, but must be a dense tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else type_name(tensor.layout)
        raise TypeError(f"{operation}: {name} is a {kind} tensor, but must be a dense one")


def transposed_pattern(operation: str) -> ValueError:
    return ValueError(
        f"{operation}: this product sums over the weight's rows, but it is packed for sums along its columns; use "
        "x @ W.t() or W @ x, or prune and pack the transposed matrix"
    )


def check_weight(operation: str, w: object) -> None:
    if not isinstance(w, SparseWeight):
        raise TypeError(f"{operation}: w is a {type(w).__name__}, but must be a SparseWeight; call pack() first")
    if w._transposed:
        raise transposed_pattern(operation)


def _check_type(operation: str, name: str, tensor: Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in allowed:
        names = " or ".join(type_name(dtype) for dtype in CODED_DTYPES if dtype in allowed)
        raise TypeError(f"{operation}: {name} is {type_name(tensor.dtype)}, but must be {names}; convert it with to()")


def broadcast(operation: str, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    # torch.compile gets `size in (wanted, 1)` wrong for a symbolic size.
    if tensor.dim() > len(shape) or not all(size == wanted or size == 1 for size, wanted in sizes):  # noqa: PLR1714
        raise ValueError(
            f"{operation}: {name} has shape {list(tensor.shape)}, which does not broadcast to {list(shape)}"
        )
    return tensor.expand(shape)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type that autocast would give a dense product of `x`, if it is on."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and not x.is_meta else None


def _token_scales(operation: str, x: Tensor, x_scale: Tensor | float) -> Tensor:
    if x.dtype not in SCALED_DTYPES:
        raise ValueError(f"{operation}: x_scale goes with 8-bit codes, but x is {type_name(x.dtype)}; leave it out")
    leading, tokens = tuple(x.shape[:-1]), math.prod(x.shape[:-1])
    if isinstance(x_scale, int | float):  # Unlike a copy from the host, a fill can be part of a CUDA graph.
        return x.new_full((1,), x_scale, dtype=torch.float32).expand(tokens)
    check_dense(operation, "x_scale", x_scale)
    _check_type(operation, "x_scale", x_scale, DTYPES)
    shape = tuple(x_scale.shape)
    if not any(shape == allowed for allowed in (leading, (*leading, 1), (tokens,))) and x_scale.numel() != 1:
        raise ValueError(
            f"{operation}: x_scale has shape {list(shape)}, but must be one number, or one a token: {list(leading)}"
        )
    return x_scale.flatten().float().expand(tokens)


def _check_out_scale(operation: str, out_scale: object, out_dtype: torch.dtype) -> None:
    if out_dtype not in SCALED_DTYPES:
        raise ValueError(
            f"{operation}: out_scale goes with 8-bit output, but the output is {type_name(out_dtype)}; leave it out"
        )
    if not isinstance(out_scale, int | float):
        raise TypeError(f"{operation}: out_scale is a {type(out_scale).__name__}, but must be a Python number")
    if not 0 < out_scale < math.inf:
        raise ValueError(f"{operation}: out_scale is {out_scale}, but must be positive and finite")


def _has_8_bit_products(form: Format) -> bool:
    """Whether the pattern's kernels read and write codes. Those of 2:4 and of blocks do."""
    return form.has_fixed_size or form.block is not None


def _float_types(w: SparseWeight) -> tuple[torch.dtype, ...]:
    """What x may be without autocast. Codes go with any float."""
    stored = [form.dtype for _, form in w._parts() if form.dtype not in SCALED_DTYPES]
    if not stored:
        return DTYPES
    return (w._dtype, stored[0]) if stored[0] == stored[-1] else (w._dtype,)


def cast_part(packed: Tensor, form: Format, dtype: torch.dtype) -> Packed:
    """Tensor cores need x and float values in one type. CPU kernels convert as they load.

    A double keeps its shift, since finding another would wait for the stream. Rounding to float16 adds at most 2^-11
    to a row's sum, which could tell only on an x of exactly the largest float16.
    """
    if not packed.is_cuda or form.dtype in SCALED_DTYPES:
        return packed, form
    target = form.changed(form.layout, dtype)
    return repack(packed, form, target), target


def _output_type(operation: str, form: Format, usual: torch.dtype, asked: object, out: Tensor | None) -> torch.dtype:
    dtype: Any = asked if asked is not None else usual if out is None else out.dtype
    if dtype not in DTYPES:
        allowed: tuple[torch.dtype, ...] = STORAGE_DTYPES if _has_8_bit_products(form) else DTYPES
        if _has_8_bit_products(form) and form.dtype == torch.int8:
            allowed = (*allowed, torch.int32)
        check_dtype(operation, "the output's type", dtype, allowed)
    if out is not None:
        _check_type(operation, "out", out, (dtype,))
        # torch's fallback for such a view corrupts memory in an op that returns nothing.
        if not torch.compiler.is_compiling() and out.is_neg():
            raise ValueError(f"{operation}: out is a lazily negated view, as conj().imag gives; use a plain tensor")
    return dtype  # type: ignore[no-any-return]


def _with_even_rows(x: Tensor) -> Tensor:
    """The ops copy an `x` whose leading dimensions have no single stride, such as attention's with `batch_first`.

    A compiled graph gets that copy itself, so that it can be merged into whatever makes `x`. Asking whether `x` is
    contiguous would fail on sizes that depend on data. An exported graph must not assume anything of the strides.
    """
    is_traced = type(x) is not Tensor or torch.compiler.is_compiling()
    if x.dim() < 3 or not is_traced or is_exporting():
        return x
    return x.flatten(0, -2).view(x.shape)


def result_dtype(x: Tensor, w: SparseWeight) -> torch.dtype:
    """The type of a product that asks for none."""
    return autocast_dtype(x) or (w._dtype if x.dtype in SCALED_DTYPES else x.dtype)


def settle(
    operation: str,
    x: Tensor,
    w: SparseWeight,
    bias: Tensor | None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    x_scale: Tensor | float | None = None,
    out_scale: float | None = None,
) -> Problem:
    """Checks the arguments and applies autocast. Whether `w` is transposed is the caller's concern."""
    check_dense(operation, "x", x)
    for name, tensor in (("the bias", bias), ("the residual", residual), ("out", out)):
        if tensor is not None:
            check_dense(operation, name, tensor)
    if x.dim() == 0:
        raise ValueError(f"{operation}: x is a scalar, but must have the shape [..., in]")
    if activation not in ACTIVATIONS:
        raise ValueError(f"{operation}: the activation is {activation!r}, but must be one of {ACTIVATIONS}")

    parts, form, cast = w._parts(), w._format, autocast_dtype(x)
    related = _float_types(w) if cast is None else DTYPES
    takes_codes = form.dtype in SCALED_DTYPES and _has_8_bit_products(form)
    _check_type(operation, "x", x, (*DTYPES, form.dtype) if takes_codes else related)
    if cast is not None and x.dtype not in SCALED_DTYPES:
        x, parts = x.to(cast), tuple(cast_part(*part, cast) for part in parts)

    out_dtype = _output_type(operation, form, result_dtype(x, w), out_dtype, out)
    if out_dtype in DTYPES:
        related = (*related, out_dtype)
    if bias is not None:
        _check_type(operation, "the bias", bias, (*related, torch.float32))
    if residual is not None:
        _check_type(operation, "the residual", residual, related)
        residual = broadcast(operation, "the residual", residual, (*x.shape[:-1], form.out_features))
    scales = None if x_scale is None else _token_scales(operation, x, x_scale)
    if out_scale is not None:
        _check_out_scale(operation, out_scale, out_dtype)
    x = _with_even_rows(x)
    return Problem(x, parts, bias, residual, ACTIVATIONS.index(activation), out_dtype, scales, out_scale)
