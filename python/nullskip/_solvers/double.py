"""Boža and Macko, Two Sparse Matrices are Better than One (ICLR 2025, arXiv:2409.18850).

W times its inputs' norms is fitted as left · rightᵀ, one factor at a time, by a few steps of ADMM that go on from where
that factor's last ones ended. Both factors have the inner size as their columns, so one function serves them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nullskip._solvers.admm import DAMPING, Iterate
from nullskip._solvers.hessian import Hessian, ridge_inverse
from nullskip._solvers.masks import Target, rough_mask

_ROUNDS = 40
_FULL_PENALTY_ROUND = 37
_STEPS = 5  # the first chooses a new mask
_REFIT_STEPS = 20
_RIDGE = 0.01

# The square factor's density, and the most that it may take of all the non-zeros.
_DENSITY_IN_SQUARE_LAYERS = 0.16
_DENSITY_IN_OTHER_LAYERS = 0.25
_MOST_SHARE = 0.4


@dataclass
class _Factor(Iterate):
    sparsity: float

    def exact_mask(self, values: Tensor) -> Tensor:
        return Target("unstructured", self.sparsity).mask(values)

    def rough_mask(self, values: Tensor) -> Tensor:
        return rough_mask(values, self.sparsity)

    def descend(
        self, gram: Tensor, cross: Tensor, steps: int, choose: Callable[[Tensor], Tensor], first_penalty: float = 1
    ) -> None:
        """`gram` and `cross` are ADMM's G and C before scaling, and are overwritten."""
        norms = gram.diagonal().sqrt()
        norms = norms.where(norms > 0, 1)
        gram.div_(norms).div_(norms[:, None])
        cross.div_(norms)
        self.sparse.mul_(norms)
        self.dual.mul_(norms)
        inverse = ridge_inverse(gram, _RIDGE + 1)
        constant = cross @ inverse
        if first_penalty == 1:
            values = self.solve(constant, inverse)
        else:
            pulled = cross.add_(self.sparse - self.dual, alpha=first_penalty)
            values = torch.addmm(self.dual, pulled, ridge_inverse(gram, _RIDGE + first_penalty))
        mask = choose(values)
        self.project(values, mask)
        for _ in range(1, steps):
            self.project(self.solve(constant, inverse), mask)
        self.sparse.div_(norms)
        self.dual.div_(norms)


def _alternate(tall: Tensor, sparsity: float) -> tuple[_Factor, _Factor]:
    """The long factor, and the square one, of a matrix with at least as many rows as columns."""
    rows, inner = tall.shape
    budget = round((1 - sparsity) * tall.numel())
    density = _DENSITY_IN_SQUARE_LAYERS if rows == inner else _DENSITY_IN_OTHER_LAYERS
    in_square = min(max(round(density * inner**2), inner), max(round(_MOST_SHARE * budget), min(inner, budget // 2)))
    identity = torch.eye(inner, dtype=tall.dtype, device=tall.device)
    square = _Factor(identity, torch.zeros_like(identity), 1 - in_square / inner**2)
    long = _Factor(tall, torch.zeros_like(tall), 1 - (budget - in_square) / tall.numel())
    long.sparse = tall * long.rough_mask(tall)
    for turn in range(_ROUNDS):
        penalty = min(turn / _FULL_PENALTY_ROUND, 1) ** 3
        for factor, other, goal in ((square, long, tall.T), (long, square, tall)):
            fixed = other.sparse
            choose = factor.exact_mask if turn == _ROUNDS - 1 else factor.rough_mask
            factor.descend(fixed.T @ fixed, goal @ fixed, _STEPS, choose, penalty)
    return long, square


def balanced(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The same product, with equal norms in each column of a and row of b. That suits narrow types."""
    in_a, in_b = a.norm(dim=0), b.norm(dim=1)
    live = (in_a > 0) & (in_b > 0)
    ratio = (in_b.sqrt() / in_a.sqrt()).where(live, 1)
    return (a * ratio).where(live, 0).contiguous(), (b / ratio[:, None]).where(live[:, None], 0).contiguous()


def double_sparse(weight: Tensor, hessian: Hessian | None, sparsity: float) -> tuple[Tensor, Tensor]:
    scaled = weight.contiguous() if hessian is None else (weight * hessian.norms).contiguous()
    size = scaled.abs().max().clamp(min=torch.finfo(scaled.dtype).tiny)
    scaled = scaled / size
    if weight.shape[0] >= weight.shape[1]:
        left, right = _alternate(scaled, sparsity)
    else:
        right, left = _alternate(scaled.T.contiguous(), sparsity)

    weighed = right.sparse
    if hessian is not None:
        weighed = torch.addmm(weighed, hessian.correlation, weighed, beta=max(DAMPING, hessian.damping))
    mask = left.sparse != 0
    left.dual.zero_()
    left.descend(right.sparse.T @ weighed, scaled @ weighed, _REFIT_STEPS, lambda _: mask)
    root = size.sqrt()
    return balanced(left.sparse * root, right.sparse.T * (root if hessian is None else root / hessian.norms))
