"""torch.export of converted models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nullskip as ns
from front_end import assert_near, assert_same
from model_cases import INT8, _product, converted
from processes import output_of

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable", "ignore:No complete tensor")

FORMS = ("2:4", INT8, "unstructured", "double")
TOKENS = ({0: torch.export.Dim("tokens")},)

RUN_SAVED = """
import sys, torch, nullskip
x, *paths = sys.argv[1:]
for path in paths:
    torch.save(torch.export.load(path).module()(torch.load(x)).detach(), path + ".y")
"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(32, 64), nn.Linear(32, 64, bias=False)
        self.mlp = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32))

    def forward(self, x):
        return self.mlp(F.silu(self.gate(x)) * self.up(x))


def block(form, device):
    return converted(Block().to(device).eval(), form)[0]


def products(program):
    return [name for node in program.graph.nodes for name in _product(node.target, node.args)]


def test_every_pattern_with_any_tokens_and_in_a_new_process(device, tmp_path):
    x, expected = torch.randn(9, 32, device=device), {}
    for form in FORMS:
        model = block(form, device)
        for strict in (False, True):
            with torch.no_grad():
                program = torch.export.export(model, (x[:5],), dynamic_shapes=TOKENS, strict=strict)
                assert_same(program.module()(x[:1]), model(x[:1]))
                expected[path := tmp_path / f"{len(expected)}.pt2"] = model(x)
            # An inner tensor that became a constant would be saved without the rest of its storage.
            assert not program.constants, (form, strict)
            assert ("mlp gelu" if form == INT8 else "gelu") in products(program), (form, strict)
            torch.export.save(program, path)
    torch.save(x, tmp_path / "x")
    output_of(RUN_SAVED, tmp_path / "x", *expected)
    for path, y in expected.items():
        assert_same(torch.load(f"{path}.y"), y)


def test_with_gradients_enabled_and_another_state_dict(device):
    model, other, x = block("double", device), block("double", device), torch.randn(5, 32, device=device)
    exported = torch.export.export(model, (x,), strict=True).module()
    exported.load_state_dict(other.state_dict(), assign=True)
    with torch.no_grad():
        assert_same(exported(x), other(x))


def test_a_direct_call_of_linear_keeps_a_double_whole(device):
    class Direct(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = block("double", device).gate.weight

        def forward(self, x):
            return ns.linear(x, self.weight, activation="relu")

    model, x = Direct(), torch.randn(5, 32, device=device)
    with torch.no_grad():
        program = torch.export.export(model, (x,), strict=True)
        assert not program.constants
        assert_same(program.module()(x), model(x))


def test_a_frozen_model_decomposes(device):
    model, x = block("blocks", device).requires_grad_(False), torch.randn(5, 32, device=device)
    program = torch.export.export(model, (x,), dynamic_shapes=TOKENS).run_decompositions()
    assert_same(program.module()(x[:3]), model(x[:3]))


@pytest.mark.parametrize("form", ["2:4", "unstructured"])
def test_attention_that_splits_its_projection(device, form):
    model, dense = converted(nn.TransformerDecoderLayer(32, 2, 64, dropout=0).to(device).eval(), form)
    inputs = torch.randn(5, 2, 32, device=device), torch.randn(7, 2, 32, device=device)
    assert isinstance(model.multihead_attn.in_proj_weight, ns.SparseWeight)
    with torch.no_grad():
        assert_near(torch.export.export(model, inputs).module()(*inputs), dense(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_the_length_of_a_sequence_may_vary(device, strict):
    model = block("2:4", device).requires_grad_(False)
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    program = torch.export.export(model, (torch.randn(3, 6, 32, device=device),), dynamic_shapes=sizes, strict=strict)
    x = torch.randn(9, 2, 32, device=device).transpose(0, 1)
    assert_near(program.module()(x), model(x))
