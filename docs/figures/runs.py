"""Every run of `nullskip bench` that a table or the chart reads."""

from pathlib import Path
from typing import NamedTuple

MEASURED = Path(__file__).parent / "measured"
MASKS = "build/masks.safetensors"  # masks.py writes it
CHART_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)


class Run(NamedTuple):
    arguments: str
    environment: str = ""  # NAME=VALUE, with spaces between

    @property
    def on_gpu(self) -> bool:
        return self.arguments.endswith("--device cuda")


def _gpu(arguments: str, environment: str = "") -> Run:
    return Run(f"{arguments} --device cuda", environment)


_LAYER = "11008x4096"
_CHART = f"--shape {_LAYER} --tokens {' '.join(map(str, CHART_TOKENS))}"
_CHART_SHAPES = " ".join(f"{_LAYER}x{tokens}" for tokens in CHART_TOKENS)
_STRUCTURED = "layers --no-cusparse --pattern 2:4 block:64 --sparsity 0.8"
_UNSTRUCTURED = "layers --no-cusparse --pattern unstructured double --sparsity 0.7"
_ODD = f"--shape {_LAYER} --tokens 3 7 33 100 1001"
_QWEN_2_5_7B = "3584x3584 512x3584 18944x3584 3584x18944"
_MISTRAL_7B = "1024x4096 14336x4096 4096x14336"
_FEW_AND_MANY = "--tokens 1 7 100 1001"
_WIDTHS = f"--shape {_QWEN_2_5_7B} {_MISTRAL_7B} {_FEW_AND_MANY}"
_GPT_2 = f"--shape 2304x768 768x768 3072x768 768x3072 {_FEW_AND_MANY}"
_GENERATE = "llm openai-community/gpt2 --device cpu --generate --variant block:32,0.8 2:4,int8"
_AMPERE = "NULLSKIP_CUDA_CAPABILITY=8.0"

# The quickest come first, and last those with cuSPARSELt, whose search can leave the GPU unusable for its process.
RUNS = {
    "chart-structured": _gpu(f"{_STRUCTURED} {_CHART}"),
    "chart-unstructured": _gpu(f"{_UNSTRUCTURED} {_CHART}"),
    "chart-fp8": _gpu(f"2:4 --no-cusparselt --dtype float8_e4m3fn --shape {_CHART_SHAPES}"),
    "odd-structured": _gpu(f"{_STRUCTURED} {_ODD} --dtype float16 int8"),
    "odd-unstructured": _gpu(f"{_UNSTRUCTURED} {_ODD}"),
    "widths-structured": _gpu(f"{_STRUCTURED} {_WIDTHS}"),
    "widths-unstructured": _gpu(f"{_UNSTRUCTURED} {_WIDTHS}"),
    "masks-solved": _gpu(f"layers {MASKS} --no-cusparse {_FEW_AND_MANY}"),
    "masks-structured": _gpu(f"{_STRUCTURED} {_GPT_2}"),
    "masks-unstructured": _gpu(f"{_UNSTRUCTURED} {_GPT_2}"),
    "layers-one": _gpu("layers --skew"),
    "layers-8-bit": _gpu("layers --no-cusparse --pattern double --sparsity 0.5 0.7 --dtype int8 float8_e4m3fn"),
    "layers-few": _gpu("layers --no-cusparse --sparsity 0.7 --tokens 2 4 8"),
    "layers-batch": _gpu(f"{_UNSTRUCTURED} --dtype float16 int8 --tokens 16 32 64 128"),
    "layers-many": _gpu("layers --no-cusparse --sparsity 0.5 --tokens 4096"),
    "small-float16": _gpu("2:4 --no-cusparselt --shape 64x64x1 1024x1024x1 1024x1024x512 384x384x8192 4096x4096x256"),
    "small-float32": _gpu("2:4 --no-cusparselt --dtype float32 --shape 4096x4096x1 4096x4096x16 4096x4096x1024"),
    "ampere-semi": _gpu("2:4 --no-cusparselt --section prefill decode", _AMPERE),
    "ampere-block": _gpu("block --triton none --section prefill decode --block 64 32", _AMPERE),
    "tuning": _gpu("tuning"),
    "block-bfloat16": _gpu("block --block 128 64 32 16"),
    "block-int8": _gpu("block --section prefill --block 128 64 --dtype int8"),
    "block-fp8": _gpu("block --triton none --section prefill decode --block 128 64 --dtype float8_e4m3fn"),
    "compat-bfloat16": _gpu("block --section compat --block 128 64 32 16"),
    "compat-int8": _gpu("block --section compat --block 64 --dtype int8"),
    "train-parts": _gpu("train --section sparsify sampled attention"),
    "train-mlp": _gpu("train --section mlp"),
    "vit-bfloat16": _gpu("vit --model vit_h_14"),
    "vit-int8": _gpu("vit --model vit_h_14 --quantization"),
    "vit-projections": _gpu("vit --model vit_h_14 --projections"),
    "llm": _gpu(
        "llm --variant 2:4 2:4,int8 2:4,float8_e4m3fn unstructured,0.5 double,0.5 double,0.5,int8 double,0.7,int8"
    ),
    "semi-cases": _gpu("2:4 --section ragged fused eager packing"),
    "semi-16-bit": _gpu("2:4 --section prefill decode --dtype float16 bfloat16 --tune-kernel-params"),
    "semi-8-bit": _gpu("2:4 --dtype float8_e4m3fn int8"),
    "cpu-1": Run("cpu --threads 1"),
    "cpu-2": Run("cpu --threads 2"),
    "gpt2-1": Run(f"{_GENERATE} --threads 1"),
    "gpt2-2": Run(f"{_GENERATE} --threads 2"),
}
