"""Boža, Fast and Effective Weight Update for Pruned Large Language Models (TMLR 2024, arXiv:2401.02938).

ADMM minimizes tr(X·G·Xᵀ) - 2 tr(C·Xᵀ) over sparse X. It alternates a ridge solve, which stays near the sparse X, with a
projection onto the mask. The dual sums up how far the two have differed. G has a unit diagonal and the penalty is 1.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nullskip._solvers.hessian import Hessian, ridge_inverse
from nullskip._solvers.masks import Target

DAMPING = 0.03
_TIGHTENING_STEPS = 20
_FIXED_STEPS = 10


@dataclass
class Iterate:
    sparse: Tensor
    dual: Tensor

    def solve(self, constant: Tensor, inverse: Tensor) -> Tensor:
        """What the next projection takes, for the inverse of G + I, and C times that."""
        return (constant + self.dual).addmm_(self.sparse - self.dual, inverse)

    def project(self, values: Tensor, mask: Tensor) -> None:
        self.sparse = values * mask
        self.dual = values.sub_(self.sparse)


def admm(weight: Tensor, hessian: Hessian, target: Target) -> Tensor:
    scaled = weight * hessian.norms
    inverse = ridge_inverse(hessian.correlation, max(DAMPING, hessian.damping) + 1)
    constant = torch.addmm(scaled, scaled, inverse, alpha=-1)  # C is scaled·G, and G·inverse is I - inverse
    iterate = Iterate(scaled, torch.zeros_like(scaled))
    for step in range(1, _TIGHTENING_STEPS):
        values = iterate.solve(constant, inverse)
        iterate.project(values, target.looser_mask(values, 1 - (1 - step / _TIGHTENING_STEPS) ** 3))
    values = iterate.solve(constant, inverse)
    mask = target.mask(values)
    iterate.project(values, mask)
    for _ in range(_FIXED_STEPS):
        iterate.project(iterate.solve(constant, inverse), mask)
    return iterate.sparse.where(mask, 0).div_(hessian.norms)
