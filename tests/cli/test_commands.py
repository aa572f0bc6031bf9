import subprocess
import sys

import pytest
import yaml

from tests.support import child, parts


def test_config_prints_only_yaml(command):
    status, out, err = command("config", "quickstart", "train.lr=1e-6", "data=a/b=c.jsonl")
    printed = yaml.safe_load(out)
    assert (status, err) == (0, "")
    assert (printed["train"]["lr"], printed["data"]["train"]) == (1e-6, "a/b=c.jsonl")
    assert printed["run"]["dir"] == "runs/quickstart"


def test_results_go_to_standard_output_and_progress_to_standard_error(command, small_run, tmp_path):
    val = parts.write_jsonl(
        tmp_path / "val.jsonl", [{"prompt": "[red]a\x1b[2J :smile:", "answer": 4}]
    )
    status, out, err = command("train", *child.arguments(small_run | {"data.val": val}))
    assert status == 0
    assert out.startswith("[red]a\\x1b[2J :smile: (answer: 4)\n  before (reward ")
    assert "\n  after  (reward " in out
    assert "Held-out score: " in out
    assert f"The model is in {small_run['run.dir']}/model" in out
    steps = [line for line in err.splitlines() if line.startswith("step ")]
    assert [line.split()[1] for line in steps] == ["0/2", "1/2", "2/2"]
    assert all(word in steps[-1] for word in ("reward", "held-out", "tokens/s", "left"))
    assert not set("\x1b\r") & set(out + err)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.stpes": 1}, "Did you mean `train.steps`?"),
        ({"train.lr": "fast"}, "`train.lr` is 'fast'"),
        ({"data": "gone.jsonl"}, "`data.train`: there is no file at"),
        ({"data": None}, "There is no data"),
        ({"model": "./gone"}, "`model.name`: there is no folder at"),
        ({"model": None}, "There is no model"),
        ({"reward": "gone.py:f"}, "`reward`: there is no file at"),
        ({"data.max_prompt_tokens": 3}, "10 of 10 training prompts are over the limit of 3 tokens"),
        ({"data.max_prompt_tokens": 20, "data.overlong": "error"}, "tasks.jsonl, line 3 with 24"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line(command, small_run, changes, message):
    status, out, err = command("train", *child.arguments(small_run | changes))
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("error: ")
    assert message in err.splitlines()[-1]
    assert command("train", *child.arguments(small_run))[0] == 0


@pytest.mark.parametrize(
    "arguments", [["--help"], ["config", "quickstart"], ["train", "model=m", "data=gone"]]
)
def test_quick_answers_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "burnish", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "burnish.tools.cli.main" in imports
    assert "torch" not in imports
