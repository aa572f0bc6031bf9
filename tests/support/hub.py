"""Stand-ins for what the recipes and the manual take from the Hugging Face Hub."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoConfig

_QWEN3 = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
CONFIGS = {
    "Qwen/Qwen3-8B": {
        "model_type": "qwen3",
        **_QWEN3,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "Qwen/Qwen3-235B-A22B": {
        "model_type": "qwen3_moe",
        **_QWEN3,
        "num_hidden_layers": 94,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
    },
    "openai/gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
"""The shapes of published models, where they differ from the defaults of `transformers`."""


def save_config(name, folder):
    """Save a published model's config with no weights, which is all that `burnish plan` reads."""
    AutoConfig.for_model(**CONFIGS[name]).save_pretrained(folder)
    return folder


def _turns(*contents):
    return [
        {"role": x, "content": y} for x, y in zip(("user", "assistant"), contents, strict=False)
    ]


def gsm8k_row(n):
    return {"question": f"{n}+1,000?", "answer": f"It is <<{n}+1000={n + 1000}>>\n#### 1,00{n}"}


def dapo_row(n):
    return {
        "data_source": "math_dapo",
        "prompt": _turns(f"Solve it. The last line should be of the form Answer: $Answer. {n}-3?"),
        "ability": "MATH",
        "reward_model": {"ground_truth": str(n - 3), "style": "rule-lighteval/MATH_v2"},
        "extra_info": {"index": f"9a9b6eb4-{n}"},
    }


def mbpp_row(n):
    return {
        "task_id": n,
        "text": f"Write a function to add {n}.",
        "code": f"def add(x):\r\n\treturn x + {n}",
        "test_list": [f"assert add({x}) == {x + n}" for x in range(3)],
        "test_setup_code": "",
        "challenge_test_list": [],
    }


def ultrafeedback_row(n):
    """Some rejected responses are empty, or the same as the chosen one."""
    chosen, rejected = _turns(f"{n}?", "b"), _turns(f"{n}?", ["c", "", "b"][n % 3])
    return {"chosen": chosen, "rejected": rejected, "score_chosen": 6.0, "score_rejected": 4.0}


DATASETS = {
    ("openai/gsm8k", "main"): ("train test", gsm8k_row),
    ("BytedTsinghua-SIA/DAPO-Math-17k", None): ("train", dapo_row),
    ("google-research-datasets/mbpp", "full"): ("train validation test", mbpp_row),
    ("trl-lib/ultrafeedback_binarized", None): ("train test", ultrafeedback_row),
}
"""The splits and the row layout of each dataset and subset, as published."""


@pytest.fixture
def stand_in_hub(monkeypatch, tmp_path):
    """Makes `datasets` load stand-in rows, so that ids and splits are used as written."""
    import datasets

    load_builder = datasets.load_dataset_builder

    def load_stand_in(name, subset, **options):
        splits, make_row = DATASETS[name, subset]
        files = {split: str(tmp_path / f"{split}.parquet") for split in splits.split()}
        for number, file in enumerate(files.values()):
            rows = [make_row(3 * number + n) for n in range(3)]
            pq.write_table(pa.Table.from_pylist(rows), file)
        return load_builder("parquet", data_files=files, cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(datasets, "load_dataset_builder", load_stand_in)
