"""Frantar and Alistarh, SparseGPT: Massive Language Models Can Be Accurately Pruned in One-Shot (arXiv:2301.00774).

It sweeps the columns from the left, and the columns to the right make up for what each one loses. Row j of the upper
Cholesky factor of H⁻¹ says how. A value costs its square over that of the factor's diagonal.
"""

import torch
from torch import Tensor

from nullskip._solvers.hessian import Hessian, cholesky
from nullskip._solvers.masks import Target

_DAMPING = 0.01
_PANEL = 128  # columns whose updates reach the rest of the weight in one product


def _inverse_factor(hessian: Hessian) -> Tensor:
    """The upper U with UᵀU = H⁻¹. It is the inverse of H's factor with the order of the inputs reversed."""
    reverse = cholesky(hessian.correlation.flip(0, 1), max(_DAMPING, hessian.damping)).flip(0, 1)
    identity = torch.eye(len(reverse), dtype=reverse.dtype, device=reverse.device)
    factor: Tensor = torch.linalg.solve_triangular(reverse, identity, upper=True)
    return factor


def sparsegpt(weight: Tensor, hessian: Hessian, target: Target) -> Tensor:
    rows, width = weight.shape
    factor = _inverse_factor(hessian)
    pivots = factor.diagonal()[:, None].clone()
    shares = factor.div_(pivots)
    columns = (weight * hessian.norms).T.contiguous()

    def choose(first: int, end: int, target: Target) -> None:
        kept[first:end] = target.mask((columns[first:end] / pivots[first:end]).T).T

    # Each mask is chosen as late as its pattern allows, so that it sees the updates so far.
    kept = torch.empty_like(columns, dtype=torch.bool)
    if target.pattern.startswith("block"):
        choose(0, width, target)
    for start in range(0, width, _PANEL):
        end = min(start + _PANEL, width)
        if target.pattern == "unstructured":
            dropped = round(target.sparsity * rows * end) - round(target.sparsity * rows * start)
            choose(start, end, target._replace(sparsity=dropped / (rows * (end - start))))
        for j in range(start, end):
            if target.pattern == "2:4" and j % 4 == 0:
                choose(j, j + 4, target)
            columns[j + 1 : end].addr_(shares[j, j + 1 : end], columns[j].masked_fill(kept[j], 0), alpha=-1)
        lost = columns[start:end].masked_fill(kept[start:end], 0)
        columns[end:].addmm_(shares[start:end, end:].T, lost, alpha=-1)
    return (columns.where(kept, 0).T / hessian.norms).contiguous()
