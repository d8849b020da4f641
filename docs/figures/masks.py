"""Prunes the first block of a real model to each pattern, so that the solvers' masks can be timed."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

import nullskip as ns
from nullskip._compress.calibration import sample_tokens
from nullskip.bench._models import load_causal

MODEL = "distilbert/distilgpt2"
SPARSITIES = {"2:4": None, "block:64": 0.8, "unstructured": 0.7, "double": 0.7}  # as in the runs on random masks

_BLOCK = "transformer.h.0."
_SEQUENCES, _LENGTH = 4, 1024


def ensure(path: Path) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model = load_causal(MODEL, torch.float32).to("cuda" if torch.cuda.is_available() else "cpu")
        ns.save(_solve(model), path)


def _solve(dense: nn.Module) -> dict[str, Tensor]:
    text = [sample_tokens(dense, _SEQUENCES, _LENGTH, seed=0)]
    weights = {}
    for pattern, sparsity in SPARSITIES.items():
        model = deepcopy(dense)
        ns.compress(model, pattern, sparsity, calibration=text, filter=lambda name, _: name.startswith(_BLOCK))
        for name, weight in model.state_dict().items():
            if isinstance(weight, ns.SparseWeight):
                weights[f"{pattern}.{name}"] = weight.to(torch.float16)
    return weights
