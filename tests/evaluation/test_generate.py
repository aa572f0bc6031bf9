import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.chat.chat_format import ChatFormat
from burnish.config.load import load_config
from burnish.data.row_formats import SftFormat
from burnish.data.splits import load_splits
from burnish.tools.generation import generate
from burnish.tools.generation.journal import Journal
from burnish.training.offline_responses import tokenize_replies
from burnish.types import Group
from tests.support import parts, scripted

REWARD = ["reward=tests.support.parts:hash_reward", "grading.workers=0"]


def read(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def run(command, tiny_model, tasks_file):
    def call(output, *more):
        settings = [f"model={tiny_model()}", f"data={tasks_file}", "rollout.max_new_tokens=24"]
        return command("generate", *settings, "--output", output, *more)

    return call


def test_greedy_responses_need_no_reward_and_match_transformers(run, tiny_model, tasks_file):
    parts.write_jsonl(tasks_file, prompts := [{"prompt": f"say {n}"} for n in range(21)])
    assert run("out.jsonl", "rollout.temperature=0", "--keep-unfinished")[0] == 0
    rows = read("out.jsonl")
    assert [row["row"] for row in rows] == prompts  # None is held out.
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    *prompt, reply = rows[-1]["messages"]
    ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    expected = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=24)[
        0, len(ids) :
    ]
    assert reply["content"] == tokenizer.decode(expected[:-1])
    assert rows[-1]["reward"] is None

    status, _, errors = run("out.jsonl")
    assert (status, read("out.jsonl")) == (2, rows)
    assert "already exists" in errors
    assert not [*Path().glob("*partial*")]


def test_a_credential_is_replaced_with_a_warning(run, tasks_file, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", secret := "k3jx9qw7lm2zp8rt5vb1")
    parts.write_jsonl(tasks_file, [{"prompt": f"use {secret}"}, {"prompt": "say 1"}])
    errors = run("out.jsonl", "--keep-unfinished")[2]
    assert [row["row"]["prompt"] for row in read("out.jsonl")] == ["use ${SEARCH_API_KEY}", "say 1"]
    assert "In the output, 1 of the tasks quoted a credential" in errors


def test_a_stopped_job_resumes_and_its_responses_can_be_selected_again(run, monkeypatch):
    several = [*REWARD, "rollout.samples_per_prompt=8"]
    assert run("all.jsonl", *several, "--keep-unfinished")[0] == 0
    summary = run("finished.jsonl", *several)[1]
    added, add = [], Journal.add

    def add_and_stop(self, task, *rest):
        add(self, task, *rest)
        added.append(task)
        if len(added) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", add_and_stop)
    assert run("best.jsonl", *several, "--best")[0] == 130
    with Path("best.jsonl.partial").open("a") as file:
        file.write('{"task": 9, "fai')
    assert "another `run.seed`" in run("best.jsonl", *several, "run.seed=1")[2]
    assert "None of the 80" in run("best.jsonl", *several, "--correct", "--passing", 99)[2]
    assert run("best.jsonl", *several, "--best")[0] == 0
    assert sorted(added) == list(range(10))

    every = read("all.jsonl")
    groups = [[x for x in every[n : n + 8] if x["finish"] == "stop"] for n in range(0, 80, 8)]
    assert 10 < sum(map(len, groups)) < 80
    assert read("finished.jsonl") == [row for group in groups for row in group]
    assert f"{80 - sum(map(len, groups))} were cut off" in summary
    assert read("best.jsonl") == [max(g, key=lambda x: x["reward"]) for g in groups if g]


def test_sft_trains_on_exactly_the_sampled_reasoning_and_tool_calls(tmp_path):
    call = '<tool_call>{"name": "calculator", "arguments": {"expression": "6*7"}}</tool_call>'
    script = [f"<think>\nMultiply.\n</think>\n\n{call}", "<think>\nDone.\n</think>\n\n42"]
    shots = [("user", "1*1?"), ("assistant", "1"), ("user", "6*7?")]
    task = parts.make_task([{"role": role, "content": text} for role, text in shots], "42")
    settings = {"env.tools": "calculator"}
    episodes = scripted.play(script, task=task, **settings)
    spec = generate.load_episode_spec(load_config(None, settings), {})
    rows = generate._make_rows(Group(task, episodes), [x.schema for x in spec.tools.values()])
    assert rows[0]["messages"][3]["tool_calls"][0]["function"]["arguments"] == {"expression": "6*7"}

    data = load_config(None, {"data": parts.write_jsonl(tmp_path / "sft.jsonl", rows)}).data
    (source,) = load_splits(data, row_format=SftFormat).train
    chat = ChatFormat(scripted.byte_tokenizer(), None, None, {}, offline=True)
    (trained,) = tokenize_replies(chat, source[0])
    assert [(t.prompt_ids, t.response_ids, t.observed) for t in trained] == [
        (t.prompt_ids, t.response_ids, t.observed) for t in episodes[0].trajectories
    ]
