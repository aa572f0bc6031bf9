"""Whole runs through the CUDA branches, on the simulated GPU of `simulation.py`."""

import pytest
import torch

import burnish
from burnish.inference import sampling
from burnish.inference.model_runner import DecodeState, ModelRunner
from burnish.model.attention import TreeLayout
from burnish.model.head import LogProbHead
from burnish.model.paged_attention import PagedLayout
from burnish.tools.doctor.checks import check_devices, find_triton_compiler_problem
from tests.gpu.device import ON_GPU
from tests.gpu.simulation import DeviceError, simulate_gpu
from tests.support import forking_agent, outcome, parts, stock, vision
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(ON_GPU, reason="there is a real one")]

SMALL = {
    "rollout.prompts_per_step": 2,
    "rollout.samples_per_prompt": 3,
    "rollout.max_new_tokens": 6,
    "rollout.cache_tokens": 1000,
    "model.compile": False,
    "run.device": "auto",
}
FLOAT32 = {"model.dtype": "float32"}


@pytest.fixture
def on_gpu(train, capsys):
    """Run `train` or another `job` on the simulated GPU. Returns its result, the GPU and the log.

    Triton's interpreter is slow and has no bfloat16, so plain PyTorch stands in for the kernels
    unless `triton` is set.
    """

    from peft.import_utils import is_bnb_available

    if is_bnb_available():  # On a machine that seems to have a GPU, it would load its CUDA library.
        import bitsandbytes  # noqa: F401

    def call(dotted, triton=False, capability=(9, 0), job=train, **sections):
        with pytest.MonkeyPatch.context() as patch:
            if not triton:
                paged = type("StandIn", (PagedLayout,), {})
                patch.setattr("burnish.kernels.gpu.paged_attention.TritonPagedLayout", paged)
                patch.setattr("burnish.kernels.gpu.attention.TritonTreeLayout", TreeLayout)
                patch.setattr("burnish.kernels.gpu.head.FusedHead", LogProbHead)
            with simulate_gpu(patch, capability) as gpu:
                run = job(SMALL | dotted, **sections)
        printed = " ".join(capsys.readouterr().err.split())
        assert "Running on a simulated GPU" in printed
        assert gpu.operations > 1000
        return run, gpu, printed

    return call


def test_grpo_with_the_triton_kernels_and_graphs_takes_the_stock_step(on_gpu, tiny_model):
    run, gpu, printed = on_gpu(FLOAT32, triton=True, train=ONE_SGD_STEP)
    assert "fused head, tree attention, paged attention, CUDA graphs." in printed, printed
    assert gpu.replays > 3
    assert_step_is_stock(tiny_model(), run)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm.kl_coef": 0.1, "rollout.top_p": 0.9},
        {"algorithm": "ppo", "train.minibatches": 2, "train.activation_checkpointing": True},
        {"model.lora.rank": 2, "algorithm.kl_coef": 0.1},
        {"env.name": parts.Echo, "env.max_tokens": 100, "reward": []},
        {"parallel.offload": "optimizer"},
        forking_agent.SETTINGS | {"rollout.prompts_per_step": 1, "train.steps": 1},
        {"train.optimizer": "muon"},
    ],
    ids=["grpo", "ppo", "lora", "episodes", "offload", "agent", "muon"],
)
def test_a_run_in_bfloat16(on_gpu, tiny_model, settings):
    run, gpu, printed = on_gpu(settings, model=tiny_model("qwen3", initializer_range=0.05))
    assert "in bfloat16" in printed
    assert "failed its check" not in printed, printed
    assert gpu.replays > 3
    assert all(line["mismatch/prob_error"] < 1.02 for line in run.metrics[1:])
    assert run.metrics[-1]["grad_norm"] > 0


def test_a_policy_takes_a_step(on_gpu, tiny_model):
    def own_loop(settings):
        with burnish.Policy(tiny_model("qwen3", initializer_range=0.05), **settings) as policy:
            (samples,) = policy.sample(["hello"])
            before = policy.logprobs(samples)
            policy.forward_backward(samples, lambda logprob: -logprob)
            policy.optim_step(lr=1e-3)
            return torch.cat(before).sum(), torch.cat(policy.logprobs(samples)).sum()

    (before, after), gpu, _ = on_gpu({}, job=own_loop)
    assert (after > before, gpu.replays > 3) == (True, True)


@pytest.mark.parametrize(
    ("family", "tower", "dtype"),
    [("gemma3", "trained", "float32"), ("idefics3", "frozen", "bfloat16")],
)
def test_a_policy_with_images_has_the_stock_logprobs(on_gpu, tmp_path, family, tower, dtype):
    folder, message = vision.save_model(tmp_path, family), [vision.make_image(0), "what is it?"]
    reference = vision.Stock(folder)
    prompt = reference.prompt_ids(message)

    def own_loop(settings):
        model = {"name": str(folder), "vision": tower, "dtype": dtype}
        with burnish.Policy(model, **settings) as policy:
            (samples,) = policy.sample([prompt])
            scored = policy.logprobs(samples)
            policy.forward_backward(samples, lambda logprob: -logprob)
            return samples, scored, policy.optim_step()["grad_norm"]

    (samples, scored, norm), gpu, printed = on_gpu({}, job=own_loop)
    assert "passed the parity check with an image" in printed
    assert (norm > 0, gpu.replays > 3) == (True, True)
    tolerance = 1e-4 if dtype == "float32" else 0.2
    for sample, logprobs in zip(samples, scored, strict=True):
        assert logprobs.tolist() == pytest.approx(sample.logprobs, abs=tolerance)
        if vision.PLACEHOLDER not in sample.response_ids:
            expected = reference.logprobs(message, sample.response_ids).tolist()
            assert sample.logprobs == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_t4_trains_in_float16_and_captures_its_graphs_once_if_it_has_room(
    on_gpu, tiny_model, monkeypatch, has_room
):
    """The learning rate is so high that a graph on stale weights would show as a mismatch."""
    kept, free = [], DecodeState.free_for_training

    def record(state, *arguments):
        free(state, *arguments)
        kept.append(bool(state.weight_copies))

    monkeypatch.setattr(DecodeState, "free_for_training", record)
    if not has_room:
        monkeypatch.setattr("burnish.memory.token_budget._MIN_USEFUL_TOKENS", 10**12)
    model = tiny_model("qwen3", initializer_range=0.05, num_hidden_layers=1)
    settings = {"algorithm.kl_coef": 0.1, "train.lr": 0.02, "rollout.max_new_tokens": 3}
    run, gpu, printed = on_gpu(settings, triton=True, capability=(7, 5), model=model)
    assert "in float16" in printed
    assert "failed its check" not in printed, printed
    assert any(kept) == kept[-1] == has_room
    assert gpu.captures == 2 or not has_room  # The other is the start-up check's.
    assert all(line["mismatch/prob_error"] < 1.002 for line in run.metrics[1:])
    assert run.metrics[-1]["kl"] > 0.01


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {}),
        ("qwen3_moe", {"moe.replay": True, "model.lora": {"rank": 2, "targets": ["down_proj"]}}),
    ],
    ids=["graphs", "lora and replay"],
)
def test_experts_multiply_in_bfloat16(on_gpu, tiny_model, monkeypatch, family, settings):
    dtypes, multiply = [], torch.nn.functional.grouped_mm
    monkeypatch.setattr(
        torch.nn.functional,
        "grouped_mm",
        lambda x, *args, **kwargs: dtypes.append(x.dtype) or multiply(x, *args, **kwargs),
    )
    run, gpu, printed = on_gpu(settings, model=tiny_model(family, initializer_range=0.05))
    assert "passed their checks: grouped experts" in printed, printed
    assert set(dtypes[-8:]) == {torch.bfloat16}
    assert (gpu.replays > 3) == (not settings)
    assert all(line["mismatch/prob_error"] < 1.02 for line in run.metrics[1:])
    assert run.metrics[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_moe", {"moe.replay": True}), ("bloom", {})],
    ids=["moe", "plain"],
)
def test_other_models_take_the_stock_step(on_gpu, tiny_model, family, settings):
    run, _, _ = on_gpu(FLOAT32 | settings, model=tiny_model(family), train=ONE_SGD_STEP)
    assert_step_is_stock(tiny_model(family), run)


def test_a_hybrid_decodes_in_cuda_graphs_and_takes_the_stock_step(on_gpu, tiny_model):
    model, system_prompt = tiny_model("qwen3_5"), {"data.system_prompt": "add the two numbers."}
    run, gpu, printed = on_gpu(FLOAT32 | system_prompt, model=model, train=ONE_SGD_STEP)
    assert "with model.tier=shared" in printed
    assert "failed its check" not in printed
    assert gpu.replays > 3
    assert_step_is_stock(model, run)


@pytest.mark.parametrize(
    "settings", [{}, {"model.dtype": "float16", "algorithm": "ppo"}], ids=["bfloat16", "float16"]
)
@pytest.mark.representatives("float16")
def test_a_resumed_run_ends_with_the_same_weights(on_gpu, tmp_path, settings):
    whole, _, _ = on_gpu(settings | {"run.dir": tmp_path / "whole"})
    on_gpu(settings | {"train.steps": 1})
    resumed, _, printed = on_gpu(settings)
    assert "Resuming" in printed
    assert torch.equal(stock.weights(resumed.model_dir), stock.weights(whole.model_dir))
    assert outcome.metrics(resumed.dir) == outcome.metrics(whole.dir)


@pytest.mark.parametrize(
    ("variables", "has_headers", "expected"),
    [
        ({"PATH": ""}, True, "none was found"),
        ({"CC": "no-such-compiler"}, True, "`no-such-compiler` cannot compile"),
        ({"CC": "false"}, True, "`false` cannot compile"),
        ({"CC": "gcc"}, False, "Install python3-dev"),
    ],
)
def test_the_doctor_warns_if_triton_cannot_build(
    monkeypatch, tmp_path, variables, has_headers, expected
):
    monkeypatch.delenv("CC", raising=False)
    assert find_triton_compiler_problem() is None
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with simulate_gpu(monkeypatch):
        if not has_headers:
            monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
        *found, last = check_devices()
    assert [result.status for result in (*found, last)] == ["ok", "ok", "warning"]
    assert expected in last.text


def test_it_catches_random_numbers_that_stay_on_the_host(on_gpu, monkeypatch):
    monkeypatch.setattr(sampling, "copy_to_device", lambda values, device: values)
    with pytest.raises(DeviceError, match="both the CPU and the GPU"):
        on_gpu({})


def test_it_catches_numpy_on_a_tensor_of_the_gpu(on_gpu, monkeypatch):
    logits = LogProbHead.logits
    monkeypatch.setattr(LogProbHead, "logits", lambda *x: (y := logits(*x), y.detach().numpy())[0])
    with pytest.raises(DeviceError, match="`numpy` needs a tensor on the CPU"):
        on_gpu({})


def test_it_catches_a_host_sync_in_a_captured_pass(on_gpu, monkeypatch):
    decode = ModelRunner._decode_and_advance

    def with_a_sync(runner, tokens, metadata):
        assert metadata.positions.max() >= 0
        return decode(runner, tokens, metadata)

    monkeypatch.setattr(ModelRunner, "_decode_and_advance", with_a_sync)
    _, gpu, printed = on_gpu({"train.steps": 1})
    assert "`CUDA graphs` failed its check" in printed
    assert "waits for the GPU inside a captured region" in printed
    assert gpu.replays == 0
