"""Trains a tiny random model for one step, and compares the gradient with plain `transformers`."""

import string
import zlib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from burnish.chat.chat_format import ChatFormat
from burnish.checks.harness import distance, in_full_precision
from burnish.config.load import load_config
from burnish.config.schema import ModelConfig
from burnish.launch.start import start
from burnish.model import loading
from burnish.model.device import choose_device, describe
from burnish.runs.formats import MODEL, ROLLOUTS, step_name
from burnish.runs.tables import read_table
from burnish.tools.doctor.checks import CheckResult

_TOLERANCE = 1e-3
_SETTINGS = {
    "model.dtype": "float32",
    "model.compile": False,
    "data.train": "builtin:arithmetic-train",
    "data.val_fraction": 0,
    "reward": f"{__name__}:hash_reward",
    "grading.workers": 0,
    "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 8},
    "train": {"steps": 1, "optimizer": "sgd", "lr": 1, "max_grad_norm": None},
}


def hash_reward(response: str) -> float:
    """A deterministic reward in [0, 1) that varies between responses, so advantages are not 0."""
    return zlib.crc32(response.encode()) / 2**32


def check_step(device: str) -> Iterator[CheckResult]:
    """Check Burnish's GRPO gradient on `device` against a reference computed on the CPU.

    The step uses SGD with a learning rate of 1, so the change in the weights is the gradient.
    """
    with TemporaryDirectory(prefix="burnish-") as scratch, in_full_precision():
        reference = _save_model(Path(scratch, MODEL))
        paths = {"model.name": f"{scratch}/{MODEL}", "run.dir": f"{scratch}/run"}
        run = start(load_config(None, _SETTINGS | paths | {"run.device": device}), {})
        trained = loading.load_module(ModelConfig(name=str(run / MODEL)), torch.device("cpu"))
        loss = _grpo_loss(reference, read_table(run / ROLLOUTS / f"{step_name(1)}.parquet"))
    before, after = (parameters_to_vector(model.parameters()) for model in (reference, trained))
    expected = parameters_to_vector(torch.autograd.grad(loss, list(reference.parameters())))
    error = distance(before - after, expected)
    found = f"On {describe(choose_device(device))}, a tiny model's gradient is"
    if error <= _TOLERANCE:
        yield CheckResult("ok", f"{found} within {error:.0e} of stock `transformers`.")
    else:
        remedy = "Train with model.kernels=plain, or install the versions in constraints.txt."
        yield CheckResult("FAILED", f"{found} off by {error:.0e} from `transformers`. {remedy}")


def _save_model(folder: Path) -> LlamaForCausalLM:
    """Save a random two-layer Llama with a character-level tokenizer, and return the model."""
    vocabulary = ["<end>", *string.printable]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    sizes: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), eos_token_id=0, **sizes))
    loading.save_model(model, ChatFormat(tokenizer, 0, None, {}), folder)
    return model.eval()


def _grpo_loss(model: LlamaForCausalLM, rows: list[dict[str, Any]]) -> Tensor:
    """Compute the reference GRPO loss, one response at a time, with none of Burnish's code."""
    terms = []
    for _, members in groupby(rows, lambda row: row["group"]):
        group = list(members)
        rewards = torch.tensor([row["reward"] for row in group])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        for row, advantage in zip(group, advantages, strict=True):
            ids = torch.tensor(row["prompt_ids"] + row["response_ids"])
            count = len(row["response_ids"])
            logprobs = model(ids[None]).logits[0, -count - 1 : -1].log_softmax(-1)
            terms.append(-advantage * logprobs.gather(1, ids[-count:, None]))
    return torch.cat(terms).mean()
