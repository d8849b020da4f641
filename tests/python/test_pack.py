import pytest
import torch

import nullskip as ns
from front_end import DTYPES, assert_same, pruned

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_packed_weight_describes_itself(device, dtype):
    dense = pruned(128, 192, device, dtype)
    dense[0] = 0
    w = ns.pack(dense)
    assert isinstance(w, ns.SparseWeight)
    assert (w.shape, w.dtype, w.storage_dtype, w.device, w.pattern) == (dense.shape, dtype, dtype, dense.device, "2:4")
    assert w.sparsity == pytest.approx(1 - 127 / 256)
    assert w.nbytes <= 0.57 * dense.nbytes
    assert "shape=[128, 192], pattern='2:4'" in repr(w) == f"{w}"
    assert_same(w.to_dense(), dense)


def test_the_storage_type_is_apart_from_the_type(device):
    dense = ns.prune(torch.randn(64, 64, device=device), "2:4")
    w = ns.pack(dense, dtype=torch.bfloat16)
    assert (w.dtype, w.storage_dtype) == (torch.float32, torch.bfloat16)
    assert_same(w.to_dense(), dense.bfloat16().float())


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
def test_an_empty_weight_packs(device, shape):
    w = ns.pack(torch.zeros(shape, device=device))
    assert (w.to_dense().shape, w.sparsity) == (shape, 0)


def test_a_parameter_packs_without_its_gradient(device):
    assert not ns.pack(torch.nn.Parameter(pruned(8, 8, device))).requires_grad


def test_a_weight_that_is_not_pruned_is_refused(device):
    dense = pruned(32, 32, device)
    dense[17, 8:12] = torch.tensor([1.0, 0, 1, 1])
    with pytest.raises(ValueError, match=r"^pack: row 17, columns 8-11 hold 3 non-zeros.*call prune\(\) first$"):
        ns.pack(dense, "2:4")


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        ([[0.0]], {}, TypeError, "the weight is a list"),
        ((torch.zeros(4, 4),) * 3, {}, TypeError, "the weight is a tuple of .*, but must be two tensors"),
        (torch.zeros(4), {}, ValueError, r"shape \[4\], but must be a matrix"),
        (torch.zeros(4, 4).double(), {}, TypeError, "the weight is float64"),
        (torch.zeros(4, 4).long(), {}, TypeError, "the weight is int64"),
        (torch.zeros(1).expand(2**20 + 1, 2**20), {}, ValueError, "limit of 1048576"),
        (
            torch.zeros(4, 4),
            {"pattern": "1:4"},
            ValueError,
            "'1:4', but must be 'auto', '2:4', 'block', 'unstructured' or",
        ),
        (torch.zeros(4, 4), {"pattern": "2:4", "dtype": torch.uint8}, TypeError, "dtype is uint8, but must be"),
        (torch.zeros(4, 4), {"dtype": "float16"}, TypeError, "dtype is 'float16', but must be torch.float32"),
        (torch.zeros(4, 4), {"activations": torch.int8}, ValueError, "activations= goes with 8-bit"),
        (torch.zeros(4, 4), {"scale": torch.ones(4)}, ValueError, "scale= goes with 8-bit"),
        (torch.zeros(4, 4), {"fast_accum": True}, ValueError, "fast_accum= goes with 8-bit"),
        (torch.eye(4) * 1e6, {"dtype": torch.float16}, ValueError, "overflows float16"),
        (ns.pack(torch.zeros(4, 4)), {}, TypeError, "packed already"),
        ([torch.eye(4), torch.eye(4)], {}, TypeError, "factors as a tuple"),
    ],
)
def test_pack_refuses(weight, options, error, message):
    with pytest.raises(error, match=f"^pack: .*{message}"):
        ns.pack(weight, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_torch_sparse_tensors_pack(device, layout, dtype):
    dense = pruned(12, 24, dtype=dtype)
    dense[2:6] = 0
    blocks = (2, 4) if layout in ("bsr", "bsc") else None
    sparse = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks).to(device)
    assert_same(ns.pack(sparse).to_dense().cpu(), dense)


def test_repeated_entries_add_up(device):
    sparse = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (1, 4), check_invariants=False).to(device)
    assert ns.pack(sparse).to_dense().tolist() == [[0, 3, 0, 0]]


@pytest.mark.parametrize(
    ("offsets", "columns", "rule"),
    [
        ([0, 1, 2], [0, 2], r"column index 2 lies outside \[0, 2\)"),
        ([0, 1, 2], [0, -1], "column index -1 lies outside"),
        ([0, 1, 2], [0, 2**32 + 1], "column index 4294967297 lies outside"),
        ([0, 2, 1], [0, 1], "row offsets must not decrease"),
        ([0, 1, 3], [0, 1], "row offsets run from 0 to 3, but must run from 0 to its 2 values"),
        ([1, 1, 2], [0, 1], "row offsets run from 1 to 2"),
    ],
)
def test_damaged_indices_are_refused(device, offsets, columns, rule):
    parts = (torch.tensor(part, device=device) for part in (offsets, columns, [1.0, 1.0]))
    with pytest.raises(ValueError, match=f"^pack: the sparse tensor is damaged: .*{rule}"):
        ns.pack(torch.sparse_csr_tensor(*parts, (2, 2), device=device, check_invariants=False))


def test_a_sparse_tensor_past_the_limit_is_refused_before_it_is_expanded():
    with pytest.raises(ValueError, match="limit of 1048576"):
        ns.pack(torch.sparse_coo_tensor([[0], [0]], [1.0], (2**30, 2**30), check_invariants=False))


def test_prune_keeps_the_two_largest_of_four_and_leaves_its_input(device):
    dense = torch.tensor([[1.0, -4, 2, 3, 5, -7, 6]], device=device)
    assert ns.prune(dense, "2:4", 0.5).tolist() == [[0, -4, 0, 3, 0, -7, 6]]
    assert dense.count_nonzero() == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "auto"}, "the pattern is 'auto', but must be '2:4'"),
        ({"pattern": "2:4", "sparsity": 0.7}, "the sparsity is 0.7"),
        ({"pattern": "2:4", "method": "obs"}, "the method is 'obs', but must be 'magnitude', 'wanda', "),
        ({"pattern": "2:4", "hessian": torch.eye(4)}, "the method 'magnitude' takes no hessian"),
    ],
)
def test_prune_refuses(options, message):
    with pytest.raises(ValueError, match=f"^prune: {message}"):
        ns.prune(torch.ones(4, 4), **options)
