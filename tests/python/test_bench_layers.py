import csv
import json
import statistics
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

import nullskip as ns
from checkpoint_cases import WEIGHTS, sample, save_sparsified_linear
from nullskip.bench import _layers, _layers_command, _sources, _timing
from nullskip.bench._weights import RandomWeights, double_densities
from nullskip.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (invariant checks|.* tensor support is in beta)")

SHAPES = [(128, 128), (192, 128), (128, 192)]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(_layers_command, "SHAPES", {"cpu": SHAPES, "cuda": SHAPES})
    for name, value in {"MOST_COPIES": 2, "MOST_ROUNDS": 1, "SHORTEST_SAMPLE_S": 0, "REST_S": 0}.items():
        monkeypatch.setattr(_timing, name, value)


def bench(capsys, *arguments, device="cpu", status=0):
    found = main(["bench", "layers", *map(str, arguments), "--json", "--device", device])
    report = json.loads(capsys.readouterr().out)
    assert (found, report["ok"]) == (status, status == 0), report["failures"]
    return report


def patterns(report):
    return {row["name"]: row["pattern"] for row in report["results"]}


def pruned(rows=32, columns=48):
    return torch.randn(rows, columns) * (torch.rand(rows, columns) < 0.35)


def test_random_layers(capsys, device):
    report = bench(capsys, "--sparsity", 0.7, "--tokens", 1, 130, device=device)
    assert len(report["results"]) == 12
    for row in report["results"]:
        long_double = row["pattern"] == "double" and row["tokens"] == 130
        assert set(row["speedups"]) == {"dense", _layers.CSR_NAMES[device], *["two dense"] * long_double}, row
        assert row["density"] == pytest.approx(0.3, abs=0.015)
        assert row["share_of_dense_bytes"] == row["bytes"] / (row["out"] * row["in"] * {"cpu": 4, "cuda": 2}[device])
        assert {entry["copies"] for entry in row["contenders"] if entry["us"]} == {2 if row["tokens"] == 1 else 1}
        assert (row["read_floor_share"] is not None) == (device == "cuda" and row["tokens"] == 1)
    assert len({row["us"]["dense"] for row in report["results"]}) <= 6  # once for each shape and token count

    speedups = [row["speedups"]["dense"] for row in report["results"][:3]]
    assert report["geometric_means"][0]["speedups"]["dense"] == pytest.approx(statistics.geometric_mean(speedups))
    assert report["plain_means"][0]["speedups"]["dense"] == pytest.approx(statistics.fmean(speedups))
    assert report["plain_means"][0]["group"] == "unstructured 70%, 1 token"


def test_storage_types(capsys, device):
    names = ["bfloat16", "int8", "float8_e4m3fn"]
    report = bench(capsys, "--shape", "64x128", "--sparsity", 0.5, "--no-cusparse", "--dtype", *names, device=device)
    assert sorted(row["dtype"] for row in report["results"]) == sorted(names * 2)
    assert {peer for row in report["results"] for peer in row["speedups"]} == {"dense"}


def test_semi_and_blocks_in_8_bits(capsys, device):
    arguments = "--shape 128x256 --pattern 2:4 block:32x32 --sparsity 0.75 --dtype int8 float8_e4m3fn --no-cusparse"
    rows = bench(capsys, *arguments.split(), device=device)["results"]
    assert [(row["pattern"], row["sparsity"], row["dtype"]) for row in rows] == [
        (*weight, dtype) for weight in (("2:4", 0.5), ("block:32", 0.75)) for dtype in ("int8", "float8_e4m3fn")
    ]


def test_stored_layers_in_8_bits_and_in_a_pattern_that_some_do_not_fit(capsys, tmp_path):
    torch.save({"semi": ns.prune(torch.randn(64, 64), "2:4"), "loose": pruned()}, tmp_path / "model.pt")
    assert patterns(bench(capsys, tmp_path, "--dtype", "int8")) == {
        "model.pt:semi": "2:4",
        "model.pt:loose": "unstructured",
    }
    report = bench(capsys, tmp_path, "--dtype", "float8_e4m3fn", "--pattern", "2:4")
    assert (patterns(report), list(report["skipped"])) == ({"model.pt:semi": "2:4"}, ["model.pt:loose as 2:4"])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((100, 100), (0.34, 0.16)), ((200, 100), (0.375, 0.25)), ((100, 200), (0.25, 0.375))],
)
def test_the_square_factor_has_the_published_density(shape, expected):
    assert double_densities(*shape, 0.5) == pytest.approx(expected)
    assert min(double_densities(*shape, 0.99)) > 0


def test_a_skewed_mask(capsys, device):
    lengths = RandomWeights(torch.float32, torch.device(device)).skewed(400, 500, 20_000).count_nonzero(1)
    assert (int(lengths.sum()), int(lengths.max())) == (20_000, pytest.approx(5 * 50, abs=2))
    assert 200 <= lengths.eq(0).sum() <= 205
    assert 80 < lengths[:200].eq(0).sum() < 120

    arguments = "--skew --shape 128x128 --pattern unstructured --sparsity 0.5 0.9 --no-cusparse"
    _, even, skewed = bench(capsys, *arguments.split(), device=device)["results"]
    assert (skewed["skewed"], skewed["density"]) == (True, pytest.approx(even["density"], rel=0.002))
    assert set(skewed["speedups"]) == {"even mask", "dense"}


def test_a_wrong_result_fails_the_run(capsys, monkeypatch):
    linear = ns.linear
    monkeypatch.setattr(ns, "linear", lambda x, w: linear(x, w) * 1.01)
    report = bench(capsys, "--shape", "64x64", "--sparsity", 0.5, status=1)
    assert len(report["failures"]) == 2
    assert not any("nullskip" in row["us"] for row in report["results"])


def test_a_state_dict(capsys, tmp_path, device):
    masked = prune.l1_unstructured(nn.Linear(48, 32), "weight", 0.75)
    state = masked.state_dict() | {
        "semi": ns.pack(ns.prune(torch.randn(64, 64), "2:4")),
        "double": ns.pack((pruned(32, 16), pruned(16, 48)), dtype=torch.int8).t(),
        "csr": pruned().to_sparse_csr(),
        "head": torch.randn(8, 8),
        "ids": torch.zeros(1, 8, dtype=torch.int64),
    }
    torch.save({"model": state, "epoch": 3}, tmp_path / "model.pt")
    report = bench(capsys, tmp_path / "model.pt", device=device)
    assert {row["name"]: (row["pattern"], row["out"], row["dtype"] == "int8") for row in report["results"]} == {
        "model.weight": ("unstructured", 32, False),
        "model.csr": ("unstructured", 32, False),
        "model.semi": ("2:4", 64, False),
        "model.double": ("double", 32, True),
    }
    assert report["results"][0]["density"] == 0.25
    assert list(report["skipped"]) == ["model.head", "model.ids"]


def test_values_that_float16_cannot_hold_keep_their_mask(capsys, tmp_path, device):
    odd = [[1e12, 1, -2, 1e-30], [torch.nan, torch.inf, 1, 1], [1e-6, 2e-6, -3e-7, 1e-9]]
    torch.save({str(index): torch.tensor(values).diag() for index, values in enumerate(odd)}, tmp_path / "model.pt")
    report = bench(capsys, tmp_path, "--dtype", "float16", "--no-cusparse", device=device)
    assert [row["density"] for row in report["results"]] == [0.25] * 3


def test_hidden_files_are_passed_over(capsys, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "w.smtx").write_text("2, 4, 2\n0 2 2\n0 3\n")
    for name in ("._model.safetensors", "inner/._w.smtx"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert list(patterns(bench(capsys, tmp_path))) == ["inner/w.smtx"]


def test_safetensors_plain_and_sharded(capsys, tmp_path):
    save_file(
        {"q": ns.prune(torch.randn(32, 32), "2:4").bfloat16(), "bias": torch.zeros(32)}, tmp_path / "1.safetensors"
    )
    assert patterns(bench(capsys, tmp_path)) == {"q": "2:4"}
    save_file({"k": pruned()}, tmp_path / "2.safetensors")
    index = {"weight_map": {"q": "1.safetensors", "bias": "1.safetensors", "k": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert patterns(bench(capsys, tmp_path, "--pattern", "unstructured")) == dict.fromkeys("qk", "unstructured")


def test_a_folder_of_matrices_goes_on_past_a_damaged_one(capsys, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "good.SMTX").write_text("2, 4, 2\n0 2 2\n0 3\n")
    (tmp_path / "bad.smtx").write_text("2, 4, 2\n0 2 2\n0 4\n")
    (tmp_path / "huge.smtx").write_text("2000, 1000000, 0\n" + "0 " * 2001)
    (tmp_path / "README").write_text("no matrix")
    report = bench(capsys, tmp_path, status=1)
    assert patterns(report) == {"inner/good.SMTX": "unstructured"}
    assert "column index 4" in report["failures"][0]
    assert "too large" in report["skipped"]["huge.smtx"]


def test_both_layouts_of_double_sparse_kernel(capsys, tmp_path):
    a, b = pruned(32, 16).half(), pruned(16, 48).half()
    b[-2:] = 0
    save_sparsified_linear(tmp_path / "0" / "mlp.up_proj", a, b)
    (tmp_path / "0" / "old").mkdir()
    for name, factor in (("a", a), ("b", b)):
        torch.save(factor.to_sparse_csr(), tmp_path / "0" / "old" / name)

    assert patterns(bench(capsys, tmp_path)) == {"0.mlp.up_proj.weight": "double", "0.old.weight": "double"}
    for source in _sources.find(tmp_path):
        assert [factor.matrix.tolist() for factor in source.load()] == [a.tolist(), b.tolist()]


@pytest.mark.parametrize(
    ("name", "count", "pattern"),
    [("bitmask", 35, "2:4"), ("bitmask-24", 35, "2:4"), ("bitmask-24-fp8", 35, "2:4"), ("double-sparse", 6, "double")],
)
def test_layers_that_other_tools_saved(capsys, name, count, pattern):
    rows = bench(capsys, sample(name), "--no-cusparse")["results"]
    assert [(row["pattern"], row["dtype"] == "float8_e4m3fn") for row in rows] == [(pattern, "fp8" in name)] * count


def test_our_own_checkpoint(capsys, tmp_path):
    state = {kind: make() for kind, make in WEIGHTS.items()}
    ns.save(state | {"tied": state["2:4"]}, tmp_path)
    assert patterns(bench(capsys, tmp_path, "--no-cusparse")) == {name: w.pattern for name, w in state.items()}


def test_names_stay_text_in_the_table_and_the_csv(capsys, tmp_path):
    pytest.importorskip("rich")
    torch.save({"=1+1": pruned(), "[red]\x1b[2J": pruned()}, tmp_path / "model.pt")
    assert main(["bench", "layers", str(tmp_path), "--device", "cpu", "--output", str(tmp_path / "out.csv")]) == 0
    out = capsys.readouterr().out
    for text in ("[red]\\x1b[2J 32×48×1", "density", "of dense", "geometric mean", "plain mean"):
        assert text in out
    bench(capsys, tmp_path / "model.pt", "--output", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == ["'=1+1", "[red]\\x1b[2J"]
    assert float(rows[0]["speedup_over_dense"]) == float(rows[0]["dense_us"]) / float(rows[0]["nullskip_us"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "No such file"),
        ("notes.txt", "holds no matrix"),
        ("module.pt", "more than tensors"),
        ("bitmask.pt", "compressed-tensors"),
        ("dense.pt", "only 0% sparse"),
        ("dense.pt --sparsity 0.5", "--sparsity is for random layers"),
        ("--skew --sparsity 0.5", "0.8 or more"),
        ("--output absent/out.csv", "folder does not exist"),
        ("--output .", "is a folder"),
    ],
)
def test_refusals(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("text")
    torch.save(nn.Linear(2, 2), "module.pt")
    torch.save({"q.bitmask": torch.ones(2, 1, dtype=torch.uint8)}, "bitmask.pt")
    torch.save(nn.Linear(2, 2).state_dict(), "dense.pt")
    assert main(["bench", "layers", "--json", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
