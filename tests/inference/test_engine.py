import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from burnish import BurnishError
from burnish.inference.engine import Engine
from burnish.inference.partial_rollout import PartialRollout, check_finish
from burnish.types import Request
from tests.support import parts, tiny
from tests.support.sampler import (
    ENDS,
    PROMPTS,
    assert_stock_logprobs,
    count_tokens_run,
    ids,
    make_sampler,
    requests,
    run_to_end,
    sampling,
)


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "llama4", "qwen3_5", "bloom"]
)
@pytest.mark.representatives("gemma2", "deepseek_v3", "qwen3_5", "bloom")
def test_any_cache_budget_gives_the_same_tokens_and_the_stock_logprobs(family):
    network, model = parts.make_network(family), tiny.make_module(family)
    unconstrained = ids(make_sampler(network).sample(requests(), sampling()))
    assert len({len(response) for group in unconstrained for response in group}) > 3
    for budget in (31, 120, 250):
        groups = make_sampler(network, budget).sample(requests(), sampling())
        assert ids(groups) == unconstrained
        assert_stock_logprobs(model, groups)


def test_a_sequence_does_not_depend_on_the_rest_of_the_batch():
    sampler = make_sampler()
    together = ids(sampler.sample(requests(), sampling()))
    assert ids(sampler.sample(requests()[::-1], sampling())) == together[::-1]
    assert ids(sampler.sample(requests()[1:2], sampling(samples=2))) == [together[1][:2]]


def test_samples_differ_a_rerun_repeats_and_a_later_step_differs():
    sampler = make_sampler(parts.make_network(initializer_range=0.001), ends=())
    first, again, later = (
        ids(sampler.sample(requests(PROMPTS[:1] * 2, step), sampling(8, 16))) for step in (1, 1, 2)
    )
    assert first == again
    long = [response for group in first + later for response in group if len(response) > 4]
    assert len(set(long)) == len(long) > 24


@pytest.mark.parametrize("tier", ["shared", "plain"])
def test_each_prompt_is_prefilled_once_and_finished_sequences_leave_the_batch(tier):
    run = count_tokens_run(network := parts.make_network(tier=tier))
    prompts = [(6, 7, 8), (9, 10, 11, 12), tuple(range(13, 30))]
    groups = ids(make_sampler(network).sample(requests(prompts), sampling()))
    assert sum(run) == sum(map(len, prompts)) + sum(len(r) - 1 for group in groups for r in group)


def test_a_long_system_prompt_is_prefilled_in_chunks_and_once_for_all_groups():
    network = parts.make_network(max_position_embeddings=2000)
    run, system = count_tokens_run(network), tuple(6 + n * n % 37 for n in range(1203))
    sampler = make_sampler(network)
    groups = sampler.sample(requests([(*system, n, n) for n in (20, 21, 22)]), sampling(2, 3))
    assert max(run) == 512
    assert sum(run) == 1203 + 3 * 2 + sum(len(r) - 1 for group in ids(groups) for r in group)
    assert sampler.pop_metrics()["sampler/prefix_hits"] == pytest.approx(1 - 1209 / (6 * 1205))
    assert_stock_logprobs(tiny.make_module(max_position_embeddings=2000), groups)


def test_a_high_limit_reserves_no_memory():
    def metrics(limit):
        sampler = make_sampler(cache_tokens=5000, ends=range(10, 25))
        sampler.sample(requests(), sampling(new=limit))
        return sampler.pop_metrics()

    assert metrics(4096) == metrics(64)
    assert metrics(4096)["sampler/preemptions"] == 0


def test_preempted_responses_are_the_same():
    endless = parts.make_chat(tiny.make_tokenizer(template=None, eos_token=None))
    roomy, tight = (make_sampler(cache_tokens=tokens, chat=endless) for tokens in (10_000, 200))
    groups = tight.sample(requests(), sampling(3, 45))
    assert tight.pop_metrics()["sampler/preemptions"] > 3
    assert ids(groups) == ids(roomy.sample(requests(), sampling(3, 45)))
    assert_stock_logprobs(tiny.make_module(), groups)


@pytest.mark.parametrize("tier", ["shared", "plain"])
def test_an_aborted_response_resumes_with_the_tokens_that_it_would_have_had(tier):
    engine = Engine(parts.make_network(tier=tier), parts.make_chat(), 1000)
    request = Request(PROMPTS[0], sampling(new=12), (3,))
    for request_id in range(3):
        engine.add_request(request_id, request)
    assert engine.abort(2).tokens == []
    for _ in range(4):
        engine.step()
    resumed = PartialRollout(request, engine.chat)
    resumed.extend(engine.abort(0), version=0)
    assert (len(resumed.tokens), engine.abort(0)) == (4, None)
    engine.add_request(3, resumed.next_request())
    ended = run_to_end(engine)
    resumed.extend(ended[3], version=1)
    assert (resumed.tokens, resumed.versions) == (ended[1].tokens, [0] * 4 + [1] * 8)


def test_a_request_joins_a_running_batch_with_its_own_temperature():
    engine = Engine(parts.make_network(), parts.make_chat(), 1000)
    both = [Request(PROMPTS[n], sampling(temperature=t), (n,)) for n, t in enumerate((0, 1.5))]
    engine.add_request(0, both[0])
    engine.step()
    engine.add_request(1, both[1])
    together = run_to_end(engine)
    assert engine.stats.passes == max(len(together[0].tokens), 1 + len(together[1].tokens))
    for request_id, request in enumerate(both):
        engine.add_request(request_id, request)
        assert run_to_end(engine)[request_id].tokens == together[request_id].tokens


def test_greedy_matches_transformers_generate():
    groups = make_sampler().sample(requests(), sampling(samples=1, temperature=0))
    for prompt, (trajectory,) in zip(PROMPTS, groups, strict=True):
        row = torch.tensor([prompt])
        expected = tiny.make_module().generate(
            row,
            attention_mask=torch.ones_like(row),
            do_sample=False,
            max_new_tokens=14,
            eos_token_id=list(ENDS),
        )
        assert prompt + trajectory.response_ids == tuple(expected[0].tolist())
        assert torch.tensor(trajectory.logprobs).isfinite().all()


def test_a_response_holds_its_end_token_and_its_text_does_not():
    trajectories = [t for group in make_sampler().sample(requests(), sampling()) for t in group]
    assert {t.finish for t in trajectories} == {"stop", "length"}
    for t in trajectories:
        *body, last = t.response_ids
        assert not set(body) & set(ENDS)
        assert (last in ENDS) == (t.finish == "stop")
        assert t.finish == "stop" or len(t.response_ids) == 14
        said = body if t.finish == "stop" else t.response_ids
        assert t.text == "".join(tiny.VOCABULARY[n] for n in said if n >= len(tiny.SPECIAL))


def test_a_stop_string_across_tokens_ends_the_response_and_no_end_token_is_invented():
    sampler, spell = make_sampler(ends=()), tiny.VOCABULARY.__getitem__
    ((free,),) = ids(sampler.sample(requests()[:1], sampling(samples=1)))
    stop = "".join(map(spell, free[3:6]))
    ((stopped,),) = sampler.sample(requests()[:1], sampling(samples=1, stop=("never", stop)))
    assert (stopped.response_ids, stopped.finish) == (free[:6], "stop")


def test_a_stop_string_whose_characters_take_several_tokens():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    tokens = tokenizer.encode("so 答案")
    request, chat = Request((1,), sampling(stop=("答案",)), ()), parts.make_chat(tokenizer)
    finishes = [check_finish(tokens[:n], n, request, chat) for n in range(1, 10)]
    assert finishes == [None] * 8 + ["stop"]


def test_no_cache_survives_a_weight_update():
    long = requests([tuple(6 + n % 40 for n in range(64))])
    sampler, changed = make_sampler(), parts.make_network()
    before = sampler.sample(long, sampling())
    changed.module.model.layers[0].self_attn.k_proj.weight.data.mul_(-1)
    sampler.load(changed.module.named_parameters(), version=0)
    assert (
        sampler.sample(long, sampling()) == make_sampler(changed).sample(long, sampling()) != before
    )


def test_logits_that_are_not_finite_are_not_sampled_from():
    network = parts.make_network()
    network.module.lm_head.weight.data[17] = torch.inf
    with pytest.raises(BurnishError, match="no longer finite"):
        make_sampler(network).sample(requests(), sampling())
