"""Block-wise reconstruction: a few passes of Adam over a block's non-zeros, toward the dense model's outputs.

The block gets what the compressed blocks before it put out, and aims at what the dense model has there. So it also
makes up for their errors. This follows Li et al., BRECQ (arXiv:2102.05426), and Guo et al., EBFT (arXiv:2402.12419).
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nullskip._compress.blocks import Outputs
from nullskip._compress.replay import Replay

Factors = tuple[Tensor, ...]  # of one weight: itself, or a and b

_EPOCHS = 8
_MOST_STEPS = 2048
_RATE = 0.15
_HELD_OUT = 8  # one call in so many only judges


class NoGradientError(Exception):
    """A block cannot run backward."""


def product(factors: Sequence[Tensor]) -> Tensor:
    return factors[0] if len(factors) == 1 else factors[0] @ factors[1]


def _rate(factor: Tensor) -> float:
    """Adam moves every value by about this. Their moves add up over a row, so it falls with the width's root."""
    return _RATE * float(factor.norm() / (factor.count_nonzero().clamp(min=1) * factor.shape[1]).sqrt())


def _loss(replay: Replay, weights: Mapping[str, Tensor], index: int, before: Outputs, goals: Outputs) -> Tensor:
    """Each token's error counts against its own norm. A few have huge ones, which the next layer norm takes away."""
    call = replay.calls[index]
    place, goal = next(iter(goals[index].items()))
    output, goal = call.rows(replay(weights, call, before)[place]), call.rows(goal)
    sizes = goal.square().mean(1)
    sizes = sizes.clamp(min=sizes.nanmedian().clamp(min=torch.finfo(sizes.dtype).eps ** 2))
    return ((output - goal).square().mean(1) / sizes).mean()


def _gradients(loss_of: Callable[[], Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor | None] | None:
    """None if the loss depends on none of them."""
    # A GPU's fused attention sums its gradients in an order that changes from run to run.
    repeatable = sdpa_kernel(SDPBackend.MATH) if parameters[0].is_cuda else nullcontext()
    try:
        with repeatable, torch.enable_grad():
            loss = loss_of()
        return torch.autograd.grad(loss, parameters, allow_unused=True) if loss.requires_grad else None
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise NoGradientError(re.split(r"[\n:]|\. ", str(error))[0]) from error


def reconstruct(
    replay: Replay,
    start: Mapping[str, Factors],
    before: Outputs,
    goals: Outputs,
    seed: int,
    progress: Callable[[float], None],
) -> dict[str, Factors]:
    """Gives `start` back unless the result is nearer on the calls that were held out."""
    usable = [index for index, goal in enumerate(goals) if goal and next(iter(goal.values())).dim()]
    held_out = usable[_HELD_OUT // 2 :: _HELD_OUT] or usable[-1:]
    taught = [index for index in usable if index not in held_out] or usable
    random = torch.Generator("cpu").manual_seed(seed)
    epochs = (torch.randperm(len(taught), generator=random, device="cpu").tolist() for _ in range(_EPOCHS))
    order = [taught[at] for epoch in epochs for at in epoch]
    del order[_MOST_STEPS:]

    trained = {name: tuple(factor.clone().requires_grad_() for factor in factors) for name, factors in start.items()}
    parameters = [factor for factors in trained.values() for factor in factors]
    masks = [parameter != 0 for parameter in parameters]
    rates = [_rate(parameter) for parameter in parameters]
    optimizer = torch.optim.Adam([{"params": [p]} for p in parameters], betas=(0.9, 0.99), eps=1e-12, fused=True)

    def judge(factors: Mapping[str, Factors]) -> float:
        weights = {name: product(parts) for name, parts in factors.items()}
        return sum(float(_loss(replay, weights, index, before, goals)) for index in held_out)

    def trained_loss(index: int) -> Tensor:
        return _loss(replay, {name: product(parts) for name, parts in trained.items()}, index, before, goals)

    for step, index in enumerate(order):
        if (gradients := _gradients(partial(trained_loss, index), parameters)) is None:
            continue
        share = min((step + 1) / (1 + len(order) / 16), (1 + math.cos(math.pi * step / len(order))) / 2)
        for group, gradient, mask, rate in zip(optimizer.param_groups, gradients, masks, rates, strict=True):
            group["params"][0].grad = None if gradient is None else (mask * gradient).contiguous()
            group["lr"] = rate * share
        optimizer.step()
        progress((step + 1) / len(order))
    result = {name: tuple(factor.detach() for factor in factors) for name, factors in trained.items()}
    return result if judge(result) < judge(start) else dict(start)
