"""The built-in sampler on a tiny model, with a blocking call that samples whole groups."""

import torch

from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.inference.engine import Engine
from burnish.rollout.plain_sampling import sample_all
from burnish.types import Distribution, Request, Sampling
from tests.support import parts, stock, tiny

ENDS = (tiny.END, 10, 11, 12)
PROMPTS = [(1, 3, 7, 8, 9, 20), (1, 3, 7, 30), (21,), (1, 3, tiny.END, *range(6, 20))]


class GroupSampler(BuiltinSampler):
    def sample(self, requests, sampling):
        """Return a group of trajectories for each (prompt, seed), all sampled in one session."""
        size = sampling.samples
        every = [Request(ids, sampling, (*seed, n)) for ids, seed in requests for n in range(size)]
        found = sample_all(self, every)
        return [found[start : start + size] for start in range(0, len(found), size)]


def requests(prompts=PROMPTS, step=1):
    return [(prompt, (0, step, index)) for index, prompt in enumerate(prompts)]


def make_sampler(network=None, cache_tokens=10_000, ends=ENDS, chat=None):
    chat = chat or parts.make_chat(ends=ends)
    return GroupSampler(Engine(network or parts.make_network(), chat, cache_tokens))


def sampling(samples=5, new=14, stop=(), for_training=False, **distribution):
    return Sampling(Distribution(**distribution), samples, new, stop, for_training)


def run_to_end(engine):
    ended = {}
    while engine.has_unfinished:
        ended |= engine.step()
    return ended


def count_tokens_run(network):
    """Return a list that gets the number of tokens in each forward pass."""
    counts = []
    network.module.get_input_embeddings().register_forward_hook(
        lambda _, x, y: counts.append(x[0].numel())
    )
    return counts


def ids(groups):
    return [[trajectory.response_ids for trajectory in group] for group in groups]


def assert_stock_logprobs(model, groups):
    for t in (trajectory for group in groups for trajectory in group):
        expected = stock.logprobs(model, t.prompt_ids, t.response_ids)
        torch.testing.assert_close(torch.tensor(t.logprobs), expected, rtol=1e-5, atol=2e-5)
