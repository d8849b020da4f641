"""Cuts a model into blocks, and records their calls so that each can then run alone.

A block is an entry of the outermost list of like modules, as a transformer's layers are. A linear layer outside any
such list is a block of its own. Blocks that hand their output straight to the next form a chain. One pass of the model
records a whole chain: each call is its constants, such as masks, and links to the outputs of the block before.

Blocks may also hand on tensors in a `UserDict` that all are given, as Gemma 4 does its keys and values. What that holds
counts among each block's arguments, and again among its outputs.
"""

from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nullskip._compress.calibration import Batch, call_model
from nullskip._compress.watch import Watch
from nullskip._layers import Layer, memory_of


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
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Shared(NamedTuple):
    """A `UserDict`, in a form that pytree looks into."""

    kind: type[UserDict[Any, Any]]
    content: dict[Any, Any]


def _is_shared(node: object) -> bool:
    return isinstance(node, _Shared)


def _opened(arguments: Any) -> Any:
    return pytree.tree_map_only(UserDict, lambda shared: _Shared(type(shared), dict(shared)), arguments)


@dataclass
class Call:
    leaves: list[Any]  # of its arguments, with a `Link` for some
    structure: pytree.TreeSpec
    real_tokens: Tensor | None

    def arguments(self, before: Outputs, device: torch.device | None) -> Arguments:
        """Floats come as float32 copies, which the block is free to overwrite. With no `device`, nothing is moved."""

        def placed(leaf: Any) -> Any:
            value = before[leaf.call][leaf.leaf] if isinstance(leaf, Link) else leaf
            if _is_float(value):
                return value.to(device=device, dtype=torch.float32, copy=True)
            if isinstance(value, torch.device):
                return device or value
            return value.to(device=device) if isinstance(value, Tensor) else value

        opened = pytree.tree_unflatten(list(map(placed, self.leaves)), self.structure)
        args, kwargs = pytree.tree_map_only(_Shared, lambda node: node.kind(node.content), opened, is_leaf=_is_shared)
        return args, kwargs

    def rows(self, x: Tensor) -> Tensor:
        """Activations as `[tokens, features]`, without the padding."""
        real, rows = self.real_tokens, x.reshape(-1, x.shape[-1])
        if real is None or x.shape[:-1] not in (real.shape, (real.numel(),)):
            return rows
        return rows[real.flatten().to(x.device)]


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _identity(tensor: Tensor) -> Hashable:
    """Equal for a tensor and a view of all of it, until either is written to."""
    if tensor.is_nested or tensor.layout != torch.strided:
        return id(tensor), tensor._version
    return memory_of(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor._version


def floats(output: object, arguments: Arguments) -> dict[int, Tensor]:
    """What a call has put out. The tensors that it leaves in a `UserDict` come last, with places below zero."""
    shared = [dict(leaf) for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, UserDict)]
    leaves = dict(enumerate(pytree.tree_leaves(output)))
    leaves |= {~place: leaf for place, leaf in enumerate(pytree.tree_leaves(shared))}
    return {place: leaf for place, leaf in leaves.items() if _is_float(leaf)}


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
        # Both go by a tensor's identity, and hold it so that no other takes its memory.
        self._outputs: dict[Hashable, tuple[Tensor, Link]] = {}
        self._constants: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def _leaf(self, block: Block, leaf: Any) -> Any:
        if any(
            (base.__module__, base.__name__) == ("transformers.cache_utils", "Cache") for base in type(leaf).__mro__
        ):
            return None  # a second run of the call would find the keys of the first
        if not isinstance(leaf, Tensor) or leaf.is_inference():
            return leaf
        key = _identity(leaf)
        if key in self._outputs and (not self._keeping or self._before.get(block) is self._latest):
            return self._outputs[key][1]
        if not self._keeping:
            return None
        if key not in self._constants:
            self._constants[key] = leaf, leaf.detach().clone()
        return self._constants[key][1]

    def enter(self, block: Block, args: Any, kwargs: Any) -> None:
        leaves, structure = pytree.tree_flatten(_opened((args, kwargs)))
        call = Call([self._leaf(block, leaf) for leaf in leaves], structure, self._real_tokens)
        self.calls[block].append(call)
        follows = any(isinstance(leaf, Link) and leaf.leaf >= 0 for leaf in call.leaves)
        self.order.append((block, self._latest if follows else None))

    def leave(self, block: Block, outputs: dict[int, Tensor]) -> None:
        call, self._latest = len(self.calls[block]) - 1, block
        self._outputs = {_identity(leaf): (leaf, Link(call, at)) for at, leaf in outputs.items()}

    def run(self, model: nn.Module, batches: Sequence[Batch], last: Block | None, tick: Callable[[], None]) -> None:
        """Each pass ends once `last` has its arguments."""
        device = next(chain(model.parameters(), model.buffers())).device

        def entering(block: Block) -> Callable[[nn.Module, Any, Any], None]:
            def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
                self.enter(block, args, kwargs)
                if block is last:
                    raise _EnoughError

            return hook

        def leaving(block: Block) -> Callable[[nn.Module, Any, Any, Any], None]:
            return lambda _module, args, kwargs, output: self.leave(block, floats(output, (args, kwargs)))

        with ExitStack() as hooks:
            for block in self.calls:
                hooks.enter_context(
                    block.module.register_forward_pre_hook(entering(block), prepend=True, with_kwargs=True)
                )
                hooks.enter_context(block.module.register_forward_hook(leaving(block), with_kwargs=True))
            for batch in batches:
                args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), batch)
                self._real_tokens, self._latest, self._outputs, self._constants = batch.real_tokens, None, {}, {}
                with suppress(_EnoughError), Watch.nothing():
                    call_model(model, args, kwargs)
                tick()


class Chain(NamedTuple):
    blocks: list[Block]
    ends_once: bool  # whether a pass calls its last block just once
    reached: bool  # whether any pass calls it

    def record(self, model: nn.Module, batches: Sequence[Batch], tick: Callable[[], None]) -> dict[Block, list[Call]]:
        recorder = _Recorder(self.blocks, keeping=True)
        recorder.run(model, batches, self.blocks[-1] if self.ends_once else None, tick)
        return recorder.calls


def find_chains(model: nn.Module, blocks: Sequence[Block], batches: Sequence[Batch]) -> Iterator[Chain]:
    """In the order in which the first batch reaches them, and then the others. Blocks that none reaches come last."""
    first = _Recorder(blocks, keeping=False)
    first.run(model, batches[:1], None, lambda: None)
    later = _Recorder([block for block in blocks if not first.calls[block]], keeping=False)
    if later.calls:
        later.run(model, batches[1:], None, lambda: None)
    sources: dict[Block, Block | None] = {}
    for block, source in (*first.order, *later.order, *((block, None) for block in blocks)):
        sources.setdefault(block, source)
    chains: list[list[Block]] = []
    for block, source in sources.items():
        if not chains or source is not chains[-1][-1]:
            chains.append([])
        chains[-1].append(block)
    for members in chains:
        yield Chain(members, len(first.calls[members[-1]]) == 1, later.calls.get(members[0]) != [])
