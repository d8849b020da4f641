"""What is particular to the block kernels, in floats and in int8 alike. test_kernels.py has what all kernels share."""

import math
from dataclasses import replace
from itertools import cycle, product

import pytest
import torch

import nullskip as ns
from kernel_cases import (
    ACTIVATIONS,
    MASKS,
    Call,
    Case,
    around,
    check_every_candidate,
    check_on_two_streams,
    each_kernel,
    force,
    should_run,
    within,
)

kernel = each_kernel(lambda row: row.pattern == "block")
gpu_kernel = each_kernel(lambda row: row.pattern == "block" and row.device == "cuda")
prefill_kernel = each_kernel(lambda row: row.name.startswith("block.sm90.prefill."))

TUNED = [f"block:{rows}x{cols}" for rows, cols in product((16, 32, 64, 128), repeat=2)]
HEIGHTS = ("block:16x32", "block:32x64", "block:64")  # of a GPU's cells
PRODUCTS = (None, "weight", "both")  # the values of Case.int8 that give a kernel different work
FEATURE_MAJOR = ("transposed", "padded.T", "offset.T", "odd pitch.T")


def varied(kernel, cases):
    """Gives cases that have no type the products and the kernel's types, in turns of different lengths."""
    turns = zip(cases, cycle([None, "both", "weight", None, "both"]))
    return [replace(case, dtype=kernel.dtype(i), coded=coded) for i, (case, coded) in enumerate(turns)]


def test_every_block_shape(kernel):
    """The second weight has edges that cut a block, and the first has none."""
    for i, (pattern, coded) in enumerate(product([*TUNED, "block:48x16", "block:256x32", "block:32x48"], PRODUCTS)):
        sizes = (768, 384, 9) if i % 2 else (300, 330, 21)
        call = Call(Case(*sizes, kernel.dtype(i // 2), pattern=pattern, coded=coded), kernel.device)
        if kernel.accepts(call.x, call.w, call.bias, **call.options):
            call.check()
        else:
            assert ".decode.32x" in kernel.name, call.case
            assert pattern.startswith(("block:16x", "block:48x")), call.case


@pytest.mark.parametrize("pattern", [f"block:{size}" for size in ("1", "2x3", "8", "1x16", "16x1", "24x40", "200x7")])
def test_odd_block_shapes(device, pattern):
    for tokens, coded in product((1, 37), PRODUCTS):
        check_every_candidate(Case(131, 90, tokens, torch.bfloat16, pattern=pattern, coded=coded), device)


def test_a_block_larger_than_the_weight(kernel):
    patterns = ["block:128", "block:1024x16", "block:32x1024"]
    kernel.check(varied(kernel, (Case(*s, 7, None, pattern=p) for s, p in product([(5, 9), (70, 100)], patterns))))


@pytest.mark.parametrize("mask", MASKS)
def test_masks(kernel, mask):
    """The weight is more than one tile high and one word of a GPU's masks wide, and its blocks do not divide it."""
    cases = product(HEIGHTS, PRODUCTS)
    kernel.check(
        Case(328, 592, 5, kernel.dtype(i), residual="contiguous", pattern=pattern, mask=mask, coded=coded)
        for i, (pattern, coded) in enumerate(cases)
    )


def test_ragged_tokens(kernel):
    counts = around(8, 16, 32, 64, 128, 192, 256, 384)
    kernel.check(Case(80, 144, n, kernel.dtype(n), coded=coded) for n, coded in product(counts, ["weight", "both"]))


def test_inputs_around_a_step_and_a_word_of_masks(kernel):
    sizes = [*around(16, 128, 512, 1024), 48, 112, 144, 496, 528, 1008, 1040]
    cases = product(sizes, ["half", "last block"])
    kernel.check(varied(kernel, (Case(72, size, 5, None, mask=mask) for size, mask in cases)))


def test_long_rows(kernel):
    """Past 16,384 inputs a row has more words of masks than a warp has lanes. Many of those words are empty."""
    cases = product([4112, 16_400, 33_001], ["half", "few", "last block"])
    kernel.check(varied(kernel, (Case(70, size, 3, None, mask=mask) for size, mask in cases)))


def test_feature_major_x(kernel):
    """A GPU reads it where it lies if the features start on 16 bytes, as 48 transposed tokens do and 45 do not."""
    cases = product(FEATURE_MAJOR, [2, 45, 48, 200])
    kernel.check(varied(kernel, (Case(80, 150, tokens, None, x=x) for x, tokens in cases)))
    cases = product(HEIGHTS, [None, "weight"])
    kernel.check(
        Case(80, 150, 77, kernel.dtype(i // 2), x="padded.T", pattern=pattern, coded=coded)
        for i, (pattern, coded) in enumerate(cases)
    )


def test_feature_major_y(kernel):
    cases = product(FEATURE_MAJOR, [(2, None), (45, "in place"), (48, "contiguous"), (200, None)])
    kernel.check(varied(kernel, (Case(75, 80, n, None, y=y, residual=residual) for y, (n, residual) in cases)))
    kernel.check(Case(300, 150, 208, dtype, x="transposed", y="transposed", bias=None) for dtype in kernel.dtypes)


def test_a_feature_major_residual(kernel):
    cases = product([48, 200], [("in place", "transposed"), ("transposed", None), ("padded.T", "padded")])
    kernel.check(varied(kernel, (Case(136, 80, n, None, y=y, residual=residual) for n, (residual, y) in cases)))


def test_the_usual_epilogues(prefill_kernel):
    """Blocks of 64 rows have code of their own for each of these, and for each part of a tile."""
    case = Case(264, 144, 300, None, pattern="block:64", random=True)
    cases = [
        replace(case, dtype=dtype, activation=activation, coded=coded)
        for dtype, activation, coded in product(prefill_kernel.dtypes, ACTIVATIONS, PRODUCTS)
    ]
    codes = replace(case, out=272, dtype=torch.float16, coded="both", out_dtype=torch.int8, out_scale=0.03)
    prefill_kernel.check([*cases, codes, replace(codes, activation="relu"), replace(codes, y="odd pitch")])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_nan_next_to_a_ragged_edge_stays_in_its_token(kernel, poison):
    """In a contiguous x, the inputs that a cut block lacks are the next token's first. Zero times those is no zero."""
    shapes = [(72, "contiguous"), (70, "contiguous"), (70, "padded"), (70, "transposed")]
    cases = enumerate(product(shapes, [None, "weight"]))
    for call in kernel.calls(
        Case(40, size, 24, kernel.dtype(i // 2), x=x, y=None, mask="dense", coded=coded)
        for i, ((size, x), coded) in cases
    ):
        expected = call.reference(kernel.device)[0].to(call.x.dtype)
        call.x[0::2, 0] = call.x[0::2, -1] = poison
        y = call.run()
        assert torch.equal(y[1::2], expected[1::2]), call.case
        assert not y[0::2].isfinite().any(), call.case


def test_sums_are_kept_wide(kernel):
    """A sum kept in bfloat16 would stick at 256, and one in float16 at 2048."""
    for dtype in kernel.dtypes:
        w = ns.pack(torch.ones(8, 4096, dtype=dtype, device=kernel.device), kernel.pattern)
        x = torch.ones(3, 4096, dtype=dtype, device=kernel.device)
        assert kernel.accepts(x, w)
        assert ns.linear(x, w).unique().tolist() == [4096]


@pytest.mark.parametrize("coded", PRODUCTS)
def test_dispatch_edges(device, coded):
    """On both sides of each token count at which the planner changes its mind."""
    out, in_ = (2048, 1024) if device == "cuda" else (136, 200)
    most = Call(Case(out, in_, 1030, torch.bfloat16, bias=None, pattern="block:32", coded=coded, x_scale=None), device)
    chosen = {n: ns.explain(most.x[:n], most.w).kernel for n in range(1, 1031)}
    edges = [n for n in range(2, 1031) if chosen[n] != chosen[n - 1]]
    expected = most.reference(device)[0].bfloat16()
    for n in sorted({1, 255, 256, 257, 512, *edges, *(edge - 1 for edge in edges)}):
        assert torch.equal(ns.linear(most.x[:n], most.w), expected[:n]), (n, chosen[n])


def test_no_tuned_shape_falls_to_a_slow_kernel(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this GPU has no tuned kernel")
    for pattern, coded in product(TUNED, [*PRODUCTS, "activations"]):
        call = Call(Case(520, 528, 1, torch.float16, pattern=pattern, coded=coded), device)
        memory = call.x.new_empty(4001, 531)
        for x, tokens in product([memory[:, 3:], torch.empty_like(memory[:, 3:])], [1, 128, 4001]):
            name = ns.explain(x[:tokens], call.w).kernel
            assert name.startswith("block.sm90.") if device == "cuda" else name != "block.cpu.reference", call.case


def many_tiles(dtype, **options):
    """Each multiprocessor gets more than four tiles of any kernel. The last are ragged."""
    processors = torch.cuda.get_device_properties().multi_processor_count
    return Case(2560 - 16, 592, 192 * (processors // 2) + 7, dtype, **options)


def test_each_multiprocessor_takes_many_tiles(prefill_kernel):
    """Tiles of no steps, of one and of many follow each other through one ring of slots."""
    masks = ["uneven", "few", "one full row", "empty rows and columns"]
    cases = [
        many_tiles(prefill_kernel.dtype(i), pattern=pattern, mask=mask, coded=coded)
        for i, ((pattern, coded), mask) in enumerate(zip(product(HEIGHTS, PRODUCTS), cycle(masks)))
    ]
    dtype = prefill_kernel.dtype(1)
    cases += [
        many_tiles(dtype, mask="zero", residual="contiguous"),
        many_tiles(dtype, mask="dense", residual="in place", activation="gelu", random=True),
        many_tiles(dtype, mask="uneven", x="padded.T", y="padded.T"),
        many_tiles(dtype, mask="uneven", coded="both", out_dtype=torch.int8, out_scale=0.25),
        many_tiles(dtype, mask="few", coded="both", out_dtype=torch.float32, y="odd pitch"),
    ]
    prefill_kernel.check(cases)


def busy_calls(kernel):
    """Enough uneven work that a race has room to show, and that a prefill kernel's tiles come from a counter."""
    tokens = 5000 if "sm90.prefill" in kernel.name else 100
    return kernel.calls(
        Case(4096, 1104, tokens, kernel.dtype(i), y=None, random=True, mask="uneven", coded=coded)
        for i, coded in enumerate([*PRODUCTS, "activations"])
    )


def test_two_streams_at_once_give_the_same_bits(gpu_kernel):
    check_on_two_streams(busy_calls(gpu_kernel))


def test_a_graph_replays_on_new_tokens(gpu_kernel):
    calls = list(busy_calls(gpu_kernel))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call.run() for call in calls]
    for _ in range(2):
        for call in calls:
            call.x.copy_(call.x.roll(1, 0))
        graph.replay()
        for call, y in zip(calls, results, strict=True):
            assert within(y, *call.reference("cuda")).all(), call.case


def test_an_int8_weight_overwritten_just_before_the_call(gpu_kernel):
    """Its indices, masks and scales all change. The number of its blocks does not."""
    for call in gpu_kernel.calls([Case(2048, 1024, 9, torch.float16, y=None, pattern="block:64", coded="both")]):
        sources, expected = [], []
        for _ in range(3):
            call.dense, call.scale = call.dense.roll((64, 64), (0, 1)), call.scale.roll(1)
            sources.append(call.pack())
            expected.append(call.reference("cuda")[0].half())
        results = []
        for source in sources * 4:
            call.w.copy_(source)
            results.append(call.run())
        assert torch.equal(torch.stack(results), torch.stack(expected * 4))


def test_64_bit_offsets(cuda):
    """It is one test for all kernels, so that a parallel run needs this much memory only once."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    small = Case(80, 144, 40, torch.float16, pattern="block:32", mask="dense")
    for options in [
        {"x": "far"},
        {"x": "far.T"},
        {"y": "far"},
        {"y": "far.T"},
        {"residual": "far"},
        {"x": "far", "coded": "activations"},
        {"x": "far", "y": "far", "coded": "both", "out_dtype": torch.int8, "out_scale": 0.25},
    ]:
        check_every_candidate(replace(small, **options), cuda)
        torch.cuda.empty_cache()

    call = Call(Case(16_384, 64, 131_073, torch.float16, y=None, pattern="block:32"), cuda)
    y = call.x.new_empty(131_073, 16_384)
    x, dense = call.factors(cuda)
    rows = [row for row in ns.kernels() if row.device == cuda and row.pattern == "block" and should_run(row)]
    accepting = [row for row in rows if force(row).accepts(call.x, call.w, residual=y, out=y)]
    assert accepting
    for row in accepting:
        force(row)
        ns.linear(call.x, call.w, residual=y.fill_(1), out=y)
        for tokens in (slice(0, 300), slice(65_400, 65_700), slice(-300, None)):
            assert torch.equal(y[tokens], (x[tokens] @ dense.T + 1).half()), (row, tokens)
    del y
    torch.cuda.empty_cache()


# The rest also run under compute-sanitizer, as the last tests of test_kernels.py do.


@pytest.mark.sanitize
def test_every_height_and_product_once(gpu_kernel):
    cases = [Case(296, 32, 1001, gpu_kernel.dtype(1), y=None)]  # so many CTAs that a decode kernel halves its warps
    for i, rows in enumerate((16, 32, 64)):
        case = Case(136, 528, 19, gpu_kernel.dtype(i), y=None, pattern=f"block:{rows}x32")
        cases += [replace(case, coded=coded) for coded in PRODUCTS]
        cases.append(replace(case, coded="both", pattern=f"block:{rows}x16"))
        cases.append(replace(case, x="transposed", tokens=24))
    cases.append(replace(case, tokens=72, residual="transposed"))
    gpu_kernel.check(cases, reference_device="cpu")


@pytest.mark.sanitize
def test_split_inputs(prefill_kernel):
    """Long rows in few tiles. Their partial sums show in the workspace, and some splits have no block."""
    case = Case(136, 16_400, 70, None, y=None)
    cases = [replace(case, pattern=pattern, mask=mask) for pattern, mask in product(HEIGHTS, ["half", "uneven"])]
    cases += [
        replace(case, mask=lambda row, col, chance: (col < 20) & (chance < 0.9) | (col == 600), pattern="block:16"),
        replace(case, out=67, y="transposed", residual="in place", activation="gelu", random=True),
        replace(case, tokens=72, x="padded.T", out_dtype=torch.float32),
        replace(case, tokens=3, out_dtype=torch.int8, out_scale=4.0),
    ]
    calls = list(prefill_kernel.calls(varied(prefill_kernel, cases)))
    for call in calls:
        call.check(reference_device="cpu")
    unwidened = [call for call in calls if call.case.coded != "weight"]
    assert sum(call.explain().workspace_bytes >= 8 * call.case.out * call.case.tokens for call in unwidened) > 4


@pytest.mark.sanitize
def test_later_tiles(prefill_kernel):
    """A second tile for one multiprocessor, and then so many that they come from a counter."""
    tile_tokens = int(prefill_kernel.name.rpartition("x")[2])
    wave = tile_tokens * torch.cuda.get_device_properties().multi_processor_count
    cases = [
        Case(40, 80, wave + 5, torch.bfloat16, y=None, residual="contiguous", pattern="block:32"),
        Case(16, 32, 3 * wave + 5, torch.float16, y=None, pattern="block:32", coded="both"),
    ]
    prefill_kernel.check(cases, reference_device="cpu")
