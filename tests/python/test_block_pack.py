"""`pack` and `prune` in blocks, from dense and from torch's sparse tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nullskip as ns
from front_end import DTYPES, assert_holds, assert_same, in_blocks, integers, pruned, runs_sparse
from nullskip import _storage

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

seeded = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
sides = st.sampled_from([1, 3, 8, 16, 32, 48, 64])


def packed_bytes(w):
    return _storage.whole(w._packed, w._format)


def bsr(offsets, columns, values, shape):
    indices = (torch.tensor(part, device=values.device) for part in (offsets, columns))
    return torch.sparse_bsr_tensor(*indices, values, shape, device=values.device, check_invariants=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("block", "pattern"), [((64, 64), "block:64"), ((32, 64), "block:32x64")])
def test_a_packed_weight_describes_itself(device, dtype, block, pattern):
    dense = in_blocks(256, 128, block, device, dtype)
    w = ns.pack(dense, f"block:{block[0]}x{block[1]}")
    assert (w.shape, w.dtype, w.storage_dtype, w.device) == (dense.shape, dtype, dtype, dense.device)
    assert (w.pattern, w.activations, w.sparsity) == (pattern, None, 0.5)
    assert 1 < w.nbytes / (dense.nbytes / 2) < 1.03
    assert f"shape=[256, 128], pattern='{pattern}'" in repr(w)
    assert_holds(w, dense)


@seeded
@given(
    shape=st.tuples(st.integers(0, 130), st.integers(0, 130)), block=st.tuples(sides, sides), seed=st.integers(0, 99)
)
def test_any_matrix_packs_exactly_in_any_block(device, shape, block, seed):
    torch.manual_seed(seed)
    dense = (in_blocks(*shape, (5, 20)) * torch.randn(shape)).to(device, DTYPES[seed % 3])
    w = ns.pack(dense.t().contiguous().t() if seed % 2 else dense, f"block:{block[0]}x{block[1]}")
    assert torch.equal(w.to_dense(), dense)
    assert w.sparsity == pytest.approx(int((dense == 0).sum()) / max(dense.numel(), 1))


@pytest.mark.parametrize("pattern", ["auto", "block"])
@pytest.mark.parametrize(("block", "found"), [((16, 16), "16"), ((32, 128), "32x128"), ((64, 64), "64")])
def test_the_block_is_found(device, pattern, block, found):
    assert ns.pack(in_blocks(512, 512, block, device), pattern).pattern == f"block:{found}"


def test_auto_stays_with_2_4_when_a_few_blocks_are_empty(device):
    dense = pruned(64, 64, device)
    dense[:16, :16] = 0
    assert ns.pack(dense).pattern == "2:4"
    with pytest.raises(ValueError, match=r"^pack: the weight's zeros do not form blocks.*name a block"):
        ns.pack(dense, "block")
    assert ns.pack(dense, dtype=torch.int8, activations=torch.int8).pattern == "2:4"


@pytest.mark.parametrize("empty_rows", [48, 128])
def test_auto_takes_2_4_for_all_that_fits_it_but_in_8_bits(device, empty_rows):
    """Blocks would store the other zeros too, and all of them once a copy brings another mask."""
    dense = pruned(128, 64, device)
    dense[:empty_rows] = 0
    assert ns.pack(dense).pattern == "2:4"
    assert ns.pack(dense, dtype=torch.int8).pattern == ns.pack(dense, "block").pattern != "2:4"


def test_a_block_of_negative_zeros_is_not_stored(device):
    dense = in_blocks(64, 64, device=device)
    assert dense.signbit()[dense == 0].any()
    assert ns.pack(dense, "block:16").nbytes == ns.pack(dense + 0, "block:16").nbytes < 0.55 * dense.nbytes


def test_a_weight_of_zeros_gives_the_bias(device):
    w, bias = ns.pack(torch.zeros(40, 64, device=device), "block:32"), integers(40, device=device)
    assert (w.sparsity, w.to_dense().any()) == (1, False)
    assert_same(F.linear(integers(3, 64, device=device), w, bias), bias.expand(3, 40))


@pytest.mark.parametrize(
    "pattern",
    ["block:", "block:0", "block:-4", "block:4x", "block:2x2x2", "block:65537", "block:1.5", "64", "block: 4"],
)
def test_a_malformed_block_is_refused(pattern):
    for function in (ns.pack, ns.prune):
        with pytest.raises(ValueError, match=f"^{function.__name__}: the pattern is '{pattern}', but .*'block:32x64'"):
            function(torch.zeros(4, 4), pattern)


def test_the_longest_sides_survive_the_tag():
    for pattern in ("block:65536x1", "block:1x65536"):
        w = ns.pack(torch.eye(2), pattern, dtype=torch.int8, activations=torch.int8)
        assert (w.pattern, w.storage_dtype, w.activations) == (pattern, torch.int8, torch.int8)
        torch.testing.assert_close(w.to_dense(), torch.eye(2))


@pytest.mark.parametrize("storage", [None, torch.float16, torch.int8])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("block", [(2, 3), (32, 16)])
def test_bsr_keeps_its_block_and_gives_the_bytes_that_dense_does(device, block, index_dtype, storage):
    dense = in_blocks(96, 48, block) + 0
    dense[32:64] = 0
    sparse = dense.to_sparse_bsr(block)
    indices = sparse.crow_indices().to(index_dtype), sparse.col_indices().to(index_dtype)
    sparse = torch.sparse_bsr_tensor(*indices, sparse.values().mT.contiguous().mT, dense.shape).to(device)
    expected = ns.pack(dense.to(device), f"block:{block[0]}x{block[1]}", dtype=storage)
    for pattern in ("auto", "block", expected.pattern):
        w = ns.pack(sparse, pattern, dtype=storage)
        assert w._format == expected._format
        assert torch.equal(packed_bytes(w), packed_bytes(expected))


def test_bsr_is_never_expanded(device):
    size, values = 1 << 18, integers(1, 128, 128, device=device)
    w = ns.pack(bsr([0] + [1] * (size // 128), [size // 128 - 1], values, (size, size)))
    x = integers(size, device=device)
    with runs_sparse(1):
        assert_same(F.linear(x, w), F.pad(values[0] @ x[-128:], (0, size - 128)))


@pytest.mark.parametrize("layout", ["coo", "csr", "bsr", "bsc"])
def test_sparse_tensors_pack_in_another_block(device, layout):
    dense = in_blocks(64, 96, (32, 32)) + 0
    sparse = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 4) if "b" in layout else None)
    w = ns.pack(sparse.to(device), "block:32")
    assert w.pattern == "block:32"
    assert_holds(w, dense.to(device))


def test_bsr_may_be_unsorted_and_hold_repeated_and_empty_blocks(device):
    a, b, c = integers(3, 16, 16, device=device)
    w = ns.pack(bsr([0, 3, 6], [2, 0, 2, 1, 0, 1], torch.stack([a, b, c, a, 0 * b, -a]), (32, 48)))
    dense = F.pad(torch.cat([b, 0 * b, a + c], 1), (0, 0, 0, 16))
    assert_holds(w, dense)
    assert w.nbytes == ns.pack(dense, "block:16").nbytes


def test_bsr_without_blocks_packs(device):
    w = ns.pack(torch.zeros(32, 48).to_sparse_bsr(16).to(device))
    assert (w.pattern, w.sparsity) == ("block:16", 1)


@pytest.mark.parametrize(
    ("offsets", "columns", "rule"),
    [
        ([0, 1, 2], [0, 2], r"column index 2 lies outside \[0, 2\)"),
        ([0, 1, 2], [0, -1], "column index -1 lies outside"),
        ([0, 1, 2], [0, 2**32 + 1], "column index 4294967297 lies outside"),
        ([0, 2, 1], [0, 1], "row offsets must not decrease"),
        ([0, 2**32 + 1, 2], [0, 1], "row offsets must not decrease"),
        ([0, 1, 2**32 + 2], [0, 1], "row offsets run from 0 to 4294967298, but must run from 0 to its 2 values"),
        ([-1, 1, 2], [0, 1], "row offsets run from -1 to 2"),
        ([0, 2], [0, 1], "it has 2 row offsets, but needs 3"),
        ([0, 1, 2], [0], "it has 1 column indices for 2 values"),
    ],
)
def test_damaged_bsr_indices_are_refused(device, offsets, columns, rule):
    with pytest.raises(ValueError, match=f"^pack: the sparse tensor is damaged: .*{rule}"):
        ns.pack(bsr(offsets, columns, torch.ones(2, 16, 16, device=device), (32, 32)))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("value", "dtype", "message"), [(1e6, torch.float16, "overflows float16"), (math.inf, torch.int8, "is not finite")]
)
def test_a_value_that_the_storage_cannot_hold_is_refused(device, sparse, value, dtype, message):
    dense = torch.eye(32)
    dense[17, 18] = value
    with pytest.raises(ValueError, match=f"^pack: .*row 17, column 18.* {message}"):
        ns.pack((dense.to_sparse_bsr(16) if sparse else dense).to(device), "block:16", dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sparsity", [0, 0.3, 0.75, 1])
def test_prune_drops_the_blocks_of_the_lowest_norms_and_leaves_its_input(device, dtype, sparsity):
    ranks = torch.randperm(24).view(4, 6).repeat_interleave(16, 0).repeat_interleave(32, 1).to(device)
    dense = (integers(64, 192, device=device).sign() * (ranks + 1)).to(dtype)
    assert torch.equal(ns.prune(dense, "block:16x32", sparsity), dense * (ranks >= round(24 * sparsity)))
    assert dense.all()


@pytest.mark.parametrize("sparsity", [None, -0.1, 1.5, 80, math.nan, "0.5"])
def test_prune_needs_a_fraction(sparsity):
    with pytest.raises(ValueError, match=f"^prune: the sparsity is {sparsity!r}, but block:2 needs a fraction"):
        ns.prune(torch.ones(4, 4), "block:2", sparsity)


def test_prune_needs_the_block_s_size():
    with pytest.raises(ValueError, match=r"^prune: the pattern is 'block', but must be '2:4', 'unstructured' or a"):
        ns.prune(torch.ones(4, 4), "block", 0.5)
