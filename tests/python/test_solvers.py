"""`prune` with a Hessian, and `factorize`."""

import pytest
import torch

import nullskip as ns
from front_end import DTYPES, assert_near, assert_same

METHODS = ["wanda", "sparsegpt", "admm"]
TARGETS = [("2:4", None), ("unstructured", 0.7), ("block:4x8", 0.5)]


def layer(out_features=48, in_features=64, device="cpu", tokens=512):
    """A weight, and the Hessian of inputs that are correlated and differ in size."""
    mixing = torch.eye(in_features) + torch.randn(in_features, in_features) * (2 / in_features**0.5)
    x = torch.randn(tokens, in_features) @ mixing * torch.randn(in_features).mul(0.7).exp()
    return torch.randn(out_features, in_features).to(device), (x.T @ x).to(device)


def error(weight, changed, hessian):
    weight, moved, hessian = weight.double(), changed.double() - weight.double(), hessian.double()
    return float(((moved @ hessian * moved).sum() / (weight @ hessian * weight).sum()).sqrt())


def solve(method, weight, hessian):
    """Any solver at 50%, as one dense matrix."""
    if method == "double":
        return torch.mm(*ns.factorize(weight, 0.5, hessian=hessian))
    return ns.prune(weight, "unstructured", 0.5, method=method, hessian=hessian)


@pytest.mark.parametrize(("pattern", "sparsity"), TARGETS)
@pytest.mark.parametrize("shape", [(48, 64), (7, 150), (130, 5), (1, 1)])
@pytest.mark.parametrize("method", METHODS)
def test_the_result_fits_its_pattern_and_the_inputs_stay(device, method, shape, pattern, sparsity):
    weight, hessian = layer(*shape, device)
    kept = weight.clone(), hessian.clone()
    result = ns.prune(weight, pattern, sparsity, method=method, hessian=hessian)
    assert (result.shape, result.device, result.is_contiguous()) == (weight.shape, weight.device, True)
    assert torch.equal(ns.prune(result, pattern, sparsity), result)
    if not pattern.startswith("block") or shape == (48, 64):  # blocks that an edge cuts hold fewer values
        assert result.count_nonzero() == ns.prune(weight, pattern, sparsity).count_nonzero()
    assert torch.equal(weight, kept[0])
    assert torch.equal(hessian, kept[1])


@pytest.mark.parametrize(("pattern", "sparsity"), TARGETS)
def test_each_method_beats_the_one_before(device, pattern, sparsity):
    weight, hessian = layer(96, 160, device)
    results = [ns.prune(weight, pattern, sparsity, method=method, hessian=hessian) for method in METHODS]
    errors = [error(weight, result, hessian) for result in (ns.prune(weight, pattern, sparsity), *results)]
    assert errors == sorted(set(errors), reverse=True)


def test_wanda_ranks_within_each_row_by_the_norms_of_the_inputs(device):
    weight = torch.tensor([[4.0, 3, 2, 1], [40, -30, 20, -10]], device=device)
    hessian = torch.tensor([1.0, 1, 9, 25], device=device).diag()
    result = ns.prune(weight, "unstructured", 0.5, method="wanda", hessian=hessian)
    assert result.tolist() == [[0, 0, 2, 1], [0, 0, 20, -10]]


def test_admm_ends_near_the_least_squares_solution_of_its_mask(device):
    weight, hessian = layer(device=device)
    result = ns.prune(weight, "2:4", method="admm", hessian=hessian)
    best = torch.zeros_like(weight)
    for row, mask in enumerate(result != 0):
        best[row, mask] = torch.linalg.solve(hessian[mask][:, mask], (hessian @ weight[row])[mask])
    assert error(weight, best, hessian) < error(weight, result, hessian) < 1.02 * error(weight, best, hessian)


@pytest.mark.parametrize("method", ["sparsegpt", "admm"])
def test_an_input_takes_over_from_its_twin(device, method):
    x = torch.randn(256, 32, device=device).repeat_interleave(2, 1)
    weight = torch.rand(16, 64, device=device) + 1
    masked = error(weight, ns.prune(weight, "2:4"), x.T @ x)
    assert error(weight, ns.prune(weight, "2:4", method=method, hessian=x.T @ x), x.T @ x) < 0.9 * masked


@pytest.mark.parametrize("shape", [(64, 64), (96, 40), (40, 96)])
@pytest.mark.parametrize("sparsity", [0.5, 0.8])
def test_factors_keep_to_the_budget_and_beat_one_mask(device, shape, sparsity):
    weight, hessian = layer(*shape, device)
    weight = weight / 4 + layer(shape[0], 8, device)[0] @ layer(8, shape[1], device)[0]  # noise alone has no factors
    a, b = ns.factorize(weight, sparsity, hessian=hessian)
    assert (a.shape, b.shape) == ((shape[0], min(shape)), (min(shape), shape[1]))
    budget = round((1 - sparsity) * weight.numel())
    assert 0.9 * budget < a.count_nonzero() + b.count_nonzero() <= budget
    single = ns.prune(weight, "unstructured", sparsity, method="admm", hessian=hessian)
    assert error(weight, a @ b, hessian) < error(weight, single, hessian)
    x = torch.randn(3, shape[1], device=device)
    assert_near(ns.linear(x, ns.pack((a, b))), x @ (a @ b).T)


def test_with_no_hessian_the_factors_approach_the_weight_itself(device):
    weight, hessian = layer(device=device)
    plain, weighed = solve("double", weight, None), solve("double", weight, hessian)
    assert (plain - weight).norm() < (ns.prune(weight, "unstructured", 0.5) - weight).norm()
    assert error(weight, weighed, hessian) < error(weight, plain, hessian)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 3), (0, 4), (4, 0)])
@pytest.mark.parametrize("sparsity", [0, 0.5, 0.99, 1])
def test_factorize_takes_the_edges_of_shape_and_sparsity(shape, sparsity):
    a, b = ns.factorize(torch.randn(shape), sparsity, hessian=torch.eye(shape[1]))
    assert (a @ b).shape == shape
    assert (a @ b).isfinite().all()
    assert a.count_nonzero() + b.count_nonzero() <= round((1 - sparsity) * shape[0] * shape[1])


@pytest.mark.parametrize("method", METHODS)
def test_no_sparsity_keeps_the_weight_and_full_sparsity_nothing(method):
    weight, hessian = layer()
    assert_near(ns.prune(weight, "unstructured", 0, method=method, hessian=hessian), weight)
    assert ns.prune(weight, "unstructured", 1, method=method, hessian=hessian).count_nonzero() == 0


@pytest.mark.parametrize("method", [*METHODS, "double"])
class TestEverySolver:
    def test_dead_inputs_lose_their_weights(self, device, method):
        weight, hessian = layer(device=device)
        hessian[:8] = hessian[:, :8] = 0
        result = solve(method, weight, hessian)
        assert result[:, :8].count_nonzero() == 0
        assert error(weight, result, hessian) < 0.3

    @pytest.mark.parametrize("tokens", [0, 1, 8])
    def test_a_singular_hessian_is_damped(self, device, method, tokens):
        weight, hessian = layer(device=device, tokens=tokens)
        assert (solve(method, weight, hessian) - weight).norm() < 2 * weight.norm()

    def test_zeros_stay_zeros(self, method):
        assert solve(method, torch.zeros(48, 64), layer()[1]).count_nonzero() == 0

    def test_the_scales_of_weight_and_hessian_do_not_matter(self, method):
        weight, hessian = layer()
        assert_near(solve(method, weight * 2.0**-20, hessian * 2.0**80) * 2.0**20, solve(method, weight, hessian))

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_it_keeps_the_type_whatever_the_modes(self, device, method, dtype):
        weight, hessian = layer(device=device)
        weight = torch.nn.Parameter(weight.to(dtype).T.contiguous().T)
        expected = solve(method, weight, hessian)
        assert (expected.dtype, expected.requires_grad) == (dtype, False)
        if method != "double":  # whose product here would follow autocast
            with torch.inference_mode(), torch.autocast(device):
                assert_same(solve(method, weight, hessian.cpu()), expected)

    @pytest.mark.parametrize(
        ("spoil", "kind", "message"),
        [
            (lambda w, h: (w, h[1:, 1:]), ValueError, r"the hessian has shape \[63, 63\], but must be \[64, 64\]"),
            (lambda w, h: (w, h.numpy()), TypeError, "the hessian is a ndarray"),
            (lambda w, h: (w, h.long()), TypeError, "the hessian .* int64"),
            (lambda w, h: (w, h * torch.inf), ValueError, "the hessian is not finite"),
            (lambda w, h: (w, -h), ValueError, "the hessian is not positive semi-definite"),
            (lambda w, h: (w, h.triu()), ValueError, "the hessian is not symmetric"),
            (lambda w, h: (w * torch.nan, h), ValueError, "the weight is not finite"),
            (lambda w, h: (w.to("meta"), h), ValueError, "the weight is on the meta device"),
        ],
    )
    def test_it_refuses(self, method, spoil, kind, message):
        with pytest.raises(kind, match=f"^(prune|factorize): {message}"):
            solve(method, *spoil(*layer()))


def test_a_method_that_needs_a_hessian_says_so():
    with pytest.raises(ValueError, match=r"^prune: the method 'admm' needs hessian=x\.T @ x"):
        ns.prune(torch.ones(4, 4), "2:4", method="admm")


def test_a_result_that_overflows_its_type_is_refused():
    x = torch.randn(64, 1).expand(64, 4)
    with pytest.raises(ValueError, match=r"^prune: the result overflows float16"):
        ns.prune(torch.full((4, 4), 6e4, dtype=torch.float16), "2:4", method="admm", hessian=x.T @ x)
