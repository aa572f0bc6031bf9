"""Runs the inference engine's scheduler and model runner on fixed tokens, for start-up checks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.inference.engine import EngineCore
from burnish.inference.model_runner import DecodeState
from burnish.inference.sequence import SequenceState
from burnish.inference.stats import EngineStats
from burnish.model.network import Network
from burnish.types import Distribution, Request, Sampling, TokenIds

_CACHE_TOKENS = 256


def decode_logits(network: Network, cases: Sequence[tuple[TokenIds, TokenIds]]) -> list[Tensor]:
    """Prefill each (prompt, continuation), and decode the continuation with teacher forcing.

    Returns each case's logits [1 + continuation, vocabulary], from the prompt's last token on.
    """
    logits: list[list[Tensor]] = [[] for _ in cases]
    with network.decoding() as prepared, prepared.inference_context():
        _, scheduler, runner = EngineCore.create(
            prepared, _CACHE_TOKENS, EngineStats(), DecodeState()
        )
        for index, (prompt, continuation) in enumerate(cases):
            sampling = Sampling(Distribution(), 1, len(continuation) + 1)
            scheduler.add(SequenceState(index, Request(prompt, sampling, ())))
        unfinished = len(cases)
        while unfinished:
            batch = scheduler.schedule()
            for step in range(batch.steps):
                newest = network.ids([sequence.tokens[-1] for sequence in batch.sampled])
                rows = runner.decode_next(newest) if step else runner.run(batch)
                for sequence, row in zip(batch.sampled, rows, strict=True):
                    # The final 0 is a placeholder for the last sampled token, which the model never
                    # runs.
                    forced = (*cases[sequence.id][1], 0)
                    sequence.tokens.append(forced[len(sequence.logprobs)])
                    sequence.logprobs.append(0.0)
                    logits[sequence.id].append(row)
            scheduler.finish_pass(batch)
            for sequence in batch.sampled:
                if not sequence.tokens_left:
                    scheduler.remove(sequence)
                    unfinished -= 1
    return [torch.stack(rows) for rows in logits]
