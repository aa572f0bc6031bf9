"""Tiny random multimodal checkpoints, laid out as the published ones are."""

import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import tiny

PROCESSOR_FILES = {
    "preprocessor_config.json": json.dumps({"size": {"height": 8, "width": 8}}),
    "video_preprocessor_config.json": json.dumps({"fps": 2}),
    "processor_config.json": json.dumps({"auto_map": {"AutoProcessor": "processing_own.Own"}}),
    "processing_own.py": "raise SystemExit('this file is only to be copied')",
    "chat_template.json": json.dumps({"chat_template": tiny.TEMPLATE}),
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_IMAGES = {**_TOWER, "image_size": 8, "patch_size": 4}
_TOWERS = {
    "gemma3": {"vision_config": _IMAGES, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": {
            **_TOWER,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "position_embedding_size": 8,
        },
        "audio_config": {**_TOWER, "output_proj_dims": 16},
    },
    "qwen3_5": {
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
            "num_position_embeddings": 4,
            "patch_size": 2,
        }
    },
    "llama4": {
        "vision_config": {
            **_IMAGES,
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
        }
    },
}
GEMMA4_TEXT = {
    **tiny._ALTERNATING,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": len(tiny.VOCABULARY),
    "hidden_size_per_layer_input": 4,
}


def save_model(folder, family):
    text = GEMMA4_TEXT if family == "gemma4" else (tiny.SHARED | tiny.PLAIN)[family][1]
    config = AutoConfig.for_model(family, text_config=tiny._COMMON | text, **_TOWERS[family])
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    for name, content in PROCESSOR_FILES.items():
        (folder / name).write_text(content)
    return folder
