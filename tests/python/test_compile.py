import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config as inductor_config

import nullskip as ns
from front_end import GRAD_MODES, assert_near, assert_same, integers, mlp, pruned, sparse_and_dense, traced


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize("mode", GRAD_MODES)
def test_token_counts_change_without_recompiling(device, mode):
    model, dense = sparse_and_dense(mlp(device))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = traced(model, backend=counter)
    with mode():
        for tokens in (3, 4, 17, 300):
            x = torch.randn(2, tokens, 32, device=device)
            assert_near(compiled(x), dense(x))
    assert counter.frame_count == 2, "one graph for the first count, and one for all others"


# Without this, inductor spends most of a minute finding out which SIMD instructions the C++ compiler has.
@inductor_config.patch({"cpp.vec_isa_ok": False})
def test_inductor_gives_eager_s_values_and_strides_and_refuses_backward(device):
    if device == "cpu" and shutil.which("g++") is None:
        pytest.skip("inductor needs a C++ compiler")
    model, _ = sparse_and_dense(mlp(device, torch.float16))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for tokens in (3, 130):
        x = torch.randn(tokens, 2, 32, device=device, dtype=torch.float16).transpose(0, 1)
        y, expected = compiled(x), model(x)
        assert_near(y, expected)
        assert y.stride() == expected.stride()
    with pytest.raises(NotImplementedError, match="no gradients"):
        y.sum().backward()


def test_layers_with_different_masks_compile_once(device):
    counter = CompileCounterWithBackend("aot_eager")
    apply = traced(lambda layer, x: layer(x).relu(), backend=counter)
    x = torch.randn(3, 32, device=device)
    for zeros in range(32):
        layer = nn.Linear(32, 32, device=device)
        layer.weight.data[:zeros] = 0
        layer, dense = sparse_and_dense(layer)
        assert_near(apply(layer, x), dense(x).relu())
    assert counter.frame_count == 1


def test_weights_that_look_alike_but_are_stored_differently_are_told_apart(device):
    dense, x = pruned(16, 16, device), integers(3, 16, device=device)
    compiled = traced(lambda x, w: F.linear(x, w))  # noqa: PLW0108  (torch.compile needs a Python frame)
    for storage in (torch.float16, torch.bfloat16):
        assert_same(compiled(x, ns.pack(dense, dtype=storage)), F.linear(x, dense))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_functions_and_products_compile(device, mode):
    def everything(x, w, bias, out):
        ns.linear(x, w, residual=out, out=out)
        fused = ns.linear(x, w, bias, activation="relu", residual=bias, out_dtype=torch.float16)
        return fused, out, x @ w.t(), w @ x.t(), torch.addmm(bias, x, w.T, alpha=2), w.to_dense()

    w, bias = ns.pack(pruned(24, 37, device)), integers(24, device=device)
    compiled = traced(everything, dynamic=True)
    with mode():
        for tokens in (3, 5):
            x, out = integers(tokens, 37, device=device), integers(tokens, 24, device=device)
            for actual, expected in zip(compiled(x, w, bias, out.clone()), everything(x, w, bias, out), strict=True):
                assert_same(actual, expected)


@pytest.mark.parametrize("function", [F.linear, ns.linear], ids=["F.linear", "ns.linear"])
def test_a_compiled_backward_is_an_error_if_the_weight_is_not_frozen(device, function):
    operands = [integers(3, 37, device=device), ns.pack(pruned(24, 37, device)), integers(24, device=device)]
    operands[1].requires_grad_()
    y = traced(lambda *arguments: function(*arguments).relu())(*operands)
    assert_same(y, function(*operands).relu())
    with pytest.raises(NotImplementedError, match="no gradients"):
        y.sum().backward()


def test_packing_inside_a_compiled_function_breaks_the_graph_and_nothing_else(device):
    dense, x = pruned(24, 37, device), integers(3, 37, device=device)
    compiled = traced(lambda x, dense: F.linear(x, ns.pack(ns.prune(dense, "2:4"))), fullgraph=False)
    assert_same(compiled(x, dense), F.linear(x, dense))


def test_autocast_compiles(device):
    model, dense = sparse_and_dense(mlp(device))
    x = torch.randn(3, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_near(traced(model)(x), dense(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_self_and_cross_attention_compile(device, mode):
    model, dense = sparse_and_dense(nn.TransformerDecoderLayer(64, 4, 64, batch_first=True, device=device).eval())
    x, memory = torch.randn(2, 3, 64, device=device), torch.randn(2, 5, 64, device=device)
    expected = dense(x, memory)
    with mode():
        assert_near(traced(model)(x, memory), expected)


def recording(inputs):
    """A backend that adds the x of each of our products to `inputs`."""

    def record(graph, _examples):
        products = graph.graph.find_nodes(op="call_function", target=torch.ops.nullskip.linear.default)
        inputs.extend(node.args[0].meta["val"] for node in products)
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=record)


@pytest.mark.parametrize("linear", [F.linear, ns.linear])
def test_a_transposed_input_is_copied_in_the_graph_and_not_in_the_op(device, linear):
    weight = ns.prune(torch.randn(64, 64, device=device), "2:4")
    w, x, inputs = ns.pack(weight, "2:4"), torch.randn(2, 3, 64, device=device), []
    compiled = traced(lambda x: linear(x.transpose(0, 1), w), backend=recording(inputs))
    assert_near(compiled(x), F.linear(x.transpose(0, 1), weight))
    assert [each.is_contiguous() for each in inputs] == [True]


def test_attention_s_transposed_input_is_copied_in_the_graph_and_not_in_the_op(device):
    layer = nn.TransformerDecoderLayer(64, 4, 64, batch_first=True, device=device).eval().requires_grad_(False)
    model, dense = sparse_and_dense(layer)
    inputs = []
    x, memory = torch.randn(2, 3, 64, device=device), torch.randn(2, 5, 64, device=device)
    with torch.no_grad():
        assert_near(traced(model, backend=recording(inputs))(x, memory), dense(x, memory))
    assert (3, 2, 64) in [each.shape for each in inputs]
    assert all(each.is_contiguous() for each in inputs)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, :2]])
def test_a_token_count_that_depends_on_data_compiles(device, view):
    model, dense = sparse_and_dense(mlp(device))
    compiled = traced(lambda x, chosen: model(view(x[chosen])))
    x = torch.randn(6, 5, 32, device=device)
    for count in (3, 1):
        chosen = torch.arange(6, device=device) < count
        with torch.no_grad():
            assert_near(compiled(x, chosen), dense(view(x[chosen])))


def test_a_compiled_model_sees_new_weights_and_moves(device):
    (model, _), (other, dense) = sparse_and_dense(mlp(device)), sparse_and_dense(mlp(device))
    compiled, x = traced(model), torch.randn(3, 32, device=device)
    with torch.no_grad():
        compiled(x)
        model.load_state_dict(other.state_dict())
        assert_near(compiled(x), dense(x))
        model.half()
        assert_near(compiled(x.half()), dense(x).half())
