import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import nullskip as ns
from front_end import GRAD_MODES, assert_near, assert_same, mlp, prune_model, runs_sparse, sparse_and_dense
from model_cases import FORMATS, INT8, assert_close, converted, runs
from nullskip import _sparsify


def notes(report):
    return {row.name: row.note for row in report}


def patterns(report):
    return [row.pattern for row in report]


def mask_2_4(module):
    prune.custom_from_mask(module, "weight", ns.prune(module.weight, "2:4") != 0)


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("conversion_mode", GRAD_MODES)
def test_a_model_converts_in_place_and_keeps_its_results(device, conversion_mode, mode):
    model = prune_model(mlp(device))
    model[2].requires_grad_(False)
    dense, x = copy.deepcopy(model), torch.randn(2, 3, 32, device=device)
    with conversion_mode():
        ns.sparsify(model)
    with mode(), runs_sparse(2):
        assert_near(model(x), dense(x))
    assert list(model.state_dict()) == list(dense.state_dict())
    assert [parameter.requires_grad for parameter in model.parameters()] == [True, True, False]


def test_a_model_that_was_made_under_inference_mode_converts(device):
    with torch.inference_mode():
        model, dense = sparse_and_dense(mlp(device))
        with runs_sparse(2):
            assert_near(model(x := torch.randn(32, device=device)), dense(x))


def test_the_report_warns_about_bfloat16_on_a_cpu():
    (plain,), (warned,) = (
        ns.sparsify(prune_model(nn.Linear(384, 384, dtype=t))) for t in (torch.float32, torch.bfloat16)
    )
    assert "bfloat16" not in plain.note
    assert "dense is faster" in warned.note or "not tuned" in warned.note


@pytest.mark.parametrize(("pattern", "warned"), [("block:2", True), ("block:16", False)])
def test_the_report_expects_only_low_blocks_to_lose_on_a_cpu(pattern, warned):
    layer = nn.Linear(384, 384)
    layer.weight.data = ns.prune(layer.weight, pattern, 0.5)
    (row,) = ns.sparsify(layer, pattern)
    assert ("slower than dense" in row.note) == (warned or ns.backends()["cpu"].version == "portable")


@pytest.mark.parametrize(
    ("pattern", "sparsity", "warned"),
    [("block:16", 0.5, True), ("block:16", 0.8, False), ("block:32x64", 0.32, True), ("block:64", 0.32, False)],
)
def test_small_blocks_need_more_sparsity_on_hopper(cuda, pattern, sparsity, warned):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this GPU has no tuned kernel")
    layer = nn.Linear(1024, 1024, device=cuda, dtype=torch.bfloat16)
    layer.weight.data = ns.prune(layer.weight, pattern, sparsity)
    (row,) = ns.sparsify(layer, pattern)
    assert row.pattern == pattern
    assert ("dense is faster" in row.note) == warned


def test_the_report_has_a_row_for_each_layer(device):
    model = prune_model(nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64)).to(device, torch.float16))
    model.add_module("head\x1b[2J", nn.Linear(64, 10))
    report = ns.sparsify(model)
    first = report.layers[0]
    assert (first.name, first.shape, first.dense_nbytes, first.nbytes) == ("0.weight", (128, 64), 16384, 9216)
    assert patterns(report) == ["2:4", "2:4", None]
    if torch.device(device).type == "cpu":
        assert "dense" in first.note, "a layer this small is not expected to win"
    lines = str(report).splitlines()
    assert lines[1].split()[:4] == ["0.weight", "128x64", "2:4", "9,216"]
    assert lines[3].startswith(r"head\x1b[2J.weight")
    assert lines[4].startswith("2 of 3 layers are packed")


def test_a_large_layer_on_a_tuned_kernel_has_no_warning(device):
    model = prune_model(nn.Linear(4096, 4096, device=device, dtype=torch.float16))
    note = ns.sparsify(model).layers[0].note
    kernel = ns.explain(torch.ones(4096, device=device, dtype=torch.float16), model.weight).kernel
    assert (note == "") == kernel.startswith(("semi.avx", "semi.sm90"))


def test_layers_that_do_not_fit_stay_dense_with_a_reason(device):
    names = ["pruned", "unpruned", "unstructured", "float64", "meta", "too large for float16"]
    model = nn.ModuleDict({name: prune_model(nn.Linear(8, 8, device=device)) for name in names})
    model.update({"narrow": nn.Linear(2, 8, device=device), "lazy": nn.LazyLinear(8)})
    model["unpruned"].weight.data.fill_(1)
    model["unstructured"].weight.data[3, :4] = 1
    model["float64"].double()
    model["meta"].to("meta")
    model["too large for float16"].weight.data.mul_(1e9)
    report = ns.sparsify(model, "2:4", dtype=torch.float16)
    assert patterns(report) == ["2:4"] + [None] * 7
    assert model["pruned"].weight.storage_dtype == torch.float16
    reasons = ["only 0% sparse", "row 3, columns 0-3", "float64", "on meta", "overflows", "0% sparse", "Uninitialized"]
    for row, reason in zip(report.layers[1:], reasons, strict=True):
        assert reason in row.note


def test_a_new_adapter_stays_dense_and_learns():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(prune_model(nn.Sequential(nn.Linear(64, 128))), peft.LoraConfig(target_modules=["0"]))
    base, _, zeros = ns.sparsify(model)
    assert (base.pattern, zeros.pattern) == ("2:4", None)
    assert "all zeros" in zeros.note
    model(torch.randn(8, 64)).sum().backward()
    assert model.get_parameter(zeros.name).grad.any()


def mixed_model(device):
    """Layers in blocks of two sizes, in 2:4, and with too few empty blocks."""
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(4)])
    prunings = [("block:16", 11 / 16), ("block:16x32", 5 / 8), ("2:4", 0.5), ("block:16", 0.25)]
    for layer, pruning in zip(model, prunings, strict=True):
        layer.weight.data = ns.prune(layer.weight, *pruning)
    return model.to(device)


@pytest.mark.parametrize(
    ("options", "expected", "reason"),
    [
        ({}, ["block:16", "block:16x32", "2:4", None], ""),
        ({"pattern": "block"}, ["block:16", "block:16x32", None, None], "do not form blocks"),
        ({"pattern": "block:16"}, ["block:16", "block:16", None, None], "only 0% of its blocks are empty"),
        ({"pattern": "block:8x7"}, ["block:8x7", "block:8x7", None, None], "of its blocks are empty"),
        ({"pattern": "unstructured"}, ["unstructured"] * 3 + [None], ""),
        ({"dtype": torch.int8}, ["block:16", "block:16x32", "2:4", None], ""),
        ({"dtype": torch.float8_e4m3fn}, ["block:16", "block:16x32", "2:4", None], ""),
    ],
)
def test_each_layer_gets_the_pattern_that_it_fits(device, options, expected, reason):
    model, x = mixed_model(device), torch.randn(3, 64, device=device)
    dense, report = copy.deepcopy(model), ns.sparsify(model, **options)
    assert patterns(report) == expected
    assert reason in report.layers[2].note
    assert "only 25% sparse" in report.layers[3].note
    with runs(*[None for pattern in expected if pattern]):
        y = model(x)
    assert_close(y, dense(x), INT8 if "dtype" in options else "blocks")


@pytest.mark.parametrize(
    ("form", "cells"),
    [
        ("2:4", "float32 relu"),
        ("blocks", "float32 relu"),
        ("int8 weights", "int8 relu"),
        (INT8, "int8, int8 x relu, next layer"),
    ],
)
def test_the_report_shows_the_types_and_what_is_fused(form, cells):
    model, _ = converted(mlp(), form, filter=lambda *_: False)
    pattern, types = FORMATS[form]
    report = ns.sparsify(model, **types)
    row = report.layers[0]
    assert (row.storage_dtype, row.activations) == (types.get("dtype", torch.float32), types.get("activations"))
    assert " ".join(str(report).splitlines()[1].split()).startswith(f"0.weight 48x32 {pattern} {row.nbytes:,} {cells}")
    assert row.nbytes == model[0].weight.nbytes < row.dense_nbytes


def scattered(out_features, in_features, sparsity, **options):
    layer = nn.Linear(in_features, out_features, **options)
    layer.weight.data = ns.prune(layer.weight, "unstructured", sparsity)
    return layer


@pytest.mark.parametrize("pattern", ["auto", "unstructured"])
@pytest.mark.parametrize("storage", [None, torch.int8, torch.float8_e4m3fn], ids=str)
def test_unstructured_layers_convert(device, pattern, storage):
    layers = scattered(96, 256, 0.7), nn.SiLU(), nn.Linear(96, 128)
    prune.l1_unstructured(layers[-1], "weight", 0.8)
    model, x = nn.Sequential(*layers).to(device, torch.float16), torch.randn(3, 256, device=device).half()
    with torch.no_grad():
        expected = model(x)
    report = ns.sparsify(model, pattern, dtype=storage)
    assert [(row.pattern, row.storage_dtype) for row in report] == [("unstructured", storage or x.dtype)] * 2
    with torch.no_grad(), runs("silu", None):
        y = model(x)
    assert_close(y, expected, INT8 if storage else "unstructured")


def test_int8_activations_leave_an_unstructured_layer_dense():
    (row,) = ns.sparsify(scattered(64, 64, 0.7), dtype=torch.int8, activations=torch.int8)
    assert row.pattern is None
    assert "blocks" in row.note


def test_auto_packs_no_layer_that_would_grow(device):
    """Each row ends in a padded step, and those are most of a narrow layer."""
    model = scattered(64, 12, 0.35, device=device, dtype=torch.float16)
    (row,) = ns.sparsify(model)
    assert (row.pattern, type(model.weight)) == (None, nn.Parameter)
    assert "saves nothing" in row.note
    (row,) = ns.sparsify(model, "unstructured")
    assert row.nbytes > row.dense_nbytes
    assert "dense" in row.note


@pytest.mark.parametrize(
    ("sparsity", "on_gpu", "on_cpu"),
    [(0.31, "too few bytes", "too few bytes"), (0.5, "many tokens", "many tokens"), (0.995, "slower", "")],
)
def test_the_report_tells_where_an_unstructured_layer_may_lose(device, sparsity, on_gpu, on_cpu):
    size = 2048 if device == "cuda" else 400
    (row,) = ns.sparsify(scattered(size, size, sparsity, device=device, dtype=torch.float16), "unstructured")
    untuned = ns.backends()["cpu"].version == "portable"
    expected = on_gpu if device == "cuda" else "not tuned" if untuned else on_cpu
    assert expected in row.note if expected else row.note == ""


def test_double_weights_are_counted_and_fused(device):
    """They have one factor in common, which does not make them one weight."""
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).to(device), torch.randn(3, 64)
    b, *others = (ns.pack(scattered(64, 64, 0.7, device=device).weight) for _ in range(3))
    for layer, a in zip(model[::2], others, strict=True):
        layer.weight = nn.Parameter(ns.pack((a, b)))
    expected = model(x := x.to(device))
    report = ns.sparsify(model)
    assert [(row.pattern, row.fused) for row in report] == [("double", "relu"), ("double", "")]
    assert [row.nbytes for row in report] == [layer.weight.nbytes for layer in model[::2]]
    assert all("dense" in row.note and "shared" not in row.note for row in report)
    with runs("relu", None):
        assert_near(model(x), expected)


def test_the_filter_picks_modules():
    model = prune_model(mlp())
    report = ns.sparsify(model, filter=lambda name, module: name == "2" and module is model[2])
    assert patterns(report) == [None, "2:4"]
    assert notes(report)["0.weight"] == "the filter excludes it"


def test_a_second_call_changes_nothing():
    model, _ = sparse_and_dense(nn.MultiheadAttention(8, 2))
    before = [id(parameter) for parameter in model.parameters()]
    report = ns.sparsify(model)
    assert patterns(report) == ["2:4", "2:4"]
    assert all(row.note.startswith("it is packed already") for row in report)
    assert [id(parameter) for parameter in model.parameters()] == before
    assert len(model._forward_pre_hooks) == len(model._forward_hooks) == 1


TIES = {"one parameter": lambda weight: weight, "one memory": lambda weight: nn.Parameter(weight.detach())}


@pytest.mark.parametrize("tie", TIES.values(), ids=TIES)
def test_shared_weights_stay_shared(device, tie):
    first, second = prune_model(nn.Linear(8, 8, device=device)), nn.Linear(8, 8, device=device)
    second.weight = tie(first.weight)
    model = nn.Sequential(first, second, first)
    report = ns.sparsify(model)
    assert patterns(report) == ["2:4"]
    assert "shared with 1.weight" in report.layers[0].note
    assert model.half()[0].weight is model[1].weight


@pytest.mark.parametrize("tie", TIES.values(), ids=TIES)
def test_a_tied_head_stays_dense(device, tie):
    model = nn.ModuleDict({"embedding": nn.Embedding(8, 8), "head": prune_model(nn.Linear(8, 8))}).to(device)
    model.embedding.weight = tie(model.head.weight)
    assert notes(ns.sparsify(model)) == {"head.weight": "it is tied to embedding.weight, which must stay dense"}
    assert model.head.weight.data_ptr() == model.embedding.weight.data_ptr() != 0


@pytest.mark.parametrize("how", ["filtered", "transposed"])
def test_a_weight_stays_dense_unless_all_its_layers_can_share_the_packed_one(how):
    model = prune_model(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    model[1].weight = model[0].weight if how == "filtered" else nn.Parameter(model[0].weight.detach().t())
    report = ns.sparsify(model, filter=lambda name, _: how != "filtered" or name == "0")
    assert notes(report) == {"0.weight": "it is tied to 1.weight, which must stay dense"}


def test_a_mask_from_torch_prune_is_made_permanent(device):
    model, x = mlp(device), torch.randn(3, 32, device=device)
    mask_2_4(model[0])
    prune.l1_unstructured(model[0], "bias", 0.5)
    prune.l1_unstructured(model[2], "weight", 0.2)
    model[0].weight_orig.data.mul_(2)  # as a last training step does, which leaves `weight` stale
    expected = model[2](F.linear(x, model[0].weight_orig * model[0].weight_mask, model[0].bias).relu())
    report = ns.sparsify(model)
    assert "mask is made permanent" in notes(report)["0.weight"]
    assert set(model.state_dict()) == {"0.weight", "0.bias_orig", "0.bias_mask", "2.weight_orig", "2.weight_mask"}
    with runs_sparse(1):
        assert_near(model(x), expected)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("wrap", "reason"), [(parametrizations.spectral_norm, "parametrized"), (nn.utils.weight_norm, "no parameter")]
)
def test_a_computed_weight_is_left_untouched(wrap, reason):
    model = wrap(prune_model(nn.Linear(8, 8)))
    state = copy.deepcopy(model.state_dict())
    assert reason in notes(ns.sparsify(model))["weight"]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


class Renamed(nn.Linear):
    pass


class Spelled(nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x @ self.weight.T + self.bias


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 2, self.bias)


def test_subclasses_convert_if_their_forward_can_take_it(device):
    model = prune_model(nn.Sequential(Renamed(8, 8), Spelled(8, 8), Scaled(8, 8)).to(device))
    dense, x = copy.deepcopy(model), torch.randn(3, 8, device=device)
    report = ns.sparsify(model)
    assert patterns(report) == ["2:4", "2:4", None]
    assert "Scaled.forward failed a dry run with a packed weight (aten.mul" in notes(report)["2.weight"]
    assert not hasattr(model[1], "calls")
    with runs_sparse(2):
        assert_near(model(x), dense(x))


@pytest.fixture
def before_packing(monkeypatch):
    """Installs a function that runs whenever sparsify is about to pack a weight."""
    pack = _sparsify.pack_checked

    def install(function):
        monkeypatch.setattr(_sparsify, "pack_checked", lambda *arguments: (function(arguments[0]), pack(*arguments))[1])

    return install


def test_each_dense_weight_is_freed_before_the_next_is_packed(before_packing):
    model = prune_model(nn.Sequential(*[nn.Linear(8, 8) for _ in range(4)]))
    storages, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []
    before_packing(lambda _: alive.append(sum(storage() is not None for storage in storages)))
    gc.disable()
    try:
        ns.sparsify(model)
    finally:
        gc.enable()
    assert alive == [4, 3, 2, 1]
    assert all(storage() is None for storage in storages)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize(
    ("dtype", "storage"), [(torch.float32, None), (torch.float32, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_a_failure_leaves_the_model_as_it_was(device, before_packing, failure, dtype, storage):
    from transformers.pytorch_utils import Conv1D

    layers = [nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), Conv1D(16, 8), nn.Linear(16, 4)]
    model = prune_model(nn.Sequential(*layers).to(device, dtype))
    model[1].weight = model[0].weight
    model[3].reset_parameters()
    mask_2_4(model[3])
    model[4].requires_grad_(False)
    held, gradient = model[2].weight, torch.ones_like(model[0].weight)
    model[0].weight.grad = gradient
    x = torch.randn(3, 8, device=device, dtype=dtype)
    with torch.no_grad():
        state, expected = copy.deepcopy(model.state_dict()), model(x)

    def fail_at_the_last(matrix):
        if matrix.shape == (4, 16):
            assert all(isinstance(layer.weight, ns.SparseWeight) for layer in model[:5])
            raise failure

    before_packing(fail_at_the_last)
    with pytest.raises(failure):
        ns.sparsify(model, dtype=storage)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[0].weight is model[1].weight
    assert model[0].weight.grad is gradient
    assert model[2].weight is held
    assert prune.is_pruned(model[3])
    assert not model[4].weight.requires_grad
    assert_same(model(x).detach(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("storage", [None, torch.int8])
@pytest.mark.parametrize("pattern", ["auto", "unstructured"])
def test_a_failure_gives_any_pattern_its_exact_values_back(device, before_packing, pattern, dtype, storage):
    model = mixed_model(device).to(dtype)
    state = copy.deepcopy(model.state_dict())

    def fail_at_the_third(_):
        if isinstance(model[1].weight, ns.SparseWeight):
            raise KeyboardInterrupt

    before_packing(fail_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        ns.sparsify(model, pattern, dtype=storage)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": torch.ones(4, 4)}, TypeError, "sparsify: the model is a Tensor"),
        ({"pattern": "double"}, ValueError, "sparsify: the pattern is 'double'"),
        ({"pattern": "block:0"}, ValueError, "sparsify: the pattern is 'block:0'"),
        ({"pattern": "2:4", "dtype": torch.uint8}, TypeError, "sparsify: dtype is uint8"),
        ({"dtype": torch.int8, "activations": torch.float16}, TypeError, "sparsify: activations is float16"),
        ({"activations": torch.int8}, ValueError, "sparsify: activations="),
        ({"filter": "0"}, TypeError, "sparsify: the filter is '0'"),
        ({"filter": lambda name, _: 1 / (2 - int(name))}, ZeroDivisionError, "division"),
    ],
)
def test_a_refusal_comes_before_any_change(arguments, error, message):
    model = prune_model(mlp())
    before = list(model.parameters())
    with pytest.raises(error, match=message):
        ns.sparsify(**{"model": model, **arguments})
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
