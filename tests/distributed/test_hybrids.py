"""Hybrid models on two ranks, against stock `transformers`."""

import pytest

from tests.support import tiny
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("rank_device", "forked", "worker_pids")]

SYSTEM_PROMPT = {"data.system_prompt": "add the two numbers, and say the sum."}
"""It is long enough for the prompts to start from its state."""
LAYOUTS = {
    "data": {"data": 2},
    "pipeline": {"pipeline": 2},
    "expert": {"data": 2, "expert": 2},
    "tensor": {"tensor": 2},
    "sampler": {"data": 2, "sampler_tensor": 2},
}
WITH_TP_PLAN = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2")


@pytest.mark.parametrize(
    ("family", "axis"),
    [
        *((family, axis) for family in tiny.HYBRID for axis in ("data", "pipeline")),
        *((family, "expert") for family in ("qwen3_5_moe", "qwen3_next", "nemotron_h")),
        *((family, axis) for family in WITH_TP_PLAN for axis in ("tensor", "sampler")),
    ],
)
@pytest.mark.representatives(
    "qwen3_5-pipeline", "qwen3_5_moe-expert", "qwen3_next-data", "lfm2-tensor", "nemotron_h-data"
)
def test_a_step_on_two_ranks(train, tiny_model, family, axis):
    settings = ONE_SGD_STEP | {"activation_checkpointing": axis == "pipeline"}
    run = train(SYSTEM_PROMPT, model=tiny_model(family), parallel=LAYOUTS[axis], train=settings)
    assert_step_is_stock(tiny_model(family), run)
