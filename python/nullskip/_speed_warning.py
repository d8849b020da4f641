"""Why a packed weight may not beat dense, for its row in a report."""

from typing import Any

import torch

from nullskip._double import factors
from nullskip._explain import explain
from nullskip._storage import block_sparsity

# Under this many weights, the fixed cost of a call on a CPU outweighs the work that its zeros save.
_FEWEST_CPU_WEIGHTS = 384 * 384
_UNTUNED_KERNELS = {"plain", "portable", "reference"}
# On a CPU, lower blocks leave most of a vector idle.
_FEWEST_CPU_ROWS = 4
# There, with many tokens, unstructured and double weights draw with dense when they store this share of its values.
_CPU_BREAK_EVEN = 0.42
# On Hopper, with many tokens, 16-bit blocks of up to so many rows draw with dense at these sparsities.
_GPU_BREAK_EVEN = {16: 0.63, 32: 0.33}
# A product of few tokens takes as long as reading its weight, so one that keeps more of the dense bytes gains nothing.
_MOST_BYTES_TO_WIN = 0.85


def _untuned_warning(w: Any, kernel: str) -> str | None:
    if ".expand." in kernel:
        return f"expect it to be slower than dense, since even one token takes {kernel}"
    if not _UNTUNED_KERNELS.intersection(kernel.split(".")):
        return None
    if w.pattern == "unstructured" or w.is_cpu:  # With few enough non-zeros, any kernel wins.
        return f"it may be slower than dense, since {kernel} is not tuned"
    mend = "; convert the model to float16 or bfloat16" if w.is_cuda and w.dtype == torch.float32 else ""
    return f"expect it to be slower than dense, since {kernel} is not tuned{mend}"


def _tuned_warning(w: Any, kernel: str) -> str | None:
    if w.pattern in ("unstructured", "double"):
        if w.nbytes > _MOST_BYTES_TO_WIN * w.numel() * w.element_size():
            return "it saves too few bytes to be expected to beat dense"
        stored = w.nbytes / (w.storage_dtype.itemsize + 0.5)  # each value has a gap of four bits
        if w.is_cuda or stored > _CPU_BREAK_EVEN * w.numel():
            return "with many tokens, expect dense to be faster"
    if kernel.startswith("block.sm90.") and w.activations is None:
        needed = next((least for rows, least in _GPU_BREAK_EVEN.items() if w._format.block[0] <= rows), 0)
        if block_sparsity(w._packed, w._format) < needed:
            return f"with many tokens, dense is faster until about {needed:.0%} of blocks this small are empty"
    return _cpu_warning(w) if w.is_cpu else None


def _cpu_warning(w: Any) -> str | None:
    if w.pattern.startswith("block") and w._format.block[0] < _FEWEST_CPU_ROWS:
        return "blocks this low may be slower than dense; try the pattern 'unstructured'"
    if w.numel() < _FEWEST_CPU_WEIGHTS:
        return "too small to be expected to beat dense"
    if w.dtype == torch.bfloat16:
        return "with many tokens, dense is faster on a CPU that has bfloat16 instructions"
    return None


def speed_warning(w: Any) -> str | None:
    """It goes by the kernels that one token takes."""
    for part in factors(w) if w.pattern == "double" else (w,):
        try:
            kernel = explain(torch.empty(1, part.shape[1], dtype=w.dtype, device=w.device), part).kernel
        except ValueError as refusal:
            return f"it cannot run as things are ({refusal})"
        if warning := _untuned_warning(part, kernel):
            return warning
    return _tuned_warning(w, kernel)
