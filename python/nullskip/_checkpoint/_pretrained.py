"""Lets transformers' `from_pretrained` and `save_pretrained` take packed weights. Importing this module installs both.

A packed weight is stored under its own name, as bytes. Without nullskip, transformers refuses that for its shape. With
it, transformers maps the bytes into the model, and each is then replaced. The model keeps no trace of the quantizer.
"""

import inspect
import re
from collections import defaultdict
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.hub import convert_file_size_to_int
from transformers.utils.quantization_config import QuantizationConfigMixin

from nullskip._checkpoint import _manifest, _models
from nullskip._checkpoint._atomic import is_single_file
from nullskip._checkpoint._entry import OURS, Entries, as_path, blaming, check_baked, check_shape, listed, quoted
from nullskip._checkpoint._files import CONFIG
from nullskip._checkpoint._find import read_shards
from nullskip._checkpoint._load import read_tensor
from nullskip._checkpoint._places import find_places, fitted
from nullskip._checkpoint._save import save_state
from nullskip._fusing.methods import fuse
from nullskip._share import check_whole
from nullskip._undo import all_or_none
from nullskip._weight import SparseWeight

_OPERATION = "from_pretrained"


@register_quantization_config(_manifest.KEY)
class NullskipConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, format_version: int = _manifest.VERSION, **_others: object) -> None:
        with blaming(Path(CONFIG)):
            _manifest.check_version(format_version)
        self.quant_method, self.format_version = _manifest.KEY, format_version


@register_quantizer(_manifest.KEY)
class NullskipQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # so that it is only for what is saved already
    is_trainable = False

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_args: object, device_map: Any = None, **_kwargs: object) -> None:
        if isinstance(device_map, dict):
            self._check_devices(device_map)

    @staticmethod
    def _check_devices(device_map: dict[str, Any]) -> None:
        devices = {str(device) for device in device_map.values()}
        if devices & {"disk", "meta"} or ("cpu" in devices and len(devices) > 1):
            raise ValueError(f"{_OPERATION}: packed weights cannot be offloaded; give a device_map of GPUs, or 'cpu'")

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_kwargs: object) -> None:
        self._entries: Entries = read_shards([Path(file) for file in checkpoint_files or ()])
        self._blanks = model.state_dict()
        for name, entry in self._entries.items():
            if entry.source != OURS:
                raise ValueError(
                    f"{_OPERATION}: the config is nullskip's, but {quoted(entry.file)} has no manifest for "
                    f"{quoted(name)}; if the weights are dense, remove quantization_config from {CONFIG}"
                )
        check_baked(_OPERATION, self._entries)
        self._packed = {key for key, name in self._sources(model).items() if self._entries[name].shape is not None}

    def _sources(self, model: Any) -> dict[str, str]:
        """The checkpoint's name for each of the model's that it has."""
        sources = {}
        for name, key in _models.model_names(model, self._entries).items():
            if (shape := self._entries[name].shape) is not None and key is None:
                raise ValueError(
                    f"{_OPERATION}: {quoted(name)} is packed, but this model merges or splits it on loading; run "
                    "`nullskip convert` on the folder, which leaves such weights dense"
                )
            if key is not None and key in self._blanks:
                sources[key] = name
                if shape is not None:
                    check_shape(_OPERATION, name, shape, self._blanks[key].shape)
        return sources

    def _check_complete(self, model: Any, loaded: set[str]) -> None:
        """transformers only warns of a weight that it makes up. That is in order only for another class's head."""
        merges = None in _models.model_names(model, self._entries).values()
        if merges or model.config.architectures != [type(model).__name__]:
            return
        optional = (*(model._keys_to_ignore_on_load_missing or ()), "pooler")
        names = [name for name, _ in model.named_parameters() if name not in loaded]
        if missing := [name for name in names if not any(re.search(pattern, name) for pattern in optional)]:
            raise ValueError(f"{_OPERATION}: the checkpoint has no {listed(missing)}, which its {CONFIG} calls for")

    def param_needs_quantization(self, _model: Any, param_name: str, **_kwargs: object) -> bool:
        return param_name in self._packed

    def param_element_size(self, _model: Any, param_name: str, param: torch.Tensor) -> float:
        """transformers reserves GPU memory by this. Few packed weights take less than a quarter, or over 0.6."""
        return param.element_size() * (0.6 if param_name in self._packed else 1)

    def postprocess_model(self, model: Any, **_kwargs: object) -> Any:
        self._check_devices(getattr(model, "hf_device_map", None) or {})
        places, groups = find_places(model), defaultdict(list)
        for key, name in self._sources(model).items():
            if key in places:  # transformers sets a module's extra state itself
                groups[self._entries[name].same_as or name].append(key)
        holders = defaultdict(list)
        for key, place in places.items():
            holders[id(place.tensor)].append(key)
        tied = {name: list(dict.fromkeys(keys + holders[id(places[keys[0]].tensor)])) for name, keys in groups.items()}
        self._check_complete(model, {key for keys in tied.values() for key in keys})
        plan = model._get_dtype_plan(model.config.dtype)  # the layers that stay in float32

        with all_or_none() as undo:
            for name, keys in tied.items():
                group = [places[key] for key in keys]
                blank, value = self._blanks[keys[0]], group[0].tensor
                planned = (dtype for glob, dtype in plan.items() if re.search(glob.replace("*", ".*"), keys[0]))
                dtype = next(planned, blank.dtype)
                if self._entries[name].shape is not None:
                    device = value.device
                    for place in group:
                        place.table[place.key] = value = blank  # frees the bytes
                    value = fitted(read_tensor(self._entries, name, device, None), group)
                check_shape(_OPERATION, name, value.shape, blank.shape)
                if value is not group[0].tensor or value.dtype != dtype:
                    value = group[0].wrap(value.detach().to(dtype), requires_grad=True)
                value._is_hf_initialized = True  # type: ignore[attr-defined]
                for place in group:
                    place.table[place.key] = value
            fuse(model, undo)

        for holder in (model.config, model.config.get_text_config(decoder=True)):
            vars(holder).pop("quantization_config", None)
        for attribute in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(attribute, None)
        return model


_save_dense = PreTrainedModel.save_pretrained


@wraps(_save_dense)
def _save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Any call that has no packed weight to store is transformers' own."""
    given = inspect.signature(_save_dense).bind(self, *args, **kwargs).arguments
    if (state := given.get("state_dict")) is None:
        check_whole("save_pretrained", self)
    packed = any(isinstance(each, SparseWeight) for each in (self.state_dict() if state is None else state).values())
    if not packed or getattr(self, "_hf_peft_config_loaded", False):
        return _save_dense(self, *args, **kwargs)
    for option in ("push_to_hub", "variant", "distributed_checkpoint"):
        if given.get(option):
            raise ValueError(f"save_pretrained: {option}= is not supported with packed weights; leave it out")
    if is_single_file(path := as_path("save_pretrained", given["save_directory"])):
        raise ValueError(f"save_pretrained: {quoted(path)} names one file, but must be a folder; see nullskip.save()")
    if given.get("is_main_process", True) and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        shard_bytes = convert_file_size_to_int(size) if (size := given.get("max_shard_size")) else None
        state = self.state_dict() if state is None else state
        save_state(state, path, overwrite=True, extra=partial(_models.write_config, self), shard_bytes=shard_bytes)
    return None


PreTrainedModel.save_pretrained = _save_pretrained
