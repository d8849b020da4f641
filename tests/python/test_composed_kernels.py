"""Calls that have several weights: the two factors of a double one, and layers that run together on one input."""

import math
from dataclasses import replace
from functools import partial
from itertools import cycle, product

import pytest
import torch

import nullskip as ns
from kernel_cases import (
    ACTIVATIONS,
    DTYPES,
    E4M3,
    LAYOUTS,
    STREAM,
    TORCH_PRODUCT,
    Call,
    Case,
    bits,
    each_kernel,
    integers,
    masked,
    within,
)
from nullskip._fusing.chain import PackedLayer
from nullskip._fusing.together import gated_linear, linear_together

kernel = each_kernel(lambda row: row.pattern == "unstructured")
semi_decode = each_kernel(lambda row: row.name.startswith(("semi.sm90.decode.", STREAM)))

PATTERNS = ("unstructured", "2:4", "block:16")
UNSTRUCTURED = ("unstructured", "unstructured")


class DoubleCall(Call):
    """The weight is a @ b. Their integers are so small that even the intermediate is exact, up to about 200 inputs."""

    def __init__(self, case, device, inner=88, patterns=UNSTRUCTURED, stored=None):
        self.inner, self.patterns, self.stored = inner, patterns, stored
        super().__init__(case, device)

    def pack(self):
        case, device = self.case, self.dense.device
        factors = []
        for shape, pattern in zip([(case.out, self.inner), (self.inner, case.in_)], self.patterns, strict=True):
            values = torch.randn(shape, device=device) / math.sqrt(shape[1])
            values = (values if case.random else values.sign()).to(case.dtype)
            factors.append(ns.pack(masked(values, pattern, case.mask), pattern, dtype=self.stored))
        self.a, self.b = (factor.float().to_dense().double() for factor in factors)
        self.dense = self.a @ self.b
        return ns.pack(tuple(factors))

    def magnitudes(self, x, _dense):
        return x.abs() @ self.b.abs().T.to(x.device) @ self.a.abs().T.to(x.device)

    def inner_rounding(self):
        rounds = self.case.random or self.stored is not None or TORCH_PRODUCT in self.explain().kernel
        return torch.finfo(self.x.dtype).eps if rounds else 0


def token_counts(kernel, *counts):
    """One token leaves a float32 intermediate, which not every kernel takes with a 16-bit weight."""
    ones = torch.ones(8, 64, device=kernel.device)
    takes_one = kernel.accepts(ones[:1], ns.pack(ones, "unstructured", dtype=torch.float16))
    return [1] * takes_one + [kernel.tokens(count) for count in counts]


def test_both_factors_on_one_kernel(kernel):
    for i, (tokens, random) in enumerate(product(token_counts(kernel, 2, 5, 9, 70), [False, True])):
        DoubleCall(Case(67, 120, tokens, kernel.dtype(i), random=random), kernel.device).check()


@pytest.mark.parametrize("patterns", list(product(PATTERNS, repeat=2)), ids="@".join)
def test_factors_of_any_patterns(device, patterns):
    epilogues = cycle(product(ACTIVATIONS, [None, "contiguous", "in place"]))
    for (dtype, tokens), (activation, residual) in zip(product(DTYPES, [1, 3, 200]), epilogues, strict=False):
        DoubleCall(Case(67, 120, tokens, dtype), device, patterns=patterns).check()
        case = Case(136, 70, tokens, dtype, activation=activation, residual=residual, random=True)
        DoubleCall(case, device, patterns=patterns).check()


def test_8_bit_factors(device):
    for stored, dtype, tokens in product([torch.int8, E4M3], DTYPES, [1, 4, 200]):
        DoubleCall(Case(67, 120, tokens, dtype, random=True), device, stored=stored).check()
    structured = [("2:4", "2:4"), ("2:4", "block:16"), ("block:16", "2:4")]
    for i, (stored, patterns, tokens) in enumerate(product([torch.int8, E4M3], structured, [1, 200])):
        case = Case(67, 120, tokens, DTYPES[i % 3], activation="relu", random=True)
        DoubleCall(case, device, patterns=patterns, stored=stored).check()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_strides_and_output_types(device, pattern):
    for layout, (tokens, out_dtype) in product(LAYOUTS, [(1, None), (5, torch.float32), (70, None)]):
        case = Case(67, 70, tokens, torch.float16, x=layout, y=layout, bias=layout, residual=layout)
        DoubleCall(replace(case, out_dtype=out_dtype), device, patterns=(pattern, pattern)).check()


def test_empty_inner_rows_and_columns(device):
    for mask, tokens in product(["empty rows and columns", "uneven", "one full row", "few", "zero"], [1, 70]):
        DoubleCall(Case(67, 120, tokens, torch.float16, mask=mask), device).check()


@pytest.mark.parametrize("patterns", list(product(PATTERNS, repeat=2)), ids="@".join)
def test_the_intermediate_does_not_overflow(device, patterns):
    """b's sums are 2**21, far past float16, and a brings them back. Then a cancels them, which Inf would not do."""
    stripes = torch.tensor([1, 1, 0, 0], dtype=torch.float16, device=device)
    b = 64 * stripes.repeat(32, 16)
    for signs, expected in [((1, 1, 0, 0), 2.0**13), ((1, -1, 0, 0), 0.0)]:
        a = 2.0**-12 * stripes.new_tensor(signs).repeat(24, 8)
        w = ns.pack((ns.pack(a, patterns[0]), ns.pack(b, patterns[1])))
        for tokens in (1, 2, 8, 200):
            y = ns.linear(stripes.new_full((tokens, 64), 1024), w)
            assert y.unique().tolist() == [expected], tokens


@pytest.mark.parametrize("stored", [torch.int8, E4M3], ids=str)
@pytest.mark.parametrize("pattern", ["2:4", "block:16"])
def test_the_intermediate_of_8_bit_factors_does_not_overflow(device, pattern, stored):
    """As above, with the magnitudes in the scales."""
    stripes = torch.tensor([1, 1, 0, 0], dtype=torch.float16, device=device)
    for activations, tokens in product([None, stored], [1, 200]):
        a, b = 2.0**-12 * stripes.repeat(24, 8), 64 * stripes.repeat(32, 16)
        w = ns.pack((a, b), pattern, dtype=stored, activations=activations)
        assert ns.linear(stripes.new_full((tokens, 64), 1024), w).unique().tolist() == [2.0**13]


def test_each_kernel_scales_the_intermediate(kernel):
    call = DoubleCall(Case(24, 128, 8, torch.float16, bias=None), kernel.device)
    call.w = ns.pack((ns.pack(call.a.half() / 1024, "unstructured"), ns.pack(call.b.half() * 64, "unstructured")))
    call.dense = call.dense / 16
    call.x *= 1024
    assert (call.x.double() @ call.b.T * 64).abs().max() > 65504
    call.check()


def test_a_nan_stays_in_its_token(device):
    for pattern, tokens in product(PATTERNS, [2, 7, 200]):
        call = DoubleCall(Case(67, 120, tokens, torch.float16, y=None), device, patterns=(pattern, pattern))
        clean = call.run()
        call.x[0::2] = math.nan
        y = call.run()
        assert torch.equal(y[1::2], clean[1::2])
        assert y[0::2, call.dense.any(1)].isnan().all()


def test_large_factors(cuda):
    for i, tokens in enumerate([1, 1, 1, 4, 8, 1000]):
        case = Case(5000, 4096, tokens, DTYPES[i % 3], mask="uneven", random=True)
        DoubleCall(case, cuda, inner=4096).check()


def test_factors_written_just_before_the_call(cuda):
    """The second factor is read before the first has run, but not before what came earlier on the stream has."""
    call = DoubleCall(Case(2048, 128, 1, torch.float16, y=None, bias=None), cuda, inner=2048)
    pairs = [(call.a.roll(i, 0).half(), call.b.half()) for i in range(3)]
    sources = [ns.pack(tuple(ns.pack(factor, "unstructured") for factor in pair)) for pair in pairs]
    expected = call.reference(cuda)[0].half()
    results = [ns.linear(call.x, call.w.copy_(source)) for source in sources * 4]
    assert torch.equal(torch.stack(results), torch.stack([expected.roll(i, 1) for i in range(3)] * 4))


def check_together(calls, reference_device=None):
    """On the first call's x: each result against float64, and against a call of its own where sums are exact."""
    x = calls[0].x
    results = linear_together(x, [PackedLayer(call.w, call.bias, call.case.activation) for call in calls])
    for call, y in zip(calls, results, strict=True):
        call.x = x
        exact, slack = call.reference(reference_device or x.device)
        assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, x.dtype, True)
        assert within(y.to(exact.device), exact, slack).all(), call.case
        assert slack is not None or torch.equal(y, call.run()), call.case


def members(case, outs, make):
    """Calls with different sizes and terms."""
    biases = ["contiguous", None, "contiguous"]
    return [make(replace(case, out=out, y=None, bias=bias)) for out, bias in zip(outs, biases, strict=False)]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "out"), [(1, 3), (3, 1001), (70, 1024)])
def test_a_gate_gives_the_bits_of_the_product(device, dtype, count, out):
    weights = [ns.pack(ns.prune(torch.randn(out, 64, dtype=dtype, device=device), "2:4"), "2:4") for _ in range(2)]
    layers = [PackedLayer(w, None, activation) for w, activation in zip(weights, ("silu", None), strict=True)]
    x = torch.randn(count, 64, dtype=dtype, device=device)
    assert torch.equal(gated_linear(x, *layers), torch.mul(*linear_together(x, layers)))


def test_a_gate_refuses_layers_of_two_sizes():
    layers = [PackedLayer(ns.pack(torch.zeros(out, 64), "2:4"), None, None) for out in (8, 16)]
    with pytest.raises(ValueError, match="give 8 and 16 features"):
        gated_linear(torch.ones(1, 64), *layers)


def test_layers_together_on_each_kernel(kernel):
    sizes = product([1, 2, 7, 64], [(136, 67), (1, 1300, 40)])
    for i, (tokens, outs) in enumerate(sizes):
        case = Case(None, 150, tokens, kernel.dtype(i), pattern="unstructured", random=i % 3 == 2)
        check_together(members(case, outs, partial(Call, device=kernel.device)))
        if tokens in token_counts(kernel, 2, 7, 64):
            check_together(members(replace(case, pattern=None), outs, partial(DoubleCall, device=kernel.device)))


def test_2_4_layers_together_on_each_kernel(semi_decode):
    """Alone, they would split their inputs differently. An x of 150 inputs is gathered or staged."""
    sizes = product([1, 7, 150], [(136, 67), (1, 4200, 200)], [150, 2048])
    for i, (tokens, outs, in_) in enumerate(sizes):
        case = Case(None, in_, tokens, semi_decode.dtype(i // 2), activation="relu", random=i % 3 == 2)
        check_together(members(case, outs, partial(Call, device="cuda")))
    case = Case(72, 120, 5, torch.bfloat16, y=None)
    check_together([DoubleCall(case, "cuda", inner, ("2:4", "2:4")) for inner in (24, 200, 88)])


def test_8_bit_2_4_layers_together_on_each_kernel(semi_decode):
    """Each has scales of its own."""
    sizes = product([torch.int8, E4M3], [(1, (136, 67), 150), (7, (1, 4200, 200), 2048), (150, (200, 67, 136), 400)])
    for i, (stored, (tokens, outs, in_)) in enumerate(sizes):
        case = Case(None, in_, tokens, semi_decode.dtype(i), storage_dtype=stored, coded="weight")
        check_together(members(case, outs, partial(Call, device="cuda")))


@pytest.mark.parametrize("tokens", [0, 1, 5, 200])
def test_unlike_layers_together(device, tokens):
    """Whether or not one kernel can take them all."""
    case = Case(67, 120, tokens, torch.float16, y=None, pattern="unstructured")
    calls = [
        Call(replace(case, activation="silu"), device),
        Call(replace(case, out=300, x="transposed"), device),
        Call(replace(case, coded="weight", activation="relu"), device),
        Call(replace(case, coded="weight", storage_dtype=E4M3), device),
        Call(replace(case, mask="last block"), device),
        Call(replace(case, out=0), device),
        Call(replace(case, pattern="2:4"), device),
        Call(replace(case, pattern="2:4", coded="weight"), device),
        Call(replace(case, pattern="2:4", coded="weight", storage_dtype=E4M3), device),
        Call(replace(case, pattern="2:4", coded="activations", storage_dtype=E4M3), device),
        Call(replace(case, pattern="2:4", coded="activations"), device),
        Call(replace(case, pattern="block:16"), device),
        DoubleCall(replace(case, activation="gelu"), device),
        DoubleCall(replace(case, out=40), device, inner=200),
        DoubleCall(case, device, inner=24),
        DoubleCall(case, device, patterns=("2:4", "block:16")),
    ]
    for start, count in product(range(len(calls) - 1), [2, 3]):
        check_together(calls[start : start + count])


@pytest.mark.parametrize("make", [Call, partial(DoubleCall, inner=1024)], ids=["unstructured", "double"])
def test_large_layers_together_in_a_graph_and_on_two_streams(cuda, make):
    for tokens, outs in [(1, (4096, 1024, 1024)), (4, (11008, 11008)), (300, (2048, 512, 512))]:
        case = Case(None, 2048, tokens, torch.float16, pattern="unstructured", mask="uneven", random=True)
        calls = members(case, outs, partial(make, device=cuda))
        check_together(calls)
        run = partial(linear_together, calls[0].x, [PackedLayer(call.w, call.bias, None) for call in calls])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = run()
        calls[0].x.copy_(integers(tokens, 2048, dtype=torch.float16, device=cuda))
        expected = bits(torch.cat(run(), 1))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            aside = run()
        graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(bits(torch.cat(ys, 1)), expected) for ys in (replayed, aside)), tokens


@pytest.mark.sanitize
def test_every_composition_once(cuda):
    for tokens in (1, 5, 200):
        case = Case(67, 120, tokens, torch.float16, y=None, pattern="unstructured")
        for patterns in (UNSTRUCTURED, ("2:4", "block:16")):
            DoubleCall(case, cuda, patterns=patterns).check(reference_device="cpu")
        for make, pattern in ((Call, "unstructured"), (Call, "2:4"), (DoubleCall, "unstructured")):
            calls = members(replace(case, pattern=pattern), (136, 9, 67), partial(make, device=cuda))
            check_together(calls, reference_device="cpu")
