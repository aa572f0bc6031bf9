"""What a session keeps of one round's sequences, for the prompts of the next."""

from collections.abc import Iterator, Mapping, Sequence

from burnish.model.cached_prefix import CachedPrefix, Continuation
from burnish.types import Request, TokenIds

_PASS_TOKENS = 4096


class PrefixCache:
    """A sequence that there is no room for is not kept, and its next turn is run from the start."""

    def __init__(self, room: int) -> None:
        """In tokens."""
        self._room = room
        self._held = 0
        self._kept: dict[TokenIds, CachedPrefix] = {}
        self._due: dict[int, CachedPrefix] = {}
        """By the place of the request that continues each."""

    def begin_round(self, requests: Sequence[Request]) -> None:
        found = (self._kept.get(request.prompt_ids[: request.continues]) for request in requests)
        self._due = {place: past for place, past in enumerate(found) if past}
        self._held = sum(past.length for past in self._due.values())
        self._kept = {}

    def wants(self, sequence: TokenIds) -> bool:
        return self._held + len(sequence) <= self._room and sequence not in self._kept

    def keep(self, sequence: TokenIds, past: CachedPrefix) -> None:
        self._kept[sequence] = past
        self._held += past.length

    def passes(
        self, admitted: Mapping[int, int], requests: Sequence[Request]
    ) -> Iterator[list[Continuation]]:
        """Those of `admitted` (requests' places, by slot) that have a past, in bounded sets."""
        chosen: list[Continuation] = []
        for slot, place in admitted.items():
            if past := self._due.pop(place, None):
                self._held -= past.length
                chosen.append(Continuation(slot, past, requests[place].prompt_ids[past.length :]))
            if sum(len(prompt.tokens) for prompt in chosen) >= _PASS_TOKENS:
                yield chosen
                chosen = []
        if chosen:
            yield chosen
