"""No held-out prompt is trained on, and a score on training prompts says that it is one."""

import hashlib
import json

import pytest

from burnish import Env, Step, UserError
from burnish.config.schema import Config, DataConfig, EnvConfig
from burnish.data.row_formats import row_format_for
from burnish.data.splits import load_splits
from burnish.envs.adapter import EnvSpec
from burnish.runs.migrations import row_migration
from burnish.tools.report.data import read_report
from tests.support import parts, stock
from tests.support.tasks import splits

FIRST_SPLIT = row_migration(1, Config().algorithm)


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def prompts(sources):
    return [task.prompt for source in sources for task in source]


@pytest.fixture
def write(tmp_path):
    """Writes a file of rows. A row that is not a dict is a prompt."""

    def call(name, rows):
        rows = [row if isinstance(row, dict) else {"prompt": row} for row in rows]
        return parts.write_jsonl(tmp_path / f"{name}.jsonl", rows)

    return call


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("What is 1 + 2?", chat("What is 1 + 2?"), True),
        ("What is 1 + 2?", json.dumps(chat("What is 1 + 2?")), True),
        ("What is 1 + 2?", [{"from": "human", "value": "What is 1 + 2? "}], True),
        ("What is 1 + 2?", chat("What is 1 + 2?", system="Be brief."), True),
        (chat("1 + 2?", system="Think first."), chat("1 + 2?", system="Be brief."), True),
        ("What is 1 + 2?", "\n What  is\t1\u00a0+\r\n2?\u200b ", True),
        ("caf\u00e9 \uac00", "cafe\u0301 \u1100\u1161", True),
        ("Ann's first 12 - 3?", "Ann\u2019s \ufb01rst \uff11\uff12 \u2212 3\uff1f", True),
        ("def f():\n\tif x:\n\t\ta\n\tb", "def f():\r\n  if x:\r\n    a \r\n\r\n  b", True),
        (chat("a", "b", "c"), chat("a ", " b", "c\n"), True),
        ("if x:\n    a\n    b", "if x:\n    a\nb", False),
        ("Add 1 23", "Add 12 3", False),
        ("x\u00b2 + \u00bd", "x2 + 1\u20442", False),
        ("Is x in \u211d?", "Is x in R?", False),
        ("What is Co?", "What is CO?", False),
        ("5!", "5", False),
        ("r\u00e9sum\u00e9", "resume", False),
        (chat("a", "b", "c"), chat("x", "b", "c"), False),
        (chat("a", "b", "c"), "a b c", False),
    ],
)
def test_which_prompts_are_the_same(write, first, second, same):
    for trained, held in ((first, second), (second, first)):
        train, val = splits(write("a", [trained, "other"]), val=write("b", [held]))
        assert len(prompts(train)) == (1 if same else 2)
        assert [task.trained_on for task in val[0]] == [False]


def test_a_system_message_that_holds_the_task_tells_prompts_apart(write):
    rows = [chat("Summarize.", system=f"Text {n}") for n in range(3)]
    train, _ = splits(write("a", rows), val=write("b", [chat("Summarize.", system=" Text 1")]))
    assert prompts(train) == [rows[0], rows[2]]


@pytest.mark.parametrize(
    ("prompt", "column", "values"),
    [
        ("prompt", "system", ["Text 0", "Text 1", "Text 2"]),
        ("prompt", "tools", [[{"name": name, "parameters": {}}] for name in "fgh"]),
        ("question", "choices", [["x", name] for name in "fgh"]),
        ("question", "body", ["Ann has 0.", "Ann has 1.", "Ann has 2."]),
        ("instruction", "input", ["Text 0", "Text 1", "Text 2"]),
    ],
)
def test_all_that_the_model_sees_is_compared(write, prompt, column, values):
    rows = [{prompt: "Which?", column: value} for value in values]
    (train,), _ = splits(write("a", rows), val=write("b", rows[1:2]))
    assert [task.columns for task in train] == [rows[0], rows[2]]
    (train,), (val,) = splits(write("c", rows * 2), val_fraction=0.4)
    assert (len(train), len(val)) == (4, 2)


def test_a_layout_matches_the_same_prompt_in_another_form(write):
    rows = [{"question": "Which?", "choices": ["x", name], "system": name} for name in "fghij"]
    templated = {"path": write("b", rows[:1]), "prompt_template": "Q: {prompt} {choices:letters}"}
    written = write("c", [chat("Which?\nA. x\nB. g", system="g")])
    (train,), _ = splits(write("a", rows), val=[templated, written])
    assert [task.columns for task in train] == rows[2:]


def test_prompts_are_compared_before_and_after_their_template(write, caplog):
    source = {"path": write("a", ["a", chat("b"), "c", *"def"]), "prompt_template": "Q: {prompt}"}
    train, _ = splits([source], val=write("b", ["Q: a", "b", "c"]))
    assert prompts(train) == ["Q: d", "Q: e", "Q: f"]
    assert "3 of the 6 training tasks have the same prompt as a held-out task" in caplog.text


def test_the_split_matches_the_release_and_its_prompts_leave_every_source(write):
    texts = [f"q{n}" for n in range(40)]
    spaced = [chat(f"{text} ") for text in texts]
    config = DataConfig(train=[write("a", texts), write("b", spaced)])

    def cut(some):
        by_hash = sorted(
            some, key=lambda x: hashlib.sha256(json.dumps(x, sort_keys=True).encode()).digest()
        )
        return [x for x in some if x in by_hash[:2]]

    held = cut(texts) + cut(spaced)
    numbers = {some.index(x) for some in (texts, spaced) for x in cut(some)}
    train, val = load_splits(config)
    assert prompts(val) == held
    assert prompts(train) == [x[n] for x in (texts, spaced) for n in range(40) if n not in numbers]

    train, val = load_splits(config, migration=FIRST_SPLIT)
    assert (prompts(train), prompts(val)) == ([x for x in texts + spaced if x not in held], held)
    assert any(task.trained_on for source in val for task in source)


@pytest.mark.parametrize(
    ("algorithm", "trained", "held"),
    [
        ("sft", {"messages": chat("q ", "a")}, {"prompt": "q", "completion": "b"}),
        (
            "sft",
            {"messages": chat("q", "a", "r", "b")},
            {"prompt": chat("q", "a", "r"), "completion": "c"},
        ),
        *[
            (
                name,
                {"chosen": chat("q ", "a"), "rejected": chat("q ", "b")},
                {"prompt": "q", "chosen": "c", "rejected": "d"},
            )
            for name in ("dpo", "reward_model")
        ],
    ],
)
def test_rows_with_responses_are_compared_by_prompt(write, algorithm, trained, held):
    other = {name: chat("other", name) for name in trained}
    config = DataConfig(train=write("a", [trained, other]), val=write("b", [held]))
    (train,), _ = load_splits(config, row_format=row_format_for(algorithm))
    assert [task.columns for task in train] == [other]


def sft_config(write, trained, held):
    train, val = (
        write(name, [row if isinstance(row, dict) else {"messages": row} for row in rows])
        for name, rows in (("a", trained), ("b", held))
    )
    return DataConfig(train=train, val=val)


def test_conversations_that_share_only_their_opening_are_all_trained_on(write):
    rows = [chat("hi" if n % 10 else f"yo {n}", "hello", f"{n} + 1?", "x") for n in range(210)]
    (train,), (val,) = load_splits(
        sft_config(write, rows[:200], rows[200:]), row_format=row_format_for("sft")
    )
    assert (len(train), [task.trained_on for task in val]) == (200, [False] * 10)


@pytest.mark.parametrize(
    ("held", "leaked"),
    [
        (chat("q", "x"), True),
        (chat("q", "a", "r", "x"), True),
        (chat("q", "a", "r", "b", "s", "x"), True),
        ({"messages": "q", "completion": chat("q", "a", "r", "x")[1:]}, True),
        (chat("q", "x", "r", "b"), False),
        (chat("q", "a", "r", "b", "s", "c", "t", "x"), False),
    ],
)
def test_a_held_out_conversation_is_compared_with_each_trained_turn(write, held, leaked):
    config = sft_config(write, [chat("q", "a", "r", "b", "s", "c"), chat("other", "a")], [held])
    (train,), _ = load_splits(config, row_format=row_format_for("sft"))
    assert len(train) == 2 - leaked
    (train,), (val,) = load_splits(config, row_format=row_format_for("sft"), migration=FIRST_SPLIT)
    assert (len(train), val[0].trained_on) == (2, leaked)


class Seeded(Env):
    def reset(self, seed):
        return f"Guess {seed}"

    def step(self, response):
        return Step(done=True)


class Open(Seeded):
    def reset(self, **columns):
        return str(columns)


@pytest.mark.parametrize(("env", "kept"), [(Seeded, [0, 3]), (Open, [0, 2, 3])])
def test_seed_rows_are_compared_by_what_the_environment_receives(write, tmp_path, env, kept):
    (tmp_path / "b.csv").write_text("Seed,note\n1,\n2,copied\n9,\n")
    config = DataConfig(train=write("a", [{"seed": n} for n in range(4)]), val=tmp_path / "b.csv")
    columns = EnvSpec(EnvConfig(name=f"{__name__}:{env.__name__}"), {}).columns_taken()
    (train,), _ = load_splits(config, False, env_columns=columns)
    assert [task.columns["seed"] for task in train] == kept


def test_a_source_that_is_listed_on_both_sides_stays_and_is_marked(write):
    both, held = write("both", ["a", "b"]), write("held", ["c"])
    train, val = splits([both, write("train", ["c", "d"])], val=[both, held])
    assert prompts(train) == ["a", "b", "d"]
    assert [task.trained_on for source in val for task in source] == [True, True, False]


@pytest.mark.parametrize(
    ("trained", "held"),
    [(["abc", "d"], ["cba"]), (["ab", "c", "d"], ["abc"]), (["abc", "d"], ["a", "bc"])],
)
def test_the_same_set_is_recognized_by_its_prompts(write, trained, held):
    train, val = splits(
        [write(f"train-{x}", x) for x in trained], val=[write(f"val-{x}", x) for x in held]
    )
    assert prompts(train) == list("abcd")
    assert [task.trained_on for source in val for task in source] == [True] * 3


@pytest.mark.parametrize("path", ["a.jsonl", "./a.jsonl", "a*.jsonl"])
def test_the_spelling_of_a_path_does_not_matter(write, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    write("a", "ab")
    assert prompts(splits(["a.jsonl", write("b", "cde")], val=path).train) == list("abcde")


@pytest.mark.parametrize(("held", "removed"), [(26, 26), (49, 49), (51, 50)])
def test_an_overlap_that_takes_most_of_the_training_data_is_refused(write, held, removed):
    texts = [f"q{n}" for n in range(51)]
    config = DataConfig(train=write("a", texts[:50]), val=write("b", texts[:held]))
    message = f"{removed} of the 50 training tasks .* only {50 - removed} .* Give a `data.val`"
    with pytest.raises(UserError, match=message):
        load_splits(config)
    assert prompts(load_splits(config, migration=FIRST_SPLIT).train) == texts[:50]


def test_a_run_never_samples_a_held_out_prompt(train, write):
    texts = [f"what is {n}?" for n in range(5)]
    sources = [{"path": write("a", texts)}, {"path": write("b", [chat(texts[0])]), "weight": 2}]
    run = train(data={"train": sources, "val": write("c", texts[:2])})
    for step in (1, 2):
        assert {row["prompt"] for row in stock.rollouts(run.dir, step)} == set(texts[2:])
    assert "val/trained_on" not in run.metrics[-1]


def test_the_same_set_for_both_gives_a_training_score(command, tiny_model, write, tmp_path):
    texts = [f"what is {n}?" for n in range(3)]
    data = [f"data.train={write('a', texts)}", f"data.val={write('b', map(chat, texts))}"]
    settings = ["reward=tests.support.parts:hash_reward", "grading.workers=0", "train.steps=1"]
    settings += ["rollout.prompts_per_step=2", "rollout.max_new_tokens=2", "run.dir=run"]
    status, out, err = command("train", f"model={tiny_model()}", *data, *settings)
    assert status == 0
    assert "step 0/1  training score " in err
    assert "Training score: " in out
    assert "trained on 100% of the evaluation tasks" in out
    assert "held-out" not in out.lower()

    (shown,) = read_report([tmp_path / "run"], [])["runs"]
    assert "the training score stayed at" in shown["verdict"]
    assert shown["curves"]["val/trained_on"][1] == [1, 1]
    assert "This is a training score: the run trained on 3 of" in command("eval", "run")[1]
    new = write("new", [f"{texts[0]} ", "another"])
    result = json.loads(command("eval", "run", f"data={new}", "--json")[1])
    assert (result["trained_on"], result["tasks"]) == (1, 2)


def test_the_same_set_for_both_gives_a_training_loss(command, tiny_model, write):
    file = write("a", [{"prompt": "a", "completion": "b"}])
    data = [f"data.train={file}", f"data.val={file}", "algorithm=sft", "train.steps=1"]
    status, out, err = command("train", f"model={tiny_model()}", *data)
    assert (status, "Training loss: " in out, "0/1  training loss " in err) == (0, True, True)
