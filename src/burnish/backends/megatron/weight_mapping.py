"""The one table between the weights of `transformers` and Megatron's, read in both directions.

A weight of ours lies in *slots*: views into Megatron's parameters. Loading writes to those views
and sending reads them, so no value is ever computed.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from burnish.errors import UserError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class MappingRule(NamedTuple):
    ours: str
    """Names with spaces between them, if Megatron joins several weights."""
    theirs: str
    """Likewise, the names that it goes by in local layers and in Transformer Engine's."""
    cut: int | None = None
    """The dimension that `parallel.tensor` cuts, or for `experts`, `parallel.expert`."""
    join: Literal["rows", "groups", "experts"] = "rows"
    """One after another; in turns, for each group of heads; or a parameter for each expert."""


ENDS: tuple[MappingRule, ...] = (
    MappingRule(EMBEDDING, "embedding.word_embeddings.weight", 0),
    MappingRule("model.norm.weight", "decoder.final_layernorm.weight"),
    MappingRule(HEAD, "output_layer.weight", 0),
    MappingRule("score.weight", "score.weight"),
    MappingRule("score.bias", "score.bias"),
)
LAYER = (
    MappingRule(
        "input_layernorm.weight",
        "input_layernorm.weight self_attention.linear_qkv.layer_norm_weight",
    ),
    *(
        MappingRule(
            f"self_attn.q_proj.{x} self_attn.k_proj.{x} self_attn.v_proj.{x}",
            f"self_attention.linear_qkv.{x}",
            0,
            "groups",
        )
        for x in ("weight", "bias")
    ),
    MappingRule("self_attn.q_norm.weight", "self_attention.q_layernorm.weight"),
    MappingRule("self_attn.k_norm.weight", "self_attention.k_layernorm.weight"),
    MappingRule("self_attn.o_proj.weight", "self_attention.linear_proj.weight", 1),
    MappingRule(
        "post_attention_layernorm.weight",
        "pre_mlp_layernorm.weight mlp.linear_fc1.layer_norm_weight",
    ),
    MappingRule("mlp.gate_proj.weight mlp.up_proj.weight", "mlp.linear_fc1.weight", 0),
    MappingRule("mlp.down_proj.weight", "mlp.linear_fc2.weight", 1),
    MappingRule("mlp.gate.weight", "mlp.router.weight"),
    *(
        MappingRule(
            f"mlp.experts.{ours}",
            f"mlp.experts.local_experts.{{}}.{theirs}.weight mlp.experts.{theirs}.weight{{}}",
            0,
            "experts",
        )
        for ours, theirs in (("gate_up_proj", "linear_fc1"), ("down_proj", "linear_fc2"))
    ),
)
_ROWS = {name: row for row in (*ENDS, *LAYER) for name in row.ours.split()}


class MappedParameter(NamedTuple):
    parameter: nn.Parameter
    groups: int
    rows: slice
    """Within each group."""

    def view(self, values: Tensor) -> Tensor:
        """`values` are as many as the parameter's."""
        return values.view(self.groups, -1, *self.parameter.shape[1:])[:, self.rows]


def row_of(name: str) -> MappingRule:
    within = name.split(".", 3)[3] if name.startswith("model.layers.") else name
    if within not in _ROWS:
        raise UserError(f"train.backend=megatron has no place for the weight `{name}`.")
    return _ROWS[within]


def find_slots(
    chunks: Sequence[Any], lengths: Mapping[str, int]
) -> dict[str, list[MappedParameter]]:
    """Of a rank's `GPTModel`s. `lengths` are the rows of its piece of each weight that it holds."""
    slots: dict[str, list[MappedParameter]] = {}
    for chunk in chunks:
        groups = chunk.config.num_query_groups // chunk.config.tensor_model_parallel_size
        parts = [("", chunk, ENDS)]
        parts += [(f"model.layers.{x.layer_number - 1}.", x, LAYER) for x in chunk.decoder.layers]
        for prefix, part, rows in parts:
            parameters = dict(part.named_parameters())
            for row in rows:
                names = [prefix + name for name in row.ours.split()]
                if names == [HEAD] and chunk.share_embeddings_and_output_weights:
                    names = [EMBEDDING]
                if names[0] in lengths:
                    sizes = [lengths[name] for name in names]
                    slots |= zip(names, _slots(row, parameters, sizes, groups), strict=False)
    used = {slot.parameter for some in slots.values() for slot in some}
    spare = [n for chunk in chunks for n, p in chunk.named_parameters() if p not in used]
    if odd := [*spare, *(lengths.keys() - slots.keys())]:
        raise UserError(
            f"Megatron's model and the checkpoint differ in the weight `{odd[0]}`. If an entry of "
            "`train.backend_options` changes the architecture, leave it out."
        )
    return slots


def _slots(
    row: MappingRule, parameters: Mapping[str, nn.Parameter], sizes: Sequence[int], groups: int
) -> Iterator[list[MappedParameter]]:
    """For each of the row's weights, if its parameters are among these."""
    for name in row.theirs.split():
        if name.format(0) not in parameters:
            continue
        if row.join == "experts":
            yield [
                MappedParameter(parameters[name.format(n)], 1, slice(None)) for n in range(sizes[0])
            ]
            return
        count = groups if row.join == "groups" else 1
        for size, stop in zip(sizes, accumulate(sizes), strict=True):
            yield [
                MappedParameter(
                    parameters[name], count, slice((stop - size) // count, stop // count)
                )
            ]
        return
