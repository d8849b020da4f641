"""torch.ops.nullskip: the schemas and fake kernels. Most of the real kernels are in src/torch/.

A packed weight travels as its bytes and its `Format`. An absent tensor is the weight's bytes once more.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from nullskip import _native, _storage
from nullskip._format import CODED_DTYPES, DTYPE_CODES, SCALED_DTYPES, Format

_Fake = TypeVar("_Fake", bound=Callable[..., Any])

_library = torch.library.Library("nullskip", "DEF")

WEIGHT = "Tensor weight, int tag, SymInt out_features, SymInt in_features"
_LINEAR = f"Tensor x, {WEIGHT}, Tensor bias, Tensor residual, int activation"
_SCALES = "Tensor x_scale, float out_scale"
_DOUBLE_LINEAR = (
    "Tensor x, Tensor first, int first_tag, int inner, int in_features, Tensor second, int second_tag, "
    "int out_features, Tensor shift, Tensor bias, Tensor residual, int activation"
)
# One of the layers that share an input. Unless it is a double, its second tag is -1.
_MEMBER = (
    "Tensor first{0}, int first_tag{0}, int first_out{0}, Tensor second{0}, int second_tag{0}, int second_out{0}, "
    "Tensor shift{0}, Tensor bias{0}, int activation{0}"
)
MOST_TOGETHER = 3

# An op that may wait for the stream, and so cannot be part of a CUDA graph.
WAITS = torch.Tag.cudagraph_unsafe


def define(schema: str, *tags: torch.Tag) -> Callable[[_Fake], _Fake]:
    """Defines an op whose fake kernel is the decorated function."""

    def decorate(fake: _Fake) -> _Fake:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        torch.library.register_fake(f"nullskip::{name}", fake, lib=_library)
        # Autograd is dealt with above the ops, so a call need not pay for torch's fallback.
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return fake

    return decorate


def implement(name: str, kernel: Callable[..., Any]) -> None:
    """Gives an op a real kernel in Python."""
    _library.impl(name, kernel, "CompositeExplicitAutograd")


def _check_operands(x: Tensor, weight: Tensor, out_features: int, in_features: int, terms: dict[str, Any]) -> None:
    """A call with just one operand on the meta device comes here too, and must not pass for done."""
    for name, tensor in {"x": x, **terms}.items():
        if isinstance(tensor, Tensor) and tensor.device != weight.device:
            raise ValueError(
                f"linear: {name} is on {tensor.device}, but the weight is on {weight.device}; move them to one device"
            )
    if x.shape[-1] != in_features:
        raise ValueError(
            f"linear: x has {x.shape[-1]} features, but a weight of shape [{out_features}, {in_features}] "
            f"takes {in_features}"
        )


@define(f"linear_out({_LINEAR}, Tensor(a!) y) -> ()")
@define(f"scaled_linear_out({_LINEAR}, {_SCALES}, Tensor(a!) y) -> ()")
def _linear_out(x: Tensor, weight: Tensor, _tag: int, out_features: int, in_features: int, *terms: Any) -> None:
    named = dict(zip(("the bias", "the residual", "the activation", "x_scale"), terms[:-1], strict=False))
    _check_operands(x, weight, out_features, in_features, {**named, "out": terms[-1]})


@define(f"linear({_LINEAR}, int out_dtype) -> Tensor")
@define(f"scaled_linear({_LINEAR}, {_SCALES}, int out_dtype) -> Tensor")
def _linear(x: Tensor, weight: Tensor, tag: int, out_features: int, in_features: int, *terms: Any) -> Tensor:
    _linear_out(x, weight, tag, out_features, in_features, *terms)
    return x.new_empty((*x.shape[:-1], out_features), dtype=CODED_DTYPES[terms[-1]])


@define(f"linear_transposed({_LINEAR}, int out_dtype) -> Tensor")
def _linear_transposed(*arguments: Any) -> Tensor:
    y = _linear(*arguments)
    return y.new_empty((y.shape[-1], math.prod(y.shape[:-1])))


@define(
    f"mlp(Tensor x, {WEIGHT}, Tensor bias, int activation, Tensor second, int second_tag, int second_out_features, "
    "int second_in_features, Tensor second_bias, int out_dtype) -> Tensor"
)
def _mlp(*arguments: Any) -> Tensor:
    first, second, out_dtype = arguments[:6], arguments[7:-1], arguments[-1]
    return _linear(_linear(*first, out_dtype), *second, out_dtype)


@define(f"double_linear_out({_DOUBLE_LINEAR}, Tensor(a!) y) -> ()")
def _double_linear_out(x: Tensor, first: Tensor, tag: int, _inner: int, in_features: int, *rest: Any) -> None:
    _second, _second_tag, out_features, _shift, *terms = rest
    _linear_out(x, first, tag, out_features, in_features, *terms)


@define(f"double_linear({_DOUBLE_LINEAR}, int out_dtype) -> Tensor")
def _double_linear(x: Tensor, first: Tensor, tag: int, _inner: int, in_features: int, *rest: Any) -> Tensor:
    _second, _second_tag, out_features, _shift, *terms = rest
    return _linear(x, first, tag, out_features, in_features, *terms)


@define(
    f"linear_together(Tensor x, int in_features, int count, {', '.join(map(_MEMBER.format, range(MOST_TOGETHER)))}, "
    "int out_dtype) -> (Tensor, Tensor, Tensor)"
)
def _linear_together(x: Tensor, in_features: int, count: int, *rest: Any) -> tuple[Tensor, ...]:
    """The results of the members beyond `count` are empty."""
    length, out_dtype = len(rest) // MOST_TOGETHER, rest[-1]

    def result(index: int) -> Tensor:
        if index >= count:
            return x.new_empty(0, dtype=CODED_DTYPES[out_dtype])
        first, tag, first_out, _, second_tag, second_out, _, bias, _ = rest[index * length :][:length]
        return _linear(x, first, tag, first_out if second_tag < 0 else second_out, in_features, bias, out_dtype)

    return tuple(map(result, range(MOST_TOGETHER)))


@define(f"gated_linear(Tensor x, int in_features, {_MEMBER.format(0)}, {_MEMBER.format(1)}, int out_dtype) -> Tensor")
def _gated_linear(x: Tensor, in_features: int, *rest: Any) -> Tensor:
    members = rest[:-1]
    return _linear_together(x, in_features, 2, *members, *members[: len(members) // 2], rest[-1])[0]


@define(f"quantize(Tensor x, int dtype={DTYPE_CODES[torch.int8]}) -> (Tensor, Tensor)")
def _quantize(x: Tensor, dtype: int = DTYPE_CODES[torch.int8]) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=CODED_DTYPES[dtype]), x.new_empty(x.shape[:-1], dtype=torch.float32)


@define("prune(Tensor dense, int pattern) -> Tensor")
@define("prune_blocks(Tensor dense, int tag, float sparsity) -> Tensor", WAITS)
@define("prune_unstructured(Tensor dense, float sparsity) -> Tensor", WAITS)
def _prune(dense: Tensor, *_how: Any) -> Tensor:
    return dense.new_empty(dense.shape)


@define("find_block(Tensor dense) -> (int, int)", WAITS)
def _find_block(_dense: Tensor) -> tuple[int, int]:
    return 0, 0


def new_weight(like: Tensor, form: Format, *stored: Any) -> Tensor:
    """A weight whose values are unknown stores none."""
    return _storage.held(like.new_empty(form.packed_bytes(*stored), dtype=torch.uint8), form)


@define("pack(Tensor dense, int tag) -> Tensor", WAITS)
@define("pack_codes(Tensor codes, Tensor scales, int tag) -> Tensor", WAITS)
def _pack(dense: Tensor, *rest: Any) -> Tensor:
    return new_weight(dense, Format(rest[-1], *map(int, dense.shape)))


@define(
    "pack_csr(Tensor starts, Tensor columns, Tensor values, Tensor scales, int tag, int out_features, int in_features) "
    "-> Tensor",
    WAITS,
)
def _pack_csr(starts: Tensor, _columns: Tensor, _values: Tensor, _scales: Tensor, *form: int) -> Tensor:
    return new_weight(starts, Format(*form))


@define(f"unpack_csr({WEIGHT}) -> (Tensor, Tensor, Tensor, Tensor)", WAITS)
def _unpack_csr(weight: Tensor, tag: int, out_features: int, in_features: int) -> tuple[Tensor, ...]:
    """Gives starts, columns, values, and scales if the values are codes."""
    dtype, count = Format(tag, out_features, in_features).dtype, torch.library.get_ctx().new_dynamic_size()
    return (
        weight.new_empty(out_features + 1, dtype=torch.int64),
        weight.new_empty(count, dtype=torch.int64),
        weight.new_empty(count, dtype=dtype),
        weight.new_empty(out_features if dtype in SCALED_DTYPES else 0, dtype=torch.float32),
    )


@define(f"find_shift({WEIGHT}) -> Tensor", WAITS)
def _find_shift(weight: Tensor, *_form: int) -> Tensor:
    return _storage.hold_shift(0, weight.device)


@define(f"unpack({WEIGHT}, int dtype) -> Tensor")
def _unpack(weight: Tensor, _tag: int, out_features: int, in_features: int, dtype: int) -> Tensor:
    return weight.new_empty((out_features, in_features), dtype=CODED_DTYPES[dtype])


@define(f"repack({WEIGHT}, int new_tag) -> Tensor")
@define(f"pack_blocks({WEIGHT}, int new_tag) -> Tensor", WAITS)
def _repack(weight: Tensor, tag: int, out_features: int, in_features: int, new_tag: int) -> Tensor:
    stored = _storage.stored(weight, Format(tag, out_features, in_features))
    return new_weight(weight, Format(new_tag, out_features, in_features), *stored)


@define(f"copy_blocks({WEIGHT}, Device device, bool non_blocking) -> Tensor", WAITS)
def _copy_blocks(
    weight: Tensor, tag: int, out_features: int, in_features: int, device: torch.device, non_blocking: bool
) -> Tensor:
    """The real kernel too. As an op, it keeps the size of the storage out of a compiled graph."""
    form = Format(tag, out_features, in_features)
    return _storage.held(_storage.whole(weight, form).to(device, non_blocking=non_blocking, copy=True), form)


@define(f"validate({WEIGHT}) -> ()")
def _validate(*_weight: Any) -> None:
    """A fake weight has no bytes to check."""


@define("refuse_backward(Tensor gradient) -> Tensor")
def _refuse_backward(gradient: Tensor) -> Tensor:
    return gradient.new_empty(())


def raise_no_backward(_gradient: Tensor) -> NoReturn:
    raise NotImplementedError(
        "backward: a SparseWeight has no gradients of its own, and none pass through an 8-bit x or result; freeze the "
        "weight with requires_grad_(False), or train its values after nullskip.train.unfreeze(model)"
    )


implement("copy_blocks", _copy_blocks)
implement("refuse_backward", raise_no_backward)
_native.check(_native.library.nullskip_torch_register())

ops = torch.ops.nullskip


def call(op: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Calls one of the ops; a refusal comes out as a ValueError or TypeError."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        _native.reraise_refusal(error)
        raise


def pack_dense(dense: Tensor, scales: Tensor | None, form: Format) -> Tensor:
    """The bytes in `form`. A matrix of codes comes with a scale a row."""
    if scales is None:
        return call(ops.pack.default, dense, form.tag)
    return call(ops.pack_codes.default, dense, scales, form.tag)


def copy_to(packed: Tensor, form: Format, device: torch.device, non_blocking: bool = False) -> Tensor:
    """A copy of the bytes as they are."""
    if form.has_fixed_size:
        return packed.to(device, non_blocking=non_blocking, copy=True)
    return call(ops.copy_blocks.default, packed, *form, device, non_blocking)


def repack(packed: Tensor, source: Format, target: Format) -> Tensor:
    """The bytes in another layout or storage type, on the same device. Copies only if the two differ."""
    return packed if source == target else call(ops.repack.default, packed, *source, target.tag)
