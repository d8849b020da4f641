"""Swapping the layers for training into a model, and back out."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import nullskip as ns
from front_end import assert_near, mlp, prune_model, reloaded, runs_sparse, sparse_and_dense
from nullskip import cli
from nullskip.train import LearnedBlockLinear, SparseLinear, TwoWayLinear, _convert


def language_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=48))
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


def encoder(device):
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0, batch_first=True, device=device)
    return nn.TransformerEncoder(layer, 2)


def train(model, loss_of, masks=(), steps=3):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        for weight, mask in masks:
            weight.grad *= mask
        optimizer.step()
    return torch.stack(losses).detach()


def masks_of(dense, sparse):
    packed = {name for name, weight in sparse.named_parameters() if isinstance(weight, ns.SparseWeight)}
    return [(weight, weight != 0) for name, weight in dense.named_parameters() if name in packed]


def structure(model):
    modules = [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]
    return modules, sorted(model.state_dict())


WAYS = {
    "unfreeze": lambda model: (ns.sparsify(prune_model(model)), ns.train.unfreeze(model))[1],
    "two-way": ns.train.use_two_way,
    "blocks": lambda model: ns.train.learn_blocks(model, "block:16x8", 0.5),
}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fine_tuning_follows_the_masked_dense_model(device, family, tmp_path):
    model, dense = sparse_and_dense(language_model(family).to(device))
    before, masks, tokens = structure(model), masks_of(dense, model), torch.randint(50, (2, 9), device=device)
    ns.train.unfreeze(model)
    model.gradient_checkpointing_enable()

    def loss_of(each):
        return each(tokens, labels=tokens, use_cache=False).loss

    losses = train(model, loss_of)
    assert_near(losses, train(dense, loss_of, masks))
    assert losses[-1] < losses[0]
    model.gradient_checkpointing_disable()
    ns.train.bake(model)
    assert structure(model)[1] == before[1]
    assert [entry[:2] for entry in structure(model)[0]] == [entry[:2] for entry in before[0]]
    model.save_pretrained(tmp_path / "model")
    with torch.no_grad():
        assert_near(type(model).from_pretrained(tmp_path / "model").to(device)(tokens).logits, dense(tokens).logits)


def test_attention_that_reads_its_weights_is_fine_tuned_too(device):
    model, dense = sparse_and_dense(encoder(device))
    before, masks, x = structure(model), masks_of(dense, model), torch.randn(2, 5, 32, device=device)
    report = ns.train.unfreeze(model)
    assert ["dense" in row.note for row in report] == [True, True, False, False] * 2
    twin = copy.deepcopy(model)
    losses = train(model, lambda each: (each(x) - x).square().mean())
    assert_near(losses, train(dense, lambda each: (each(x) - x).square().mean(), masks))
    twin.load_state_dict(reloaded(model.state_dict()))
    for each in (model, twin):
        assert_near(each(x), dense(x))
        ns.train.bake(each)
        assert structure(each) == before
        assert_near(each(x), dense(x))


@pytest.mark.parametrize("way", WAYS)
def test_no_fast_path_bypasses_a_layer(device, way):
    model, x = encoder(device), torch.randn(2, 5, 32, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    WAYS[way](model)
    expected = model(x, src_key_padding_mask=padding).detach()
    with torch.no_grad():
        assert_near(model.eval()(x, src_key_padding_mask=padding)[~padding], expected[~padding])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_baking_keeps_the_result(device, family, way):
    model, tokens = language_model(family).to(device), torch.randint(50, (2, 9), device=device)
    classes = [type(module) for module in model.modules()]
    count = sum(row.pattern is not None for row in WAYS[way](model))
    assert count == (15 if family == "llama" else 8)  # a tied head stays dense
    losses = train(model, lambda each: each(tokens, labels=tokens).loss, steps=6)
    assert losses[-1] < losses[0]
    expected = model(tokens).logits.detach()
    assert sum(row.pattern is not None for row in ns.train.bake(model)) == count
    assert [type(module) for module in model.modules()] == classes
    with torch.no_grad(), runs_sparse(count):
        assert_near(model(tokens).logits, expected)


@pytest.mark.parametrize(
    "swap", [ns.train.use_two_way, lambda model: ns.train.use_two_way(model, "activations"), WAYS["blocks"]]
)
@pytest.mark.parametrize("build", [lambda: language_model("gpt2"), lambda: encoder("cpu"), lambda: nn.Linear(32, 32)])
def test_restoring_gives_the_model_back_as_it_was(swap, build):
    model = build()
    before, parameters = structure(model), list(model.parameters())
    swap(model)
    assert structure(model) != before
    reloaded(model, weights_only=False)
    ns.train.restore(model)
    assert structure(model) == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_restoring_fine_tuned_layers_gives_dense_ones(device):
    model, dense = sparse_and_dense(encoder(device))
    ns.train.unfreeze(model)
    ns.train.restore(model)
    for name, parameter in dense.named_parameters():
        assert torch.equal(model.get_parameter(name), parameter)


def test_a_conv1d_prunes_its_activations_as_a_linear_does(device):
    conv = pytest.importorskip("transformers").pytorch_utils.Conv1D(24, 32).to(device)
    linear = TwoWayLinear(32, 24, device=device, operand="activations")
    linear.load_state_dict({"weight": conv.weight.t(), "bias": conv.bias})
    ns.train.use_two_way(conv, "activations")
    x = torch.randn(9, 32, device=device)
    for layer in (conv, linear):
        layer(x).square().sum().backward()
    assert_near(conv.weight.grad.t(), linear.weight.grad)
    assert "goes on pruning its activations" in str(ns.train.bake(conv))


@pytest.mark.parametrize("way", WAYS)
def test_tied_layers_stay_tied_and_hooks_stay(way):
    model, calls = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), []
    model[1].weight = model[0].weight
    model[1].register_forward_hook(lambda *_: calls.append(1))
    WAYS[way](model)
    assert len(list(model.parameters())) == (4 if way == "blocks" else 3)
    model(torch.ones(32))
    ns.train.bake(model)
    model(torch.ones(32))
    assert model[0].weight is model[1].weight
    assert len(calls) == 2


def test_a_filter_leaves_a_packed_layer_frozen():
    model, _ = sparse_and_dense(mlp())
    report = ns.train.unfreeze(model, dtype=torch.bfloat16, filter=lambda name, _: name == "0")
    assert "1 of 2 layers train sparse" in str(report)
    assert (type(model[0]), type(model[2])) == (SparseLinear, nn.Linear)
    model(torch.randn(3, 32)).sum().backward()
    assert model[0].values.grad.dtype == torch.bfloat16
    assert model[0].values.grad.any()


def test_the_report_says_why_a_layer_is_left():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = nn.MultiheadAttention(16, 2), Doubling(16, 16), TwoWayLinear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
    model = nn.ModuleList(layers)
    report = ns.train.learn_blocks(model, "block:8", 0.5, filter=lambda name, _: name != "3")
    words = ["reads its weights", "reads its weights", "forward of its own", "already", "filter", ""]
    assert all(word in row.note for word, row in zip(words, report, strict=True))
    assert [isinstance(module, LearnedBlockLinear) for module in model] == [False] * 4 + [True]


def test_a_layer_that_would_keep_no_block_stays_dense():
    model = nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64), nn.Linear(64, 10))
    report = ns.train.learn_blocks(model, "block:64", 0.8)
    assert [row.pattern for row in report] == ["block:64", "block:64", None]
    assert "lose every block" in report.layers[2].note
    assert type(model[2]) is nn.Linear


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("pack", [ns.sparsify, lambda model: ns.compress(model, "2:4", method="magnitude")])
def test_packing_a_model_in_training_says_to_bake_it(way, pack):
    model = mlp()
    WAYS[way](model)
    before, report = structure(model), pack(model)
    assert [(row.name, row.pattern) for row in report] == [("0.weight", None), ("2.weight", None)]
    assert all("bake()" in row.note for row in report)
    assert structure(model) == before


def test_a_packed_layer_that_is_left_is_not_shown_as_dense():
    model, _ = sparse_and_dense(mlp())
    _, *rows, _ = str(ns.train.use_two_way(model)).splitlines()
    assert [("packed already" in row, "dense" in row) for row in rows if "weight" in row] == [(True, False)] * 2


def test_an_interrupt_leaves_the_model_as_it_was(monkeypatch):
    model, dense = sparse_and_dense(encoder("cpu"))
    before, x, made = structure(model), torch.randn(2, 5, 32), []

    def interrupted(*arguments):
        if len(made) == 5:
            raise KeyboardInterrupt
        made.append(original(*arguments))
        return made[-1]

    original = _convert._unfreeze
    monkeypatch.setattr(_convert, "_unfreeze", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ns.train.unfreeze(model)
    assert structure(model) == before
    assert_near(model(x), dense(x))


def test_a_refused_bake_leaves_the_model_as_it_was():
    model, _ = sparse_and_dense(mlp())
    ns.train.unfreeze(model)
    before = structure(model)
    nn.init.constant_(model[2].values, torch.nan)
    with pytest.raises(ValueError, match="has the training diverged"):
        ns.train.bake(model)
    assert structure(model) == before


@pytest.mark.parametrize("finish", [ns.train.bake, ns.train.restore])
@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, lambda layer: prune.identity(layer, "weight")])
def test_a_layer_that_torch_has_wrapped_since_does_not_go_back(finish, wrap):
    model = mlp()
    ns.train.use_two_way(model)
    wrap(model[2])
    before = structure(model)
    with pytest.raises(ValueError, match="the layer '2' is parametrized or has a mask"):
        finish(model)
    assert structure(model) == before


def test_an_adapter_is_not_merged_into_a_copy():
    peft = pytest.importorskip("peft")
    model, _ = sparse_and_dense(mlp())
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    ns.train.unfreeze(model)
    x = torch.randn(3, 32)
    expected = model(x).detach()
    with pytest.raises(TypeError, match="a write would be lost"):
        model.merge_and_unload()
    ns.train.restore(model)
    assert_near(model.merge_and_unload()(x), expected)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ns.train.unfreeze(mlp()), ValueError, "no packed layer; call sparsify"),
        (lambda: ns.train.unfreeze(torch.ones(2)), TypeError, "must be an nn.Module"),
        (lambda: ns.train.use_two_way(mlp(), "both"), ValueError, "'weight' or 'activations'"),
        (lambda: ns.train.use_two_way(mlp(), filter="mlp"), TypeError, "must be a function"),
        (lambda: ns.train.learn_blocks(mlp(), "block", 0.5), ValueError, "such as 'block:64'"),
        (lambda: ns.train.learn_blocks(mlp(), "block:8", None), ValueError, "a fraction from 0 to 1"),
        (lambda: ns.train.bake(None), TypeError, "must be an nn.Module"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_save_pretrained_keeps_a_model_that_is_still_training(tmp_path):
    model, _ = sparse_and_dense(language_model("llama"))
    ns.train.unfreeze(model)
    twin, tokens = copy.deepcopy(model), torch.randint(50, (2, 9))
    train(model, lambda each: each(tokens, labels=tokens).loss, steps=1)
    model.save_pretrained(tmp_path / "model")
    ns.load_into(twin, tmp_path / "model")
    assert torch.equal(twin(tokens).logits, model(tokens).logits)


def test_a_model_that_is_still_training_is_not_taken_for_a_finished_one(tmp_path, capsys):
    model, _ = sparse_and_dense(language_model("llama"))
    ns.train.unfreeze(model)
    model.save_pretrained(tmp_path / "model")
    for kind in (type(model), type(model.model)):
        with pytest.raises(ValueError, match=r"in training, with .*\.values'.*bake\(\)"):
            kind.from_pretrained(tmp_path / "model")
    assert cli.main(["convert", str(tmp_path / "model"), "--dense", "-o", str(tmp_path / "plain")]) == 2
    assert "bake()" in capsys.readouterr().err
    assert not (tmp_path / "plain").exists()
