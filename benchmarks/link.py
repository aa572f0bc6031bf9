"""Measure an update's traffic and time between two pipeline stages, with and without a codec.

    python -m benchmarks.link [--megabits 2] [--pairs 3]

Each stage has its own network namespace. Compressed and dense steps alternate in one run, first on
an unlimited link and then on a rate-limited one. It needs root and iproute2.
Run it on a quiet machine.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

import burnish
from benchmarks.namespaces import linked_workers
from benchmarks.workloads import hash_reward
from burnish.training.rl import RLTrainer

CODECS = {
    "`mask`, p = 0.95": {"name": "mask", "p": 0.95},
    "`frlr`, 32 + 44": {"name": "frlr", "q_cadence": 2},  # Q is sent on each coded step.
}
_QWEN = {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 2}


class Update(NamedTuple):
    """The time and the pipeline traffic of one update."""

    seconds: float
    carried: int
    """The bytes that the network interface counted."""
    reported: float
    """`pipeline/bytes_sent`."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabits", type=float, default=2, help="the slow link's rate in Mbit/s")
    parser.add_argument("--pairs", type=int, default=3, help="pairs of steps on the fast link")
    options = parser.parse_args()
    print(
        "| Codec | Link | Dense MB | Coded MB | Fall | Reported share | Dense s | Coded s | Gain |"
    )
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    for name, codec in CODECS.items():
        found = measure(codec, [None] * (1 + options.pairs) + [options.megabits])
        for link, pairs in (("fast", found[1:-1]), (f"{options.megabits:g} Mbit/s", found[-1:])):
            coded, dense = (
                Update(*map(statistics.mean, zip(*side, strict=True)))
                for side in zip(*pairs, strict=True)
            )
            shares = (f"{x.reported / x.carried:.1%}" for x in (dense, coded))
            print(
                f"| {name} | {link} | {dense.carried / 1e6:.1f} | {coded.carried / 1e6:.2f} | "
                f"{dense.carried / coded.carried:.1f}x | {', '.join(shares)} | {dense.seconds:.1f} "
                f"| {coded.seconds:.1f} | {dense.seconds / coded.seconds:.2f}x |",
                flush=True,
            )


def measure(
    codec: Mapping[str, Any], megabits: Sequence[float | None], intermediate: int = 8960
) -> list[tuple[Update, Update]]:
    """Return a compressed update and a dense one for each link rate. None means unlimited."""
    found, learn = [], RLTrainer.update

    def timed(loop: RLTrainer, gathered: Any, step: int) -> dict[str, float]:
        link.limit(megabits[(step - 1) // 2])
        carried, started = link.carried(), time.perf_counter()
        metrics = learn(loop, gathered, step)
        seconds = time.perf_counter() - started
        found.append(Update(seconds, link.carried() - carried, metrics["pipeline/bytes_sent"]))
        link.limit(None)  # Weight sync comes next, and is not being measured.
        return metrics

    with (
        tempfile.TemporaryDirectory() as folder,
        linked_workers() as link,
        mock.patch.object(RLTrainer, "update", timed),
    ):
        data = Path(folder, "prompts.jsonl")
        rows = ({"prompt": f"{n} birds fly off. How many?"} for n in range(10, 74))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        burnish.train(
            model=_save_model(Path(folder, "model"), intermediate),
            data={"train": data, "val_fraction": 0},
            reward=hash_reward,
            grading={"workers": 0},
            rollout={"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 56},
            train={"steps": 2 * len(megabits), "save_every": 0},
            parallel={"pipeline": 2},
            codec={**codec, "dense_every": 2},
            run={"dir": Path(folder, "run"), "device": "cpu"},
        )
    return list(zip(found[::2], found[1::2], strict=True))


def _save_model(folder: Path, intermediate: int) -> Path:
    """Save a model with two random layers of Qwen2.5-1.5B's shape, and a byte-level tokenizer.

    With more layers per stage, computation would hide more of the transfer time.
    """
    alphabet = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(alphabet), "intermediate_size": intermediate, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = Qwen2Config(**_QWEN, **sizes, tie_word_embeddings=False, eos_token_id=0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    main()
