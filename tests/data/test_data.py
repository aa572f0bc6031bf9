import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from burnish import UserError
from burnish.config.schema import DataConfig
from burnish.data.questions import Limit, make_questions, step_order
from burnish.data.splits import fingerprint, load_splits
from tests.support import parts, stock

ROWS = [
    {"question": "caf\u00e9 \u2028 1+1?", "answer": "2.50", "level": 1},
    {"question": "\U0001f642 2+2?", "answer": "004"},
]


def load(path, **settings):
    return load_splits(DataConfig(train=str(path), **settings)).train


def essence(tasks):
    return [(task.prompt, task.answer, task.columns["level"]) for task in tasks]


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n \n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_jsonl_however_it_was_saved(tmp_path, encoding, newline, escaped):
    text = newline.join(json.dumps(row, ensure_ascii=escaped) for row in ROWS)
    (tmp_path / "a.jsonl").write_bytes(text.encode(encoding))
    assert essence(load(tmp_path / "a.jsonl")) == [
        (ROWS[0]["question"], "2.50", 1),
        (ROWS[1]["question"], "004", None),
    ]


def test_parquet_reads_the_same_as_jsonl(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    parquet, jsonl = (
        load(tmp_path / "a.parquet"),
        load(parts.write_jsonl(tmp_path / "a.jsonl", ROWS)),
    )
    assert essence(parquet) == essence(jsonl)
    assert fingerprint(parquet) == fingerprint(jsonl) != fingerprint(jsonl[::-1])
    assert parquet[1].origin.endswith("a.parquet, row 2")


def test_columns_are_detected_or_named(tmp_path):
    file = parts.write_jsonl(tmp_path / "a.jsonl", [{" Problem": "p", "SOLUTION": 0, "x": "y"}])
    assert [(task.prompt, task.answer) for task in load(file)] == [("p", 0)]
    assert [(t.prompt, t.answer) for t in load(file, prompt_key="x", answer_key="x")] == [
        ("y", "y")
    ]
    with pytest.raises(UserError, match="`data.answer_key`.*no column `SOLUTON`.*`SOLUTION`"):
        load(file, answer_key="SOLUTON")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: not valid JSON"),
        (b'[{"prompt": "a"}]', "line 1: not an object"),
        (b"[" * 100_000, "line 1: not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2: .*Save the file as UTF-8"),
        (b'{"prompt": "\\ud83d"}', "line 1: a character is not valid"),
        (b'{"text": "a"}', "Set `data.prompt_key` to one of: text"),
        (b'{"prompt": "a"}\n{"other": 1}', "line 2: `prompt` is empty"),
        (b'{"prompt": " "}', "`prompt` is empty"),
        (b'{"prompt": 5}', "should be text, or a list of messages"),
        (b'{"prompt": [{"role": "user"}]}', "should be text, or a list of messages"),
        (b'{"prompt": [{"role": "assistant", "content": "a"}]}', "ends with the assistant's turn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.jsonl", "no file at"),
        ("", "a folder"),
        ("a.pkl", "Give a .jsonl"),
        ("a.parquet", "cannot read"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, message):
    for present in ("a.pkl", "a.parquet"):
        (tmp_path / present).write_text("junk")
    with pytest.raises(UserError, match=f"`data.train`: .*{message}"):
        load(tmp_path / name)


def test_a_cut_keeps_repeats_of_a_prompt_on_one_side(tmp_path):
    file = parts.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{n % 100}"} for n in range(200)])
    train, val = load_splits(DataConfig(train=str(file)))
    assert (len(train), len(val)) == (190, 10)
    assert not {task.prompt for task in train} & {task.prompt for task in val}
    assert load_splits(DataConfig(train=str(file), val_fraction=0)).val == []


def test_overlap_with_the_held_out_tasks_is_reported(tasks_file, caplog):
    load_splits(DataConfig(train=str(tasks_file), val=str(tasks_file)))
    assert "10 of the 10 held-out prompts are also trained on" in caplog.text


def test_the_arithmetic_is_right_and_no_held_out_sum_is_trained_on():
    splits = load_splits(
        DataConfig(train="builtin:arithmetic-train", val="builtin:arithmetic-test")
    )
    sums = [set(), set()]
    for seen, tasks in zip(sums, splits, strict=True):
        for task in tasks:
            a, b = (int(word) for word in task.prompt.replace(".", " ").split() if word.isdigit())
            sign = task.columns["expression"].split()[1]
            assert int(task.answer) == {"+": a + b, "-": a - b, "*": a * b}[sign]
            seen.add((sign, frozenset((a, b))))
    assert len(sums[1]) == 100
    assert not sums[0] & sums[1]


def test_overlong_prompts_are_dropped_and_counted_or_refused(caplog):
    tasks, prompts = [parts.make_task()] * 3, [(1,) * n for n in (15, 16, 17)]
    kept = make_questions(tasks, prompts, Limit(16, "`the.key`"), "drop", "training")
    assert [question.prompt_ids for question in kept] == prompts[:2]
    assert "1 of 3 training prompts are over the limit of 16 tokens (`the.key`)" in caplog.text
    with pytest.raises(UserError, match="tasks.jsonl, line 1 with 17"):
        make_questions(tasks, prompts, Limit(16, ""), "error", "training")
    with pytest.raises(UserError, match="That leaves none"):
        make_questions(tasks, prompts, Limit(14, ""), "drop", "training")


def test_each_pass_asks_each_task_once_in_a_new_order():
    def asked(seed):
        return [n for step in range(1, 11) for n in step_order(10, 3, step, seed)]

    passes = [tuple(asked(0)[start : start + 10]) for start in (0, 10, 20)]
    assert all(sorted(order) == list(range(10)) for order in passes)
    assert len(set(passes)) == 3
    assert asked(1) != asked(0)
    assert asked(None) == list(range(10)) * 3


def test_assistant_turns_in_a_prompt_are_not_trained(train, tmp_path):
    turns = [{"role": role, "content": "abc"} for role in ("user", "assistant", "user")]
    data = parts.write_jsonl(tmp_path / "chat.jsonl", [{"messages": turns}])
    run = train({"rollout.max_new_tokens": 4}, data=data)
    rows = stock.rollouts(run.dir, 1)
    assert {sum(row["response_mask"]) for row in rows if row["finish"] == "length"} == {4}
    assert json.loads(rows[0]["prompt"]) == turns
    assert run.metrics[1]["tokens/generated"] == sum(len(row["response_ids"]) for row in rows)
