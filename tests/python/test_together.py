"""Layers that run as one op because they share an input, and all that must keep them from it."""

import copy
import functools
import gc
import inspect
import linecache
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch import nn

import nullskip as ns
from front_end import assert_near, assert_same
from model_cases import SHARING, Compiler, converted, runs
from nullskip._fusing import methods, together

TWO, THREE = (None, None), (None, None, None)
each_form = pytest.mark.parametrize("form", SHARING)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def doubling(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return 2 * method(*args, **kwargs)

    return wrapper


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(32, 48), nn.Linear(32, 16, bias=False), nn.Linear(32, 16)
        self.norm, self.relu = nn.Tanh(), nn.ReLU(inplace=True)

    @doubling
    def forward(self, x, shape=(-1, 5, 8), *, flip=False):
        self.calls = getattr(self, "calls", 0) + 1
        q = self.q(x).view(shape).transpose(0, 1)
        k = self.norm(self.k(x).view(*shape)).transpose(0, 1)
        v = self.v(x).view(shape).transpose(0, 1)
        return torch.cat([v, k, q] if flip else [q, k, v], 1)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.act = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


PRODUCTS = {Attention: [THREE], Gated: [("silu", None), None]}
both_kinds = pytest.mark.parametrize("build", PRODUCTS)


def tokens(device="cpu"):
    return 3 * torch.randn(2, 5, 32, device=device)


@both_kinds
@each_form
def test_layers_run_together(device, build, form):
    model, dense = converted(build().to(device), form)
    with runs(*PRODUCTS[build]):
        y = model(x := tokens(device))
    assert_near(y, dense(x))
    assert (repr(model), list(model.state_dict())) == (repr(dense), list(dense.state_dict()))


@pytest.fixture
def semi_model(device, monkeypatch):
    """Converts a model to 2:4 in 16 bits. On the CPU its layers are made to run together, as they do on a GPU."""
    for module in (methods, together):
        monkeypatch.setattr(module, "gains_together", is_packed)
    return lambda model: converted(model.to(device, torch.float16), "2:4")


def is_packed(weight):
    return isinstance(weight, ns.SparseWeight)


def test_a_2_4_gate_is_multiplied_within_the_op(device, semi_model):
    model, dense = semi_model(Gated())
    x = tokens(device).half()
    with runs(*PRODUCTS[Gated]) as others:
        y = model(x)
    assert torch.ops.aten.mul.Tensor not in others
    assert_near(y, dense(x))
    assert model(x[:0]).shape == (0, 5, 32)
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), y)


def test_a_gate_of_one_feature_is_broadcast(device, semi_model):
    model = Gated()
    model.gate = nn.Linear(32, 1)
    model, dense = semi_model(model)
    assert_near(model(x := tokens(device).half()), dense(x))


def test_the_method_keeps_its_signature_and_its_self():
    model, dense = converted(Attention(), "unstructured")
    assert inspect.signature(model.forward) == inspect.signature(dense.forward)
    with runs(THREE):
        y = model(x=(x := tokens()), shape=(-1, 2, 4), flip=True)
    assert_near(y, dense(x, (-1, 2, 4), flip=True))
    assert model.calls == 1


def overwrites_its_input(_module, args):
    args[0].neg_()


CHANGES = {
    "hooked q": (lambda m: m.q.register_forward_pre_hook(overwrites_its_input), [None, TWO]),
    "hooked k": (lambda m: m.k.register_forward_pre_hook(overwrites_its_input), [None, None, None]),
    "hooked v": (lambda m: m.v.register_forward_hook(lambda _, __, y: -y), [TWO, None]),
    "wrapped": (lambda m: setattr(m, "q", nn.Sequential(m.q, nn.Tanh())), [None, TWO]),
    "patched": (lambda m: setattr(m.v, "forward", lambda x: -nn.Linear.forward(m.v, x)), [TWO, None]),
    "dense": (lambda m: setattr(m.q, "weight", nn.Parameter(m.q.weight.to_dense())), [TWO]),
    "no module": (lambda m: (delattr(m, "v"), setattr(m, "v", lambda x: x * 1)), [TWO]),
}


@pytest.mark.parametrize(("change", "expected"), CHANGES.values(), ids=CHANGES)
def test_children_are_checked_on_each_call(change, expected):
    model, dense = converted(Attention(), "unstructured")
    change(model)
    change(dense)
    x = tokens()
    with runs(*expected):
        y = model(x.clone())
    assert_near(y, dense(x))


@pytest.mark.parametrize(
    ("child", "expected"), [("gate", [None, None]), ("up", ["silu", None]), ("act", [TWO])], ids=["gate", "up", "act"]
)
def test_a_hooked_child_of_a_gated_mlp_is_called(child, expected):
    model, dense = converted(Gated(), "unstructured")
    for each in (model, dense):
        each.get_submodule(child).register_forward_hook(lambda _, __, y: y + 1)
    with runs(*expected, None):
        y = model(x := tokens())
    assert_near(y, dense(x))


@each_form
def test_gradients_autocast_and_bad_input_are_treated_as_by_each_layer(form):
    model, dense = converted(Attention(), form)
    x = tokens()
    with torch.enable_grad(), runs(*THREE), pytest.raises(NotImplementedError, match="no gradients"):
        model(x).sum().backward()
    with torch.autocast("cpu"), runs(*THREE):
        assert_near(model(x), dense(x))
    with pytest.raises(TypeError, match="linear: x is float64"):
        model(x.double())
    with pytest.raises(ValueError, match=r"linear: .*31"):
        model(x[..., 1:])


def cross(self, x, memory=None):
    q = self.q(x)
    source = memory if memory is not None else x.flip(0)
    if source.dim() == 3:
        k, v = self.k(source), self.v(source)
    return torch.cat([q, k, v], -1)


def other_inputs(self, x, _=None):
    memory = x.flip(0)
    return torch.cat([self.q(x), self.k(memory), self.v(x)], -1)


def rebinds(self, x, _=None):
    q = self.q(x)
    x = q[..., :32]
    return torch.cat([q, self.k(x), self.v(x)], -1)


def writes_in_place(self, x, _=None):
    alias = x[0]
    q = self.q(x)
    alias.neg_()
    k = self.k(x)
    alias += 1
    return torch.cat([q, k, self.v(x)], -1)


def assigns_into_it(self, x, _=None):
    q = self.q(x)
    x[0] = 1
    return torch.cat([q, self.k(x), self.v(x)], -1)


def hands_it_to_a_child(self, x, _=None):
    q = self.q(x)
    alias = self.relu(x)
    k = self.k(x)
    self.relu(alias)
    return torch.cat([q, k, self.v(x)], -1)


def hands_a_child_s_view_of_it_on(self, x, _=None):
    q, k = self.q(x), self.k(x)
    self.relu(self.alias(x))
    return torch.cat([q, k, self.v(x)], -1)


def may_skip_one(self, x, skip=True):
    q = self.q(x)
    k = x if skip else self.k(x)
    return torch.cat([q, k, self.v(x)], -1)


def takes_more_than_three(self, x, _=None):
    return torch.cat([self.norm(x), self.q(x), self.k(x), self.v(x), self.k(x), self.q(x)], -1)


def loops(self, x, _=None):
    for _ in range(2):
        x = torch.cat([self.k(x), self.v(x)], -1)
    return x


FORWARDS = [
    (cross, [None, TWO]),
    (other_inputs, THREE),
    (rebinds, [None, TWO]),
    (writes_in_place, THREE),
    (assigns_into_it, [None, TWO]),
    (hands_it_to_a_child, THREE),
    (hands_a_child_s_view_of_it_on, [TWO, None]),
    (may_skip_one, TWO),
    (takes_more_than_three, [THREE, TWO]),
    (loops, [TWO, TWO]),
]


@pytest.mark.parametrize(("forward", "expected"), FORWARDS, ids=[forward.__name__ for forward, _ in FORWARDS])
def test_only_layers_that_provably_share_an_input_run_together(forward, expected):
    model, dense = converted(
        type("Attention", (Attention,), {"forward": forward, "alias": nn.Identity()})(), "unstructured"
    )
    x = tokens()
    with runs(*expected):
        y = model(x.clone())
    assert_near(y, dense(x))


@pytest.mark.parametrize(("edit", "expected"), [("+", [TWO]), ("-", TWO), ("(", TWO), (None, TWO)])
def test_source_that_has_changed_or_is_gone_is_not_used(tmp_path, edit, expected):
    source, path, scope = "def forward(self, x, _=None):\n    return self.k(x) + self.v(x)\n", tmp_path / "model.py", {}
    exec(compile(source, str(path), "exec"), scope)
    if edit:
        path.write_text(source.replace("+", edit))
    model, dense = converted(type("Attention", (Attention,), {"forward": scope["forward"]})(), "unstructured")
    linecache.clearcache()
    with runs(*expected):
        y = model(x := tokens())
    assert_near(y, dense(x))


def test_a_later_change_to_the_class_holds(monkeypatch):
    model, dense = converted(Attention(), "unstructured")
    monkeypatch.setattr(Attention, "forward", lambda self, x: self.q(x))
    with runs(None):
        assert_near(model(x := tokens()), dense(x))


def test_threads_and_failed_calls_share_nothing():
    """Each thread stops between k and v until the other has its own results waiting."""
    model, dense = converted(Attention(), "unstructured")
    inputs, barrier = [tokens(), tokens()], Barrier(2, timeout=60)
    with model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(tokens())

    def run(x):
        with torch.no_grad():
            return model(x)

    with model.norm.register_forward_pre_hook(lambda *_: [barrier.wait(), None][1]), ThreadPoolExecutor(2) as pool:
        for x, y in zip(inputs, pool.map(run, inputs), strict=True):
            assert_near(y, dense(x))


@each_form
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_children_together(device, form, duplicate):
    model, _ = converted(Attention().to(device), form)
    x = tokens(device)
    twin, expected = duplicate(model), model(x)
    model.q.bias.fill_(9)
    with runs(THREE):
        assert_same(twin(x), expected)
    assert b"nullskip._" not in pickle.dumps(model, protocol=2)


def test_a_model_is_freed_at_once():
    converted(Attention(), "unstructured")
    gc.disable()
    try:
        model, _ = converted(Attention(), "unstructured")
        model(tokens())
        layer = weakref.ref(model.q)
        del model
        assert layer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("build", "form"), [(Attention, "unstructured"), (Gated, "double")])
def test_like_layers_compile_once(device, build, form):
    compiler, x = Compiler(), tokens(device)
    for index in range(10):
        model, dense = converted(build().to(device), form, sparsity=0.4 + index / 100)
        model.calls = 0
        assert_near(compiler(model)(x), dense(x))
    assert compiler.graphs == [PRODUCTS[build]]


@each_form
def test_torch_s_own_attention_splits_its_projection(device, form):
    model = nn.MultiheadAttention(32, 2).to(device)
    dense, x, memory = copy.deepcopy(model), tokens(device), tokens(device)
    a, b = (ns.prune(torch.randn(rows, 32, device=device) / 8, "unstructured", 0.5) for rows in (96, 32))
    model.in_proj_weight = nn.Parameter(ns.pack((a, b) if form == "double" else a))
    dense.in_proj_weight.copy_(model.in_proj_weight.to_dense())
    assert ns.sparsify(model).layers[0].pattern == form
    for source, products in [(x, [None]), (memory, THREE)]:
        with runs(*products):
            y, _ = model(x, source, source)
        assert_near(y, dense(x, source, source)[0])


def test_eight_bit_layers_run_together(device):
    model, dense = converted(Attention().to(device), "unstructured", dtype=torch.int8)
    assert model.q.weight.storage_dtype == torch.int8
    with runs(THREE):
        y = model(x := tokens(device))
    assert_near(y, Attention.forward(model, x))
    assert_near(y.bfloat16(), dense(x).bfloat16())
