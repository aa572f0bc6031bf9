"""Each recipe loads, says whether it has been run, and takes a step with a tiny model."""

from pathlib import Path

import pytest
import yaml

import burnish
from burnish.config.load import RECIPES, load_config
from tests.support import parts, sandbox
from tests.training.test_offline import talk

NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))
MANUAL = (Path(__file__).parents[1] / "docs/getting-started/recipes.md").read_text(encoding="utf-8")
STAND_INS = {
    "gsm8k": {"question": "1+1?", "answer": "1+1=2\n#### 2"},
    "DAPO": {"prompt": talk("1+1?"), "reward_model": {"ground_truth": "2"}},
    "mbpp": {"text": "add", "code": "", "test_list": ["assert add(1, 1) == 2"]},
    "ultrafeedback": {"chosen": talk("a", "b"), "rejected": talk("a", "c")},
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[sandbox.needed] * (n == "code")) for n in NAMES]
)
def test_a_recipe(name, tiny_model, tmp_path):
    config = load_config(name)
    assert "\n# Status: " in (RECIPES / f"{name}.yaml").read_text()
    assert f"| `{name}` |" in MANUAL
    model = tiny_model(max_position_embeddings=2048)
    settings = {"model": model, "run.dir": tmp_path / "run", "run.device": "cpu", "data.val": None}
    settings |= {"train.steps": 1, "rollout.prompts_per_step": 4, "data.val_fraction": 0}
    for word, row in STAND_INS.items():
        if word in config.data.train:
            settings["data.train"] = parts.write_jsonl(tmp_path / "rows.jsonl", [row])
    if not config.algorithm.offline:
        settings |= {"rollout.max_new_tokens": 8, "grading.workers": 0}
    if config.has_workers:  # `tests/cli/test_plan.py` has their layouts
        source = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
        kept = {k: v for k, v in source.items() if k not in ("parallel", "placement", "engine")}
        (name := tmp_path / "alone.yaml").write_text(yaml.safe_dump(kept))
        settings |= {"rollout.engine": "builtin", "train.minibatches": 1}
    if config.algorithm.dynamic_sampling:  # a random model solves nothing
        settings["algorithm.dynamic_sampling"] = False
    assert burnish.train(name, **settings).metrics[1]["skipped_updates"] == 0
