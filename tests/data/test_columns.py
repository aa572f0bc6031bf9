"""Detecting the prompt and answer columns, and filling prompt templates."""

import json

import pytest

from burnish import UserError
from tests.support import parts, shared, stock
from tests.support.tasks import load, pairs

USER = {"role": "user", "content": "q"}
SYSTEM = {"role": "system", "content": "s"}
REPLY = {"role": "assistant", "content": "a"}


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **settings: pairs(
        parts.write_jsonl(tmp_path / "a.jsonl", rows), **settings
    )


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({" Problem": "q", "SOLUTION": 0}, "q", 0),
        ({"problem": "q", "solution": "long", "Final Answer": "1"}, "q", "1"),
        ({"prompt": None, "question": 2024, "answer": ""}, "2024", None),
        ({"question": "q", "answer": "9 * 2 = 18\n#### 1,800"}, "q", "1,800"),
        ({"question": "q", "answer": "x\n#### Notes"}, "q", "x\n#### Notes"),
        ({"messages": [SYSTEM, USER | {"name": None}], "answer": "1"}, [SYSTEM, USER], "1"),
        ({"messages": [USER, REPLY]}, [USER], "a"),
        ({"prompt": json.dumps([USER])}, [USER], None),
        ({"prompt": str([USER])}, [USER], None),
        (
            {"prompt": '{"role": "admin", "content": "q"}'},
            '{"role": "admin", "content": "q"}',
            None,
        ),
        ({"prompt": '[{"a": 1}] is a list'}, '[{"a": 1}] is a list', None),
        ({"prompt": [USER | {"content": [{"type": "text", "text": "q"}]}]}, [USER], None),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            [USER],
            "a",
        ),
        (
            {"prompt": [USER], "reward_model": {"ground_truth": "07"}, "extra_info": None},
            [USER],
            "07",
        ),
        ({"prompt": "q", "reward_model": '{"ground_truth": "07"}'}, "q", "07"),
        ({"prompt": "q", "reward_model": None, "answer": 1}, "q", 1),
    ],
)
def test_common_row_formats_are_detected(read, row, prompt, answer):
    assert read(row) == [(prompt, answer)]


def test_a_column_counts_however_late_its_first_value_comes(read):
    rows = [{"question": "q", "solution": "long"}] * 300 + [{"question": "q", "answer": 1}]
    assert read(*rows)[299:] == [("q", None), ("q", 1)]


def test_gsm8k_as_it_is_published():
    tasks = load(shared.path("gsm8k/test.jsonl"))
    worked = [row["answer"] for row in shared.rows("gsm8k/test.jsonl")]
    assert [task.answer for task in tasks] == [text.split("#### ")[1] for text in worked]
    assert [task.columns["answer"] for task in tasks] == worked


def test_columns_can_be_named_and_a_missing_one_is_none(read, tmp_path):
    rows = [{"text": "q", "info": {"gold": 1}, "level": 3}, {"text": "r"}]
    assert read(*rows, prompt_key="Text", answer_key="info.gold") == [("q", 1), ("r", None)]
    assert load(tmp_path / "a.jsonl", prompt_key="text")[1].columns["level"] is None
    with pytest.raises(UserError, match="`data.answer_key`.*no column `levle`.*`level`"):
        read(*rows, prompt_key="text", answer_key="levle")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"other": 1}, "line 2: `prompt` is empty"),
        ({"prompt": " "}, "line 2: `prompt` is empty"),
        ({"prompt": [USER | {"content": ""}]}, "is empty"),
        ({"prompt": True}, "should be text, or a list of messages"),
        ({"prompt": [{"role": "user"}]}, "should be text, or a list of messages"),
        ({"prompt": [USER | {"content": [{"type": "image"}]}]}, "0 images for 1"),
        ({"prompt": str([USER])[:-1]}, "`prompt` is not valid JSON"),
        ({"prompt": [USER, REPLY], "answer": 1}, "ends with the assistant's turn"),
        ({"Answer": 1, "ANSWER": 2, "prompt": "q"}, "columns `Answer` and `ANSWER`"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(UserError, match=message):
        read({"prompt": "fine"}, row)


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"{prompt} Use \boxed{}, as \boxed{answer}.", r"{n}? Use \boxed{}, as \boxed{answer}."),
        (r'{question} \boxed{{}} {{n}} {"a": 1} x^{n}', r'{n}? \boxed{} {n} {"a": 1} x^{n}'),
        ("{N}: {choices:letters}", "3: A. x\nB. y"),
    ],
)
def test_a_template_fills_in_columns_and_leaves_latex(read, template, prompt):
    row = {"question": "{n}?", "answer": 1, "n": 3, "choices": ["x", "y"]}
    assert read(row, prompt_template=template) == [(prompt, 1)]


def test_a_template_rewrites_the_last_message(read):
    ((prompt, _),) = read({"prompt": [SYSTEM, USER]}, prompt_template="{prompt}!")
    assert prompt == [SYSTEM, USER | {"content": "q!"}]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{qestion}", "no column `qestion`.*`question`"),
        ("{question} {answer}", "would show the model the answer"),
        ("Solve it.", "should hold"),
        ("{hint}", "line 1: `hint` is empty"),
    ],
)
def test_a_bad_template(read, template, message):
    with pytest.raises(UserError, match=message):
        read({"question": "q", "answer": 1, "hint": None}, prompt_template=template)


def test_assistant_turns_in_a_prompt_are_not_trained(train, tmp_path):
    turns = [{"role": role, "content": "abc"} for role in ("user", "assistant", "user")]
    data = parts.write_jsonl(tmp_path / "chat.jsonl", [{"messages": turns}])
    run = train({"rollout.max_new_tokens": 4}, data=data)
    rows = stock.rollouts(run.dir, 1)
    assert {sum(row["response_mask"]) for row in rows if row["finish"] == "length"} == {4}
    assert json.loads(rows[0]["prompt"]) == turns
    assert run.metrics[1]["tokens/generated"] == sum(len(row["response_ids"]) for row in rows)
