"""Products with a torch BSR tensor, and their plans."""

import gc
import json
import weakref

import pytest
import torch

from front_end import DTYPES, assert_near, assert_same, captured, in_blocks, integers
from kernel_cases import LAYOUTS
from nullskip.cli import main
from nullskip.compat import _plans, sampled_addmm
from nullskip.compat._addmm import _int_bsr_dense_addmm, bsr_dense_addmm, bsr_dense_mm
from nullskip.compat._plans import clear_plan_cache, plan_cache_info


def sparse(device, dtype=torch.float16, block=(16, 16), shape=(192, 128), batch=(), kept=None):
    """The BSR tensor, and the same matrix in float64."""
    count = torch.Size(batch).numel()
    dense = torch.stack([in_blocks(*shape, block, device, kept=kept) for _ in range(count)]).view(*batch, *shape)
    return dense.to_sparse_bsr(block).to(dtype), dense.double()


def rebuilt(bsr, starts=None, columns=None, values=None):
    own = bsr.crow_indices(), bsr.col_indices(), bsr.values()
    parts = [mine if given is None else given for mine, given in zip(own, (starts, columns, values), strict=True)]
    return torch.sparse_bsr_tensor(*parts, bsr.shape, check_invariants=False)


def strided(rows, columns, layout, device, dtype=torch.float16):
    offset, *strides = LAYOUTS[layout](rows, columns)
    size = offset + rows * strides[0] + columns * strides[1]
    return integers(size, device=device, dtype=dtype).as_strided((rows, columns), strides, offset)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [(16, 16), (64, 64), (32, 16), (3, 2)], ids=str)
@pytest.mark.parametrize("tokens", [1, 37, 1100])
def test_every_term(device, tokens, block, dtype):
    bsr, matrix = sparse(device, dtype, block)
    x, term = integers(128, tokens, device=device, dtype=dtype), integers(192, tokens, device=device, dtype=dtype)
    left, right = integers(192, device=device, dtype=dtype), integers(1, tokens, device=device, dtype=dtype)
    product, scaled = matrix @ x.double(), left[:, None] * (matrix @ x.double())
    for actual, expected in (
        (bsr_dense_mm(bsr, x), product),
        (bsr_dense_addmm(term, bsr, x), product + term),
        (bsr_dense_addmm(term[:, :1], bsr, x, alpha=0.5, left_alpha=left), 0.5 * scaled + term[:, :1]),
        (
            bsr_dense_addmm(term, bsr, x, beta=-2, alpha=3, left_alpha=left, right_alpha=right),
            3 * scaled * right - 2 * term,
        ),
        (bsr_dense_addmm(term * torch.nan, bsr, x, beta=0), product),
        (bsr_dense_addmm(term, bsr, x * torch.nan, alpha=0, beta=2), 2 * term),
    ):
        assert_same(actual, expected.to(dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize("block", [(16, 16), (64, 64), (3, 2)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_int8(device, block, layout):
    bsr, matrix = sparse(device, torch.int8, block)
    x, term = strided(128, 304, layout, device, torch.int8) * 5, integers(192, 304, device=device, dtype=torch.int32)
    left, right, product = torch.rand(192, device=device), torch.rand(304, device=device), matrix @ x.double()
    assert_same(_int_bsr_dense_addmm(None, bsr, x, beta=0), product.int())
    assert_same(_int_bsr_dense_addmm(term, bsr, x, beta=2, alpha=3), (3 * product + 2 * term).int())
    assert_same(bsr_dense_mm(bsr, x), product.clamp(-128, 127).to(torch.int8))
    wide = x.repeat(1, 5)  # past the decode kernels
    assert_same(bsr_dense_mm(bsr, wide), product.repeat(1, 5).clamp(-128, 127).to(torch.int8))
    out = torch.empty(192, 304, device=device, dtype=torch.bfloat16)
    _int_bsr_dense_addmm(out, bsr, x, beta=0, left_alpha=left, right_alpha=right, out=out)
    assert_near(out, (left[:, None] * product * right).bfloat16())


@pytest.mark.parametrize("of_out", LAYOUTS)
@pytest.mark.parametrize("of_x", ["contiguous", "transposed", "odd pitch"])
def test_any_strides_and_an_input_that_is_out(device, of_x, of_out):
    bsr, matrix = sparse(device, block=(32, 32))
    bsr = rebuilt(bsr, bsr.crow_indices().int(), bsr.col_indices().int(), bsr.values().mT.contiguous().mT)
    x, out = strided(128, 200, of_x, device), strided(192, 200, of_out, device)
    expected = matrix @ x.double() + out
    assert bsr_dense_addmm(out, bsr, x, out=out) is out
    assert_same(out, expected.half())


@pytest.mark.parametrize(("of_bsr", "of_x"), [((), (3,)), ((3,), ()), ((2, 1), (3,)), ((3,), (2, 1)), ((1,), (1,))])
def test_batches_broadcast(device, of_bsr, of_x):
    bsr, matrix = sparse(device, batch=of_bsr, shape=(48, 64))
    x = integers(*of_x, 64, 20, device=device, dtype=torch.float16)
    product = matrix @ x.double()
    term, left = integers(48, 20, device=device, dtype=torch.float16), integers(*product.shape[:-1], device=device)
    assert_same(bsr_dense_addmm(term, bsr, x), (product + term).half())
    out = torch.empty_like(product.mT.contiguous(), dtype=torch.float16).mT
    assert_same(bsr_dense_addmm(term, bsr, x, left_alpha=left, out=out), (left[..., None] * product + term).half())


@pytest.mark.parametrize("shifted", ["input", "dense"])
def test_a_batch_reads_nothing_that_it_wrote(device, shifted):
    (bsr, matrix), memory = sparse(device, torch.float32, shape=(64, 64)), integers(4, 64, 8, device=device)
    operands = {name: memory[:3] if name == shifted else memory[:3].clone() for name in ("input", "dense")}
    expected = matrix @ operands["dense"].double() + operands["input"]
    assert_same(bsr_dense_addmm(bsr=bsr, **operands, out=memory[1:]), expected.float())


def test_a_batch_s_matrices_may_interleave_in_out():
    bsr, matrix = sparse("cpu")
    x = integers(2, 3, 128, 8, device="cpu", dtype=torch.float16)
    out = x.new_zeros(8, 192, 8).as_strided((2, 3, 192, 8), (3 * 1536, 2 * 1536, 8, 1))
    assert_same(bsr_dense_mm(bsr, x, out=out), (matrix @ x.double()).half())


def test_a_refused_batch_leaves_out_alone(device):
    bsr, out = sparse(device, torch.float32, batch=(2,))[0], torch.zeros(2, 192, 8, device=device)
    bsr.col_indices()[1, 0] = -1
    with pytest.raises(ValueError, match="column -1"):
        bsr_dense_addmm(out, bsr, integers(128, 8, device=device), out=out)
    assert not out.any()


@pytest.mark.parametrize(("term", "x", "expected"), [(30000, -60000, 30000), (1001, -3004, -1)])
def test_beta_rounds_nothing_before_the_sum(device, term, x, expected):
    ones = torch.ones(32, 8, device=device, dtype=torch.float16)
    bsr = torch.eye(32, device=device).to_sparse_bsr((16, 16)).half()
    assert_same(bsr_dense_addmm(ones * term, bsr, ones * x, beta=3), ones * expected)


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32])
def test_integer_results_saturate(device, dtype, alpha):
    bsr, x = sparse(device, torch.int8)[0], torch.zeros(128, 8, device=device, dtype=torch.int8)
    term = torch.full((192, 8), torch.iinfo(dtype).max, device=device, dtype=dtype)
    assert_same(bsr_dense_addmm(term, bsr, x, beta=2, alpha=alpha, out=torch.empty_like(term)), term)


@pytest.mark.parametrize(("shape", "tokens"), [((32, 32), 4), ((32, 32), 0), ((0, 32), 4), ((32, 0), 4)])
def test_nothing_stored(device, shape, tokens):
    indices = torch.zeros(shape[0] // 16 + 1, dtype=torch.int64), torch.zeros(0, dtype=torch.int64)
    bsr = torch.sparse_bsr_tensor(*indices, torch.zeros(0, 16, 16), shape, device=device, check_invariants=True)
    term = integers(shape[0], tokens, device=device)
    assert torch.equal(bsr_dense_addmm(term, bsr, integers(shape[1], tokens, device=device)), term)


@pytest.mark.parametrize("block", [16, 64])
def test_it_matches_torch_s_kernel(cuda, block):
    from torch.sparse import _triton_ops

    bsr, _ = sparse(cuda, block=(block, block), shape=(256, 128), batch=(2,))
    x, term = (integers(2, rows, 64, device=cuda, dtype=torch.float16) for rows in (128, 256))
    left, right = (integers(2, size, device=cuda, dtype=torch.float16) for size in (256, 64))
    options = {"beta": 2, "alpha": 0.5, "left_alpha": left, "right_alpha": right}
    assert_same(bsr_dense_addmm(term, bsr, x, **options), _triton_ops.bsr_dense_addmm(term, bsr, x, **options))
    bsr, x = bsr.to(torch.int8), x.to(torch.int8)
    if block >= 32:
        expected = _triton_ops._int_bsr_dense_addmm(term.int(), bsr, x)
        assert_same(_int_bsr_dense_addmm(term.int(), bsr, x), expected)


def test_edits_in_place_other_views_and_reused_addresses(device):
    x = integers(512, 300, device=device, dtype=torch.float16)
    both = [sparse(device, shape=(512, 512), block=(32, 32), kept=60) for _ in range(2)]
    starts, columns, values = (
        torch.stack([part(bsr) for bsr, _ in both])
        for part in (torch.Tensor.crow_indices, torch.Tensor.col_indices, torch.Tensor.values)
    )

    def check(row, matrix):
        assert_same(
            bsr_dense_mm(rebuilt(both[0][0], starts[row], columns[row], values[row]), x), (matrix @ x.double()).half()
        )

    check(0, both[0][1])
    check(1, both[1][1])
    for part in (starts, columns, values):
        part.data[0] = part[1]  # which no version counter sees
    check(0, both[1][1])
    for _ in range(3):
        bsr, matrix = sparse(device, shape=(512, 512), block=(32, 32), kept=60)
        assert_same(bsr_dense_mm(bsr, x), (matrix @ x.double()).half())
        del bsr


def test_plans_are_counted_bounded_and_hold_nothing_alive(cuda, monkeypatch):
    monkeypatch.setattr(_plans, "_CAPACITY", 3)
    clear_plan_cache()
    x, weights = integers(128, 8, device=cuda, dtype=torch.float16), [sparse(cuda)[0] for _ in range(5)]
    for index in (0, 0, 1, 2, 3, 1, 4, 1, 2):
        bsr_dense_mm(rebuilt(weights[index]), x)
    assert plan_cache_info() == (3, 6, 3, 3)
    storage = weakref.ref(weights[1].col_indices().untyped_storage())
    weights.clear()
    gc.collect()
    assert storage() is None
    assert plan_cache_info().currsize == 0


DAMAGE = {
    "a column past the last": (1, 2, 8, "column 8, which is out of range"),
    "a negative column": (1, 0, -1, "column -1"),
    "a column that wraps in 32 bits": (1, 1, 2**32 + 1, "out of range"),
    "a repeated column": (1, 1, 0, "must ascend"),
    "offsets that fall": (0, 1, 17, "must not decrease"),
    "a first offset": (0, 0, 1, "must begin at 0"),
    "a last offset": (0, -1, 10**6, "must end at the number of blocks"),
}


@pytest.mark.parametrize(("part", "place", "value", "words"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_indices_are_refused(device, part, place, value, words):
    bsr, _ = sparse(device, kept=96)
    (bsr.crow_indices(), bsr.col_indices())[part][place] = value
    with pytest.raises(ValueError, match=words):
        bsr_dense_mm(bsr, integers(128, 8, device=device, dtype=torch.float16))


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [8, 1100])
@pytest.mark.parametrize(("part", "place", "value", "words"), DAMAGE.values(), ids=DAMAGE)
def test_a_gpu_notices_damage_behind_a_plan(cuda, part, place, value, words, tokens):
    (bsr, _), x = sparse(cuda, kept=96), integers(128, tokens, device=cuda, dtype=torch.float16)
    bsr_dense_mm(bsr, x)
    (bsr.crow_indices(), bsr.col_indices())[part][place] = value
    assert bsr_dense_mm(bsr, x).isnan().all()
    for message in ("an earlier product met", words):
        with pytest.raises(ValueError, match=message):
            bsr_dense_mm(bsr, x)


@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_follows_edits_and_outlives_the_plan(cuda, warm):
    (bsr, _), (other, matrix) = sparse(cuda, shape=(512, 128)), sparse(cuda, shape=(512, 128))
    x = integers(128, 1100, device=cuda, dtype=torch.float16)
    if warm:
        bsr_dense_mm(bsr, x)
    graph, y = captured(lambda: bsr_dense_mm(bsr, x))
    clear_plan_cache()
    bsr.copy_(other)
    graph.replay()
    assert_same(y, (matrix @ x.double()).half())


def test_a_compiled_function_may_call_it(device):
    (bsr, matrix), x = sparse(device, torch.float32), integers(128, 4, device=device)
    y = torch.compile(lambda x: bsr_dense_mm(bsr, x * 2) + 1, backend="eager")(x)
    assert_same(y, (2 * matrix @ x.double() + 1).float())


def test_no_gradient_is_lost_silently(device):
    bsr, x = sparse(device, torch.float32)[0], integers(128, 4, device=device).requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradients"):
        bsr_dense_mm(bsr, x).sum().backward()
    with pytest.raises(ValueError, match="out= cannot record gradients"):
        bsr_dense_mm(bsr, x, out=torch.empty(192, 4, device=device))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda b, x: bsr_dense_mm(b.to_dense(), x), TypeError, "is strided, but must be BSR"),
        (lambda b, x: bsr_dense_mm(b, x.half()), TypeError, "is float32, but the dense one is float16"),
        (lambda b, x: bsr_dense_mm(b.double(), x.double()), TypeError, "the dense factor is float64"),
        (
            lambda b, x: bsr_dense_mm(b, x[:100]),
            ValueError,
            r"\[128, 128\] cannot multiply a dense one of \[100, 128\]",
        ),
        (lambda b, x: bsr_dense_mm(b, x, out=x[:5]), ValueError, r"must be \[128, 128\]"),
        (lambda b, x: bsr_dense_mm(b, x, out=x), ValueError, "overlaps"),
        (
            lambda b, x: bsr_dense_mm(
                b, x.expand(2, -1, -1), out=x.new_zeros(129, 128).as_strided((2, 128, 128), (128, 128, 1))
            ),
            ValueError,
            "out overlaps itself",
        ),
        (
            lambda b, x: bsr_dense_mm(
                b, x.expand(2, 2, -1, -1), out=x.new_zeros(6, 128, 128)[::2].unfold(0, 2, 1).movedim(-1, 1)
            ),
            ValueError,
            "out overlaps itself",
        ),
        (lambda b, x: bsr_dense_mm(b, x.to("meta")), ValueError, "the dense factor is on meta"),
        (lambda b, x: bsr_dense_mm(rebuilt(b, values=b.values()[:3]), x), ValueError, "the array of blocks"),
        (lambda b, x: bsr_dense_addmm(x[:5], b, x), ValueError, "does not broadcast"),
        (lambda b, x: bsr_dense_addmm(x.cfloat(), b, x, beta=2), TypeError, "the input is complex64"),
        (lambda b, x: bsr_dense_addmm(x, b, x, alpha=x[0, 0]), TypeError, "alpha is a Tensor"),
        (lambda b, x: sampled_addmm(b, x, x, beta=x[0, 0]), TypeError, "beta is a Tensor"),
        (lambda b, x: bsr_dense_addmm(None, b, x), TypeError, "the input is a NoneType"),
        (lambda b, x: bsr_dense_addmm(x, b, x, left_alpha=x[0, :5]), ValueError, r"must hold \[128\]"),
    ],
)
def test_refusals(device, call, error, words):
    with pytest.raises(error, match=words):
        call(sparse(device, torch.float32, shape=(128, 128))[0], integers(128, 128, device=device))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_the_benchmark_checks_and_times_both_layouts(capsys, dtype):
    options = "--section compat --shape 64x96x40 --block 32 --sparsity 0.5 --device cpu --json --dtype"
    assert main(["bench", "block", *options.split(), dtype]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["layout"] for result in results] == ["token-major x", "feature-major x"]
    assert all(result["us"]["nullskip"] > 0 for result in results)
