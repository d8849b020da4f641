"""Runs layers that share an input as one op, which spares a GPU the start and the tail of each further launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nullskip._arguments import autocast_dtype
from nullskip._autograd import is_tracked
from nullskip._double import member
from nullskip._format import ACTIVATIONS, CUDA_LAYOUT, DTYPE_CODES
from nullskip._fusing.chain import Callee, PackedLayer, Trees, layer_at, run_chain
from nullskip._ops import MOST_TOGETHER, call, ops
from nullskip._weight import SparseWeight

Chain = Sequence[Callee]


def _member(layer: PackedLayer) -> tuple[Any, ...]:
    first, *rest = member(layer.weight)
    return first, *rest, first if layer.bias is None else layer.bias, ACTIVATIONS.index(layer.activation)


def linear_together(x: Tensor, layers: Sequence[PackedLayer]) -> list[Tensor]:
    """`linear` of `x` and each of two or three layers. It neither applies autocast nor records gradients."""
    members = [_member(layer) for layer in layers]
    last = members[2] if len(layers) == MOST_TOGETHER else members[0]
    sizes = layers[0].weight._format.in_features, len(layers)
    results = call(ops.linear_together.default, x, *sizes, *members[0], *members[1], *last, DTYPE_CODES[x.dtype])
    return list(results[: len(layers)])


def gated_linear(x: Tensor, a: PackedLayer, b: PackedLayer) -> Tensor:
    """The same for two layers of one size, whose results are then multiplied."""
    in_features = a.weight._format.in_features
    return call(ops.gated_linear.default, x, in_features, *_member(a), *_member(b), DTYPE_CODES[x.dtype])


def gains_together(weight: object) -> bool:
    """The kernels that take several weights at once are those for unstructured ones, and for 2:4 on tensor cores."""
    if not isinstance(weight, SparseWeight):
        return False
    if weight.pattern == "2:4":
        return weight._format.layout == CUDA_LAYOUT and weight._format.dtype != torch.float32
    return weight.pattern in ("unstructured", "double")


def _are_alike(first: PackedLayer, other: PackedLayer) -> bool:
    a, b = first.weight, other.weight
    return a._dtype == b._dtype and a._format.in_features == b._format.in_features


def leading_layers(chains: Sequence[Chain], trees: Trees) -> list[tuple[PackedLayer, Chain]]:
    """The first layer and the rest of each of the leading chains, if two or three of them can begin as one op."""
    found: list[tuple[PackedLayer, Chain]] = []
    for chain in chains[:MOST_TOGETHER]:
        layer, end = layer_at(chain, 0, trees)
        if layer is None or not gains_together(layer.weight) or layer.weight._transposed:
            break
        if found and not _are_alike(found[0][0], layer):
            break
        found.append((layer, chain[end:]))
    return found if len(found) > 1 else []


def _is_plain(x: Any, layers: list[PackedLayer]) -> bool:
    """Whether the op would do all that the layers do. If not, they cast, record or refuse as ever."""
    if type(x) is not Tensor or x.is_nested or x.layout != torch.strided or autocast_dtype(x) is not None:
        return False
    first = layers[0].weight
    biases = [layer.bias for layer in layers if layer.bias is not None]
    if x.shape[-1:] != (first._format.in_features,) or any(each.dtype != first._dtype for each in (x, *biases)):
        return False
    return not is_tracked([x, *biases, *[layer.weight for layer in layers]])


def try_gated(chains: Sequence[Chain], x: Any, trees: Trees) -> Tensor | None:
    """The product of two chains on `x`, if each is just a 2:4 layer. Double layers measure slower this way."""
    found = leading_layers(chains, trees)
    layers = [layer for layer, rest in found if not rest and layer.weight.pattern == "2:4"]
    if len(layers) != 2 or layers[0].weight.shape != layers[1].weight.shape or not _is_plain(x, layers):
        return None
    return gated_linear(x, *layers)


def _begin_together(chains: Sequence[Chain], x: Any, trees: Trees) -> list[tuple[Chain, Any]]:
    """What is left of one or more of the leading chains on `x`, each with what it goes on from."""
    found = leading_layers(chains, trees)
    layers = [layer for layer, _ in found]
    if not found or not _is_plain(x, layers):
        return [(chains[0], x)]
    return [(rest, y) for (_, rest), y in zip(found, linear_together(x, layers), strict=True)]


class SharedInput:
    """Stands for chains that are about to run in turn on one input. Each call of it gives the next one's result.

    A chain that cannot join others runs at its own turn, so hooks see and do what they would without this.
    """

    def __init__(self, chains: Sequence[Chain], trees: Trees) -> None:
        self._waiting, self._trees = chains, trees
        self._begun: list[tuple[Chain, Any]] = []

    def __call__(self, x: Any) -> Any:
        if not self._begun:
            self._begun = _begin_together(self._waiting, x, self._trees)
            self._waiting = self._waiting[len(self._begun) :]
        return run_chain(*self._begun.pop(0), self._trees)
