"""Packing and pruning unstructured weights."""

import math

import pytest
import torch
import torch.nn.functional as F

import nullskip as ns
from front_end import DTYPES, assert_holds, assert_same, in_blocks, integers, pruned, runs_sparse, scattered
from nullskip import _storage

INT8, E4M3 = torch.int8, torch.float8_e4m3fn
each_layout = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)


def packed_bytes(w):
    return _storage.whole(w._packed, w._format)


def coo(rows, columns, values, shape):
    indices = torch.tensor([rows, columns], device=values.device)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def in_layout(dense, layout):
    """By way of a wider type, since torch cannot convert 8-bit floats."""
    sparse = dense.float().to_sparse(layout=layout)
    values = sparse.values().to(dense.dtype)
    if layout == torch.sparse_coo:
        return coo(*sparse.indices().tolist(), values, dense.shape)
    by_rows = layout == torch.sparse_csr
    indices = (
        (sparse.crow_indices(), sparse.col_indices()) if by_rows else (sparse.ccol_indices(), sparse.row_indices())
    )
    return torch.sparse_compressed_tensor(*indices, values, dense.shape, layout=layout, device=dense.device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_packed_weight_describes_itself(device, dtype):
    dense = scattered(96, 80, device, dtype)
    w = ns.pack(dense)
    assert (w.pattern, w.shape, w.dtype, w.storage_dtype, w.device) == (
        "unstructured",
        (96, 80),
        dtype,
        dtype,
        dense.device,
    )
    assert w.sparsity == pytest.approx(0.5)
    assert "pattern='unstructured'" in repr(w)
    assert_holds(w, dense)


def test_half_of_a_large_weight_takes_under_64_percent_of_the_bytes(device):
    dense = scattered(512, 4096, device, torch.float16)
    # On a GPU, each share of the rows adds a table that only a layer of real size makes up for.
    assert 0.6 < ns.pack(dense).nbytes / dense.nbytes < (0.65 if device == "cpu" else 0.75)


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_and_sparsity_round_trips(device, seed):
    torch.manual_seed(seed)
    shape = [[0, 1, 7, 8, 9, 33, 130, 515][index] for index in torch.randint(8, (2,))]
    dense = (scattered(*shape, sparsity=[0, 0.5, 0.9, 0.99, 1][seed % 5]) * torch.randn(shape)).to(
        device, DTYPES[seed % 3]
    )
    w = ns.pack(dense.t().contiguous().t() if seed % 2 else dense, "unstructured")
    assert torch.equal(w.to_dense(), dense)
    assert w.sparsity == pytest.approx(int((dense == 0).sum()) / max(dense.numel(), 1))


@pytest.mark.parametrize("storage", [None, torch.float16, INT8, E4M3])
@each_layout
def test_a_sparse_tensor_gives_the_bytes_that_dense_does(device, layout, storage):
    dense = (scattered(40, 70) * torch.rand(40, 70) + 0).to(device)
    dense[5:9] = 0
    expected = ns.pack(dense, dtype=storage)
    for pattern in ("auto", "unstructured"):
        w = ns.pack(dense.to_sparse(layout=layout), pattern, dtype=storage)
        assert (w.pattern, w._format) == ("unstructured", expected._format)
        assert torch.equal(packed_bytes(w), packed_bytes(expected))


def test_entries_may_be_unsorted_repeated_or_zero(device):
    values = torch.tensor([5.0, 1, 0, 2, 3, -3, -0.0], device=device)
    w = ns.pack(coo([2, 0, 1, 0, 2, 2, 0], [1, 3, 1, 3, 0, 0, 0], values, (3, 4)), "unstructured")
    assert w.to_dense().tolist() == [[0, 0, 0, 3], [0, 0, 0, 0], [0, 5, 0, 0]]
    assert w.sparsity == pytest.approx(10 / 12)
    offsets, columns = (torch.tensor(part, dtype=torch.int32, device=device) for part in ([0, 3, 3], [2, 0, 2]))
    csr = torch.sparse_csr_tensor(offsets, columns, values[:3] + 1, (2, 3), device=device, check_invariants=False)
    assert ns.pack(csr, "unstructured").to_dense().tolist() == [[2, 0, 7], [0, 0, 0]]


@pytest.mark.parametrize("pattern", ["auto", "unstructured"])
def test_a_sparse_tensor_is_never_expanded(device, pattern):
    size = 1 << 18  # 256 GiB if it were
    w = ns.pack(
        coo([0, 0, size - 1], [7, size - 1, 70000], torch.tensor([1.0, 2, 3], device=device), (size, size)), pattern
    )
    assert (w.pattern, w.sparsity) == ("unstructured", 1 - 3 / size**2)
    x, expected = integers(size, device=device), torch.zeros(size, device=device)
    expected[0], expected[-1] = x[7] + 2 * x[-1], 3 * x[70000]
    with runs_sparse(1):
        assert_same(F.linear(x, w), expected)
    assert torch.empty_like(w).sparsity == 1


def test_auto_expands_no_entries_that_end_up_unstructured(device):
    with runs_sparse(0) as ops:
        ns.pack(scattered(64, 64, device).to_sparse_csr())
    assert {op.name() for op in ops if op.namespace == "nullskip"} == {"nullskip::pack_csr"}


@pytest.mark.parametrize("sparse", [False, True])
def test_auto_takes_unstructured_only_for_what_fits_nothing_else(device, sparse):
    def found(dense, **options):
        return ns.pack(dense.to(device).to_sparse_csr() if sparse else dense.to(device), **options).pattern

    nearly = pruned(64, 64)
    nearly[17, 8:12] = 1
    for dtype in (None, INT8, E4M3):
        assert found(pruned(64, 64), dtype=dtype) == "2:4"
        assert found(torch.eye(64), dtype=dtype) == ("2:4" if dtype is None else "block:16")
        assert found(in_blocks(70, 70), dtype=dtype) == "block:16"
        assert found(nearly, dtype=dtype) == found(integers(20, 20), dtype=dtype) == "unstructured"


def test_blocks_of_a_sparse_tensor_pack_unstructured(device):
    dense = scattered(8, 12, device)
    assert_holds(ns.pack(dense.cpu().to_sparse_bsr((2, 3)).to(device), "unstructured"), dense)


@pytest.mark.parametrize(
    ("offsets", "indices", "rule"),
    [
        ([0, 1, 2], [0, 2], r"index 2 lies outside \[0, 2\)"),
        ([0, 1, 2], [0, -1], "index -1 lies outside"),
        ([0, 1, 2], [0, 2**32 + 1], "index 4294967297 lies outside"),
        ([0, 2, 1], [0, 1], "offsets must not decrease"),
        ([0, 1, 3], [0, 1], "offsets run from 0 to 3, but must run from 0 to its 2 values"),
        ([0, 2], [0, 1], "it has 2 .* offsets, but needs 3"),
        ([0, 1, 2], [0], "it has 1 .* indices for 2 values"),
    ],
)
@pytest.mark.parametrize("make", [torch.sparse_csr_tensor, torch.sparse_csc_tensor])
def test_damaged_indices_are_refused(device, make, offsets, indices, rule):
    parts = (torch.tensor(part, device=device) for part in (offsets, indices, [1.0, 1.0]))
    with pytest.raises(ValueError, match=f"^pack: the sparse tensor is damaged: .*{rule}"):
        ns.pack(make(*parts, (2, 2), device=device, check_invariants=False), "unstructured")


def test_damaged_coordinates_are_refused(device):
    with pytest.raises(ValueError, match=r"^pack: the sparse tensor is damaged: row index 2 lies outside \[0, 2\)"):
        ns.pack(coo([0, 2], [0, 1], torch.ones(2, device=device), (2, 2)), "unstructured")


@pytest.mark.parametrize(("storage", "largest"), [(INT8, 127), (E4M3, 448)])
def test_8_bit_storage_gives_each_row_a_scale(device, storage, largest):
    dense = (scattered(24, 70) * torch.rand(24, 70) * torch.logspace(-3, 3, 24)[:, None]).to(device)
    w = ns.pack(dense, "unstructured", dtype=storage)
    assert (w.dtype, w.storage_dtype) == (torch.float32, storage)
    scales = dense.abs().amax(1, keepdim=True) / largest
    most_error = 0.5 if storage == INT8 else (dense / scales).abs() / 16 + 2**-10
    assert ((w.to_dense() - dense).abs() <= 1.001 * most_error * scales).all()
    torch.testing.assert_close(w.to_dense().abs().amax(1), dense.abs().amax(1))


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.parametrize("storage", [INT8, E4M3])
def test_ready_codes_are_stored_as_they_are(device, storage, layout):
    dense = scattered(24, 40, device)
    codes = dense.to(storage) if layout == torch.strided else in_layout(dense.to(storage), layout)
    scale = 2.0 ** torch.arange(-12, 12, device=device)
    w = ns.pack(codes, "unstructured", scale=scale.bfloat16())
    assert (w.dtype, w.storage_dtype) == (torch.bfloat16, storage)
    assert_holds(w, (dense * scale[:, None]).bfloat16())
    assert_holds(ns.pack(codes, scale=0.5), dense / 2)
    assert_holds(ns.pack(codes), dense)


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (torch.eye(4), {"dtype": INT8, "activations": INT8}, ValueError, "activations= needs 2:4 or blocks"),
        (torch.eye(4), {"dtype": E4M3, "fast_accum": True}, ValueError, "fast_accum= needs 2:4 or blocks"),
        (torch.eye(4), {"dtype": torch.float8_e5m2}, TypeError, "dtype is float8_e5m2, but must be"),
        (torch.eye(4).to(E4M3), {"dtype": INT8}, TypeError, "float8_e4m3fn codes are stored as they are"),
        (torch.eye(4).to(E4M3), {"scale": math.inf}, ValueError, "scale of row 0 is not finite"),
        (torch.eye(4) * 1e6, {"dtype": torch.float16}, ValueError, "overflows float16"),
        ((torch.eye(4) * 1e6).to_sparse(), {"dtype": torch.float16}, ValueError, "overflows float16"),
        (torch.full((4, 4), math.nan), {"dtype": E4M3}, ValueError, "not finite"),
        (coo([0, 0], [1, 1], torch.ones(2).to(E4M3), (4, 4)), {}, ValueError, "float8_e4m3fn codes cannot add up"),
    ],
)
def test_pack_refuses(weight, options, error, message):
    with pytest.raises(error, match=f"^pack: .*{message}"):
        ns.pack(weight, **{"pattern": "unstructured", **options})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sparsity", [0, 0.3, 0.75, 1])
def test_prune_drops_the_smallest_magnitudes_and_leaves_its_input(device, dtype, sparsity):
    ranks = torch.randperm(240).view(12, 20).to(device)
    dense = (integers(12, 20, device=device).sign() * (ranks + 1)).to(dtype)
    assert torch.equal(ns.prune(dense, "unstructured", sparsity), dense * (ranks >= round(240 * sparsity)))
    assert dense.all()


@pytest.mark.parametrize("sparsity", [None, -0.1, 50, math.nan])
def test_prune_needs_a_fraction(sparsity):
    with pytest.raises(ValueError, match=f"^prune: the sparsity is {sparsity!r}, but unstructured needs a fraction"):
        ns.prune(torch.ones(4, 4), "unstructured", sparsity)
