"""Tiny random checkpoints with the names, shapes and dtypes of DeepSeek-V4's and gpt-oss's.

Each is written twice: quantized, and with the values that its bits stand for. Those are worked out
here from the formats' definitions, without `transformers` or Burnish.
"""

import json
from itertools import product

import torch
from safetensors.torch import save_file

from tests.support import tiny

WIDTH, EXPERTS, VOCABULARY = 160, 4, len(tiny.VOCABULARY)
"""The width is more than one FP8 block, and no multiple of it."""
_ENDS = {"eos_token_id": [tiny.END, *map(tiny.VOCABULARY.index, "wxyz")]}

DEEPSEEK_V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 3,
    # With few heads, the indexer's scores would often tie at 0.
    "index_n_heads": 24,
    "index_head_dim": 8,
    # These are small enough that the tests' sequences outgrow the window and the indexer's budget.
    "index_topk": 2,
    "sliding_window": 5,
    "compress_ratios": [0, 4, 128, 0],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    "max_position_embeddings": 512,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32},
}
_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def _e2m1(code):
    """A sign bit, two exponent bits with a bias of 1, and one mantissa bit."""
    exponent, mantissa = code >> 1 & 3, code & 1
    magnitude = 2.0 ** (exponent - 1) * (1 + mantissa / 2) if exponent else mantissa / 2
    return -magnitude if code & 8 else magnitude


def _mxfp4(*shape):
    """Return random bytes, their scales' bytes, and their values. The low four bits come first."""
    codes = torch.randint(16, shape)
    scales = torch.randint(120, 123, (*shape[:-1], shape[-1] // 32))
    values = torch.tensor([_e2m1(code) for code in range(16)])[codes]
    for group in range(scales.shape[-1]):
        values[..., 32 * group : 32 * group + 32] *= 2.0 ** (scales[..., group, None] - 127)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scales.byte(), values


def _fp8(rows, columns):
    """Return random FP8 values, their blocks' scales, and the products."""
    stored = (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-11, -8, (-(-rows // 128), -(-columns // 128)))
    values = stored.float()
    for i, j in product(*map(range, scales.shape)):
        values[128 * i : 128 * i + 128, 128 * j : 128 * j + 128] *= scales[i, j]
    return stored, scales, values


def _deepseek_v4_layer(kind, hashed):
    """Return each tensor's format and shape, by its name in the layer."""
    mlp = {"w1": (32, WIDTH), "w2": (WIDTH, 32), "w3": (32, WIDTH)}
    layer = {
        "attn.attn_sink": ("f32", 4),
        "attn.wq_a.weight": ("fp8", 16, WIDTH),
        "attn.q_norm.weight": ("norm", 16),
        "attn.wq_b.weight": ("fp8", 64, 16),
        "attn.wkv.weight": ("fp8", 16, WIDTH),
        "attn.kv_norm.weight": ("norm", 16),
        "attn.wo_a.weight": ("fp8", 16, 32),
        "attn.wo_b.weight": ("fp8", WIDTH, 16),
        "ffn.gate.weight": ("bf16", EXPERTS, WIDTH),
    }
    layer |= {"ffn.gate.tid2eid": ("table",)} if hashed else {"ffn.gate.bias": ("f32", EXPERTS)}
    for name, shape in mlp.items():
        layer[f"ffn.shared_experts.{name}.weight"] = ("fp8", *shape)
        layer |= {f"ffn.experts.{n}.{name}.weight": ("expert", *shape) for n in range(EXPERTS)}
    for part in ("attn", "ffn"):
        layer[f"{part}_norm.weight"] = ("norm", WIDTH)
        layer[f"hc_{part}_fn"] = ("f32", 8, 2 * WIDTH)
        layer |= {f"hc_{part}_base": ("f32", 8), f"hc_{part}_scale": ("f32", 3)}
    compressors = {0: [], 4: [("attn", 4, 32, 16), ("attn.indexer", 4, 16, 8)]}
    for owner, rate, width, head in compressors.get(kind, [("attn", 8, 16, 16)]):
        layer[f"{owner}.compressor.ape"] = ("f32", rate, width)
        layer[f"{owner}.compressor.norm.weight"] = ("norm", head)
        layer |= {
            f"{owner}.compressor.{x}.weight": ("bf16", width, WIDTH) for x in ("wkv", "wgate")
        }
    if kind == 4:
        layer["attn.indexer.wq_b.weight"] = ("fp8", 192, 16)
        layer["attn.indexer.weights_proj.weight"] = ("bf16", 24, WIDTH)
    return layer


def save_deepseek_v4(folder, expert_dtype="fp4"):
    """Returns the quantized folder and the plain one. The base releases have `fp8` experts."""
    torch.manual_seed(0)
    layout = {
        "embed.weight": ("bf16", VOCABULARY, WIDTH),
        "head.weight": ("bf16", VOCABULARY, WIDTH),
        "norm.weight": ("norm", WIDTH),
        "hc_head_fn": ("f32", 2, 2 * WIDTH),
        "hc_head_base": ("f32", 2),
        "hc_head_scale": ("f32", 1),
    }
    prefixes = ("layers.0", "layers.1", "layers.2", "mtp.0")
    for prefix, kind in zip(prefixes, DEEPSEEK_V4["compress_ratios"], strict=True):
        layer = _deepseek_v4_layer(kind, hashed=prefix == "layers.0")
        layout |= {f"{prefix}.{name}": entry for name, entry in layer.items()}
    stored, plain = {}, {}
    for name, (kind, *shape) in layout.items():
        scale = name.removesuffix("weight") + "scale"
        if kind == "expert" and expert_dtype == "fp4":
            packed, exponents, plain[name] = _mxfp4(*shape)
            stored[name], stored[scale] = packed.char(), exponents.view(torch.float8_e8m0fnu)
        elif kind in ("fp8", "expert"):
            stored[name], scales, plain[name] = _fp8(*shape)
            stored[scale] = scales.to(torch.float8_e8m0fnu) if expert_dtype == "fp4" else scales
        elif kind == "table":
            table = torch.rand(VOCABULARY, EXPERTS).argsort()[:, :2]
            stored[name] = plain[name] = table.contiguous()
        else:
            values = 0.1 * torch.randn(shape) + (kind == "norm")
            stored[name] = plain[name] = values if kind == "f32" else values.bfloat16()
    quantization = {"quantization_config": _FP8, "expert_dtype": expert_dtype}
    return (
        _write(folder / "quantized", DEEPSEEK_V4 | quantization, stored),
        _write(folder / "plain", DEEPSEEK_V4, plain),
    )


def save_gpt_oss(folder):
    """Returns the quantized folder and the plain one. No expert's matrix is square."""
    module = tiny.make_module("gpt_oss", intermediate_size=64).bfloat16()
    stored, plain = module.state_dict(), module.state_dict()
    for name, weight in module.named_parameters():
        if name.endswith(("bias", "sinks")):
            torch.nn.init.normal_(weight, std=0.1)
        elif weight.dim() == 3:
            experts, inputs, outputs = stored.pop(name).shape
            packed, stored[f"{name}_scales"], values = _mxfp4(experts, outputs, inputs)
            stored[f"{name}_blocks"] = packed.view(experts, outputs, inputs // 32, 16)
            plain[name] = values.mT.contiguous()
    config = module.config.to_diff_dict()
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return (
        _write(folder / "quantized", config | {"quantization_config": settings}, stored),
        _write(folder / "plain", config, plain),
    )


def _write(folder, config, tensors):
    """Write two shards, so that each weight is in another file than its scale."""
    folder.mkdir(parents=True)
    files = {n: f"model-0000{1 + ('scale' in n)}-of-00002.safetensors" for n in tensors}
    for file in set(files.values()):
        shard = {name: x for name, x in tensors.items() if files[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(_ENDS))
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


SAVERS = {
    "deepseek_v4": save_deepseek_v4,
    "deepseek_v4_base": lambda folder: save_deepseek_v4(folder, "fp8"),
    "gpt_oss": save_gpt_oss,
}
