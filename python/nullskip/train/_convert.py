"""Gives a model's linear layers a way to train, and takes it away again. Each call changes all or none."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from nullskip._format import check_dtype
from nullskip._layers import Filter, Layer, find_layers
from nullskip._report import Report, Row, describe
from nullskip._solvers.masks import Target, check_sparsity
from nullskip._sparsify import check_model, conclude
from nullskip._undo import all_or_none
from nullskip._weight import SparseWeight
from nullskip.train import _swap
from nullskip.train._blocks import block_of
from nullskip.train._layer import TrainingLayer
from nullskip.train._learned_blocks import LearnedBlockLinear, first_scores
from nullskip.train._sparse_linear import SparseLinear
from nullskip.train._two_way import MAGNITUDE
from nullskip.train._two_way_linear import TwoWayLinear, check_choices

_OUTCOME = "train sparse"


def _parents(model: nn.Module) -> dict[nn.Module, nn.Module]:
    return {child: module for module in model.modules() for child in module.children()}


def _row(layer: Layer, note: str | None) -> Row:
    """Without the remarks on the speed of inference."""
    return replace(describe(layer, None, {}), note=note or "", activations=None)


def _unfreeze(layer: Layer, dtype: torch.dtype, parents: dict[nn.Module, nn.Module], undo: ExitStack) -> Row:
    weight: Any = layer.slots[0].parameter
    row, matrix = _row(layer, None), weight.detach().t() if weight._transposed else weight.detach()
    trained = SparseLinear(matrix, dtype=dtype)
    parts = {"weight": None, "_targets": trained._targets, **dict(trained.named_parameters()), **trained._buffers}
    for slot in layer.slots:
        _swap.remember(slot.module, undo)
        if _swap.is_plain(slot.module):
            _swap.become(slot, SparseLinear, parts, parents.get(slot.module))
        else:
            _swap.compute_weight(slot, trained)
        if not isinstance(slot.module, SparseLinear) or isinstance(parents.get(slot.module), nn.MultiheadAttention):
            row = replace(row, note="its module reads the weight itself, so its products are dense")
    nbytes = sum(part.nbytes for part in parts.values() if isinstance(part, Tensor))
    return replace(row, nbytes=nbytes, storage_dtype=dtype)


def unfreeze(model: nn.Module, *, dtype: torch.dtype = torch.float32, filter: Filter | None = None) -> Report:  # noqa: A002
    """Makes each packed layer a `SparseLinear` in place, whose stored values are parameters of type `dtype`.

    A packed layer for which `filter(name, module)` is false is frozen instead. Make the optimizer afterwards.
    """
    check_model("unfreeze", model, filter)
    check_dtype("unfreeze", "dtype", dtype)
    layers, parents, rows = find_layers(model), _parents(model), []
    if not any(isinstance(layer.slots[0].parameter, SparseWeight) for layer in layers):
        raise ValueError("unfreeze: the model has no packed layer; call sparsify() or compress() first")
    with all_or_none() as undo:
        for layer in layers:
            if not isinstance(layer.slots[0].parameter, SparseWeight):
                unfrozen = isinstance(layer.slots[0].module, SparseLinear)
                rows.append(_row(layer, "it is unfrozen already" if unfrozen else "it is not packed"))
            elif filter is None or all(filter(slot.module_name, slot.module) for slot in layer.slots):
                rows.append(_unfreeze(layer, dtype, parents, undo))
            else:
                rows.append(
                    replace(_row(layer, "the filter excludes it, so it stays packed, and frozen"), pattern=None)
                )
                for weight in (slot.module._parameters[slot.attribute] for slot in layer.slots):
                    assert weight is not None
                    undo.callback(weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_(False)
    return Report(tuple(rows), _OUTCOME)


def _obstacle(layer: Layer, parents: dict[nn.Module, nn.Module]) -> str | None:
    """Why a dense weight cannot be pruned on each call, if it cannot."""
    if layer.obstacle is not None:
        return layer.obstacle
    for slot in layer.slots:
        if any(isinstance(module, nn.MultiheadAttention) for module in (slot.module, parents.get(slot.module))):
            return "nn.MultiheadAttention reads its weights itself"
        if not _swap.is_plain(slot.module):
            return "it has a forward of its own"
        if slot.mask is not None:
            return "it has a mask from torch.nn.utils.prune; call torch.nn.utils.prune.remove() first"
    return None


def _prune_on_each_call(
    model: nn.Module,
    wanted: Filter | None,
    kind: type[TrainingLayer],
    pattern: str,
    parts: Callable[[Layer], Any],
    own_obstacle: Callable[[Layer], str | None] = lambda _: None,
) -> Report:
    parents, rows = _parents(model), []
    with all_or_none() as undo:
        for layer in find_layers(model, wanted):
            obstacle = _obstacle(layer, parents) or own_obstacle(layer)
            rows.append(replace(_row(layer, obstacle), pattern=None if obstacle else pattern))
            if obstacle is None:
                shared = parts(layer)
                for slot in layer.slots:
                    _swap.remember(slot.module, undo)
                    _swap.become(slot, kind, shared, parents.get(slot.module))
    return Report(tuple(rows), _OUTCOME)


def use_two_way(
    model: nn.Module,
    operand: str = "weight",
    *,
    algorithm: str = MAGNITUDE,
    filter: Filter | None = None,  # noqa: A002
) -> Report:
    """Makes each dense linear layer a `TwoWayLinear` in place. The parameters and the state dict stay as they are."""
    check_model("use_two_way", model, filter)
    check_choices("use_two_way", operand, algorithm)
    pattern = "2:4" if operand == "weight" else "2:4 activations"
    return _prune_on_each_call(
        model, filter, TwoWayLinear, pattern, lambda _: {"operand": operand, "algorithm": algorithm}
    )


def learn_blocks(model: nn.Module, pattern: str, sparsity: float, *, filter: Filter | None = None) -> Report:  # noqa: A002
    """Makes each dense linear layer a `LearnedBlockLinear` in place. Make the optimizer afterwards."""
    check_model("learn_blocks", model, filter)
    block, sparsity = block_of("learn_blocks", pattern), check_sparsity("learn_blocks", pattern, sparsity)

    def parts(layer: Layer) -> dict[str, Any]:
        return {"_block": block, "sparsity": sparsity, "scores": first_scores(layer.matrix(), block)}

    def obstacle(layer: Layer) -> str | None:
        return Target(pattern, sparsity).obstacle(layer.matrix().shape)

    return _prune_on_each_call(model, filter, LearnedBlockLinear, pattern, parts, obstacle)


class _Trained(NamedTuple):
    """A layer for training, and the module whose weight it stands for."""

    layer: TrainingLayer
    owner: nn.Module
    attribute: str

    @property
    def source(self) -> Tensor:
        """The parameter, which tied layers share."""
        source: Tensor = self.layer.values if isinstance(self.layer, SparseLinear) else self.layer.weight  # type: ignore[assignment]
        return source


def _trained_layers(model: nn.Module) -> list[_Trained]:
    computed = [
        _Trained(step.layer, module, attribute)
        for module in model.modules()
        for attribute, steps in getattr(module, "parametrizations", {}).items()
        if isinstance(step := steps[0], _swap.Computed)
    ]
    inner = {each.layer for each in computed}
    layers = [module for module in model.modules() if isinstance(module, TrainingLayer) and module not in inner]
    return [*(_Trained(layer, layer, "weight") for layer in layers), *computed]


def _check_unwrapped(operation: str, model: nn.Module) -> None:
    """What torch computes a layer's tensors with would outlive the change of its class."""
    for name, module in model.named_modules():
        if isinstance(module, TrainingLayer) and (parametrize.is_parametrized(module) or prune.is_pruned(module)):
            raise ValueError(
                f"{operation}: the layer {name!r} is parametrized or has a mask from torch.nn.utils.prune; call "
                "remove_parametrizations() or prune.remove() on it first"
            )


def _make_plain(model: nn.Module, weight_of: Callable[[_Trained], nn.Parameter | None], undo: ExitStack) -> None:
    weights: dict[int, nn.Parameter | None] = {}
    found = [(each, id(each.source)) for each in _trained_layers(model)]
    for each, source in found:
        if source not in weights:
            weights[source] = weight_of(each)
        if (weight := weights[source]) is not None:
            _swap.remember(each.owner, undo)
            if each.owner is each.layer:
                _swap.become_plain(each.layer, weight)
            else:
                _swap.store_weight(each.owner, each.attribute, weight)


def bake(model: nn.Module) -> Report:
    """Ends training: each layer for training goes back to its own class, with a packed weight that is frozen.

    The model is then as `sparsify` leaves one. A layer that prunes its activations has nothing to pack, and stays.
    """
    check_model("bake", model, None)
    _check_unwrapped("bake", model)

    def packed(each: _Trained) -> nn.Parameter | None:
        if getattr(each.layer, "operand", "weight") != "weight":
            return None
        weight = each.layer.to_sparse()
        return nn.Parameter(weight.t() if each.layer._transposed else weight, requires_grad=False)

    def note(layer: Layer) -> str | None:
        if isinstance(layer.slots[0].module, TwoWayLinear):
            return "it goes on pruning its activations"
        return None if isinstance(layer.slots[0].parameter, SparseWeight) else "it was not trained sparse"

    with all_or_none() as undo:
        _make_plain(model, packed, undo)
        layers = find_layers(model)
        return Report(tuple(conclude(model, layers, [note(layer) for layer in layers], undo)))


def restore(model: nn.Module) -> None:
    """Gives each layer for training its own class back, with a dense weight.

    That is the parameter that was pruned on each call, as it is, or for a `SparseLinear` a new one with its zeros.
    """
    check_model("restore", model, None)
    _check_unwrapped("restore", model)

    def dense(each: _Trained) -> nn.Parameter:
        if not isinstance(each.layer, SparseLinear):
            return each.source  # type: ignore[return-value]
        return nn.Parameter(each.layer._dense().contiguous(), each.source.requires_grad)

    with all_or_none() as undo:
        _make_plain(model, dense, undo)
