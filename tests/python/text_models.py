"""What the tests of compress, eval and the demo share: tiny models with a tokenizer, a text, and no network."""

import json
import random

import pytest
import torch

from nullskip import cli
from nullskip.bench import _timing

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
hub = pytest.importorskip("huggingface_hub")

# Line ends and the byte-order mark are tokens, so that a reader that kept them would give another result.
SYMBOLS = ["<unk>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyzé .\n\r\ufeff"]
POSITIONS = 64
SIZES = {
    "vocab_size": len(SYMBOLS),
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**GROUPED, **SIZES)),
    "conv1d": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
    "capped": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(final_logit_softcapping=2.0, **GROUPED, **SIZES)
    ),
    "encoder": lambda: transformers.BertModel(transformers.BertConfig(intermediate_size=48, **SIZES)),
    "two stacks": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(SYMBOLS), d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    ),
}


def tokenizer(template="<s> $A", symbols=SYMBOLS):
    """A token for each character."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [], unk_token="<unk>"))
    inner.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", bos_token="<s>")


def save_model(folder, kind="llama", *, seed=0, dtype=torch.float32, with_tokenizer=True):
    torch.manual_seed(seed)
    model = MODELS[kind]().to(dtype).eval()
    model.save_pretrained(folder)
    if with_tokenizer:
        tokenizer().save_pretrained(folder)
    return model


def write_text(file, characters=600, seed=0):
    content = "".join(random.Random(seed).choices("abcdefghijé .\n", k=characters))
    file.write_bytes(content.encode())
    return content


def answer(monkeypatch, error):
    """Stands in for the Hub."""

    def metadata(*_, **__):
        raise error

    monkeypatch.setattr(hub, "get_hf_file_metadata", metadata)


def quick_and_offline(monkeypatch):
    monkeypatch.setattr(_timing, "MOST_ROUNDS", 1)
    monkeypatch.setattr(_timing, "SHORTEST_SAMPLE_S", 0)
    monkeypatch.setattr(_timing, "REST_S", 0)
    answer(monkeypatch, ConnectionError())


class Command:
    """Runs one of nullskip's commands, with some arguments that later ones may override."""

    def __init__(self, capsys, *arguments):
        self._capsys, self._arguments = capsys, arguments

    def __call__(self, *arguments, status=0):
        self._capsys.readouterr()
        found = cli.main([str(argument) for argument in (*self._arguments, *arguments)])
        printed = self._capsys.readouterr()
        assert found == status, printed.err
        return printed

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out, parse_constant=pytest.fail)

    def refusal(self, *arguments):
        """The one line of a command that has begun no long work."""
        out, err = self(*arguments, status=2)
        assert not out
        (line,) = err.splitlines()
        return line
