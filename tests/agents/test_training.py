"""Whole runs with an agent, against stock `transformers`."""

import json
import sys

import pytest
import torch

from burnish import UserError
from burnish.tools.doctor import checks
from tests.rollout.test_turns import ONE_SGD_STEP, assert_stock_gradient
from tests.support import parts, stock
from tests.support.forking_agent import BRANCHES, SETTINGS

PROGRAM = """
import os, urllib.request as http
body = b'{"model": "m", "input": "Hi"}'
headers = {"x-api-key": os.environ["OPENAI_API_KEY"]}
http.urlopen(http.Request(os.environ["OPENAI_BASE_URL"] + "/responses", body, headers))
"""


def test_an_agent_that_trims_forks_and_summarizes_has_the_stock_gradient(train, tiny_model, capfd):
    run = train(SETTINGS | ONE_SGD_STEP)
    rows = assert_stock_gradient(tiny_model(), run)
    assert len(rows) == 12 * BRANCHES
    assert run.metrics[1]["response/turns"] == 7
    assert len({tuple(row["response_ids"]) for row in rows}) > 40  # `temperature=0` is ignored.
    assert capfd.readouterr().err.count("are ignored") == 1


def test_a_resumed_run_samples_the_same_replies(train, tmp_path):
    settings = SETTINGS | {"rollout.prompts_per_step": 1}
    whole = train(settings | {"train.steps": 2, "run.dir": tmp_path / "whole"})
    train(settings | {"train.steps": 1})
    resumed = train(settings | {"train.steps": 2})
    assert torch.equal(stock.weights(resumed.model_dir), stock.weights(whole.model_dir))


def test_a_finished_run_is_refused_after_its_program_has_changed(train, tmp_path):
    script, log = tmp_path / "agent.py", tmp_path / "log.txt"
    script.write_text(PROGRAM)
    log.write_text("")
    command = [sys.executable, "-S", str(script), str(log)]
    settings = {"agent.command": command, "train.steps": 1, "rollout.prompts_per_step": 1}
    train(settings)
    log.write_text("An output is not code.")
    train(settings)
    script.write_text(PROGRAM.replace("Hi", "Hello"))
    with pytest.raises(UserError, match="code of `.*agent.py`.* has changed"):
        train(settings)


@pytest.mark.agents
def test_eval_and_doctor_run_the_agent(command, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "check_packages", list)  # It is slow, and reads no config.
    rows = [{"prompt": f"say {n}"} for n in range(2)]
    data = parts.write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = [f"model={tiny_model()}", f"data={data}", f"agent={SETTINGS['agent']}"]
    settings += ["rollout.max_new_tokens=4"]
    status, out, err = command("eval", *settings, "--json")
    assert not status, err
    assert (status, json.loads(out)["settings"]["agent"]) == (0, SETTINGS["agent"])
    status, out, _ = command("doctor", *settings, f"run.dir={tmp_path}/run")
    assert (status, "In a small step" in out) == (0, True)
