"""H = XᵀX over a layer's inputs. A change D in the weight moves the outputs by the square root of tr(D·H·Dᵀ)."""

from typing import NamedTuple

import torch
from torch import Tensor

from nullskip._format import DTYPES, check_dtype

# A dead input gets this norm, beside the typical one: its weights are the first to go, and nothing divides by zero.
_LEAST_NORM = 1e-4


class NotDefiniteError(ArithmeticError):
    """No ridge makes the matrix positive definite."""


class Hessian(NamedTuple):
    """H as diag(norms) · correlation · diag(norms), up to a factor that makes the median norm 1."""

    norms: Tensor
    correlation: Tensor  # with ones on its diagonal
    damping: float = 0.0  # what a solver adds to that diagonal, if it is more than the solver's own

    @staticmethod
    def of(matrix: Tensor, damping: float = 0.0) -> "Hessian":
        norms = matrix.diagonal().sqrt()
        typical = torch.where(norms > 0, norms, torch.nan).nanmedian().nan_to_num(1.0)
        norms = norms.clamp(min=typical * _LEAST_NORM)
        correlation = (matrix / norms).div_(norms[:, None]).float()
        correlation.diagonal().fill_(1)
        return Hessian((norms / typical).float(), correlation, damping)


def check_hessian(operation: str, hessian: object, weight: Tensor) -> Hessian:
    width = weight.shape[1]
    if not isinstance(hessian, Tensor) or hessian.layout != torch.strided:
        kind = "sparse tensor" if isinstance(hessian, Tensor) else type(hessian).__name__
        raise TypeError(f"{operation}: the hessian is a {kind}, but must be a dense tensor, x.T @ x")
    check_dtype(operation, "the hessian", hessian.dtype, (torch.float64, *DTYPES))
    if hessian.shape != (width, width):
        raise ValueError(
            f"{operation}: the hessian has shape {list(hessian.shape)}, but must be [{width}, {width}]: x.T @ x, for "
            "inputs x of [tokens, in]"
        )
    matrix = hessian.detach().to(weight.device, torch.promote_types(hessian.dtype, torch.float32))
    if not matrix.isfinite().all():
        raise ValueError(f"{operation}: the hessian is not finite; check the inputs, and sum them in float32")
    if width == 0:
        return Hessian(weight.new_ones(0), weight.new_ones(0, 0))
    result = Hessian.of(matrix)
    slack = 0.05  # for one that was rounded to bfloat16
    correlation = result.correlation
    if (matrix.diagonal() < 0).any() or correlation.abs().max() > 1 + slack:
        raise not_definite(operation)
    if (correlation - correlation.T).abs().max() > slack:
        raise ValueError(f"{operation}: the hessian is not symmetric, but must be x.T @ x")
    return result


def not_definite(operation: str) -> ValueError:
    return ValueError(f"{operation}: the hessian is not positive semi-definite, but must be x.T @ x")


def cholesky(gram: Tensor, ridge: float) -> Tensor:
    """The lower factor of gram + ridge·I, for a diagonal of about 1. The ridge grows if rounding has made that fail."""
    while True:
        ridged = gram.clone()
        ridged.diagonal().add_(ridge)
        factor: Tensor
        factor, failure = torch.linalg.cholesky_ex(ridged)
        if not failure:
            return factor
        if ridge >= 1:
            raise NotDefiniteError
        ridge = max(10 * ridge, 1e-3)


def ridge_inverse(gram: Tensor, ridge: float) -> Tensor:
    return torch.cholesky_inverse(cholesky(gram, ridge))


def output_error(weight: Tensor, changed: Tensor, matrix: Tensor) -> float:
    """How far a layer's outputs move, relative to their norm."""
    scale = matrix.diagonal().max().clamp(min=torch.finfo(matrix.dtype).tiny)
    moved, whole = (float(((part @ matrix).div_(scale) * part).sum()) for part in (changed - weight, weight))
    return float((max(moved, 0.0) / whole) ** 0.5) if whole > 0 else 0.0
