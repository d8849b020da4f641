"""Which tensors of another tool's checkpoint get packed, and how. Dense ones follow the rules of `sparsify`."""

import re

import torch
from torch import Tensor

from nullskip._checkpoint._entry import OURS, Entries, Value, read
from nullskip._format import DTYPES, MAX_FEATURES
from nullskip._layouts.bsr import as_comparable
from nullskip._pack import pack
from nullskip._sparsify import _LEAST_SPARSITY, _sparsity, futility_of, unpruned
from nullskip._torch_sparse import read_blocks
from nullskip._weight import SparseWeight

_NO_LAYER = re.compile(r"(^|[._])(\w*embed\w*|emb|wte|wpe|shared)(\.weight)?$|(mask|bias)$")
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")


def pack_if_pruned(tensor: Tensor, transposed: bool = False) -> Tensor:
    """`transposed` is for a dense weight of `[in, out]`."""
    if tensor.dim() != 2 or tensor.dtype not in DTYPES or max(tensor.shape) > MAX_FEATURES:
        return tensor
    matrix = tensor.t() if transposed else tensor
    if unpruned(matrix) or futility_of(packed := pack(matrix), matrix, "auto"):
        return tensor
    return packed.t() if transposed else packed


def pack_codes(codes: Tensor, scale: Tensor, dtype: torch.dtype, quantizes_input: bool) -> Tensor:
    """The codes are kept as they are, unless too few are zero. Only 2:4 and blocks can quantize their input."""
    if _sparsity(as_comparable(codes)) < _LEAST_SPARSITY:
        return codes.float().mul_(scale.reshape(-1, 1)).to(dtype)
    packed = pack(codes, scale=scale)
    if quantizes_input and packed.pattern != "unstructured":
        packed = pack(codes, packed.pattern, scale=scale, activations=codes.dtype)
    return packed.to(dtype)


def as_tensor(value: Value, device: torch.device) -> Tensor:
    """Packs what is stored as a pair or as a list of non-zeros, and leaves a dense tensor dense."""
    if isinstance(value, tuple):
        return pack(value).to(device)
    if value.layout == torch.strided or value.dim() != 2 or value.dtype not in DTYPES:
        return value.to(device)
    entries = read_blocks("load", value)
    if int(entries.values.count_nonzero()) > (1 - _LEAST_SPARSITY) * value.numel():
        return entries.to_dense(value.shape).to(device)
    return pack(value).to(device)


def may_pack(entries: Entries, name: str, tensor: Tensor) -> bool:
    """What we saved dense stays dense."""
    return entries[name].source != OURS and not isinstance(tensor, SparseWeight) and tensor.layout == torch.strided


def guess_layers(entries: Entries) -> dict[str, bool]:
    """The names that may be linear layers, each with whether it is `[in, out]`. With no model, the names must tell."""
    matrices = {name: entry for name, entry in entries.items() if entry.rank == 2 and entry.source != OURS}
    others = {entry.same_as or name for name, entry in matrices.items() if _NO_LAYER.search(name)}
    # GPT-2's names are also used for nn.Linear, but there the joint q, k and v is higher than it is wide.
    joint = next((read(entries, name) for name in matrices if name.endswith("c_attn.weight")), None)
    conv1d = isinstance(joint, Tensor) and joint.shape[1] > joint.shape[0]
    return {
        name: conv1d and bool(_CONV1D.search(name))
        for name, entry in matrices.items()
        if (entry.same_as or name) not in others
    }
