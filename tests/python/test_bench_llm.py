import gc
import json
import weakref
from functools import partial

import pytest
import torch

import nullskip as ns
from nullskip.bench import _llm, _tuner
from nullskip.bench._decoder import Decoder
from nullskip.cli import main

transformers = pytest.importorskip("transformers")

TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "initializer_range": 0.1,
}


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Makes the default model tiny, and holds that each model is gone before the next is made."""
    built, build = [], _llm.build

    def alone(*arguments):
        assert not any(reference() for reference in built)
        model = build(*arguments)
        built.append(weakref.ref(list(model.parameters())[-2]))
        built.append(weakref.ref(_llm.decoder_layers(model)[0]))
        return model

    monkeypatch.setattr(_llm, "LLAMA_2_7B", TINY)
    monkeypatch.setattr(_llm, "ROUNDS", 1)
    monkeypatch.setattr(_llm, "build", alone)
    gc.freeze()  # so that the collection after each model is quick
    yield
    gc.unfreeze()


def bench(capsys, arguments, device="cpu"):
    options = ["--json", "--prompt-tokens", "5", "--new-tokens", "4", "--device", device]
    status = main(["bench", "llm", *arguments.split(), *options])
    return status, json.loads(capsys.readouterr().out)["results"]


def test_each_variant_is_checked_and_timed(capsys, device):
    variants = "2:4 unstructured,0.5 unstructured,0.5,float8_e4m3fn double,0.5 double,0.7,int8"
    status, rows = bench(capsys, f"--no-compile --layers 2 --variant {variants}", device)
    assert (status, [row["problem"] for row in rows]) == (0, [None] * 6)
    assert [row["name"] for row in rows[::5]] == ["dense", "double 70% int8"]
    assert rows[0]["weight_bytes"] == (2 * (96 * 64 + 9 * 64 * 64 + 2 * 64) + 64) * {"cpu": 4, "cuda": 2}[device]
    assert rows[3]["weight_bytes"] < rows[2]["weight_bytes"]
    for row in rows:
        assert row["speedup"] == pytest.approx(rows[0]["ms_per_token"] / row["ms_per_token"])
        assert row["tokens_per_s"] == pytest.approx(1000 / row["ms_per_token"])
        assert row["prompt_ms"] > 0
        assert (row["peak_bytes"] is not None) == (device == "cuda")


def test_semi_and_blocks_in_8_bits(capsys, device):
    status, rows = bench(
        capsys, "--no-compile --variant 2:4 2:4,int8 2:4,float8_e4m3fn block:16,0.5,float8_e4m3fn", device
    )
    assert (status, [row["problem"] for row in rows]) == (0, [None] * 5)
    assert [row["name"] for row in rows[2:]] == ["2:4 int8", "2:4 float8_e4m3fn", "block:16 50% float8_e4m3fn"]
    assert rows[2]["weight_bytes"] == rows[3]["weight_bytes"]
    if device == "cpu":  # A GPU pads so few 8-bit inputs to twice as many.
        assert rows[2]["weight_bytes"] < rows[1]["weight_bytes"]


def test_each_packed_model_is_tuned_before_it_is_compiled(capsys, monkeypatch, device):
    steps, tune = [], _tuner.tune
    monkeypatch.setattr(
        _tuner, "tune", lambda model, tokens, **more: steps.append(tokens) or tune(model, tokens, **more)
    )
    monkeypatch.setattr(Decoder, "compile", lambda *_: steps.append("compile"))
    assert bench(capsys, "--layers 1 --variant 2:4,int8 --tune-kernel-params", device)[0] == 0
    assert steps == ["compile", [1, 5], "compile"]


def test_the_decoder_generates_what_transformers_does(device):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, eos_token_id=None)).to(device).eval()
    prompt = torch.tensor([[5, 9, 17]], device=device)
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    decoder = Decoder(model.requires_grad_(False), prompt, 16)
    for _ in range(2):  # what the first pass leaves in the cache must not count
        assert [call() or int(decoder.token) for call in [decoder.read_prompt, *[decoder.step] * 7]] == expected


def test_each_model_compiles_one_graph_for_all_layers(capsys, monkeypatch):
    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda g, _: graphs.append(None) or g))
    status, _ = bench(capsys, "--variant double,0.5")
    assert (status, len(graphs)) == (0, 2)


@pytest.mark.parametrize("way", ["--no-compile", "--generate"])
def test_a_wrong_variant_is_not_timed_and_the_next_still_runs(capsys, monkeypatch, way):
    sparsify = ns.sparsify

    def damaging(model, **options):
        if options["pattern"] == "2:4":
            model.model.layers[1].self_attn.o_proj.weight.neg_()
        return sparsify(model, **options)

    monkeypatch.setattr(ns, "sparsify", damaging)
    status, rows = bench(capsys, f"{way} --variant 2:4 unstructured,0.6")
    assert (status, [bool(row["ms_per_token"]) for row in rows]) == (1, [True, False, True])
    assert rows[1]["problem"].startswith("wrong result: in the logits")


def test_a_folder_of_another_architecture(capsys, tmp_path):
    pytest.importorskip("rich")
    config = transformers.GPT2Config(n_embd=32, n_layer=3, n_head=2, vocab_size=64, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    arguments = ["bench", "llm", str(tmp_path), "--no-compile", "--device", "cpu", "--layers", "2"]
    assert main([*arguments, "--prompt-tokens", "1", "--new-tokens", "2"]) == 0
    out = capsys.readouterr().out
    for text in (
        "ms a token",
        "tokens a second",
        "prompt ms",
        "weights MiB",
        "2:4 int8",
        "unstructured 50%",
        "double 70% int8",
    ):
        assert text in out
    assert main(arguments) == 2
    assert "the model takes 16 tokens" in capsys.readouterr().err


def test_generate_is_checked_and_timed_past_any_end_of_text(capsys, monkeypatch, tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, vocab_size=64, n_positions=16)
    model = transformers.GPT2LMHeadModel(config)
    model.generation_config.eos_token_id = list(range(64))
    model.save_pretrained(tmp_path)
    lengths, generate = [], transformers.GPT2LMHeadModel.generate

    def counting(*arguments, **options):
        output = generate(*arguments, **options)
        lengths.append(getattr(output, "sequences", output).shape[1])
        return output

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "generate", counting)
    status, rows = bench(capsys, f"{tmp_path} --generate --variant block:16,0.8 2:4,int8")
    assert (status, [row["name"] for row in rows]) == (0, ["dense", "block:16 80%", "2:4 int8"])
    assert lengths == [5 + 1 + 4] * 6  # a check and a round for each
    assert all(row["ms_per_token"] and row["prompt_ms"] for row in rows)


def test_more_tokens_than_a_sliding_window_holds_are_refused(capsys, monkeypatch):
    monkeypatch.setattr(_llm, "LLAMA_2_7B", TINY | {"sliding_window": 8})
    assert main(["bench", "llm", "--json", "--device", "cpu", "--prompt-tokens", "5", "--new-tokens", "4"]) == 2
    assert "window is 8 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("double", "no variant"),
        ("double,70", "not a fraction"),
        ("2:4,0.5", "no variant"),
        ("block,0.5", "block:64"),
        ("double,0.1", "stay dense"),
    ],
)
def test_a_bad_variant_is_refused(capsys, variant, message):
    with pytest.raises(SystemExit):
        main(["bench", "llm", "--variant", variant])
    assert message in capsys.readouterr().err
