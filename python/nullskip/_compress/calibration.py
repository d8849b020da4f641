"""The inputs that a model is calibrated on."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nullskip._compress.settings import evaluating
from nullskip._compress.tokens import Cutter, as_tensors, usable_length, usual_window
from nullskip._layers import uncompiled

_SAMPLED_TOKENS = 16384
_MOST_SAMPLED_SEQUENCES = 64
_SAMPLED_AT_ONCE = 32


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def real_tokens(self) -> Tensor | None:
        """`[sequences, length]`, false for padding. None if there is no padding."""
        mask = self.kwargs.get("attention_mask")
        return mask != 0 if isinstance(mask, Tensor) and mask.dim() == 2 and mask.any() and not mask.all() else None


def call_model(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        model(*args, **kwargs)
    except TypeError as error:
        if len(args) < 2 or "positional argument" not in str(error):
            raise
        raise TypeError(
            f"compress: the calibration gives the model {len(args)} arguments, but {error}; leave out any labels, as "
            "in (x for x, _ in loader)"
        ) from error


def is_causal_language_model(model: Any) -> bool:
    generates = callable(getattr(model, "can_generate", None)) and model.can_generate()
    return bool(generates and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder)


def _sample(model: Any, first: Tensor, length: int, random: torch.Generator) -> Tensor:
    tokens, cache = first, None
    forward = uncompiled(model).forward
    keyword = "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"
    while tokens.shape[1] < length:
        output = model(input_ids=tokens if cache is None else tokens[:, -1:], use_cache=True, **{keyword: cache})
        cache = getattr(output, keyword, None)
        sums = output.logits[:, -1].float().softmax(-1).cumsum(-1)
        if not sums[:, -1].isfinite().all():
            raise ValueError("compress: the model's own logits are not finite; check its weights, or widen its type")
        draws = torch.rand(len(tokens), 1, generator=random, device="cpu").to(sums.device) * sums[:, -1:]
        tokens = torch.cat((tokens, torch.searchsorted(sums, draws).to(tokens.device)), 1)
    return tokens


def sample_tokens(model: Any, sequences: int, length: int, seed: int) -> Tensor:
    """A causal language model's own text, at temperature 1: `[sequences, length]`, or as long as the model allows."""
    config, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    length = usable_length(model, length)
    random = torch.Generator("cpu").manual_seed(seed)
    start = getattr(config, "bos_token_id", None)
    if isinstance(start, int) and 0 <= start < len(embedding):
        first = torch.full((sequences, 1), start, device="cpu")
    else:
        first = torch.randint(len(embedding), (sequences, 1), generator=random, device="cpu")
    with torch.no_grad(), evaluating(model):
        pieces = first.to(embedding.device).split(_SAMPLED_AT_ONCE)
        return torch.cat([_sample(model, piece, length, random) for piece in pieces])


def _as_batch(item: object) -> Batch:
    if isinstance(item, Mapping):
        return Batch((), dict(item))
    if isinstance(item, Tensor):
        return Batch((item,), {})
    if isinstance(item, tuple | list) and any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(item)):
        return Batch(tuple(item), {})
    raise TypeError(
        f"compress: the calibration holds a {type(item).__name__}, but must hold the model's inputs: tensors, tuples "
        "of arguments, or dicts of keywords; tokenize any text first"
    )


def _token_batches(cutter: Cutter, item: object) -> Iterator[Batch]:
    """For a transformers model that takes token ids. Those may also be lists."""
    leaves = pytree.tree_leaves(item)
    listed = isinstance(item, list | tuple) and leaves and all(isinstance(leaf, int) for leaf in leaves)
    batch = _as_batch({"input_ids": item} if listed else item)
    if len(batch.args) == 1:
        batch = Batch((), {"input_ids": batch.args[0]})
    for inputs in as_tensors({key: value for key, value in batch.kwargs.items() if key != "use_cache"}):
        if isinstance(ids := inputs.get("input_ids"), Tensor) and ids.dim() in (1, 2):
            yield from (Batch((), piece) for piece in cutter.pieces(inputs))
        else:
            yield Batch(batch.args, inputs)


def read_batches(model: nn.Module, calibration: object, seed: int, longest_row: int) -> list[Batch]:
    """Goes through `calibration` once, and checks it. A language model with none samples its own."""
    if calibration is None:
        if not is_causal_language_model(model):
            raise ValueError(
                f"compress: a {type(model).__name__} cannot sample its own inputs; give calibration=, an iterable of "
                "them, or method='magnitude'"
            )
        length = usual_window(model)
        calibration = sample_tokens(model, min(_SAMPLED_TOKENS // length, _MOST_SAMPLED_SEQUENCES), length, seed)
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if not isinstance(calibration, Iterable):
        raise TypeError(
            f"compress: the calibration is a {type(calibration).__name__}, but must be an iterable of inputs"
        )
    takes_tokens = getattr(model, "main_input_name", None) == "input_ids"
    cutter = Cutter(model, longest_row)
    batches: list[Batch] = []
    for index, item in enumerate(calibration):
        for batch in _token_batches(cutter, item) if takes_tokens else [_as_batch(item)]:
            if not all(leaf.isfinite().all() for leaf in _inputs(batch)):
                raise ValueError(f"compress: input {index} of the calibration is not finite; mend it, or leave it out")
            # A copy, since a loader may reuse its buffers.
            batches.append(pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), batch))
    if not batches:
        raise ValueError("compress: the calibration is empty, but must hold at least one input")
    return batches


def _inputs(batch: Batch) -> list[Tensor]:
    """Its float tensors, less the masks, which may hold -inf."""
    named = [value for key, value in batch.kwargs.items() if "mask" not in key]
    leaves = pytree.tree_leaves((batch.args, named))
    floats = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return floats[:1] + [leaf for leaf in floats[1:] if not ((leaf == 0) | leaf.isneginf()).all()]
