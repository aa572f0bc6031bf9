"""From trajectories to packed micro-batches of a bounded size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from burnish.memory.token_budget import TokenBudget
from burnish.model.prefix_tree import PrefixTree, build_tree, common_prefix
from burnish.types import TokenIds, Trajectory

_AMPLE_TOKENS = {"cpu": 2048, "cuda": 16384}
"""Matrix products are at full speed well before this, so more would only cost memory."""
_PER_STAGE = 4
_TOKENS = 2**32
"""Above any token id."""


@dataclass(frozen=True)
class PackedBatch:
    """Scored tokens are given by index, not by a shift: a prompt's last token predicts several."""

    tree: PrefixTree
    sources: list[int]
    """For each sampled token, the place in the row of the token before it."""
    targets: list[int]
    lengths: list[int]
    """How many sampled tokens each trajectory has."""
    divisible: bool = True
    """False if it holds only one example."""
    samples: list[int] | None = None
    """If its trajectories are stamped, the sample id of each token in the row."""

    @property
    def can_split(self) -> bool:
        """Whether a smaller token budget would divide this micro-batch."""
        return self.divisible and len(self.lengths) > 1


class MicroBatchPlan(NamedTuple):
    """The units of one micro-batch."""

    numbers: list[int]
    tokens: int
    """At most."""


@dataclass(frozen=True)
class MicroBatchBudget:
    """`train.micro_batch_tokens` and `train.activation_checkpointing`, with `auto` worked out."""

    micro_batch_tokens: int | Literal["auto"]
    checkpointing: bool | Literal["auto"]
    room: TokenBudget
    device_type: str
    sharers: int = 1
    """How many ranks share out a micro-batch's tokens."""
    stages: int = 1

    def tokens(self, longest_prompt: int, total: int = 0) -> int:
        """`total` is of all the responses."""
        if self.micro_batch_tokens != "auto":
            return self.micro_batch_tokens
        room = self.room
        most = room.activations if self.checkpointing is False else room.recomputed_activations
        # Each split of a group runs its prompt again. Below four prompts a micro-batch, that
        # costs more than recomputing the activations does.
        ample = min(_AMPLE_TOKENS[self.device_type] * self.sharers, room.activations)
        if self.stages > 1:  # a stage idles for about (stages - 1) / micro-batches of the time
            ample = min(ample, total // (_PER_STAGE * self.stages))
        return min(max(ample, 4 * longest_prompt), most)

    def recomputes(self, tokens: int) -> bool:
        return (
            tokens > self.room.activations if self.checkpointing == "auto" else self.checkpointing
        )

    def below(self, failed: PackedBatch) -> tuple["MicroBatchBudget", str] | None:
        """A budget for when `failed` did not fit in memory, with the setting to that effect."""
        tokens = len(failed.tree.tokens)
        if failed.divisible and len(failed.lengths) > 1 and tokens > 1:
            half = tokens // 2
            return replace(self, micro_batch_tokens=half), f"train.micro_batch_tokens={half}"
        if self.checkpointing == "auto" and not self.recomputes(tokens):
            room = replace(self.room, activations=tokens - 1)
            return replace(self, room=room), "train.activation_checkpointing=true"
        return None


def pack(trajectories: Sequence[Trajectory], share: bool) -> PackedBatch:
    tree = build_tree([_inputs(trajectory) for trajectory in trajectories], share)
    samples = [value // _TOKENS for value in tree.tokens] if trajectories[0].stamp else None
    tree = replace(tree, tokens=[value % _TOKENS for value in tree.tokens]) if samples else tree
    scored = [(t, path, t.sampled) for t, path in zip(trajectories, tree.paths, strict=True)]
    return PackedBatch(
        tree,
        sources=[path[len(t.prompt_ids) - 1 + i] for t, path, places in scored for i in places],
        targets=[t.response_ids[i] for t, _, places in scored for i in places],
        lengths=[len(places) for *_, places in scored],
        samples=samples,
    )


def split(units: Sequence[Sequence[Trajectory]], budget: int, share: bool) -> list[MicroBatchPlan]:
    """The units' numbers, in sets that each pack into `budget` tokens or hold just one.

    Those with the same prompt stay together, unless they do not fit on their own. The largest
    set is first: the others then fit in the memory that it leaves, and a shortage shows at once.
    """
    inputs = [sorted(map(_inputs, unit)) for unit in units]
    batches: list[list[int]] = [[]]
    sizes = [0]

    def cost(numbers: Iterable[int]) -> int:
        """Of adding these to the last set. In sorted order, a neighbour shares the most."""
        last = inputs[batches[-1][-1]][-1] if batches[-1] else ()
        pairs = pairwise([last, *(tokens for n in numbers for tokens in inputs[n])])
        return sum(len(b) - (common_prefix(a, b) if share else 0) for a, b in pairs)

    order = sorted(range(len(inputs)), key=lambda n: (units[n][0].prompt_ids, inputs[n]))
    for _, members in groupby(order, lambda n: units[n][0].prompt_ids):
        group = list(members)
        for number in group:
            if batches[-1] and sizes[-1] + cost(group if number == group[0] else [number]) > budget:
                batches.append([])
                sizes.append(0)
            sizes[-1] += cost([number])
            batches[-1].append(number)
    largest_first = sorted(zip(sizes, batches, strict=True), reverse=True)
    return [MicroBatchPlan(numbers, size) for size, numbers in largest_first if numbers]


def _inputs(trajectory: Trajectory) -> TokenIds:
    """The last token predicts nothing, so it is not run.

    A stamped token has its sample id in its high bits: tokens that are coded apart are not shared.
    """
    prompt, response = trajectory.prompt_ids, trajectory.response_ids[:-1]
    if not (stamp := trajectory.stamp):
        return prompt + response
    parts = ((stamp.prompt, prompt), (stamp.response, response))
    return tuple(sample * _TOKENS + token for sample, tokens in parts for token in tokens)
