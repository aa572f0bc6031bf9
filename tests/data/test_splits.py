"""The held-out split, data fingerprints, and lists of sources."""

import hashlib
import json

import pytest

from burnish import UserError
from burnish.data.splits import fingerprint
from tests.support import parts, stock
from tests.support.tasks import splits


def prompts(sources):
    return [task.prompt for source in sources for task in source]


def numbered(path, numbers, **more):
    return parts.write_jsonl(path, [{"prompt": f"q{n}", **more} for n in numbers])


def test_the_split_keeps_repeats_of_a_prompt_on_one_side_in_every_source(tmp_path):
    file = numbered(tmp_path / "a.jsonl", [*range(100)] * 2)
    train, val = map(prompts, splits(file))
    assert (len(train), len(val)) == (190, 10)
    assert not set(train) & set(val)
    assert splits(file, val_fraction=0).val == []
    train, val = map(prompts, splits([file, numbered(tmp_path / "b.jsonl", range(50, 400))]))
    assert len(val) > 20
    assert not set(train) & set(val)


def test_the_fingerprint_is_of_each_row_as_json(tmp_path):
    rows = [{"prompt": f'q{n}", "', "b": [n, 0.5], "a": None} for n in range(700)]
    train, _ = splits(parts.write_jsonl(tmp_path / "a.jsonl", rows))
    kept = set(prompts(train))
    text = "".join(json.dumps(row, sort_keys=True) for row in rows if row["prompt"] in kept)
    assert fingerprint(train) == hashlib.sha256(text.encode()).hexdigest()


def test_the_arithmetic_is_right_and_no_held_out_sum_is_trained_on():
    sums = [set(), set()]
    found = splits("builtin:arithmetic-train", val="builtin:arithmetic-test")
    for seen, (tasks,) in zip(sums, found, strict=True):
        for task in tasks:
            a, b = (int(word) for word in task.prompt.replace(".", " ").split() if word.isdigit())
            sign = task.columns["expression"].split()[1]
            assert int(task.answer) == {"+": a + b, "-": a - b, "*": a * b}[sign]
            seen.add((sign, frozenset((a, b))))
    assert len(sums[1]) == 100
    assert not sums[0] & sums[1]


def test_the_comparison_tasks_are_right_and_share_no_list():
    found = splits("builtin:compare-train", val="builtin:compare-test")
    lists = set()
    for task in (task for (tasks,) in found for task in tasks):
        asked, listed = task.prompt[-1]["content"].removesuffix("?").split(": ")
        numbers = sorted(listed.split(", "))
        assert task.answer == numbers[{"Which is smallest": 0, "Which is largest": 5}[asked]]
        lists.add(tuple(numbers))
    assert len(lists) == 2200


def test_each_source_has_its_weight_its_reward_and_its_metrics(train, tmp_path):
    (tmp_path / "b.csv").write_text("text\n" + "".join(f"b{n}\n" for n in range(40)))
    first = {"path": numbered(tmp_path / "a.jsonl", range(20)), "name": "a", "weight": 3}
    second = {"path": tmp_path / "b.csv", "name": "b", "prompt_key": "text", "reward": lambda: 5}
    settings = {"rollout.prompts_per_step": 4, "reward": lambda: 1}
    run = train(settings, data=[first, second])
    rows = stock.rollouts(run.dir, 1)
    assert sorted((row["prompt"][0], row["reward"]) for row in rows[::4]) == [
        ("b", 5),
        *[("q", 1)] * 3,
    ]
    line = run.metrics[-1]
    assert [line[f"{p}/source/{name}"] for p in ("reward", "val") for name in "ab"] == [1, 5, 1, 5]

    first["path"] = first["path"].rename(tmp_path / "moved.jsonl")
    assert len(train(settings | {"train.steps": 3}, data=[first, second]).metrics) == 4
    with pytest.raises(UserError, match="other settings: `data.train`"):
        train(settings | {"train.steps": 4}, data=[first | {"weight": 2}, second])


def test_held_out_tasks_are_judged_as_the_trained_ones_are(train, tmp_path):
    a, b, val = (numbered(tmp_path / f"{n}.jsonl", range(n, n + 3), answer=1) for n in (0, 3, 6))
    first, second = {"path": a, "reward": lambda: 5}, {"path": b, "reward": "exact"}
    with pytest.raises(UserError, match="which reward judges"):
        train(data={"train": [first, second], "val": val})
    with pytest.raises(UserError, match="unless every source names its own"):
        train(data={"train": [first, b]}, reward=[])
    assert train(data={"train": [first], "val": val}, reward=[]).metrics[0]["val/reward"] == 5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": []}, "at least one source"),
        ({"train": ["builtin:seeds"] * 2}, "twice. Give each a `name`"),
        ({"train": {"path": "a", "wieght": 1}}, "cannot have the entry `wieght`"),
        ({"train": {"path": "a", "weight": 0}}, "greater than 0"),
        (
            {"train": "builtin:arithmetic-train", "val": {"path": "a", "weight": 1}},
            "takes no `weight`",
        ),
    ],
)
def test_a_bad_list_of_sources(train, data, message):
    with pytest.raises(UserError, match=message):
        train(data=data)
