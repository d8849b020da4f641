"""torch's 2:4 tensor classes, around one SparseWeight or two. _semi_ops.py and _semi_products.py fill their table.

Unlike a SparseWeight, such a tensor has the type of its codes, and it works below autograd: torch's own formulas give
the gradients of its products, and its own gradient is dense.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from nullskip._autograd import is_tracked, without_backward
from nullskip._eager import try_linear
from nullskip._format import SCALED_DTYPES, STORAGE_DTYPES
from nullskip._gradient import as_rows
from nullskip._pack import as_matrix, pack
from nullskip._untraced import untraced
from nullskip._weight import Handler, SparseWeight
from nullskip.compat._tile_masks import check_mask, transposed_mask
from nullskip.compat._tiles import pruned_both_ways, sparse_semi_structured_apply_dense

_Self = TypeVar("_Self", bound="SparseSemiStructuredTensor")
_Options = tuple[bool, bool, int]  # whether the mask is that of the transpose; fuse_transpose; alg_id

_INNER = ("packed", "packed_t", "_mask")
_MATMULS = (torch.matmul, Tensor.matmul)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_BUILT_IN: dict[object, Handler] = {}


def pack_2_4(operation: str, dense: Tensor) -> SparseWeight:
    matrix = as_matrix(operation, dense, STORAGE_DTYPES)
    try:
        return pack(matrix, "2:4")
    except ValueError as refusal:
        raise ValueError(f"{operation}: {str(refusal).removeprefix('pack: ')}") from None


def _shown_dtype(w: SparseWeight) -> torch.dtype:
    return w.storage_dtype if w.storage_dtype in SCALED_DTYPES else w._dtype


class _SameMatrix(torch.autograd.Function):
    """`source` in another form, which is the same matrix but for the zeros outside `mask`."""

    @staticmethod
    def forward(ctx: Any, _source: Tensor, convert: Callable[[], Tensor], mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(mask)
        return convert()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        return gradient if mask is None else sparse_semi_structured_apply_dense(gradient, mask), None, None


def _converted(source: Tensor, convert: Callable[[], Tensor], mask: Tensor | None = None) -> Any:
    return _SameMatrix.apply(source, convert, mask) if is_tracked([source]) else convert()


def _matmul(input: Tensor, other: Tensor) -> Tensor:  # noqa: A002
    """torch would expand the sparse factor for some batches."""
    if input.dim() == other.dim() == 2:
        return torch.mm(input, other)
    if input.dim() == 0 or other.dim() == 0:
        raise ValueError("matmul: a factor is a scalar, but must have one dimension or more")
    if isinstance(other, SparseSemiStructuredTensor):
        return torch.mm(as_rows(input), other).view(*input.shape[:-1], other.shape[1])
    return _matmul(other, input.t()) if other.dim() == 1 else _matmul(other.mT, input.t()).mT.contiguous()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:  # noqa: A002
    if not torch.compiler.is_compiling() and isinstance(weight, SparseSemiStructuredTensor):
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(input, weight, bias)
        packed = weight.packed
        plain = packed is not None and not tracked and packed.storage_dtype not in SCALED_DTYPES
        if plain and weight.SPARSE_DISPATCH == _BUILT_IN and (y := try_linear(input, packed, bias)) is not None:  # type: ignore[arg-type]
            return y
    if bias is not None and bias.dim() == 1 and input.dim() > 0:
        y = torch.addmm(bias, input if input.dim() == 2 else as_rows(input), weight.t())
        return y.view(*input.shape[:-1], weight.shape[0])
    y = _matmul(input, weight.t())
    return y if bias is None else y + bias


class SparseSemiStructuredTensor(Tensor):
    """A 2:4 matrix. `packed` is its SparseWeight and `packed_t` that of its transpose, and either may be None."""

    __module__ = "nullskip.compat"

    SPARSE_DISPATCH: ClassVar[dict[object, Handler]] = {}
    _DEFAULT_ALG_ID = 0
    _FORCE_CUTLASS = False
    _FUSE_TRANSPOSE = False

    meta = meta_t = None
    packed: SparseWeight | None
    packed_t: SparseWeight | None
    fuse_transpose_cusparselt: bool
    alg_id_cusparselt: int
    _mask: Tensor | None
    _mask_is_transposed: bool  # so that t() launches nothing

    def __new__(
        cls: type[_Self],
        shape: Sequence[int],
        packed: SparseWeight | None,
        meta: Tensor | None,  # noqa: ARG004
        packed_t: SparseWeight | None,
        meta_t: Tensor | None,  # noqa: ARG004
        compressed_swizzled_bitmask: Tensor | None,
        fuse_transpose_cusparselt: bool = False,
        alg_id_cusparselt: int = 0,
        requires_grad: bool = False,
    ) -> _Self:
        """Joins what `sparse_semi_structured_tile` or `sparse_semi_structured_apply` gave."""
        name, size = cls.__name__, tuple(shape)
        parts = {key: part for key, part in (("packed", packed), ("packed_t", packed_t)) if part is not None}
        if not parts:
            raise ValueError(f"{name}: packed and packed_t are both None, but one must be given")
        for key, part in parts.items():
            if not isinstance(part, SparseWeight) or part.pattern != "2:4" or part._transposed:
                raise TypeError(
                    f"{name}: {key} must be a 2:4 SparseWeight, from sparse_semi_structured_tile() or pack()"
                )
            if part.shape != (wanted := size if key == "packed" else size[::-1]):
                raise ValueError(f"{name}: {key} has shape {list(part.shape)}, but must be {list(wanted)}")
        first, *_ = parts.values()
        if len({(_shown_dtype(part), part.device) for part in parts.values()}) > 1:
            raise ValueError(f"{name}: packed is {packed}, but packed_t is {packed_t}; give both one type and device")
        inner: dict[str, Tensor] = {key: part.detach() for key, part in parts.items()}
        if compressed_swizzled_bitmask is not None:
            check_mask(name, compressed_swizzled_bitmask, (size[0], size[1]), first.device)
            inner["_mask"] = compressed_swizzled_bitmask
        options = False, bool(fuse_transpose_cusparselt), alg_id_cusparselt
        result: Any = without_backward(lambda: cls._wrap(inner, options), list(parts.values()))
        return result.requires_grad_() if requires_grad else result  # type: ignore[no-any-return]

    @classmethod
    def _wrap(cls: type[_Self], inner: dict[str, Any], options: _Options) -> _Self:
        part = inner["packed" if "packed" in inner else "packed_t"]
        shape = part._format[1:][:: 1 if "packed" in inner else -1]
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=_shown_dtype(part), device=part._packed.device)
        tensor.packed, tensor.packed_t, tensor._mask = (inner.get(name) for name in _INNER)
        tensor._mask_is_transposed, tensor.fuse_transpose_cusparselt, tensor.alg_id_cusparselt = options
        return tensor

    def _inner(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _INNER if getattr(self, name) is not None}

    def _options(self) -> _Options:
        return self._mask_is_transposed, self.fuse_transpose_cusparselt, self.alg_id_cusparselt

    @classmethod
    @untraced
    def _from_dense(cls, operation: str, dense: Tensor, fuse_transpose: bool, alg_id: int) -> Any:
        inner = {"packed": pack_2_4(operation, dense)}
        options = False, bool(fuse_transpose or cls._FUSE_TRANSPOSE), alg_id or cls._DEFAULT_ALG_ID
        return _converted(dense, lambda: cls._wrap(inner, options))

    @classmethod
    def from_dense(cls, original_tensor: Tensor, alg_id: int = 0) -> "SparseSemiStructuredTensor":
        """Packs a matrix that is 2:4 already, and refuses any other."""
        result: SparseSemiStructuredTensor = cls._from_dense("from_dense", original_tensor, False, alg_id)
        return result

    @classmethod
    @untraced
    def prune_dense_static_sort(cls, original_tensor: Tensor, algorithm: str = "") -> "SparseSemiStructuredTensor":
        """Prunes each tile of 4x4 so that the matrix and its transpose are both 2:4, and packs both."""
        with torch.no_grad():
            both = pruned_both_ways("prune_dense_static_sort", original_tensor, algorithm)
        inner = {"packed": both.weight, "packed_t": both.transposed, "_mask": both.mask}
        result: SparseSemiStructuredTensor = _converted(
            original_tensor, lambda: cls._wrap(inner, (False, False, 0)), inner["_mask"]
        )
        return result

    @classmethod
    def _load_dispatch_table(cls, custom_dispatch_table: dict[object, Handler] | None = None) -> None:
        """Adds to this class's table, or overrides it. An entry is `op: function(func, types, args, kwargs)`."""
        cls.SPARSE_DISPATCH = {**cls.SPARSE_DISPATCH, **(custom_dispatch_table or {})}

    @property
    def compressed_swizzled_bitmask(self) -> Tensor | None:
        return transposed_mask(self._mask) if self._mask is not None and self._mask_is_transposed else self._mask

    def _unpacked(self) -> Tensor:
        part: Any = self.packed if self.packed is not None else self.packed_t
        dense: Tensor = part.to_dense().to(_shown_dtype(part))
        return dense if part is self.packed else dense.t().contiguous()

    def to_dense(self) -> Tensor:  # type: ignore[override]
        dense: Tensor = _converted(self, self._unpacked)
        return dense

    # torch's own operators swallow a TypeError, and with it the reason for a refusal.
    def __matmul__(self, other: object) -> Tensor:
        return torch.matmul(self, other) if isinstance(other, Tensor) else NotImplemented

    def __rmatmul__(self, other: object) -> Tensor:
        return torch.matmul(other, self) if isinstance(other, Tensor) else NotImplemented

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={self.shape})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[type, _Options]]:
        return list(self._inner()), (type(self), self._options())

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], metadata: tuple[Any, _Options], *_layout: object) -> Any:
        return metadata[0]._wrap(inner, metadata[1])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and "out" not in kwargs:
            return _linear(*args, **kwargs)
        if func in _MATMULS and "out" not in kwargs:
            return _matmul(*args, **kwargs)
        if func == _SET_DATA:  # torch would keep the old packed forms
            raise TypeError(f"data =: a {cls.__name__} cannot take new data; use copy_(), or make a new parameter")
        return torch._C._disabled_torch_function_impl(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler, kwargs = cls.SPARSE_DISPATCH.get(func.overloadpacket), kwargs or {}
        # Under inference_mode, composite ops such as `to` arrive whole.
        result = func.decompose(*args, **kwargs) if handler is None else handler(func, types, args, kwargs)
        if result is NotImplemented:
            raise NotImplementedError(
                f"{func}: a {cls.__name__} does not support this op; call to_dense() first, or add the op to its "
                "SPARSE_DISPATCH"
            )
        return result


class SparseSemiStructuredTensorCUSPARSELT(SparseSemiStructuredTensor):
    """The name of torch's default class. Both run nullskip's kernels."""

    __module__ = "nullskip.compat"
    BACKEND = "cusparselt"


class SparseSemiStructuredTensorCUTLASS(SparseSemiStructuredTensor):
    """The name of the class that `_FORCE_CUTLASS` chooses."""

    __module__ = "nullskip.compat"
    BACKEND = "cutlass"


torch.serialization.add_safe_globals(
    [SparseSemiStructuredTensor, SparseSemiStructuredTensorCUSPARSELT, SparseSemiStructuredTensorCUTLASS]
)


def built_in(*ops: object) -> Callable[[Handler], Handler]:
    """Enters a function of an op's own arguments in the table. No op of it takes `out`."""

    def register(function: Handler) -> Handler:
        def handler(_func: object, _types: object, args: Any = (), kwargs: Any = None) -> Any:
            if kwargs and "out" in kwargs:
                return NotImplemented
            with torch.no_grad():  # autograd has recorded the op already
                return function(*args, **(kwargs or {}))

        for table in (_BUILT_IN, SparseSemiStructuredTensor.SPARSE_DISPATCH):
            table.update(dict.fromkeys(ops, handler))
        return function

    return register


def _chosen_class() -> type[SparseSemiStructuredTensor]:
    cutlass = SparseSemiStructuredTensor._FORCE_CUTLASS
    return SparseSemiStructuredTensorCUTLASS if cutlass else SparseSemiStructuredTensorCUSPARSELT


def to_sparse_semi_structured(
    original_tensor: Tensor, transposed: bool = False, alg_id: int = 0, *, fuse_transpose: bool = False
) -> SparseSemiStructuredTensor:
    """Packs a matrix that is 2:4 already, and refuses any other.

    With `fuse_transpose`, `sparse @ dense` is column-major, which spares a pass. `alg_id` is only recorded, since
    `nullskip.tune` chooses kernels. `transposed` does nothing, as in torch.
    """
    if transposed:
        warnings.warn("to_sparse_semi_structured: transposed has no effect; leave it out", FutureWarning, stacklevel=2)
    result: SparseSemiStructuredTensor = _chosen_class()._from_dense(
        "to_sparse_semi_structured", original_tensor, fuse_transpose, alg_id
    )
    return result


def prune_dense_static_sort(original_tensor: Tensor, algorithm: str = "") -> SparseSemiStructuredTensor:
    """The class method of that name, for the class that `to_sparse_semi_structured` gives."""
    return _chosen_class().prune_dense_static_sort(original_tensor, algorithm)
