"""Each recipe loads, says whether it has been run, and takes a step with a tiny model."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import burnish
from burnish.config.load import RECIPES, load_config
from tests.support import sandbox, vision
from tests.training.test_offline import talk

NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))
MANUAL = (Path(__file__).parents[1] / "docs/getting-started/recipes.md").read_text(encoding="utf-8")


def gsm8k_row(n):
    return {"question": f"{n}+1,000?", "answer": f"It is <<{n}+1000={n + 1000}>>\n#### 1,00{n}"}


def dapo_row(n):
    return {
        "data_source": "math_dapo",
        "prompt": talk(f"Solve it. The last line should be of the form Answer: $Answer. {n}-3?"),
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
    chosen, rejected = talk(f"{n}?", "b"), talk(f"{n}?", ["c", "", "b"][n % 3])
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


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[sandbox.needed] * (n == "code")) for n in NAMES]
)
def test_a_recipe(name, tiny_model, tmp_path, stand_in_hub):
    config = load_config(name)
    assert "\n# Status: " in (RECIPES / f"{name}.yaml").read_text()
    assert f"| `{name}` |" in MANUAL
    model = tiny_model(max_position_embeddings=2048)
    settings = {"model": model, "run.dir": tmp_path / "run", "run.device": "cpu", "data.val": None}
    settings |= {"train.steps": 1, "rollout.prompts_per_step": 4, "data.val_fraction": 0}
    if "/" in str(config.data.val):
        del settings["data.val"], settings["data.val_fraction"]
    if name == "vision":
        small = {"size": {"longest_edge": 8}, "max_image_size": {"longest_edge": 8}}
        settings["model"] = vision.save_model(tmp_path / "model")
        settings["model.processor_kwargs"] = small | {"image_seq_len": 4}
    if not config.algorithm.offline:
        settings |= {"rollout.max_new_tokens": 8, "grading.workers": 0}
    if config.has_workers:  # `tests/cli/test_plan.py` has their layouts
        source = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
        kept = {k: v for k, v in source.items() if k not in ("parallel", "placement", "engine")}
        (name := tmp_path / "alone.yaml").write_text(yaml.safe_dump(kept))
        settings |= {"rollout.engine": "builtin", "train.minibatches": 1}
    if config.algorithm.dynamic_sampling:  # a random model solves nothing
        settings["algorithm.dynamic_sampling"] = False
    step = burnish.train(name, **settings).metrics[1]
    assert (step["skipped_updates"], step.get("reward/failed", 0)) == (0, 0)
