"""A real run triggers each diagnosis, which must appear both in the log and in the report."""

import math
import re

import numpy as np
import pytest

from burnish.config.load import load_config
from burnish.config.schema import Config
from burnish.rewards.builtin import find_reward_range
from burnish.telemetry.diagnoses import DiagnosisTracker
from burnish.tools.report.data import read_report
from burnish.tools.report.verdict import describe_progress
from tests.support import parts, tiny

LONG_RESPONSES = {"rollout.max_new_tokens": 40, "rollout.prompts_per_step": 4, "train.steps": 4}
LEARNING = LONG_RESPONSES | {
    "rollout.samples_per_prompt": 8,
    "train.save_every": 0,
    "train.keep_best": 0,
}


def brevity(response):
    return 1 / (1 + len(response) / 8)


@pytest.fixture
def diagnose(train, capfd):
    def call(settings, **sections):
        run = train(settings, **sections)
        live = capfd.readouterr().err
        (shown,) = read_report([run.dir], [])["runs"]
        for finding in shown["findings"]:
            assert live.count(f"warning: {finding['title']}. ") == 1
        return {x["title"]: f"{x['evidence']} {x['remedy']}" for x in shown["findings"]}, shown

    return call


@pytest.fixture
def held_out(tmp_path):
    rows = [{"question": f"what is {n + 20}+{n}?", "answer": -1} for n in range(40)]
    val = parts.write_jsonl(tmp_path / "val.jsonl", rows)
    return {"data.val": val, "eval.temperature": 1, "eval.samples_per_prompt": 2}


def test_a_healthy_run_has_no_diagnosis(diagnose, held_out):
    settings = LEARNING | held_out | {"train.steps": 12, "train.lr": 3e-3, "train.eval_every": 4}
    found, shown = diagnose(settings, reward=brevity)
    assert found == {}
    assert shown["verdict"].startswith("It is learning")


@pytest.mark.parametrize(
    ("reward", "title", "setting"),
    [
        (
            {"name": "regex", "pattern": "never!"},
            "The tasks are too hard",
            "`rollout.samples_per_prompt`",
        ),
        (lambda: 1, "All responses to a task get the same reward", "`rollout.temperature`"),
        (lambda: None, "The grader finds no answer", "return 0"),
    ],
)
def test_flat_groups(diagnose, reward, title, setting):
    found, _ = diagnose(LONG_RESPONSES, reward=reward)
    assert list(found) == [title]
    assert setting in found[title]


@pytest.mark.parametrize(
    ("settings", "mean", "ending"),
    [
        ({"reward": "math"}, 1, "too easy"),
        ({"reward": "math"}, 0.5, "the same reward"),
        ({"reward": ["reasoning_gym", "length"]}, 1, "too easy"),
        ({"reward": "verl"}, 1, "the same reward"),
        ({"reward": "dapo_math"}, -1, "too hard"),
        ({"reward": "dapo_math"}, 0, "the same reward"),
        ({"reward": {"name": "exact", "weight": 10}}, 1, "too hard"),
        ({"reward": "own.py:from_1_to_10"}, 1, "the same reward"),
        ({"reward": "own.py:from_minus_1_to_0"}, 0, "the same reward"),
        ({"data.train": [{"path": "a.jsonl", "reward": "own.py:f"}]}, 1, "the same reward"),
        ({"env": "guess", "reward": "math"}, 1, "the same reward"),
    ],
)
def test_tasks_are_too_hard_or_easy_only_on_a_known_scale(settings, mean, ending):
    records = [{"step": n, "reward/mean": mean, "reward/flat_groups": 1} for n in range(3)]
    config = load_config(None, settings)
    (finding,) = DiagnosisTracker(config, find_reward_range(config)).catch_up(records)
    assert finding.symptom.title.endswith(ending)


@pytest.mark.parametrize(
    ("counts", "cache_tokens", "remedy"),
    [
        ([33, 90, 60], 4096, "Raise `rollout.cache_tokens`, which is 4096."),
        ([33, 90, 60], None, "set `rollout.cache_tokens`"),
        ([90, 32, 90], 4096, None),
        ([90, 90], 4096, None),
    ],
)
def test_heavy_preemption(counts, cache_tokens, remedy):
    tracker = DiagnosisTracker(Config(rollout={"cache_tokens": cache_tokens}))
    steps = [{"step": n, "sampler/preemptions": count} for n, count in enumerate(counts, 1)]
    found = list(map(str, tracker.catch_up([{"step": 0}, *steps])))
    assert len(found) == bool(remedy)
    assert all("61 times per step of 64 responses" in x and remedy in x for x in found)


@pytest.mark.parametrize(("usage", "size", "count"), [(1, 2.7, 1), (0.5, 2.7, 0), (1, 30, 0)])
def test_a_full_cache_with_small_batches(usage, size, count):
    line = {"sampler/preemptions": 0, "sampler/cache_usage": usage, "sampler/batch_size": size}
    steps = [{"step": 0}, *({"step": n} | line for n in range(1, 4))]
    found = list(map(str, DiagnosisTracker(Config()).catch_up(steps)))
    assert ["full with 2.7 of a step's 64 responses" in x for x in found] == [True] * count


def test_truncation(diagnose):
    found, _ = diagnose(LONG_RESPONSES | {"rollout.max_new_tokens": 2})
    assert list(found) == ["Most responses are truncated"]
    assert "`rollout.max_new_tokens`, which is 2" in found["Most responses are truncated"]


@pytest.mark.parametrize("reward", ["gsm8k", lambda: {"reward": 0, "extracted": None}])
def test_no_answer(diagnose, reward):
    found, _ = diagnose(LONG_RESPONSES, reward=reward)
    assert "no answer in 100% of the finished" in found["The grader finds no answer"]
    assert "`data.prompt_template`" in found["The grader finds no answer"]


def test_entropy_collapse(diagnose):
    settings = LEARNING | {"train.steps": 16, "train.lr": 0.1, "rollout.max_new_tokens": 8}
    found, _ = diagnose(settings, reward=lambda response: response.count("a") / 8)
    assert "Lower `train.lr`, which is 0.1" in found["Entropy has collapsed"]


def test_drift(diagnose, tmp_path):
    found, _ = diagnose(LONG_RESPONSES, model=tiny.save_model(tmp_path / "model", **tiny.LONG_ROPE))
    assert "algorithm.correction=token" in found["The sampler and the learner are drifting apart"]


def test_training_reward_up_and_held_out_down(diagnose, held_out):
    def reward(response, answer):
        return brevity(response) if answer >= 0 else 1 - brevity(response)

    settings = LEARNING | held_out | {"train.steps": 12, "train.lr": 3e-3, "train.eval_every": 4}
    found, shown = diagnose(settings, reward=reward)
    assert "`algorithm.kl_coef`" in found["Training reward rises while the held-out score falls"]
    assert shown["verdict"].startswith("It is getting worse")


def test_a_resumed_run_repeats_an_ongoing_warning(train, capfd):
    for steps in (3, 5):
        train(LONG_RESPONSES | {"train.steps": steps}, reward=lambda: 0)
        assert capfd.readouterr().err.count("get the same reward") == 1


def track(name, values, **settings):
    tracker = DiagnosisTracker(load_config(None, settings))
    records = [{"step": n + 1, "reward/mean": 0, name: x} for n, x in enumerate(values)]
    live = [n + 1 for n in range(len(records)) if tracker.catch_up(records[: n + 1])]
    return live, [(x.first, x.last, x.ongoing) for x in tracker.findings]


def test_a_symptom_that_soon_comes_back_is_one_finding():
    flat = [1.0] * 4
    values = [*flat, 0, *flat, *[0] * 60, *flat]
    assert track("reward/flat_groups", values) == ([3, 72], [(3, 9, False), (72, 73, True)])


@pytest.mark.parametrize(
    ("name", "values", "settings"),
    [
        ("response/truncated", [0.9, 0.7, 0.55, 0.3], {}),  # it is learning to stop
        ("entropy", [0.03] * 9, {}),  # it never was higher
        ("mismatch/prob_error", [1.01, 9, 1.01, 9, 9], {}),  # a rare token, now and then
        ("reward/flat_groups", [1.0] * 9, {"algorithm": "ppo"}),  # it learns from flat groups
    ],
)
def test_harmless_patterns_are_not_diagnosed(name, values, settings):
    assert track(name, values, **settings) == ([], [])


def test_flat_groups_after_a_fall_in_entropy_are_not_blamed_on_the_tasks():
    flat = {"reward/mean": 0, "reward/flat_groups": 1}
    records = [flat | {"step": n, "entropy": 0.1 if n else 1} for n in range(3)]
    (finding,) = DiagnosisTracker(load_config(), (0, 1)).catch_up(records)
    assert str(finding).startswith("The model has stopped exploring")


COLLAPSE = [{"step": n, "entropy": 0.01 if n else 1} for n in range(4)]
DRIFT = [{"step": n, "mismatch/prob_error": 2} for n in range(3)]
CODED = {"codec.layers": [1]}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"algorithm": "sft"}, []),
        ({"algorithm": "grpo"}, ["entropy_coef", "kl_coef"]),
        ({"algorithm": "ppo"}, ["entropy_coef", "kl_coef"]),
        ({"algorithm": "distill", "algorithm.teacher": "t"}, ["entropy_coef", "kl_coef"]),
        ({"algorithm": "rloo", "algorithm.estimator": "own.py:f"}, ["entropy_coef"]),
    ],
)
def test_advice_on_entropy_is_valid_for_the_algorithm(settings, expected):
    (finding,) = DiagnosisTracker(load_config(None, settings)).catch_up(COLLAPSE)
    keys = re.findall(r"`([\w.]+)`", finding.symptom.remedy)
    assert keys == ["train.lr", *(f"algorithm.{name}" for name in expected)]
    load_config(None, settings | dict.fromkeys(keys, 0.01))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["model.dtype", "model.kernels", "algorithm.correction"]),
        (CODED | {"codec": "quant"}, ["model.dtype", "model.kernels", "algorithm.correction"]),
        (CODED | {"codec": "mask"}, ["model.dtype", "model.kernels"]),
        ({"rollout.reuse_tokens": 1000}, ["model.dtype", "algorithm.correction"]),
    ],
)
def test_advice_on_drift_is_valid_for_the_config(settings, expected):
    (finding,) = DiagnosisTracker(load_config(None, settings)).catch_up(DRIFT)
    changes = dict(re.findall(r"([\w.]+)=(\w+)", finding.symptom.remedy))
    assert list(changes) == expected
    load_config(None, settings | changes)


def test_a_mismatch_too_large_to_store_is_drift():
    assert track("mismatch/prob_error", [math.nan] * 3)[0] == [3]


def test_a_fall_within_the_held_out_noise_is_no_symptom():
    def findings(stderr):
        records = [{"step": n, "reward/mean": n / 10} for n in range(9)]
        for step, score in ((0, 0.5), (8, 0.4)):
            records[step] |= {"val/reward": score, "val/stderr": stderr}
        return len(DiagnosisTracker(load_config()).catch_up(records))

    assert (findings(0.05), findings(0.01)) == (0, 1)


def test_a_score_that_falls_after_the_reward_has_leveled_off():
    records = [{"step": n, "reward/mean": min(n / 10, 0.97)} for n in range(61)]
    for step, score in ((0, 0.2), (20, 0.8), (60, 0.24)):
        records[step] |= {"val/reward": score, "val/stderr": 0.03}
    (finding,) = DiagnosisTracker(load_config()).catch_up(records)
    assert "since step 20 the held-out score has fallen from 0.8 to 0.24" in str(finding)
    assert describe_progress(records, {}).startswith("It learned, and then got worse")


RISING = "The evaluation loss is rising"


@pytest.mark.parametrize(
    ("training", "held_out", "extra", "titles", "opening"),
    [
        ([2, 1, 0.5], [2, 1.5, 1.8], {}, ["The model is overfitting"], "It is overfitting"),
        ([2, 3, 4], [2, 3, 4], {}, [RISING], "It is getting worse"),
        ([2, 1, 0.5], [2, 1, 3], {"val/trained_on": 1}, [RISING], "It is getting worse"),
        ([2, 1, 0.5], [2, 1.5, 1.51], {}, [], "It is learning"),
        ([2, 1, 0.5], [2, 2.01, 2.02], {}, [], "No clear change"),
    ],
)
def test_a_rising_held_out_loss(training, held_out, extra, titles, opening):
    pairs = enumerate(zip(training, held_out, strict=True))
    records = [{"step": n, "loss": a, "val/loss": b} | extra for n, (a, b) in pairs]
    findings = DiagnosisTracker(load_config(None, {"algorithm": "sft"})).catch_up(records)
    assert [finding.symptom.title for finding in findings] == titles
    assert describe_progress(records, {}).startswith(opening)


def test_long_healthy_runs_are_seldom_said_to_overfit():
    """Even if each of their 31 evaluations were on other tasks."""
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(60):
        records = [
            {"step": n, "reward/mean": min(n / 50, 0.7) + rng.normal(0, 0.1)} for n in range(301)
        ]
        for record in records[::10]:
            record |= {"val/reward": 0.5 + rng.normal(0, 0.035), "val/stderr": 0.035}
        (tracker := DiagnosisTracker(load_config(None, {"train.steps": 300}))).catch_up(records)
        alarms += bool(tracker.findings)
    assert alarms <= 3
