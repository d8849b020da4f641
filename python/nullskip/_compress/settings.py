"""How a model and torch are set while the model is calibrated. All is put back afterwards."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

_ATTENTION = "_attn_implementation_internal"  # which every config of transformers has
# These take only 16 bits, compile their own code, or are kernels from the Hub.
_FUSED_ATTENTION = re.compile("flash|flex|/")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def _configs(config: Any) -> Iterator[dict[str, Any]]:
    if _ATTENTION in getattr(config, "__dict__", ()):
        yield vars(config)
        for name in config.sub_configs:
            yield from _configs(getattr(config, name, None))


@contextmanager
def replayable(model: nn.Module) -> Iterator[None]:
    """Lets each block run alone in float32, again and again, with gradients and in full view."""
    with ExitStack() as stack:

        def change(fields: dict[str, Any], key: str, value: object) -> None:
            stack.callback(fields.__setitem__, key, fields[key])
            fields[key] = value

        stack.enter_context(evaluating(model))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for kind in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(kind, enabled=False))
        for module in model.modules():
            for fields in _configs(getattr(module, "config", None)):
                if fields.get("use_cache"):  # A recurrent model would then update its state in place.
                    change(fields, "use_cache", False)
                if _FUSED_ATTENTION.search(fields[_ATTENTION] or ""):
                    change(fields, _ATTENTION, "eager")  # Unlike sdpa, it has every model's caps and sinks.
        yield
