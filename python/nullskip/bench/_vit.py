"""`nullskip bench vit`: a vision transformer with random weights, dense and then with sparse MLPs.

There is only ever one model. It is timed, pruned in place, timed again, converted in place, checked and timed. What the
check needs from the pruned dense model waits on the host, so that it adds to no peak of memory.
"""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nullskip as ns
from nullskip.bench import _terminal, _timing, _tuner
from nullskip.bench._checks import check_tokens, sample_tokens
from nullskip.bench._contest import DENSE, SUBJECT, Entry, recording_errors

NAME = "vit"
MODELS = ("vit_b_16", "vit_h_14")
DTYPE = torch.bfloat16
PRUNED = "dense, pruned"

# The largest relative error that any token may have, without and with int8.
_MLP_TOLERANCE = {False: 0.02, True: 0.06}
_MODEL_TOLERANCE = {False: 0.1, True: 0.15}

# The part of max-autotune that helps: it halves the time of the layer norms. The rest only chooses cuBLAS again.
_GPU_COMPILE_OPTIONS = {"coordinate_descent_tuning": True}


@dataclass(frozen=True)
class Setup:
    model: str
    batch_size: int
    pruned_to: str  # a pattern, whose block may be a multiple of the packed one
    pattern: str
    sparsity: float
    int8: bool
    compiled: bool
    tuned_kernel_params: bool = False
    projections: bool = False  # whether attention's are 2:4


@dataclass
class Run(Entry):
    first_call_s: float | None = None  # compiling included
    weight_bytes: int | None = None
    peak_bytes: int | None = None  # on a GPU
    mlp_error: float | None = None
    model_error: float | None = None


def measure(setup: Setup, device: torch.device) -> list[Run]:
    """A stage that fails is recorded. Later ones still run, unless they need what it left undone."""
    trial = _Trial(setup, device)
    stages: list[tuple[Run, Callable[[Run], None]]] = [
        (Run(DENSE), trial.dense),
        (Run(PRUNED), trial.pruned),
        (Run(SUBJECT, ours=True), trial.sparse),
    ]
    for run, stage in _terminal.progress(stages, lambda each: f"{setup.model} {each[0].name}"):
        with recording_errors(run):
            stage(run)
    return [run for run, _ in stages]


def build(name: str, device: torch.device) -> Any:
    import torchvision

    torch.manual_seed(0)
    with device:
        model = torchvision.models.get_model(name, weights=None)
    return model.to(DTYPE).eval().requires_grad_(False)


class _Trial:
    model: Any
    images: Tensor

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.setup, self.device = setup, device
        self.expected_mlps: list[Tensor] = []
        self.expected_features: Tensor | None = None

    def dense(self, run: Run) -> None:
        self.model = build(self.setup.model, self.device)
        side = self.model.image_size
        self.images = torch.randn(self.setup.batch_size, 3, side, side, dtype=DTYPE, device=self.device)
        if self.setup.compiled:
            # Layer by layer: compiled whole, the model takes longer both to compile and to run.
            self.model.encoder.layers.register_forward_pre_hook(_lay_out_as_later_layers)
            for layer in self.model.encoder.layers:
                layer.compile(dynamic=False, options=_GPU_COMPILE_OPTIONS if self.device.type == "cuda" else None)
        self._first_call(run)
        self._time(run)

    def pruned(self, run: Run) -> None:
        if not hasattr(self, "images"):
            raise RuntimeError("the model or its input could not be made")
        x = sample_tokens(self._mlp_input()).float()
        for layer in self.model.encoder.layers:
            first, second = layer.mlp[0], layer.mlp[3]
            for linear in (first, second):
                # Rescaled, and with biases that are not torchvision's 1e-6, a wrong MLP shows in the output.
                pruned = ns.prune(linear.weight, self.setup.pruned_to, self.setup.sparsity)
                linear.weight.copy_(pruned / math.sqrt(1 - self.setup.sparsity))
                linear.bias.normal_(std=0.1)
            if self.setup.projections:
                for weight in (layer.self_attention.in_proj_weight, layer.self_attention.out_proj.weight):
                    weight.copy_(ns.prune(weight, "2:4"))
            hidden = F.gelu(F.linear(x, first.weight.float(), first.bias.float()))
            self.expected_mlps.append(F.linear(hidden, second.weight.float(), second.bias.float()).cpu())
        del x, pruned, hidden
        self.expected_features = self._first_call(run)
        self._time(run)

    def sparse(self, run: Run) -> None:
        if self.expected_features is None:
            raise RuntimeError("the pruned dense model gave no output to check it against")
        self._sparsify()
        if self.setup.tuned_kernel_params:
            _tuner.tune(self.model, [self.setup.batch_size * self.model.seq_length])
        run.mlp_error = self._check_mlps()
        tolerance = _MODEL_TOLERANCE[self.setup.int8]
        run.model_error = check_tokens("the encoder's output", self._first_call(run), self.expected_features, tolerance)
        self._time(run)

    def _sparsify(self) -> None:
        int8 = torch.int8 if self.setup.int8 else None
        self._convert(".mlp.", self.setup.pattern, int8)
        if self.setup.projections:
            self._convert(".self_attention", "2:4", None)

    def _convert(self, part: str, pattern: str, codes: torch.dtype | None) -> None:
        for row in ns.sparsify(
            self.model, pattern, dtype=codes, activations=codes, filter=lambda name, _: part in name
        ):
            if part in row.name and row.pattern is None:
                raise RuntimeError(f"{row.name} was left dense: {row.note}")

    def _check_mlps(self) -> float:
        """Each by itself, since one wrong layer among many may drown in the rounding of all the others."""
        x, tolerance = self._mlp_input(), _MLP_TOLERANCE[self.setup.int8]
        pairs = enumerate(zip(self.model.encoder.layers, self.expected_mlps, strict=True))
        return max(
            check_tokens(f"MLP {i}", sample_tokens(layer.mlp(x)), expected, tolerance) for i, (layer, expected) in pairs
        )

    def _mlp_input(self) -> Tensor:
        """The same on each call. It has the model's token count, so that it takes the kernels that are timed."""
        size = self.setup.batch_size, self.model.seq_length, self.model.hidden_dim
        return torch.randn(size, generator=torch.Generator(self.device).manual_seed(0), dtype=DTYPE, device=self.device)

    def _first_call(self, run: Run) -> Tensor:
        """Gives the encoder's output. The logits would say nothing, since torchvision's head starts as zeros."""
        features: list[Tensor] = []
        start = time.perf_counter()
        with self.model.encoder.register_forward_hook(lambda _module, _x, y: features.append(sample_tokens(y).cpu())):
            self.model(self.images)
        run.first_call_s = time.perf_counter() - start
        return features[0]

    def _time(self, run: Run) -> None:
        on_gpu = self.device.type == "cuda"
        gc.collect()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        run.us = _timing.sustained_us(partial(self.model, self.images), self.device)
        run.peak_bytes = torch.cuda.max_memory_allocated(self.device) if on_gpu else None
        run.weight_bytes = sum(parameter.nbytes for parameter in self.model.parameters())


def _lay_out_as_later_layers(_module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """Attention leaves the batch inside the sequence. With that from the start, one compiled graph serves all."""
    return arguments[0].transpose(0, 1).contiguous().transpose(0, 1)
