"""Which layers `compress` leaves dense, whatever the calibration is."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from nullskip._compress.recipe import Recipe
from nullskip._format import MAX_FEATURES
from nullskip._layers import Layer, uncompiled

_HEAD_NAME = re.compile(r"(\w+_)?(heads?|classifier)|fc")


def _last_outside(body: nn.Module, layers: Sequence[Layer]) -> list[nn.Module]:
    inside = set(body.modules())
    return [slot.module for layer in layers for slot in layer.slots if slot.module not in inside][-1:]


def _heads(model: Any, layers: Sequence[Layer]) -> Iterator[object]:
    model = uncompiled(model)
    if hasattr(model, "get_output_embeddings"):  # transformers
        yield model.get_output_embeddings()
        yield from _last_outside(getattr(model, "base_model", model), layers)
    elif hasattr(model, "get_classifier"):  # timm, where a distilled model has two
        yield from found if isinstance(found := model.get_classifier(), tuple) else [found]
    if layers and type(model) is not nn.Sequential:
        last = layers[-1].slots[0].module
        for name, child in model.named_children():
            has_body = len(list(child.parameters())) < len(list(model.parameters()))
            if _HEAD_NAME.fullmatch(name) and has_body and last in child.modules():
                yield last


def _obstacle(layer: Layer, recipe: Recipe, heads: Sequence[object]) -> str | None:
    if layer.obstacle is not None:
        return layer.obstacle
    if any(slot.module in heads for slot in layer.slots):
        return "it is the model's output head"
    if layer.slots[0].mask is not None:
        return "it is under torch.nn.utils.prune; call its remove() first, or sparsify()"
    if not all(0 < size <= MAX_FEATURES for size in layer.matrix().shape):
        return f"its sides must be from 1 to {MAX_FEATURES:,}"
    if obstacle := recipe.target.obstacle(layer.matrix().shape):
        return obstacle
    if not layer.matrix().isfinite().all():
        raise ValueError(f"compress: {layer.name} is not finite, but a solver needs that; mend the model")
    return None


def find_obstacles(
    model: nn.Module, layers: Sequence[Layer], recipe: Recipe, keep_heads: bool
) -> dict[str, str | None]:
    """Why each layer stays dense, or None."""
    heads = list(_heads(model, layers)) if keep_heads else []
    return {layer.name: _obstacle(layer, recipe, heads) for layer in layers}
