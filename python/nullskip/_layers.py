"""Finds a model's linear layers, and tells which of them may take a packed weight. Nothing here changes the model."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nullskip._format import DEVICES, DTYPES, type_name
from nullskip._pack import pack
from nullskip._weight import SparseWeight

Filter = Callable[[str, nn.Module], bool]


class InTraining(nn.Module):
    """The base of nullskip.train's layers, which are not for inference. A packed tensor of theirs is only a mask."""


@dataclass(frozen=True)
class Slot:
    """An attribute of a module that holds a linear layer's weight."""

    module_name: str
    module: nn.Module
    attribute: str
    transposed: bool  # whether it holds [in, out]

    @property
    def name(self) -> str:
        return full_name(self.module_name, self.attribute)

    @property
    def mask(self) -> Tensor | None:
        """The mask that torch.nn.utils.prune has put on the weight, if any."""
        return self.module._buffers.get(f"{self.attribute}_mask") if self.key != self.attribute else None

    @property
    def key(self) -> str:
        """The name of the parameter, which torch.nn.utils.prune changes."""
        original = f"{self.attribute}_orig"
        masked = original in self.module._parameters and f"{self.attribute}_mask" in self.module._buffers
        return original if masked else self.attribute

    @property
    def parameter(self) -> Tensor | None:
        return self.module._parameters.get(self.key)


@dataclass(frozen=True)
class Layer:
    """One weight, with all the slots that share it. It holds no tensor, and so keeps none from being freed."""

    slots: tuple[Slot, ...]
    obstacle: str | None  # why it must stay as it is, whatever its values

    @property
    def name(self) -> str:
        return self.slots[0].name

    def matrix(self) -> Tensor:
        """The weight as `[out, in]`, without gradients. Unless it is masked, writing to this changes the model."""
        slot = self.slots[0]
        assert slot.parameter is not None, self.obstacle
        weight = slot.parameter.detach()
        if slot.mask is not None:
            weight = weight * slot.mask.to(weight.dtype)
        return weight.t() if slot.transposed else weight


def full_name(module_name: str, attribute: str) -> str:
    """As a state dict has it."""
    return f"{module_name}.{attribute}" if module_name else attribute


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's wrapper, if that is one."""
    return getattr(model, "_orig_mod", model)


def base_class(module: nn.Module) -> type[nn.Module] | None:
    """The class whose use of its weights we know. Conv1D goes by its name, to spare importing transformers."""
    for base in type(module).__mro__:
        conv1d = base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")
        if conv1d or base in (nn.Linear, nn.MultiheadAttention):
            return base
    return None


def slots_of(name: str, module: nn.Module) -> Iterator[Slot]:
    base = base_class(module)
    if isinstance(module, nn.MultiheadAttention):  # its out_proj is an nn.Linear of its own
        for prefix in ("in",) if module._qkv_same_embed_dim else ("q", "k", "v"):
            yield Slot(name, module, f"{prefix}_proj_weight", transposed=False)
    elif base is not None:
        yield Slot(name, module, "weight", transposed=base is not nn.Linear)


def _expert_slots(name: str, module: nn.Module) -> list[Slot]:
    """A mixture of experts may keep the matrices of all in one parameter."""
    if "expert" not in f"{name.rpartition('.')[2]} {type(module).__name__}".lower():
        return []
    stacks = (key for key, tensor in module._parameters.items() if tensor is not None and tensor.dim() == 3)
    return [Slot(name, module, key, transposed=False) for key in stacks]


def _unfrozen_slots(name: str, module: nn.Module) -> list[Slot]:
    """Inside a parametrization, such a layer stands for a weight that has a slot already."""
    is_layer = isinstance(module, InTraining) and "parametrizations" not in name.split(".")
    return [Slot(name, module, "weight", transposed=False)] if is_layer else []


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for tied tensors. They may be distinct objects, as after load_state_dict(assign=True)."""
    if isinstance(tensor, SparseWeight):
        return tuple(memory_of(packed) for packed, _ in tensor._parts())
    addressed = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr() != 0
    return (tensor.device, tensor.data_ptr()) if addressed else id(tensor)


def on_meta(module: nn.Module) -> nn.Module:
    """A stand-in for a module, which can run without any effect on it."""
    twin = copy.copy(module)
    for table in ("_parameters", "_buffers"):
        tensors = getattr(module, table).items()
        vars(twin)[table] = {key: None if tensor is None else tensor.detach().to("meta") for key, tensor in tensors}
    vars(twin)["_modules"] = {key: None if child is None else on_meta(child) for key, child in module._modules.items()}
    return twin


def forward_obstacle(slot: Slot, weight: Tensor) -> str | None:
    """A subclass's own forward may do anything with the weight, so it gets a dry run with a packed one."""
    base = base_class(slot.module)
    if base is None or type(slot.module).forward is base.forward:
        return None
    matrix = torch.empty(weight.shape[:: -1 if slot.transposed else 1], dtype=weight.dtype, device="meta")
    x = matrix.new_empty((1, 1, matrix.shape[1]))
    try:
        twin = on_meta(slot.module)
        vars(twin)[slot.attribute] = pack(matrix).t() if slot.transposed else pack(matrix)
        with torch.no_grad():
            twin.forward(*[x] * (3 if base is nn.MultiheadAttention else 1))
    except Exception as error:  # noqa: BLE001  (this is the user's code, and may raise anything)
        cause = str(error).partition("\n")[0].partition(";")[0]
        return f"{type(slot.module).__name__}.forward failed a dry run with a packed weight ({cause})"
    return None


def _weight_obstacle(weight: Tensor) -> str | None:
    if type(weight) not in (Tensor, nn.Parameter):
        return "it is packed already" if isinstance(weight, SparseWeight) else f"it is a {type(weight).__name__}"
    if weight.layout != torch.strided or weight.dim() != 2:
        return "it is no dense matrix"
    if weight.dtype not in DTYPES:
        return f"it is {type_name(weight.dtype)}, but must be float32, float16 or bfloat16"
    if weight.device.type not in DEVICES:
        return f"it is on {weight.device}, but must be on cpu or cuda"
    return None


def _obstacle(slot: Slot, wanted: Filter | None) -> str | None:
    if isinstance(slot.module, InTraining):
        return "it is a layer for training already; call nullskip.train.bake() or restore() first"
    if base_class(slot.module) is None:
        return "it stacks the matrices of several experts, but only a single matrix can be packed"
    if wanted is not None and not wanted(slot.module_name, slot.module):
        return "the filter excludes it"
    if parametrize.is_parametrized(slot.module, slot.attribute):
        return "it is parametrized; call torch.nn.utils.parametrize.remove_parametrizations() first"
    weight = slot.parameter
    if weight is None:
        return "its weight is no parameter"
    return _weight_obstacle(weight) or forward_obstacle(slot, weight)


def _reads_alike(first: Slot, other: Slot) -> bool:
    """Whether two slots over the same memory can hold one packed weight."""
    a, b = first.parameter, other.parameter
    if a is None or b is None:
        return False
    same_view = (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)
    return same_view and first.transposed == other.transposed and first.mask is None and other.mask is None


def _layer(slots: list[Slot], other_holders: list[str], wanted: Filter | None) -> Layer:
    first, *rest = slots
    obstacle = _obstacle(first, wanted)
    if obstacle is None:
        ties = other_holders + [slot.name for slot in rest if _obstacle(slot, wanted) or not _reads_alike(first, slot)]
        if ties:
            obstacle = f"it is tied to {ties[0]}, which must stay dense"
    return Layer(tuple(slots), obstacle)


def find_layers(model: nn.Module, wanted: Filter | None = None) -> list[Layer]:
    """A model's linear layers and experts, in its order. `wanted(name, module)` is false for one to leave alone."""
    sharing: dict[Hashable, list[Slot]] = defaultdict(list)
    other_holders: dict[Hashable, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        slots = list(slots_of(name, module)) or _unfrozen_slots(name, module) or _expert_slots(name, module)
        for slot in slots:
            sharing[slot.name if slot.parameter is None else memory_of(slot.parameter)].append(slot)
        for key, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None and all(key != slot.key for slot in slots):
                other_holders[memory_of(tensor)].append(full_name(name, key))
    return [_layer(slots, other_holders[memory], wanted) for memory, slots in sharing.items()]
