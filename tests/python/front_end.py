"""What the tests of the PyTorch front end share."""

import copy
import io
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import nullskip as ns
from nullskip._layers import find_layers

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
GRAD_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def integers(*shape, device="cpu", dtype=torch.float32):
    """From -2, -1, 1 and 2, so that products over up to 100 columns are exact in every type."""
    return (torch.randint(1, 3, shape) * (torch.randint(0, 2, shape) * 2 - 1)).to(device, dtype)


def pruned(out_features, in_features, device="cpu", dtype=torch.float32):
    """Small integers under a random 2:4 mask."""
    mask = ns.prune(torch.randn(out_features, in_features), "2:4") != 0
    return (integers(out_features, in_features) * mask).to(device, dtype)


def in_blocks(out_features, in_features, block=(16, 16), device="cpu", dtype=torch.float32, kept=None):
    """Small integers in `kept` random blocks, or in half of them, and -0.0 for half of the zeros."""
    grid = -(-out_features // block[0]), -(-in_features // block[1])
    count = grid[0] * grid[1]
    mask = torch.randperm(count).view(grid) < ((count + 1) // 2 if kept is None else kept)
    mask = mask.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:out_features, :in_features]
    return (integers(out_features, in_features) * mask).to(device, dtype)


def scattered(out_features, in_features, device="cpu", dtype=torch.float32, sparsity=0.5):
    """Small integers in random places, and -0.0 for half of the zeros."""
    size = out_features * in_features
    mask = torch.randperm(size).view(out_features, in_features) >= round(size * sparsity)
    return (integers(out_features, in_features) * mask).to(device, dtype)


def prune_model(model):
    for layer in find_layers(model):
        if layer.obstacle is None:
            layer.matrix().copy_(ns.prune(layer.matrix(), "2:4"))
    return model


def sparse_and_dense(model, **options):
    """Prunes and converts a model. Returns it, and a dense copy with the same weights."""
    dense = copy.deepcopy(prune_model(model))
    ns.sparsify(model, **options)
    return model, dense


def mlp(device="cpu", dtype=torch.float32):
    layers = nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 24, bias=False)
    return nn.Sequential(*layers).to(device, dtype)


def assert_same(actual, expected):
    assert expected.count_nonzero() > 0, "the reference is trivial"
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected):
    """Equal up to the rounding of a few layers, on the scale of the largest value."""
    scale = expected.abs().max().item()
    assert scale > 0, "the reference is trivial"
    tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}[expected.dtype]
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def assert_holds(w, dense):
    """Through a kernel too, which unlike to_dense() refuses the layout of another device."""
    assert isinstance(w, ns.SparseWeight)
    assert_same(w.detach().to_dense(), dense)
    x = integers(3, dense.shape[1], device=dense.device, dtype=dense.dtype)
    assert_same(F.linear(x, w).detach(), F.linear(x, dense))


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


class Altered:
    """Pickles as the weight `w` does, but for some changes."""

    def __init__(self, w, version=None, **changes):
        restore, (own_version, state) = w.__reduce_ex__(2)
        self.reduced = restore, (version or own_version, {**state, **changes})

    def __reduce__(self):
        return self.reduced


def traced(function, **options):
    """Takes every step of torch.compile but the slow generation of code."""
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def captured(function, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = function()
    return graph, output


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.products = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if ns.SparseWeight in types:
            return NotImplemented  # lets the weight's handler run, and shows us the ops that it calls
        result = func(*args, **(kwargs or {}))
        self.ops.append(func)
        self.products += args[2] if func.name() == "nullskip::linear_together" else _PRODUCTS.get(func.name(), 0)
        return result


_PRODUCTS = {
    "nullskip::linear": 1,
    "nullskip::linear_transposed": 1,
    "nullskip::scaled_linear": 1,
    "nullskip::double_linear": 1,
    "nullskip::mlp": 2,
    "nullskip::gated_linear": 2,
}


@contextmanager
def runs_sparse(products):
    """Asserts that the block runs so many sparse products, and unpacks no weight. Gives the list of its ops."""
    with _Recorder() as recorder:
        yield recorder.ops
    assert recorder.products == products, f"{recorder.products} sparse products ran, not {products}"
    assert torch.ops.nullskip.unpack.default not in recorder.ops, "a weight was unpacked"
