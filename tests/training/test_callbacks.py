import json
import statistics

import pytest

from burnish import BurnishError, UserError
from burnish.runs.checkpoints import verify_checkpoint
from tests.support import outcome, parts


def mean_reward(rollouts):
    return {"mean": statistics.mean(row["reward"] for row in rollouts)}


def test_callbacks_see_the_run_and_add_metrics(train, tasks_file):
    seen = []

    def on_save(step, checkpoint, metrics, history, tag):
        verify_checkpoint(checkpoint)
        seen.append((step, checkpoint.name, "callback/mean" in metrics, len(history), tag))
        return {"saved": step}

    callbacks = {
        "on_step_end": mean_reward,
        "on_evaluate": [lambda rollouts: {"evaluated": len(rollouts)}],
        "on_save": {"name": on_save, "tag": "x"},
    }
    settings = {"data.val": tasks_file, "train.steps": 3, "train.save_every": 2}
    lines = train(settings, callbacks=callbacks).metrics
    assert [x["callback/mean"] for x in lines[1:]] == pytest.approx(
        [x["reward/mean"] for x in lines[1:]]
    )
    assert [x.get("callback/evaluated") for x in lines] == [10, None, None, 10]
    assert [x.get("callback/saved") for x in lines] == [None, None, 2, 3]
    train(settings, callbacks=callbacks)  # A finished run calls nothing.
    assert seen == [(2, "step-000002", True, 2, "x"), (3, "step-000003", True, 3, "x")]


def stop_at_two(step, stop):
    if step == 2:
        stop()


@pytest.mark.representatives("on_step_end", "on_save")
@pytest.mark.parametrize("event", ["on_step_end", "on_evaluate", "on_save"])
def test_a_stopped_run_is_a_finished_one(train, tasks_file, tmp_path, event):
    settings = {"data.val": tasks_file, "train.keep_best": 0}
    short = train(settings | {"run.dir": tmp_path / "short"})
    settings |= {"train.steps": 5, f"callbacks.{event}": stop_at_two, "run.mirror": tmp_path / "m"}
    settings |= {"train.eval_every": 2 * (event == "on_evaluate")}
    settings |= {"train.save_every": 2 * (event == "on_save")}
    run = train(settings)
    ours, expected = outcome.everything(run.dir), outcome.everything(short.dir)
    assert ours["metrics"][-1].pop("stopped") == 1
    assert ours == expected
    assert json.loads((run.model_dir / "export.json").read_text())["step"] == 2
    assert outcome.everything(tmp_path / "m")["tables"] == ours["tables"]

    before = outcome.snapshot(run.dir)
    train(settings)
    assert outcome.snapshot(run.dir) == before


@pytest.mark.representatives("on_save")
@pytest.mark.parametrize("event", ["on_step_end", "on_save"])
def test_a_broken_callback_can_be_fixed_even_at_the_last_step(train, tmp_path, event):
    rows = [{"prompt": f"say {n}", "response": "yes"} for n in range(4)]
    settings = {"data": parts.write_jsonl(tmp_path / "sft.jsonl", rows), "algorithm": "sft"}
    settings |= {"reward": [], "rollout.samples_per_prompt": 8, "rollout.max_new_tokens": 256}
    settings |= {"grading.workers": "auto"}
    with pytest.raises(UserError, match=r"raised ZeroDivisionError.*test_callbacks.py:\d+"):
        train(settings, callbacks={event: lambda step: {"x": 1 / (2 - step)}})
    assert outcome.saved_steps(tmp_path / "run") == [2]
    run = train(settings, callbacks={event: lambda step: {"x": -step}})
    assert run.metrics[2]["callback/x"] == -2
    assert run.model_dir.is_dir()
    with pytest.raises(UserError, match="takes `rollouts`, which is neither"):
        train(settings, callbacks=mean_reward)


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda metric: None, "Did you mean `metrics`"),
        (lambda: True, "take the argument `stop`"),
        (lambda: {"a": "high"}, "`a`, which is not a number"),
        ([lambda: {"a": 1}, lambda: {"a": 2}], "already returned"),
        ({"on_evaluate": lambda stop: stop()}, "before its first step"),
    ],
)
def test_mistakes_are_named(train, tasks_file, callbacks, message):
    with pytest.raises(BurnishError, match=message):
        train({"data.val": tasks_file}, callbacks=callbacks)
