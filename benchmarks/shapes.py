"""Build models with published shapes and random weights, so that nothing is downloaded."""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, Qwen3Config

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
SHAPES = {
    "Qwen3-0.6B": {
        **_QWEN3,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen3-8B": {
        **_QWEN3,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    },
    "tiny": {
        "vocab_size": 2048,
        "head_dim": 16,
        "num_key_value_heads": 1,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
}


def make_module(shape: str, device: torch.device, **changes: int) -> PreTrainedModel:
    """Build a Qwen3 model of a shape in `SHAPES`. `changes` override its config."""
    torch.manual_seed(0)
    with device:
        config = Qwen3Config(**SHAPES[shape] | changes)
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def make_tokenizer(shape: str) -> PreTrainedTokenizerFast:
    """Build a tokenizer whose words are the token ids. The end token, 0, is rarely sampled."""
    words = {"<end>": 0} | {str(n): n for n in range(1, SHAPES[shape]["vocab_size"])}
    core = Tokenizer(models.WordLevel(words, unk_token="1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template="{% for m in messages %}{{ m.content }} {% endfor %}",
        eos_token="<end>",
        pad_token="<end>",
    )


def save(shape: str, device: torch.device, folder: Path) -> None:
    """Save a random model and its tokenizer in Hugging Face format."""
    make_module(shape, device).save_pretrained(folder)
    make_tokenizer(shape).save_pretrained(folder)


def random_rows(shape: str, count: int, length: int, seed: int = 0) -> list[tuple[int, ...]]:
    """Return `count` sequences of random token ids, without the end token."""
    rng, ids = random.Random(seed), range(1, SHAPES[shape]["vocab_size"])
    return [tuple(rng.choices(ids, k=length)) for _ in range(count)]
