"""The built-in sampler's prefix cache, which reuses keys and values between turns.

In a multi-turn episode, the next prompt starts with the previous prompt and response. Keeping their
keys and values for one round means that only the new tokens need a prefill.
"""

from collections.abc import Iterator, Mapping, Sequence

from burnish.model.cached_prefix import CachedPrefix, Continuation
from burnish.types import Request, TokenIds

_PASS_TOKENS = 4096


class PrefixCache:
    """Keeps the keys and values of finished sequences for the next round, up to `max_tokens`.

    A sequence that does not fit is not kept, and its next turn is prefilled from the start.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._used_tokens = 0
        self._kept: dict[TokenIds, CachedPrefix] = {}
        self._reusable: dict[int, CachedPrefix] = {}
        """The previous round's prefixes, by the index of the request that continues each."""

    def begin_round(self, requests: Sequence[Request]) -> None:
        found = (self._kept.get(request.prompt_ids[: request.continues]) for request in requests)
        self._reusable = {index: prefix for index, prefix in enumerate(found) if prefix}
        self._used_tokens = sum(prefix.length for prefix in self._reusable.values())
        self._kept = {}

    def should_keep(self, sequence: TokenIds) -> bool:
        return self._used_tokens + len(sequence) <= self._max_tokens and sequence not in self._kept

    def keep(self, sequence: TokenIds, prefix: CachedPrefix) -> None:
        self._kept[sequence] = prefix
        self._used_tokens += prefix.length

    def pop_batches(
        self, admitted: Mapping[int, int], requests: Sequence[Request]
    ) -> Iterator[list[Continuation]]:
        """Yield the admitted prompts that have a cached prefix, in batches of bounded size.

        `admitted` maps cache slots to request indices.
        """
        chosen: list[Continuation] = []
        for slot, index in admitted.items():
            if prefix := self._reusable.pop(index, None):
                self._used_tokens -= prefix.length
                chosen.append(
                    Continuation(slot, prefix, requests[index].prompt_ids[prefix.length :])
                )
            if sum(len(prompt.tokens) for prompt in chosen) >= _PASS_TOKENS:
                yield chosen
                chosen = []
        if chosen:
            yield chosen
