import json
import sys
from functools import partial

import pytest
import torch

import nullskip as ns
from nullskip.bench import _timing, _tuner, _vit
from nullskip.cli import main

torchvision = pytest.importorskip("torchvision")


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Makes every model a small one, and lists those that were built."""
    built = []

    def small(name, weights):
        sizes = {"image_size": 32, "patch_size": 8, "num_layers": 3, "num_heads": 2, "hidden_dim": 128, "mlp_dim": 512}
        built.append(torchvision.models.VisionTransformer(**sizes))
        return built[-1]

    monkeypatch.setattr(torchvision.models, "get_model", small)
    monkeypatch.setattr(_timing, "SETTLING_S", 0)
    monkeypatch.setattr(_timing, "SUSTAINED_S", 0)
    return built


def bench(capsys, arguments="--no-compile", device="cpu"):
    status = main(["bench", "vit", "--json", "-b", "3", "--device", device, *arguments.split()])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "pattern", "sparsity", "storage"),
    [
        ("", "block:64", 0.8, torch.bfloat16),
        ("--sparsity bsr --sparsity-linear 0.5 --sp-linear-tile-size 64 --bsr 32", "block:32", 0.5, torch.bfloat16),
        ("--sp-linear-tile-size 32 --quantization", "block:32", 0.8, torch.int8),
        ("--sparsity semi_structured", "2:4", 0.5, torch.bfloat16),
        ("--sparsity semi_structured --quantization", "2:4", 0.5, torch.int8),
    ],
)
def test_only_the_mlps_are_sparse(capsys, models, device, arguments, pattern, sparsity, storage):
    status, report = bench(capsys, f"--no-compile {arguments}", device)
    dense, pruned, ours = report["results"]
    assert [row["problem"] for row in report["results"]] == [None] * 3
    assert (status, report["pattern"], report["sparsity"]) == (0, pattern, sparsity)
    assert ours["speedup"] == pytest.approx(dense["ms"] / ours["ms"])
    assert ours["images_per_s"] == pytest.approx(3000 / ours["ms"])
    assert ours["weight_bytes"] < pruned["weight_bytes"] == dense["weight_bytes"]
    assert (ours["peak_bytes"] is not None) == (device == "cuda")
    assert ours["mlp_error"] > 0

    (model,) = models
    packed = {name: weight for name, weight in model.named_parameters() if isinstance(weight, ns.SparseWeight)}
    assert set(packed) == {f"encoder.layers.encoder_layer_{i}.mlp.{j}.weight" for i in range(3) for j in (0, 3)}
    for weight in packed.values():
        assert (weight.pattern, weight.storage_dtype) == (pattern, storage)
        assert weight.activations == (torch.int8 if storage == torch.int8 else None)
        assert float(weight.to_dense().eq(0).float().mean()) == pytest.approx(sparsity, abs=0.02)


def test_projections_become_2_4(capsys, models, device):
    status, report = bench(capsys, "--no-compile --projections", device)
    assert (status, report["projections"]) == (0, True)
    for layer in models[0].encoder.layers:
        weights = layer.self_attention.in_proj_weight, layer.self_attention.out_proj.weight, layer.mlp[0].weight
        assert [weight.pattern for weight in weights] == ["2:4", "2:4", "block:64"]


@pytest.mark.parametrize("arguments", ["", "--quantization", "--projections"])
def test_each_contender_compiles_one_graph_for_all_layers(capsys, monkeypatch, arguments):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    status, report = bench(capsys, arguments)
    assert (status, report["compiled"]) == (0, True)
    assert len(graphs) == 2


def test_the_packed_model_is_tuned_for_its_tokens(capsys, monkeypatch, device):
    calls, tune = [], _tuner.tune
    monkeypatch.setattr(_tuner, "tune", lambda model, tokens: calls.append(tokens) or tune(model, tokens))
    status, report = bench(capsys, "--no-compile --tune-kernel-params", device)
    assert (status, report["tuned_kernel_params"], calls) == (0, True, [[3 * 17]])


def drop_bias(mlp):
    mlp[0].bias.zero_()


def swap_activation(mlp):
    mlp[1] = torch.nn.ReLU()


def spoil_last_token(mlp):
    mlp.register_forward_hook(lambda _module, _x, y: y[-1, -1].fill_(torch.nan).new_tensor(1) * y)


@pytest.mark.parametrize("damage", [drop_bias, swap_activation, spoil_last_token])
@pytest.mark.parametrize("arguments", ["", "--quantization"])
def test_one_wrong_mlp_fails_the_run_and_is_not_timed(capsys, monkeypatch, damage, arguments):
    sparsify = ns.sparsify

    def damaging(model, *options, **more):
        damage(model.encoder.layers[1].mlp)
        return sparsify(model, *options, **more)

    monkeypatch.setattr(ns, "sparsify", damaging)
    status, report = bench(capsys, f"--no-compile {arguments}")
    assert (status, report["ok"]) == (1, False)
    assert [bool(row["ms"]) for row in report["results"]] == [True, True, False]
    assert report["results"][2]["problem"].startswith("wrong result: in MLP 1")


def test_an_mlp_that_is_wrong_only_inside_the_model_fails_the_run(capsys, monkeypatch):
    check = _vit._Trial._check_mlps

    def damaging(trial):
        error = check(trial)
        drop = trial.model.encoder.layers[1].mlp.register_forward_hook
        drop(lambda _module, _x, y: y * 0)
        return error

    monkeypatch.setattr(_vit._Trial, "_check_mlps", damaging)
    status, report = bench(capsys)
    assert status == 1
    assert report["results"][2]["problem"].startswith("wrong result: in the encoder's output")


def test_a_model_that_cannot_be_made_is_reported(capsys, monkeypatch):
    def build(name, device):
        raise torch.OutOfMemoryError("out of memory")

    pytest.importorskip("rich")
    monkeypatch.setattr(_vit, "build", build)
    assert main(["bench", "vit"]) == 1
    assert "dense: did not run: out of memory" in capsys.readouterr().out


def test_the_table(capsys):
    pytest.importorskip("rich")
    assert main(["bench", "vit", "--no-compile", "--device", "cpu", "--quantization"]) == 0
    out = capsys.readouterr().out
    for text in ("80% sparse as block:64 in int8", "ms a batch", "images a second", "1.00×", "worst token"):
        assert text in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sparsity semi_structured --bsr 64", "--bsr is for blocks"),
        ("--sparsity semi_structured --sp-linear-tile-size 64", "--sp-linear-tile-size is for blocks"),
        ("--sparsity semi_structured --sparsity-linear 0.8", "semi_structured is 0.5"),
        ("--sp-linear-tile-size 32 --bsr 64", "must be a multiple of --bsr"),
        ("--sp-linear-tile-size 64 --bsr", "which is 256"),
        ("--sparsity-linear 0", "layers stay dense"),
    ],
)
def test_contradictions_are_refused_before_a_model_is_built(capsys, models, arguments, message):
    assert main(["bench", "vit", "--json", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not models


def test_it_says_when_torchvision_is_missing(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert main(["bench", "vit", "--json"]) == 2
    assert "pip install 'nullskip[bench]'" in capsys.readouterr().err
