"""`tune`: has the core time the kernels of each packed weight, and may put layers back to dense."""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from nullskip._explain import with_settings
from nullskip._layers import InTraining, full_name, memory_of
from nullskip._progress import progress_bar
from nullskip._tuning import tuner
from nullskip._tuning.report import TuningReport, TuningRow
from nullskip._undo import all_or_none
from nullskip._untraced import untraced
from nullskip._weight import SparseWeight

USUAL_TOKENS = (1, 16, 4096)
_MOST_TOKENS = 2**31 - 1
_LIKE_BYTES = 1.03  # weights of one key share their times only if their sizes are about this close


class Session:
    """Tunes weights in turn, and times each kind of them only once."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._wrong: dict[bytes, tuple[str, ...]] = {}  # for each key that has been searched
        self._times: dict[tuple[bytes, torch.dtype, int, int], tuner.Times] = {}
        self.saved = True

    def rows(self, name: str, w: SparseWeight) -> list[TuningRow]:
        # Of the counts in one range, the largest chooses the kernel.
        rows = {count: self._row(name, w, count) for count in sorted(self._tokens, reverse=True)}
        return [rows[count] for count in self._tokens]

    def _row(self, name: str, w: SparseWeight, tokens: int) -> TuningRow:
        key = tuner.key(w, tokens)
        if key not in self._wrong:
            trials, saved = tuner.search(w, tokens)
            self._wrong[key] = tuple(with_settings(t.kernel, t.stages, t.splits) for t in trials if t.us is None)
            self.saved &= saved
        case = key, tuner.x_dtype(w), tokens, round(math.log(w.nbytes + 1, _LIKE_BYTES))
        if case not in self._times:
            self._times[case] = tuner.times(w, tokens)
        shape = w._format.out_features, w._format.in_features
        return TuningRow(name, tokens, shape, w.pattern, *self._times[case], self._wrong[key])


class _Holder(NamedTuple):
    """A module's parameter or buffer that is a packed weight."""

    name: str
    table: dict[str, Any]
    key: str
    weight: SparseWeight


def _packed_layers(model: nn.Module) -> list[list[_Holder]]:
    """For each packed weight, all that hold it."""
    layers: dict[Hashable, list[_Holder]] = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, InTraining):
            continue
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for key, tensor in table.items():
                if isinstance(tensor, SparseWeight):
                    layers[memory_of(tensor)].append(_Holder(full_name(name, key), table, key, tensor))
    return list(layers.values())


def _make_dense(holders: Sequence[_Holder], undo: ExitStack) -> None:
    """Holders of one tensor get one tensor again, and all of them share memory as before."""
    first = holders[0].weight
    dense = first.to_dense()
    replacements: dict[int, torch.Tensor] = {}
    for _, table, key, weight in holders:
        view = dense if weight._transposed == first._transposed else dense.t()
        replacement = nn.Parameter(view, weight.requires_grad) if isinstance(weight, nn.Parameter) else view
        undo.callback(table.__setitem__, key, weight)
        table[key] = replacements.setdefault(id(weight), replacement)


def _loses_in_total(rows: Sequence[TuningRow]) -> bool:
    gains = [row.dense_us - row.sparse_us for row in rows if row.dense_us is not None]
    return len(gains) == len(rows) and sum(gains) < 0


def _token_counts(tokens: int | Iterable[int]) -> list[int]:
    try:
        counts = [operator.index(count) for count in (tokens if isinstance(tokens, Iterable) else [tokens])]
    except TypeError:
        raise TypeError(f"tune: tokens is {tokens!r}, but must be whole numbers, such as (1, 16, 4096)") from None
    if not counts or not all(1 <= count <= _MOST_TOKENS for count in counts):
        raise ValueError(f"tune: tokens is {counts}, but must be one or more counts from 1 to {_MOST_TOKENS}")
    return list(dict.fromkeys(counts))


@untraced
def tune(
    model_or_weight: nn.Module | SparseWeight, tokens: int | Iterable[int] = USUAL_TOKENS, *, allow_dense: bool = False
) -> TuningReport:
    """Times the kernels that could run each packed weight at these token counts, and keeps the quickest.

    The results hold for all like layers on like hardware, also in compiled models and in later processes. The report
    prints a row for each layer and count, with the dense product's time. Weights stay packed unless `allow_dense` is
    set, which puts a model's layer back to dense if sparse loses in total over the counts. After an error or an
    interrupt, the model is as it was.
    """
    counts = _token_counts(tokens)
    if isinstance(model_or_weight, nn.Module):
        layers = _packed_layers(model_or_weight)
    elif not isinstance(model_or_weight, SparseWeight):
        kind = type(model_or_weight).__name__
        raise TypeError(f"tune: it got a {kind}, but takes an nn.Module or a SparseWeight; call pack() first")
    elif allow_dense:
        raise ValueError(
            "tune: allow_dense changes a model's layers, but this is a lone weight; leave it out, and call to_dense() "
            "if the report shows that dense is faster"
        )
    else:
        layers = [[_Holder("weight", {}, "", model_or_weight)]]

    session, rows = Session(counts), []
    with all_or_none() as undo:
        with progress_bar(len(layers)) as show:
            for done, (first, *_) in enumerate(layers):
                show(done, f"tuning {first.name}")
                rows.append(session.rows(first.name, first.weight))
        for holders, of_layer in zip(layers, rows, strict=True):
            if allow_dense and _loses_in_total(of_layer):
                _make_dense(holders, undo)
                of_layer[:] = [replace(row, made_dense=True) for row in of_layer]
        return TuningReport(tuple(row for of_layer in rows for row in of_layer), session.saved)
