"""`sparsify`: swaps a model's pruned weights for packed ones, all or none.

Each dense weight is freed as soon as it is packed, so there is no old model to go back to. Instead every step first
records how to undo itself, and a weight that is gone by then is unpacked.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nullskip._fusing.methods import find_fusions, fuse
from nullskip._layers import Filter, Layer, Slot, find_layers
from nullskip._ops import copy_to
from nullskip._pack import Options, pack_checked
from nullskip._report import Report, Row, describe
from nullskip._storage import block_sparsity
from nullskip._undo import all_or_none
from nullskip._weight import SparseWeight

_LEAST_SPARSITY = 0.3


def _sparsity(matrix: Tensor) -> float:
    # In pieces, since on a GPU the count makes a temporary of nine bytes for each weight.
    nonzero = int(sum(rows.count_nonzero() for rows in matrix.chunk(16)))
    return 1 - nonzero / matrix.numel() if matrix.numel() else 0.0


def unpruned(matrix: Tensor) -> str | None:
    """Why a dense weight does not count as pruned, if it does not."""
    if (sparsity := _sparsity(matrix)) < _LEAST_SPARSITY:
        return f"it is only {sparsity:.0%} sparse; prune it first"
    return "it is all zeros, like a new adapter that has yet to learn" if sparsity == 1 else None


def undo_swap(layer: Layer, values: Callable[[], Tensor], undo: ExitStack) -> None:
    """Records how to give a layer its dense parameters back, without keeping them alive. `values` makes them anew."""
    old: Any = layer.slots[0].parameter
    requires_grad, gradient, attributes = old.requires_grad, old.grad, dict(vars(old))
    references = [weakref.ref(slot.parameter) for slot in layer.slots]

    def unpack() -> nn.Parameter:
        parameter = nn.Parameter(values(), requires_grad)
        parameter.grad = gradient
        vars(parameter).update(attributes)
        return parameter

    def restore() -> None:
        # An optimizer may still hold the old parameter, and then the model must have that very one.
        survivors: list[Any] = [reference() for reference in references]
        spare = unpack() if any(survivor is None for survivor in survivors) else None
        for slot, survivor in zip(layer.slots, survivors, strict=True):
            slot.module._parameters[slot.attribute] = spare if survivor is None else survivor

    undo.callback(restore)


def put_weight(layer: Layer, packed: SparseWeight, requires_grad: bool) -> None:
    parameter = nn.Parameter(packed.t() if layer.slots[0].transposed else packed, requires_grad)
    for slot in layer.slots:
        slot.module._parameters[slot.attribute] = parameter


def _remove_mask(slot: Slot, undo: ExitStack) -> None:
    """Ends torch.nn.utils.prune's hold on a weight. Unlike its own `remove`, this leaves the unpruned values intact."""
    module, name = slot.module, slot.attribute
    tables: list[dict[Any, Any]] = [module._parameters, module._buffers, module._forward_pre_hooks]
    saved = [dict(table) for table in tables]

    def restore() -> None:
        for table, content in zip(tables, saved, strict=True):
            table.clear()
            table.update(content)
        original = module.get_parameter(f"{name}_orig")
        vars(module)[name] = original * module.get_buffer(f"{name}_mask").to(original.dtype)

    undo.callback(restore)
    for key, hook in saved[2].items():
        if getattr(hook, "_tensor_name", None) == name:
            del module._forward_pre_hooks[key]
    del module._parameters[f"{name}_orig"], module._buffers[f"{name}_mask"]
    vars(module).pop(name, None)


def _spare(matrix: Tensor, pattern: str, dtype: torch.dtype | None) -> SparseWeight | None:
    """An exact packed copy to undo the swap with, if storing the values as `dtype` rounds them."""
    if dtype in (None, matrix.dtype, torch.float32):
        return None
    exact = pack_checked(matrix, Options(pattern))
    if matrix.dtype == torch.float32:
        return exact
    # Two 16-bit packed copies take more than the dense weight did, so the bytes of this one wait on the host.
    on_host = copy_to(exact._packed, exact._format, torch.device("cpu"))
    return SparseWeight._wrap(on_host, exact._format, exact.dtype, transposed=False)


def futility_of(packed: SparseWeight, matrix: Tensor, pattern: str) -> str | None:
    """Why a weight that fits its pattern is not worth keeping packed, if it is not."""
    if packed._format.block and (sparsity := block_sparsity(packed._packed, packed._format)) < _LEAST_SPARSITY:
        return f"only {sparsity:.0%} of its blocks are empty; prune it to {packed.pattern!r} first"
    if pattern != "auto" or packed.pattern != "unstructured":
        return None
    if packed.nbytes >= matrix.nbytes:
        return f"unstructured, it would take {packed.nbytes:,} bytes, which saves nothing; prune it further"
    return None


def pack_layer(layer: Layer, options: Options, undo: ExitStack) -> str | None:
    """Packs a layer if it is pruned. Returns the note for its row."""
    first, matrix = layer.slots[0], layer.matrix()
    masked = first.mask is not None
    if reason := unpruned(matrix):
        return reason
    try:
        spare = None if masked else _spare(matrix, options.pattern, options.dtype)
        packed = pack_checked(matrix, options)
    except ValueError as refusal:
        return str(refusal).removeprefix("pack: ")
    if futility := futility_of(packed, matrix, options.pattern):
        return futility

    assert first.parameter is not None
    requires_grad, device = first.parameter.requires_grad, matrix.device
    if masked:
        _remove_mask(first, undo)
    else:
        exact = packed if spare is None else spare
        undo_swap(layer, lambda: (exact.t() if first.transposed else exact).to(device).to_dense(), undo)
    put_weight(layer, packed, requires_grad)
    return "its pruning mask is made permanent" if masked else None


def check_model(operation: str, model: object, wanted: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: the model is a {type(model).__name__}, but must be an nn.Module; see pack()")
    if wanted is not None and not callable(wanted):
        raise TypeError(f"{operation}: the filter is {wanted!r}, but must be a function of a name and a module")


def conclude(model: nn.Module, layers: Sequence[Layer], notes: Sequence[str | None], undo: ExitStack) -> list[Row]:
    """Fuses a model whose weights are packed by now, and gives the rows of its report."""
    fuse(model, undo)
    fusions = find_fusions(model)
    return [describe(layer, note, fusions) for layer, note in zip(layers, notes, strict=True)]


def sparsify(
    model: nn.Module,
    pattern: str = "auto",
    *,
    dtype: torch.dtype | None = None,
    activations: torch.dtype | None = None,
    filter: Filter | None = None,  # noqa: A002
) -> Report:
    """Packs, in place, the weights of a model's linear layers that are pruned already. It never prunes.

    It takes nn.Linear, nn.MultiheadAttention and transformers' Conv1D. `pattern`, `dtype` and `activations` are as in
    `pack`, and `filter(name, module)` is false for a module to leave dense. In an MLP, a packed layer is fused with the
    activation after it, and layers that share an input run as one op where that is faster. That includes weights that
    were packed before. The report prints a row for each layer. After an error or an interrupt, the model is as it was.
    """
    check_model("sparsify", model, filter)
    options = Options(pattern, dtype, activations)
    options.check("sparsify")
    with all_or_none() as undo:
        layers = find_layers(model, filter)
        notes = [layer.obstacle or pack_layer(layer, options, undo) for layer in layers]
        return Report(tuple(conclude(model, layers, notes, undo)))
