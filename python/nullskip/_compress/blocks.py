"""Cuts a model into blocks, and records their calls so that each can then run alone.

A block is an entry of the outermost list of like modules, as a transformer's layers are. A linear layer outside any
such list is a block of its own. Blocks that hand their output straight to the next form a chain. One pass of the model
records a whole chain: each call is its constants, such as masks, and links to the outputs of the block before.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nullskip._compress.calibration import Batch
from nullskip._compress.watch import Watch
from nullskip._layers import Layer


@dataclass(eq=False)
class Block:
    name: str
    module: nn.Module
    layers: list[Layer] = field(default_factory=list)


class Link(NamedTuple):
    """A tensor that the block before has put out."""

    call: int
    leaf: int


Outputs = list[dict[int, Tensor]]  # for each call, its float tensors by their place among the leaves


@dataclass
class Call:
    leaves: list[Any]  # of its arguments, with a `Link` for some
    structure: pytree.TreeSpec
    real_tokens: Tensor | None

    def arguments(self, before: Outputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Floats come as float32 copies, which the block is free to overwrite."""
        values = (before[leaf.call][leaf.leaf] if isinstance(leaf, Link) else leaf for leaf in self.leaves)
        leaves = [value.to(torch.float32, copy=True) if _is_float(value) else value for value in values]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return args, kwargs

    def rows(self, x: Tensor) -> Tensor:
        """Activations as `[tokens, features]`, without the padding."""
        real, rows = self.real_tokens, x.reshape(-1, x.shape[-1])
        if real is None or x.shape[:-1] not in (real.shape, (real.numel(),)):
            return rows
        return rows[real.flatten().to(x.device)]


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def floats(output: object) -> dict[int, Tensor]:
    return {place: leaf for place, leaf in enumerate(pytree.tree_leaves(output)) if _is_float(leaf)}


def _is_stack(module: nn.Module) -> bool:
    classes = [type(child) for child in module.children() if next(child.children(), None) is not None]
    return isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and len(classes) > len(set(classes)))


def _block_name(model: nn.Module, layer_name: str) -> str:
    parts = layer_name.split(".") if layer_name else []
    parent = model
    for depth, part in enumerate(parts):
        if isinstance(parent, nn.MultiheadAttention):  # which never calls its out_proj
            return ".".join(parts[:depth])
        child = parent.get_submodule(part)
        if _is_stack(parent) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            return ".".join(parts[: depth + 1])
        parent = child
    return layer_name


def find_blocks(model: nn.Module, layers: Sequence[Layer]) -> list[Block]:
    blocks: dict[str, Block] = {}
    for layer in layers:
        name = _block_name(model, layer.slots[0].module_name)
        blocks.setdefault(name, Block(name, model.get_submodule(name))).layers.append(layer)
    return list(blocks.values())


class _EnoughError(Exception):
    """Ends a pass of the model."""


class _Recorder:
    """The calls of some blocks. With `keeping` false, it notes only their order and links."""

    def __init__(self, blocks: Sequence[Block], keeping: bool) -> None:
        self.calls: dict[Block, list[Call]] = {block: [] for block in blocks}
        self.order: list[tuple[Block, Block | None]] = []  # each call's block, and the one that it links to
        self._keeping = keeping
        self._before = dict(zip(blocks[1:], blocks, strict=False))
        self._real_tokens: Tensor | None = None
        self._latest: Block | None = None
        # Both go by a tensor's identity and version, and hold it so that no other takes its id.
        self._outputs: dict[tuple[int, int], tuple[Tensor, Link]] = {}
        self._constants: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def _leaf(self, block: Block, leaf: Any) -> Any:
        if any(base.__module__ == "transformers.cache_utils" for base in type(leaf).__mro__):
            return None  # a second run of the call would find the keys of the first
        if not isinstance(leaf, Tensor) or leaf.is_inference():
            return leaf
        key = id(leaf), leaf._version
        if key in self._outputs and (not self._keeping or self._before.get(block) is self._latest):
            return self._outputs[key][1]
        if not self._keeping:
            return None
        if key not in self._constants:
            self._constants[key] = leaf, leaf.detach().clone()
        return self._constants[key][1]

    def enter(self, block: Block, args: Any, kwargs: Any) -> None:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        call = Call([self._leaf(block, leaf) for leaf in leaves], structure, self._real_tokens)
        self.calls[block].append(call)
        self.order.append((block, self._latest if any(isinstance(leaf, Link) for leaf in call.leaves) else None))

    def leave(self, block: Block, output: object) -> None:
        call, self._latest = len(self.calls[block]) - 1, block
        self._outputs = {(id(leaf), leaf._version): (leaf, Link(call, at)) for at, leaf in floats(output).items()}

    def run(self, model: nn.Module, batches: Sequence[Batch], last: Block | None, tick: Callable[[], None]) -> None:
        """Each pass ends once `last` has its arguments."""
        device = next(chain(model.parameters(), model.buffers())).device

        def entering(block: Block) -> Callable[[nn.Module, Any, Any], None]:
            def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
                self.enter(block, args, kwargs)
                if block is last:
                    raise _EnoughError

            return hook

        def leaving(block: Block) -> Callable[[nn.Module, Any, Any], None]:
            return lambda _module, _args, output: self.leave(block, output)

        with ExitStack() as hooks:
            for block in self.calls:
                hooks.enter_context(
                    block.module.register_forward_pre_hook(entering(block), prepend=True, with_kwargs=True)
                )
                hooks.enter_context(block.module.register_forward_hook(leaving(block)))
            for batch in batches:
                args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), batch)
                self._real_tokens, self._latest, self._outputs, self._constants = batch.real_tokens, None, {}, {}
                with suppress(_EnoughError), Watch.nothing():
                    model(*args, **kwargs)
                tick()


class Chain(NamedTuple):
    blocks: list[Block]
    ends_once: bool  # whether a pass calls its last block just once

    def record(self, model: nn.Module, batches: Sequence[Batch], tick: Callable[[], None]) -> dict[Block, list[Call]]:
        recorder = _Recorder(self.blocks, keeping=True)
        recorder.run(model, batches, self.blocks[-1] if self.ends_once else None, tick)
        return recorder.calls


def find_chains(model: nn.Module, blocks: Sequence[Block], batch: Batch) -> Iterator[Chain]:
    """In the order in which `batch` reaches them. Blocks that it does not reach come last."""
    recorder = _Recorder(blocks, keeping=False)
    recorder.run(model, [batch], None, lambda: None)
    sources: dict[Block, Block | None] = {}
    for block, source in (*recorder.order, *((block, None) for block in blocks)):
        sources.setdefault(block, source)
    chains: list[list[Block]] = []
    for block, source in sources.items():
        if not chains or source is not chains[-1][-1]:
            chains.append([])
        chains[-1].append(block)
    return (Chain(members, len(recorder.calls[members[-1]]) == 1) for members in chains)
