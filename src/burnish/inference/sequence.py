"""The engine's record of one request, and of one forward pass."""

from dataclasses import dataclass, field

from burnish.images import find_image_ends
from burnish.inference.sampling import TokenRng
from burnish.model.kv_cache import TokenSpan
from burnish.model.state_cache import StateRun
from burnish.types import FinishReason, Request


class SequenceState:
    """A request inside the engine: its tokens so far, and their place in the KV cache."""

    def __init__(self, request_id: int, request: Request) -> None:
        self.id, self.request = request_id, request
        self.tokens = list(request.prompt_ids)
        """The prompt, and then the sampled tokens."""
        self.image_ends = find_image_ends(request.prompt_ids)
        self.logprobs: list[float] = []
        self.finish: FinishReason | None = None
        self.rng = TokenRng(request.seed, request.resumed_after)
        self.pages: list[int] = []
        """The page table. It is empty unless the sequence is running."""
        self.computed = 0
        """How many of the tokens have their keys and values in the cache."""

    @property
    def response(self) -> list[int]:
        return self.tokens[len(self.request.prompt_ids) :]

    @property
    def tokens_left(self) -> int:
        """How many more tokens may be sampled."""
        return self.request.max_tokens - len(self.logprobs)

    def __lt__(self, other: "SequenceState") -> bool:
        """Order by precedence: by the requests' priority, and then by their arrival."""
        return (self.request.priority, self.id) < (other.request.priority, other.id)

    def reset_rng(self) -> None:
        """Reset the random number generator to the position of the next token to sample.

        A pass that failed may have drawn random numbers for tokens that were never appended.
        """
        self.rng = TokenRng(self.request.seed, self.request.resumed_after + len(self.logprobs))


@dataclass
class ScheduledBatch:
    """One forward pass, as the scheduler hands it to the model runner."""

    spans: list[TokenSpan] = field(default_factory=list)
    """The tokens to run, in the order of the pass's rows."""
    sampled: list[SequenceState] = field(default_factory=list)
    """The sequences that get a new token. This excludes any whose chunked prefill is unfinished."""
    logit_rows: list[int] = field(default_factory=list)
    """For each sequence in `sampled`, the row whose logits it samples from. Requests with the same
    prompt share a row."""
    copies: dict[int, int] = field(default_factory=dict)
    """Cached tokens to copy, as a map from the target slot to the source slot."""
    state_runs: list[StateRun] = field(default_factory=list)
    """For a hybrid model, the token ranges that its recurrent layers run over.

    These are `spans`, split at each position where a snapshot of the recurrent state is saved.
    """
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    """The recurrent states to copy after `state_runs`, as (source slot, target slot) pairs."""
    steps: int = 1
    """How many tokens to decode for each sequence before scheduling again."""

    @property
    def only_decodes(self) -> bool:
        """Whether the batch only decodes one text token per sequence, as a CUDA graph requires."""
        rows = sum(span.size for span in self.spans)
        if any(span.start in span.image_ends for span in self.spans):
            return False
        if self.copies or any(run.source != run.target for run in self.state_runs):
            return False
        return rows == len(self.spans) and self.logit_rows == list(range(rows))
