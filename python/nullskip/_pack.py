"""`pack`, which never drops a non-zero."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nullskip._arguments import check_dense
from nullskip._auto import is_loose, may_be_structured, pack_found
from nullskip._double import can_resize, join, resized
from nullskip._format import (
    DTYPES,
    MAX_BLOCK_SIDE,
    PATTERNS,
    SCALED_DTYPES,
    STORAGE_DTYPES,
    Format,
    block_pattern,
    check_dtype,
    check_size,
    layout_on,
    parse_block,
    type_name,
)
from nullskip._layouts.bsr import canonical, pack_blocks
from nullskip._layouts.csr import pack_entries
from nullskip._ops import pack_dense
from nullskip._torch_sparse import is_semi_structured, read_blocks
from nullskip._untraced import untraced
from nullskip._weight import SparseWeight


def check_pattern(operation: str, pattern: object, names: tuple[str, ...]) -> None:
    if not isinstance(pattern, str) or (pattern not in names and parse_block(pattern) is None):
        raise ValueError(
            f"{operation}: the pattern is {pattern!r}, but must be {', '.join(map(repr, names))} or a block such as "
            f"'block:64' or 'block:32x64', with sides from 1 to {MAX_BLOCK_SIDE}"
        )


class Options(NamedTuple):
    """How to pack a weight, as `pack` and `sparsify` are told."""

    pattern: str
    dtype: torch.dtype | None = None
    activations: torch.dtype | None = None
    fast_accum: bool = False

    @property
    def structured_option(self) -> str | None:
        """The name of one that only 2:4 and blocks can have, if any is given."""
        return "activations" if self.activations is not None else "fast_accum" if self.fast_accum else None

    def check(self, operation: str) -> None:
        check_pattern(operation, self.pattern, ("auto", *PATTERNS))
        if self.dtype is not None:
            check_dtype(operation, "dtype", self.dtype, STORAGE_DTYPES)
        if self.activations is not None:
            check_dtype(operation, "activations", self.activations, SCALED_DTYPES)
        if self.pattern == "unstructured" and self.structured_option:
            raise ValueError(
                f"{operation}: {self.structured_option}= needs 2:4 or blocks, but the weight is unstructured; leave it "
                "out"
            )
        if self.activations is not None and self.dtype != self.activations:
            if self.dtype in SCALED_DTYPES:
                raise TypeError(
                    f"{operation}: activations is {type_name(self.activations)}, but must be {self.dtype}, as the "
                    "weight is"
                )
            raise ValueError(f"{operation}: activations= goes with 8-bit weights; add dtype={self.activations}")
        if self.fast_accum and self.dtype != torch.float8_e4m3fn:
            raise ValueError(
                f"{operation}: fast_accum= goes with 8-bit floats; give dtype=torch.float8_e4m3fn, or leave it out"
            )


def as_matrix(operation: str, weight: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """The weight, dense or sparse, without its gradient."""
    if isinstance(weight, SparseWeight):
        raise TypeError(f"{operation}: the weight is packed already; to() converts it, and to_dense() unpacks it")
    if not isinstance(weight, Tensor):
        mend = "; give a double's factors as a tuple" if operation == "pack" and isinstance(weight, list) else ""
        kind = type(weight).__name__
        raise TypeError(f"{operation}: the weight is a {kind}, but must be one tensor, [out, in]{mend}")
    if is_semi_structured(weight):
        raise TypeError(f"{operation}: the weight is packed already, as torch's 2:4 tensor; to_dense() unpacks it")
    if weight.is_nested or weight.is_mkldnn:
        kind = "nested" if weight.is_nested else type_name(weight.layout)
        raise TypeError(f"{operation}: the weight is a {kind} tensor, but must be a dense or a sparse one")
    if weight.dim() != 2:
        raise ValueError(f"{operation}: the weight has shape {list(weight.shape)}, but must be a matrix, [out, in]")
    check_dtype(operation, "the weight", weight.dtype, dtypes)
    check_size(operation, *weight.shape)
    layout_on(operation, weight.device)
    return weight.detach()


def _row_scales(codes: Tensor, scale: Tensor | float | None) -> Tensor:
    rows = codes.shape[0]
    if scale is None or isinstance(scale, int | float):
        scale = torch.tensor(1.0 if scale is None else scale, dtype=torch.float32)
    check_dense("pack", "scale", scale)
    check_dtype("pack", "scale", scale.dtype)
    if scale.numel() != 1 and scale.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"pack: scale has shape {list(scale.shape)}, but must be one number, or one a row: [{rows}]")
    return scale.detach().to(codes.device).flatten().expand(rows)


@untraced  # torch.compile would break its graph inside a half-made weight, and then fail to read that
def pack_checked(weight: object, options: Options, scale: Tensor | float | None = None) -> SparseWeight:
    """`pack` of one matrix, for options that are known to be good. A weight that does not fit raises ValueError."""
    pattern, dtype, activations, fast_accum = options
    matrix = as_matrix("pack", weight, (*DTYPES, dtype) if dtype in SCALED_DTYPES else DTYPES)
    scales = _row_scales(matrix, scale) if matrix.dtype in SCALED_DTYPES else None
    storage, shape = dtype or matrix.dtype, matrix.shape

    blocks = None if matrix.layout == torch.strided else read_blocks("pack", matrix)
    if blocks is not None:
        block = blocks.values.shape[1:]
        if matrix.layout == torch.sparse_bsr and pattern in ("auto", "block"):
            pattern = block_pattern(*block)
            check_pattern("pack", pattern, ("2:4",))
        elif block == (1, 1) and pattern == "auto" and not options.structured_option:
            blocks = canonical(blocks)
            pattern = pattern if may_be_structured(blocks, shape) else "unstructured"
        if block != ((1, 1) if pattern == "unstructured" else parse_block(pattern)):
            matrix, blocks = blocks.to_dense(shape), None

    def pack_as(pattern: str) -> SparseWeight:
        form = Format.of(
            pattern, layout_on("pack", matrix.device), storage, shape[0], shape[1], activations, fast_accum
        )
        if blocks is None:
            packed = pack_dense(matrix, scales, form)
        else:
            packed = (pack_entries if form.block is None else pack_blocks)(blocks, scales, form)
        return SparseWeight._wrap(packed, form, (matrix if scales is None else scales).dtype, transposed=False)

    if pattern in ("auto", "block"):
        return pack_found(matrix, pattern, options.structured_option, pack_as)
    return pack_as(pattern)


def _pack_factor(name: str, factor: Tensor, options: Options) -> SparseWeight:
    """One that is packed already is copied, so that nothing can change it behind the double's back."""
    if isinstance(factor, SparseWeight):
        if factor.pattern == "double" or factor._transposed:
            kind = "transposed" if factor._transposed else "a double itself"
            raise ValueError(f"pack: the factor {name} is {kind}; call to_dense() on it first")
        for option, asked, own in (
            ("dtype", options.dtype, factor.storage_dtype),
            ("activations", options.activations, factor.activations),
            ("fast_accum", options.fast_accum or None, factor.fast_accum),
        ):
            if asked not in (None, own):
                raise ValueError(
                    f"pack: {option} is {type_name(asked)}, but the factor {name} is packed already, with "
                    f"{type_name(own)}; leave it out, or give the factor dense"
                )
        return factor._rewrap(factor._copies(), transposed=False)
    pattern, dtype, activations, fast_accum = options
    if pattern == "auto" and not options.structured_option:
        if factor.layout == torch.sparse_bsr:
            return pack(factor, dtype=dtype)
        if factor.layout == torch.strided and not factor.is_meta and not is_loose(found := pack(factor, dtype=dtype)):
            return found
        pattern = "unstructured"
    return pack(factor, pattern, dtype=dtype, activations=activations, fast_accum=fast_accum)


@untraced
def _pack_pair(pair: tuple[Any, ...], options: Options) -> SparseWeight:
    if len(pair) != 2 or not all(isinstance(factor, Tensor) for factor in pair):
        kinds = ", ".join(type(item).__name__ for item in pair)
        raise TypeError(f"pack: the weight is a tuple of ({kinds}), but must be two tensors, (a, b) for a @ b")
    a, b = (_pack_factor(name, factor, options) for name, factor in zip("ab", pair, strict=True))
    if a.shape[1] != b.shape[0]:
        raise ValueError(
            f"pack: a is {list(a.shape)} and b is {list(b.shape)}, but must be [out, inner] and [inner, in]"
        )
    if a.dtype != b.dtype:
        raise TypeError(f"pack: a is {type_name(a.dtype)}, but b is {type_name(b.dtype)}; convert one with to()")
    if a.device != b.device:
        raise ValueError(f"pack: a is on {a.device}, but b is on {b.device}; move them to one device")
    first, second = *b._parts(), *a._parts()
    if can_resize(first, second):
        first, second = resized(first, second)
    return join(first, second, a.dtype)


def pack(
    weight: Tensor | tuple[Tensor, Tensor],
    pattern: str = "auto",
    *,
    dtype: torch.dtype | None = None,
    activations: torch.dtype | None = None,
    scale: Tensor | float | None = None,
    fast_accum: bool = False,
) -> SparseWeight:
    """Packs a pruned `[out, in]` weight, dense with zeros or a torch sparse tensor, on its own device.

    `pattern` is "2:4", a block such as "block:64" or "block:32x64", "block" to find the size, "unstructured", or
    "auto". A weight that does not fit is refused. `dtype` is the type to store the values in; torch.int8 and
    torch.float8_e4m3fn give each row a scale. A weight that is 8-bit already brings its `scale`: one number, or one a
    row. In 2:4 or blocks, `activations` of the same 8-bit type has products quantize their tokens too, and with e4m3
    tokens, `fast_accum` lets Hopper's tensor cores keep their narrow sums for a whole row.

    A pair `(a, b)` packs as the double weight `a @ b`. Each factor may be packed already; the options are for the rest.
    """
    if pattern == "double":
        if not isinstance(weight, tuple):
            raise TypeError(
                f"pack: the weight is a {type(weight).__name__}, but 'double' needs a tuple, (a, b) for a @ b"
            )
        pattern = "auto"
    codes = weight.dtype if isinstance(weight, Tensor) and weight.dtype in SCALED_DTYPES else None
    if codes is not None and dtype not in (None, codes):
        raise TypeError(
            f"pack: dtype is {type_name(dtype)}, but {type_name(codes)} codes are stored as they are; leave it out"
        )
    options = Options(pattern, codes or dtype, activations, fast_accum)
    options.check("pack")
    if scale is not None and codes is None:
        mend = "pack each factor with its own first" if isinstance(weight, tuple) else "leave it out"
        raise ValueError(f"pack: scale= goes with 8-bit codes, but the weight is no 8-bit tensor; {mend}")
    return _pack_pair(weight, options) if isinstance(weight, tuple) else pack_checked(weight, options, scale)
