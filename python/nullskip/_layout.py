"""The little that Python reads from packed bytes. src/formats/ defines the layouts."""

import math

import torch
from torch import Tensor

from nullskip import _storage
from nullskip._bsr import Blocks, as_comparable, pack_blocks, take, unpack_blocks
from nullskip._csr import pack_entries, unpack_entries
from nullskip._format import CPU_LAYOUT, CUDA_LAYOUT, DTYPE_CODES, PORTABLE, SCALED_DTYPES, Format
from nullskip._ops import call, implement, ops, pack_dense, repack
from nullskip._untraced import untraced

_STRIP_COLUMNS = 16
_STRIP_SLOTS = 8
_PLACES_BYTES = 2
_SCALES_ALIGNMENT = 16

# Each 2:4 layout keeps runs of this many rows together.
_ROW_MULTIPLES = {PORTABLE: 1, CPU_LAYOUT: 16, CUDA_LAYOUT: 64}


def _sections(packed: Tensor, form: Format) -> tuple[Tensor, ...]:
    """The parts of 2:4 that each run through all rows: values and places, or tiles that hold both; then any scales."""
    scales_at = len(packed) - (4 * form.out_features if form.dtype in SCALED_DTYPES else 0)
    if form.layout == CUDA_LAYOUT:
        return packed[:scales_at], packed[scales_at:]
    multiple = _ROW_MULTIPLES[form.layout]
    strips = -(-form.out_features // multiple) * multiple * -(-form.in_features // _STRIP_COLUMNS)
    places_at = strips * _STRIP_SLOTS * form.dtype.itemsize
    return packed[:places_at], packed[places_at : places_at + strips * _PLACES_BYTES], packed[scales_at:]


def _joined(*sections: Tensor) -> Tensor:
    """Undoes `_sections`."""
    *parts, scales = sections
    if len(scales) > 0:
        parts += [scales.new_zeros(-sum(map(len, parts)) % _SCALES_ALIGNMENT), scales]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@untraced
def count_nonzero(packed: Tensor, form: Format) -> int:
    if form.pattern == "unstructured":
        _starts, columns, _values, _scales = call(ops.unpack_csr.default, packed, *form)
        return len(columns)
    if form.block is not None:  # Every layout ends with the values.
        value_bytes = _storage.stored_blocks(packed, form) * math.prod(form.block) * form.dtype.itemsize
        packed = _storage.whole(packed, form)
        values = packed[len(packed) - value_bytes :]
    else:
        portable = form.changed(PORTABLE, form.dtype)
        values, _places, _scales = _sections(repack(packed, form, portable), portable)
    return int(as_comparable(values.view(form.dtype)).count_nonzero())


def pack_zeros(form: Format, dtype: torch.dtype, device: torch.device) -> Tensor:
    zero = torch.zeros((), dtype=dtype, device=device)
    if form.pattern != "unstructured" or zero.is_meta:
        return pack_dense(zero.expand(form.out_features, form.in_features), None, form)
    nowhere = zero.new_empty(0, dtype=torch.int64)  # It may be far too large to be read in full.
    return pack_entries(Blocks(nowhere, nowhere, zero.new_empty((0, 1, 1))), None, form)


def _unpack_list(packed: Tensor, form: Format) -> tuple[Blocks, Tensor | None]:
    """The blocks or entries of any weight but a 2:4 one, and the scales that codes have."""
    return (unpack_entries if form.block is None else unpack_blocks)(packed, form)


def _finite_magnitudes(values: Tensor) -> Tensor:
    return values.float().abs().nan_to_num_(nan=0, posinf=0)


def absolute_row_sums(packed: Tensor, form: Format) -> Tensor:
    """Of the finite values as they are stored, in float64."""
    if form.has_fixed_size:
        dense = call(ops.unpack.default, packed, *form, DTYPE_CODES[torch.float32])
        return _finite_magnitudes(dense).sum(1, dtype=torch.float64)
    blocks, scales = _unpack_list(packed, form)
    height = blocks.values.shape[1]
    sums = packed.new_zeros((-(-form.out_features // height), height), dtype=torch.float64)
    sums.index_add_(0, blocks.rows, _finite_magnitudes(blocks.values).sum(2, dtype=torch.float64))
    sums = sums.flatten()[: form.out_features]
    return sums if scales is None else sums * scales.abs()


def _split_blocks(packed: Tensor, tag: int, out_features: int, in_features: int, parts: int) -> list[Tensor]:
    part = Format(tag, out_features // parts, in_features)
    pack = pack_entries if part.block is None else pack_blocks
    blocks, scales = _unpack_list(packed, Format(tag, out_features, in_features))
    part_scales = [None] * parts if scales is None else scales.tensor_split(parts)
    block_rows, cut = divmod(part.out_features, blocks.values.shape[1])
    if cut:
        runs = blocks.to_dense((out_features, in_features)).tensor_split(parts)
        return [pack_dense(run, run_scales, part) for run, run_scales in zip(runs, part_scales, strict=True)]
    pieces = []
    for index, run_scales in enumerate(part_scales):
        rows = blocks.rows - index * block_rows
        within = (rows >= 0) & (rows < block_rows)
        pieces.append(pack(Blocks(rows[within], blocks.columns[within], take(blocks.values, within)), run_scales, part))
    return pieces


implement("split_blocks", _split_blocks)


def split_rows(packed: Tensor, form: Format, parts: int) -> tuple[list[Tensor], Format]:
    """The bytes of `parts` equal runs of rows, and their format. They may or may not share memory with `packed`.

    All but 2:4 is packed anew, which waits for the stream.
    """
    part = Format(form.tag, form.out_features // parts, form.in_features)
    if not form.has_fixed_size:
        return ops.split_blocks.default(packed, *form, parts), part
    if part.out_features % _ROW_MULTIPLES[form.layout] != 0:
        portable = form.changed(PORTABLE, form.dtype)
        pieces, piece = split_rows(repack(packed, form, portable), portable, parts)
        return [repack(rows, piece, part) for rows in pieces], part
    runs = zip(*(section.chunk(parts) for section in _sections(packed, form)), strict=True)
    return [_joined(*run) for run in runs], part
