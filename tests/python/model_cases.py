"""What the tests of converted models share: formats to convert to, and a record of the ops that run."""

import copy
from contextlib import contextmanager

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode

import nullskip as ns
from front_end import assert_near
from nullskip._format import ACTIVATIONS
from nullskip._layers import find_layers

INT8 = "int8"

# The pattern, and sparsify's options.
FORMATS = {
    "2:4": ("2:4", {}),
    "blocks": ("block:16", {}),
    "int8 weights": ("block:16", {"dtype": torch.int8}),
    INT8: ("block:16", {"dtype": torch.int8, "activations": torch.int8}),
}


SHARING = ("unstructured", "double")  # the forms whose layers run together


def factorized(model, wanted, sparsity):
    """Gives layers the double weight a @ b, where b is a shuffled diagonal and a little more. Returns a dense copy."""
    dense = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and wanted(name, layer):
            weight, eye = layer.weight.detach(), torch.eye(layer.in_features)
            order = torch.randperm(layer.in_features)
            b = (eye + ns.prune(torch.randn_like(eye), "unstructured", 0.75) / 64)[order].to(weight)
            w = ns.pack((ns.prune(weight, "unstructured", sparsity)[:, order.to(weight.device)], b))
            layer.weight = torch.nn.Parameter(w)
            dense.get_submodule(name).weight.data = w.to_dense()
    return dense


def converted(model, form="2:4", sparsity=0.5, **options):
    """Prunes and converts a model. Returns it, and a dense copy with the same weights."""
    if form == "double":
        dense = factorized(model, options.get("filter", lambda *_: True), sparsity)
        ns.sparsify(model, filter=lambda *_: False)
        return model, dense
    pattern, types = (form, {}) if form == "unstructured" else FORMATS[form]
    for layer in find_layers(model):
        if layer.obstacle is None:
            layer.matrix().copy_(ns.prune(layer.matrix(), pattern, sparsity))
    dense = copy.deepcopy(model)
    ns.sparsify(model, pattern, **types, **options)
    return model, dense


def assert_close(actual, expected, form):
    """Equal up to rounding, which in int8 is as coarse as in bfloat16."""
    assert actual.dtype == expected.dtype
    if INT8 in form:
        actual, expected = actual.bfloat16(), expected.bfloat16()
    assert_near(actual, expected)


def _product(op, args):
    """For one of our products, [its activation].

    That of two layers in one op is marked as "mlp gelu", say, and layers that share an input give a tuple of theirs.
    """
    names = [argument.name for argument in op._schema.arguments] if hasattr(op, "_schema") else []
    if op in (torch.ops.nullskip.linear_together.default, torch.ops.nullskip.gated_linear.default):
        codes = [
            args[names.index(f"activation{i}")] for i in range(args[names.index("count")] if "count" in names else 2)
        ]
        return [tuple(ACTIVATIONS[code] for code in codes)]
    if op is torch.ops.nullskip.double_linear.default:
        return [ACTIVATIONS[args[names.index("activation")]]]
    if op not in (torch.ops.nullskip.linear.default, torch.ops.nullskip.mlp.default):
        return []
    activation = ACTIVATIONS[args[names.index("activation")]]
    return [activation if op is torch.ops.nullskip.linear.default else f"mlp {activation}"]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.products, self.others = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if ns.SparseWeight in types:
            return NotImplemented  # lets the weight's handler run, and shows us the ops that it calls
        result = func(*args, **(kwargs or {}))
        self.products += (product := _product(func, args))
        self.others += [] if product else [func]
        return result


@contextmanager
def runs(*products):
    """Asserts which sparse products the block runs, each named by its activation. Gives a list of all other ops."""
    with _Recorder() as recorder:
        yield recorder.others
    assert recorder.products == list(products)


class Compiler:
    """Takes every step of torch.compile but the slow generation of code, and keeps each graph's sparse products."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []
        self._backend = aot_autograd(fw_compiler=self._keep)

    def __call__(self, model):
        return torch.compile(model, fullgraph=True, backend=self._backend)

    def _keep(self, module, _inputs):
        self.graphs.append([name for node in module.graph.nodes for name in _product(node.target, node.args)])
        return make_boxed_func(module.forward)
