"""The checkpoints of other tools."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import nullskip as ns
from checkpoint_cases import E4M3, bitmask_tensors, sample, save_sparsified_linear
from front_end import assert_holds, assert_same, in_blocks, integers, pruned, scattered

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (invariant checks|.* tensor support is in beta)")


def patterns(state):
    return {name: getattr(tensor, "pattern", None) for name, tensor in state.items()}


def save_folder(folder, tensors, scheme=None, key="quantization_config"):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16", key: scheme}))
    return folder


def scheme(weights=(), inputs=None, **others):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, **dict(weights)}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


@pytest.mark.parametrize("name", ["w.safetensors", "W.PT", "pytorch_model.bin", "no suffix"])
def test_dense_with_zeros(device, tmp_path, name):
    dense = {
        "semi.weight": pruned(32, 64),
        "blocks.weight": in_blocks(64, 64),
        "loose.weight": scattered(32, 64, sparsity=0.7),
        "barely.weight": scattered(32, 64, sparsity=0.2),
        "embed_tokens.weight": pruned(32, 64),
        "loose.bias": torch.zeros(32),
        "lora_B.weight": torch.zeros(32, 8),
    }
    (save_file if name.endswith("safetensors") else torch.save)(dense, tmp_path / name)
    for path in (tmp_path, tmp_path / name):
        state = ns.load(path, device)
        assert [patterns(state)[key] for key in dense] == ["2:4", "block:16", "unstructured", *[None] * 4]
        assert all(torch.equal(state[key].to_dense(), dense[key].to(device)) for key in dense)


def test_conv1d_is_packed_along_its_inputs(tmp_path):
    dense = {"h.0.attn.c_attn.weight": pruned(96, 32).t().contiguous()}
    w = ns.load(save_folder(tmp_path, dense))["h.0.attn.c_attn.weight"]
    assert w.pattern == "2:4"
    assert_holds(w.t(), dense["h.0.attn.c_attn.weight"].t())


def test_a_state_dict_with_masks_ties_and_sparse_tensors(tmp_path):
    layer, csr = prune.l1_unstructured(nn.Linear(48, 32), "weight", 0.75), scattered(32, 48, sparsity=0.8)
    table = integers(8, 8)
    saved = {"layer": layer.state_dict(), "csr": csr.to_sparse_csr(), "table": table, "head": table, "epoch": 3}
    saved["steps"] = [1, torch.ones(2)]
    torch.save(saved, tmp_path / "model.ckpt")
    state = ns.load(tmp_path / "model.ckpt")
    assert set(state) == {"layer.bias", "layer.weight", "csr", "table", "head", "steps.1"}
    assert_same(state["layer.weight"].to_dense(), layer.weight.detach())
    assert_holds(state["csr"], csr)
    assert state["head"] is state["table"]


@pytest.mark.parametrize(("suffix", "write"), [("safetensors", save_file), ("bin", torch.save)])
def test_shards_go_by_their_index(tmp_path, suffix, write):
    dense = {"q": pruned(32, 32), "k": pruned(32, 32)}
    for name, weight in (dense | {"unlisted": torch.ones(1)}).items():
        write({name: weight}, tmp_path / f"{name}.{suffix}")
    index = tmp_path / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": {name: f"{name}.{suffix}" for name in dense}}), encoding="utf-8-sig")
    assert patterns(ns.load(tmp_path)) == {"q": "2:4", "k": "2:4"}
    for places, words in (
        ({"q": f"k.{suffix}"}, "which lacks it"),
        ({"q": f"../{tmp_path.name}/q.{suffix}"}, "folder"),
    ):
        index.write_text(json.dumps({"weight_map": places}))
        with pytest.raises(ValueError, match=words):
            ns.load(tmp_path)


def test_two_checkpoints_in_one_folder_are_not_mixed(tmp_path):
    for name in ("best.pt", "last.pt"):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    with pytest.raises(ValueError, match=r"both 'best\.pt' and 'last\.pt' hold 'w'"):
        ns.load(tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickled_code_is_run(tmp_path):
    torch.save({"w": Touches(tmp_path / "touched")}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(Touches(tmp_path / "touched"), 2))
    torch.save(nn.Linear(2, 2), tmp_path / "c.pt")
    for name, pickled in (("a", ""), ("b", ""), ("c", r"torch\.nn\.modules\.linear\.Linear")):
        with pytest.raises(ValueError, match=rf"{name}\.pt': it holds more than tensors: a pickled {pickled}"):
            ns.load(tmp_path / f"{name}.pt")
    assert not (tmp_path / "touched").exists()


def test_a_cut_or_hostile_state_dict_is_refused(tmp_path):
    csr = torch.sparse_csr_tensor([0, 1, 1], [2], [1.0], (2, 2), check_invariants=False)
    torch.save({"w": csr}, file := tmp_path / "w.pt")
    for size in (None, 500, 0):
        file.write_bytes(file.read_bytes()[:size])
        with pytest.raises(ValueError, match=r"w\.pt': it is cut short, damaged"):
            ns.load(file)


def test_a_state_dict_that_holds_itself_is_refused(tmp_path):
    state = {}
    state["again"] = state
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(ValueError, match="hold themselves"):
        ns.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "0/mlp.up_proj"])
def test_a_file_that_git_lfs_has_not_fetched(tmp_path, name):
    (tmp_path / "0").mkdir()
    (tmp_path / name).write_text("version 1\noid sha256:00\nsize 1\n")
    with pytest.raises(ValueError, match=f"{name}'.*git lfs pull"):
        ns.load(tmp_path)


@pytest.mark.parametrize("module", ["q", "q.weight"], ids=["from 0.9", "before"])
@pytest.mark.parametrize("semi", [True, False])
def test_bitmasks(device, tmp_path, module, semi):
    weight = (pruned if semi else scattered)(960, 92, dtype=torch.bfloat16)  # enough rows to save bytes on a GPU
    tensors = bitmask_tensors(module, weight, semi) | {"q.bias": torch.ones(960)}
    state = ns.load(save_folder(tmp_path, tensors, {"sparsity_config": {}}, "compression_config"), device)
    assert patterns(state) == {"q.bias": None, "q.weight": "2:4" if semi else "unstructured"}
    assert_holds(state["q.weight"], weight.to(device))


@pytest.mark.parametrize("scale", [torch.tensor([0.5]), 2.0 ** -torch.arange(24).remainder(3).view(24, 1).half()])
@pytest.mark.parametrize(("codes", "kind"), [(torch.int8, "int"), (E4M3, "float")])
@pytest.mark.parametrize("quantizes_input", [False, True])
def test_codes_keep_their_8_bits(device, tmp_path, scale, codes, kind, quantizes_input):
    weight = pruned(24, 64)
    tensors = bitmask_tensors("q", weight.to(codes), semi=True) | {"q.weight_scale": scale, "q.input_scale": scale + 1}
    tensors |= {"k.weight": weight.to(codes), "k.weight_scale": scale.clone(), "k.weight_zero_point": torch.zeros(1)}
    inputs = {"num_bits": 8, "type": kind} if quantizes_input else None
    state = ns.load(save_folder(tmp_path, tensors, scheme(inputs=inputs)), device)
    assert patterns(state) == {"k.weight": "2:4", "q.weight": "2:4"}
    for w in state.values():
        assert (w.storage_dtype, w.activations) == (codes, codes if quantizes_input else None)
        assert_same(w.to_dense(), (weight * scale).to(device, torch.bfloat16))


@pytest.mark.parametrize(
    ("words", "config", "changes"),
    [
        ("group scales", scheme({"strategy": "group", "group_size": 16}), {}),
        ("group scales", None, {"q.weight_scale": torch.ones(24, 4)}),
        ("zero points", scheme({"symmetric": False}), {}),
        ("zero points", None, {"q.weight_zero_point": torch.ones(1)}),
        ("4 bits", scheme({"num_bits": 4}), {}),
        ("marlin-24", scheme(format="marlin-24"), {}),
        ("transforms", scheme(transform_config={"config_groups": {"v": {}}}), {}),
        ("quantized by 'gptq'", {"quant_method": "gptq"}, {}),
        ("weight_scale is missing", None, {"q.weight_scale": None}),
        ("scale", None, {"q.weight_scale": torch.tensor([torch.nan])}),
        ("lacks its 'shape'", None, {"q.shape": None}),
        ("bitmask is uint8", None, {"q.shape": torch.tensor([24, 2**20])}),
        ("limit of", None, {"q.shape": torch.tensor([2**40, 64])}),
        ("1536 bits set, for 768", None, {"q.bitmask": torch.full((24, 8), 255, dtype=torch.uint8)}),
        ("row offsets disagree", None, {"q.row_offsets": torch.arange(24)}),
    ],
)
def test_what_is_refused_of_compressed_tensors(tmp_path, words, config, changes):
    tensors = bitmask_tensors("q", pruned(24, 64).to(torch.int8)) | {"q.weight_scale": torch.ones(1)} | changes
    save_folder(tmp_path, {name: each for name, each in tensors.items() if each is not None}, config)
    with pytest.raises(ValueError, match=f"load: '{tmp_path}/.*{words}"):
        ns.load(tmp_path)


def factors():
    a, b = scattered(32, 16, dtype=torch.half), scattered(16, 48, dtype=torch.half)
    b[-2:] = 0
    return a, b


def test_both_layouts_of_double_sparse_kernel(device, tmp_path):
    a, b = factors()
    save_sparsified_linear(tmp_path / "0" / "mlp.up_proj", a, b)
    (tmp_path / "1" / "old").mkdir(parents=True)
    for name, factor in (("a", a), ("b", b)):
        torch.save(factor.to_sparse_csr(), tmp_path / "1" / "old" / name)
    with torch.device("meta"):
        state = ns.load(tmp_path, device)
    assert patterns(state) == {"0.mlp.up_proj.weight": "double", "1.old.weight": "double"}
    for w in state.values():
        assert_same(w.to_dense(), (a @ b).to(device))
    (tmp_path / "1" / "old" / "b").unlink()
    with pytest.raises(ValueError, match="its factor b is missing"):
        ns.load(tmp_path)


def test_single_layers_load_into_a_whole_model(tmp_path):
    a, b = factors()
    save_sparsified_linear(tmp_path / "1" / "up", a, b)
    blocks = nn.ModuleList(nn.ModuleDict({"up": nn.Linear(48, 32)}) for _ in range(12))
    ns.load_into(nn.ModuleDict({"layers": blocks}), tmp_path)
    assert [index for index, block in enumerate(blocks) if isinstance(block.up.weight, ns.SparseWeight)] == [1]
    assert_same(blocks[1].up.weight.detach().to_dense(), (a @ b).float())


@pytest.mark.parametrize(
    ("changes", "words"), [({"n": 40}, "column"), ({"m": 31}, "33 row offsets"), ({"k": 2**40}, "limit of")]
)
def test_a_sparsified_linear_that_contradicts_itself(tmp_path, changes, words):
    save_sparsified_linear(tmp_path / "0" / "up", *factors(), **changes)
    with pytest.raises(ValueError, match=rf"0/up', '0\.up\.weight': .*{words}"):
        ns.load(tmp_path)


def test_a_cut_sparsified_linear_is_not_passed_over(tmp_path):
    layer = save_sparsified_linear(file := tmp_path / "0" / "up", *factors())
    save_sparsified_linear(tmp_path / "0" / "whole", *factors())
    for size in (1000, 20, 0):
        file.write_bytes(file.read_bytes()[:size])
        with pytest.raises(ValueError, match=r"0/up'.* it is cut short"):
            ns.load(tmp_path)
    torch.save(layer.state_dict(), tmp_path / "state.pt")
    with pytest.raises(ValueError, match="state dict lacks its sizes"):
        ns.load(tmp_path / "state.pt")


def test_a_matrix_file(tmp_path):
    (tmp_path / "w.smtx").write_text("2, 4, 3\n0 3 3\n0 1 3\n")
    assert_holds(ns.load(tmp_path / "w.smtx")["w.smtx"], torch.tensor([[1.0, 1, 0, 1], [0, 0, 0, 0]]))


@pytest.mark.parametrize("name", ["dense-with-zeros", "bitmask", "bitmask-24", "bitmask-24-fp8"])
def test_a_model_that_other_tools_saved(device, name):
    expected, state = load_file(sample("dense-with-zeros") / "model.safetensors", device), ns.load(sample(name), device)
    assert patterns(state) == {key: "2:4" if "_proj" in key else None for key in expected}
    for key, tensor in state.items():
        error = (tensor.to_dense() - expected[key]).float().norm() / expected[key].float().norm()
        assert error <= (0.04 if "fp8" in name and "_proj" in key else 0), key


def test_layers_that_double_sparse_kernel_saved(device):
    expected = load_file(sample("double-sparse-expected.safetensors"), device)
    state = ns.load(sample("double-sparse"), device)
    assert patterns(state) == dict.fromkeys(expected, "double")
    for name, w in state.items():
        torch.testing.assert_close(w.float().to_dense(), expected[name])
