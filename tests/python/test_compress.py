"""`compress` on plain torch models. test_compress_models.py has those of transformers."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import nullskip as ns
from front_end import assert_near, assert_same, runs_sparse
from nullskip._compress import Recipe, run
from nullskip._solvers import SOLVERS

WIDTH = 32


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).relu()))


def stack(device="cpu", depth=2):
    return nn.Sequential(*(Residual() for _ in range(depth))).to(device).eval()


def batches(count=8, tokens=64, seed=0):
    """Inputs that lie near a space of few dimensions, as a model's do."""
    basis = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(99))
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(count, tokens, 8, generator=random) @ basis
    return list(x + 0.1 * torch.randn(x.shape, generator=random))


def compressed(model, *args, **options):
    model = copy.deepcopy(model)
    return model, ns.compress(model, *args, **{"calibration": batches(), **options})


def distance(model, dense):
    """On inputs that were not calibrated on."""
    x = torch.cat(batches(seed=1)).to(next(dense.parameters()))
    with torch.no_grad():
        return float((model(x) - dense(x)).float().norm() / (dense(x) - x).float().norm())


def weights(model):
    return torch.cat([value.to_dense().flatten() for value in model.state_dict().values()])


@pytest.mark.parametrize(("pattern", "sparsity"), [("2:4", None), ("unstructured", 0.6), ("block:4", 0.5)])
def test_auto_is_nearest_and_magnitude_farthest(device, pattern, sparsity):
    dense = stack(device)
    results = [compressed(dense, pattern, sparsity, method=method) for method in ("auto", "admm", "magnitude")]
    auto, admm, magnitude = (distance(model, dense) for model, _ in results)
    assert auto < admm < magnitude
    model, report = results[0]
    assert [row.pattern for row in report] == [pattern] * 4
    assert model[1].up.weight.sparsity == pytest.approx(sparsity or 0.5, abs=1e-3)
    with torch.no_grad(), runs_sparse(4):
        model(torch.randn(3, WIDTH, device=device))


def test_a_double_beats_one_mask_of_as_many_non_zeros(device):
    dense = stack(device)
    for weight in (parameter.data for parameter in dense.parameters() if parameter.dim() == 2):
        weight.addmm_(weight[:, :4].clone(), weight[:4].clone(), alpha=20)  # noise alone has no factors
    double, report = compressed(dense, "double", 0.7)
    assert [row.pattern for row in report] == ["double"] * 4
    assert distance(double, dense) < distance(compressed(dense, "unstructured", 0.7)[0], dense)


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
def test_a_block_is_calibrated_on_the_compressed_ones_before_it(device, method):
    dense = stack(device)
    calibration = batches(tokens=256)  # so many that the solver's own damping holds
    model, report = compressed(dense, "2:4", method=method, calibration=calibration)
    with torch.no_grad():
        x = dense[1].norm(model[0](torch.cat(calibration).to(device)))
    weight = dense[1].up.weight.detach()
    expected = ns.prune(weight, "2:4", method=method, hessian=x.T @ x)
    assert_near(model[1].up.weight.to_dense(), expected)
    assert report.layers[2].error == pytest.approx(
        float((x @ (expected - weight).T).norm() / (x @ weight.T).norm()), 1e-3
    )
    assert f"{report.layers[2].error:.3f}" in str(report)


def test_auto_starts_from_the_nearer_of_two_solvers(monkeypatch):
    monkeypatch.setattr("nullskip._compress.solve.reconstruct", lambda _replay, start, *_: start)
    dense = stack(depth=1)
    expected = weights(compressed(dense, "2:4", method="sparsegpt")[0])
    monkeypatch.setitem(SOLVERS, "admm", lambda weight, _, target: target.project(weight))
    assert_same(weights(compressed(dense, "2:4")[0]), expected)


def test_magnitude_needs_no_calibration(device):
    dense = stack(device)
    model, report = compressed(dense, "2:4", method="magnitude", calibration=None)
    assert_same(model[0].up.weight.to_dense(), ns.prune(dense[0].up.weight, "2:4"))
    assert [row.error for row in report] == [None] * 4


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("2:4", {"dtype": torch.int8, "activations": torch.int8}),
        ("2:4", {"dtype": torch.float8_e4m3fn}),
        ("double", {"dtype": torch.int8}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_quantizes_in_the_same_pass(device, dtype, pattern, options):
    dense = stack(device).to(dtype)
    common = {"method": "admm", "calibration": [x.to(dtype) for x in batches()]}
    model, report = compressed(dense, pattern, 0.5, **common, **options)
    assert {(row.storage_dtype, row.activations) for row in report} == {(options["dtype"], options.get("activations"))}
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert distance(model, dense) < distance(compressed(dense, pattern, 0.5, **common)[0], dense) + 0.05


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("calls", [["0 1"], ["0", "1"]])
def test_the_error_and_the_next_block_see_the_quantizing_of_x(device, dtype, calls):
    dense = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2))).to(device)
    x = torch.randn(1024, 64, device=device)
    x[:, 0] *= 3000  # which leaves few codes for the other inputs
    dense[0][0].weight.data[:, 0] /= 3000
    model, rows = copy.deepcopy(dense), {}
    for blocks in calls:
        options = {"dtype": dtype, "activations": dtype, "filter": lambda name, _, blocks=blocks: name[0] in blocks}
        report = ns.compress(model, "2:4", method="wanda", calibration=x, **options)
        rows |= {row.name: row for row in report if row.error}
    with torch.no_grad():
        for index in range(2):
            layer, original = model[index][0], dense[index][0]
            error = (layer(x) - original(x)).norm() / (x @ original.weight.T).norm()
            assert rows[f"{index}.0.weight"].error == pytest.approx(float(error), rel=2e-3)
            x = model[index](x)


def test_a_seed_repeats_it_and_the_random_state_and_modes_stay(device):
    dense = stack(device).train()
    dense[0].up.requires_grad_(False)
    state = torch.get_rng_state()
    first = compressed(dense, "2:4")[0]
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in first.modules())
    assert [first[0].up.weight.requires_grad, first[0].down.weight.requires_grad] == [False, True]
    assert all(parameter.grad is None for parameter in first.parameters())
    again, calibration = copy.deepcopy(dense), batches()
    with torch.inference_mode(), torch.autocast(device):
        ns.compress(again, "2:4", calibration=iter(calibration))
    assert_same(weights(again), weights(first))
    assert not torch.equal(weights(compressed(dense, "2:4", seed=1)[0]), weights(first))
    assert_same(weights(pickle.loads(pickle.dumps(first))), weights(first))  # so no hook is left


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [(x,)], lambda x: [[x]], lambda x: [{"input": x}]])
def test_an_input_is_a_tensor_or_arguments_or_keywords(wrap):
    dense, x = stack(), batches()[0]
    expected = compressed(dense, "2:4", method="admm", calibration=[x])[0]
    assert_same(weights(compressed(dense, "2:4", method="admm", calibration=wrap(x))[0]), weights(expected))


def test_a_lone_layer_and_layers_outside_a_stack(device):
    lone, _ = compressed(nn.Linear(WIDTH, WIDTH).to(device), "2:4")
    assert lone.weight.pattern == "2:4"
    dense = nn.Sequential(nn.Linear(WIDTH, 40), nn.ReLU(inplace=True), nn.Linear(40, WIDTH), stack()).to(device)
    model, report = compressed(dense, "2:4")
    assert all(row.error < 0.5 for row in report)
    assert distance(model, dense) < distance(compressed(dense, "2:4", method="magnitude")[0], dense) / 2


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_attention_is_calibrated(device, batch_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 48, batch_first=batch_first)
    dense = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).to(device).eval()
    calibration = [x.view(8, 8, WIDTH) for x in batches()]
    model, report = compressed(dense, "2:4", calibration=calibration)
    assert [(row.pattern, row.error is not None) for row in report] == [("2:4", True)] * 8
    assert distance(model, dense) < distance(compressed(dense, "2:4", method="magnitude", calibration=None)[0], dense)


def test_a_weight_that_two_blocks_share_is_compressed_once():
    dense = stack(depth=3)
    dense[2].up.weight = dense[0].up.weight
    model, report = compressed(dense, "2:4")
    assert model[2].up.weight is model[0].up.weight
    assert [row.pattern for row in report] == ["2:4"] * 5
    assert distance(model, dense) < 0.3


def test_a_filter_a_mask_of_torch_and_an_earlier_pass_leave_layers_alone():
    model = stack()
    torch_prune.l1_unstructured(model[1].down, "weight", 0.5)
    ns.compress(model, "2:4", calibration=batches(), filter=lambda name, _: name == "0.up")
    first = model[0].up.weight
    report = ns.compress(model, "unstructured", 0.7, calibration=batches())
    assert [row.pattern for row in report] == ["2:4", "unstructured", "unstructured", None]
    assert model[0].up.weight is first
    assert "torch.nn.utils.prune" in report.layers[3].note


def test_a_plain_sequence_has_no_head(device):
    model = nn.Sequential(OrderedDict(body=nn.Linear(8, 8), head=nn.Linear(8, 8))).to(device)
    assert [row.pattern for row in ns.compress(model, "2:4", method="magnitude")] == ["2:4"] * 2


def test_a_layer_that_would_lose_every_block_stays_dense(device):
    model = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 2)).to(device)
    report = ns.compress(model, "block:64", 0.6, method="admm", calibration=torch.randn(256, 128))
    assert [row.pattern for row in report] == ["block:64", None]
    assert "would lose every block" in report.layers[1].note
    assert model[0].weight.sparsity == 0.5


class Overwriting(Residual):
    def forward(self, x):
        return x + self.down(self.up(x).sigmoid().mul_(2))


def test_a_block_that_cannot_run_backward_keeps_the_result_of_admm(device):
    dense = nn.Sequential(Overwriting(), Overwriting()).to(device)
    model, report = compressed(dense, "2:4")
    assert all("not reconstructed, since its block cannot run backward (one of the" in row.note for row in report)
    assert_same(weights(model), weights(compressed(dense, "2:4", method="admm")[0]))


def test_dead_inputs_few_tokens_and_unused_layers_are_reported(device):
    dense = stack(device)
    with torch.no_grad():
        dense[0].up.bias[:3] = -100
    dense[1].unused = nn.Linear(8, 8).to(device)
    model, report = compressed(dense, "2:4", calibration=batches(1, 40))
    assert "damped" not in report.layers[0].note
    assert "of its 48 inputs are dead and 40 calibration tokens are too few for 48 inputs" in report.layers[1].note
    plain, plain_report = compressed(dense, "2:4", method="magnitude")
    assert all("no calibration token reached it" in each.layers[4].note for each in (report, plain_report))
    assert report.layers[4].pattern is None
    assert_same(model[1].unused.weight, dense[1].unused.weight)
    assert_same(plain[1].unused.weight.to_dense(), ns.prune(dense[1].unused.weight, "2:4"))
    assert distance(model, dense) < distance(plain, dense)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.long, self.never = stack(), stack(), stack()

    def forward(self, x):
        return self.long(self.always(x)) if len(x) > 64 else self.always(x)


def test_a_branch_that_only_a_later_input_takes_is_calibrated(device):
    _, report = compressed(Branching().to(device), "2:4", calibration=batches(2) + batches(1, 128))
    assert [(row.pattern, row.error is not None) for row in report] == [("2:4", True)] * 8 + [(None, False)] * 4


def test_an_interrupted_run_is_undone_and_resumes_to_the_same_bits(device):
    model, recipe, kept = stack(device, depth=3), Recipe("2:4"), []
    expected, before, parameters = compressed(model, "2:4")[0], weights(model), list(model.parameters())

    def interrupt(_, label):
        if label == "2":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(model, recipe, batches(), keep=kept.extend, progress=interrupt)
    assert all(now is old for now, old in zip(model.parameters(), parameters, strict=True))
    assert_same(weights(model), before)

    later, shown = [], []
    finished = {result.name: result for result in kept}
    run(model, recipe, batches(), finished=finished, keep=later.extend, progress=lambda done, _: shown.append(done))
    assert [result.name for result in later] == ["2.up.weight", "2.down.weight"]
    assert_same(weights(model), weights(expected))
    assert shown == sorted(shown)
    assert shown[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"pattern": "auto"}, ValueError, "the pattern is 'auto'"),
        ({"pattern": "unstructured"}, ValueError, "the sparsity is None, but unstructured needs a fraction"),
        ({"method": "obs"}, ValueError, "the method is 'obs', but must be 'auto', 'magnitude'"),
        ({"pattern": "double", "sparsity": 0.5, "method": "wanda"}, ValueError, "the method .* 'auto' or 'admm'"),
        ({"activations": torch.int8}, ValueError, ".*activations"),
        ({"device": "meta"}, ValueError, "the device is 'meta', but must be cpu or cuda"),
        ({"seed": -1}, ValueError, "the seed is -1"),
        ({"seed": 0.5}, TypeError, "the seed is 0.5"),
        ({"calibration": None}, ValueError, "a Sequential cannot sample its own inputs"),
        ({"calibration": []}, ValueError, "the calibration is empty"),
        ({"calibration": 3}, TypeError, "the calibration is a int"),
        ({"calibration": ["a text"]}, TypeError, "the calibration holds a str, .* tokenize"),
        ({"calibration": [(torch.ones(WIDTH), torch.ones(1))]}, TypeError, "the calibration gives .* 2 .* labels"),
        ({"calibration": [torch.ones(WIDTH), torch.ones(WIDTH) / 0]}, ValueError, "input 1 .* is not finite"),
    ],
)
def test_it_refuses(options, kind, message):
    model = stack()
    with pytest.raises(kind, match=f"^compress: {message}"):
        ns.compress(model, **{"pattern": "2:4", "calibration": batches(), **options})
    assert not any(isinstance(parameter, ns.SparseWeight) for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "message"),
    [("1.up.weight", r"1\.up\.weight is not finite"), ("1.up.bias", r"the calibration reaches 1\.down\.weight with")],
)
def test_a_nan_in_a_later_block_is_named_and_undoes_the_earlier_ones(name, message):
    model = stack()
    before = weights(model[0])
    model.get_parameter(name).data[0] = torch.nan
    with pytest.raises(ValueError, match=f"^compress: {message}"):
        ns.compress(model, "2:4", calibration=batches())
    assert type(model[0].up.weight) is nn.Parameter
    assert_same(weights(model[0]), before)
