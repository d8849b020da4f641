"""Gives a module a method that fuses its children, if they form an MLP or share an input. Its class and they stay.

What a method does with its children is read once, from its code. What the children are is checked on every call.
"""

import builtins
import inspect
import operator
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from nullskip._fusing.chain import Callee, PackedLayer, Trees, bind, fusion_at, look_up, read, run_chain
from nullskip._fusing.padding import add_padding_hooks
from nullskip._fusing.rewrite import rewrite
from nullskip._fusing.together import SharedInput, gains_together, leading_layers, try_gated
from nullskip._fusing.trace import INPUT, Call, calls_in, trace
from nullskip._weight import SparseWeight

_SEQUENTIAL_FORWARD = nn.Sequential.forward


def _method(module: nn.Module, name: str) -> Any:
    return inspect.getattr_static(type(module), name, None)


def _peel(tree: Any, owner: nn.Module) -> tuple[list[Callee], Any]:
    """The chain of calls with one operand that a tree ends in, and what that chain starts from."""
    chain: list[Callee] = []
    while isinstance(tree, Call) and len(tree.operands) == 1:
        chain.insert(0, bind(tree, owner))
        tree = tree.operands[0]
    return chain, tree


def _branches(call: Call, owner: nn.Module) -> list[list[Callee]]:
    """The operands of a call as chains, if all start from the input, as the gate and its partner do in a gated MLP."""
    peeled = [_peel(operand, owner) for operand in call.operands]
    return [chain for chain, _ in peeled] if all(start is INPUT for _, start in peeled) else []


def _evaluate(tree: Any, owner: nn.Module, x: Any, trees: Trees) -> Any:
    if not isinstance(tree, Call):
        return x if tree is INPUT else look_up(tree, owner)
    chain, start = _peel(tree, owner)
    if chain:
        return run_chain(chain, _evaluate(start, owner, x, trees), trees)
    if branches := _branches(tree, owner):
        if tree.callee is operator.mul and (y := try_gated(branches, x, trees)) is not None:
            return y
        shared = SharedInput(branches, trees)
        return bind(tree, owner)(*[shared(x) for _ in branches])
    return bind(tree, owner)(*[_evaluate(operand, owner, x, trees) for operand in tree.operands])


@cache
def _entry(original: CodeType) -> FunctionType:
    """`run`, with the parameter names of the method that it replaces.

    transformers inspects the signature, and torch.compile can follow that only if the function has no other globals
    than the builtins. A pickle finds the method again by this function's name.
    """

    def bound(fused: "_FusedMethod", x: Any) -> Any:
        return fused.run(x)

    return FunctionType(bound.__code__.replace(co_varnames=original.co_varnames[:2]), {"__builtins__": builtins})


@cache
def _general_entry(original: FunctionType) -> FunctionType:
    """The same for a method with any parameters."""

    def bound(fused: "_FusedMethod", /, *args: Any, **kwargs: Any) -> Any:
        return fused.run_rewritten(args, kwargs)

    entry = FunctionType(bound.__code__, {"__builtins__": builtins})
    vars(entry)["__signature__"] = inspect.signature(original)
    return entry


def _is_fused(value: object) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, _FusedMethod)


def _twin(module: nn.Module, name: str) -> nn.Module:
    """A shallow copy that has its class's own method `name`, and no fused one."""
    twin = object.__new__(type(module))
    vars(twin).update({key: value for key, value in vars(module).items() if key != name and not _is_fused(value)})
    return twin


class _FusedMethod(nn.Module):
    """What runs in place of one of a module's methods. It is a module only so that torch.compile follows `bound`.

    It holds its owner weakly, so that dropping a model frees the weights at once. Should it outlive the owner, as in a
    shallow copy, it goes on with a twin that shares the owner's children.
    """

    __module__ = "nullskip"

    def __init__(self, owner: nn.Module, name: str) -> None:
        self.__setstate__((owner, _twin(owner, name), name))

    # Pickles hold these three, and the name `bound`. Trees are traced anew, since the classes may have changed.
    def __getstate__(self) -> tuple[nn.Module, nn.Module, str]:
        return self._owner(), _twin(self._owner(), self._name), self._name

    def __setstate__(self, state: tuple[nn.Module, nn.Module, str]) -> None:
        super().__init__()
        owner, self._twin, self._name = state  # an owner that is being copied or loaded is still empty
        self._reference = weakref.ref(owner)
        methods = [_method(owner, self._name), *(_method(child, "forward") for child in self._twin.children())]
        self.trees: Trees = {method: tree for method in methods if (tree := read(method)) is not None}
        rewritten = None if methods[0] in self.trees else rewrite(methods[0])
        self._rewritten = {} if rewritten is None else {methods[0]: rewritten.method}

    def _owner(self) -> Any:
        owner = self._reference()
        return self._twin if owner is None else owner

    def run(self, x: Any) -> Any:
        owner = self._owner()
        method = getattr(type(owner), self._name)
        if method is _SEQUENTIAL_FORWARD:
            return run_chain(list(owner), x, self.trees)
        tree = self.trees.get(method)
        return method(owner, x) if tree is None else _evaluate(tree, owner, x, self.trees)

    def run_rewritten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner = self._owner()
        method = getattr(type(owner), self._name)
        return self._rewritten.get(method, method)(owner, *args, **kwargs)

    @property
    def bound(self) -> Any:
        """The owner's attribute. Were it any callable but a method, torch.compile would compile each layer anew."""
        method = _method(self._twin, self._name)
        if method is _SEQUENTIAL_FORWARD or method in self.trees:
            return MethodType(_entry(method.__code__), self)
        if method in self._rewritten:
            return MethodType(_general_entry(method), self)
        return method and MethodType(method, self._owner())  # the class has changed since this was pickled


def _chains(module: Any, name: str) -> Iterator[list[Callee]]:
    """The chains in one of a module's methods, if it can be read."""
    method = _method(module, name)
    if method is _SEQUENTIAL_FORWARD:
        yield list(module)
        return
    calls = list(calls_in(trace(method)))
    inner = {id(call.operands[0]) for call in calls if len(call.operands) == 1}
    try:
        yield from [_peel(call, module)[0] for call in calls if id(call) not in inner]
    except (AttributeError, TypeError):  # the method cannot run as things are
        return


def _sharing(module: nn.Module, name: str) -> list[list[list[Callee]]]:
    """The groups of chains that take one input in one of a module's methods."""
    if sum(gains_together(child._parameters.get("weight")) for child in module.children()) < 2:
        return []
    method = _method(module, name)
    try:
        if (tree := trace(method)) is not None:
            return [_branches(call, module) for call in calls_in(tree) if len(call.operands) > 1]
        rewritten = rewrite(method)
        return [[[getattr(module, child)] for child in group] for group in rewritten.groups] if rewritten else []
    except (AttributeError, TypeError):  # as above
        return []


def _may_fuse(chain: list[Callee]) -> bool:
    layers = [callee for callee in chain[:-1] if isinstance(callee, nn.Module)]
    return any(isinstance(layer._parameters.get("weight"), SparseWeight) for layer in layers)


def _method_names(module: nn.Module) -> tuple[str, ...]:
    """`forward`, and whatever it mentions: some modules keep their MLP in a method of its own."""
    code = getattr(_method(module, "forward"), "__code__", None)
    return ("forward", *(code.co_names if code else ()))


def fuse(model: nn.Module, undo: ExitStack) -> None:
    """Gives a model whose weights are packed by now its fused methods, and its hooks for padding."""
    add_padding_hooks(model, undo)
    for module in model.modules():
        for name in _method_names(module):
            if name not in vars(module) and (any(map(_may_fuse, _chains(module, name))) or any(_sharing(module, name))):
                vars(module)[name] = _FusedMethod(module, name).bound
                undo.callback(vars(module).pop, name)


def _fusions(module: nn.Module) -> Iterator[list[PackedLayer]]:
    for name, value in vars(module).items():
        if _is_fused(value):
            for chain in _chains(module, name):
                index = 0
                while index < len(chain):
                    layers, index = fusion_at(chain, index, value.__self__.trees)
                    yield layers


def _shared_ops(module: nn.Module) -> Iterator[list[PackedLayer]]:
    for name, value in vars(module).items():
        for chains in _sharing(module, name) if _is_fused(value) else ():
            while chains:
                found = leading_layers(chains, value.__self__.trees)
                yield [layer for layer, _ in found]
                del chains[: len(found) or 1]


def find_fusions(model: nn.Module) -> dict[int, str]:
    """What the model's weights are fused with as things are, in words, by their `id`."""
    words = {}
    for module in model.modules():
        for layers in _fusions(module):
            partners = ("next layer", "previous layer") if len(layers) == 2 else (None,)
            for layer, partner in zip(layers, partners, strict=False):
                words[id(layer.weight)] = ", ".join(filter(None, (layer.activation, partner)))
        for layers in _shared_ops(module):
            names = {id(child._parameters.get("weight")): name for name, child in module.named_children()}
            for layer in layers:
                others = [names.get(id(other.weight)) for other in layers if other is not layer]
                words[id(layer.weight)] = ", ".join(filter(None, (layer.activation, *others)))
    return words
