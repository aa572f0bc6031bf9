"""Choose the size of micro-batches, and whether to use activation checkpointing for them."""

from dataclasses import dataclass, replace
from typing import Literal

from burnish.memory.token_budget import TokenBudget

_SATURATING_TOKENS = {"cpu": 2048, "cuda": 16384}
"""Matrix multiplications reach full speed well below this size, so more would only cost memory."""
_MICRO_BATCHES_PER_STAGE = 4


@dataclass(frozen=True)
class MicroBatchBudget:
    """Resolves `auto` in `train.micro_batch_tokens` and `train.activation_checkpointing`."""

    micro_batch_tokens: int | Literal["auto"]
    checkpointing: bool | Literal["auto"]
    token_budget: TokenBudget
    device_type: str
    context_ranks: int = 1
    """The number of context-parallel ranks that split a micro-batch's tokens."""
    pipeline_stages: int = 1

    def max_tokens(self, longest_prompt: int, response_tokens: int = 0) -> int:
        """Return the token limit of a micro-batch. `response_tokens` counts the whole batch's."""
        if self.micro_batch_tokens != "auto":
            return self.micro_batch_tokens
        fits = self.token_budget
        limit = fits.activations if self.checkpointing is False else fits.recomputed_activations
        target = min(_SATURATING_TOKENS[self.device_type] * self.context_ranks, fits.activations)
        if (stages := self.pipeline_stages) > 1:
            # A stage is idle for about (stages - 1) / micro-batches of the time, so make several.
            target = min(target, response_tokens // (_MICRO_BATCHES_PER_STAGE * stages))
        # A group that is split across micro-batches computes its prompt in each of them. Below
        # four prompt lengths per micro-batch, that costs more than activation checkpointing does.
        return min(max(target, 4 * longest_prompt), limit)

    def should_recompute(self, tokens: int) -> bool:
        """Return whether a micro-batch of this many tokens uses activation checkpointing."""
        if self.checkpointing == "auto":
            return tokens > self.token_budget.activations
        return self.checkpointing

    def reduce_after_oom(
        self, tokens: int, can_split: bool
    ) -> tuple["MicroBatchBudget", str] | None:
        """Return a smaller budget after a micro-batch of `tokens` ran out of memory, if any exists.

        It halves the micro-batch if that can be split, and otherwise turns on checkpointing. The
        string is the equivalent config override, for the warning to the user.
        """
        if can_split and tokens > 1:
            half = tokens // 2
            return replace(self, micro_batch_tokens=half), f"train.micro_batch_tokens={half}"
        if self.checkpointing == "auto" and not self.should_recompute(tokens):
            smaller = replace(self.token_budget, activations=tokens - 1)
            return replace(self, token_budget=smaller), "train.activation_checkpointing=true"
        return None
