"""Compresses the layers of one block."""

from collections.abc import Callable

import torch
from torch import Tensor

from nullskip._compress.blocks import Outputs
from nullskip._compress.recipe import Recipe, Result
from nullskip._compress.reconstruct import Factors, NoGradientError, reconstruct
from nullskip._compress.replay import Inputs, Replay, dense_weight, widened
from nullskip._format import type_name
from nullskip._layers import Layer
from nullskip._pack import pack
from nullskip._solvers import SOLVERS
from nullskip._solvers.double import balanced, double_sparse
from nullskip._solvers.hessian import Hessian, output_error

# With as many tokens as inputs, a solver adds this to the Hessian's unit diagonal, or it would fit their noise.
_DAMPING = 0.1

_UNREACHED = "no calibration token reached it"


def _note(inputs: Inputs | None) -> str:
    if inputs is None:
        return ""
    width, dead = len(inputs.hessian), int((inputs.hessian.diagonal() == 0).sum())
    notes = [f"{dead:,} of its {width:,} inputs are dead"] if dead else []
    if inputs.tokens < width:
        notes.append(f"{inputs.tokens:,} calibration tokens are too few for {width:,} inputs")
    return f"damped, since {' and '.join(notes)}" if notes else ""


def _solve(recipe: Recipe, weight: Tensor, inputs: Inputs | None) -> Factors:
    hessian = None
    if inputs is not None:
        hessian = Hessian.of(inputs.hessian, min(_DAMPING * len(inputs.hessian) / inputs.tokens, 1))
    if recipe.pattern == "double":
        return double_sparse(weight, hessian, recipe.target.sparsity)
    if inputs is None or hessian is None or recipe.method == "magnitude":
        return (recipe.target.project(weight),)
    if recipe.method != "auto":
        return (SOLVERS[recipe.method](weight, hessian, recipe.target),)
    # ADMM is nearer in most layers, but far worse where a few inputs dwarf the rest, as in GPT-2's attention.
    rivals = (SOLVERS[method](weight, hessian, recipe.target) for method in ("admm", "sparsegpt"))
    return (min(rivals, key=lambda pruned: output_error(weight, pruned, inputs.hessian)),)


def _finish(recipe: Recipe, layer: Layer, dense: Tensor, factors: Factors, inputs: Inputs | None) -> Result:
    dtype = layer.matrix().dtype
    narrow = [factor.to(dtype) for factor in (factors if len(factors) == 1 else balanced(*factors))]
    if not all(factor.isfinite().all() for factor in narrow):
        raise ValueError(f"compress: {layer.name} would overflow {type_name(dtype)}; convert the model to a wider type")
    try:
        source = narrow[0] if len(narrow) == 1 else (narrow[0], narrow[1])
        packed = pack(source, recipe.options.pattern, dtype=recipe.dtype, activations=recipe.activations)
    except ValueError as refusal:
        raise ValueError(f"compress: {layer.name}: {str(refusal).removeprefix('pack: ')}") from None
    error = None if inputs is None else output_error(dense, packed.to_dense().float(), inputs.hessian)
    return Result(layer.name, packed, error, _note(inputs))


def without_calibration(recipe: Recipe, layer: Layer, device: torch.device | None) -> Result:
    dense = dense_weight(layer, device)
    return _finish(recipe, layer, dense, _solve(recipe, dense, None), None)


def unreached(recipe: Recipe, layer: Layer, device: torch.device | None) -> Result:
    if recipe.method != "magnitude":
        return Result(layer.name, None, None, f"{_UNREACHED}; give inputs that do, or prune it by magnitude")
    return without_calibration(recipe, layer, device)._replace(note=_UNREACHED)


def solve_block(
    recipe: Recipe, replay: Replay, before: Outputs, goals: Outputs | None, progress: Callable[[float], None]
) -> list[Result]:
    """`before` is what the compressed block before has put out. With `goals`, it is reconstructed toward them."""
    inputs = replay.inputs(before)
    dense = {name: weight for name, weight in replay.dense.items() if inputs[name].tokens}
    for name, seen in inputs.items():
        if not seen.hessian.isfinite().all():
            raise ValueError(
                f"compress: the calibration reaches {name} with values that are not finite, or too large to square; "
                "check the inputs and the weights before it"
            )
    solving = 1 if goals is None else 0.5
    factors: dict[str, Factors] = {}
    for name, weight in dense.items():
        factors[name] = _solve(recipe, weight, inputs[name])
        progress(solving * sum(dense[done].numel() for done in factors) / sum(map(Tensor.numel, dense.values())))
    remark = ""
    if goals is not None and factors:
        try:
            factors = reconstruct(replay, factors, before, goals, recipe.seed, lambda done: progress((1 + done) / 2))
        except NoGradientError as error:
            remark = f"not reconstructed, since its block cannot run backward ({error})"
    results = []
    for layer in replay.block.layers:
        if (name := layer.name) in dense:
            result = _finish(recipe, layer, dense[name], factors[name], inputs[name])
            results.append(result._replace(note="; ".join(filter(None, (result.note, remark)))))
        else:
            results.append(unreached(recipe, layer, replay.device))
    if recipe.activations is None:
        return results
    weights = {
        each.name: widened(each.weight, None) for each in results if each.weight is not None and each.name in dense
    }
    errors = replay.quantized_errors(weights, before, recipe.activations)
    return [result._replace(error=errors.get(result.name)) for result in results]
