"""Sun, Liu, Bair and Kolter, A Simple and Effective Pruning Approach for Large Language Models (arXiv:2306.11695)."""

import torch
from torch import Tensor

from nullskip._solvers.hessian import Hessian
from nullskip._solvers.masks import Target


def _mask_by_rows(scores: Tensor, sparsity: float) -> Tensor:
    """Rows lose equally many. Where the count does not divide, those whose next score is lowest lose one more."""
    rows, width = scores.shape
    each, rest = divmod(round(sparsity * scores.numel()), rows)
    ranked, order = scores.abs().sort(dim=1, stable=True)
    dropped = torch.full((rows, 1), each, device=scores.device)
    if rest:
        dropped[ranked[:, each].argsort(stable=True)[:rest]] += 1
    kept = torch.arange(width, device=scores.device) >= dropped
    return torch.empty_like(kept).scatter_(1, order, kept)


def wanda(weight: Tensor, hessian: Hessian, target: Target) -> Tensor:
    """Ranks each value by its magnitude times its input's norm, and changes none that it keeps."""
    scores = weight * hessian.norms
    mask = _mask_by_rows(scores, target.sparsity) if target.pattern == "unstructured" else target.mask(scores)
    return weight.where(mask, 0)
