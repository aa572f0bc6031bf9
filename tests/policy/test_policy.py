"""`burnish.Policy`: its gradient against stock `transformers`, its sampling and its errors."""

import gc
import subprocess
import sys
from functools import partial

import pytest
import torch

from burnish import Policy, Sample, UserError
from burnish.errors import OutOfMemory
from tests.support import gradient, stock, workers
from tests.support.engine import Engine

PROMPTS = ["what is 1+1?", [{"role": "user", "content": "what is 2+2 now?"}], [1, 9, 10]]
ROLLOUT = {"samples_per_prompt": 3, "max_new_tokens": 10, "temperature": 0.7}
SGD = {"optimizer": "sgd", "lr": 1.0, "max_grad_norm": None}


def cross_entropy(logprob):
    return -logprob


def nonlinear_loss(logprob, entropy, advantage, shift):
    """It has a statistic of its whole input, which must be that of one sample."""
    loss = advantage * (logprob + shift).exp() * logprob.mean() - 0.1 * entropy
    return loss, {"logprob": logprob}


def stock_loss(model, samples, weights, advantages):
    total = 0
    for sample, weight, advantage in zip(samples, weights, advantages, strict=True):
        every = stock.log_policy(model, sample.prompt_ids, sample.response_ids, temperature=0.7)
        logprob = every[range(len(every)), sample.response_ids]
        entropy = -(every.exp() * every).sum(1)
        total += (weight * nonlinear_loss(logprob, entropy, advantage, 0.5)[0]).sum()
    return total


def sample_flat(policy):
    return [sample for group in policy.sample(PROMPTS) for sample in group]


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(
    ("micro_batch_tokens", "optimizer", "sections"),
    [
        ("auto", "sgd", {}),
        (20, torch.optim.SGD, {}),
        pytest.param(
            20,
            partial(torch.optim.SGD, momentum=0.9),
            {"parallel": {"data": 2}},
            marks=pytest.mark.ranks,
        ),
        pytest.param(
            20,
            "sgd",
            {"parallel": {"pipeline": 2}, "placement": {"samplers": 1}},
            marks=pytest.mark.ranks,
        ),
    ],
    ids=["whole", "split", "data", "pipeline"],
)
def test_several_calls_add_up_to_the_stock_gradient(
    tiny_model, tmp_path, micro_batch_tokens, optimizer, sections
):
    model = stock.load(tiny_model())
    train = SGD | {"micro_batch_tokens": micro_batch_tokens, "optimizer": optimizer}
    with Policy(tiny_model(), reference=True, rollout=ROLLOUT, train=train, **sections) as policy:
        samples = [*sample_flat(policy), Sample([1, 7], [8, 9, 2])]
        weights = [torch.arange(len(x.response_ids)) % 3 / 30 for x in samples]
        advantages, results = torch.linspace(-1, 1, len(samples)), []
        for part in (slice(0, 7), slice(7, 7), slice(7, 9), slice(9, None)):
            inputs = {"weight": weights[part], "advantage": advantages[part], "shift": 0.5}
            results.append(policy.forward_backward(samples[part], nonlinear_loss, **inputs))
            policy.sample(PROMPTS[:1], temperature=0)  # Neither call may disturb the gradient.
            policy.logprobs(samples[:1])
        norm = policy.optim_step()["grad_norm"]
        after = stock.load(policy.save(tmp_path / "saved", optimizer=False))
        found = policy.logprobs(samples, reference=True), policy.logprobs(samples)
        (later,) = policy.sample(PROMPTS[:1])

    loss = stock_loss(model, samples, weights, advantages)
    expected = stock.gradient(model, loss)
    taken = stock.flat(model.parameters()) - stock.flat(after.parameters())
    gradient.assert_close(model, taken, expected)
    assert norm == pytest.approx(expected.norm().item(), rel=gradient.TOLERANCE)
    assert sum(x["loss"] for x in results) == pytest.approx(loss.item(), abs=1e-5)
    assert results[0]["logprob"] == pytest.approx(torch.cat(found[0][:7]).mean().item(), abs=1e-5)
    sampled = [torch.tensor(x.logprobs) for x in later]
    checks = (model, samples, found[0]), (after, samples, found[1]), (after, later, sampled)
    for module, some, ours in checks:
        theirs = [
            stock.logprobs(module, x.prompt_ids, x.response_ids, temperature=0.7) for x in some
        ]
        assert stock.distance(stock.flat(ours), stock.flat(theirs)) < gradient.TOLERANCE


def test_float16_scales_each_call_and_lowers_the_scale_after_an_overflow(tiny_model, tmp_path):
    samples = [Sample([1, 7], [8, 9, 2]), Sample([1, 9], [11, 12, 13, 2])]
    model, weights = stock.load(tiny_model()), [1e-9, 1e-8]
    with Policy({"name": tiny_model(), "dtype": "float16"}, train=SGD) as policy:
        for sample, weight in zip(samples, weights, strict=True):
            policy.forward_backward([sample], cross_entropy, weight=weight)
        norm, norms = policy.optim_step(0)["grad_norm"], []
        for _ in range(4):
            policy.forward_backward(samples, lambda logprob: -1e4 * logprob)
            norms.append(policy.optim_step(0)["grad_norm"])
    terms = (stock.logprobs(model, x.prompt_ids, x.response_ids).sum() for x in samples)
    loss = sum(weight * term for weight, term in zip(weights, terms, strict=True))
    assert norm == pytest.approx(stock.gradient(model, loss).norm().item(), rel=0.01, abs=0)
    assert torch.tensor(norms).isfinite()[[0, -1]].tolist() == [False, True]


def test_lora_saves_a_whole_model_and_resumes_within_a_step(tiny_model, tmp_path):
    def step(policy):
        samples = sample_flat(policy)
        policy.forward_backward(samples, cross_entropy)
        policy.optim_step(0.01)
        return samples

    with Policy({"name": tiny_model(), "lora": {"rank": 2}}, rollout=ROLLOUT) as policy:
        step(policy)
        earlier = sample_flat(policy)
        saved, before = stock.load(policy.save(tmp_path / "saved")), policy.logprobs(earlier[:1])
        samples = step(policy)
        expected = policy.logprobs(samples)
        policy.load(tmp_path / "saved")
        assert policy.step == 1
        assert step(policy) == samples != earlier
        assert all(map(torch.equal, policy.logprobs(samples), expected))
    merged = stock.logprobs(saved, earlier[0].prompt_ids, earlier[0].response_ids, temperature=0.7)
    assert stock.distance(merged, before[0]) < gradient.TOLERANCE
    for name, lora, train, cause in [
        (tiny_model(), {}, {}, "`model.lora.rank` was 2"),
        (tiny_model(), {"rank": 2, "alpha": 64}, {}, "`model.lora.alpha` was 4"),
        (tiny_model(), {"rank": 2}, SGD, "`train.optimizer` was 'adamw'"),
        (tmp_path / "saved", {"rank": 2}, {}, "base model with other weights"),
    ]:
        other = Policy({"name": name, "lora": lora}, train=train)
        with other, pytest.raises(UserError, match=cause):
            other.load(tmp_path / "saved")


def test_a_failed_call_leaves_no_partial_gradient(tiny_model):
    def out_of_memory(logprob):
        raise MemoryError

    train = SGD | {"micro_batch_tokens": 20}
    with Policy(tiny_model(), rollout=ROLLOUT, train=train) as policy:
        samples, calls = sample_flat(policy), iter(range(8))
        policy.forward_backward(samples, cross_entropy)
        clean = policy.optim_step(0)
        failures = {UserError: lambda logprob: logprob * next(calls), OutOfMemory: out_of_memory}
        for kind, loss in failures.items():
            policy.forward_backward(samples, cross_entropy)
            with pytest.raises(kind, match="has been discarded"):
                policy.forward_backward(samples, loss)
            with pytest.raises(UserError, match="There is no gradient"):
                policy.optim_step()
            policy.forward_backward(samples, cross_entropy)
            assert policy.optim_step(0)["grad_norm"] == pytest.approx(clean["grad_norm"], rel=1e-5)
    assert clean["reused_products"] > 0.9


def test_mistakes_are_named(tiny_model, tmp_path):
    policy, good = Policy(tiny_model(), rollout=ROLLOUT), [Sample([1], [7, 8])]
    backward = policy.forward_backward
    (tmp_path / "file").touch()
    mistakes = {
        "There is no gradient": policy.optim_step,
        r"shape \[2\], but returned the shape \[\]": lambda: backward(
            good, lambda logprob: logprob.sum()
        ),
        "has no gradient": lambda: backward(good, lambda logprob: logprob.detach()),
        "Did you mean `logprob`": lambda: backward(good, lambda logprobs: logprobs),
        "does not take the input `x`": lambda: backward(good, cross_entropy, x=1),
        "each of the 1 samples": lambda: backward(good, cross_entropy, weight=[1, 2]),
        "sample's 2 response tokens": lambda: backward(good, cross_entropy, weight=[[1]]),
        "not finite": lambda: backward(good, cross_entropy, weight=torch.nan),
        "temperature 0.3, but.* is 0.7": lambda: backward(
            policy.sample(["a"], temperature=0.3)[0], cross_entropy
        ),
        "Join the groups": lambda: backward([good], cross_entropy),
        "outside the model's vocabulary": lambda: policy.logprobs([Sample([1], [-100])]),
        "no reference model": lambda: policy.logprobs(good, reference=True),
        r"prompts\[1\]` is too long.*limit of 512": lambda: policy.sample(["a", "a" * 500]),
        "should be a list": lambda: policy.sample("a"),
        "`rollout.max_new_tokens` is 0": lambda: policy.sample(["a"], max_new_tokens=0),
        "not an empty folder": lambda: policy.save(tmp_path),
        "There is no checkpoint": lambda: policy.load(tiny_model()),
        "does not take `train.steps`": lambda: Policy(tiny_model(), train={"steps": 3}),
        "does not take `rollout.max_lag`": lambda: Policy(tiny_model(), rollout={"max_lag": 1}),
        "has been closed": lambda: policy.close() or policy.sample(["a"]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()


def test_the_import_needs_no_torch():
    code = "import burnish, sys; burnish.Policy; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.ranks
@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize("ending", ["dropped", "failed"])
def test_workers_end_with_the_policy(tiny_model, worker_pids, ending):
    policy = Policy(tiny_model(), parallel={"data": 2})
    with pytest.raises(UserError, match="cannot be copied to the workers"):
        policy.forward_backward([], lambda logprob, held=policy: logprob)
    if ending == "failed":
        with pytest.raises(UserError, match=r"(?s)one value for each token.*has been closed"):
            policy.forward_backward([Sample([1], [7])], lambda logprob: 1.0)
    else:
        del policy
        gc.collect()
    assert len(worker_pids) == 2
    assert workers.all_gone([pid for (pid,) in worker_pids.values()])


@pytest.mark.ranks
@pytest.mark.usefixtures("forked")
def test_an_engine_samples_from_the_latest_weights(tiny_model, tmp_path, request):
    server = Engine("vllm", tiny_model())
    request.addfinalizer(server.stop)
    settings = {"engine": {"urls": [server.url]}, "run": {"dir": tmp_path / "engine"}}
    with Policy(tiny_model(), rollout=ROLLOUT | {"engine": "vllm"}, **settings) as policy:
        for _ in range(2):
            samples = sample_flat(policy)
            sampled = stock.flat(torch.tensor(x.logprobs) for x in samples)
            assert stock.distance(sampled, stock.flat(policy.logprobs(samples))) < 1e-4
            policy.forward_backward(samples, cross_entropy)
            policy.optim_step(0.01)
