import json
import subprocess
import sys

import pytest

from tests.support import parts

GRADED = [
    {"response": "So \\boxed{7}\x1b[2J", "answer": "7"},
    {"response": "8", "answer": 7},
    {"response": "", "answer": 7},
    {"response": "\\boxed{7}", "answer": 7, "prompt": "<think>\n"},
    {"response": "7", "answer": 7, "finish": "length"},
]


def objects(out):
    return [json.loads(line) for line in out.splitlines()]


def test_data_prints_every_row_as_messages(command, tmp_path):
    rows = "".join(f'{{"Question": "q{n}", "answer": 2.50}}\n' for n in range(30))
    (tmp_path / "a.jsonl").write_text(rows)
    status, out, _ = command("data", "a.jsonl", "data.system_prompt=s", "--jsonl")
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "q0"}]
    assert (status, len(objects(out))) == (0, 30)
    assert out.startswith(f'{{"prompt": {json.dumps(messages)}, "answer": 2.50}}\n')


def test_data_shows_columns_prompts_and_lengths(command, tmp_path, tiny_model):
    (tmp_path / "a.csv").write_text("Problem;Solution\nab;1\nabcd;2\nabcdef;\n")
    status, out, _ = command("data", "a.csv")
    assert status == 0
    assert "3 training tasks, prompts in `Problem`, answers in `Solution`" in out
    assert "Some rows have no answer, such as a.csv, line 4" in out
    assert "Prompt characters: min 2, median 4" in out
    settings = [f"model={tiny_model()}", "data.max_prompt_tokens=8"]
    status, out, err = command("data", "a.csv", *settings)
    assert "Prompt tokens: min 6, median 8, mean 8.0, 95th percentile 10, max 10." in out
    assert "--- a.csv, line 2\n<s><user>ab</s><assistant>\n--- answer: '1'" in out
    assert "--- a.csv, line 4 (dropped)" in out
    assert "1 of 3 training prompts are over" in err
    assert len(objects(command("data", "a.csv", *settings, "--jsonl")[1])) == 2


@pytest.mark.parametrize(
    ("algorithm", "shown"),
    [
        ("grpo", "--- answer: 'elm' (choice B)"),
        ("sft", "--- response\nassistant: elm"),
        ("dpo", "--- chosen\nassistant: a\n--- rejected\nassistant: b"),
    ],
)
def test_data_shows_what_each_algorithm_learns_from(command, tmp_path, algorithm, shown):
    row = {
        "prompt": "q",
        "choices": ["fir", "elm"],
        "answer": "elm",
        "chosen": "a",
        "rejected": "b",
    }
    parts.write_jsonl(tmp_path / "a.jsonl", [row | {"system": "s"}])
    settings = [f"algorithm={algorithm}", "data.hidden_columns=[system]"]
    assert f"line 1\nuser: q\n\nA. fir\nB. elm\n{shown}" in command("data", "a.jsonl", *settings)[1]


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ([], ["Only the reward sees: `solution`.", "Nothing uses: `Level`, `tests`, `seed`."]),
        (
            ["reward=code"],
            ["Only the reward sees: `solution`, `tests`.", "Nothing uses: `Level`, `seed`."],
        ),
        (
            ["reward=verl", "reward.column=Level"],
            ["Only the reward sees: `solution`, `Level`, `tests`.", "Nothing uses: `seed`."],
        ),
        (
            ["reward=r.py:f"],
            ["Only the reward sees: `Level`.", "Nothing uses: `solution`, `tests`, `seed`."],
        ),
        (["reward=r.py:trl"], ["Only the reward sees: `solution`, `Level`, `tests`, `seed`."]),
        (
            ["reward=r.py:verl"],
            ["Only the reward sees: `solution`.", "Nothing uses: `Level`, `tests`, `seed`."],
        ),
        (
            ["env=r.py:Game"],
            ["The environment sees: `seed`.", "Nothing uses: `solution`, `Level`, `tests`."],
        ),
    ],
)
def test_data_lists_what_sees_each_column(command, tmp_path, settings, lines):
    row = {"problem": "q", "options": ["a", "b"], "system": "s", "solution": "A", "Level": 1}
    parts.write_jsonl(tmp_path / "a.jsonl", [row | {"tests": "assert 1", "seed": 0}])
    (tmp_path / "r.py").write_text(
        "def f(response, level): ...\ndef trl(completions, **columns): ...\n"
        "def verl(solution_str, ground_truth, **more): ...\n"
        "class Game:\n    def reset(self, seed): ..."
    )
    _, out, _ = command("data", "a.jsonl", *settings)
    assert "\n".join(["The model sees: `problem`, `options`, `system`.", *lines, "Prompt"]) in out
    assert "system: s\nuser: q\n\nA. a\n" in out


def test_grade(command, tmp_path):
    parts.write_jsonl(tmp_path / "a.jsonl", GRADED)
    status, out, _ = command("grade", "a.jsonl", "--jsonl")
    assert (status, objects(out)) == (0, [{"reward": r} for r in (1, 0, 0, 0, 0)])
    status, out, _ = command("grade", "a.jsonl", "reward=regex", "reward.pattern=[78]+$")
    assert "5 responses: 2 rewarded, 3 not rewarded, 0 not graded.\nMean reward: 0.4" in out
    assert "\x1b" not in out
    parts.write_jsonl(tmp_path / "one.jsonl", GRADED[:1])
    (tmp_path / "s.yaml").write_text("reward: [math, {name: math, weight: 0.5}]")
    out = command("grade", "one.jsonl", "s.yaml", "grading.workers=0")[1]
    assert "1 response: 1 rewarded, 0 not rewarded, 0 not graded.\nMean reward: 1.5" in out
    (tmp_path / "s.yaml").write_text("data: {train: [{path: a.jsonl, reward: exact}]}")
    assert "have their own rewards" in command("grade", "one.jsonl", "s.yaml")[2]
    parts.write_jsonl(tmp_path / "asked.jsonl", [{"prompt": "?"}])
    assert command("data", "asked.jsonl", "s.yaml")[0] == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_grade_keeps_failures_apart_and_a_rewards_prints_out_of_the_results(
    command, tmp_path, workers
):
    (tmp_path / "a.csv").write_text("Title\nsaid,level\n2,1\n0,1\n")
    (tmp_path / "r.py").write_text(
        "print('loading')\ndef f(response):\n    print('x')\n    return 1 / int(response)"
    )
    arguments = [
        "grade",
        "a.csv",
        "reward=r.py:f",
        f"grading.workers={workers}",
        "--response",
        "said",
    ]
    status, out, _ = command(*arguments, "--jsonl")
    assert (status, [row["reward"] for row in objects(out)]) == (0, [0.5, None])
    assert "a.csv, line 4" in objects(out)[1]["error"]
    status, _, err = command(*arguments, "grading.max_error_rate=0")
    assert status == 2
    assert 'r.py", line 4, in f' in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["grade", "tasks.jsonl"],
            "no column `response`. Give --response one of: question, answer",
        ),
        (["data", "tasks.jsonl", "data.max_prompt_tokens=5"], "needs a tokenizer"),
        (["data", "gone.csv"], "there is no file at"),
        (
            ["grade", "tasks.jsonl", "reward=[math, exact]", "reward.weight=2"],
            "only with a single reward",
        ),
    ],
)
def test_bad_arguments_are_refused(command, tasks_file, arguments, message):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("name", ["data", "grade"])
def test_data_and_grade_do_not_import_torch(tmp_path, name):
    file = parts.write_jsonl(tmp_path / "a.jsonl", [GRADED[0] | {"prompt": "p"}])
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "burnish",
        name,
        file,
        "grading.workers=0",
    ]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, " torch" in done.stderr) == (0, False)


def test_nothing_is_shown_as_held_out_where_no_reward_could_score_it(command):
    distilling = ["algorithm=distill", "algorithm.teacher=other"]
    status, out, _ = command("data", "builtin:arithmetic-train", *distilling)
    assert (status, "200 training tasks" in out, "held-out" in out) == (0, True, False)
