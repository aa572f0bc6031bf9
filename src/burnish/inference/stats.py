"""The built-in engine's counters, and the `sampler/` metrics that are derived from them."""

from dataclasses import dataclass

from burnish.types import Metrics


@dataclass
class EngineStats:
    """What one or more engines have done since their counters were last read."""

    passes: int = 0
    batched_requests: int = 0
    """The number of running requests in each forward pass, summed over the passes."""
    prompt_tokens: int = 0
    prefilled_tokens: int = 0
    """The prompt tokens that were run. After a preemption, a token may count again."""
    preemptions: int = 0
    largest_batch: int = 0
    cache_usage: float = 0.0
    """The largest share of the KV cache's pages that running requests used."""

    def count_passes(self, passes: int, requests: int) -> None:
        self.passes += passes
        self.batched_requests += passes * requests
        self.largest_batch = max(self.largest_batch, requests)

    def add(self, other: "EngineStats") -> None:
        self.passes += other.passes
        self.batched_requests += other.batched_requests
        self.prompt_tokens += other.prompt_tokens
        self.prefilled_tokens += other.prefilled_tokens
        self.preemptions += other.preemptions
        self.largest_batch = max(self.largest_batch, other.largest_batch)
        self.cache_usage = max(self.cache_usage, other.cache_usage)

    def take(self) -> "EngineStats":
        """Return a copy of the counters, and set them to zero."""
        taken = EngineStats(**vars(self))
        vars(self).update(vars(EngineStats()))
        return taken

    def metrics(self) -> Metrics:
        if not self.passes:
            return {}
        batch_size = self.batched_requests / self.passes
        prefilled = self.prefilled_tokens / self.prompt_tokens if self.prompt_tokens else 1.0
        return {
            "sampler/batch_size": batch_size,
            "sampler/occupancy": batch_size / self.largest_batch,
            "sampler/prefix_hits": max(0.0, 1 - prefilled),
            "sampler/preemptions": self.preemptions,
            "sampler/cache_usage": self.cache_usage,
        }
