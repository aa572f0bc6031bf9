import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import openai
import pytest

import burnish
from burnish.config.schema import Config, ModelConfig
from burnish.runs.tables import read_table, write_groups
from burnish.tools.report.images import embed_images
from burnish.tools.report.rollouts import TableReader
from burnish.tools.report.tasks import shorten_previews
from burnish.tools.report.tokens import decode_spans, find_tokenizer
from burnish.tools.report.verdict import describe_progress
from burnish.types import Group
from tests.support import outcome, parts, runs, stock, tiny
from tests.support.scripted import byte_tokenizer, play

FORMAT_1 = Path(__file__).parents[1] / "runs/format-1"


@pytest.fixture
def report(command):
    """Run `burnish report`, and return the page's data and the printed text."""

    def call(*arguments):
        status, out, err = command("report", *arguments)
        assert status == 0, err
        page = Path(out.rpartition("The report is in ")[2].strip()).read_text()
        return json.loads(re.search(r'"application/json">(.*?)</script>', page)[1]), out + err

    return call


def test_the_report_holds_metrics_and_tokens_and_leaves_the_run_unchanged(train, report):
    run = train()
    before = outcome.snapshot(run.dir)
    (shown,) = report(run.dir)[0]["runs"]
    assert outcome.snapshot(run.dir).keys() - before.keys() == {run.dir / "report.html"}
    steps, values, _ = shown["curves"]["entropy"]
    assert (steps, values) == ([1, 2], pytest.approx([x["entropy"] for x in run.metrics[1:]]))
    spent = sum(line["time/step"] for line in run.metrics[1:])
    assert sum(shown["seconds"].values()) == pytest.approx(spent)

    rows = [
        row for row in read_table(run.dir / "rollouts/step-000002.parquet") if row["group"] == 1
    ]
    rows.sort(key=lambda row: -row["reward"])
    responses = shown["tables"]["rollouts"][1]["groups"][1]["responses"]
    for row, response in zip(rows, responses, strict=True):
        assert response["sample"] == row["sample"]
        assert response["logprobs"] == pytest.approx(row["logprobs"], abs=0.0051)
    assert train({"train.steps": 3}).metrics[-1]["step"] == 3


def test_time_is_split_by_phase_and_the_sampler_is_summarized(report, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    (old,) = report(folder)[0]["runs"]
    assert {"sampling", "updating"} <= old["seconds"].keys()
    assert "waiting for environments" not in old["seconds"]
    assert old["sampler"] == old["background_seconds"] == {}

    waits = {"waiting for environments": 10, "waiting for grades": 2}
    runs.write_agent_metrics(folder)
    (shown,) = report(folder)[0]["runs"]
    assert shown["seconds"] == {"sampling": 8, **waits, "updating": 5}
    assert shown["background_seconds"] == {}
    assert shown["sampler"] == pytest.approx(
        {
            "batch_size": 9,
            "occupancy": 0.375,
            "prefix_hits": 0.8,
            "preemptions": 3,
            "cache_usage": 0.95,
        }
    )

    runs.write_agent_metrics(folder, {"time/rollout": 1, "time/learner_idle": 1})
    (lagged,) = report(folder)[0]["runs"]
    assert lagged["seconds"] == {"waiting for samples": 2, "updating": 5}
    assert lagged["background_seconds"] == waits


def test_a_model_in_an_unknown_home_folder_does_not_stop_the_search_for_a_tokenizer(tmp_path):
    model = ModelConfig(name="~no-such-user/models/x")
    assert find_tokenizer(tmp_path, model) is None
    saved = byte_tokenizer().backend_tokenizer
    (tmp_path / "model").mkdir()
    saved.save(str(tmp_path / "model/tokenizer.json"))
    assert find_tokenizer(tmp_path, model).get_vocab() == saved.get_vocab()


def test_the_tokens_of_one_character_form_one_span():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("a\u20acb")
    row = {"response_ids": ids, "logprobs": [-1, -1, -2, -3, 0], "response_mask": [1, 1, 1, 1, 0]}
    core = tokenizer.backend_tokenizer
    assert decode_spans(row | {"response": "a\u20acb"}, core) == [
        ("a", -1),
        ("\u20ac", -6),
        ("b", None),
    ]
    assert decode_spans(row | {"response": "another model's"}, core) == [("another model's", None)]


def test_a_run_can_be_reported_while_it_trains(train, report, small_run):
    """Report during the grading of step 2, with the lock held and a metrics line half written."""
    seen, folder = [], Path(small_run["run.dir"])

    def reward(response):
        if not seen and (folder / "rollouts").exists():
            whole = (folder / "metrics.jsonl").read_text()
            (folder / "metrics.jsonl").write_text(whole + '{"step": 2, "rew')
            seen.extend(report(folder)[0]["runs"])
            (folder / "metrics.jsonl").write_text(whole)
        return len(response)

    assert train(reward=reward).metrics[-1]["step"] == 2
    (table,) = seen[0]["tables"]["rollouts"]
    assert (seen[0]["step"], seen[0]["steps"]) == (1, 2)
    assert seen[0]["status"]["state"] == "running"
    assert table["groups"][0]["responses"][0]["logprobs"][0] < 0  # by the initial model's tokenizer


def test_a_long_run_makes_a_small_page(train, report):
    run = train()
    runs.lengthen(run.dir, steps=20_000, tables=2000)
    (shown,) = report(run.dir, "--step", 777)[0]["runs"]
    steps, values, _ = shown["curves"]["reward/mean"]
    assert (len(steps), steps[-1], values[-1]) == (313, 20_000, pytest.approx(0.6318, abs=1e-4))
    held = {table["step"]: table for table in shown["tables"]["rollouts"]}
    assert {1, 777, 2000} < held.keys()
    assert len(held[777]["groups"]) == 450
    assert (run.dir / "report.html").stat().st_size < 6e6


def test_images_fill_a_budget_and_are_only_the_runs_thumbnails(tmp_path):
    (folder := tmp_path / "images").mkdir()
    first, second, asked, not_jpeg, missing = (letter * 32 for letter in "abcde")
    for name in (first, second, asked, "../outside"):
        (folder / f"{name}.jpg").write_bytes(b"\xff\xd8\xff" * 1000)
    (folder / f"{not_jpeg}.jpg").write_text("text")

    def table(step, *images):
        groups = [{"number": n, "images": x, "responses": []} for n, x in enumerate(images)]
        return {"step": step, "groups": groups}

    tables = [table(1, ["../outside", not_jpeg, missing, first], [second]), table(2, [], [asked])]
    assert list(embed_images(folder, tables, [], 99_000)) == [first, second, asked]
    assert list(embed_images(folder, tables, [2], 9000)) == [asked, first]


def test_runs_with_the_same_folder_name_are_told_apart(train, report, tmp_path):
    first, second = (
        train({"run.dir": tmp_path / x / "run", "train.lr": lr}) for x, lr in ("a1", "b0")
    )
    data, _ = report(first.dir, second.dir, first.dir)
    assert [run["name"] for run in data["runs"]] == ["a/run", "b/run"]
    differing = [row for row in data["settings"] if row["differs"]]
    assert differing == [{"key": "train.lr", "values": ["1.0", "0.0"], "differs": True}]
    assert not (second.dir / "report.html").exists()


def test_an_old_run_is_not_called_killed_or_the_same_without_evidence(report, tmp_path):
    old = shutil.copytree(FORMAT_1 / "run", tmp_path / "old")
    shutil.rmtree(old / "model")
    data, printed = report(old, FORMAT_1.with_name("format-2") / "run")
    assert "old (not running), at step 2" in printed
    assert "code of reward.py:length" in data["uncompared"]
    assert not [row for row in data["settings"] if row["key"].startswith(("code", "contents"))]


def test_an_extended_run_is_not_finished_because_of_its_earlier_model(report, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    stored = json.loads((folder / "run.json").read_text())
    stored["settings"]["train"]["steps"] = 5
    (folder / "run.json").write_text(json.dumps(stored))
    assert "run (not running), at step 2 of 5" in report(folder)[1]


def test_stored_runs_and_a_damaged_table(report, tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "run/rollouts/step-000002.parquet").write_bytes(b"PAR1")
    data, printed = report("run", "ppo-lora", "shards", "--output", "all.html")
    assert [len(run["tables"]["rollouts"]) for run in data["runs"]] == [1, 2, 2]
    assert {run["status"]["state"] for run in data["runs"]} == {"finished"}
    assert "step-000002.parquet cannot be read, and is left out" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone"], "There is no run at"),
        (["run", "--step", "9"], "no responses of step 9"),
        (["run", "--output", "run/metrics.jsonl"], "ends in .html"),
        (["run", "--watch", "--output", "a.html"], "--output would do nothing"),
        (["run", "--port", "0"], "--port would do nothing"),
        (["shards"], "line 2 is damaged"),
    ],
)
def test_bad_arguments_are_refused(command, tmp_path, arguments, message):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "shards/metrics.jsonl").write_text('{"step": 0}\n{"step": 1, "loss": "low"}\n')
    status, out, err = command("report", *arguments)
    assert (status, out, message in err) == (2, "", True)


@pytest.mark.parametrize(
    ("before", "after", "opening"),
    [
        ([1] * 100 + [0] * 100, [1] * 116 + [0] * 84, "It is learning"),  # 16 better, none worse
        ([0] * 5, [1, 1, 1, 0, 0], "No clear change"),
    ],
    ids=["many", "few"],
)
def test_the_verdict_uses_a_paired_test(tmp_path, before, after, opening):
    records, files = [], {step: tmp_path / f"{step}.parquet" for step in (0, 1)}
    for step, scores in enumerate((before, after)):
        write_groups(
            files[step], [parts.make_group([parts.make_trajectory()], [x]) for x in scores]
        )
        records.append({"step": step, "val/reward": sum(scores) / len(scores)})
    assert describe_progress(records, files).startswith(opening)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("reward/mean", [1000.02, 1000.04], "went from 1000.02 to 1000.04."),
        ("reward/mean", [1000, 2000], "went from 1000 to 2000."),
        ("reward/mean", [0, 0], "stayed at 0."),
        ("val/reward", [1000.02, 1000.04], "went from 1000.02 to 1000.04 by"),
        ("val/reward", [0, 0, 0], "stayed at 0 until step 2."),
        ("val/reward", [0, 0.01, 0], "is back at 0 by step 2."),
    ],
)
def test_the_verdict_shows_small_differences_and_invents_none(name, values, expected):
    assert expected in describe_progress([{"step": n, name: x} for n, x in enumerate(values)], {})


def test_a_stopped_run_is_not_described_as_if_it_ran_now(train, report):
    folder = train({"rollout.max_new_tokens": 1, "train.steps": 3}).dir
    assert "At the last step: Most responses are truncated." in report(folder)[1]
    shutil.rmtree(folder / "model")
    (folder / "run_status.json").write_text('{"state": "running", "host": "node7"}')
    assert "(killed, or running on node7)" in report(folder)[1]


@pytest.mark.parametrize(
    ("before", "question", "after"),
    [
        ("", "Tom has $ apples and buys 2 more. How many apples does he have now?", "Be brief. "),
        ("Q: Is 1 odd? A: Yes. ", "Is this number prime? $", ""),
        ("", "Tom has $ apples and 2 pears. Find the total.", "Show each step of your work. "),
    ],
)
def test_a_preview_keeps_a_question_that_many_prompts_share(before, question, after):
    questions = [question.replace("$", str(n)) for n in range(9)]
    groups = [{"preview": f"{before * 20}{x} {after * 20}"} for x in questions]
    shorten_previews(groups)
    assert [group["preview"] for group in groups] == questions


def test_a_known_secret_is_in_no_table_and_no_text_of_the_page(train, report, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", secret := "k3jx9qw7lm2zp8rt5vb1")
    lookalike = "password=hunter2 sk-abcdefghij0123456789"

    class Leaky(burnish.Env):
        def step(self, response):
            return burnish.Step(f"bad key {secret}", len(response), metrics={secret: 1})

    rows = [{"question": f"use {secret}", "answer": f"{secret} {lookalike}"}] * 3
    settings = {"data": rows, "reward": [], "rollout.max_new_tokens": 60, "train.steps": 1}
    sent = []
    monkeypatch.setattr("burnish.launch.start.monitoring", lambda _: nullcontext([sent.append]))
    run = train(settings, env={"name": Leaky, "max_turns": 2, "max_tokens": 300})
    stored = stock.rollouts(run.dir, 1)
    assert secret not in str([stored, run.metrics, sent])
    assert "${SEARCH_API_KEY}" in str(sent)
    for row in stored:  # The ids would decode to the secret.
        assert set(row["prompt_ids"]) == set(row["response_ids"]) == {None}

    # A table that an earlier version wrote may hold the secret.
    ids = [tiny.VOCABULARY.index(x) for x in f"a{secret}b"]
    sampled = {"response": f"a{secret}b", "response_ids": ids, "reward": 999.0}
    sampled |= {"logprobs": [-1.0] * 22, "response_mask": [1] * 22}
    table = run.dir / "rollouts/step-000001.parquet"
    runs.rewrite(table, lambda row: {} if row["sample"] else sampled)

    groups = report(run.dir)[0]["runs"][0]["tables"]["rollouts"][0]["groups"]
    assert secret not in (run.dir / "report.html").read_text()
    assert "use ${SEARCH_API_KEY}" in groups[0]["prompt"]
    assert groups[0]["answer"] == f"${{SEARCH_API_KEY}} {lookalike}"
    best = groups[0]["responses"][0]
    assert (best["texts"], best["logprobs"]) == (["a", "${SEARCH_API_KEY}", "b"], [-1, -20, -1])
    shown = "".join(text for x in groups for each in x["responses"] for text in each["texts"])
    assert "bad key ${SEARCH_API_KEY}" in shown


def test_an_agents_prompt_that_quotes_a_credential_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", secret := "k3jx9qw7lm2zp8rt5vb1")

    def agent(base_url, api_key):
        create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        for text in ("one", secret, "three"):
            create(model="m", messages=[{"role": "user", "content": text}])
        return 1

    episodes = play(["x", "y", "z"], agent=agent)
    write_groups(file := tmp_path / "table.parquet", [Group(parts.make_task(), episodes)])
    reader = TableReader(Config(agent={"name": "a:b"}), byte_tokenizer().backend_tokenizer, {})
    (table,) = reader.read_tables({1: file}, [], 1000, is_evaluation=False)
    shown = "".join(table["groups"][0]["responses"][0]["texts"])
    assert re.search(r"one.*x.*quotes a credential.*y.*three.*z", shown)
    assert secret not in str([table, read_table(file)])
