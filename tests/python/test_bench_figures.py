"""The tool in docs/figures. Its tables are filled from its own runs, made tiny and moved to the CPU."""

import dataclasses
import gc
import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from figures import chart, masks, measure, render, results, tables
from figures.runs import MASKS, MEASURED, RUNS, Run
from nullskip.bench import (
    _block,
    _cpu_command,
    _layers_command,
    _llm,
    _peak,
    _semi,
    _timing,
    _train_attention,
    _train_mlp,
    _train_sampled,
    _train_sparsify,
    _tuner,
    _tuning_command,
)
from nullskip.bench._contest import Shape
from nullskip.bench._real_layers import NamedLayer

TABLES = tables.PERFORMANCE | tables.README
MANY, FEW = Shape(128, 256, 136), [Shape(128, 256, tokens) for tokens in (1, 16, 128)]
TINY = {
    _semi: {
        "WORKLOADS": {"cpu": _semi.Workload([MANY], FEW, [(Shape(58, 58, 3), FEW[0])], *[FEW[:1]] * 3, MANY, MANY)}
    },
    _block: {"SHAPES": {"cpu": [MANY, *FEW]}, "SWEEP_SPARSITIES": [0.0, 0.5]},
    _cpu_command: {"SHAPE": (64, 96)},
    _layers_command: {"SHAPES": {"cpu": [(64, 64), (96, 64)]}},
    _llm: {"ROUNDS": 1},
    _peak: {"MULTIPLY_ADDS": 1 << 12},
    _timing: {"COLD_BYTES": 1 << 16, "MOST_COPIES": 2, "MOST_ROUNDS": 1, "MOST_TRIALS": 1, "SHORTEST_SAMPLE_S": 0}
    | {"SETTLING_S": 0, "SUSTAINED_S": 0},
    _train_attention: {"SHAPES": {"cpu": [(1, 1, 128, 16)]}},
    _train_mlp: {"SHAPES": {"cpu": [Shape(256, 128, 8)]}},
    _train_sampled: {"SHAPES": {"cpu": [MANY]}},
    _train_sparsify: {"SHAPES": {"cpu": [(64, 64)]}},
    _tuner: {"tune": lambda *_, **__: None},
    _tuning_command: {
        "LAYERS": _tuning_command.LAYERS | {"cpu": [NamedLayer("", 32, 32)]},
        "TOKENS": dict.fromkeys(("cpu", "cuda"), _tuning_command.TOKENS["cuda"]),
    },
    measure: {"_WHOLE_MODELS": ()},
}
SMALL_RUN = Run("layers --device cpu --no-cusparse --pattern 2:4 --shape 8x8")


def tiny(run, solved):
    arguments = re.sub(r"\b\d+x\d+", "64x128", run.arguments).replace("cuda", "cpu").replace(MASKS, solved)
    arguments = re.sub(r" --threads \d| openai-community/gpt2", "", arguments)
    if arguments.startswith("llm"):
        arguments += " --prompt-tokens 2 --new-tokens 1"
    if arguments.startswith(("vit", "train", "llm")) and "--generate" not in arguments:
        arguments += " --no-compile"
    return Run(arguments)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    vision = pytest.importorskip("torchvision").models
    folder, solved = tmp_path_factory.mktemp("measured"), str(tmp_path_factory.mktemp("masks") / MASKS)
    gpt_2 = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 128, "n_inner": 128, "n_layer": 1, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, **sizes)).save_pretrained(gpt_2)
    llama = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pytest.MonkeyPatch.context() as patch:
        for module, values in TINY.items():
            for name, value in values.items():
                patch.setattr(module, name, value)
        patch.setattr(_llm, "LLAMA_2_7B", llama | {"vocab_size": 32})
        patch.setattr(vision, "get_model", lambda *_, **__: vision.VisionTransformer(16, 8, 1, 2, 128, 256))
        patch.setattr(gc, "collect", lambda: 0)
        patch.setattr(masks, "MODEL", str(gpt_2))
        patch.setattr(measure, "MASKS", solved)
        patch.setattr(measure, "RUNS", {name: tiny(run, solved) for name, run in RUNS.items()})
        assert measure.main([*RUNS, "--into", str(folder)]) == 0
    return folder


@pytest.fixture
def root(tmp_path):
    (tmp_path / render.CHART).parent.mkdir(parents=True)
    for page in render.PAGES:
        shutil.copy(render.ROOT / page, tmp_path / page)
    return tmp_path


def pages(root):
    return [(root / page).read_text() for page in render.PAGES]


def regions(root):
    return {name: body for text in pages(root) for name, body in render.REGION.findall(text)}


def outside(root):
    return [render.REGION.sub(r"\1", text) for text in pages(root)]


def test_the_docs_agree_with_the_lists_and_the_committed_json():
    assert {run for table in TABLES.values() for run in table.runs.split()} == set(RUNS)
    assert {path.stem for path in MEASURED.glob("*.json")} <= set(RUNS)
    for name, body in regions(render.ROOT).items():
        assert f"| {TABLES[name].header} |\n" in body or (TABLES[name].intro and not body), name
    files, _ = render.render(render.ROOT, MEASURED)
    for name, text in files.items():
        assert (render.ROOT / name).read_text() == text, f"{name} is stale; run make figures"


def test_every_table_is_filled_from_real_json(measured, root, capsys):
    before = outside(root)
    assert render.main(root, measured) == 0
    assert "Left" not in capsys.readouterr().out
    assert outside(root) == before
    for name, body in regions(root).items():
        report = json.loads((measured / f"{TABLES[name].runs.split()[0]}.json").read_text())
        assert report["hardware"] in body
        assert name in tables.README or f"`nullskip bench {report['arguments']}`" in body
        assert body.count("\n|") > 1 or name == "tuning-losses"
    drawing = ElementTree.parse(root / render.CHART).getroot()
    lines = drawing.findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [7] * 5  # a CPU has no dense fp8
    assert render.main(root, measured) == 0
    assert not capsys.readouterr().out


def test_the_peers_of_a_gpu_fill_their_cells(measured):
    def with_peers(path):
        run = results.read(path)
        times, floor = dict.fromkeys(results.GPU_PEERS, 1.0), {"read_floor_share": 0.5, "peak_bytes": 1e9}
        rows = [row | floor | {"us": row.get("us", {}) | times} for row in run.rows]
        return dataclasses.replace(run, rows=rows)

    runs = {path.stem: with_peers(path) for path in measured.glob("*.json")}
    for name, table in TABLES.items():
        rows = list(table.rows(*(runs[run] for run in table.runs.split())))
        assert all(any(column) for column in zip(*rows, strict=True)), name
    assert "Dense fp8" in chart.draw(*(runs[run] for run in chart.RUNS.split()))


def test_cells():
    times = [{"nullskip": 1000, "dense": 2000, results.TRITON: 1}, {"nullskip": 0.26, "dense": 2.08}]
    run = results.Results({}, [{"us": us, "tokens": tokens} for tokens, us in enumerate(times)])
    assert (run.us(), run.us("dense", 0), run.over("dense")) == ("1,000.0, 0.3", "2,000, 2", "4.00×")
    assert (run.us(results.TRITON), run.over(results.TRITON)) == ("", "")  # no mean hides a case that was refused
    assert [group.over("nullskip", "dense") for group in run.by("tokens")] == ["0.50×", "0.13×"]
    with pytest.raises(LookupError):
        run.us("renamed")


def test_a_table_without_all_its_json_stays(measured, root, tmp_path_factory, capsys):
    some, before = tmp_path_factory.mktemp("some"), regions(root)
    for name in ("layers-few", "small-float16"):
        shutil.copy(measured / f"{name}.json", some)
    assert render.main(root, some) == 0
    assert [name for name, body in regions(root).items() if body != before[name]] == ["layers-few"]
    assert "Left small as it is, for lack of small-float32." in capsys.readouterr().out
    assert not (root / render.CHART).exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ok": False}, "failed a case"),
        ({"format_version": 99}, "format_version 99"),
        ({"results": []}, "does not fit"),
    ],
)
def test_bad_json_is_refused_and_changes_nothing(measured, root, capsys, change, message):
    path, before = shutil.copytree(measured, root / "bad") / "cpu-1.json", pages(root)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert render.main(root, path.parent) == 1
    assert message in capsys.readouterr().err
    assert pages(root) == before


def test_a_failed_run_loses_no_other(tmp_path, monkeypatch, capsys):
    runs = {
        "a-wrong": SMALL_RUN,
        "a-refused": Run("layers --no-such-flag"),
        "a-good": Run("2:4 --device cpu --shape 8x8x1"),
    }
    monkeypatch.setattr(measure, "RUNS", runs)
    monkeypatch.setattr(_timing, "MOST_ROUNDS", 1)
    monkeypatch.setattr(_layers_command.Layer, "contender", lambda *_: 1 / 0)
    (tmp_path / "a-wrong.json").write_text("earlier")
    with pytest.raises(SystemExit):
        measure.main(["a-good", "typo", "--into", str(tmp_path)])
    assert not (tmp_path / "a-good.json").exists()

    assert measure.main(["a", "--into", str(tmp_path)]) == 1
    assert {path.name for path in tmp_path.iterdir()} == {
        "a-wrong.json",
        "a-wrong.failed",
        "a-refused.failed",
        "a-good.json",
    }
    assert (tmp_path / "a-wrong.json").read_text() == "earlier"
    assert "These runs failed: a-wrong a-refused" in capsys.readouterr().err
    measure.main(["a", "--missing", "--into", str(tmp_path)])
    assert re.fullmatch(r"a-refused: FAILED in [\d.]+ s\n", capsys.readouterr().out)


def test_a_run_with_settings_gets_its_own_process(tmp_path, monkeypatch):
    run = SMALL_RUN._replace(environment="NULLSKIP_KERNEL=semi.cpu.reference")
    monkeypatch.setattr(measure, "RUNS", {"forced": run})
    assert measure.main(["forced", "--into", str(tmp_path)]) == 0
    found = results.read(tmp_path / "forced.json")
    assert (found["kernel"], found.report["environment"]) == ("semi.cpu.reference", run.environment)
