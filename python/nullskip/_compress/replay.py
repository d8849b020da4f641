"""Runs one block alone, in float32 and with trial weights, and leaves its own as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from torch.func import functional_call

from nullskip._compress.blocks import Block, Call, Outputs, floats
from nullskip._compress.watch import Watch
from nullskip._weight import SparseWeight

Weights = Mapping[str, Tensor]  # by the layer's name, as [out, in]


@dataclass
class Inputs:
    """What a layer has been multiplied by."""

    hessian: Tensor
    tokens: int = 0


def _widened(tensor: Tensor) -> Tensor:
    plain = tensor.to_dense() if isinstance(tensor, SparseWeight) else tensor.detach()
    return plain.to(torch.float32 if plain.is_floating_point() else plain.dtype, copy=True)


class Replay:
    def __init__(self, block: Block, calls: Sequence[Call]) -> None:
        self.block, self.calls = block, calls
        tensors = chain(
            block.module.named_parameters(remove_duplicate=False), block.module.named_buffers(remove_duplicate=False)
        )
        self._state: dict[str, Tensor] = {}
        self._keys: dict[str, list[str]] = {layer.name: [] for layer in block.layers}
        owners = {id(slot.parameter): layer.name for layer in block.layers for slot in layer.slots}
        for key, tensor in tensors:
            if id(tensor) in owners:
                self._keys[owners[id(tensor)]].append(key)
            else:
                self._state[key] = _widened(tensor)
        self._transposed = {layer.name for layer in block.layers if layer.slots[0].transposed}

    def __call__(self, weights: Weights, call: Call, before: Outputs) -> dict[int, Tensor]:
        state = dict(self._state)
        for name, keys in self._keys.items():
            state.update(dict.fromkeys(keys, weights[name].t() if name in self._transposed else weights[name]))
        return floats(functional_call(self.block.module, state, *call.arguments(before), tie_weights=False))

    def outputs(self, weights: Weights, before: Outputs) -> Outputs:
        with Watch.nothing():
            return [self(weights, call, before) for call in self.calls]

    def inputs(self, weights: Weights, before: Outputs) -> dict[str, Inputs]:
        found = {name: Inputs(weight.new_zeros(weight.shape[1], weight.shape[1])) for name, weight in weights.items()}
        latest: tuple[Tensor, int, Tensor, int] | None = None  # q, k and v share one product

        def see(name: str, x: Tensor) -> None:
            nonlocal latest
            if x.shape[-1:] != weights[name].shape[1:]:
                return
            if latest is None or latest[0] is not x or latest[1] != x._version:
                rows = call.rows(x).float()
                latest = x, x._version, rows.T @ rows, len(rows)
            found[name].hessian += latest[2]
            found[name].tokens += latest[3]

        with Watch(weights, see):
            for call in self.calls:
                self(weights, call, before)
        return found
