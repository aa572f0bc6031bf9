"""Prefix tree attention in plain PyTorch, against the reference and through whole models."""

import pytest
import torch

from burnish.model import attention
from burnish.model.attention import TreeLayout
from tests.support import parts
from tests.support.attention import RULES, VARIANTS, Case


@pytest.mark.parametrize("lengths", [(3, 4, 5), (530, 40, 300)], ids=["short", "many flash blocks"])
@pytest.mark.parametrize("variant", list(VARIANTS)[:3])
@pytest.mark.parametrize("rule", list(RULES)[:3])
def test_forward_and_backward(monkeypatch, rule, variant, lengths):
    monkeypatch.setattr(attention, "_SCORES_PER_TILE", 2 * lengths[0] ** 2 // 7)
    Case(rule, **VARIANTS[variant]).check_tree(TreeLayout, *lengths)


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2", "bloom"])
def test_packed_sequences_do_not_see_each_other(family):
    learner = parts.make_learner(parts.make_network(family))
    b = parts.make_trajectory((20, 21, 22), (30, 31, 32, 33))
    (alone,) = learner.score([b])
    for prompt, response in [
        ((7, 8), (9, 10, 11)),
        ((8, 7), (12, 13)),
        (b.prompt_ids, (9, 10, 11)),
    ]:
        _, packed = learner.score([parts.make_trajectory(prompt, response), b])
        torch.testing.assert_close(packed.logprob, alone.logprob, rtol=1e-5, atol=0)
