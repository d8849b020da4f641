"""Builds calls to `linear` in guarded memory, and checks their results against float64."""

import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import nullskip as ns

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INT8, E4M3 = torch.int8, torch.float8_e4m3fn
LARGEST_CODE = {INT8: 127, E4M3: 448}

# Hopper's tensor cores keep about 14 bits when they sum e4m3 x e4m3. Integers are exact while their magnitudes add up
# to less than this. Otherwise a sum may be off by these parts of its terms' magnitudes, if their signs are mixed.
EXACT_E4M3_SUM = 2**13
ACCURATE_E4M3_SLACK = 2**-10
FAST_ACCUM_SLACK = 2**-8

ACTIVATIONS = {
    None: lambda v: v,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}

# The offset and the two strides of a matrix. A GPU's copy engine can address only rows that are aligned to 16 bytes.
LAYOUTS = {
    "contiguous": lambda rows, cols: (0, cols, 1),
    "padded": lambda rows, cols: (0, cols // 16 * 16 + 32, 1),
    "offset": lambda rows, cols: (1, cols // 16 * 16 + 32, 1),
    "odd pitch": lambda rows, cols: (3, cols + 4 | 1, 1),  # its rows take every alignment in turn
    "transposed": lambda rows, cols: (0, 1, rows),
    "spread": lambda rows, cols: (0, 2 * cols + 1, 2),
}
GUARD = 256  # elements on either side of an output

# What the cases that name no pattern take, from the smallest block to the largest. A GPU has cells of three heights.
PATTERNS = {
    "2:4": ("2:4",),
    "block": ("block:7x5", "block:16", "block:16x64", "block:32x16", "block:32", "block:64", "block:128x32"),
    "unstructured": ("unstructured",),
}

INTEGERS = ".int8"
STREAM = "semi.sm90.stream"
GAPPED_DECODE = "unstructured.cuda.decode."
GAPPED_DECODE_TOKENS = 64
SCATTER = "unstructured.cuda.scatter"
SCATTER_TOKENS = 128
EXPAND = "unstructured.cuda.expand."
TORCH_PRODUCT = "unstructured.cuda.expand.dense"

# Which blocks are stored, given each one's row and column, counted back from the last, and a random number under 1.
# An unstructured weight has blocks of one value.
MASKS = {
    "half": lambda row, col, chance: (chance < 0.5) | (row + col == 0),
    "few": lambda row, col, chance: (chance < 0.1) | (row + col == 0),
    "uneven": lambda row, col, chance: chance < 0.5 ** (row % 5),
    "empty rows and columns": lambda row, col, chance: (row % 3 == 1) & (col % 3 != 0),
    "one full row": lambda row, col, chance: row == len(row) // 2,
    "one full column": lambda row, col, chance: col == len(col) // 2,
    "last block": lambda row, col, chance: row + col == 0,
    "zero": lambda row, col, chance: chance < 0,
    "dense": lambda row, col, chance: chance >= 0,
}


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


def integers(*shape, dtype, device):
    """So small that every order of summing them is exact."""
    return torch.randint(-3, 4, shape, device=device, dtype=dtype)


def codes(*shape, device):
    return torch.randint(-128, 128, shape, device=device, dtype=torch.int8)


def float_codes(*shape, device, exact):
    """Values of e4m3, held in float32: whole numbers, or else any but NaN."""
    drawn = codes(*shape, device=device)
    return (drawn.float().to(E4M3) if exact else drawn.view(E4M3)).float().nan_to_num(0)


def tiny_codes(*shape, device):
    """Whole numbers whose products along a row stay under EXACT_E4M3_SUM, up to about 16,000 inputs."""
    largest = 3 if shape[-1] <= 2048 else 1
    return torch.randint(-largest, largest + 1, shape, device=device, dtype=torch.float32)


def scales(count, dtype, device, exact):
    """About 1/64, to bring codes near 1. Powers of two keep a result exact in whatever order they are applied."""
    if exact:
        return (1 << torch.randint(4, (count,), device=device)).to(dtype) / 256
    return (8 ** torch.rand(count, device=device) / 256).to(dtype)


def masked(dense, pattern="2:4", mask="half"):
    """With a random mask of the pattern, which leaves -0.0 in place of negative values."""
    device = dense.device
    if pattern == "2:4":
        return dense * (ns.prune(torch.rand(dense.shape, device=device), "2:4") != 0)
    if pattern == "unstructured":  # A zero among the values would change the mask.
        dense, pattern = dense.masked_fill(dense == 0, 1), "block:1"
    sides = [int(side) for side in pattern.removeprefix("block:").split("x")]
    block = (sides[0], sides[-1])
    rows, cols = (-(-size // side) for size, side in zip(dense.shape, block, strict=True))
    row, col = (torch.arange(count - 1, -1, -1, device=device) for count in (rows, cols))
    stored = MASKS.get(mask, mask)(row[:, None], col, torch.rand(rows, cols, device=device)).expand(rows, cols)
    stored = stored[:, None, :, None].expand(rows, block[0], cols, block[1])
    return dense * stored.reshape(rows * block[0], cols * block[1])[: dense.shape[0], : dense.shape[1]]


def quantized(x, dtype=INT8):
    """The definition of each row's codes and scale. It divides by tensors, as torch may use a number's reciprocal."""
    largest = F.pad(x.float().abs(), (0, 1), value=2.0**-100).amax(-1)
    top = torch.full_like(largest, LARGEST_CODE[dtype])
    scaled = (x.float() * (top / largest)[..., None]).nan_to_num(0)
    return (scaled.round() if dtype == INT8 else scaled).to(dtype), largest / top


def is_gapped(w):
    """Whether an unstructured weight holds gaps, and not CSR."""
    return w.nbytes % 2 == 1


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def offset_and_strides(layout, rows, cols):
    """Beside LAYOUTS, "far" starts its last row past element 2**31, and ".T" after a name makes it feature-major."""
    if layout.endswith(".T"):
        offset, *strides = offset_and_strides(layout.removesuffix(".T"), cols, rows)
        return offset, *reversed(strides)
    return (0, 2**31 // (rows - 1) // 16 * 16 + 16, 1) if layout == "far" else LAYOUTS[layout](rows, cols)


def among_nans(shape, layout, dtype, device, guard=0):
    """A matrix, and the memory that it lies in, which has every bit set."""
    rows, cols = shape
    offset, *strides = offset_and_strides(layout, rows, cols)
    span = (rows - 1) * strides[0] + (cols - 1) * strides[1] + 1 if rows and cols else 0
    memory = torch.empty(guard + offset + span + guard, dtype=dtype, device=device)
    bits(memory).fill_(-1)
    return memory.as_strided(shape, strides, guard + offset), memory


def laid_out(matrix, layout):
    if layout == "contiguous":
        return matrix
    if layout == "expanded":
        return matrix[:1].expand_as(matrix)
    return among_nans(matrix.shape, layout, matrix.dtype, matrix.device)[0].copy_(matrix)


def within(y, exact, slack):
    """Where y is `exact`, rounded once, given that the sum may be off by `slack` before that."""
    if y.dtype == torch.int8:
        exact = exact.clamp(-128, 127)
        return y == exact.round() if slack is None else (y - exact).abs() <= slack + 0.5
    if y.dtype == E4M3:
        exact = exact.clamp(-448, 448)
    if slack is None:
        return y.double() == exact.to(y.dtype).double()
    least = torch.finfo(E4M3).tiny if y.dtype == E4M3 else 0  # below it, the steps stay the same
    return (y.double() - exact).abs() <= slack + torch.finfo(y.dtype).eps / 2 * (exact.abs() + slack).clamp(min=least)


@dataclass(frozen=True)
class Case:
    """Each operand is named by its layout. A type left out is `dtype`."""

    out: int
    in_: int
    tokens: int
    dtype: torch.dtype
    x: str = "contiguous"
    y: str | None = "contiguous"  # None has the call allocate it
    bias: str | None = "contiguous"
    residual: str | None = None  # or "in place"
    activation: str | None = None
    storage_dtype: torch.dtype | None = None  # with `coded`, it is int8 unless given
    out_dtype: torch.dtype | None = None
    bias_dtype: torch.dtype | None = None
    random: bool = False
    pattern: str | None = None  # None is one of the forced kernel's, or else 2:4
    mask: str | Callable = "half"  # one of MASKS, or such a function; not for 2:4
    coded: str | None = None  # 8 bits: "weight" alone, "both" it and x, or "activations" to have the call quantize x
    x_scale: str | None = "contiguous"  # or "number"; only with "both"
    out_scale: float | None = None
    fast_accum: bool = False

    @property
    def code_dtype(self):
        return self.storage_dtype or INT8


class Call:
    """The operands of a case. In 8 bits, `dense` holds the weight's codes and `scale` its rows' scales."""

    def __init__(self, case, device):
        self.case = case
        shape = (case.tokens, case.out)
        draw = partial(torch.randn if case.random else integers, device=device)
        out_dtype = case.out_dtype or case.dtype

        self.scale = self.bias = self.residual = self.y = self.memory = x_scale = None
        if case.coded:
            values, self.scale = self.draw_codes(case.out, case.dtype, device)
        else:
            values = draw(case.out, case.in_, dtype=case.storage_dtype or case.dtype).to(case.dtype)
        self.dense = masked(values, case.pattern or "2:4", case.mask)
        self.w = self.pack()

        gain = 2 / math.sqrt(case.in_) if case.random else 1
        if case.coded == "both":
            x, each = self.draw_codes(case.tokens, torch.float32, device)
            x = x.to(case.code_dtype)
            if case.x_scale == "number":
                x_scale = gain / (2 if self.has_tiny_codes else 64)
            elif case.x_scale:
                x_scale = laid_out(gain * each[None], case.x_scale)[0]
        else:
            x = gain * draw(case.tokens, case.in_, dtype=case.dtype)
        self.x = laid_out(x, case.x)

        if case.bias:
            self.bias = laid_out(draw(1, case.out, dtype=case.bias_dtype or case.dtype), case.bias)[0]
        if case.y:
            self.y, self.memory = among_nans(shape, case.y, out_dtype, device, GUARD)
        if case.residual == "in place":
            self.residual = self.y.copy_(draw(*shape, dtype=out_dtype))
        elif case.residual:
            self.residual = laid_out(draw(*shape, dtype=case.dtype), case.residual)
        self.options = {"activation": case.activation, "residual": self.residual, "out_dtype": out_dtype, "out": self.y}
        self.options.update(x_scale=x_scale, out_scale=case.out_scale)

    @property
    def has_tiny_codes(self):
        return self.case.code_dtype == E4M3 and self.case.coded == "both" and not self.case.random

    def draw_codes(self, rows, scale_dtype, device):
        """Rows of codes, and scales that bring them near 1."""
        case, exact = self.case, not self.case.random
        if self.has_tiny_codes:
            return tiny_codes(rows, case.in_, device=device), 32 * scales(rows, scale_dtype, device, exact)
        draw = partial(float_codes, exact=exact) if case.code_dtype == E4M3 else codes
        return draw(rows, case.in_, device=device), scales(rows, scale_dtype, device, exact)

    def pack(self):
        case = self.case
        if case.coded:
            options = {"activations": case.code_dtype if case.coded == "activations" else None, "scale": self.scale}
            return ns.pack(self.dense.to(case.code_dtype), case.pattern or "2:4", fast_accum=case.fast_accum, **options)
        return ns.pack(self.dense, case.pattern or "2:4", dtype=case.storage_dtype or case.dtype)

    def explain(self):
        return ns.explain(self.x, self.w, self.bias, **self.options)

    def run(self):
        return ns.linear(self.x, self.w, self.bias, **self.options)

    def factors(self, device):
        """x and the weight in float64, with their scales."""
        x, x_scale, dense = self.x.to(device), self.options["x_scale"], self.dense.to(device).double()
        if self.case.coded == "activations":
            x, x_scale = quantized(x, self.case.code_dtype)
        x = x.double()
        if x_scale is not None:
            x = x * torch.as_tensor(x_scale, dtype=torch.float64, device=device).reshape(-1, 1)
        if self.case.coded and self.case.out_dtype != torch.int32:
            dense = dense * self.scale.to(device)[:, None]
        return x, dense

    def reference(self, device):
        """The result in float64, and how far from it a float32 sum may lie: not at all, on small integers."""
        case = self.case
        zero = torch.zeros((), dtype=torch.float64, device=device)
        x, dense = self.factors(device)
        bias, residual = (zero if each is None else each.to(device).double() for each in (self.bias, self.residual))
        unit = case.out_scale or 1
        exact = (ACTIVATIONS[case.activation](x @ dense.T + bias) + residual) / unit
        rounding = self.inner_rounding()
        if not (case.random or rounding) and case.activation in (None, "relu") and case.coded != "activations":
            return exact, None
        return exact, ((4e-6 + rounding) * (self.magnitudes(x, dense) + bias.abs() + residual.abs()) + 1e-6) / unit

    def magnitudes(self, x, dense):
        """The sums of the terms' magnitudes."""
        return x.abs() @ dense.abs().T

    def inner_rounding(self):
        """The relative error of sums that are rounded on the way. torch's product may keep partial ones in x's type."""
        if self.has_narrow_sums():
            return FAST_ACCUM_SLACK if self.case.fast_accum else ACCURATE_E4M3_SLACK
        by_torch = self.case.pattern == "unstructured" and TORCH_PRODUCT in self.explain().kernel
        return torch.finfo(self.x.dtype).eps / 2 if by_torch else 0

    def has_narrow_sums(self):
        """Whether tensor cores round this call's sums."""
        if E4M3 not in (self.x.dtype, self.w.activations) or ".sm90." not in self.explain().kernel:
            return False
        if not self.has_tiny_codes:
            return True
        return bool((self.x.float().abs() @ self.dense.abs().T >= EXACT_E4M3_SUM).any())

    def check(self, reference_device=None):
        exact, slack = self.reference(reference_device or self.x.device)
        assert exact.numel() < 32 or exact.min() < exact.max(), f"{self.case}: the reference is trivial"
        y = self.run().to(exact.device)
        assert (y.shape, y.dtype) == (exact.shape, self.options["out_dtype"])
        right = within(y, exact, slack)
        if not right.all():
            wrong = (~right).nonzero()
            first = tuple(wrong[0].tolist())
            pytest.fail(
                f"{self.case}: {len(wrong)} wrong, between {wrong.amin(0).tolist()} and {wrong.amax(0).tolist()}; "
                f"y{list(first)} is {y[first].item()}, not {exact[first].item()}"
            )
        if self.memory is not None:
            memory = bits(self.memory.to(exact.device))
            memory.as_strided(y.shape, self.y.stride(), self.y.storage_offset()).fill_(-1)
            assert (memory == -1).all(), f"{self.case}: {int((memory != -1).sum())} elements written outside y"


def may_refuse_codes(name, x, w, out_dtype):
    """Whether a call in 8 bits lies outside what one of Hopper's 2:4 kernels takes."""
    x_dtype = w.activations or x.dtype
    direct = x_dtype.itemsize == w.storage_dtype.itemsize and (x_dtype != E4M3 or w.fast_accum)
    return {
        STREAM: x_dtype.itemsize == 1,
        "semi.sm90.prefill.256x192": not direct or out_dtype.itemsize != 2,
    }.get(name, False)


def may_refuse(name, call):
    """Whether a call lies outside what a GPU's specialized kernels are sure to take."""
    if not name.startswith((GAPPED_DECODE, SCATTER, EXPAND)):
        return may_refuse_codes(name, call.x, call.w, call.options["out_dtype"])
    case, x, stored = call.case, call.x, call.w.storage_dtype
    if name == TORCH_PRODUCT:
        tensors = [each for each in (x, call.y, call.bias) if each is not None]
        plain = all(each.dtype == stored and each.is_contiguous() for each in tensors)
        return not plain or bool(case.activation or case.residual or case.out_dtype)
    alike = x.dtype == stored or (stored.itemsize == 1 and x.itemsize == 2)
    if name.startswith(EXPAND):
        return not alike
    if name == SCATTER:
        fits = case.in_ * stored.itemsize <= 24 << 10
        return not (alike and x.itemsize == 2 and fits and is_gapped(call.w) and case.tokens <= SCATTER_TOKENS)
    tokens = int(name.removeprefix(GAPPED_DECODE))
    types = tokens == 1 or (alike and tokens * x.itemsize <= 16)
    fits = case.in_ * (4 if tokens == 1 else tokens * x.itemsize) <= 64 << 10
    return not (types and fits and is_gapped(call.w) and case.tokens <= GAPPED_DECODE_TOKENS)


@dataclass
class Forced:
    """A kernel that NULLSKIP_KERNEL forces until the test ends."""

    name: str
    device: str
    pattern: str  # one that every kernel of its kind takes
    patterns: list[str] = field(default_factory=list)  # those of PATTERNS that it takes
    dtypes: list[torch.dtype] = field(default_factory=list)  # likewise
    chance: random.Random = field(default_factory=lambda: random.Random(0), repr=False)

    def accepts(self, *arguments, **options):
        try:
            chosen = ns.explain(*arguments, **options).kernel
        except ValueError as error:
            if "cannot run this call" not in str(error):
                raise
            return False
        assert chosen == self.name
        return True

    def takes(self, x, w, bias=None, *, out_dtype, **options):
        """Whether it accepts a call in 8 bits, which it must unless it may refuse such."""
        accepted = self.accepts(x, w, bias, out_dtype=out_dtype, **options)
        assert accepted or may_refuse_codes(self.name, x, w, out_dtype), f"{self.name} refused {x.dtype} and {w}"
        return accepted

    def calls(self, cases):
        """The calls that the kernel accepts, of which there must be some, unless it may refuse them all."""
        accepted = owed = 0
        for case in cases:
            call = Call(replace(case, pattern=case.pattern or self.chance.choice(self.patterns)), self.device)
            owed += not may_refuse(self.name, call)
            if self.accepts(call.x, call.w, call.bias, **call.options):
                accepted += 1
                yield call
        assert accepted > 0 or owed == 0, f"{self.name} refused every case"

    def check(self, cases, reference_device=None):
        for call in self.calls(cases):
            call.check(reference_device)

    def tokens(self, wanted):
        """So many, or else the most that it takes."""
        if self.name.startswith(GAPPED_DECODE):
            return min(wanted, GAPPED_DECODE_TOKENS)
        return min(wanted, SCATTER_TOKENS) if self.name == SCATTER else wanted

    def dtype(self, index):
        """Its types in turn."""
        return self.dtypes[index % len(self.dtypes)]


def should_run(kernel):
    """Whether this machine has what the kernel's name asks for. It does not ask the kernel, which might be wrong."""
    target = kernel.name.split(".")[1]
    if kernel.device == "cpu":
        levels = ["cpu", "portable", "avx2", "avx512"]
        return levels.index(target) <= levels.index(ns.backends()["cpu"].version)
    return torch.cuda.is_available() and (target != "sm90" or torch.cuda.get_device_capability() == (9, 0))


def force(kernel):
    """The `isolated` fixture undoes this."""
    if not should_run(kernel):
        pytest.skip("this machine cannot run the kernel")
    os.environ["NULLSKIP_KERNEL"] = kernel.name
    forced = Forced(kernel.name, kernel.device, "block:64" if kernel.pattern == "block" else kernel.pattern)

    def takes(pattern, dtype):
        stripes = torch.tensor([1, 0], dtype=dtype, device=kernel.device).repeat(64, 32)
        return forced.accepts(stripes, ns.pack(stripes, pattern))

    if kernel.name.endswith(INTEGERS):
        forced.dtypes, forced.patterns = (
            DTYPES,
            [pattern for pattern in PATTERNS[kernel.pattern] if pattern != "block:7x5"],
        )
        return forced
    forced.dtypes = [dtype for dtype in DTYPES if takes(forced.pattern, dtype)]
    assert forced.dtypes, f"{kernel.name} refuses every type"
    forced.patterns = [pattern for pattern in PATTERNS[kernel.pattern] if takes(pattern, forced.dtype(0))]
    return forced


def check_every_candidate(case, device):
    """With the planner's choice, and then with each kernel that accepts the case. For use with no kernel forced."""
    call = Call(case, device)
    call.check()
    for row in call.explain().candidates:
        if row.refusal is None:
            assert math.isfinite(row.estimated_us)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("NULLSKIP_KERNEL", row.kernel)
                call.check()


def check_on_two_streams(calls):
    streams = [torch.cuda.Stream() for _ in range(2)]
    for call in calls:
        first = call.run()
        torch.cuda.synchronize()
        results = []
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(2_000_000)  # so that both have calls waiting
        for stream in streams * 3:
            with torch.cuda.stream(stream):
                results.append(call.run())
        torch.cuda.synchronize()
        assert (bits(torch.stack(results)) == bits(first)).all(), call.case


def each_kernel(keep=lambda kernel: True, *, integers=False):
    """A fixture that forces each of the chosen kernels in turn: those for floats, or those for int8 alone."""
    chosen = [kernel for kernel in ns.kernels() if kernel.name.endswith(INTEGERS) == integers and keep(kernel)]

    @pytest.fixture(params=chosen, ids=lambda kernel: kernel.name)
    def fixture(request):
        return force(request.param)

    return fixture
