"""Build models with published shapes and random weights, so that nothing is downloaded."""

import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Qwen3_5TextConfig,
    Qwen3Config,
)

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
    "small": {
        "vocab_size": 8192,
        "head_dim": 64,
        "num_key_value_heads": 2,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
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
HYBRID_SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
"""A narrow Qwen3.5, with heads of the usual size. Three of every four layers are linear."""


@dataclass(frozen=True)
class ResponseLengths:
    """A distribution of response lengths: geometric, with a share that goes on for much longer."""

    mean: float
    tail_share: float = 0.0
    tail_mean: float = 1.0
    """The mean of the further tokens of a response in the tail. They are also geometric."""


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


def save_hybrid(tokenizer_name: str, folder: Path) -> int:
    """Save a random model of `HYBRID_SHAPE` with a real tokenizer. Returns its parameter count."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    shape = HYBRID_SHAPE | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**shape))
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return module.num_parameters()


def save_with_lengths(shape: str, lengths: ResponseLengths, folder: Path) -> None:
    """Save a random model that samples its end token by itself, after `lengths` tokens.

    The lower half of the vocabulary is ordinary, and the upper half is the tail. Each half has one
    coordinate of the embedding that is far larger than anything the layers add to it. The head maps
    that coordinate to the probabilities of ending, and of a token from either half. Every layer
    still runs and is trained, so a token costs what it does in any model of the shape.
    """
    module = make_module(shape, torch.device("cpu"))
    half = module.config.vocab_size // 2
    leave, leave_tail = 1 / lengths.mean, 1 / lengths.tail_mean
    halves = slice(1, half), slice(half, None)
    transitions = [  # The probabilities of the end token, an ordinary token and a tail token.
        (leave * (1 - lengths.tail_share), 1 - leave, leave * lengths.tail_share),
        (leave_tail, 0.0, 1 - leave_tail),
    ]
    embedding, head = module.get_input_embeddings().weight.data, module.lm_head.weight.data
    for axis, (end, ordinary, tail) in enumerate(transitions):
        embedding[halves[axis], axis] = 100.0
        probs = torch.tensor([end, *[ordinary / (half - 1)] * (half - 1), *[tail / half] * half])
        # The final norm scales the large coordinate to the square root of the hidden size.
        head[:, axis] = probs.clamp(min=1e-12).log() / math.sqrt(module.config.hidden_size)
    module.save_pretrained(folder)
    make_tokenizer(shape).save_pretrained(folder)


def random_prompts(shape: str, count: int, length: int) -> list[str]:
    """Return random prompts for `save_with_lengths`. Each ends with an ordinary token."""
    return [" ".join(map(str, (*row, 1))) for row in random_rows(shape, count, length - 1)]


def random_rows(shape: str, count: int, length: int, seed: int = 0) -> list[tuple[int, ...]]:
    """Return `count` sequences of random token ids, without the end token."""
    rng, ids = random.Random(seed), range(1, SHAPES[shape]["vocab_size"])
    return [tuple(rng.choices(ids, k=length)) for _ in range(count)]
