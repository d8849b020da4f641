"""What the layers for training share."""

from typing import Any

import torch
from torch import Tensor, nn

from nullskip._arguments import autocast_dtype, check_dense
from nullskip._format import check_dtype, type_name
from nullskip._layers import InTraining
from nullskip._weight import SparseWeight


def autocast_operand(operation: str, name: str, tensor: Tensor) -> Tensor:
    """A dense float tensor, in the type that autocast wants for a product."""
    check_dense(operation, name, tensor)
    check_dtype(operation, name, tensor.dtype)
    return tensor.to(autocast_dtype(tensor) or tensor.dtype)


def check_not_exporting(operation: str) -> None:
    """torch.export keeps only the forward pass of an autograd function, so its program would miss the gradient."""
    if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting() and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{operation}: an exported program has no gradients through it; export under torch.no_grad(), for inference"
        )


class TrainingLayer(InTraining):
    """A linear layer. One of a model becomes such a layer, and goes back, by changing its class."""

    in_features: int
    out_features: int
    bias: Any

    _transposed: bool = False  # whether its weight is [in, out], as in transformers' Conv1D
    _plain_class: type[nn.Module] = nn.Linear  # the class to go back to

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002  (as nn.Linear names it)
        check_not_exporting("linear")
        if isinstance(input, Tensor) and input.is_nested:
            sequences = input.unbind()
            y = self.forward(torch.cat(sequences)).split([len(sequence) for sequence in sequences])
            return torch.nested.as_nested_tensor(y, layout=input.layout)
        x = autocast_operand("linear", "x", input)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"linear: x has shape {list(x.shape)}, but must be [..., {self.in_features}]")
        return self._product(x)

    def _product(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def to_sparse(self) -> SparseWeight:
        """The packed `[out, in]` weight that the layer multiplies by, as it is now."""
        raise NotImplementedError


class DenseWeightLayer(TrainingLayer, nn.Linear):
    """One that keeps a dense weight, and prunes on each call."""

    def _weight_for(self, x: Tensor) -> Tensor:
        """In the type of x, or in float32, which is rounded as it is packed."""
        if self.weight.dtype in (x.dtype, torch.float32):
            return self.weight
        if autocast_dtype(x) is None:
            raise TypeError(
                f"linear: x is {type_name(x.dtype)}, but the weight is {type_name(self.weight.dtype)}; convert one "
                "with to()"
            )
        return self.weight.to(x.dtype)


def dense_gradient(gradient: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """Of a weight that is `[out, in]`, or else `transposed`. Both arguments are matrices."""
    return x.t() @ gradient if transposed else gradient.t() @ x
