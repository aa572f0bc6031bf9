"""Each recipe loads, says whether it has been run, and takes a step with a tiny model."""

from pathlib import Path

import pytest
import yaml

import burnish
from burnish.config.load import RECIPES, load_config
from tests.support import sandbox, vision

NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))
MANUAL = (Path(__file__).parents[1] / "docs/getting-started/recipes.md").read_text(encoding="utf-8")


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
