import json
from xml.etree import ElementTree

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nullskip as ns
from architectures import MODELS, SIZES, TOKENS, build, inputs
from checkpoint_cases import WEIGHTS, assert_same_state, bitmask_tensors, contents, rewrite, sample
from front_end import assert_near, prune_model, pruned, runs_sparse
from nullskip._checkpoint import _save
from nullskip.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in tmp_path. It gives what that printed, or its complaint."""

    def command(*arguments, status=0):
        capsys.readouterr()
        found = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    monkeypatch.chdir(tmp_path)
    return command


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "vit"])
def test_a_pruned_model_goes_to_our_format_and_back(run, tmp_path, monkeypatch, name):
    monkeypatch.setattr(_save, "SHARD_BYTES", 20_000)
    (dense := prune_model(build(name, "cpu"))).save_pretrained("pruned")
    (tmp_path / "pruned" / "tokenizer.json").write_text("{}")
    (tmp_path / "pruned" / "optimizer.pt").write_text("no part of the model")
    assert json.loads(run("convert", "pruned", "-o", "ours", "--json"))["packed"] == MODELS[name][2]
    model, arguments = type(dense).from_pretrained("ours"), inputs(name, "cpu")
    with runs_sparse(MODELS[name][2]):
        logits = model(**arguments).logits
    assert_near(logits, dense(**arguments).logits)

    assert "Wrote 'plain': 0 of" in run("convert", "ours", "--dense", "-o", "plain")
    assert_same_state(type(dense).from_pretrained("plain").state_dict(), dense.state_dict())
    files, original = contents(tmp_path / "plain"), contents(tmp_path / "pruned")
    assert (files["tokenizer.json"], "optimizer.pt" in files) == (b"{}", False)
    assert json.loads(files["config.json"]) == json.loads(original["config.json"])


def test_every_kind_of_weight_goes_dense(run):
    state = {kind: make() for kind, make in WEIGHTS.items()}
    ns.save(state := state | {"tied": state["double"], "transposed": state["2:4"].t()}, "ours")
    run("convert", "ours", "--dense", "-o", "plain.safetensors")
    assert_same_state(load_file("plain.safetensors"), {name: w.to_dense() for name, w in state.items()})


def test_tensors_of_any_type_pass_through(run):
    dtypes = [torch.float64, torch.float8_e5m2, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.complex64]
    state = {str(dtype): torch.eye(4).to(dtype) for dtype in dtypes}
    torch.save(state | {"sparse": torch.eye(4).double().to_sparse()}, "w.pt")
    assert "No layer is pruned" in run("convert", "w.pt", "-o", "ours")
    assert_same_state(ns.load("ours"), state | {"sparse": torch.eye(4).double()})
    assert {layer["sparsity"] for layer in json.loads(run("inspect", "ours", "--json"))["layers"]} == {0.75}


def test_convert_overwrites_only_on_request_and_only_with_a_whole_checkpoint(run, tmp_path):
    save_file(bitmask_tensors("q", weight := pruned(32, 32)), "bitmask.safetensors")
    ns.save({"a": ns.pack(weight), "z": ns.pack(weight)}, "bad.safetensors")
    rewrite(tmp_path / "bad.safetensors", lambda _, tensors: tensors["z"].fill_(0xFF))
    ns.save({"old": weight}, "out")
    before = contents(tmp_path)
    assert "'out' exists already; add --overwrite" in run("convert", "bitmask.safetensors", "-o", "out", status=2)
    for output in ("out", "new"):
        assert "'bad.safetensors', 'z'" in run("convert", "bad.safetensors", "-o", output, "--overwrite", status=2)
    assert contents(tmp_path) == before
    run("convert", "bitmask.safetensors", "-o", "out", "--overwrite")
    run("convert", "out", "-o", "out", "--dense", "--overwrite")
    assert_same_state(load_file("out/model.safetensors"), {"q.weight": weight})


@pytest.mark.parametrize("name", ["dense-with-zeros", "bitmask", "bitmask-24", "bitmask-24-fp8", "double-sparse"])
def test_what_other_tools_saved_converts(run, name):
    run("convert", sample(name), "-o", "ours")
    assert_same_state(ns.load("ours"), expected := ns.load(sample(name)))
    if name != "double-sparse":
        state = transformers.AutoModelForCausalLM.from_pretrained("ours").state_dict()
        assert_same_state({key: state[key] for key in expected}, expected)


def test_inspect_lists_the_layers(run):
    w = WEIGHTS["2:4 fast e4m3"]()
    ns.save({"up.weight": w, "up.bias": torch.ones(40), "again": w, "head": torch.ones(2, 3).half()}, "ours")
    lines = [" ".join(line.split()) for line in run("inspect", "ours").splitlines()]
    assert lines[0] == "'ours' (format: nullskip)"
    row = f"40x72 2:4 50.0% float8_e4m3fn {w.nbytes:,} {w.nbytes / 11520:.1%} float8_e4m3fn x, fast_accum"
    assert lines[3:6] == [
        f"up.weight {row}",
        f"again {row}, tied to up.weight",
        "head 2x3 dense 0.0% float16 12 100.0%",
    ]
    report = json.loads(run("inspect", "ours", "--json"))
    assert (report["matrices"], report["packed"], report["nbytes"]) == (2, 1, w.nbytes + 160 + 12)
    for globs, names in ((["up"], ["up.weight"]), (["h*", "again"], ["again", "head"])):
        layers = json.loads(run("inspect", "ours", "--json", "--layer", *globs))["layers"]
        assert [layer["name"] for layer in layers] == names


def test_inspect_draws_the_pattern(run):
    matrix = torch.zeros(20, 48)
    matrix[:2, :4], matrix[0, 47], matrix[18:, 46:] = 1, 1, 1
    ns.save({"w": ns.pack(matrix, "block:2").t(), "d": WEIGHTS["double"](), "none": ns.pack(matrix[:0])}, "ours")
    out = run("inspect", "ours", "--draw")
    lines = [line.split() for line in out.partition("w: 20x48, block:2, 98.6% zero\neach mark is 2x2")[2].splitlines()]
    assert lines[1] == ["██" + "·" * 21 + "░", "████" + "·" * 28]
    assert lines[10] == ["·" * 23 + "█", "·" * 32]
    assert ("d, a: 40x24" in out, "d, b: 24x72" in out) == (True, True)


def test_a_huge_matrix_is_drawn_without_being_expanded(run, tmp_path):
    (tmp_path / "w.smtx").write_text("100000, 1000000, 3\n0" + " 3" * 100_000 + "\n0 1 2\n")
    assert "each mark is 8192x32768" in run("inspect", "w.smtx", "--draw")


def test_names_stay_text(run, tmp_path):
    pytest.importorskip("matplotlib")
    name = "\x1b[2J<script>$\\frac$ 層"
    ns.save({name: (w := WEIGHTS["blocks"]()), "tied": w}, "a\x1b[1m")
    out = run("inspect", "a\x1b[1m", "--draw", "--plot", "p.svg") + run("convert", "a\x1b[1m", "-o", "b\x1b[1m")
    out += run("inspect", "c\x1b[1m", status=2)
    assert "\x1b" not in out
    assert out.count("\\x1b[2J<script>") == 3
    assert not [node for node in ElementTree.parse(tmp_path / "p.svg").iter() if node.tag.endswith("script")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("inspect absent", "'absent': No such file"),
        ("inspect old.png", "holds no checkpoint"),
        ("inspect dense --layer q", "matches no name"),
        ("inspect dense --draw --json", "does not go with --json"),
        ("inspect dense --plot old.png", "exists already"),
        ("inspect dense --plot new.gif", "must end in"),
        ("inspect dense --plot old.png --overwrite", "no packed layer"),
        ("convert absent -o new", "No such file"),
        ("convert dense -o old.png --overwrite", "is no folder"),
    ],
)
def test_refusals(run, tmp_path, arguments, words):
    if "--plot" in arguments:
        pytest.importorskip("matplotlib")
    ns.save({"w": torch.ones(2, 2)}, "dense")
    (tmp_path / "old.png").write_text("mine")
    before = contents(tmp_path)
    assert words in run(*arguments.split(), status=2)
    assert contents(tmp_path) == before


def test_experts_that_the_model_merges_stay_dense(run, tmp_path):
    config = transformers.MixtralConfig(**SIZES, **TOKENS, num_key_value_heads=1, num_local_experts=2)
    dense = prune_model(transformers.MixtralForCausalLM(config))
    for stack in dense.model.layers[0].mlp.experts.parameters():
        stack.data = torch.stack([ns.prune(expert, "2:4") for expert in stack])
    dense.save_pretrained("pruned")
    with pytest.raises(ValueError, match=r"merges or splits '.*experts\.0\.w1\.weight'.* `nullskip convert`"):
        ns.load_into(dense, "pruned")
    run("convert", "pruned", "-o", "ours")
    ns.save(ns.load("pruned"), "all packed")
    (tmp_path / "all packed" / "config.json").write_bytes((tmp_path / "ours" / "config.json").read_bytes())
    with pytest.raises(ValueError, match="run `nullskip convert` on the folder"):
        type(dense).from_pretrained("all packed")
    run("convert", "all packed", "-o", "mended")
    ids = torch.randint(64, (2, 7))
    for folder in ("ours", "mended"):
        model = type(dense).from_pretrained(folder)
        with runs_sparse(5):
            logits = model(ids).logits
        assert_near(logits, dense(ids).logits)


def test_the_modules_of_a_sentence_model_come_along_and_the_rest_is_listed(run, tmp_path):
    prune_model(build("bert", "cpu")).save_pretrained("pruned", max_shard_size=20_000)
    modules = json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense", "..")])
    copied = {"modules.json": modules, "1_Pooling/config.json": "{}", "2_Dense/model.safetensors": "weights"}
    for name, text in (copied | {"onnx/model.onnx": "", "head.safetensors": ""}).items():
        (tmp_path / "pruned" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "pruned" / name).write_text(text)
    assert "Left behind in 'pruned': 'head.safetensors', 'onnx/'\n" in run("convert", "pruned", "-o", "ours")
    assert {name: (tmp_path / "ours" / name).read_text() for name in copied} == copied
    left = json.loads(run("convert", "ours", "-o", "one.safetensors", "--json"))["left_behind"]
    assert left == ["1_Pooling/", "2_Dense/", "config.json", "modules.json"]
