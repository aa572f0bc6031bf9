"""Two-layer random models of many families, and a tokenizer of single characters."""

import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<assistant>", "<system>"]
VOCABULARY = [*SPECIAL, *string.ascii_lowercase, *string.digits, *" \n+?.,"]
END = VOCABULARY.index("</s>")
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

_COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    # Far above the usual 0.02, so that attention is sharp and a fault in it is large.
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": END,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ALTERNATING = {
    "head_dim": 8,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
_LLAMA4 = {
    **_EXPERTS,
    "head_dim": 8,
    "intermediate_size_mlp": 48,
    "attention_chunk_size": 4,
    "no_rope_layers": [1, 0],
}

_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}

HYBRID = {
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "nemotron_h": (
        "nemotron_h",
        {
            "num_hidden_layers": 4,
            "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
            "head_dim": 8,
            "mamba_num_heads": 4,
            "mamba_head_dim": 8,
            "ssm_state_size": 8,
            "n_groups": 2,
            "chunk_size": 16,
            "n_routed_experts": 4,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 16,
        },
    ),
}
# Windows, chunks and caps are small enough to bite on the tests' short sequences.
SHARED = {
    "llama": ("llama", {"attention_dropout": 0.5}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": (
        "qwen3_moe",
        {"head_dim": 8, "moe_intermediate_size": 16, "num_experts": 6, "num_experts_per_tok": 3},
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "gemma2": (
        "gemma2",
        {
            **_ALTERNATING,
            "query_pre_attn_scalar": 8,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 2.0,
        },
    ),
    "gemma3": ("gemma3_text", {**_ALTERNATING, "query_pre_attn_scalar": 8}),
    "gpt_oss": ("gpt_oss", {**_ALTERNATING, **_EXPERTS}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "moe_intermediate_size": 16,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "v_head_dim": 6,
        },
    ),
    "gpt2": ("gpt2", {}),
    "cohere": ("cohere", {"logit_scale": 0.25}),
    "granite": ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.5}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {}),
    "phimoe": ("phimoe", {**_EXPERTS, "sliding_window": 5}),
    "llama4": ("llama4_text", {**_LLAMA4, "attn_temperature_tuning": False}),
    **HYBRID,
}
PLAIN = {
    "llama4_tuned": ("llama4_text", {**_LLAMA4, "attn_temperature_tuning": True}),
    "bloom": ("bloom", {}),
}
LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
        "original_max_position_embeddings": 22,
    }
}
"""Its frequencies change once a sequence passes 22 tokens. So a sampler, which has cached the
prompt before that, truly disagrees with a learner."""


def make_tokenizer(template=TEMPLATE, **options):
    core = Tokenizer(models.BPE({t: n for n, t in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named | options)


def make_module(family="llama", seed=0, **changes):
    model_type, settings = (SHARED | PLAIN)[family]
    changes = {k: list(v) if isinstance(v, tuple) else v for k, v in changes.items()}
    config = AutoConfig.for_model(model_type, **_COMMON | settings | changes)
    torch.manual_seed(seed)
    return slow_decay(AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval())


def slow_decay(module):
    """Make any recurrent state last, or a wrong one would be forgotten before a test saw it."""
    for name, weight in module.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    return module


def save_model(folder, family="llama", tokenizer=None, **changes):
    """Four more end tokens make responses end at many lengths."""
    module = make_module(family, **changes)
    module.generation_config.eos_token_id = [END, *map(VOCABULARY.index, "wxyz")]
    module.save_pretrained(folder)
    (make_tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    return folder
