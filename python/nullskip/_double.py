"""Double weights: W = a @ b, as two packed factors of any patterns. x meets b first, and a second.

The shift is the least k >= 0 for which no row of b has an absolute sum over 2^k. A float16 intermediate is kept divided
by 2^k, so that it never exceeds the largest magnitude in x.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nullskip import _storage
from nullskip._format import Format, Packed
from nullskip._layouts.bsr import Blocks, take
from nullskip._layouts.contents import absolute_row_sums
from nullskip._layouts.csr import pack_entries, unpack_entries
from nullskip._ops import call, implement, ops
from nullskip._tracing import is_exporting
from nullskip._weight import SparseWeight

MOST_SHIFT = 126  # so that 2^-shift is a normal float32

# The inner size shrinks only by these parts of itself, so that like layers still compile once.
_INNER_STEPS = 8


def _find_shift(packed: Tensor, tag: int, out_features: int, in_features: int) -> Tensor:
    sums = absolute_row_sums(packed, Format(tag, out_features, in_features))
    fraction, exponent = math.frexp(max(float(sums.max()) if out_features else 0.0, 1.0))
    return _storage.hold_shift(min(exponent - (fraction == 0.5), MOST_SHIFT), packed.device)


implement("find_shift", _find_shift)


def join(
    first: Packed,
    second: Packed,
    dtype: torch.dtype,
    transposed: bool = False,
    shape: Sequence[int] | None = None,
    shift: Tensor | None = None,
) -> SparseWeight:
    """The double weight that holds these very bytes. Without a `shift`, it waits for the stream to find one."""
    forms = first[1], second[1]
    storage = max((form.dtype for form in forms), key=lambda dtype: dtype.itemsize)
    sizes = forms[1].out_features, forms[0].in_features
    options = forms[0].activations or forms[1].activations, forms[0].fast_accum or forms[1].fast_accum
    whole = Format.of("double", forms[0].layout, storage, *sizes, *options)
    if shift is None:
        shift = call(ops.find_shift.default, first[0], *first[1])
    inner = {"_packed": first[0], "_second": second[0], "_shift": shift}
    return SparseWeight.__tensor_unflatten__(inner, (whole, dtype, transposed, forms), shape, None)


def factors(w: SparseWeight) -> tuple[SparseWeight, SparseWeight]:
    """a and b of the matrix that was packed, whichever way `w` shows it. They share its memory."""
    b, a = (SparseWeight._wrap(*part, w._dtype, transposed=False) for part in w._parts())
    return a, b


def exportable(w: SparseWeight) -> SparseWeight:
    """What traced code may read inner tensors from.

    Strict torch.export follows those of a view. It takes those of a parameter for constants, and would save only their
    tails from a GPU.
    """
    return w.view_as(w) if torch.compiler.is_dynamo_compiling() and is_exporting() else w  # type: ignore[return-value]


def member(w: SparseWeight) -> tuple[Tensor, int, int, Tensor, int, int, Tensor]:
    """Any weight as the op linear_together takes it, up to its bias."""
    w = exportable(w)
    if w._factors is None:
        return w._packed, w._format.tag, w._format.out_features, w._packed, -1, w._format.out_features, w._packed
    first, second = w._factors
    return w._packed, first.tag, first.out_features, w._second, second.tag, second.out_features, w._shift


def can_resize(first: Packed, second: Packed) -> bool:
    return first[1].pattern == second[1].pattern == "unstructured" and not first[0].is_meta


def resized(first: Packed, second: Packed, inner: int | None = None) -> tuple[Packed, Packed]:
    """Two unstructured factors without the inner indices that either leaves empty, and with the others at the front.

    Their inner size is `inner` if the others fit in that, and otherwise a round one.
    """
    (b, b_scales), (a, a_scales) = unpack_entries(*first), unpack_entries(*second)
    old = first[1].out_features
    live = (b.rows.bincount(minlength=old) > 0) & (a.columns.bincount(minlength=old) > 0)
    count, step = int(live.sum()), max(math.ceil(old / _INNER_STEPS), 1)
    if inner is None or inner < count:
        inner = min(math.ceil(count / step) * step, old)
    if count == old == inner:
        return first, second

    places, in_b, in_a = live.cumsum(0) - 1, live[b.rows], live[a.columns]
    b = Blocks(places[b.rows[in_b]], b.columns[in_b], take(b.values, in_b))
    a = Blocks(a.rows[in_a], places[a.columns[in_a]], take(a.values, in_a))
    if b_scales is not None:
        b_scales = torch.cat((b_scales[live], b_scales.new_ones(inner - count)))
    b_form, a_form = first[1]._replace(out_features=inner), second[1]._replace(in_features=inner)
    return (pack_entries(b, b_scales, b_form), b_form), (pack_entries(a, a_scales, a_form), a_form)
