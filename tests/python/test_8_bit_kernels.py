"""Every kernel for 2:4 and blocks in int8 and e4m3: their sums, scales and outputs. Cases take the modes in turn."""

import math
import re
from dataclasses import replace
from itertools import cycle, product

import pytest
import torch

import nullskip as ns
from kernel_cases import (
    ACTIVATIONS,
    DTYPES,
    E4M3,
    INT8,
    LAYOUTS,
    Call,
    Case,
    around,
    bits,
    check_every_candidate,
    each_kernel,
)

kernel = each_kernel(lambda row: row.pattern != "unstructured")
gpu_kernel = each_kernel(lambda row: row.pattern != "unstructured" and row.device == "cuda")
prefill_kernel = each_kernel(lambda row: re.match(r"(semi|block)\.sm\d+\.prefill", row.name))
persistent_kernel = each_kernel(lambda row: row.name.startswith("semi.sm90.prefill."))
integer_kernel = each_kernel(integers=True)

# As (out, in). Only the first has 8-bit rows that a GPU's copy engine can address.
ALIGNED = (144, 208)
RAGGED = (67, 70)
SHAPES = (ALIGNED, RAGGED)

RAW = {"coded": "both", "out_dtype": torch.int32, "bias": None, "x_scale": None}
CODES = ({"storage_dtype": INT8}, {"storage_dtype": E4M3}, {"storage_dtype": E4M3, "fast_accum": True})
BOTH = tuple({**mode, "coded": "both"} for mode in CODES)
QUANTIZING = tuple({**mode, "coded": "activations"} for mode in CODES)
WEIGHT_ONLY = tuple({**mode, "coded": "weight"} for mode in CODES[:2])
MODES = (*BOTH, *WEIGHT_ONLY)

HALF = torch.float16  # which every kernel takes


def modes_of(kernel, modes=MODES):
    """Those that the kernel takes, which are all that it may not refuse."""
    calls = (Call(Case(64, 128, 8, HALF, pattern=kernel.pattern, **mode), kernel.device) for mode in modes)
    return [mode for mode, call in zip(modes, calls, strict=True) if kernel.takes(call.x, call.w, out_dtype=HALF)]


def in_turn(kernel, cases, modes=MODES):
    """Each case in the next mode. The float type moves on after each round."""
    modes = modes_of(kernel, modes)
    turns = enumerate(zip(cases, cycle(modes)))
    return (replace(case, dtype=kernel.dtype(i // len(modes)), **mode) for i, (case, mode) in turns)


def in_each(kernel, cases, modes=MODES):
    """Each case in every mode."""
    pairs = product(enumerate(cases), enumerate(modes_of(kernel, modes)))
    return (replace(case, dtype=kernel.dtype(i + j), **mode) for (i, case), (j, mode) in pairs)


def full(kernel, values):
    """As many of a matrix of codes as the kernel's pattern allows."""
    if kernel.pattern != "2:4":
        return values
    columns = torch.arange(values.shape[1], device=values.device)
    return (bits(values) * (columns % 4 % 3 == 0)).view(values.dtype)


def test_token_counts_around_every_tile(kernel):
    counts = [*around(2, 8, 16, 32, 64, 96, 128, 192, 256, 384), 4, 5, 24, 48, 160, 224, 1024, 1025]
    kernel.check(in_turn(kernel, (Case(*shape, n, HALF) for shape in SHAPES for n in counts)))


def test_the_integer_kernels_of_a_cpu(integer_kernel):
    cases = [Case(*shape, tokens, HALF) for shape in SHAPES for tokens in around(1, 8, 16, 48, 96)]
    cases += [Case(33, size, 20, HALF) for size in around(4, 16, 64, 128, 256, 1024)]
    cases += [Case(*RAGGED, 20, HALF, activation=activation) for activation in ACTIVATIONS]
    integer_kernel.check(in_turn(integer_kernel, cases, (BOTH[0], QUANTIZING[0])))
    integer_kernel.check(Case(*shape, 20, HALF, storage_dtype=INT8, **RAW) for shape in SHAPES)


def test_widths_around_every_tile_and_step(kernel):
    """A step is 128 inputs, and e4m3's sums are promoted after two. Only multiples of 16 escape staging."""
    inputs = [*around(2, 16, 32, 64, 128, 256, 384, 512), 48, 112, 144, 240, 272, 368, 400, 496, 528, 640, 768, 784]
    outputs = [*around(2, 8, 16, 64, 128, 192, 256), 32, 48, 80, 112, 144, 272]
    cases = [Case(80, size, tokens, HALF) for tokens in (3, 70) for size in inputs]
    cases += [Case(size, 144, tokens, HALF) for size, tokens in zip(outputs, cycle((3, 70)))]
    kernel.check(in_turn(kernel, cases))


def test_long_rows(kernel):
    """A GPU's pipeline wraps many times, and its inputs split unevenly over a cluster."""
    kernel.check(in_each(kernel, [Case(72, 1168, 37, HALF), Case(72, 4224, 1, HALF), Case(72, 4097, 9, HALF)]))
    kernel.check(in_each(kernel, [Case(40, 11008, 20, HALF, random=True)]))


def test_inputs_past_the_edge_read_as_zero(kernel):
    """The slots of a last, partial group point at the NaNs that lie between the rows of an e4m3 x."""
    sizes = product([1, 3, 13, 66, 125, 129, 131], ["padded", "odd pitch"])
    kernel.check(in_turn(kernel, (Case(40, size, 11, HALF, x=x) for size, x in sizes), BOTH))


def test_raw_sums_are_exact(kernel):
    cases = product(SHAPES, [(1, "contiguous"), (37, "transposed"), (48, "padded.T"), (200, "padded")])
    kernel.check(Case(*shape, tokens, HALF, y=y, **RAW) for shape, (tokens, y) in cases)


def test_the_largest_sums(kernel):
    """Those of blocks come within 2**14 of overflowing int32, and the odd ones do not fit a float32."""
    extremes = torch.tensor([-128, 127], dtype=INT8, device=kernel.device)
    x = extremes[:, None].repeat(1, 2**17 - 1)
    dense = full(kernel, x).clone()
    dense[1, 0] = 126
    w = ns.pack(dense, kernel.patterns[0])
    expected = torch.outer(extremes.long(), dense.sum(1))
    for dtype in (torch.int32, torch.float32):
        if kernel.takes(x, w, out_dtype=dtype):
            torch.testing.assert_close(ns.linear(x, w, out_dtype=dtype), expected.to(dtype))  # integers must be equal


def test_narrow_sums(kernel):
    """A sum kept in bfloat16 would stick at 256, and one in float16 at 2048."""
    ones = torch.ones(8, 8192 if kernel.pattern == "2:4" else 4096, dtype=HALF, device=kernel.device)
    for mode in modes_of(kernel):
        codes = ones.to(mode["storage_dtype"])
        w = ns.pack(full(kernel, codes), kernel.pattern, fast_accum="fast_accum" in mode)
        x = codes if mode["coded"] == "both" else ones
        assert ns.linear(x, w, out_dtype=HALF).unique().tolist() == [4096], mode


def test_e4m3_sums_are_promoted(kernel):
    """After a product of 448 x 448, narrow sums drop each 1, but may do so only for 256 inputs."""
    x = torch.ones(8, 16_384, device=kernel.device)
    x[:, 0] = 448
    x = x.to(E4M3)
    dense = full(kernel, x)
    w = ns.pack(dense, kernel.pattern)
    if kernel.takes(x, w, out_dtype=torch.float32):
        assert (ns.linear(x, w) - dense[0].float().square().sum()).abs().max() <= 256


def test_epilogues_on_random_data(kernel):
    terms = cycle([("contiguous", None), (None, "contiguous"), ("spread", "in place"), (None, None)])
    shapes = cycle([ALIGNED, RAGGED, ALIGNED])
    cases = zip(product(modes_of(kernel), ACTIVATIONS), terms, shapes, strict=False)
    kernel.check(
        Case(*shape, 41, kernel.dtype(i), bias=bias, residual=residual, activation=activation, random=True, **mode)
        for i, ((mode, activation), (bias, residual), shape) in enumerate(cases)
    )


@pytest.mark.parametrize("out_dtype", [*DTYPES, INT8, E4M3], ids=str)
def test_every_output_type(kernel, out_dtype):
    """With scales that are powers of two, so that even ties must round the right way."""
    options = {"out_dtype": out_dtype, "out_scale": 0.25 if out_dtype.itemsize == 1 else None}
    places = [(ALIGNED, "transposed"), ((70, 48), "contiguous"), (RAGGED, "padded"), (ALIGNED, "contiguous")]
    cases = [Case(*s, 40, HALF, y=y, residual=term, **options) for s, y in places for term in (None, "contiguous")]
    kernel.check([*in_turn(kernel, cases[:-2] + cases[-1:]), *in_each(kernel, cases[-2:-1])])


@pytest.mark.parametrize("out_dtype", [INT8, E4M3], ids=str)
def test_an_8_bit_output_from_any_product(kernel, out_dtype):
    case = Case(*ALIGNED, 20, HALF, residual="contiguous", out_dtype=out_dtype, out_scale=0.03, random=True)
    cases = [replace(case, out=out, in_=in_, activation=name) for (out, in_), name in product(SHAPES, ACTIVATIONS)]
    kernel.check(in_turn(kernel, cases, ({}, *MODES, *QUANTIZING, {})))
    kernel.check(replace(case, dtype=dtype, tokens=200, residual=None) for dtype in kernel.dtypes)


@pytest.mark.parametrize("out_dtype", [INT8, E4M3], ids=str)
def test_an_8_bit_output_saturates(kernel, out_dtype):
    """The results reach past the ranges of both types, of 16 bits and of int32."""
    places = product([(ALIGNED, "contiguous"), (RAGGED, "transposed")], [2.0**-8, 2.0**-16, 2.0**-40])
    cases = (Case(*shape, 19, HALF, y=y, out_dtype=out_dtype, out_scale=scale) for (shape, y), scale in places)
    for call in kernel.calls(in_turn(kernel, cases, BOTH)):
        exact = call.reference(kernel.device)[0]
        assert exact.min() < -512 < 512 < exact.max()
        call.check()


def test_strides(kernel):
    layouts = zip([*LAYOUTS, "expanded", "padded.T"], cycle([ALIGNED, ALIGNED, RAGGED]))
    cases = [Case(*shape, 45, HALF, x=x) for x, shape in layouts]
    cases += [Case(72, 1090, n, HALF, x="odd pitch") for n in (1, 2, 4, 5)]
    kernel.check(in_turn(kernel, cases, BOTH))
    kernel.check(in_turn(kernel, cases[2:], WEIGHT_ONLY))
    outputs = zip(LAYOUTS, cycle([INT8, E4M3]))
    kernel.check(in_turn(kernel, (Case(*ALIGNED, 45, HALF, y=y, out_dtype=dtype) for y, dtype in outputs)))


def test_a_strided_x_larger_than_the_workspace(prefill_kernel):
    """Each pass over its tokens must take their own scales."""
    case = Case(72, 4090, 9001, HALF, x="odd pitch", residual="in place")
    prefill_kernel.check(in_each(prefill_kernel, [case], (BOTH[0], BOTH[2], WEIGHT_ONLY[0])))


def test_every_form_of_x_scale(kernel):
    forms = product([None, "number", "offset", "spread", "expanded"], [3, 70])
    kernel.check(in_turn(kernel, (Case(*ALIGNED, tokens, HALF, x_scale=form) for form, tokens in forms), BOTH))


def test_zero_tokens_and_zero_rows_give_the_bias(kernel):
    """Here the library quantizes the weight too, so both scales come from a largest magnitude of zero."""
    call = Call(Case(72, 144, 9, HALF, random=True, pattern=kernel.patterns[0]), kernel.device)
    call.x[4] = 0
    call.dense[5] = 0
    for mode in modes_of(kernel, (*QUANTIZING, *WEIGHT_ONLY)):
        dtype = mode["storage_dtype"]
        activations = dtype if mode["coded"] == "activations" else None
        w = ns.pack(
            call.dense, call.case.pattern, dtype=dtype, activations=activations, fast_accum="fast_accum" in mode
        )
        y = ns.linear(call.x, w, call.bias)
        assert torch.equal(y[4], call.bias)
        assert torch.equal(y[:, 5], call.bias[5].expand(9))


def test_every_code(kernel):
    """Each comes at each place of a 16-byte chunk, in the weight and then in x, and must convert exactly."""
    places = torch.arange(256, device=kernel.device)
    every = ((places[:, None] + places[:32]) % 256 - 128).to(INT8)
    identity = torch.eye(32, device=kernel.device)
    for mode, dtype in product(modes_of(kernel), kernel.dtypes):
        stored, options = mode["storage_dtype"], {"fast_accum": "fast_accum" in mode}
        codes = every if stored == INT8 else every.masked_fill(every & 0x7F == 0x7F, 0).view(E4M3)  # but NaN
        dense = full(kernel, codes)
        x = identity.to(stored if mode["coded"] == "both" else dtype)
        y = ns.linear(x, ns.pack(dense, kernel.pattern, **options), out_dtype=dtype)
        assert torch.equal(y, dense.T.to(dtype)), mode
        if mode["coded"] == "both":
            y = ns.linear(codes, ns.pack(x, kernel.pattern, **options), out_dtype=dtype)
            assert torch.equal(y, codes.to(dtype)), mode


def test_automatic_quantizing_is_quantize_and_then_linear(kernel):
    sizes = zip(product(SHAPES, [1, 70, 9]), cycle(["contiguous", "transposed", "odd pitch", "contiguous"]))
    options = {"y": None, "residual": "contiguous", "activation": "gelu", "random": True}
    cases = in_turn(kernel, (Case(*shape, tokens, HALF, x=x, **options) for (shape, tokens), x in sizes), QUANTIZING)
    for call in kernel.calls(replace(case, dtype=dtype) for case, dtype in zip(cases, cycle([*DTYPES, HALF]))):
        call.check()
        codes, x_scale = ns.quantize(call.x, call.w.activations)
        y = ns.linear(codes, call.w, call.bias, **call.options | {"x_scale": x_scale})
        assert torch.equal(bits(y), bits(call.run())), call.case


def test_a_nan_stays_in_its_token(kernel):
    cases = [Case(*shape, 40, HALF, y=None) for shape in SHAPES]
    for call in kernel.calls(in_each(kernel, cases, (*QUANTIZING, *BOTH[1:]))):
        clean = call.run()
        if call.x.dtype == E4M3:
            bits(call.x)[0::4], bits(call.x)[2::4] = 0x7F, -1
        else:
            call.x[0::4, 0], call.x[2::4, -1] = math.nan, -math.inf
        y = call.run()
        assert torch.equal(y[1::2], clean[1::2]), call.case
        assert not y[0::2, call.dense.any(1)].isfinite().any(), call.case


def test_the_same_input_gives_the_same_bits(kernel):
    threads = torch.get_num_threads()
    for call in kernel.calls(in_each(kernel, [Case(264, 1104, 20, HALF, y=None, random=True)])):
        first = call.run()
        try:
            torch.set_num_threads(3)
            assert torch.equal(bits(call.run()), bits(first)), call.case
        finally:
            torch.set_num_threads(threads)


@pytest.mark.parametrize("pattern", ["2:4", "block:32"])
def test_zero_sizes(device, pattern):
    sizes = [(0, 40, 3), (40, 0, 3), (40, 0, 300), (40, 40, 0)]
    for each, mode in product(sizes, (*BOTH[:2], *QUANTIZING[:2], *WEIGHT_ONLY)):
        check_every_candidate(Case(*each, HALF, pattern=pattern, **mode), device)


@pytest.mark.parametrize("pattern", ["2:4", "block:64"])
def test_dispatch_edges(device, pattern):
    """On both sides of each token count at which the planner changes its mind."""
    sizes = (2048, 1024) if device == "cuda" else ALIGNED
    for mode in MODES:
        most = Call(Case(*sizes, 600, HALF, bias=None, pattern=pattern, x_scale="number", **mode), device)
        options = {"x_scale": most.options["x_scale"]}
        chosen = {n: ns.explain(most.x[:n], most.w, **options).kernel for n in range(1, 601)}
        edges = [n for n in range(2, 601) if chosen[n] != chosen[n - 1]]
        expected = most.reference(device)[0].half()
        for n in sorted({255, 256, 257, 512, *edges, *(edge - 1 for edge in edges)}):
            assert torch.equal(ns.linear(most.x[:n], most.w, **options), expected[:n]), (mode, n, chosen[n])


def test_large_layers(gpu_kernel):
    """Each CTA of a persistent kernel takes several tiles, and the weight outgrows the L2 cache."""
    cases = [
        Case(4096, 1168, 3000, HALF, residual="in place", activation="gelu", random=True),
        Case(4090, 1090, 2001, HALF),
        Case(4096, 400, 3000, HALF, out_dtype=E4M3, out_scale=0.25),
        Case(4096, 11008, 128, HALF),
        Case(11008, 8192, 1, HALF),
        Case(4090, 4090, 3, HALF),
    ]
    gpu_kernel.check([*in_turn(gpu_kernel, cases), *in_each(gpu_kernel, [Case(8192, 1280, 1000, HALF)])])


def test_every_tile_width(persistent_kernel):
    """A tile is only as wide as it must be to give each multiprocessor one, so wide ones need many outputs."""
    features, widest = map(int, re.search(r"(\d+)x(\d+)", persistent_kernel.name).groups())
    out = features * torch.cuda.get_device_properties().multi_processor_count
    cases = [Case(out, 400, width - 1, HALF) for width in range(32, widest + 1, 32)]
    persistent_kernel.check(in_each(persistent_kernel, cases))


def test_32_bit_offsets(gpu_kernel):
    """The last token of x, and then of y, starts past element 2**31."""
    cases = [Case(*ALIGNED, 3, HALF, x="far"), Case(*ALIGNED, 3, HALF, y="far", out_dtype=E4M3, out_scale=0.25)]
    gpu_kernel.check(in_turn(gpu_kernel, cases, BOTH))


@pytest.mark.parametrize("pattern", ["2:4", "block:64"])
def test_capture(cuda, pattern):
    cases = product((*QUANTIZING, *WEIGHT_ONLY), (2, 700))
    calls = [Call(Case(264, 528, n, HALF, y=None, pattern=pattern, **mode), cuda) for mode, n in cases]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call.run() for call in calls]
    for call in calls:
        call.x.normal_()
    graph.replay()
    for call, y in zip(calls, results, strict=True):
        assert torch.equal(y, call.run()), call.case


# The rest also run under compute-sanitizer, as the last tests of test_kernels.py do.


@pytest.mark.sanitize
def test_every_mode_and_output_once(gpu_kernel):
    """Stored as vectors, pairs and single values. test_kernels.py has more of the token-major floats."""
    case = Case(*ALIGNED, 32, HALF, y=None, pattern="2:4" if gpu_kernel.pattern == "2:4" else "block:32")
    cases = [replace(case, y="transposed", out_dtype=dtype) for dtype in (torch.bfloat16, torch.float32, INT8)]
    cases += [
        replace(case, out_dtype=INT8, out_scale=0.25, activation="gelu"),
        replace(case, out_dtype=E4M3, out_scale=0.25),
        replace(case, out=70, residual="contiguous"),
        replace(case, out=67, in_=70, tokens=3, residual="contiguous", out_dtype=E4M3),
    ]
    cases = [*in_turn(gpu_kernel, cases), *in_each(gpu_kernel, [replace(case, in_=400)])]
    gpu_kernel.check([*cases, *(replace(case, y=y, **RAW) for y in (None, "transposed"))], reference_device="cpu")


@pytest.mark.sanitize
def test_scales_end_with_a_ragged_last_tile(kernel):
    cases = (Case(40, 32, tokens, HALF, y=None) for tokens in (5, 8352))
    kernel.check(in_turn(kernel, cases, BOTH), reference_device="cpu")
