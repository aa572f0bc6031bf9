import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch

from burnish.model.loading import load_tokenizer
from burnish.runs.tables import read_table
from burnish.tools.evaluation.settings import configure_baseline, load_eval_config
from tests.support import parts, stock, tiny

FORMAT_1 = Path(__file__).parents[1] / "runs/format-1"
PARITY = """
def parity(response, answer):
    odd = len(response) % 2
    return {"reward": odd == answer % 2, "extracted": "eo"[odd], "n": 3}

def always():
    return 1

def silent(response, answer):
    return None if answer < 3 else len(response) % 2
"""
SAMPLED = ["eval.samples_per_prompt=4", "eval.temperature=1"]


@pytest.fixture
def evaluate(command):
    def call(*arguments):
        status, out, err = command("eval", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return call


@pytest.fixture
def eval_arguments(tiny_model, tasks_file, tmp_path):
    (tmp_path / "own.py").write_text(PARITY)
    settings = [f"model={tiny_model()}", f"data={tasks_file}", "reward=own.py:parity"]
    return [*settings, "grading.workers=0", "rollout.max_new_tokens=12"]


def test_greedy_responses_are_those_of_stock_generation(
    evaluate, eval_arguments, tiny_model, tmp_path
):
    found = evaluate(*eval_arguments, "--responses", "all.parquet")
    model, rows, right = stock.load(tiny_model()), read_table(tmp_path / "all.parquet"), []
    for answer, row in enumerate(rows):
        prompt = torch.tensor([row["prompt_ids"]])
        ids = model.generate(prompt, do_sample=False, max_new_tokens=12)[0, prompt.shape[1] :]
        assert row["response_ids"] == ids.tolist()
        right.append(len(row["response"]) % 2 == answer % 2)
    assert (found["format"], found["tasks"], found["extra"]) == (1, 10, {"n": 3})
    assert found["reward"] == found["pass_at"]["1"]
    assert (
        found["reward"]["low"] < found["reward"]["mean"] == fmean(right) < found["reward"]["high"]
    )


def test_pass_and_majority_follow_from_the_rewards(evaluate, eval_arguments):
    found = evaluate(*eval_arguments, *SAMPLED)
    right = [sum(task["rewards"]) for task in found["by_task"]]
    assert (list(found["pass_at"]), list(found["majority_at"])) == (["1", "2", "4"], ["2", "4"])
    assert found["pass_at"]["4"]["mean"] == fmean(count > 0 for count in right)
    assert found["majority_at"]["4"]["mean"] == fmean((c > 2) + (c == 2) / 2 for c in right)
    assert evaluate(*eval_arguments, *SAMPLED, "--passing", 2)["pass_at"]["4"]["mean"] == 0


def test_ungraded_responses_are_left_out_and_counted(evaluate, command, eval_arguments):
    found = evaluate(*eval_arguments, *SAMPLED, "reward=own.py:silent")
    assert (found["not_judged"], found["reward"]["tasks"]) == (12, 7)
    assert found["reward"]["mean"] == fmean(fmean(x["rewards"]) for x in found["by_task"][3:])
    out = command("eval", *eval_arguments, "reward=own.py:silent", "--limit", 2)[1]
    assert "2 not graded and left out" in out


def test_each_source_has_its_scores(evaluate, command, eval_arguments, tasks_file, tmp_path):
    rows = [{"question": f"{n}?", "answer": n, "data_source": "ab"[n % 2]} for n in range(4)]
    parts.write_jsonl(tmp_path / "more.jsonl", rows)
    both = f"data=[{{path: {tasks_file}, name: sums}}, {{path: more.jsonl, reward: exact}}]"
    sources = evaluate(*eval_arguments, both, "--limit", 6)["sources"]
    assert {name: x["tasks"] for name, x in sources.items()} == {"sums": 6, "more.jsonl": 4}
    assert sources["more.jsonl"]["reward"]["mean"] == 0 < sources["sums"]["reward"]["mean"]
    assert list(evaluate(*eval_arguments, "data=more.jsonl")["sources"]) == ["a", "b"]
    assert "\n  sums: 10 tasks" in command("eval", *eval_arguments, both)[1]


def test_two_models_are_compared_task_by_task(evaluate, command, eval_arguments, tiny_model):
    other = tiny_model("qwen2")
    found = evaluate(*eval_arguments, *SAMPLED, "--against", other)
    assert (
        found["against"]["by_task"]
        == evaluate(*eval_arguments, *SAMPLED, f"model={other}")["by_task"]
    )
    pairs = zip(found["by_task"], found["against"]["by_task"], strict=True)
    gaps = [fmean(a["rewards"]) - fmean(b["rewards"]) for a, b in pairs]
    assert found["difference"]["mean"] == pytest.approx(fmean(gaps))
    assert found["difference"]["better"] == sum(gap > 0 for gap in gaps) > 0
    out = command("eval", *eval_arguments, "--against", tiny_model())[1]
    assert "better on 0 of 10 tasks, worse on 0; p = 1" in out


@pytest.mark.parametrize(
    "settings",
    [
        {"data.val_fraction": 0.5},
        {"data.val_fraction": 0.5, "model.lora.rank": 2, "train.lr": 0.1},
        {"data.val_fraction": 0.5, "env.name": "tests.support.parts:Echo"},
    ],
    ids=["whole", "lora", "env"],
)
def test_a_run_and_its_checkpoints_score_as_they_did_in_training(evaluate, train, settings):
    each_step = {"train.eval_every": 1, "train.save_every": 1, "eval.temperature": 1}
    run = train({"train.lr": 0.01} | each_step | settings)
    first, last = (line["val/reward"] for line in run.metrics[1:])
    found = evaluate(run.dir, "--against", run.dir / "checkpoints/step-000001")
    assert first != last
    assert (found["reward"]["mean"], found["against"]["reward"]["mean"]) == (last, first)
    shutil.rmtree(run.model_dir)  # as while it is still going
    assert evaluate(run.dir)["reward"]["mean"] == last


@pytest.mark.parametrize("name", ["run", "ppo-lora", "shards"])
def test_format_1_checkpoints_reproduce_their_scores(evaluate, tmp_path, name):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    last = json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
    found = evaluate(f"{name}/checkpoints/step-000002", "grading.workers=0")
    assert found["reward"]["mean"] == pytest.approx(last["val/reward"])


def test_an_sft_run_needs_tasks(evaluate, command, tiny_model, tasks_file, tmp_path):
    parts.write_jsonl(tmp_path / "sft.jsonl", [{"prompt": "a", "response": "b"}] * 2)
    settings = ["algorithm=sft", "data=sft.jsonl", "train.steps=1", "run.dir=sft"]
    assert command("train", f"model={tiny_model()}", *settings)[0] == 0
    assert "Add data=FILE" in command("eval", "sft")[2]
    found = evaluate("sft", f"data={tasks_file}", "grading.workers=0")
    assert (found["tasks"], found["settings"]["rewards"]) == (10, ["math"])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["rollout.temperature=1"], "Set `eval.temperature`"),
        (["eval.samples_per_prompt=4"], "needs an `eval.temperature`"),
        (["train.steps=3"], "would do nothing in an evaluation"),
        (["model.name=null"], "There is no model"),
        (["data=gone.jsonl"], "there is no file at"),
        (["--against", "./gone"], "--against: there is no folder at"),
        (["--responses", "own.py"], "already exists"),
        (["--responses", "all.jsonl"], "should end in .parquet"),
        (["--passing", "nan"], "--passing should be a reward"),
    ],
)
def test_bad_arguments_are_refused_before_generation(command, eval_arguments, more, message):
    status, out, err = command("eval", *eval_arguments, *more)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert "Evaluating" not in err


def test_a_null_override_resets_a_section_of_the_source():
    assert load_eval_config("guess", {}).env.name == "guess"
    assert load_eval_config("guess", {"env": None, "data": "tasks.jsonl"}).env.name is None


def test_if_all_pass_so_does_the_majority(evaluate, eval_arguments):
    found = evaluate(*eval_arguments, *SAMPLED, "reward=own.py:always", "rollout.max_new_tokens=2")
    assert found["majority_at"]["2"]["mean"] == 1


def test_a_reward_replaces_those_of_a_runs_sources(evaluate, train, eval_arguments, tasks_file):
    sources = [{"path": tasks_file, "name": name, "reward": name} for name in ("exact", "gsm8k")]
    run = train({"data.val_fraction": 0.3, "train.steps": 1}, data=sources)
    assert evaluate(run.dir)["settings"]["rewards"] == ["exact", "gsm8k"]
    for more in ([], [f"data={tasks_file}"]):
        assert evaluate(run.dir, "reward=own.py:always", *more)["reward"]["mean"] == 1


def test_tasks_that_were_trained_on_are_pointed_out(command, train, tasks_file):
    run = train({"data.val_fraction": 0.3, "train.steps": 1})
    assert "warning" not in command("eval", run.dir)[2]
    assert (
        "7 of the 10 tasks are in the training" in command("eval", run.dir, f"data={tasks_file}")[2]
    )
    assert "That run has step-000001" in command("eval", run.dir / "checkpoints/step-000009")[2]
    tasks_file.write_text(tasks_file.read_text().replace("what", "how"))
    assert "has changed since" in command("eval", run.dir)[2]


def test_a_runs_chat_template_outlives_its_file(evaluate, command, train, tiny_model, tmp_path):
    template = tiny.TEMPLATE.replace("<s>", "<s>be brief.")
    (file := tmp_path / "chat.jinja").write_text(template)
    settings = {"data.val_fraction": 0.5, "model.lora.rank": 2, "eval.temperature": 1}
    run = train({"model.chat_template": file, "train.steps": 1, "train.lr": 0.1} | settings)
    file.unlink()
    found = evaluate(run.dir / "checkpoints/step-000001", "--against", tiny_model())
    scores = [found["against"]["reward"]["mean"], found["reward"]["mean"]]
    assert scores == [line["val/reward"] for line in run.metrics]
    assert command("export", run.dir, "exported")[0] == 0
    assert (tmp_path / "exported/chat_template.jinja").read_text() == template

    model = load_eval_config(str(run.dir), {}).model
    assert configure_baseline(model, "another/model").chat_template is None
    base = load_eval_config(str(run.dir), {"model": str(tiny_model())}).model
    assert load_tokenizer(base).chat_template == template


def test_the_initial_model_is_compared_at_the_runs_revision(train, tiny_model):
    run = train({"model.revision": "abc", "train.steps": 1})
    model = load_eval_config(str(run.dir), {}).model
    assert configure_baseline(model, str(tiny_model())).revision == "abc"
    assert configure_baseline(model, "another/model").revision is None
