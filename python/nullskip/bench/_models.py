"""A text model from a folder or from the Hugging Face Hub."""

import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nullskip.bench._terminal import UsageError, first_line

_HUB_TIMEOUT_S = 8


def load_causal(name: str, dtype: torch.dtype) -> Any:
    source, local, _ = _locate(name)
    module = _pretrained(source, dtype, local=local)
    if module.get_output_embeddings() is None:
        raise UsageError(f"{name!r} is a {type(module).__name__}; give a causal language model")
    return module


def forward(module: nn.Module, ids: Tensor, *, last_logits_only: bool = False) -> Tensor:
    """A causal model's logits, or any other model's last hidden state."""
    accepted = inspect.signature(module.forward).parameters
    offered = {"use_cache": False, "decoder_input_ids": ids, "logits_to_keep": int(last_logits_only)}
    output: Tensor = module(ids, **{name: value for name, value in offered.items() if name in accepted})[0]
    return output


def _locate(name: str) -> tuple[str, bool, str | None]:
    """What to load, whether from local files only, and why the Hub cannot be reached, if it is needed."""
    import transformers

    transformers.logging.set_verbosity_error()
    folder = Path(os.path.expanduser(name))  # noqa: PTH111, as Path.expanduser raises on an unknown user
    if name and os.path.isdir(folder):  # noqa: PTH112, as Path.is_dir raises on a name that is too long
        if not (folder / "config.json").is_file():
            raise UsageError(f"the folder {name!r} has no config.json; give one that save_pretrained() wrote")
        return str(folder), True, None
    obstacle = _hub_obstacle(name)
    if obstacle is not None and "/" in name and os.path.isdir(folder.parent):  # noqa: PTH112
        raise UsageError(f"the folder {name!r} does not exist, and the Hugging Face Hub cannot be asked for that name")
    return name, obstacle is not None, obstacle


def _hub_obstacle(name: str) -> str | None:
    """Why the Hub cannot be reached, if so. It asks once, where from_pretrained would retry for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=_HUB_TIMEOUT_S)
    except HFValidationError:
        raise UsageError(f"{name!r} is neither a folder nor a name like 'distilbert/distilgpt2'") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise UsageError(
                f"{name!r} is no folder, and the Hugging Face Hub has no such model for you (HTTP {status}); "
                "check the name or, for a gated model, log in"
            ) from None
        return f"HTTP {status}"
    except Exception as error:  # noqa: BLE001, as the Hub's HTTP library, and so its errors, change with its version
        return type(error).__name__
    return None


def _pretrained(source: str, dtype: torch.dtype, *, local: bool) -> Any:
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    options = {"local_files_only": local, "trust_remote_code": False}
    try:
        architectures = AutoConfig.from_pretrained(source, **options).architectures or []
        causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
        loader = AutoModelForCausalLM if causal else AutoModel
        module, found = loader.from_pretrained(source, dtype=dtype, output_loading_info=True, **options)
    except Exception as error:
        raise UsageError(f"cannot load {source!r}: {first_line(error)}") from error
    if module.main_input_name != "input_ids":
        raise UsageError(f"{source!r} takes {module.main_input_name}; give a model that takes text")
    # transformers would fill these with random numbers. Many encoders are saved without their pooler, which is unused.
    if missing := sorted(name for name in found["missing_keys"] if "pooler" not in name):
        raise UsageError(f"{source!r} lacks {len(missing)} of its weights, such as {missing[0]}; give a dense model")
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()  # as mapped from its file it may be misaligned, which slows dense
    return module.eval()
