"""verl's scripts for vision-language models train on rows in the layout of its Geometry3K data."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

from burnish.tools.verl.keys import ACTOR, MODEL, ROLLOUT
from tests.support import shared, vision

pytestmark = pytest.mark.models


def test_a_script_trains_the_vision_tower(command, tmp_path):
    rows = [
        {
            "prompt": [{"role": "user", "content": "<image>find x"}],
            "images": [{"bytes": vision.make_image(n).data, "path": None}],
            "data_source": "hiyouga/geometry3k",
            "reward_model": {"style": "rule", "ground_truth": str(n)},
        }
        for n in range(2)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    model = vision.save_model(tmp_path / "model")
    # A random model solves nothing, so the gradient comes from an entropy bonus.
    changes = f"""{MODEL}.path={model} data.train_files={tmp_path}/rows.parquet data.val_files=null
        data.train_batch_size=2 {ACTOR}.ppo_mini_batch_size=2 {ROLLOUT}.n=2
        data.max_prompt_length=256 data.max_response_length=8 trainer.total_training_steps=1
        {ACTOR}.entropy_coeff=0.1 {ACTOR}.optim.lr=0.001 {ACTOR}.optim.weight_decay=0
        trainer.n_gpus_per_node=1 trainer.logger=console trainer.default_local_dir={tmp_path}/run"""
    script = shared.path("verl/examples/grpo-qwen3_vl_8b_fsdp.txt").read_text().splitlines()
    status, _, errors = command("verl", *script, *changes.split())
    assert status == 0, errors
    before, after = (load_file(f"{x}/model.safetensors") for x in (model, tmp_path / "run/model"))
    assert any("vision" in name and not after[name].equal(before[name]) for name in before)
