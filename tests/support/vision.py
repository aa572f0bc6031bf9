"""Tiny random vision-language checkpoints with working processors, and small images for them."""

import io

import numpy as np
import PIL.Image
import torch
import transformers as hf

from burnish.images import Image
from tests.support import multimodal, tiny

_TOKENS = {
    "image_token": "<image>",
    "video_token": "<|video|>",
    "audio_token": "<audio>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "end_of_utterance_token": "<end_of_utterance>",
    "image_break_token": "<break>",
}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
VOCABULARY = [*tiny.VOCABULARY, *_TOKENS.values(), *_TILES]
PLACEHOLDER = VOCABULARY.index("<image>")
_TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_TOWER = multimodal._TOWER | {"initializer_range": 0.2}
_SIGLIP = _TOWER | {"image_size": 8, "patch_size": 2}
_QWEN_TOWER = multimodal._TOWERS["qwen3_5"]["vision_config"] | {"initializer_range": 0.2}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN_IDS = {
    "video_token_id": VOCABULARY.index("<|video|>"),
    "vision_start_token_id": VOCABULARY.index("<boi>"),
    "vision_end_token_id": VOCABULARY.index("<eoi>"),
}
_IDEFICS = {"vision_config": _SIGLIP, "scale_factor": 2, "pad_token_id": tiny.END}
_QWEN3_5_TEXT = tiny.SHARED["qwen3_5"][1] | {
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
}
_QWEN_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
_CONFIGS = {
    "idefics3": ({"model_type": "llama"}, _IDEFICS),
    "smolvlm": ({"model_type": "llama"}, _IDEFICS),
    "qwen3_vl": (
        {"head_dim": 16, "rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}},
        {"vision_config": _QWEN_TOWER | {"depth": 2, "deepstack_visual_indexes": [0]}} | _QWEN_IDS,
    ),
    "qwen3_5": (_QWEN3_5_TEXT, {"vision_config": _QWEN_TOWER} | _QWEN_IDS),
    "qwen3_5_moe": (
        _QWEN3_5_TEXT | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
        {"vision_config": _QWEN_TOWER} | _QWEN_IDS,
    ),
    "gemma3": (
        tiny.SHARED["gemma3"][1] | {"sliding_window": 3},
        {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        multimodal.GEMMA4_TEXT
        | {"vocab_size_per_layer_input": len(VOCABULARY), "use_bidirectional_attention": "vision"}
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2},
        {
            "vision_config": multimodal._TOWERS["gemma4"]["vision_config"]
            | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 64},
            "video_token_id": VOCABULARY.index("<|video|>"),
            "audio_token_id": VOCABULARY.index("<audio>"),
        },
    ),
    "mistral3": (
        {"model_type": "mistral", "head_dim": 8},
        {"vision_config": _SIGLIP | {"image_size": 12, "head_dim": 8}, "spatial_merge_size": 2},
    ),
}
FAMILIES = tuple(_CONFIGS)


def make_image(seed, width=12, height=8):
    """A PNG of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return Image(buffer.getvalue())


def make_processor(family):
    marker = (
        "<boi><image><eoi>" if "qwen" in family else "<boi>" if family == "gemma3" else "<image>"
    )
    template = _TEMPLATE.replace("MARKER", marker)
    tokenizer = tiny.make_tokenizer(template, extra_special_tokens=_TOKENS)
    tokenizer.add_tokens(_TILES, special_tokens=True)
    assert tokenizer.convert_tokens_to_ids(VOCABULARY) == list(range(len(VOCABULARY)))
    common = {"tokenizer": tokenizer, "chat_template": template}
    tiles = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
    if family == "idefics3":
        return hf.Idefics3Processor(hf.Idefics3ImageProcessor(**tiles), image_seq_len=4, **common)
    if family == "smolvlm":
        images, videos = hf.SmolVLMImageProcessor(**tiles), hf.SmolVLMVideoProcessor()
        return hf.SmolVLMProcessor(images, video_processor=videos, image_seq_len=4, **common)
    if family == "gemma3":
        images = hf.Gemma3ImageProcessor(size={"height": 8, "width": 8})
        return hf.Gemma3Processor(images, image_seq_length=4, **common)
    if family == "gemma4":
        images = hf.Gemma4ImageProcessor(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
        audio, videos = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4VideoProcessor()
        return hf.Gemma4Processor(audio, images, video_processor=videos, **common)
    if family == "mistral3":
        images = hf.PixtralImageProcessor(size={"longest_edge": 12}, patch_size=2)
        names = {
            "image_token": "<image>",
            "image_break_token": "<break>",
            "image_end_token": "<eoi>",
        }
        return hf.PixtralProcessor(images, patch_size=2, spatial_merge_size=2, **names, **common)
    images = hf.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 16, "longest_edge": 256})
    return hf.Qwen3VLProcessor(images, video_processor=hf.Qwen3VLVideoProcessor(), **common)


def save_model(folder, family="idefics3", layers=2, tower_layers=None):
    """Save a model of one of `FAMILIES`, with its processor. Responses end at many lengths."""
    text, others = _CONFIGS[family]
    text = tiny._COMMON | {"vocab_size": len(VOCABULARY), "num_hidden_layers": layers} | text
    config = hf.AutoConfig.for_model(family, text_config=text, **others)
    config.image_token_id = PLACEHOLDER
    if tower_layers:
        config.vision_config.num_hidden_layers = tower_layers
    torch.manual_seed(0)
    module = tiny.slow_decay(hf.AutoModelForImageTextToText.from_config(config))
    for name, weight in module.named_parameters():
        if "mm_input_projection" in name:  # Gemma 3 starts with a projector of zeros.
            weight.data.normal_(std=0.2)
    module.generation_config.eos_token_id = [tiny.END, *map(VOCABULARY.index, "wxyz")]
    module.save_pretrained(folder)
    make_processor(family).save_pretrained(folder)
    return folder


class Stock:
    """The independent answers: the stock model, fed by the stock processor."""

    def __init__(self, folder):
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.model = hf.AutoModelForImageTextToText.from_pretrained(folder, **options).eval()
        self.processor = hf.AutoProcessor.from_pretrained(folder)

    def inputs(self, parts):
        """The processor's output for a user's message, whose parts are texts and `Image`s."""
        images = [x.to_pil() for x in parts if isinstance(x, Image)]
        content = [
            {"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in parts
        ]
        messages = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def prompt_ids(self, parts):
        """The processor's ids, with `ImageToken`s in place of the placeholders."""
        own = (
            token
            for x in parts
            if isinstance(x, Image)
            for token in x.tokens(
                PLACEHOLDER, int((self.inputs([x]).input_ids == PLACEHOLDER).sum())
            )
        )
        ids = self.inputs(parts).input_ids[0].tolist()
        return tuple(next(own) if token == PLACEHOLDER else token for token in ids)

    def logprobs(self, parts, response):
        """The log-probs of a response, which must have no placeholder."""
        inputs, ids = dict(self.inputs(parts)), torch.tensor([response])
        after = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        after |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(ids))
        inputs |= {
            name: torch.cat([inputs[name], after[name]], 1) for name in after.keys() & inputs
        }
        logits = self.model(**inputs, use_cache=False).logits[0, -len(response) - 1 : -1]
        return logits.log_softmax(-1).gather(1, ids.T)[:, 0]
