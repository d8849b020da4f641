"""Greedy decoding through transformers' own `generate`, as a user would call it."""

import time
from typing import Any

import torch
from torch import Tensor


class _Clock:
    """A streamer, which `generate` gives the prompt and then each new token, on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.times.append(time.perf_counter())


def forced_logits(model: Any, ids: Tensor, prompt_tokens: int) -> Tensor:
    """The logits after the prompt and after each later token of `ids`, which it is made to choose."""
    tokens = [*ids[0].tolist(), 0]
    output = _generate(
        model,
        ids[:, :prompt_tokens],
        len(tokens) - prompt_tokens,
        prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits)


def timed_s(model: Any, prompt: Tensor, steps: int) -> tuple[float, float]:
    """The seconds until the first new token, and those of `steps` more."""
    clock, start = _Clock(), time.perf_counter()
    _generate(model, prompt, 1 + steps, streamer=clock)
    _, first, *later, end = clock.times
    if len(later) != steps:
        raise RuntimeError(f"generate stopped after {1 + len(later)} of {1 + steps} tokens")
    return first - start, end - first


def _generate(model: Any, prompt: Tensor, new_tokens: int, **more: Any) -> Any:
    greedy = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "use_cache": True, "disable_compile": True}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens, **greedy, **more)
