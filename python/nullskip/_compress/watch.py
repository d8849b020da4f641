"""Sees what the weights of linear layers are multiplied by, however a model calls them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nullskip._attention import general_path

# Where each product has its x and its weight.
_OPERANDS: dict[Callable[..., Any], tuple[int, int]] = {
    functional.linear: (0, 1),
    torch.addmm: (1, 2),
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), (0, 1)),
}


class Watch(TorchFunctionMode):
    """Calls `see(name, x)` for each product with one of `weights`, or with a view of one.

    While it is active, torch's attention and encoder layers also keep off their fused paths, which hide their products.
    """

    def __init__(self, weights: Mapping[str, Tensor], see: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self._see = see

    @staticmethod
    def nothing() -> "Watch":
        return Watch({}, lambda *_: None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._names and func is functional.multi_head_attention_forward:
            with self:
                return general_path(*args, **kwargs)
        if self._names and func in _OPERANDS:
            operands = [*args, *(kwargs[key] for key in ("input", "weight") if key in kwargs)]
            if len(operands) > _OPERANDS[func][1]:
                x, weight = (operands[place] for place in _OPERANDS[func])
                if name := self._names.get(id(weight)) or self._names.get(id(weight._base)):
                    self._see(name, x)
        return func(*args, **kwargs)
