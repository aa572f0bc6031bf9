"""Published dataset layouts are read with no settings, and mean the same in every file format."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from burnish import UserError
from burnish.config.load import load_config
from burnish.config.schema import DataConfig
from burnish.data.row_formats import row_format_for
from burnish.data.splits import fingerprint, load_splits
from burnish.launch.inputs import check_choice_answers, load_inputs, load_tasks
from burnish.types import Task
from tests.support import parts
from tests.support.grading import attempt, grade_all, make_reward, score

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CHOICES = "Which?\n\nA. fir\nB. elm"
MMLU = {"question": "Which?", "subject": "trees", "choices": ["fir", "elm"], "answer": 1}
ARC = {
    "question": "Which?",
    "choices": {"text": ["fir", "elm"], "label": ["1", "2"]},
    "answerKey": "2",
}
MMLU_PRO = {"question": "Which?", "options": ["fir", "elm"], "answer": "B", "answer_index": 1}
AQUA = {"question": "Which?", "options": ["A)fir", "B)elm"], "rationale": "So.", "correct": "B"}
ALPACA = {"instruction": "Add 5.", "input": "5", "output": "10", "text": "Add 5. 10"}
MBPP = {"task_id": 1, "text": "Write f.", "code": "f = abs", "test_list": ["assert f(-1) == 1"]}
MBPP_PROMPT = "Write f.\n\nYour code should pass these tests:\nassert f(-1) == 1"
STORY = "Ann has two apples."
HH = "\n\nHuman: a\n\nAssistant: b\n\nAssistant: c\n\nHuman: d\n\nAssistant:"
HH_PAIR = {"chosen": f"{HH} e\n\nHuman: f", "rejected": f"{HH} "}


def user(content):
    return {"role": "user", "content": content}


def reply(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


HH_PROMPT = [user("a"), reply("b\n\nc"), user("d")]


def load(path, algorithm="grpo", **settings):
    config = DataConfig(train=path, val_fraction=0, **settings)
    return list(load_splits(config, row_format=row_format_for(algorithm)).train[0])


@pytest.fixture
def read(tmp_path):
    return lambda rows, *arguments, **settings: load(
        parts.write_jsonl(tmp_path / "a.jsonl", rows), *arguments, **settings
    )


@pytest.mark.parametrize(
    ("algorithm", "row", "prompt", "answer"),
    [
        ("grpo", MMLU, CHOICES, 1),
        ("grpo", ARC, CHOICES, "2"),
        ("grpo", MMLU_PRO, CHOICES, "B"),
        ("grpo", AQUA, CHOICES, "B"),
        ("grpo", MMLU | {"choices": {"B": "elm", "A": "fir", "C": None}}, CHOICES, 1),
        ("grpo", MMLU | {"question": "Which? (a) fir (b) elm"}, "Which? (a) fir (b) elm", 1),
        ("grpo", MMLU | {"question": "fir or elm?"}, "fir or elm?\n\nA. fir\nB. elm", 1),
        ("grpo", {"prompt": "q", "options": {"seed": 1}, "input": "hidden"}, "q", None),
        ("grpo", {"prompt": "q", "choices": [{"message": reply("a")}]}, "q", None),
        *[("sft", row, CHOICES, [[reply("B")]]) for row in (MMLU_PRO, AQUA)],
        ("sft", MMLU | {"answer": 0.0}, CHOICES, [[reply("A")]]),
        ("sft", MMLU | {"answer": "elm"}, CHOICES, [[reply("elm")]]),
        (
            "sft",
            MMLU | {"choices": {"F": "fir", "G": "elm"}, "answer": "G"},
            CHOICES,
            [[reply("B")]],
        ),
        ("grpo", MMLU | {"choices": "a ) fir , b ) elm"}, CHOICES, 1),
        (
            "grpo",
            MMLU | {"choices": [{"key": "A", "value": "fir"}, {"key": "B", "value": "elm"}]},
            CHOICES,
            1,
        ),
        ("grpo", MMLU | {"article": "Trees."}, f"Trees.\n{CHOICES}", 1),
        (
            "grpo",
            {"question": "30 - 20 * 10?", "choices": [1, 2]},
            "30 - 20 * 10?\n\nA. 1\nB. 2",
            None,
        ),
        ("grpo", MMLU | {"question": "- fir\n- elm"}, "- fir\n- elm\n\nA. fir\nB. elm", 1),
        ("grpo", ALPACA, "Add 5.\n\n5", "10"),
        ("grpo", ALPACA | {"instruction": ""}, "5", "10"),
        (
            "sft",
            {"prompt": "q", "completion": json.dumps(reply("a"))},
            "q",
            [[reply(json.dumps(reply("a")))]],
        ),
        *[
            (
                "dpo",
                {
                    "prompt": own,
                    "chosen": [user("q"), reply("a")],
                    "rejected": [user("q"), reply("b")],
                },
                own,
                [[reply("a")], [reply("b")]],
            )
            for own in ([system("s"), user("q")], [user("p"), reply("o"), user("q")])
        ],
        ("sft", MMLU | {"answer": 2}, CHOICES, [[reply("B")]]),
        ("grpo", ALPACA | {"input": "7"}, "Add 5.\n\n7", "10"),
        ("sft", ALPACA | {"input": ""}, "Add 5.", [[reply("10")]]),
        (
            "sft",
            ALPACA | {"input": "7", "history": [["a", "b"]]},
            [user("a"), reply("b"), user("Add 5.\n\n7")],
            [[reply("10")]],
        ),
        ("grpo", {"Body": "Ann has 2", "Question": "Sum?", "Answer": 2.0}, "Ann has 2\nSum?", 2),
        ("grpo", {"body": STORY, "question": f"{STORY} Sum?"}, f"{STORY} Sum?", None),
        ("grpo", MBPP, MBPP_PROMPT, None),
        ("grpo", MBPP | {"text": None, "prompt": "Write f."}, MBPP_PROMPT, None),
        ("sft", MBPP, MBPP_PROMPT, [[reply("f = abs")]]),
        ("grpo", {"prompt": "Write f.", "test_list": ["assert hidden"]}, "Write f.", None),
        ("dpo", HH_PAIR, HH_PROMPT, [[reply("e\n\nHuman: f")], [reply()]]),
        ("grpo", HH_PAIR, HH_PROMPT, "e\n\nHuman: f"),
        ("sft", HH_PAIR, HH_PROMPT[:1], [[*HH_PROMPT[1:], reply("e\n\nHuman: f")]]),
        ("sft", {"prompt": "q", "messages": [user("q"), reply("a")]}, [user("q")], [[reply("a")]]),
        ("sft", {"prompt": "q", "chosen": "a", "rejected": "b"}, "q", [[reply("a")]]),
        ("grpo", {"messages": [user("q"), reply(None, tool_calls=[CALL])]}, [user("q")], [CALL]),
        (
            "sft",
            {"prompt": "q", "completion": [reply(None, tool_calls=[CALL])]},
            "q",
            [[reply(tool_calls=[CALL])]],
        ),
        (
            "reward_model",
            {
                "conversations": [{"from": "human", "value": "q"}],
                "chosen": {"from": "function_call", "value": json.dumps(CALL["function"])},
                "rejected": str({"from": "gpt", "value": "b"}),
            },
            [user("q")],
            [[reply(tool_calls=[CALL])], [reply("b")]],
        ),
    ],
)
def test_a_published_layout_is_read(read, algorithm, row, prompt, answer):
    (task,) = read([row], algorithm)
    assert (task.prompt, task.answer) == (prompt, answer)


@pytest.mark.parametrize(
    "column",
    [
        {"system": ["x+y=1", "x-y=0"]},
        {"functions": "\\frac{1}{x}"},
        {"functions": [{"name": "add", "code": "def add(a, b): ..."}]},
        {"tools": {"hammer": 1}},
        {"choices": ["Oslo"]},
        {"options": {"x": 3, "y": 4}},
        {"body": "Oslo"},
        {"context": "Oslo is a port."},
        {"input": "Norway"},
        {"A": "Oslo", "B": "Bergen"},
    ],
)
def test_a_column_that_fits_no_layout_is_left_out_with_a_warning(read, caplog, column):
    row = {"question": "q", "answer": "Oslo"} | column
    read([row], hidden_columns=list(column))
    assert not caplog.text
    (task,) = read([row])
    assert (task.prompt, task.system, task.tools) == ("q", None, ())
    assert f"the model does not see `{next(iter(column))}`" in caplog.text


def test_hidden_columns_reach_only_the_reward(read, caplog):
    row = MMLU | {"system": "linux", "tools": [TOOL]}
    (task,) = read([row], hidden_columns=["System", "tools", "choices", "tols"])
    assert (task.prompt, task.system, task.tools, task.columns) == ("Which?", None, (), row)
    assert "has no column `tols`" in caplog.text
    with pytest.raises(UserError, match="`data.hidden_columns` lists `question`"):
        read([row], hidden_columns="question")


def test_a_configured_system_prompt_is_not_replaced(read, caplog):
    assert read([{"prompt": "q", "system": "linux"}], system_prompt="s")[0].system is None
    assert "does not see `system`, because `data.system_prompt` is set" in caplog.text


@pytest.mark.parametrize(("filled", "empty"), [("[1]", "[]"), ([1], []), ('{"a": 1}', "{}")])
def test_an_empty_list_is_an_input_unless_it_is_a_placeholder(read, filled, empty):
    rows = [ALPACA | {"input": value} for value in (filled, empty)]
    assert read(rows)[1].prompt == f"Add 5.\n\n{empty}"
    assert read(rows[1:])[0].prompt == "Add 5."


@pytest.mark.parametrize(
    "text",
    [
        '[{"from": "NYC", "to": "LA"}]',
        '[{"from": "alice", "value": "5"}]',
        '[{"content": "Buy milk", "done": false}]',
        '[{"role": "engineer", "name": "Ada"}]',
    ],
)
def test_json_that_holds_no_messages_stays_text(read, text):
    (task,) = read([{"prompt": text, "completion": text}], "sft")
    assert (task.prompt, task.answer) == (text, [[reply(text)]])


def test_a_column_that_a_template_leaves_as_latex_is_reported(read, caplog):
    row = {"question": "q", "name": "a", "answer": "1"}
    read([row], prompt_template=r"{prompt} x_{i} \boxed{answer}")
    assert "LaTeX" not in caplog.text
    (task,) = read([row], prompt_template="{prompt} in file_{name}")
    assert task.prompt == "q in file_{name}"
    assert "does not see `name`, because in `data.prompt_template`" in caplog.text


def test_a_row_may_have_no_choices(read):
    empty = ({}, [], None, {"A": None}, {"label": None, "text": None})
    tasks = read([MMLU_PRO, *(MMLU_PRO | {"options": x, "answer": 7} for x in empty)], "sft")
    assert [(t.prompt, t.answer) for t in tasks[1:]] == [("Which?", [[reply("7")]])] * len(empty)


def test_an_input_column_marks_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("Sums; easy ones\ninput,output\n2+2,4\n")
    assert [(task.prompt, task.answer) for task in load(tmp_path / "a.csv")] == [("2+2", "4")]


@pytest.mark.parametrize("template", [None, "{text}\n{test_list}"])
def test_an_mbpp_task_is_held_out_whatever_its_tests(tmp_path, template):
    rows = [MBPP | {"text": f"Write {name}."} for name in "fghij"]
    respaced = rows[0] | {"test_list": ["assert f(-1)==1"]}
    undetected = {"prompt": "Write g.", "test_list": ["assert g()"]}
    train, *val = (
        {
            "path": parts.write_jsonl(tmp_path / f"{n}.jsonl", x),
            "prompt_template": x[0].get("text") and template,
        }
        for n, x in enumerate((rows, [respaced], [undetected]))
    )
    (kept,), _ = load_splits(DataConfig(train=train, val=val))
    assert [task.columns for task in kept] == rows[2:]


@pytest.mark.parametrize("algorithm", ["grpo", "sft", "dpo", "reward_model"])
def test_system_and_tools_columns(read, algorithm):
    row = {"prompt": "q", "completion": "a", "chosen": "a", "rejected": "b"}
    listed = [system(f"Tools: {json.dumps(TOOL)}"), user("q")]
    changes = [
        {"system": "", "tools": "[]"},
        {"system": [{"type": "text", "text": "s"}], "tools": json.dumps([TOOL["function"]])},
        {"system": "s", "prompt": [system("s"), user("q")], "tools": ""},
        {"system": "s", "prompt": [system("t"), user("q")]},
        {"prompt": listed, "tools": [TOOL]},
    ]
    assert [(t.prompt, t.system, t.tools) for t in read([row | x for x in changes], algorithm)] == [
        ("q", None, ()),
        ("q", "s", (TOOL,)),
        ([system("s"), user("q")], None, ()),
        ([system("s\n\nt"), user("q")], None, ()),
        (listed, None, ()),
    ]


def test_openais_preference_format(read):
    pair = {"preferred_output": [reply(tool_calls=[CALL])], "non_preferred_output": [reply("b")]}
    rows = [pair | {"input": {"messages": [user("q")], **x}} for x in ({}, {"tools": [TOOL]})]
    *_, task = read([rows[0]] * 300 + rows, "dpo")
    assert (task.prompt, task.tools, task.answer) == ([user("q")], (TOOL,), [*pair.values()])


def test_a_damaged_value_is_refused_and_another_kind_of_value_is_left_alone(read):
    assert read([{"prompt": "q", "tools": ["search"], "system": 3}])[0].tools == ()
    for column, good, bad in (("tools", [TOOL], "[{"), ("choices", ["a", "b"], [["a"]])):
        with pytest.raises(UserError, match=f"line 2: `{column}` .*`data.hidden_columns`"):
            read([{"prompt": "q", column: good}, {"prompt": "q", column: bad}])


def test_settings_decide_the_prompt_and_a_column_that_they_omit_is_reported(read, caplog):
    row = MMLU | {"system": "s"}
    (task,) = read([row], prompt_template="{system}: {prompt}\n{choices:letters}")
    assert (task.prompt, task.system, caplog.text) == ("s: Which?\nA. fir\nB. elm", None, "")
    (task,) = read([row], prompt_key="question")
    assert (task.prompt, task.system) == ("Which?", "s")
    assert "the model does not see `choices`" in caplog.text
    assert read([ALPACA | {"input": "7"}], answer_key="input")[0].prompt == "Add 5."


@pytest.mark.parametrize(
    ("taken", "prompt"), [(None, "Which?"), (["choices"], "Which?"), ([], CHOICES)]
)
def test_a_column_that_the_environment_takes_is_left_to_it(tmp_path, taken, prompt):
    config = DataConfig(train=parts.write_jsonl(tmp_path / "a.jsonl", [MMLU]))
    assert load_splits(config, False, env_columns=taken).train[0][0].prompt == prompt


def rewarded_letters(task, **options):
    attempts = [replace(attempt(letter), task=task) for letter in "ABCDFG"]
    grades = grade_all([make_reward("choice", **options)], attempts)
    return "".join(x.response for x, grade in zip(attempts, grades, strict=True) if grade.reward)


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (MMLU, "from_0"),
        (MMLU | {"answer": 2.0}, None),
        (ARC, None),
        (MMLU_PRO, None),
        (AQUA, None),
        (MMLU | {"answer": "elm"}, None),
        (MMLU | {"choices": ["A. fir", "B. elm"], "answer": "B. elm"}, None),
    ],
)
def test_the_choice_reward_agrees_with_the_letters_shown(tmp_path, row, kind):
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv", index=False)
    for path in (tmp_path / "a.csv", parts.write_jsonl(tmp_path / "a.jsonl", [row])):
        for template in (
            None,
            f"{{prompt}}\n\n{{{'choices' if 'choices' in row else 'options'}:letters}}",
        ):
            (task,) = load(path, choice_answers=kind, prompt_template=template)
            assert (task.prompt, rewarded_letters(task)) == (CHOICES, "B")


@pytest.mark.parametrize(
    ("question", "choices", "answer", "letter"),
    [
        ("Tree? F) perch G) larch", {"F": "perch", "G": "larch"}, "G", "G"),
        ("Tree? A) larch B) perch", ["perch", "larch"], "larch", "A"),
        ("Tree? A) larch B) perch", ["perch", "larch"], "A", "A"),
        ("Tree? (a) red cod (b) red", ["red", "red cod"], "red", "B"),
    ],
)
def test_a_prompts_own_letters_are_the_ones_rewarded(read, question, choices, answer, letter):
    for template in (None, "{prompt}"):
        row = {"question": question, "choices": choices, "answer": answer}
        (task,) = read([row], prompt_template=template)
        assert (task.prompt, rewarded_letters(task)) == (question, letter)


def test_one_reading_of_the_answers_holds_for_the_whole_source(read):
    number = MMLU | {"choices": ["2", "4", "6", "8"], "answer": "2"}
    rows = [*[number] * 300, MMLU | {"answer": "elm"}]
    assert [rewarded_letters(task) for task in read(rows)[-2:]] == ["A", "B"]
    assert read(rows, "sft")[0].answer == [[reply("2")]]
    assert read([*[MMLU] * 300, MMLU | {"answer": 2}], "sft")[0].answer == [[reply("A")]]
    assert read([MMLU, MMLU | {"answer": 0}], "sft")[0].answer == [[reply("B")]]
    assert read([ARC], "sft")[0].answer == [[reply("B")]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([MMLU], "ambiguous.*`from_0` or `from_1`. Set `data.choice_answers`"),
        ([MMLU | {"choices": ["C", "Java", "Go"], "answer": "C"}], "ambiguous.*`label` or `text`"),
        ([MMLU | {"answer": n} for n in (0, 2)], "line 2: the answer 2 names none of `choices`"),
    ],
)
def test_unclear_answers_are_refused_where_a_letter_is_needed(tmp_path, rows, message):
    data = parts.write_jsonl(tmp_path / "a.jsonl", rows)
    assert load(data)[0].answer == rows[0]["answer"]
    for settings in ({"reward": "choice"}, {"algorithm.name": "sft"}):
        with pytest.raises(UserError, match=message):
            load_inputs(load_config(None, {"data.train": data, **settings}), {})


@pytest.mark.parametrize(
    ("prompt", "turns", "is_seen"),
    [("q", [], True), ("q", [user("q")], True), ("other", [user("q")], False)],
)
def test_a_pairs_prompt_column_is_listed_as_seen_only_if_it_is(tmp_path, prompt, turns, is_seen):
    row = {"prompt": prompt, "chosen": [*turns, reply("a")], "rejected": [*turns, reply("b")]}
    config = DataConfig(train=parts.write_jsonl(tmp_path / "a.jsonl", [row]))
    (source,), _ = load_splits(config, row_format=row_format_for("dpo"))
    seen = ["The model sees: `prompt`, `chosen`, `rejected`."]
    unused = ["The model sees: `chosen`, `rejected`.", "Nothing uses: `prompt`."]
    assert source.row_format.describe_columns((), ()) == (seen if is_seen else unused)


def test_the_option_first_decides_between_numberings(tmp_path):
    data = parts.write_jsonl(tmp_path / "a.jsonl", [MMLU | {"answer": 1.0}])
    config = load_config(None, {"data.train": data, "reward": {"name": "choice", "first": 1}})
    (source,), _ = load_tasks(config)
    check_choice_answers([source], [], config)
    assert rewarded_letters(source[0], first=1) == "A"


def test_an_earlier_run_keeps_its_prompts_and_answers(tmp_path):
    row = {"question": "q", "options": ["A)x", "B)y"], "answer": "y", "System": "a", "SYSTEM": "b"}
    data = parts.write_jsonl(tmp_path / "a.jsonl", [row])
    config = load_config(None, {"data.train": data, "data.prompt_template": "{options:letters}"})
    (task,) = load_tasks(config, 1).train[0]
    assert (type(task), task.prompt, task.system) == (Task, "A. A)x\nB. B)y", None)


def test_the_code_reward_finds_mbpps_tests_in_a_csv_cell(tmp_path):
    row = MBPP | {"test_imports": ["import math"], "test_list": ["assert f(-1) == math.cos(0)"]}
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv", index=False)
    (task,) = load(tmp_path / "a.csv")
    assert task.prompt.endswith("tests:\nassert f(-1) == math.cos(0)")
    programs = ["def f(x): return -x", "def f(x): return x"]
    assert [score("code", program, **task.columns) for program in programs] == [1, 0]


def earlier_rows(kind):
    """Rows whose prompts the first release read differently."""
    for n in range(40):
        call = {"function": {"name": "f", "arguments": json.dumps({"x": n})}}
        turns = [
            user(f"q{n}"),
            reply(None, tool_calls=[call]),
            {"role": "function", "content": "r"},
        ]
        yield {
            "choices": MMLU | {"question": f"q{n % 30}", "choices": ["fir", f"elm {n}"]},
            "system": {"prompt": f"q{n}", "system": "s"},
            "calls": {"prompt": turns, "completion": "a", "tools": [TOOL]},
        }[kind]


@pytest.mark.parametrize(
    ("kind", "algorithm", "digests"),
    [
        ("choices", "grpo", "9366065259bf afb120ba92e6"),
        ("system", "grpo", "dde1ae39278a b2daf58c3cf1"),
        ("calls", "sft", "819eff0aed21 1a7a0d86ac0a"),
    ],
)
def test_an_earlier_run_keeps_its_split(tmp_path, caplog, kind, algorithm, digests):
    """The release made these digests."""
    data = parts.write_jsonl(tmp_path / "a.jsonl", earlier_rows(kind))
    config = load_config(None, {"data.train": data, "algorithm.name": algorithm})
    new, second, first = (load_tasks(config, version) for version in (3, 2, 1))
    found = [" ".join(fingerprint(side)[:12] for side in x) for x in (first, second, new)]
    assert found[0] == found[1] == digests != found[2]
    task = first.train[0][0]
    if kind == "calls":
        assert task.prompt[1]["tool_calls"][0]["function"]["arguments"] == {"x": 0}
        assert task.tools == (TOOL,)
    else:
        assert (task.prompt, task.system) == ("q0", None)
        assert f"does not see `{kind}`, because the version" in caplog.text
