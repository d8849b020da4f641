"""The products of a torch BSR tensor and a dense one. src/torch/bsr.cpp packs the former for each call."""

# Parameters keep torch's names. Those that steer its Triton kernel have no effect here.
# ruff: noqa: A002, ARG001

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nullskip._arguments import broadcast, check_dense
from nullskip._autograd import is_tracked, without_backward
from nullskip._format import DTYPES, check_dtype, type_name
from nullskip._ops import call, define, ops
from nullskip._untraced import untraced
from nullskip.compat._operands import check_scalars
from nullskip.compat._plans import NO_PLAN, cache

Grid = tuple[int | None, int | None, int | None] | None

_OPERATION = "bsr_dense_addmm"
_FACTOR_DTYPES = (*DTYPES, torch.int8)
_TERM_DTYPES = (*_FACTOR_DTYPES, torch.float64, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool)


@define(
    "bsr_addmm(Tensor starts, Tensor columns, Tensor values, int in_features, Tensor order, int alarm, Tensor dense, "
    "float alpha, int given, Tensor term, Tensor left, Tensor right, Tensor(a!) out) -> ()"
)
def _bsr_addmm(*_arguments: Any) -> None:
    """It only writes to `out`."""


class _Terms(NamedTuple):
    """out = alpha * left * (bsr @ dense) * right + term. The last three have the batch dimensions of `out`."""

    alpha: float = 1
    term: Tensor | None = None
    left: Tensor | None = None  # [..., rows]
    right: Tensor | None = None  # [..., columns]


def _run(parts: tuple[Tensor, ...], in_features: int, dense: Tensor, terms: _Terms, out: Tensor) -> None:
    """One sparse matrix, times one dense matrix or a batch of them."""
    starts, columns, values = parts
    alpha, term, left, right = terms
    order = cache.order(starts, columns, in_features, values.shape[1:]) if dense.is_cuda else NO_PLAN
    given = (term is not None) + 2 * (left is not None) + 4 * (right is not None)
    optional = dense if term is None else term, dense if left is None else left, dense if right is None else right
    call(
        ops.bsr_addmm.default._op, *parts, in_features, order, cache.alarm_address, dense, alpha, given, *optional, out
    )


def _run_batch(bsr: Tensor, dense: Tensor, terms: _Terms, out: Tensor) -> None:
    parts: tuple[Tensor, ...] = bsr.crow_indices(), bsr.col_indices(), bsr.values()
    in_features = bsr.shape[-1]
    if out.dim() == 2:
        return _run(parts, in_features, dense, terms, out)
    batch, own = out.shape[:-2], bsr.dim() - 2
    dense = dense.expand(*batch, *dense.shape[-2:])
    parts = tuple(part.expand(*batch, *part.shape[own:]) for part in parts)
    # Along the last dimension, one call can serve all that share the sparse matrix and the factors.
    shared = all(each is None or each.stride(len(batch) - 1) == 0 for each in (*parts, terms.left, terms.right))
    for index in itertools.product(*map(range, batch[:-1] if shared else batch)):
        first = (*index, 0) if shared else index
        term, left, right = (
            None if each is None else each[at] for each, at in zip(terms[1:], (index, first, first), strict=True)
        )
        _run(
            tuple(part[first] for part in parts),
            in_features,
            dense[index],
            _Terms(terms.alpha, term, left, right),
            out[index],
        )
    return None


def _store(values: Tensor, out: Tensor) -> Tensor:
    """As in the kernels, an integer result is rounded, and saturates."""
    if not out.is_floating_point():
        limits = torch.iinfo(out.dtype)
        values = values.double().round().clamp_(limits.min, limits.max)
    return out.copy_(values)


def _compute(bsr: Tensor, dense: Tensor, terms: _Terms, out: Tensor) -> Tensor:
    """The kernels scale columns only for int8, add only floats, and write int32 only as bare sums."""
    alpha, term, left, right = terms
    integers, dtype = dense.dtype is torch.int8, out.dtype
    if dtype is torch.int32:
        fused = alpha == 1 and term is left is right is None
    else:
        fused = (integers or right is None) and all(each is None or each.dtype in DTYPES for each in terms[1:])
    if fused:
        _run_batch(bsr, dense, terms, out)
        return out
    sums = torch.empty(out.shape, dtype=torch.int32 if integers else torch.float32, device=out.device)
    _run_batch(bsr, dense, _Terms(), sums)
    result = sums.double() if integers else sums
    for factor in (alpha, None if left is None else left.unsqueeze(-1), None if right is None else right.unsqueeze(-2)):
        if factor is not None:
            result *= factor
    if term is not None:
        result += term
    return _store(result, out)


def _result_shape(bsr: Tensor, dense: Tensor) -> tuple[int, ...]:
    if not isinstance(bsr, Tensor) or bsr.layout != torch.sparse_bsr:
        kind = type_name(bsr.layout) if isinstance(bsr, Tensor) else type(bsr).__name__
        raise TypeError(f"{_OPERATION}: the sparse factor is {kind}, but must be BSR; call to_sparse_bsr() on it")
    check_dense(_OPERATION, "the dense factor", dense)
    check_dtype(_OPERATION, "the dense factor", dense.dtype, _FACTOR_DTYPES)
    if bsr.dtype is not dense.dtype:
        raise TypeError(
            f"{_OPERATION}: the sparse factor is {type_name(bsr.dtype)}, but the dense one is {type_name(dense.dtype)};"
            " convert one with to()"
        )
    left, right = bsr.shape, dense.shape
    if bsr.dense_dim() != 0 or len(right) < 2 or left[-1] != right[-2]:
        raise ValueError(f"{_OPERATION}: a BSR matrix of {list(left)} cannot multiply a dense one of {list(right)}")
    if len(left) == 2:
        return *right[:-2], left[0], right[-1]
    try:
        return *torch.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]
    except RuntimeError:
        raise ValueError(f"{_OPERATION}: the batches of {list(left)} and {list(right)} do not broadcast") from None


def _output(out: Tensor | None, shape: tuple[int, ...], dense: Tensor, dtype: torch.dtype) -> Tensor:
    if out is None:
        return dense.new_empty(shape, dtype=dtype)
    check_dense(_OPERATION, "out", out)
    check_dtype(_OPERATION, "out", out.dtype, (*_FACTOR_DTYPES, torch.int32) if dense.dtype is torch.int8 else DTYPES)
    if out.shape != shape:
        raise ValueError(f"{_OPERATION}: out has shape {list(out.shape)}, but must be {list(shape)}")
    if len(shape) > 2 and _overlaps_itself(out):
        raise ValueError(f"{_OPERATION}: out overlaps itself; give it memory of its own")
    return out


def _overlaps_itself(tensor: Tensor) -> bool:
    span, nested = 1, True
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        nested &= size == 1 or stride >= span
        span += (size - 1) * stride
    if nested or tensor.numel() == 0:
        return False
    if span < tensor.numel():
        return True
    offsets = torch.arange(span, device="cpu").as_strided(tensor.shape, tensor.stride())
    return len(torch.unique(offsets)) < tensor.numel()


def _needs_buffer(out: Tensor, bsr: Tensor, operands: list[Tensor], dense: Tensor) -> bool:
    """A batch runs matrix by matrix, so a later one could read what an earlier one wrote, or be refused after it."""
    others = (each for each in operands if each is dense or each is not out)
    return bsr.dim() > 2 or any(torch._C._is_alias_of(each, out) for each in others)  # type: ignore[attr-defined]


def _check_term(name: str, term: Any) -> None:
    check_dense(_OPERATION, name, term)
    check_dtype(_OPERATION, name, term.dtype, _TERM_DTYPES)


def _factors(name: str, factors: Tensor | None, batch: tuple[int, ...], size: int) -> Tensor | None:
    """As in torch, any shape will do that has the right number. Here they may also be shared by the batch."""
    if factors is None:
        return None
    _check_term(name, factors)
    if factors.numel() == size:
        return factors.reshape(size).expand(*batch, size)
    if factors.numel() != math.prod(batch) * size:
        raise ValueError(f"{_OPERATION}: {name} has shape {list(factors.shape)}, but must hold {[*batch, size]}")
    return factors.reshape(*batch, size)


@untraced
def _addmm(
    input: Tensor | None,
    bsr: Tensor,
    dense: Tensor,
    scalars: tuple[float, float] = (0, 1),
    factors: tuple[Tensor | None, Tensor | None] = (None, None),
    out: Tensor | None = None,
    *,
    int32: bool = False,
) -> Tensor:
    (beta, alpha), shape = scalars, _result_shape(bsr, dense)
    check_scalars(_OPERATION, beta, alpha)
    result = _output(out, shape, dense, torch.int32 if int32 and dense.dtype is torch.int8 else dense.dtype)
    left, right = (
        _factors("left_alpha", factors[0], shape[:-2], shape[-2]),
        _factors("right_alpha", factors[1], shape[:-2], shape[-1]),
    )
    inputs = [each for each in (bsr, dense, left, right, out, None if beta == 0 else input) if each is not None]
    device = dense.device
    for each in inputs:
        if isinstance(each, Tensor) and each.device != device:
            raise ValueError(f"{_OPERATION}: an operand is on {each.device}, but the dense factor is on {device}")

    def compute() -> Tensor:
        term = None
        if input is not None and beta != 0:
            term = broadcast(_OPERATION, "the input", input, shape)
            if beta != 1:  # In 16 bits, this could overflow or round where the sum does not.
                term = ((input.float() if input.dtype in DTYPES else input.double()) * beta).expand(shape)
        if alpha == 0 or result.numel() == 0:  # as in torch, the factors are then not read
            return result.zero_() if term is None else _store(term, result)
        terms = _Terms(alpha, term, left, right)
        if out is not None and len(shape) > 2 and _needs_buffer(out, bsr, inputs, dense):
            return out.copy_(_compute(bsr, dense, terms, torch.empty_like(out)))
        return _compute(bsr, dense, terms, result)

    if beta != 0:
        _check_term("the input", input)
    if out is None:
        return without_backward(compute, inputs if result.is_floating_point() else [])
    if is_tracked(inputs):
        raise ValueError(f"{_OPERATION}: out= cannot record gradients, but an argument requires them; use no_grad()")
    torch.autograd.graph.increment_version(compute())
    return out


def bsr_dense_addmm(
    input: Tensor,
    bsr: Tensor,
    dense: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    left_alpha: Tensor | None = None,
    right_alpha: Tensor | None = None,
    out: Tensor | None = None,
    skip_checks: bool = False,
    max_grid: Grid = None,
    meta: dict[str, Any] | None = None,
) -> Tensor:
    """`beta * input + left_alpha[:, None] * alpha * (bsr @ dense) * right_alpha`. Batch dimensions broadcast.

    With a `beta` of 0, `input` is not read. An integer result saturates.
    """
    return _addmm(input, bsr, dense, (beta, alpha), (left_alpha, right_alpha), out)


def _int_bsr_dense_addmm(
    input: Tensor,
    bsr: Tensor,
    dense: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    left_alpha: Tensor | None = None,
    right_alpha: Tensor | None = None,
    out: Tensor | None = None,
    skip_checks: bool = False,
    max_grid: Grid = None,
    meta: dict[str, Any] | None = None,
) -> Tensor:
    """As `bsr_dense_addmm`, but int8 factors give int32 unless there is an `out`."""
    return _addmm(input, bsr, dense, (beta, alpha), (left_alpha, right_alpha), out, int32=True)


def bsr_dense_mm(
    bsr: Tensor,
    dense: Tensor,
    *,
    out: Tensor | None = None,
    skip_checks: bool = False,
    max_grid: Grid = None,
    meta: dict[str, Any] | None = None,
) -> Tensor:
    """`bsr @ dense`. Batch dimensions broadcast."""
    return _addmm(None, bsr, dense, out=out)
