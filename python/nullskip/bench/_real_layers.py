"""The shapes of linear layers in published models. No two are the same."""

from typing import NamedTuple


class NamedLayer(NamedTuple):
    name: str
    out_features: int
    in_features: int

    def __str__(self) -> str:
        return f"{self.name} {self.out_features}×{self.in_features}".strip()


LAYERS = (
    NamedLayer("BERT-base query", 768, 768),
    NamedLayer("BERT-base intermediate", 3072, 768),
    NamedLayer("BERT-base output", 768, 3072),
    NamedLayer("BERT-large query", 1024, 1024),
    NamedLayer("BERT-large intermediate", 4096, 1024),
    NamedLayer("BERT-large output", 1024, 4096),
    NamedLayer("ViT-S/16 qkv", 1152, 384),
    NamedLayer("ViT-S/16 fc2", 384, 1536),
    NamedLayer("ViT-B/16 qkv", 2304, 768),
    NamedLayer("ViT-H/14 qkv", 3840, 1280),
    NamedLayer("ViT-H/14 fc1", 5120, 1280),
    NamedLayer("ViT-H/14 fc2", 1280, 5120),
    NamedLayer("Llama-3.2-1B k_proj", 512, 2048),
    NamedLayer("Llama-3.2-1B up_proj", 8192, 2048),
    NamedLayer("Llama-2-7B q_proj", 4096, 4096),
    NamedLayer("Llama-2-7B up_proj", 11008, 4096),
    NamedLayer("Llama-2-7B down_proj", 4096, 11008),
    NamedLayer("Llama-3-70B k_proj", 1024, 8192),
    NamedLayer("Llama-3-70B up_proj", 28672, 8192),
    NamedLayer("Qwen2.5-0.5B k_proj", 128, 896),
    NamedLayer("Qwen2.5-0.5B up_proj", 4864, 896),
    NamedLayer("Qwen2.5-1.5B down_proj", 1536, 8960),
    NamedLayer("Qwen2.5-7B k_proj", 512, 3584),
    NamedLayer("Qwen2.5-7B up_proj", 18944, 3584),
    NamedLayer("Qwen2.5-7B down_proj", 3584, 18944),
    NamedLayer("Mistral-7B up_proj", 14336, 4096),
    NamedLayer("Mistral-7B down_proj", 4096, 14336),
    NamedLayer("Mistral-Nemo-12B q_proj", 4096, 5120),
    NamedLayer("Mistral-Nemo-12B k_proj", 1024, 5120),
    NamedLayer("Mistral-Small-24B down_proj", 5120, 32768),
)
