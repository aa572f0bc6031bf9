import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from burnish.model.kv_cache import CacheCapacity, KVCache, SequencePosition, locate
from burnish.model.paged_attention import DecodeLayout
from tests.support.attention import RULES, VARIANTS, Case


@pytest.mark.parametrize("padded", [None, 8])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rule", RULES)
def test_plain_decoding(rule, variant, padded):
    Case(rule, **VARIANTS[variant]).check_decoding(DecodeLayout, padded)


@pytest.mark.parametrize("rule", RULES)
def test_the_earliest_position_that_a_rule_lets_see(rule):
    places = torch.arange(130)
    expected = RULES[rule].sees(places[:, None], places).int().argmax(1)
    assert torch.equal(RULES[rule].earliest(places, 130), expected)


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_no_two_tokens_share_a_place_and_the_pages_never_run_out(seed, steps):
    rng, cache = random.Random(seed), KVCache(CacheCapacity(2, 4, 40, 35, 4))
    prompts, rows = {}, {}
    for sample in range(40):
        rows = {
            row: n + steps for row, n in rows.items() if n + 2 * steps <= 36 and rng.random() < 0.9
        }
        slot = rng.randrange(2)
        if all(slot != row[0] for row in rows):
            prompts[slot] = cache.place_prompt(slot, rng.randint(1, 40))
        if len(rows) < 4:
            rows[slot, sample] = 1
        seats = cache.seat([SequencePosition(*row, n) for row, n in rows.items()], steps)
        places = [place for held in prompts.values() for place in held]
        for pages, n in zip(seats.row_pages, rows.values(), strict=True):
            places += locate(pages[None], torch.arange(n + steps - 1)[None])[0].tolist()
        assert len(set(places)) == len(places)
        assert 16 <= min(places) <= max(places) < 16 * (cache.capacity.pages + 1)
