"""Every generated table: its name, the runs that it reads, its header, and a function from those runs to its rows."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from figures import chart
from figures.results import CUSPARSE, CUSPARSELT, CUSPARSELT_FP8, CUSPARSELT_INT8, DENSE_FP8, TORCH, TRITON, Results
from figures.runs import CHART_TOKENS
from nullskip.bench import _cpu, _train_attention, _train_sampled
from nullskip.bench._contest import DENSE, SUBJECT
from nullskip.bench._labels import counted
from nullskip.bench._layers import TWO_DENSE
from nullskip.bench._tuning import TUNED, UNTUNED

Rows = Iterator[Sequence[str]]

FP8 = "float8_e4m3fn"
FLOOR = "Share of the read floor's speed"
TIMES = "{:.2f} times"


class Table(NamedTuple):
    runs: str  # with spaces between; `rows` gets one argument for each
    header: str
    rows: Callable[..., Rows]
    intro: str = ""  # goes before it, so a table that is not yet measured can leave its region empty


def _words(text: str) -> str:
    """A benchmark's label, as the docs would write it."""
    text = re.sub(r"block:(\d+) ", r"blocks of \1, ", text).replace(FP8, "e4m3")
    text = re.sub(r"(?<=[%4]) (int8|e4m3|skewed)", r", \1", text)
    return text[0].upper() + text[1:]


def _weight(r: Results) -> str:
    name = r["pattern"] if r["pattern"] == "2:4" else f"{r['pattern']} {r['sparsity']:.0%}"
    return _words(name + " skewed" * r.rows[0].get("skewed", False))


def _typed(name: str, r: Results) -> str:
    return _words(f"{name}, {r['dtype']}" if r["dtype"] in ("int8", FP8) else name)


def _block(r: Results) -> str:
    return str(r["pattern"]).removeprefix("block:")


def _tokens(r: Results) -> str:
    return counted(r["tokens"], "token")


def _few_and_many(run: Results) -> list[Results]:
    return [*(run.where(section="decode", tokens=tokens) for tokens in (1, 16, 128)), run.where(section="prefill")]


def _by_tokens(*runs: Results) -> Rows:
    for name, times in chart.lines(*runs).items():
        yield name, *(f"{times[tokens]:.2f}×" if tokens in times else "" for tokens in CHART_TOKENS)
    fp8 = runs[-1]
    yield "2:4, fp8, and the call quantizes x", *(r.over(DENSE, "float x") for r in fp8)
    yield "Dense float16, in µs", *(r.us(DENSE) for r in runs[0].where(pattern="2:4"))


def _by_type_and_pattern(*runs: Results) -> Rows:
    for weight in (group for run in runs for group in run.by("dtype", "pattern")):
        yield _typed(_weight(weight), weight), *(r.over(DENSE) for r in weight.by("tokens"))


def _widths(*runs: Results) -> Rows:
    for weight in (group for run in runs for group in run.by("pattern")):
        yield _weight(weight), *(f"{r.over(DENSE)} ({min(r.ratios(DENSE)):.2f}×)" for r in weight.by("tokens"))


def _masks(solved: Results, *random: Results) -> Rows:
    for weight in (group for run in random for group in run.by("pattern")):
        pairs = zip(solved.where(pattern=weight["pattern"]).by("tokens"), weight.by("tokens"), strict=True)
        yield _weight(weight), *(f"{ours.over(DENSE)} ({r.over(DENSE)})" for ours, r in pairs)


def _semi_many(run: Results) -> Rows:
    half, brain = (run.where(section="prefill", dtype=dtype) for dtype in ("float16", "bfloat16"))
    for h, b in zip(half, brain, strict=True):
        yield h["case"], h.us(), h.us(DENSE), h.us(CUSPARSELT), b.us(), b.us(CUSPARSELT)
    yield "Geometric mean", "", half.over(DENSE), half.over(CUSPARSELT), "", brain.over(CUSPARSELT)


def _semi_few(run: Results) -> Rows:
    for r in run.where(section="decode", dtype="float16"):
        yield r["case"], r.us(), r.us(DENSE), r.us(CUSPARSELT), r.floor()


def _semi_few_means(run: Results) -> Rows:
    for r in run.where(section="decode").by("tokens"):
        yield _tokens(r), *(typed.over(peer) for typed in r.by("dtype") for peer in (DENSE, CUSPARSELT))


def _ragged(run: Results) -> Rows:
    for r in run.where(section="ragged"):
        yield r["case"], r.us(), r.us("aligned"), r.over(SUBJECT, "aligned", TIMES), r.us(DENSE)


def _fused(run: Results) -> Rows:
    return ((r["case"], r.us(), r.us("bare"), r.us(DENSE)) for r in run.where(section="fused"))


def _eager(run: Results) -> Rows:
    yield from ((r["case"], r.us(), r.us(DENSE), "") for r in run.where(section="eager"))
    yield from ((f"Packing {r['case']}", r.us(), "", r.us(CUSPARSELT)) for r in run.where(section="packing"))


def _small(half: Results, single: Results) -> Rows:
    for run, suffix in ((half, ""), (single, ", float32")):
        yield from ((r["case"] + suffix, r.us(), r.us(DENSE), r.over(DENSE)) for r in run)


def _eight_many(run: Results) -> Rows:
    fp8, int8 = (run.where(section="prefill", dtype=dtype) for dtype in (FP8, "int8"))
    for f, i in zip(fp8, int8, strict=True):
        yield f["case"], f.us(), f.us(CUSPARSELT_FP8), f.us(DENSE_FP8), i.us(), i.us(CUSPARSELT_INT8), f.us(DENSE)
    dense = f"{fp8.over(DENSE)} e4m3, {int8.over(DENSE)} int8"
    yield "Geometric mean", "", fp8.over(CUSPARSELT_FP8), fp8.over(DENSE_FP8), "", int8.over(CUSPARSELT_INT8), dense


def _eight_few(run: Results) -> Rows:
    for r in (typed for group in run.where(section="decode").by("tokens") for typed in group.by("dtype")):
        ratios = r.over(CUSPARSELT_FP8), r.over(DENSE)
        yield str(r["tokens"]), r["dtype"].replace(FP8, "e4m3"), r.us(), r.us(CUSPARSELT_FP8), *ratios, r.floor()


def _eight_calls(run: Results) -> Rows:
    for call, name, dtypes in (
        ("A bfloat16 x that the call quantizes", "float x", (FP8, "int8")),
        ("Only the weight in 8 bits", "weight-only", (FP8, "int8")),
        ("e4m3 without `fast_accum`", "accurate", (FP8,)),
    ):
        yield call, *(", ".join(r.where(dtype=d).over(name, form="{:.2f}") for d in dtypes) for r in _few_and_many(run))


def _tuning(run: Results) -> Rows:
    return ((_words(name), *(r.over(DENSE, name) for r in run.by("tokens"))) for name in (UNTUNED, TUNED))


def _tuning_losses(run: Results) -> Rows:
    for r in sorted(run, key=lambda r: (r["tokens"], r["out"], r["in"])):
        if min(r.ratios(DENSE, UNTUNED) + r.ratios(DENSE, TUNED)) < 1:
            yield f"{r['out']}×{r['in']}×{r['tokens']}", r.us(UNTUNED), r.us(TUNED), r.us(DENSE)


def _block_many(*runs: Results) -> Rows:
    yield "Dense bfloat16", runs[0].where(section="prefill", pattern="block:64").us(DENSE, 0), "", "", "", ""
    for run in runs:
        draws = {each["pattern"]: each["verdict"] for each in run.report["break_even"] if each["against"] == DENSE}
        for r in run.where(section="prefill").by("pattern", "output"):
            name = _typed(_block(r), r) + f" to {r['output']}" * (r["dtype"] in ("int8", FP8))
            yield name, r.us(digits=0), r.us(TRITON, 0), r.over(TRITON), r.over(DENSE), draws.get(r["pattern"], "")


def _block_sweep(run: Results) -> Rows:
    for group in run.where(section="sweep").by("sparsity"):
        yield f"{group['sparsity']:.0%}", *(r.us(digits=0) for r in group.by("pattern"))


def _block_few(*runs: Results) -> Rows:
    for r in (group for run in runs for group in run.where(section="decode").by("pattern")):
        one, *more = r.by("tokens")
        yield _typed(_block(r), r), one.us(), one.each("read_floor_share", "{:.0%}"), *(each.us() for each in more)


def _compat(*runs: Results) -> Rows:
    """Without the small eager call, which has other tokens than the first case."""
    for block in (group for run in runs for group in run.where(tokens=run["tokens"]).by("pattern")):
        yield _typed(_block(block), block), *(r.us(name, 0) for r in block.by("layout") for name in (SUBJECT, TRITON))


def _vit(floats: Results, int8: Results, projections: Results) -> Rows:
    for name, r in (
        ("Dense", floats.where(name=DENSE)),
        ("nullskip", floats.where(name=SUBJECT)),
        ("nullskip, `--quantization`", int8.where(name=SUBJECT)),
        ("nullskip, `--projections`", projections.where(name=SUBJECT)),
    ):
        speed = r.each("ms", "{:,.1f}"), r.each("images_per_s", "{:,.0f}")
        yield name, *speed, _peak_memory(r), _speedup(r), r.each("model_error", "{:.1%}")


def _peak_memory(r: Results) -> str:
    return r.each("peak_bytes", "{:.2f} GB", 1e9)


def _speedup(r: Results) -> str:
    return "" if r["name"] == DENSE else r.each("speedup", "{:.2f}×")


def _layers_one(*runs: Results) -> Rows:
    yield "Dense", runs[0].by("name")[0].us(DENSE), "", "", ""
    for r in (group for run in runs for group in run.by("dtype", "name")):
        shares = [round(100 * row["share_of_dense_bytes"]) for row in r.rows]
        span = " to ".join(map(str, dict.fromkeys((min(shares), max(shares)))))
        yield _typed(_weight(r), r), r.us(), r.over(DENSE), r.us(CUSPARSE), f"{span}%"


def _layers_few(run: Results) -> Rows:
    return ((_words(group["pattern"]), *(r.over(DENSE) for r in group.by("tokens"))) for group in run.by("pattern"))


def _layers_many(run: Results) -> Rows:
    for pattern, peer in (("unstructured", DENSE), ("double", TWO_DENSE)):
        r = run.where(pattern=pattern)
        yield _words(pattern), r.us(digits=0), r.us(peer, 0), r.over(SUBJECT, peer, TIMES)


def _llm(run: Results) -> Rows:
    for r in run:
        yield _words(r["name"]), f"{r['ms_per_token']:.2f}", _speedup(r), f"{r['prompt_ms']:.1f}", _peak_memory(r)


def _mlp(run: Results) -> Rows:
    return ((_words(r["case"].partition(" ")[2]), r.us(digits=0), r.us(DENSE, 0), r.over(DENSE)) for r in run)


def _two_way(run: Results) -> Rows:
    for shape in run.where(section="sparsify").by("out", "in"):
        yield f"{shape['out']}×{shape['in']}", *(f"{r.us()} ({r.us(TORCH)})".removesuffix(" ()") for r in shape)


def _sampled(run: Results) -> Rows:
    for shape in run.where(section=_train_sampled.NAME).by("out", "in", "tokens"):
        large, usual, small = (shape.where(pattern=f"block:{side}") for side in (128, 64, 32))
        ours = (r.us(digits=0) for r in (large, usual, small))
        yield shape["case"].partition(" ")[0], *ours, usual.us(DENSE, 0), usual.us(TRITON, 0)


def _attention(run: Results) -> Rows:
    names = SUBJECT, _train_attention.MASKED, _train_attention.UNMASKED
    for r in run.where(section=_train_attention.NAME).by("sparsity"):
        yield f"{r['sparsity']:.0%}", *(r.us(name, 0) for name in names)


def _other_gpus(semi: Results, blocks: Results) -> Rows:
    for name, run in (("2:4, float16", semi), *((_weight(r), r) for r in blocks.by("pattern"))):
        yield name, *(r.over(DENSE) for r in _few_and_many(run))


def _cpu_layers(*runs: Results) -> Rows:
    """With one token x stays a float, and with many an 8-bit weight matters only if x has 8 bits too."""
    for weight in runs[0].by("pattern"):
        for r in weight:
            if (r["section"] == "int8 x") == (r["dtype"] == "int8" and r["tokens"] > 1):
                same = {key: r[key] for key in ("case", "dtype", "section")}
                case = _weight(r), str(r["tokens"]), r["dtype"] + ", x too" * (r["section"] == "int8 x")
                ours = r.us(digits=0), r.each("peak_share", "{:.0%}"), r.over(_cpu.TORCH, form="{:.1f}×")
                yield *case, *ours, *(run.where(**same).over(DENSE) for run in runs)


def _gpt_2(*runs: Results) -> Rows:
    for threads in zip(*runs, strict=True):
        cells = ((f"{r['ms_per_token']:.1f}", _speedup(r), f"{r['prompt_ms']:.0f}") for r in threads)
        yield _words(threads[0]["name"]), *(cell for each in cells for cell in each)


def _headline(half: Results, eight: Results, blocks: Results, vit: Results, llm: Results, cpu: Results) -> Rows:
    def layers(r: Results, peer: str, name: str, digits: int = 2) -> tuple[str, str]:
        return r.over(DENSE, form="{:.1f}×"), r.over(peer, form=f"{{:.{digits}f}}× {name}")

    for weight, r, peer in (
        ("2:4, float16", half.where(dtype="float16"), CUSPARSELT),
        ("2:4, fp8", eight.where(dtype=FP8), CUSPARSELT_FP8),
    ):
        yield weight, "Layers, one token", *layers(r.where(tokens=1), peer, CUSPARSELT)
        yield weight, "Layers, 4,096 tokens or more", *layers(r.where(section="prefill"), peer, CUSPARSELT)
    mlp = blocks.where(section="prefill", pattern="block:64")
    yield "Blocks of 64, 80% zero", f"ViT-H's MLP layers, {_tokens(mlp)}", *layers(mlp, TRITON, "tuned Triton")
    yield "Blocks of 64, 80% zero", "All of ViT-H/14, batch 256", _speedup(vit.where(name=SUBJECT)), ""
    for weight, name in (
        ("2:4, float16", "2:4"),
        ("Unstructured, 50% zero", "unstructured 50%"),
        ("Double-sparse, 70% zero, int8", "double 70% int8"),
    ):
        yield weight, "All of Llama-2-7B, decoding", _speedup(llm.where(name=name)), ""
    for weight, pattern, tokens, work in (
        ("2:4, float32", "2:4", 1, "one token"),
        ("Blocks of 32, 80% zero", "block:32", 256, "256 tokens"),
    ):
        r = cpu.where(pattern=pattern, tokens=tokens, dtype="float32")
        yield weight, f"4096×4096 on one CPU core, {work}", *layers(r, _cpu.TORCH, "torch.sparse", 1)


_FEW_AND_MANY = "1 token | 16 tokens | 128 tokens | Many tokens"
_OFF_TOKENS = "1 token | 7 | 100 | 1,001"

PERFORMANCE = {
    "by-tokens": Table(
        chart.RUNS,
        "Over dense | 1 token | 4 | 16 | 64 | 256 | 1,024 | 4,096",
        _by_tokens,
        "## From 1 token to 4,096\n\nThese are the figures of [the chart](figures/speed.svg): one layer of 11008×4096, "
        "untuned. The fp8 rows stand beside dense bfloat16, and get x already quantized unless they say otherwise. All "
        "others are in float16.",
    ),
    "odd-tokens": Table(
        "odd-structured odd-unstructured",
        "Over dense | 3 tokens | 7 | 33 | 100 | 1,001",
        _by_type_and_pattern,
        "### Odd token counts\n\nThese are the same layer, with x in float16.",
    ),
    "widths": Table(
        "widths-structured widths-unstructured",
        f"Over dense | {_OFF_TOKENS}",
        _widths,
        "### Other models' widths\n\nEach cell has the geometric mean over seven layers of Qwen2.5-7B and Mistral-7B "
        "in float16, and the worst of them in brackets.",
    ),
    "masks": Table(
        "masks-solved masks-structured masks-unstructured",
        f"Over dense | {_OFF_TOKENS}",
        _masks,
        "### The solvers' masks\n\nEach cell has the geometric mean over the four layers of distilgpt2's first block, "
        "pruned by `ns.compress`. In brackets are random masks of the same shapes.",
    ),
    "semi-many": Table(
        "semi-16-bit", "Shape | nullskip | Dense | cuSPARSELt | nullskip, bfloat16 | cuSPARSELt, bfloat16", _semi_many
    ),
    "semi-few": Table("semi-16-bit", f"Shape | nullskip | Dense | cuSPARSELt | {FLOOR}", _semi_few),
    "semi-few-means": Table(
        "semi-16-bit", "Geometric mean | Dense | cuSPARSELt | Dense, bfloat16 | cuSPARSELt, bfloat16", _semi_few_means
    ),
    "ragged": Table("semi-cases", "Case | nullskip | Its aligned neighbour | Time beside that | Dense", _ragged),
    "fused": Table("semi-cases", "Case | nullskip | Its bare product | Dense, unfused", _fused),
    "eager": Table("semi-cases", "Eager call, host time included | nullskip | Dense | cuSPARSELt", _eager),
    "small": Table("small-float16 small-float32", "Shape | nullskip | Dense | Ratio", _small),
    "8-bit-many": Table(
        "semi-8-bit",
        "Shape | nullskip, e4m3 | cuSPARSELt | Dense e4m3 | nullskip, int8 | cuSPARSELt | Dense bfloat16",
        _eight_many,
    ),
    "8-bit-few": Table(
        "semi-8-bit",
        f"Tokens | Type | nullskip | cuSPARSELt | Over cuSPARSELt | Over dense bfloat16 | {FLOOR}",
        _eight_few,
    ),
    "8-bit-calls": Table("semi-8-bit", f"Call | {_FEW_AND_MANY}", _eight_calls),
    "tuning": Table("tuning", "Over dense | 1 token | 4 | 16 | 64 | 256 | 1,024 | 4,096 | 16,384", _tuning),
    "tuning-losses": Table("tuning", "Case | Untuned | Tuned | Dense", _tuning_losses),
    "block-many": Table(
        "block-bfloat16 block-int8 block-fp8",
        "Block | Time | Triton | Over Triton | Over dense | Sparsity at which it draws with dense",
        _block_many,
    ),
    "block-sweep": Table("block-bfloat16", "Sparsity | Block 128 | Block 64 | Block 32 | Block 16", _block_sweep),
    "block-few": Table("block-bfloat16 block-fp8", f"Block | 1 token | {FLOOR} | 16 tokens | 128 tokens", _block_few),
    "compat": Table(
        "compat-bfloat16 compat-int8", "Block | Token-major x | Triton | Feature-major x | Triton", _compat
    ),
    "vit": Table(
        "vit-bfloat16 vit-int8 vit-projections",
        "Model | ms a batch | Images a second | Peak memory | Over dense | Largest error of a token",
        _vit,
    ),
    "layers-one": Table(
        "layers-one layers-8-bit", "Weight | Time | Over dense | cuSPARSE | Share of the dense bytes", _layers_one
    ),
    "layers-few": Table("layers-few", "Over dense, at 70% | 2 tokens | 4 tokens | 8 tokens", _layers_few),
    "layers-batch": Table("layers-batch", "Over dense | 16 tokens | 32 | 64 | 128", _by_type_and_pattern),
    "layers-many": Table(
        "layers-many", "4,096 tokens, at 50% | nullskip | Dense, or two dense products | Time beside that", _layers_many
    ),
    "llm": Table("llm", "Weights | ms a token | Over dense | The prompt, in ms | Peak memory", _llm),
    "mlp": Table("train-mlp", "Layers | nullskip | Dense | Ratio", _mlp),
    "two-way": Table("train-parts", "Matrix | `two_way` | `apply` | `apply_dense`", _two_way),
    "sampled": Table("train-parts", "Shape | Blocks of 128 | 64 | 32 | Dense | Triton, blocks of 64", _sampled),
    "attention": Table(
        "train-parts", "Blocks that are zero | nullskip | torch, with the same mask | torch, with no mask", _attention
    ),
    "other-gpus": Table("ampere-semi ampere-block", f"Over dense, on the shapes above | {_FEW_AND_MANY}", _other_gpus),
    "cpu": Table(
        "cpu-1 cpu-2",
        "Weight | Tokens | Stored as | nullskip, 1 thread | Share of the peak | Over torch's best layout | "
        "Over dense | The same, 2 threads",
        _cpu_layers,
    ),
    "gpt-2": Table(
        "gpt2-1 gpt2-2",
        "Weights | ms a token, 1 thread | Over dense | The prompt, in ms | ms a token, 2 threads | Over dense | "
        "The prompt, in ms",
        _gpt_2,
    ),
}
README = {
    "headline": Table(
        "semi-16-bit semi-8-bit block-bfloat16 vit-bfloat16 llm cpu-1",
        "Weight | Work | Over dense | Over another sparse library",
        _headline,
        "![Each pattern's speed over dense, and that of dense fp8, from 1 token to 4,096](docs/figures/speed.svg)",
    ),
}
