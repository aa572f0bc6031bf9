"""Scores from before and after an edit of the reward are never compared."""

from types import SimpleNamespace

import pytest

import burnish
from burnish.config.schema import Config
from burnish.plugins.serialization import code_digest
from burnish.runs.code_changes import CodeChange, UserCode, update_code_changes
from burnish.runs.history import History
from burnish.runs.identity import Change
from burnish.runs.results import describe_code_changes, read_history
from burnish.telemetry.diagnoses import DiagnosisTracker
from burnish.tools.cli.summary import summarize_run
from burnish.tools.report.data import read_report
from tests.support import parts


@pytest.fixture
def start(train, tmp_path):
    """Train up to `steps`, with the given bodies of the reward and of a callback."""
    val = parts.write_jsonl(tmp_path / "val.jsonl", [{"prompt": f"held {n}"} for n in range(8)])

    def call(steps, reward, callback="None", name="run"):
        (tmp_path / "reward.py").write_text(f"def f(prompt): return {reward}")
        (tmp_path / "hook.py").write_text(f"def f(): return {callback}")
        settings = {"data.val": val, "train.steps": steps, "run.dir": tmp_path / name}
        settings |= {"train.eval_every": 1, "train.keep_last": 1, "rollout.max_new_tokens": 2}
        return train(settings, reward=f"{tmp_path}/reward.py:f", callbacks=f"{tmp_path}/hook.py:f")

    return call


def changes(folder):
    return describe_code_changes(read_history(folder))


def test_an_edited_reward_is_not_mistaken_for_getting_worse(start):
    start(2, "5")
    run = start(4, "0.5")
    assert (list(run.checkpoints), run.best_checkpoint) == ([1, 3, 4], run.checkpoints[3])
    summary = summarize_run(run.dir)
    assert "reward.py:f` changed after step 2." in summary
    assert "Held-out score: 0.500 at step 3, 0.500 after step 4." in summary
    assert "scored higher" not in summary

    report = read_report([run.dir, start(4, "0.5", name="fresh").dir], [])
    assert (
        report["runs"][0]["verdict"] == "No change: the held-out score stayed at 0.5 until step 4."
    )
    (row,) = (row for row in report["settings"] if row["differs"])
    assert row["values"][0].endswith("reward.py:f changed after step 2")
    assert row["values"][1] == "none"

    run = start(5, "5")
    assert (list(run.checkpoints), run.best_checkpoint) == ([1, 3, 5], run.checkpoints[1])
    assert "Held-out score: 5.000 before, 5.000 after step 5." in summarize_run(run.dir)


def test_an_edited_callback_leaves_the_scores_comparable(start):
    start(1, "1")
    run = start(2, "1", callback="{}")
    assert changes(run.dir).endswith("hook.py:f` changed after step 1.")
    assert run.best_checkpoint == run.checkpoints[1]


def test_a_reward_that_is_also_a_callback_affects_the_scores(train, tmp_path):
    for steps in (1, 2):
        (file := tmp_path / "both.py").write_text(f"def f(): return {{'reward': {steps}}}")
        run = train({"train.steps": steps}, reward=f"{file}:f", callbacks=f"{file}:f")
    assert changes(run.dir).endswith("Only the scores that the latest code graded are compared.")


def test_an_edit_that_never_ran_a_step_is_forgotten(start):
    run = start(1, "1")
    with pytest.raises(burnish.UserError, match="ZeroDivisionError"):
        start(2, "1 / 0")
    assert (changes(run.dir), run.best_checkpoint) == ("", run.checkpoints[1])
    assert changes(start(2, "1").dir) == ""


def test_a_change_moves_back_with_the_steps_that_are_redone(start):
    start(2, "5")
    run = start(3, "0.5")
    (run.checkpoints[3] / "model.safetensors").write_bytes(b"damaged")
    assert "changed after step 1." in changes(start(3, "0.5").dir)


def test_an_evaluation_that_only_the_replacement_finished_counts(train, tmp_path):
    val = parts.write_jsonl(tmp_path / "val.jsonl", [{"prompt": "held out"}])
    settings, results = {"train.steps": 1, "data.val": val}, iter(range(13))
    with pytest.raises(burnish.UserError, match="StopIteration"):
        train(settings, reward=lambda: next(results))
    for _ in ("finish", "repeat"):
        run = train(settings, reward=lambda: 7)
        assert "Held-out score: 7.000 after step 1." in summarize_run(run.dir)
        assert run.best_checkpoint == run.checkpoints[1]


@pytest.mark.parametrize(("was_evaluated", "kept"), [(True, [2, 3, 5]), (False, [1, 2, 5])])
def test_each_version_of_the_reward_keeps_its_best_step(tmp_path, was_evaluated, kept):
    history = History(tmp_path / "metrics.jsonl")
    for step, score in enumerate([0.1, 0.8, 0.9, 0.5, 0.4, 0.2]):
        history.record({"step": step, "val/reward": score})
    history.code_changes = [
        CodeChange(step=step, before={"f": "a"}, affects_scores=True, was_evaluated=evaluated)
        for step, evaluated in ((2, was_evaluated), (4, True))
    ]
    assert history.best_steps_by_code(1) == kept


def restart(recorded, digest, reward="f", is_evaluated=False, stored_digest="A"):
    """Resume after step 2 with the function `f` at `digest`. The run's `f` has `stored_digest`."""
    stored, current = (
        SimpleNamespace(
            settings={"reward": name},
            secret_digests={},
            code_fingerprints={name: x},
            code_changes=recorded,
        )
        for name, x in (("f", stored_digest), (reward, digest))
    )
    replaced = [Change("reward", "f", reward)] if reward != "f" else []
    edited = ["f"] if digest != "A" and not replaced else []
    code = UserCode({"f": changes} if digest == "A" else {}, frozenset())
    return update_code_changes(stored, current, code, edited, replaced, 2, is_evaluated)


def test_a_change_that_was_undone_before_it_ran_is_dropped():
    (replacement,) = restart([], "B", reward="g")
    assert replacement.affects_scores
    assert restart([replacement], "A") == []
    format_1 = code_digest(changes)
    (edit,) = restart([], "B", stored_digest=format_1)
    assert restart([edit], "A", stored_digest=format_1) == []


@pytest.mark.parametrize(("digest", "by_other_code"), [("B", False), ("C", True), ("A", True)])
def test_further_restarts_know_which_code_evaluated_the_step(digest, by_other_code):
    recorded = restart([], "B")
    for _ in range(2):
        recorded = restart(recorded, digest, is_evaluated=True)
        assert [change.was_evaluated for change in recorded] == [by_other_code]


def test_a_change_keeps_the_entropy_peak_and_shows_no_credential(tmp_path):
    history = History(tmp_path / "metrics.jsonl")
    history.records = [{"step": n, "entropy": x} for n, x in enumerate([9, 2, 0.01, 0.01, 0.01])]
    before = {"judge https://me:hushed@host/": "a"}
    change = CodeChange(step=1, before=before, affects_scores=True, was_evaluated=True)
    history.code_changes = [change]
    tracker = DiagnosisTracker(Config(), earlier=history.earlier_records)
    (finding,) = tracker.catch_up(history.comparable_records)
    assert "Entropy fell from 2 to 0.01" in str(finding)
    assert change.describe() == "`judge https://host/` changed after step 1"
