"""The checkpoints of compressed-tensors: bitmasks, and 8-bit codes with their scales."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nullskip._checkpoint._entry import CPU, Entries, Entry, blaming
from nullskip._checkpoint._packing import pack_codes
from nullskip._format import DTYPES, SCALED_DTYPES, check_size, type_name

METHOD = "compressed-tensors"
CONFIG_KEYS = ("quantization_config", "compression_config", "sparsity_config")

_SPARSE_FORMATS = (None, "dense", "sparse-bitmask", "sparse-24-bitmask")
_CODE_FORMATS = (*_SPARSE_FORMATS, "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_BITMASK_PARTS = ("bitmask", "compressed", "shape", "row_offsets")
_REFUSED_PARTS = {
    "weight_packed": "packed 4-bit or marlin-24 codes",
    "scale_packed": "marlin-24 scales",
    "weight_g_idx": "group scales",
}
# Each token's scale is found as it comes, and the cache is not quantized.
_UNUSED_PARTS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point", "k_scale", "v_scale")
_MEND = "save it with 16-bit weights, or symmetric 8-bit ones with a scale a row"


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"its {key!r} is no JSON object")
    return section


def scheme_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a config.json that tells how the weights are stored. It is empty for plain ones."""
    sections = [_section(each, key) for each in (config, _section(config, "text_config")) for key in CONFIG_KEYS]
    return next(filter(None, sections), {})


def _groups(scheme: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = _section(scheme, "config_groups")
    return [_section(groups, name) for name in groups]


def check_scheme(scheme: Mapping[str, Any]) -> None:
    if (method := scheme.get("quant_method", METHOD)) not in (METHOD, "sparseml"):
        raise ValueError(f"its weights are quantized by {method!r}, which nullskip does not read; {_MEND}")
    if scheme.get("transform_config"):
        raise ValueError("its weights need transforms (transform_config), which nullskip does not run; leave them out")
    for section in (scheme, _section(scheme, "sparsity_config"), *_groups(scheme)):
        if section.get("format") not in _CODE_FORMATS:
            raise ValueError(f"it has the format {section['format']!r}, which nullskip does not read; {_MEND}")
    for weights in (_section(group, "weights") for group in _groups(scheme)):
        if weights.get("strategy") not in (None, "tensor", "channel") or weights.get("group_size") not in (None, -1):
            raise ValueError(f"its weights have group scales (the strategy {weights.get('strategy')!r}); {_MEND}")
        if not weights.get("symmetric", True):
            raise ValueError(f"its weights have zero points; {_MEND}")
        if weights.get("num_bits", 8) != 8:
            raise ValueError(f"its weights have {weights['num_bits']!r} bits; {_MEND}")


def _quantizes_input(scheme: Mapping[str, Any], module: str, codes: torch.dtype) -> bool:
    """A target is a module's name, a regular expression after "re:", or a class. The first two count first."""

    def names(target: object) -> bool:
        try:
            return target == module or (str(target).startswith("re:") and bool(re.match(str(target)[3:], module)))
        except re.error as error:
            raise ValueError(f"its config has the malformed target {target!r}") from error

    groups = [group for group in _groups(scheme) if any(map(names, group.get("targets") or ()))]
    groups += [group for group in _groups(scheme) if "Linear" in (group.get("targets") or ())]
    inputs = _section(groups[0], "input_activations") if groups else {}
    return inputs.get("num_bits") == 8 and inputs.get("type", "int") == ("int" if codes == torch.int8 else "float")


def _expand(bitmask: Tensor, compressed: Tensor, shape: Tensor, row_offsets: Tensor | None = None) -> Tensor:
    if shape.numel() != 2 or shape.is_floating_point():
        raise ValueError(f"its shape is stored as {type_name(shape.dtype)} {list(shape.shape)}, not as two integers")
    rows, columns = shape.flatten().tolist()
    check_size("load", rows, columns)
    if bitmask.dtype != torch.uint8 or bitmask.shape != (needed := (rows, -(-columns // 8))):
        found = f"{type_name(bitmask.dtype)} {list(bitmask.shape)}"
        raise ValueError(f"its bitmask is {found}, but must be uint8 {[rows, -(-columns // 8)]}")
    if compressed.dtype not in (*DTYPES, *SCALED_DTYPES):
        raise ValueError(f"its values are {type_name(compressed.dtype)}; {_MEND}")
    bits = (bitmask[..., None] >> torch.arange(8, dtype=torch.uint8, device=CPU)).bitwise_and_(1).view(torch.bool)
    mask = bits.view(rows, 8 * needed[1])[:, :columns]
    counts = torch.cat([piece.sum(1) for piece in mask.chunk(16)])  # in pieces, since a sum widens all to int64 first
    if (count := int(counts.sum())) != compressed.numel() or count != int(bits.count_nonzero()):
        raise ValueError(f"its bitmask has {int(bits.count_nonzero())} bits set, for {compressed.numel()} values")
    if compressed.dim() == 2 and (len(compressed) != rows or (counts != compressed.shape[1]).any()):
        raise ValueError(f"its bitmask does not have {compressed.shape[1]} bits set in every row, as its values need")
    if row_offsets is not None and row_offsets.tolist() != (counts.cumsum(0) - counts).tolist():
        raise ValueError("its row offsets disagree with its bitmask")
    values = compressed.view(torch.int8) if compressed.itemsize == 1 else compressed
    return values.new_zeros((rows, columns)).masked_scatter_(mask, values).view(compressed.dtype)


def _read(config: Mapping[str, Any], module: str, parts: Entries, _device: torch.device) -> Tensor:
    tensors: dict[str, Any] = {part: entry.read(CPU) for part, entry in parts.items()}
    scale, zero_point = tensors.pop("weight_scale", None), tensors.pop("weight_zero_point", None)
    if zero_point is not None and zero_point.float().any():
        raise ValueError(f"it has zero points; {_MEND}")
    weight: Tensor = tensors["weight"] if "weight" in tensors else _expand(**tensors)
    if weight.dtype in DTYPES:  # Any scale was found, but not yet applied.
        return weight
    if weight.dtype not in SCALED_DTYPES or weight.dim() != 2:
        raise ValueError(f"its codes are {type_name(weight.dtype)} {list(weight.shape)}; {_MEND}")
    if scale is None:
        raise ValueError(f"it holds {type_name(weight.dtype)} codes, but their weight_scale is missing")
    if scale.numel() != 1 and scale.shape not in ((len(weight),), (len(weight), 1)):
        raise ValueError(f"it has group scales, of shape {list(scale.shape)} for {list(weight.shape)}; {_MEND}")
    named = str(config.get("dtype") or config.get("torch_dtype") or type_name(scale.dtype))
    dtype = next((each for each in DTYPES if type_name(each) == named), torch.float32)
    return pack_codes(weight, scale.float(), dtype, _quantizes_input(scheme_of(config), module, weight.dtype))


def _layer(config: Mapping[str, Any], module: str, parts: Entries) -> Entry:
    file = next(iter(parts.values())).file
    with blaming(file, module):
        if "weight" in parts and "bitmask" in parts:
            raise ValueError("it has both a weight and a bitmask")
        if "weight" not in parts and (absent := [part for part in _BITMASK_PARTS[:3] if part not in parts]):
            raise ValueError(f"it is in a format of {METHOD}, but lacks its {absent[0]!r}")
    return Entry(file, 2, partial(_read, config, module, parts), METHOD)


def interpret(entries: Entries, config: Mapping[str, Any]) -> Entries:
    """The same tensors, with the parts of each compressed layer as one weight."""

    def split(name: str) -> tuple[str, str]:
        module, _, part = name.rpartition(".")
        return module.removesuffix(".weight") if part in _BITMASK_PARTS else module, part  # as before version 0.9

    layers: dict[str, Entries] = {}
    for name, entry in entries.items():
        module, part = split(name)
        if part in _REFUSED_PARTS:
            with blaming(entry.file, name):
                raise ValueError(f"it holds {_REFUSED_PARTS[part]}; {_MEND}")
        if module and part in ("bitmask", "compressed", "weight_scale"):
            layers[module] = {}
    own_parts = (*_BITMASK_PARTS, "weight", "weight_scale", "weight_zero_point")
    kept: dict[str, Entry | None] = {}
    for name, entry in entries.items():
        module, part = split(name)
        if module in layers and part in own_parts:
            layers[module][part], kept[f"{module}.weight"] = entry, None
        elif not (layers and part in _UNUSED_PARTS):
            kept[name] = entry
    return {
        name: entry or _layer(config, module := name.removesuffix(".weight"), layers[module])
        for name, entry in kept.items()
    }
