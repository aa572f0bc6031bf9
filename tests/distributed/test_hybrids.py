"""Hybrid models on two ranks, against stock `transformers` and against one process."""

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
    "sequence": {"tensor": 2, "sequence": True},
    "sampler": {"data": 2, "sampler_tensor": 2},
}


@pytest.mark.parametrize("axis", LAYOUTS)
@pytest.mark.parametrize("family", tiny.HYBRID)
def test_a_step_on_two_ranks(train, tiny_model, family, axis):
    settings = ONE_SGD_STEP | {"activation_checkpointing": axis == "pipeline"}
    run = train(SYSTEM_PROMPT, model=tiny_model(family), parallel=LAYOUTS[axis], train=settings)
    assert_step_is_stock(tiny_model(family), run)
