"""`tune`, what it changes in `explain`, and its command. No test depends on a measured time."""

import copy
import io
import json
import os
import sys
from dataclasses import FrozenInstanceError

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nullskip as ns
from front_end import assert_near, assert_same, in_blocks, integers, mlp, pruned, scattered, sparse_and_dense, traced
from nullskip import cli
from nullskip._tuning import run as tuning
from nullskip._tuning import tuner
from processes import output_of

E4M3 = torch.float8_e4m3fn
WEIGHTS = {
    "2:4": lambda *where: ns.pack(pruned(96, 128, *where), "2:4"),
    "block": lambda *where: ns.pack(in_blocks(96, 128, (32, 32), *where), "block:32"),
    "int8": lambda *where: ns.pack(
        in_blocks(96, 128, (32, 32), *where), "block:32", dtype=torch.int8, activations=torch.int8
    ),
    "unstructured": lambda *where: ns.pack(scattered(96, 128, *where), "unstructured"),
    "csr": lambda *where: ns.pack(scattered(96, 1024, *where, sparsity=0.99), "unstructured"),
    "double": lambda *where: ns.pack((pruned(96, 32, *where), scattered(32, 128, *where, sparsity=0.8))),
}


def usual(device):
    return device, torch.float16 if device == "cuda" else torch.float32


def tokens_for(w, count):
    return integers(count, w.shape[1], device=w.device, dtype=w.dtype)


def table_of(cache):
    return cache / "tuning-v1.tsv"


def use_table(monkeypatch, folder, text):
    folder.mkdir()
    table_of(folder).write_text(text)
    monkeypatch.setenv("NULLSKIP_CACHE_DIR", str(folder))


@pytest.fixture
def searches(monkeypatch):
    """The shape and token count of each search."""
    seen, search = [], tuner.search
    monkeypatch.setattr(tuner, "search", lambda w, tokens: seen.append((*w.shape, tokens)) or search(w, tokens))
    return seen


@pytest.fixture
def dense_us(monkeypatch):
    """Sparse takes 10 us, and dense what this gives for (out, tokens), or else 20."""
    given = {}

    def times(w, tokens):
        return tuner.Times("kernel", 10, 10, given.get((w._format.out_features, tokens), 20))

    monkeypatch.setattr(tuner, "search", lambda w, tokens: tuner.Search([], saved=True))
    monkeypatch.setattr(tuner, "times", times)
    return given


@pytest.mark.parametrize("kind", WEIGHTS)
def test_each_pattern_is_tuned_and_stays_right(device, kind):
    w = WEIGHTS[kind](*usual(device))
    report = ns.tune(w, (70, 1))
    assert [(row.name, row.tokens, row.pattern) for row in report.rows] == [("weight", n, w.pattern) for n in (70, 1)]
    for row in report.rows:
        x = tokens_for(w, row.tokens)
        assert not row.wrong
        assert min(row.sparse_us, row.untuned_us, row.dense_us) > 0
        assert ns.explain(x, w).kernel == row.kernel
        assert all(reason.startswith("tuned") for reason in ns.explain(x, w).reason.split(" + "))
        assert_near(ns.linear(x, w).half(), F.linear(x, w.to_dense()).half())
        assert row.kernel in str(report)
    with pytest.raises(FrozenInstanceError):
        report.rows[0].tokens = 2


@pytest.mark.parametrize("pattern", ["2:4", "block:64"])
@pytest.mark.parametrize(
    ("dtype", "activations", "fast_accum"),
    [
        (torch.int8, None, False),
        (torch.int8, torch.int8, False),
        (E4M3, None, False),
        (E4M3, E4M3, False),
        (E4M3, E4M3, True),
    ],
)
def test_the_check_allows_for_the_rounding_of_long_8_bit_sums(device, pattern, dtype, activations, fast_accum):
    matrix = ns.prune(torch.randn(128, 8192, device=device).bfloat16(), pattern, None if pattern == "2:4" else 0.5)
    w = ns.pack(matrix, pattern, dtype=dtype, activations=activations, fast_accum=fast_accum)
    trials = [trial for tokens in (1, 33) for trial in tuner.survey(w, tokens)]
    assert trials
    assert [trial for trial in trials if trial.us is None] == []


def test_explain_tells_why_and_what_was_measured(device, monkeypatch):
    w = WEIGHTS["2:4"](*usual(device))
    before = ns.explain(tokens_for(w, 9), w)
    assert before.reason == "lowest estimate"
    assert all(row.measured_us is None for row in before.candidates)
    ns.tune(w, 16)
    after = ns.explain(tokens_for(w, 16), w)
    assert ns.explain(tokens_for(w, 9), w).reason != "lowest estimate"  # the winner may not suit so few
    measured = {row.kernel for row in after.candidates if row.measured_us is not None}
    assert {after.kernel, ns.tune(w, 16).rows[0].kernel} <= measured
    assert not any("reference" in kernel for kernel in measured)
    assert "measured at" in str(after)
    assert ns.explain(tokens_for(w, 17), w).reason == "lowest estimate"
    monkeypatch.setenv("NULLSKIP_KERNEL", before.kernel)
    assert ns.explain(tokens_for(w, 9), w).reason == "forced by NULLSKIP_KERNEL"


def test_a_forced_kernel_is_only_timed(cache, monkeypatch):
    monkeypatch.setenv("NULLSKIP_KERNEL", "semi.portable.prefill")
    report = ns.tune(WEIGHTS["2:4"](), 1)
    assert (report.rows[0].kernel, report.saved) == ("semi.portable.prefill", False)
    assert not cache.exists()


def test_tuning_serves_an_x_that_is_quantized_already(device):
    w = WEIGHTS["int8"](*usual(device))
    ns.tune(w, 8)
    codes, scales = ns.quantize(tokens_for(w, 8), torch.int8)
    assert ns.explain(codes, w, x_scale=scales).reason.startswith("tuned")


def test_a_compiled_model_takes_what_is_tuned_later(device, monkeypatch, tmp_path):
    """Kernels round differently, so the bits show which one ran."""
    w = ns.pack(ns.prune(torch.randn(64, 4096, device=device), "2:4"))
    x = torch.randn(8, 4096, device=device)
    compiled = traced(lambda x: F.linear(x, w))
    before = compiled(x)

    def forced(kernel):
        with monkeypatch.context() as patch:
            patch.setenv("NULLSKIP_KERNEL", kernel)
            return ns.linear(x, w)

    able = [row.kernel for row in ns.explain(x, w).candidates if row.refusal is None]
    other = next(kernel for kernel in able if not forced(kernel).equal(before))
    key = tuner.key(w, 8).decode().strip()
    use_table(monkeypatch, tmp_path / "tuned", f"nullskip-tuning 1\n{key}\t1e9\t{other} 3 2 5\n")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(x), forced(other))
    assert ns.explain(x, w).reason == "tuned with stages=3, splits=2"

    use_table(monkeypatch, tmp_path / "foreign", f"nullskip-tuning 1\n{key}\t1\tunknown 0 0 5\n")
    assert_same(compiled(x), before)
    assert "does not suit" in ns.explain(x, w).reason


def test_like_layers_and_counts_of_one_range_are_searched_once(device, searches):
    model, dense = sparse_and_dense(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 8)).to(device))
    report = ns.tune(model, [3, 4, 3])
    assert searches == [(32, 32, 4), (8, 32, 4)]
    assert [(row.name, row.tokens) for row in report] == [(f"{i}.weight", n) for i in range(3) for n in (3, 4)]
    assert report.rows[0].sparse_us == report.rows[2].sparse_us
    x = torch.randn(3, 32, device=device)
    assert_near(model(x), dense(x))


def test_layers_that_share_a_search_but_differ_in_size_are_each_timed(searches, monkeypatch):
    monkeypatch.setattr(tuner, "times", lambda w, tokens: tuner.Times("kernel", w.nbytes, 1, 1))
    weights = [ns.pack(ns.prune(torch.randn(128, 128), "block:16", share), "block:16") for share in (0.48, 0.6)]
    report = ns.tune(nn.ParameterList(weights), 2)
    assert len(searches) == 1
    assert [row.sparse_us for row in report] == [w.nbytes for w in weights]


@pytest.mark.parametrize("kind", ["2:4", "int8", "double"])
def test_under_autocast_its_type_is_tuned(device, kind):
    w = WEIGHTS[kind](device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        (row,) = ns.tune(w, 4)
        explanation = ns.explain(tokens_for(w, 4), w)
    assert explanation.kernel == row.kernel
    assert all(reason.startswith("tuned") for reason in explanation.reason.split(" + "))


def test_the_random_state_is_left_alone_and_nothing_tunes_by_itself(device, cache):
    w = WEIGHTS["2:4"](*usual(device))
    ns.linear(tokens_for(w, 1), w)
    assert not cache.exists()

    def state():
        return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])])

    before = state()
    with torch.inference_mode(), torch.autocast(device):
        ns.tune(w.t(), 1)
    assert state().equal(before)
    assert table_of(cache).exists()


def test_it_refuses_a_capture_and_leaves_that_intact(cuda):
    w = WEIGHTS["2:4"](*usual(cuda))
    x, graph = tokens_for(w, 2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="tune: a CUDA graph is being captured"):
            ns.tune(w, 2)
        y = ns.linear(x, w)
    ns.tune(w, 2)
    graph.replay()
    assert_same(y, F.linear(x, w.to_dense()))


@pytest.mark.parametrize("matrix", [torch.zeros(0, 8), torch.zeros(8, 0), torch.zeros(8, 8), torch.eye(8) / 0.0])
@pytest.mark.parametrize("pattern", ["block:4", "unstructured"])
def test_weights_that_are_empty_or_not_finite_are_tuned(device, matrix, pattern):
    (row,) = ns.tune(ns.pack(matrix.to(device), pattern), 2)
    assert row.shape == matrix.shape
    assert not row.wrong


def test_another_process_finds_the_result():
    ns.tune(ns.pack(torch.eye(8), "2:4"), 1)
    code = "import torch, nullskip as ns; print(ns.explain(torch.ones(8), ns.pack(torch.eye(8), '2:4')).reason)"
    assert output_of(code, OMP_NUM_THREADS=str(torch.get_num_threads())) == "tuned\n"


@pytest.mark.parametrize(
    ("damage", "saved"),
    [
        (lambda file: file.write_bytes(os.urandom(4096)), True),
        (lambda file: file.write_text("nullskip-tuning 2\n"), False),
        (lambda file: file.touch(0o444), False),
        (lambda file: file.mkdir(), False),
        (os.mkfifo, False),
    ],
)
def test_a_bad_cache_is_a_miss(cache, damage, saved):
    cache.mkdir(parents=True)
    damage(table_of(cache))
    x, w = torch.ones(128), WEIGHTS["2:4"]()
    assert ns.explain(x, w).reason == "lowest estimate"
    report = ns.tune(w, 1)
    assert report.saved == saved == ("could not be saved" not in str(report))
    assert ns.explain(x, w).reason == "tuned"


def test_a_survey_gives_every_candidate_and_keeps_nothing(device, cache):
    w = WEIGHTS["2:4"](*usual(device))
    explanation, trials = ns.explain(tokens_for(w, 4), w), tuner.survey(w, 4, hopeless=float("inf"))
    estimates = {row.kernel: row.estimated_us for row in explanation.candidates if row.refusal is None}
    assert {t.kernel: t.estimated_us for t in trials if t.stages == t.splits == 0} == estimates
    assert trials[0].kernel == explanation.kernel
    assert all(trial.us > 0 for trial in trials)
    assert not cache.exists()


def test_dense_comes_back_only_on_request_and_where_sparse_loses_in_total(device, dense_us):
    model, dense = sparse_and_dense(mlp(device))
    dense_us.update({(48, 1): 12, (48, 16): 7, (24, 1): 14, (24, 16): 7})
    assert "slower than dense in 2 of 4" in str(ns.tune(model, (1, 16)))
    assert isinstance(model[0].weight, ns.SparseWeight)
    with torch.inference_mode():
        report = ns.tune(model, (1, 16), allow_dense=True)
    assert [row.made_dense for row in report] == [True, True, False, False]
    assert type(model[0].weight) is nn.Parameter
    assert model[0].weight.requires_grad
    assert not model[0].weight.is_inference()
    assert isinstance(model[2].weight, ns.SparseWeight)
    x = torch.randn(5, 32, device=device)
    assert_near(model(x), dense(x))


def test_the_masks_of_an_unfrozen_model_are_no_weights(dense_us):
    model, dense = sparse_and_dense(mlp())
    ns.train.unfreeze(model, filter=lambda name, _: name == "0")
    dense_us.update({(48, 1): 1, (24, 1): 1})
    assert [row.name for row in ns.tune(model, 1, allow_dense=True)] == ["2.weight"]
    ns.train.bake(model)
    x = torch.randn(5, 32)
    assert_near(model(x), dense(x))


def test_tied_and_transposed_weights_come_back_as_they_were(dense_us):
    from transformers.pytorch_utils import Conv1D

    model = nn.Sequential(Conv1D(16, 32), nn.Linear(16, 16), nn.Linear(16, 16))
    model[2].weight = model[1].weight
    model, dense = sparse_and_dense(model)
    dense_us[16, 1] = 1
    assert [row.name for row in ns.tune(model, 1, allow_dense=True)] == ["0.weight", "1.weight"]
    assert model[2].weight is model[1].weight
    torch.testing.assert_close(model.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert "no packed weight" in str(ns.tune(model))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_still_runs_with_some_layers_dense_again(dense_us):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, dense = sparse_and_dense(nn.TransformerEncoder(layer, 2).eval())
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[3], [5]])
    for out_features in (96, 32, 64):
        dense_us[out_features, 1] = 1
        assert any(row.made_dense for row in ns.tune(model, 1, allow_dense=True))
        with torch.no_grad():
            assert_near(model(x, src_key_padding_mask=padding), dense(x, src_key_padding_mask=padding))


def test_an_interrupt_leaves_the_model_as_it_was(dense_us, monkeypatch):
    model, _ = sparse_and_dense(mlp())
    before, make_dense = list(model.parameters()), tuning._make_dense
    dense_us.update({(48, 1): 1, (24, 1): 1})

    def interrupted(holders, undo):
        make_dense(holders, undo)
        if holders[0].name == "2.weight":
            raise KeyboardInterrupt

    monkeypatch.setattr(tuning, "_make_dense", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ns.tune(model, 1, allow_dense=True)
    assert all(now is old for now, old in zip(model.parameters(), before, strict=True))


def test_refusals():
    w = WEIGHTS["2:4"]()
    for tokens in ((), 0, (1, -1), 2**64):
        with pytest.raises(ValueError, match="one or more counts"):
            ns.tune(w, tokens)
    for tokens in (1.5, "16", None):
        with pytest.raises(TypeError, match="whole numbers"):
            ns.tune(w, tokens)
    with pytest.raises(TypeError, match="call pack"):
        ns.tune(torch.eye(8))
    with pytest.raises(ValueError, match="lone weight"):
        ns.tune(w, allow_dense=True)
    with pytest.raises(ValueError, match="tune: a weight is on meta"):
        ns.tune(copy.deepcopy(w).to("meta"))


def test_progress_is_drawn_only_on_a_terminal_and_names_stay_text(dense_us, monkeypatch):
    model, _ = sparse_and_dense(nn.ModuleDict({"\x1b[2J": nn.Linear(8, 8)}))
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    assert "\x1b" not in str(ns.tune(model))
    assert stream.getvalue() == ""
    stream.isatty = lambda: True
    ns.tune(model)
    assert r"0/1 tuning \x1b[2J.weight" in stream.getvalue()
    assert stream.getvalue().endswith("\r\x1b[K")


def run(capsys, *arguments):
    status = cli.main(["tune", *map(str, arguments)])
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    "options",
    ["", "--pattern double --sparsity 0.6", "--pattern block:32 --dtype int8 --x-dtype bfloat16 --activations"],
)
def test_the_command_tunes_shapes(device, capsys, cache, options):
    status, out, _ = run(capsys, "--shape", "64x128", "--tokens", 1, 5, "--device", device, "--json", *options.split())
    report = json.loads(out)
    assert (status, report["format_version"], report["saved"], report["failures"]) == (0, 1, True, [])
    assert [(row["shape"], row["tokens"]) for row in report["rows"]] == [([64, 128], 1), ([64, 128], 5)]
    assert ("int8 weight; int8 x" in table_of(cache).read_text()) == ("int8" in options)


def test_the_command_tunes_a_checkpoint_in_its_own_type(device, capsys, tmp_path):
    weight = pruned(32, 64, dtype=torch.bfloat16)
    torch.save({"up\x1b[2J": weight, "head": torch.ones(8, 8)}, tmp_path / "model.pt")
    status, out, err = run(capsys, tmp_path, "--tokens", 2, "--device", device)
    assert status == 0
    assert r"up\x1b[2J" in out
    assert "head: skipped: it is only 0% sparse" in out
    assert "\x1b" not in out + err
    w = ns.pack(weight.to(device))
    assert ns.explain(tokens_for(w, 2), w).reason.startswith("tuned")


def test_the_command_tunes_packed_weights_as_they_were_packed(device, capsys, tmp_path):
    state = {
        "fast": ns.pack(pruned(32, 64, dtype=torch.half), dtype=E4M3, activations=E4M3, fast_accum=True),
        "blocks": WEIGHTS["int8"](),
        "narrow": ns.pack(pruned(32, 64), dtype=torch.bfloat16),
    }
    torch.save(state, tmp_path / "model.pt")
    assert run(capsys, tmp_path, "--tokens", 2, "--device", device)[0] == 0
    for w in (each.to(device) for each in state.values()):
        assert ns.explain(tokens_for(w, 2), w).reason.startswith("tuned")
    assert run(capsys, tmp_path, "--tokens", 2, "--device", device, "--activations")[0] == 0


def test_the_command_fails_if_a_candidate_is_wrong(capsys, monkeypatch):
    wrong = tuner.Trial("some.kernel", 0, 4, 1.0, None, None)
    monkeypatch.setattr(tuner, "search", lambda w, tokens: tuner.Search([wrong], saved=True))
    status, out, err = run(capsys, "--shape", "8x8", "--tokens", 1)
    assert status == 1
    assert all("some.kernel with splits=4 gave a wrong result" in text for text in (out, err))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "either a PATH or --shape"),
        ("no/such/file", "cannot read"),
        ("--shape 8x8 --sparsity 0.5", "--sparsity is for"),
        ("--shape 8x8 --activations", "go with 8-bit weights"),
        ("--shape 8x8 --pattern unstructured --dtype int8 --fast-accum", "no layer could be tuned"),
    ],
)
def test_the_command_says_what_to_mend(capsys, arguments, words):
    status, out, err = run(capsys, *arguments.split())
    assert (status, out) == (2, "")
    assert words in err
