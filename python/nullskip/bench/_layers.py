"""`nullskip bench layers`: pruned weights, each beside dense and torch's CSR product."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import nullskip as ns
from nullskip._format import type_name
from nullskip.bench import _machine, _timing, _tuner, _weights
from nullskip.bench._contest import (
    DENSE,
    SUBJECT,
    Case,
    Contender,
    Contest,
    Entry,
    Result,
    Shape,
    check_product,
    measure,
)
from nullskip.bench._weights import Factor, RandomWeights

NAME = "layers"
TWO_DENSE = "two dense"
EVEN = "even mask"
CSR_NAMES = {"cuda": "cuSPARSE", "cpu": "torch CSR"}

_CSR_SLACK = 8  # cuSPARSE may round a row's partial sums

Product = Callable[[Tensor, Any], Tensor]


class Layer:
    """One weight on the device, packed, with what the contests at all token counts share."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        factors = [factor.rounded() for factor in factors]
        self.packed = _weights.pack(factors)
        self.matrices = [factor.matrix for factor in reversed(factors)]  # in the order that x meets them
        self.non_zeros = [int(factor.matrix.count_nonzero()) for factor in factors]

    @cached_property
    def csr(self) -> list[tuple[Tensor, ...]]:
        matrices = [matrix.to_sparse_csr() for matrix in self.matrices]
        return [(each.crow_indices().int(), each.col_indices().int(), each.values()) for each in matrices]

    def traits(self) -> dict[str, Any]:
        sizes, dense_bytes = [m.numel() for m in reversed(self.matrices)], self.packed.numel() * self.packed.itemsize
        return {
            "pattern": self.packed.pattern,
            "inner": len(self.matrices[0]) if len(self.matrices) == 2 else None,
            "density": sum(self.non_zeros) / self.packed.numel(),
            "densities": [count / max(size, 1) for count, size in zip(self.non_zeros, sizes, strict=True)],
            "bytes": self.packed.nbytes,
            "share_of_dense_bytes": self.packed.nbytes / dense_bytes,
        }

    def contender(self, name: str, x: Tensor, cold: bool) -> Contender:
        def calls() -> list[_timing.Call]:
            copies: list[Any] = [self.packed.clone() for _ in range(_copies(self.packed.nbytes, cold))]
            return [partial(ns.linear, x, copy) for copy in copies]

        return Contender(name, calls, _checker(x, self.matrices), ours=True)

    def csr_contenders(self, x: Tensor, cold: bool) -> Iterator[Contender]:
        """At its best: with 32-bit indices, and with x and y feature-major."""

        def calls(product: Product, operand: Tensor) -> list[_timing.Call]:
            def call(matrices: Sequence[Tensor]) -> Tensor:
                return reduce(lambda y, matrix: product(matrix, y), matrices, operand).view(-1, len(x)).t()

            def copy() -> list[Tensor]:
                return [
                    torch.sparse_csr_tensor(*(part.clone() for part in parts), m.shape, check_invariants=False)  # type: ignore[call-arg, arg-type]
                    for parts, m in zip(self.csr, self.matrices, strict=True)
                ]

            nbytes = sum(part.nbytes for parts in self.csr for part in parts)
            return [partial(call, copy()) for _ in range(_copies(nbytes, cold))]

        name, check = CSR_NAMES[x.device.type], partial(_checker(x, self.matrices), slack=_CSR_SLACK)
        if len(x) == 1:
            yield Contender(name, partial(calls, torch.mv, x[0]), check, "mv")
        columns = x.t().clone(memory_format=torch.contiguous_format)
        yield Contender(name, partial(calls, torch.mm, columns), check, "mm", slow=not cold)


@dataclass(frozen=True)
class Label:
    name: str
    kind: str  # layers of one kind share a mean
    sparsity: float | None = None  # as asked for
    skewed: bool = False


class Bench:
    """Dense is timed once for each shape and token count, with no zeros in its weights."""

    def __init__(self, tokens: Sequence[int], device: torch.device, *, csr: bool, tuned: bool = False) -> None:
        self.tokens, self.device, self.csr, self.tuned = tokens, device, csr, tuned
        self._dense: dict[tuple[object, ...], list[Entry]] = {}

    def measure(self, label: Label, layer: Layer, even: Layer | None = None) -> Iterator[Result]:
        packed = layer.packed
        traits = {"name": label.name, "sparsity": label.sparsity, "skewed": label.skewed} | layer.traits()
        traits["x_dtype"] = type_name(packed.dtype)
        if self.tuned:
            _tuner.tune(packed, self.tokens)
        for tokens in self.tokens:
            shape = Shape(packed.shape[0], packed.shape[1], tokens)
            build, group = (
                partial(self._contest, shape, layer, even),
                f"{label.kind}, {tokens:,} token{'s' * (tokens != 1)}",
            )
            case = Case(NAME, f"{label.name} {shape}", shape, packed.storage_dtype, build, group, traits)
            result = measure(case, self.device)
            result.entries += self._dense_entries(case, DENSE, [packed.shape], packed.dtype)
            if len(layer.matrices) == 2 and not shape.is_decode:
                result.entries += self._dense_entries(case, TWO_DENSE, [m.shape for m in layer.matrices], packed.dtype)
            yield result

    def _contest(self, shape: Shape, layer: Layer, even: Layer | None) -> Contest:
        x = RandomWeights(layer.packed.dtype, self.device, seed=1).normal(shape.tokens, shape.in_features)
        contenders = [layer.contender(SUBJECT, x, shape.is_decode)]
        if even is not None:
            contenders.append(even.contender(EVEN, x, shape.is_decode))
        if self.csr:
            contenders += layer.csr_contenders(x, shape.is_decode)
        floor = _machine.read_floor_us(layer.packed.nbytes, self.device) if shape.is_decode else None
        return Contest(contenders, ns.explain(x, layer.packed).kernel, read_floor_us=floor)

    def _dense_entries(self, case: Case, name: str, sizes: Sequence[torch.Size], dtype: torch.dtype) -> list[Entry]:
        def contest() -> Contest:
            random = RandomWeights(dtype, self.device)
            x = random.normal(case.shape.tokens, case.shape.in_features)
            matrices = [random.even(rows, columns, 1) for rows, columns in sizes]
            # As many copies as at half the bytes, so that about as many calls share the launch of their graph.
            count = _copies(sum(matrix.nbytes for matrix in matrices) // 2, case.shape.is_decode)
            calls = [partial(reduce, F.linear, [matrix.clone() for matrix in matrices], x) for _ in range(count)]
            return Contest([Contender(name, lambda: calls, _checker(x, matrices))])

        key = (*sizes, case.shape.tokens, dtype)
        if key not in self._dense:
            entries = measure(replace(case, build=contest), self.device).entries
            self._dense[key] = [replace(entry, name=name, ours=False) for entry in entries]
        return self._dense[key]


def _copies(nbytes: int, cold: bool) -> int:
    return _timing.cold_copies(nbytes) if cold else 1


def _checker(x: Tensor, matrices: Sequence[Tensor]) -> Callable[..., None]:
    """A feature's rounding errors grow with its row's norm, and real rows differ widely."""
    expected, variances = x.float(), torch.ones(x.shape[1], device=x.device)
    for matrix in map(Tensor.float, matrices):
        expected, variances = F.linear(expected, matrix), matrix.square() @ variances
    typical = (variances + variances.mean()).sqrt()
    return partial(check_product, expected=expected, inputs=x.shape[1], typical=typical)
