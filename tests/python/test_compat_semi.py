"""to_sparse_semi_structured, and the tensor that it gives."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass

import nullskip as ns
from compat_cases import assert_is, by_torch, small, wide
from nullskip import compat
from nullskip.compat import SparseSemiStructuredTensor, to_sparse_semi_structured

aten = torch.ops.aten
E4M3 = torch.float8_e4m3fn
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def pruned(rows, columns, dtype=torch.float16, device="cpu", limit=2):
    kept = ns.prune(torch.randn(rows, columns), "2:4") != 0
    return (small(rows, columns, dtype=torch.float32, limit=limit) * kept).to(dtype).to(device)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_products(device, dtype, mode):
    w = pruned(24, 38, dtype, device)
    x, batch, bias, term = (
        small(*shape, dtype=dtype, device=device) for shape in ((5, 38), (3, 2, 38), (24,), (5, 24))
    )
    products = [
        lambda w, to: F.linear(to(x), w),
        lambda w, to: F.linear(to(x)[0], w, to(bias)),
        lambda w, to: F.linear(to(batch).transpose(0, 1), w, bias=to(bias)),
        lambda w, to: F.linear(to(x), w, to(term)),
        lambda w, to: torch.mm(w, to(x).t()),
        lambda w, to: to(x) @ w.T,
        lambda w, to: w @ to(x)[0],
        lambda w, to: w @ to(batch).mT,
        lambda w, to: torch.matmul(to(batch), w.transpose(0, 1)),
        lambda w, to: to(term) @ w,
        lambda w, to: w.t() @ to(term).t(),
        lambda w, to: torch.addmm(to(bias), to(x), w.t()),
        lambda w, to: torch.addmm(to(bias), to(x), w.t(), beta=3, alpha=-2),
        lambda w, to: torch.addmm(to(bias) * torch.nan, to(x), w.t(), beta=0),
        lambda w, to: torch.addmm(to(term).t(), w, to(x).t(), alpha=0.5),
        lambda w, to: torch.addmm(to(term)[:, 0], w, to(x).t()),
        lambda w, to: w.detach().clone().t().t() @ to(x).t(),
    ]
    with mode():
        sparse = to_sparse_semi_structured(w)
        assert (sparse.shape, sparse.dtype, sparse.device) == (w.shape, dtype, w.device)
        for product in products:
            result = product(sparse, lambda tensor: tensor)
            assert_is(result, product(wide(w), wide), dtype)
            assert result.is_contiguous()


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, E4M3])
def test_it_holds_the_matrix(device, dtype):
    w = pruned(32, 128, dtype, device)
    sparse = to_sparse_semi_structured(w)
    assert sparse.dtype == dtype
    assert_is(sparse.to_dense(), wide(w), dtype)
    assert_is(sparse.t().to_dense(), wide(w).t(), dtype)
    assert_is(sparse.float().cpu().to_dense(), wide(w), torch.float32)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():  # Many groups have fewer than two non-zeros.
            assert_is(sparse.values(), wide(sparse_semi_structured_from_dense_cutlass(wide(w).half())[0]), dtype)

    file = io.BytesIO()
    torch.save(sparse, file)
    file.seek(0)
    for twin in (copy.deepcopy(sparse), torch.load(file, map_location="cpu", weights_only=True)):
        assert type(twin) is compat.SparseSemiStructuredTensorCUSPARSELT
        assert twin.packed.device == twin.device
        assert_is(twin.to_dense(), wide(w), dtype)


def test_options(device, monkeypatch):
    w, x = pruned(16, 32, device=device), small(32, 8, device=device)
    fused = to_sparse_semi_structured(w, alg_id=3, fuse_transpose=True)
    assert fused.t().alg_id_cusparselt == 3
    assert (fused @ x).t().is_contiguous()
    assert_is(fused @ x, wide(w) @ wide(x), w.dtype)
    with pytest.warns(FutureWarning, match="transposed"):
        assert_is(to_sparse_semi_structured(w, transposed=True).to_dense(), wide(w), w.dtype)
    monkeypatch.setattr(SparseSemiStructuredTensor, "_FORCE_CUTLASS", True)
    monkeypatch.setattr(SparseSemiStructuredTensor, "_FUSE_TRANSPOSE", True)
    forced = to_sparse_semi_structured(w)
    assert type(forced) is compat.SparseSemiStructuredTensorCUTLASS
    assert forced.fuse_transpose_cusparselt


def test_int8_saturates_or_gives_its_sums(device):
    w, x = pruned(24, 64, torch.int8, device, limit=9), small(7, 64, dtype=torch.int8, device=device, limit=9)
    bias = small(24, dtype=torch.int8, device=device)
    sparse, sums = to_sparse_semi_structured(w), wide(x) @ wide(w).t()
    assert sums.abs().max() > 128
    assert_is(sparse @ x.t(), sums.t().clamp(-128, 127), torch.int8)
    assert_is(F.linear(x, sparse, bias), (sums + wide(bias)).clamp(-128, 127), torch.int8)
    assert_is(torch.addmm(bias, x, sparse.t(), alpha=2), (2 * sums + wide(bias)).clamp(-128, 127), torch.int8)
    assert_is(torch._int_mm(x, sparse.t()), sums, torch.int32)
    assert_is(torch.mm(sparse, x.t(), out_dtype=torch.int32), sums.t(), torch.int32)


@pytest.mark.parametrize("sparse_first", [True, False])
@pytest.mark.parametrize("by_rows", [True, False])
def test_scaled_mm(device, sparse_first, by_rows):
    w, x = pruned(24, 64, E4M3, device), small(10, 64, dtype=E4M3, device=device)
    sparse = to_sparse_semi_structured(w)
    (a, b), product = (sparse, x.t()), wide(w) @ wide(x).t()
    if not sparse_first:
        (a, b), product = (x, sparse.t()), product.t()
    shapes = ((a.shape[0], 1), (1, b.shape[1])) if by_rows else ((), (1,))
    scale_a, scale_b = (2 ** small(*shape, 1, dtype=torch.float32, device=device).view(shape) for shape in shapes)
    bias, scaled = small(b.shape[1], device=device), product * wide(scale_a) * wide(scale_b)
    result = torch._scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=torch.float32, use_fast_accum=True)
    assert_is(result, scaled + wide(bias), torch.float32)
    assert_is(torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float16), scaled, torch.float16)
    assert_is(torch._scaled_mm(a, b, scale_a * 32, scale_b), wide((scaled * 32).clamp(-448, 448).to(E4M3)), E4M3)


@pytest.mark.parametrize("both_ways", [False, True])
def test_every_gradient_arrives(device, both_ways):
    w = pruned(16, 24, device=device).requires_grad_()
    x, bias = small(2, 3, 24, device=device).requires_grad_(), small(16, device=device).requires_grad_()
    sparse = compat.prune_dense_static_sort(w) if both_ways else to_sparse_semi_structured(w)
    gradient = small(2, 3, 16, device=device)
    (F.linear(x, sparse, bias) * gradient).sum().add(sparse.to_dense().sum()).backward()

    exact = [wide(tensor).requires_grad_() for tensor in (x, sparse.to_dense(), bias)]
    (F.linear(*exact) * wide(gradient)).sum().add(exact[1].sum()).backward()
    if both_ways:
        exact[1].grad *= wide(compat.sparse_semi_structured_apply_dense(w * 0 + 1, sparse.compressed_swizzled_bitmask))
    for ours, theirs in zip((x, w, bias), exact, strict=True):
        assert_is(ours.grad, theirs.grad, w.dtype)


def test_in_a_module(device):
    layer, w = nn.Linear(32, 16, bias=False), pruned(16, 32, torch.float32)
    layer.weight = nn.Parameter(to_sparse_semi_structured(w))
    layer.to(device, torch.float16)
    x = small(4, 32, device=device)
    assert layer.weight.packed.storage_dtype == torch.float16
    layer(x).sum().backward()
    assert_is(layer.weight.grad, wide(x).sum(0).expand(16, 32), torch.float16)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_is(layer(x), wide(x) @ wide(w).t(), torch.bfloat16)

    other = pruned(16, 32, device=device)
    layer.load_state_dict({"weight": to_sparse_semi_structured(other)})
    with pytest.raises(RuntimeError, match="2:4"):
        layer.load_state_dict({"weight": torch.ones(16, 32)})
    with pytest.raises(TypeError, match="cannot take new data"):
        layer.weight.data = to_sparse_semi_structured(other)
    assert_is(layer(x), wide(x) @ wide(other).t(), torch.float16)


def test_it_compiles(device):
    layer, w = nn.Linear(32, 16, device=device, dtype=torch.float16), pruned(16, 32, device=device)
    layer.weight, layer.bias.data = nn.Parameter(to_sparse_semi_structured(w)), small(16, device=device)
    x = small(2, 4, 32, device=device).requires_grad_()
    y = torch.compile(lambda x: layer(x).relu(), backend="aot_eager", fullgraph=True)(x)
    assert_is(y, F.linear(wide(x), wide(w), wide(layer.bias)).relu(), torch.float16)
    y.sum().backward()
    assert_is(x.grad, wide(y > 0) @ wide(w), torch.float16)


def test_the_table_of_ops_can_be_changed(monkeypatch):
    w, x = pruned(8, 16), small(2, 16)
    sparse = to_sparse_semi_structured(w)
    with pytest.raises(NotImplementedError, match=r"aten\.sum.*SPARSE_DISPATCH"):
        sparse.sum()
    built_in = SparseSemiStructuredTensor.SPARSE_DISPATCH[aten.mm]
    monkeypatch.setattr(SparseSemiStructuredTensor, "SPARSE_DISPATCH", dict(sparse.SPARSE_DISPATCH))
    SparseSemiStructuredTensor._load_dispatch_table(
        {aten.sum: lambda func, types, args, kwargs: args[0].values().sum()}
    )
    SparseSemiStructuredTensor.SPARSE_DISPATCH[aten.mm] = lambda *call: -built_in(*call)
    assert sparse.sum() == w.sum()
    assert_is(F.linear(x, sparse), -wide(x) @ wide(w).t(), w.dtype)


def test_load_takes_it_from_a_state_dict(tmp_path):
    dense = pruned(32, 64)
    torch.save({"layer.weight": to_sparse_semi_structured(dense)}, tmp_path / "state.pt")
    weight = ns.load(tmp_path / "state.pt")["layer.weight"]
    assert weight.pattern == "2:4"
    assert torch.equal(weight.to_dense(), dense)


def test_refusals():
    sparse, codes, one = to_sparse_semi_structured(pruned(8, 8)), small(8, 8, dtype=E4M3), torch.ones(())
    fp8 = to_sparse_semi_structured(pruned(8, 8, E4M3))
    for error, text, call in [
        (ValueError, "to_sparse_semi_structured: row 0", lambda: to_sparse_semi_structured(torch.ones(8, 8))),
        (TypeError, "to_sparse_semi_structured: .*float64", lambda: to_sparse_semi_structured(pruned(8, 8).double())),
        (TypeError, "packed already", lambda: to_sparse_semi_structured(sparse)),
        (TypeError, "^pack: .* to_dense", lambda: ns.pack(sparse)),
        (TypeError, "dense one is float32", lambda: sparse @ torch.ones(8, 2)),
        (ValueError, "do not multiply", lambda: sparse @ small(7, 2)),
        (NotImplementedError, "one factor", lambda: sparse @ sparse),
        (NotImplementedError, "does not support", lambda: torch.mm(sparse, small(8, 2), out=small(8, 2))),
        (NotImplementedError, "_scaled_mm", lambda: fp8 @ codes),
        (ValueError, "sums over the weight's rows", lambda: torch._scaled_mm(codes, fp8, one, one)),
        (ValueError, "scale_a has shape", lambda: torch._scaled_mm(fp8, codes, torch.ones(3), one)),
        (ValueError, "scale_result", lambda: torch._scaled_mm(fp8, codes, one, one, scale_result=one)),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, E4M3])
def test_it_agrees_with_torch(cuda, dtype):
    w, x = pruned(128, 128, dtype, cuda), small(64, 128, dtype=dtype, device=cuda)
    bias, scale = small(128, dtype=dtype, device=cuda), torch.tensor(0.5, device=cuda)

    def results(convert):
        sparse = convert(w)
        if dtype == E4M3:
            return [torch._scaled_mm(sparse, x.t(), scale, scale, out_dtype=torch.float32)]
        if dtype == torch.int8:
            return [torch.mm(sparse, x.t())]
        return [torch.mm(sparse, x.t()), x @ sparse.t(), F.linear(x, sparse, bias), sparse.to_dense()]

    expected = by_torch(lambda: results(torch.sparse.to_sparse_semi_structured))
    for ours, theirs in zip(results(to_sparse_semi_structured), expected, strict=True):
        assert_is(ours, wide(theirs), theirs.dtype)
