"""The mapping between `transformers` weights and Megatron parameters, used in both directions.

Each `transformers` weight corresponds to one or more views into Megatron's parameters. Loading
writes to those views and exporting reads them, so values are only copied, never computed.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from burnish.errors import UserError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_QKV = "self_attn.q_proj.{0} self_attn.k_proj.{0} self_attn.v_proj.{0}"
_EXPERT = "mlp.experts.local_experts.{{}}.{0}.weight mlp.experts.{0}.weight{{}}"
"""A template for an expert weight's two possible names, separated by a space.

The first name is used by Megatron's local layers, and the second by Transformer Engine's. After
`.format("linear_fc1")`, for example, each name still has a `{}` for the expert's number.
"""


class _Rule(NamedTuple):
    """Maps one or more `transformers` weights to the Megatron parameter that holds them."""

    hf_names: str
    """The `transformers` names, separated by spaces if Megatron fuses several weights."""
    megatron_names: str
    """The parameter's names in local layers and in Transformer Engine's, separated by spaces."""
    split_dim: int | None = None
    """The dimension that `parallel.tensor` splits (for experts, `parallel.expert`), if any."""
    join: Literal["rows", "groups", "experts"] = "rows"
    """How Megatron stores the weights: concatenated, interleaved by KV head, or one per expert."""


_OUTER_RULES: tuple[_Rule, ...] = (
    _Rule(EMBEDDING, "embedding.word_embeddings.weight", 0),
    _Rule("model.norm.weight", "decoder.final_layernorm.weight"),
    _Rule(HEAD, "output_layer.weight", 0),
    _Rule("score.weight", "score.weight"),
    _Rule("score.bias", "score.bias"),
)
_LAYER_RULES = (
    _Rule(
        "input_layernorm.weight",
        "input_layernorm.weight self_attention.linear_qkv.layer_norm_weight",
    ),
    _Rule(_QKV.format("weight"), "self_attention.linear_qkv.weight", 0, "groups"),
    _Rule(_QKV.format("bias"), "self_attention.linear_qkv.bias", 0, "groups"),
    _Rule("self_attn.q_norm.weight", "self_attention.q_layernorm.weight"),
    _Rule("self_attn.k_norm.weight", "self_attention.k_layernorm.weight"),
    _Rule("self_attn.o_proj.weight", "self_attention.linear_proj.weight", 1),
    _Rule(
        "post_attention_layernorm.weight",
        "pre_mlp_layernorm.weight mlp.linear_fc1.layer_norm_weight",
    ),
    _Rule("mlp.gate_proj.weight mlp.up_proj.weight", "mlp.linear_fc1.weight", 0),
    _Rule("mlp.down_proj.weight", "mlp.linear_fc2.weight", 1),
    _Rule("mlp.gate.weight", "mlp.router.weight"),
    _Rule("mlp.experts.gate_up_proj", _EXPERT.format("linear_fc1"), 0, "experts"),
    _Rule("mlp.experts.down_proj", _EXPERT.format("linear_fc2"), 0, "experts"),
)
_RULES = {name: rule for rule in (*_OUTER_RULES, *_LAYER_RULES) for name in rule.hf_names.split()}


class MappedParameter(NamedTuple):
    """The rows of a Megatron parameter that belong to one `transformers` weight."""

    parameter: nn.Parameter
    groups: int
    rows: slice
    """The weight's rows within one block. The parameter consists of `groups` equal blocks."""

    def view(self, values: Tensor) -> Tensor:
        """Return a view of this weight's rows in `values`, a tensor laid out like the parameter."""
        return values.view(self.groups, -1, *self.parameter.shape[1:])[:, self.rows]


def find_rule(name: str) -> _Rule:
    """Look up how the `transformers` weight `name` is named, split and fused in Megatron."""
    local_name = name.split(".", 3)[3] if name.startswith("model.layers.") else name
    if local_name not in _RULES:
        raise UserError(
            f"train.backend=megatron cannot map the weight `{name}` to a Megatron parameter. Use "
            "train.backend=torch."
        )
    return _RULES[local_name]


def map_parameters(
    chunks: Sequence[Any], lengths: Mapping[str, int]
) -> dict[str, list[MappedParameter]]:
    """Map each `transformers` weight on this rank to its views into the `GPTModel` chunks.

    `lengths` maps each weight's name to the number of rows in this rank's tensor- or
    expert-parallel slice of that weight.
    """
    mapping: dict[str, list[MappedParameter]] = {}
    for chunk in chunks:
        groups = chunk.config.num_query_groups // chunk.config.tensor_model_parallel_size
        parts = [("", chunk, _OUTER_RULES)]
        for layer in chunk.decoder.layers:
            parts.append((f"model.layers.{layer.layer_number - 1}.", layer, _LAYER_RULES))
        for prefix, part, rules in parts:
            parameters = dict(part.named_parameters())
            for rule in rules:
                names = [prefix + name for name in rule.hf_names.split()]
                if names == [HEAD] and chunk.share_embeddings_and_output_weights:
                    names = [EMBEDDING]
                if names[0] in lengths:
                    views = _apply_rule(rule, parameters, [lengths[name] for name in names], groups)
                    mapping |= zip(names, views, strict=False)
    used = {view.parameter for views in mapping.values() for view in views}
    unmapped = [n for chunk in chunks for n, p in chunk.named_parameters() if p not in used]
    if mismatched := [*unmapped, *(lengths.keys() - mapping.keys())]:
        raise UserError(
            f"Megatron's model and the checkpoint differ in the weight `{mismatched[0]}`. "
            "Remove any entry of `train.backend_options` that changes the architecture."
        )
    return mapping


def _apply_rule(
    rule: _Rule, parameters: Mapping[str, nn.Parameter], sizes: Sequence[int], groups: int
) -> Iterator[list[MappedParameter]]:
    """Yield the Megatron views of each weight in `rule.hf_names`, if `parameters` holds them."""
    name = next((x for x in rule.megatron_names.split() if x.format(0) in parameters), None)
    if name and rule.join == "experts":
        yield [MappedParameter(parameters[name.format(n)], 1, slice(None)) for n in range(sizes[0])]
    elif name:
        count = groups if rule.join == "groups" else 1
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            yield [MappedParameter(parameters[name], count, slice(start // count, stop // count))]
