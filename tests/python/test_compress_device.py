"""`compress` with `device=`: the work is on one device, and the model on another."""

import copy

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import nullskip as ns
from architectures import MODELS, deep, inputs
from front_end import assert_same
from nullskip._compress.blocks import find_blocks, find_chains
from nullskip._compress.calibration import Batch
from nullskip._compress.replay import Replay
from nullskip._compress.settings import replayable
from nullskip._layers import find_layers


class Scaled(nn.Module):
    """It has a tensor of each kind: parameters, a buffer, a plain attribute, and arguments of floats and integers."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.register_buffer("shift", torch.randn(width))
        self.scale = torch.rand(width)

    def forward(self, x, order):
        return x + self.down((self.up(x.gather(1, order)) * self.scale + self.shift).relu())


class Stack(nn.Module):
    def __init__(self, depth=2, width=64):
        super().__init__()
        self.blocks = nn.ModuleList(Scaled(width) for _ in range(depth))

    def forward(self, x):
        order = torch.arange(x.shape[1]).flip(0).expand(x.shape)
        for block in self.blocks:
            x = block(x, order)
        return x


def padded(name):
    return inputs(name, "cpu") | ({} if name == "vit" else {"attention_mask": torch.ones(2, 7).long().tril(4)})


def assert_alike(report, expected, method):
    """Devices round differently. A mask may then differ in a few places, and only one may keep a reconstruction."""
    assert [row.pattern for row in report] == [row.pattern for row in expected]
    assert not [row.note for row in report if "not reconstructed" in row.note]
    errors, wanted = ([row.error for row in rows if row.error is not None] for rows in (report, expected))
    assert len(errors) == len(wanted) > 0
    assert sum(errors) == pytest.approx(sum(wanted), rel=0.5 if method == "auto" else 0.05)


class OneDevice(TorchDispatchMode):
    """Fails where a GPU would: on an op that mixes devices. The meta device lets many pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [*MODELS, "own"])
def test_a_block_takes_all_that_it_needs_to_the_other_device(name):
    model, keywords = (Stack(), {"x": torch.randn(4, 64)}) if name == "own" else (deep(name, "cpu"), padded(name))
    batches, found = [Batch((), keywords)], []
    with torch.no_grad(), replayable(model):
        blocks = find_blocks(model, [layer for layer in find_layers(model) if layer.obstacle is None])
        for chain in find_chains(model, blocks, batches):
            calls, before = chain.record(model, batches, lambda: None), []
            for block in chain.blocks:
                replay = Replay(block, calls[block], torch.device("meta"))
                with OneDevice():
                    before = replay.outputs({}, before)
                found.append(before[0][0].device.type)
    assert found == ["meta"] * len(blocks)
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_the_models_own_device_changes_nothing(device):
    model, calibration = deep("llama", device), torch.randint(64, (32, 32))
    usual = copy.deepcopy(model)
    ns.compress(model, "2:4", calibration=calibration, device=device)
    ns.compress(usual, "2:4", calibration=calibration)
    for ours, theirs in zip(model.parameters(), usual.parameters(), strict=True):
        assert_same(ours.to_dense(), theirs.to_dense())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("on_host", "method"), [(True, "admm"), (True, "auto"), (False, "auto")])
def test_the_model_stays_where_it_is(cuda, name, on_host, method):
    home, work = ("cpu", cuda) if on_host else (cuda, "cpu")
    model, calibration = deep(name, home), [padded(name) for _ in range(8)]
    expected = ns.compress(copy.deepcopy(model), "2:4", method=method, calibration=calibration)
    assert_alike(ns.compress(model, "2:4", method=method, calibration=calibration, device=work), expected, method)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {home}
    assert model(**inputs(name, home)).logits.isfinite().all()


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("2:4", {"dtype": torch.int8, "activations": torch.int8}),
        ("block:16", {"method": "sparsegpt"}),
        ("unstructured", {"method": "wanda", "dtype": torch.float8_e4m3fn}),
        ("double", {}),
    ],
)
def test_every_form_comes_back_to_the_host(cuda, pattern, options):
    model, x = Stack(), torch.randn(512, 64)
    ns.compress(model, "2:4", method="magnitude", filter=lambda name, _: name == "blocks.0.up", device=cuda)
    usual, calibration = copy.deepcopy(model), x.split(128)
    expected = ns.compress(usual, pattern, 0.5, calibration=calibration, **options)
    report = ns.compress(model, pattern, 0.5, calibration=calibration, device=cuda, **options)
    assert_alike(report, expected, options.get("method", "auto"))
    with torch.no_grad():
        assert (model(x) - usual(x)).norm() < (usual(x) - x).norm()


def test_the_gpu_holds_one_block_whatever_the_depth(cuda):
    def peak(depth):
        model, start = Stack(depth, 512), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        ns.compress(model, "2:4", calibration=torch.randn(2, 64, 512).unbind(), device=cuda)
        return torch.cuda.max_memory_allocated() - start

    peak(3)  # The libraries take their workspaces.
    block_bytes = 2 * 512 * 512 * 4
    assert block_bytes < peak(16) < peak(3) + 2 * block_bytes
