"""Real architectures, built small."""

import copy
import os
import pickle
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file

import nullskip as ns
from architectures import MODELS, SIZES, TOKENS, build, inputs
from front_end import assert_near, captured, prune_model, runs_sparse, sparse_and_dense
from model_cases import INT8, SHARING, Compiler, assert_close, converted, runs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_sparse(device, name, dtype):
    model, dense = sparse_and_dense(build(name, "cpu"))
    model.to(device, dtype)
    arguments = inputs(name, device, dtype)
    with torch.inference_mode(), runs_sparse(MODELS[name][2]):
        logits = model(**arguments).logits
    assert_near(logits, dense.to(device, dtype)(**arguments).logits)
    assert list(model.state_dict()) == list(dense.state_dict())


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_generate_gives_the_dense_logits(device, name):
    model, dense = sparse_and_dense(build(name, device))
    ids = inputs(name, device)["input_ids"]
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (each.generate(ids, attention_mask=torch.ones_like(ids), **options) for each in (model, dense))
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits))


def test_conv1d_is_pruned_along_its_inputs_and_the_tied_head_is_reported():
    model = prune_model(build("gpt2", "cpu"))
    rows = {row.name: row for row in ns.sparsify(model)}
    weight = model.transformer.h[0].mlp.c_fc.weight
    assert (weight.shape, rows["transformer.h.0.mlp.c_fc.weight"].shape) == ((32, 128), (128, 32))
    assert (weight.to_dense().view(8, 4, 128).count_nonzero(1) == 2).all()
    assert rows["lm_head.weight"].note == "it is tied to transformer.wte.weight, which must stay dense"
    assert model.lm_head.weight is model.transformer.wte.weight


def test_safetensors_is_refused_before_it_touches_a_file(device, tmp_path):
    model, dense = sparse_and_dense(build("gpt2", device))
    dense.save_pretrained(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(TypeError, match=r"safetensors.* cannot store it.*nullskip\.save"):
        save_file(model.transformer.state_dict(), tmp_path / "model.safetensors")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_model_that_is_saved_dense_converts_again(device, tmp_path):
    model, _ = sparse_and_dense(build("gpt2", device))
    model.save_pretrained(tmp_path, state_dict={name: value.to_dense() for name, value in model.state_dict().items()})
    loaded, arguments = type(model).from_pretrained(tmp_path).to(device), inputs("gpt2", device)
    ns.sparsify(loaded)
    with runs_sparse(4):
        logits = loaded(**arguments).logits
    assert_near(logits, model(**arguments).logits)


def is_mlp(name, _module):
    return any(word in name for word in ("mlp", "ffn", "intermediate", "0.output", "DenseReluDense"))


# The products of each model's MLPs, in 16 bits or more and in int8.
FUSED = {
    "bert": (["gelu", None], ["gelu", None]),
    "distilbert": (["gelu", None], ["mlp gelu"]),
    "gpt2": (["gelu_tanh", None], ["mlp gelu_tanh"]),
    "llama": (["silu", None, None], ["silu", None, None]),
    "vit": (["gelu", None], ["mlp gelu"]),
}


@pytest.mark.parametrize("form", ["2:4", "blocks", INT8])
@pytest.mark.parametrize("name", FUSED)
def test_a_model_s_mlps_are_fused_and_its_outputs_recorded(device, name, form):
    model, dense = converted(build(name, device), form, filter=is_mlp)
    arguments = {**inputs(name, device), "output_hidden_states": True}
    with torch.inference_mode():
        with runs(*FUSED[name][form == INT8]):
            actual = model(**arguments)
        expected = dense(**arguments)
    for a, b in zip((actual.logits, *actual.hidden_states), (expected.logits, *expected.hidden_states), strict=True):
        assert_close(a, b, form)
    assert repr(model) == repr(dense)


@pytest.mark.parametrize("name", FUSED)
def test_copies_of_a_fused_model_compile_to_one_graph(name):
    model, _ = converted(build(name, "cpu"), INT8, filter=is_mlp)
    compiler, arguments = Compiler(), inputs(name, "cpu")
    with torch.no_grad():
        for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close(compiler(each)(**arguments).logits, model(**arguments).logits, INT8)
    assert compiler.graphs == [FUSED[name][1]]


@pytest.mark.parametrize(
    ("act", "name"),
    [
        ("gelu", "gelu"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("relu", "relu"),
        ("silu", "silu"),
        ("quick_gelu", None),
        ("gelu_10", None),
        ("relu2", None),
    ],
)
def test_an_activation_is_known_by_what_it_computes(act, name):
    config = transformers.CLIPVisionConfig(**SIZES, hidden_act=act)
    model, dense = converted(transformers.models.clip.modeling_clip.CLIPMLP(config))
    with runs(name, None):
        y = model(x := 3 * torch.randn(5, 32))
    assert_near(y, dense(x))


QKV, GATE_AND_UP = (None, None, None), ("silu", None)
DECODER_LAYER = [QKV, None, GATE_AND_UP, None]


def is_projection(name, _module):
    return name.endswith("_proj")


def decoder(family, form, device="cpu", layers=1):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    sizes = {**SIZES, "num_hidden_layers": layers, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
    model = model_class(model_class.config_class(**sizes, **TOKENS))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros
            torch.nn.init.normal_(parameter)
    return converted(model.to(device).eval(), form, filter=is_projection)


@pytest.mark.parametrize("form", SHARING)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_a_decoder_runs_layers_that_share_an_input_together(device, family, form):
    model, dense = decoder(family, form, device)
    arguments = inputs("llama", device)
    with torch.inference_mode():
        with runs(*DECODER_LAYER):
            logits = model(**arguments).logits
        assert_near(logits, dense(**arguments).logits)
    assert (repr(model), list(model.state_dict())) == (repr(dense), list(dense.state_dict()))
    fused = [row.fused for row in ns.sparsify(model, filter=is_projection)]
    assert fused[:6] == ["k_proj, v_proj", "q_proj, v_proj", "q_proj, k_proj", "", "silu, up_proj", "gate_proj"]


@pytest.mark.parametrize("form", ["2:4", "blocks"])
def test_other_patterns_leave_attention_alone(form):
    model, _ = decoder("Llama", form)
    assert "forward" not in vars(model.model.layers[0].self_attn)
    with torch.no_grad(), runs(None, None, None, None, "silu", None, None):
        model(**inputs("llama", "cpu"))


def test_2_4_layers_run_together_in_16_bits_on_a_gpu(cuda):
    model, dense = (each.to(cuda, torch.float16) for each in decoder("Llama", "2:4"))
    ns.sparsify(model, filter=is_projection)
    compiler, arguments = Compiler(), {**inputs("llama", cuda), "use_cache": False}
    with torch.no_grad():
        with runs(*DECODER_LAYER):
            logits = model(**arguments).logits
        assert_near(logits, dense(**arguments).logits)
        assert_near(compiler(model)(**arguments).logits, logits)
        assert compiler.graphs == [DECODER_LAYER]
        widened = copy.deepcopy(model).float()  # torch cannot convert parameters that a custom backend has traced
        with runs(None, None, None, None, "silu", None, None):
            widened(**arguments)


def test_copies_of_a_decoder_compile_whole_to_one_graph():
    model, _ = decoder("Llama", "unstructured")
    compiler, arguments = Compiler(), {**inputs("llama", "cpu"), "use_cache": False}
    with torch.no_grad():
        for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_near(compiler(each)(**arguments).logits, model(**arguments).logits)
    assert compiler.graphs == [DECODER_LAYER]


def test_a_decoder_s_layers_share_one_graph(device):
    model, dense = decoder("Qwen3", "double", device, layers=3)
    compiler, arguments = Compiler(), {**inputs("llama", device), "use_cache": False}
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = compiler(layer)
    with torch.no_grad():
        assert_near(model(**arguments).logits, dense(**arguments).logits)
    assert compiler.graphs == [DECODER_LAYER]


@pytest.mark.parametrize("form", SHARING)
def test_a_decoder_layer_replays_in_a_cuda_graph(cuda, form):
    model, dense = (each.half().model for each in decoder("Llama", form, cuda))
    x = torch.randn(1, 1, 32, device=cuda, dtype=torch.float16)
    arguments = {"position_embeddings": model.rotary_emb(x, torch.ones(1, 1, device=cuda)), "attention_mask": None}
    with torch.no_grad():
        dense.layers[0](x, **arguments)  # so that torch has set up its own kernels
        graph, y = captured(lambda: model.layers[0](x, **arguments))
        x.normal_()
        graph.replay()
        assert_near(y[0], dense.layers[0](x, **arguments)[0])


@pytest.mark.parametrize("form", SHARING)
def test_a_trained_model_generates_with_the_pruned_dense_logits(device, form):
    folder = Path(os.environ.get("NULLSKIP_TEST_DATA", "")) / "stories260K"
    if "NULLSKIP_TEST_DATA" not in os.environ or not folder.is_dir():
        pytest.skip("needs stories260K in NULLSKIP_TEST_DATA")
    model = transformers.LlamaForCausalLM.from_pretrained(folder).to(device, torch.float16).eval()
    model, dense = converted(model, form, filter=is_projection)
    weights = [each for each in model.parameters() if isinstance(each, ns.SparseWeight)]
    assert [w.pattern for w in weights] == [form] * 35
    for w in weights if device == "cuda" else ():
        kernel = ns.explain(torch.ones(1, w.shape[1], device=device, dtype=w.dtype), w).kernel
        assert kernel.count("unstructured.cuda.decode.") == (2 if form == "double" else 1), kernel

    ids, steps = transformers.AutoTokenizer.from_pretrained(folder)("Once upon a time").input_ids, 8
    options = {"min_new_tokens": steps, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with runs(*DECODER_LAYER * 5 * steps):
        result = model.generate(torch.tensor([ids], device=device), max_new_tokens=steps, **options)
    with torch.no_grad():  # On the same tokens, since a near tie could send the two models different ways.
        expected = dense(result.sequences[:, :-1]).logits[0, -steps:]
    assert_near(torch.cat(result.logits).half(), expected)


def torchvision_vit():
    model = torchvision.models.VisionTransformer(16, 8, 2, 2, 32, 64, dropout=0.1, num_classes=10)
    torch.nn.init.normal_(model.heads.head.weight)  # it starts as zeros
    return model


def timm_vit():
    return timm.models.VisionTransformer(16, 8, embed_dim=32, depth=2, num_heads=2, num_classes=10, proj_drop_rate=0.1)


@pytest.mark.parametrize(
    ("vit", "attention", "form"),
    [
        (torchvision_vit, False, "blocks"),
        (torchvision_vit, False, INT8),
        (torchvision_vit, True, "2:4"),
        (torchvision_vit, True, INT8),
        (timm_vit, False, "2:4"),
        (timm_vit, True, INT8),
    ],
)
def test_a_vit_is_fused_eagerly_and_compiled(device, vit, attention, form):
    wanted = (lambda name, _: "head" not in name) if attention else is_mlp
    model, dense = converted(vit().to(device).eval(), form, filter=wanted)
    x, compiler = torch.randn(2, 3, 16, 16, device=device), Compiler()
    products = 2 * ([None, None] * attention + (["mlp gelu"] if form == INT8 else ["gelu", None]))
    with torch.no_grad():
        with runs(*products):
            y = model(x)
        assert_close(y, dense(x), form)
        assert_close(compiler(model)(x), y, form)
    assert compiler.graphs == [products]
