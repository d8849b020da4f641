"""torch's attention and encoder modules, which read their weights directly. Most references take the general path."""

import pickle

import pytest
import torch
from torch import nn

from front_end import GRAD_MODES, assert_near, runs_sparse, sparse_and_dense
from model_cases import FORMATS, INT8, Compiler, assert_close, converted, runs

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

LENGTHS = [5, 2]


def randomized(model):
    """Biases start as zeros and norms as ones, which would hide a mix-up."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter)
    return model.eval()


def padding(device):
    return (torch.arange(5) >= torch.tensor(LENGTHS)[:, None]).to(device)


def nested(x):
    return torch.nested.nested_tensor([sequence[:length] for sequence, length in zip(x, LENGTHS, strict=True)])


def encoder_layer(device, **options):
    return randomized(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, device=device, **options))


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("width", [20, 64])  # only the latter's q, k and v projections are whole tiles
@pytest.mark.parametrize(("kind", "products"), [("self", 2), ("cross", 4), ("three inputs", 4), ("three widths", 4)])
def test_attention_runs_sparse(device, kind, products, width, need_weights, mode):
    kdim, vdim = (12, 24) if kind == "three widths" else (width, width)
    attention = nn.MultiheadAttention(width, 2, kdim=kdim, vdim=vdim, batch_first=True, device=device)
    model, dense = sparse_and_dense(randomized(attention))
    q, k, v = (torch.randn(2, 5, features, device=device) for features in (width, kdim, vdim))
    inputs = {"self": (q, q, q), "cross": (q[:, :3], k, k)}.get(kind, (q, k, v))
    options = {"key_padding_mask": padding(device), "need_weights": need_weights}
    expected = dense(*inputs, **options)
    with mode(), runs_sparse(products):
        output, weights = model(*inputs, **options)
    assert_near(output, expected[0])
    if need_weights:
        assert_near(weights, expected[1])


@pytest.mark.parametrize("form", ["blocks", "int8 weights", INT8])
@pytest.mark.parametrize("width", [40, 64])  # only the latter's q, k and v projections are whole blocks
@pytest.mark.parametrize(("kind", "products"), [("self", 2), ("cross", 4)])
def test_attention_runs_in_blocks(device, kind, products, width, form):
    model, dense = converted(randomized(nn.MultiheadAttention(width, 2, batch_first=True, device=device)), form, 0.6)
    q, k = torch.randn(2, 2, 5, width, device=device)
    inputs = (q, q, q) if kind == "self" else (q, k, k)
    with torch.no_grad(), runs_sparse(products):
        output, _ = model(*inputs, key_padding_mask=padding(device))
    assert_close(output, dense(*inputs, key_padding_mask=padding(device))[0], form)


def test_attention_takes_a_sequence_with_no_batch(device):
    model, dense = sparse_and_dense(randomized(nn.MultiheadAttention(32, 2, device=device)))
    x = torch.randn(5, 32, device=device)
    with runs_sparse(4):
        output = model(x, x, x)[0]
    assert_near(output, dense(x, x, x)[0])


def test_attention_keeps_its_other_options(device):
    attention = nn.MultiheadAttention(32, 4, bias=False, add_bias_kv=True, add_zero_attn=True, device=device)
    model, dense = sparse_and_dense(attention)
    q, k, mask = torch.randn(3, 32, device=device), torch.randn(5, 32, device=device), torch.randn(3, 5, device=device)
    with runs_sparse(4):
        actual = model(q, k, k, attn_mask=mask, average_attn_weights=False)
    for a, b in zip(actual, dense(q, k, k, attn_mask=mask, average_attn_weights=False), strict=True):
        assert_near(a, b)


def test_backward_through_cross_attention_is_an_error(device):
    model, _ = sparse_and_dense(
        nn.MultiheadAttention(32, 4, bias=False, device=device), filter=lambda name, _: not name
    )
    q, k = torch.randn(2, 3, 32, device=device)
    with pytest.raises(NotImplementedError, match="no gradients"):
        model(q, k, k)[0].sum().backward()


@pytest.mark.parametrize("average", [False, True])
def test_attention_takes_nested_tensors(device, average):
    model, dense = sparse_and_dense(randomized(nn.MultiheadAttention(32, 4, batch_first=True, device=device)))
    padded, mask = torch.randn(2, 5, 32, device=device), padding(device)
    expected, expected_weights = dense(padded, padded, padded, mask, average_attn_weights=average)
    x = nested(padded)
    with torch.no_grad(), runs_sparse(2):
        output, weights = model(x, key=x, value=x, average_attn_weights=average)
    assert_near(torch.cat(output.unbind()), expected[~mask])
    assert_near(weights[0], expected_weights[0])
    assert_near(weights[1, ..., :2, :], expected_weights[1, ..., :2, :])
    assert not weights[1, ..., 2:, :].any()


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize(("packed", "products"), [("", 4), ("linear2", 1), ("out_proj", 1)])
def test_the_encoder_layer_s_fast_path_runs_sparse(device, packed, products, mode):
    model, dense = sparse_and_dense(encoder_layer(device), filter=lambda name, _: packed in name)
    x, mask = torch.randn(2, 5, 32, device=device), padding(device)
    expected = dense(x, src_key_padding_mask=mask)
    with mode(), runs_sparse(products):
        assert_near(model(x, src_key_padding_mask=mask), expected)


@pytest.mark.parametrize("given", ["a mask", "a nested tensor"])
@pytest.mark.parametrize(("packed", "products"), [("", 8), ("layers.1", 4), ("layers.1.linear", 2)])
def test_the_encoder_runs_sparse_over_padding(device, packed, products, given):
    """Where its first layer is dense, the encoder itself turns a padding mask into a nested tensor."""
    encoder = randomized(nn.TransformerEncoder(encoder_layer(device), 2))
    model, dense = sparse_and_dense(encoder, filter=lambda name, _: name.startswith(packed))
    x, mask = torch.randn(2, 5, 32, device=device), padding(device)
    expected = dense(x, src_key_padding_mask=mask)
    with torch.no_grad(), runs_sparse(products):
        y = model(x, src_key_padding_mask=mask) if given == "a mask" else model(nested(x)).to_padded_tensor(0)
    assert_near(y[~mask], expected[~mask])


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("last_norm", [False, True])
@pytest.mark.parametrize("case", ["trailing", "leading", "additive", "with a mask", "not nesting", "frozen"])
def test_padded_positions_hold_what_the_dense_encoder_gives(device, case, last_norm, mode):
    norm = nn.LayerNorm(32) if last_norm else None
    encoder = nn.TransformerEncoder(encoder_layer("cpu"), 2, norm, enable_nested_tensor=case != "not nesting")
    model, dense = sparse_and_dense(randomized(encoder).requires_grad_(case != "frozen"))
    model.to(device)
    padded = padding("cpu")
    padded = {"leading": padded.flip(1), "additive": torch.where(padded, -torch.inf, 0)}.get(case, padded)
    inputs = {"src": torch.randn(2, 5, 32), "src_key_padding_mask": padded}
    if case == "with a mask":
        inputs["mask"] = torch.ones(5, 5).triu(1).bool()
    with mode():
        expected = dense(**inputs)
        with runs_sparse(8):
            assert_near(model(**{name: value.to(device) for name, value in inputs.items()}).cpu(), expected)


def test_a_decoder_reads_the_same_padding_after_pickling_and_when_compiled(device):
    model, dense = sparse_and_dense(randomized(nn.Transformer(32, 4, 1, 1, 48, batch_first=True)))
    model = pickle.loads(pickle.dumps(model)).to(device)
    inputs = {"src": torch.randn(2, 5, 32), "tgt": torch.randn(2, 3, 32), "src_key_padding_mask": padding("cpu")}
    moved, unnested = {name: value.to(device) for name, value in inputs.items()}, dense(**inputs)
    torch.compiler.reset()
    with torch.no_grad():
        assert_near(model(**moved).cpu(), dense(**inputs))
        assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(**moved).cpu(), unnested)


def test_a_whole_transformer_runs_sparse_under_autocast(device):
    model, dense = sparse_and_dense(nn.Transformer(64, 4, 1, 1, 128, batch_first=True, device=device).eval())
    source, target = torch.randn(2, 5, 64, device=device), torch.randn(2, 3, 64, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16), runs_sparse(12):
        assert_near(model(source, target).bfloat16(), dense(source, target).bfloat16())


@pytest.mark.parametrize(
    ("options", "masks"),
    [({}, []), ({"norm_first": True}, ["src_key_padding_mask"]), ({"activation": "gelu"}, ["src_mask"])],
)
def test_the_fused_layer_that_torch_compile_reaches_runs_sparse(device, options, masks):
    model, dense = sparse_and_dense(encoder_layer(device, **options), filter=lambda name, _: "linear" in name)
    x, causal = torch.randn(2, 5, 32, device=device), torch.ones(5, 5, device=device).triu(1).bool()
    arguments = {name: causal if name == "src_mask" else padding(device) for name in masks}
    expected = dense(x, **arguments)
    torch.compiler.reset()
    with torch.no_grad():
        assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(x, **arguments), expected)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_encoder_layer_s_mlp_is_fused_on_both_paths(device, form, activation):
    model, dense = converted(encoder_layer(device, activation=activation), form)
    x, compiler = torch.randn(2, 5, 32, device=device), Compiler()
    products = [None, None, *([f"mlp {activation}"] if form == INT8 else [activation, None])]
    expected = dense(x)
    with torch.no_grad():
        with runs(*products):
            y = model(x)
        assert_close(y, expected, form)
        assert_close(compiler(model)(x), expected, form)
    assert compiler.graphs == [products]


@pytest.mark.parametrize("packed", ["linear1", "linear2"])
def test_the_compiled_encoder_layer_takes_half_an_int8_mlp(device, packed):
    model, dense = converted(encoder_layer(device), INT8, filter=lambda name, _: name == packed)
    x, compiler = torch.randn(2, 5, 32, device=device), Compiler()
    with torch.no_grad():
        assert_close(compiler(model)(x), dense(x), INT8)
    assert compiler.graphs == [["relu" if packed == "linear1" else None]]


def test_an_int8_transformer_takes_nested_tensors_and_fuses_its_decoder(device):
    transformer = randomized(nn.Transformer(32, 4, 2, 1, 48, batch_first=True, device=device))
    model, dense = converted(
        transformer, INT8, filter=lambda name, _: "linear" in name and "encoder.layers.0" not in name
    )
    source, target, mask = torch.randn(2, 5, 32, device=device), torch.randn(2, 3, 32, device=device), padding(device)
    masks = {"src_key_padding_mask": mask, "memory_key_padding_mask": mask}
    with torch.no_grad():
        assert_close(model(source, target, **masks), dense(source, target, **masks), INT8)
        with runs("mlp relu"):
            model.decoder(target, source)
