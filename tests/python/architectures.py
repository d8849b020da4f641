"""Models of transformers, built small, and inputs for them."""

import torch
import transformers

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}

# The class, its configuration, and how many products of one forward pass are sparse.
MODELS = {
    "bert": ("BertForMaskedLM", {**SIZES, **TOKENS}, 7),
    "distilbert": ("DistilBertForMaskedLM", {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2, **TOKENS}, 7),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2, **TOKENS}, 4),
    "llama": ("LlamaForCausalLM", {**SIZES, **TOKENS, "num_key_value_heads": 1, "tie_word_embeddings": False}, 8),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0, **TOKENS},
        16,
    ),
    "vit": ("ViTForImageClassification", {**SIZES, "image_size": 16, "patch_size": 8}, 7),
}


def build(name, device, **changes):
    model_class = getattr(transformers, MODELS[name][0])
    return model_class(model_class.config_class(**{**MODELS[name][1], **changes})).to(device).eval()


def deep(name, device):
    """With two blocks, and weights large enough that they matter."""
    depth = next(key for key in MODELS[name][1] if "layer" in key)
    return build(name, device, **{depth: 2, "initializer_range": 0.2})


def inputs(name, device, dtype=torch.float32):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 16, 16, device=device, dtype=dtype)}
    ids = torch.randint(2, 64, (2, 7), device=device)
    return {"input_ids": ids, "decoder_input_ids": ids[:, :3]} if name == "t5" else {"input_ids": ids}
