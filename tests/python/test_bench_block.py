import json
import math
import sys
import types
from functools import partial

import pytest
import torch

import nullskip as ns
from nullskip.bench import _block, _break_even, _timing, _triton
from nullskip.bench._contest import Case, Entry, Result, Shape, measure
from nullskip.bench._layer import Block
from nullskip.bench._triton import Parameters
from nullskip.cli import main

CPU = torch.device("cpu")
SMALL = [Shape(256, 128, 136), Shape(128, 256, 136), Shape(256, 256, 1)]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(_block, "SHAPES", {"cpu": SMALL, "cuda": SMALL})
    monkeypatch.setattr(_block, "BLOCKS", [Block(32, 32), Block(64, 64)])
    monkeypatch.setattr(_block, "SWEEP_SPARSITIES", [0.0, 0.8])
    monkeypatch.setattr(_timing, "MOST_COPIES", 2)
    monkeypatch.setattr(_timing, "MOST_ROUNDS", 1)
    monkeypatch.setattr(_timing, "SHORTEST_SAMPLE_S", 0)
    monkeypatch.setattr(_timing, "REST_S", 0)


def bench(capsys, arguments, device="cpu"):
    status = main(["bench", "block", "--json", "--triton", "none", "--device", device, *arguments.split()])
    return status, json.loads(capsys.readouterr().out)


def test_every_section_runs(capsys, device):
    status, report = bench(capsys, "", device)
    assert status == 0
    assert report["ok"]
    assert [row["section"] for row in report["results"]] == ["prefill"] * 4 + ["sweep"] * 8 + ["decode"] * 2
    for row in report["results"]:
        assert row["kernel"].startswith("block.")
        assert row["speedups"] == {"dense": row["us"]["dense"] / row["us"]["nullskip"]}
        assert 1 < row["packed_over_stored"] < 1.1
        assert (row["read_floor_share"] is not None) == (device == "cuda" and row["section"] == "decode")
        assert {entry["copies"] for entry in row["contenders"]} == {2 if row["section"] == "decode" else 1}
    means = [(mean["group"], mean["cases"]) for mean in report["geometric_means"] if mean["section"] == "prefill"]
    assert means == [("block:32 80%, over 128 tokens", 2), ("block:64 80%, over 128 tokens", 2)]
    assert [row["pattern"] for row in report["break_even"]] == ["block:32", "block:64"]


def test_int8_is_timed_writing_both_types(capsys, device):
    status, report = bench(capsys, "--dtype int8 --block 64 --shape 256x256x136 256x256x1", device)
    assert status == 0
    outputs = [(row["section"], row["output"]) for row in report["results"]]
    assert outputs == [("prefill", "int8"), ("prefill", "bfloat16"), ("decode", "bfloat16")]
    assert all(set(row["speedups"]) == {"dense", "dense int8"} for row in report["results"])


def test_flags_narrow_the_run(capsys):
    status, report = bench(capsys, "--section sweep --shape 50x37x3 --block 8x4 --sparsity .9 0.5 .9")
    assert status == 0
    rows = [(row["out"], row["pattern"], row["sparsity"]) for row in report["results"]]
    assert rows == [(50, "block:8x4", 0.5), (50, "block:8x4", 0.9)]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_weight_with_no_block_left_runs(capsys, dtype):
    status, report = bench(capsys, f"--shape 16x16x130 --block 16 --dtype {dtype}")
    assert status == 0
    assert "packed_over_stored" not in report["results"][0]


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_our_wrong_result_fails_the_run_and_is_not_timed(capsys, monkeypatch, dtype):
    linear = ns.linear
    monkeypatch.setattr(ns, "linear", lambda *operands, **epilogue: linear(*operands, **epilogue).roll(1, 0))
    status, report = bench(capsys, f"--section prefill sweep --block 32 --dtype {dtype}")
    assert status == 1
    assert all(row["contenders"][0]["problem"].startswith("wrong result") for row in report["results"])
    assert all("nullskip" not in row["us"] and "dense" in row["us"] for row in report["results"])
    assert report["break_even"] == []


def test_tables_and_the_plot(capsys, tmp_path):
    pytest.importorskip("rich")
    pytest.importorskip("matplotlib")
    plot = tmp_path / "sweep.svg"
    arguments = ["--device", "cpu", "--section", "decode", "--block", "32", "--dtype", "float32", "int8"]
    assert main(["bench", "block", *arguments, "--plot", str(plot)]) == 0
    out, err = capsys.readouterr()
    for text in ("geometric mean, block:32 80%", "packed/stored", "Break-even", "already quantized"):
        assert text in out
    assert "[10/10] decode 256×256×1 block:32 80% to bfloat16 int8" in err
    assert plot.read_text().count("<!-- block:32") == 2  # a line in each type's legend


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--block 0", "write it as 64 or 32x64"),
        ("--block 32x", "write it as 64 or 32x64"),
        ("--sparsity 80", "write 80% as 0.8"),
        ("--sparsity 1", "from 0 to under 1"),
        ("--sparsity nan", "from 0 to under 1"),
        ("--dtype int4", "int8"),
    ],
)
def test_bad_values_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "block", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--section prefill --shape 64x64x1", "belongs to decode"),
        ("--plot sweep.txt", "must end in one of .png"),
        ("--plot absent/sweep.png", "its folder does not exist"),
    ],
)
def test_mistakes_are_found_before_measuring(capsys, monkeypatch, tmp_path, arguments, message):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "block", "--json", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_only_the_plot_needs_matplotlib(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "block", "--json", "--plot", str(tmp_path / "sweep.png")]) == 2
    assert "pip install 'nullskip[bench]'" in capsys.readouterr().err
    assert bench(capsys, "--section decode")[0] == 0


@pytest.mark.parametrize(
    ("our_times", "sparsity", "verdict"),
    [
        ({0.5: 150, 0.7: 110, 0.9: 70}, 0.75, "75%"),
        ({0.0: 110, 0.2: 90, 0.4: 120, 0.6: 80}, 0.5, "50%"),
        ({0.5: 150, 0.7: None, 0.9: 50}, 0.7, "70%"),
        ({0.5: 90, 0.9: 20}, None, "not bracketed: already faster at 50%"),
        ({0.5: 110, 0.7: 90, 0.9: 110}, None, "not bracketed: still slower at 90%"),
        ({0.8: 110}, None, "not bracketed: still slower at 80%"),
    ],
)
def test_the_break_even_sparsity(our_times, sparsity, verdict):
    def result(sparsity, us):
        case = Case("sweep", "case", SMALL[0], torch.float16, None, None, {"pattern": "block:64", "sparsity": sparsity})
        return Result(case, [Entry("nullskip", us=us), Entry("dense", us=100)])

    (row,) = _break_even.as_json([result(*point) for point in our_times.items()])
    assert row["sparsity"] == pytest.approx(sparsity)
    assert row["verdict"].startswith(verdict)


@pytest.mark.parametrize(
    ("triton", "wanted"),
    [("none", []), ("some", ["prefill 0.5", "prefill 0.8", "sweep 0.8"]), ("all", None)],
)
def test_where_triton_runs(triton, wanted):
    choice = _block.Choice(list(_block.SECTIONS), [], [], [0.5, 0.8], triton)
    points = {f"{section} {at}": choice.wants_triton(section, at) for section in _block.SECTIONS for at in (0.5, 0.8)}
    assert [point for point, runs in points.items() if runs] == (list(points) if wanted is None else wanted)


class TestTriton:
    """With a dense stand-in for its kernel and a clock that has one best point, so that these run anywhere."""

    BEST = Parameters(width=64, group=8, stages=3, warps=2)

    @pytest.fixture(autouse=True)
    def kernel(self, monkeypatch):
        self.timed, self.refuses, self.skips = [], lambda meta: False, lambda meta: False

        def multiply(_, weight, x, *, beta, out, meta):
            assert beta == 0
            assert out.is_contiguous()
            assert x.shape[1] // meta["SPLIT_N"] in (16, 32, 64, 128, 256)
            assert x.shape[1] % meta["SPLIT_N"] == 0
            if self.refuses(meta):
                raise MemoryError("out of shared memory")
            if not self.skips(meta):
                exact = torch.int32 if x.dtype == torch.int8 else torch.float32
                out.copy_(weight.to(exact).to_dense() @ x.to(exact))

        def clock(calls, *, rough):
            calls[0]()
            self.timed.append(point := calls[0].args[3])
            return 1 + sum(abs(math.log2(value / best)) for value, best in zip(point, self.BEST, strict=True))

        monkeypatch.setitem(sys.modules, "torch.sparse._triton_ops", types.SimpleNamespace(bsr_dense_addmm=multiply))
        monkeypatch.setattr(_timing, "graph_us", clock)
        monkeypatch.setattr(_triton, "_tuned", {})
        monkeypatch.setattr(_triton, "_latest", {})

    def run(self, shape=SMALL[0], block=(32, 32), dtype=torch.bfloat16):
        output = _block._outputs("prefill", dtype)[0]
        build = partial(_block._contest, shape, Block(*block), 0.5, dtype, output, CPU, triton=True)
        result = measure(Case("prefill", "case", shape, dtype, build), CPU)
        assert "nullskip" in result.best_us
        return [entry for entry in result.entries if entry.name == "Triton"]

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn])
    def test_both_layouts_reach_the_best_point(self, dtype):
        entries = self.run(dtype=dtype)
        assert all(entry.us for entry in entries)
        tuning = "SPLIT_N=4 GROUP_SIZE_ROW=8 num_stages=3 num_warps=2"
        assert [entry.variant for entry in entries] == [f"token-major x, {tuning}", f"feature-major x, {tuning}"]

    def test_searches_are_remembered(self):
        self.run()
        first, self.timed = len(self.timed), []
        self.run()
        assert not self.timed
        self.run(SMALL[1])
        assert self.timed[0] == self.BEST
        assert len(self.timed) < first / 2

    @pytest.mark.parametrize("tokens", [1, 17, 128, 257])
    def test_tokens_are_padded_to_a_tile(self, tokens):
        assert all(entry.us for entry in self.run(Shape(64, 64, tokens)))

    def test_no_candidate_has_more_sums_than_registers(self):
        self.run(block=(128, 128))
        assert max(128 * point.width // (32 * point.warps) for point in self.timed) == 128

    def test_candidates_that_fail_are_passed_over(self):
        self.refuses = lambda meta: meta["num_stages"] in (2, 3)
        assert all("num_stages=4" in entry.variant and entry.us for entry in self.run())

    def test_a_winner_cannot_pass_on_another_candidate_s_result(self):
        self.skips = lambda meta: meta["GROUP_SIZE_ROW"] == 8
        assert all(entry.problem.startswith("wrong result") for entry in self.run())

    def test_refusals_are_reported(self):
        assert "powers of two" in self.run(Shape(96, 96, 3), (48, 48))[0].problem
        assert "at least 16x32" in self.run(block=(16, 16), dtype=torch.int8)[0].problem
        assert "divides the weight" in self.run(Shape(70, 64, 3))[0].problem
        self.refuses = lambda meta: True
        assert self.run()[0].problem == "did not run: out of shared memory"


def test_triton_itself_is_timed(capsys, monkeypatch, cuda):
    pytest.importorskip("triton")
    monkeypatch.setattr(_triton._Product, "_neighbours", lambda self, point: [point._replace(stages=1)])
    types = "bfloat16 int8" + " float8_e4m3fn" * (torch.cuda.get_device_capability() >= (8, 9))
    status, report = bench(capsys, f"--shape 256x256x512 --block 64 --dtype {types} --triton some", cuda)
    assert status == 0
    for row in report["results"]:
        assert [entry["problem"] for entry in row["contenders"] if entry["name"] == "Triton"] == [None, None]
