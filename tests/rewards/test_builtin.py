"""The built-in rewards that have no test file of their own."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from burnish import UserError
from burnish.types import RewardInput
from tests.support import parts, tiny
from tests.support.grading import attempt, grade_all, make_reward, score

PERSON = {"type": "object", "properties": {"age": {"type": "number"}}, "required": ["age"]}


@pytest.mark.parametrize(
    ("response", "strict", "flexible"),
    [
        ("so #### 1200", 1, 1),
        ("#### 1,200", 1, 0),
        ("#### 5\n#### 1200", 1, 1),
        ("#### 1200.", 0, 0),
        ("####1200", 0, 1),
        ("it is 1200 .", 0, 1),
        ("#### 1200 then 5", 1, 0),
        ("#### 1200" + " so" * 100, 0, 0),
        ("#### -1200", 0, 0),
        ("none", 0, 0),
    ],
)
def test_gsm8k_keeps_verls_rules(response, strict, flexible):
    assert score("gsm8k", response, "1,200") == strict
    assert score(make_reward("gsm8k", method="flexible"), response, 1200) == flexible


def test_gsm8k_format_score():
    reward = make_reward("gsm8k", format_score=0.1)
    assert [score(reward, text, "7") for text in ("#### 7", "#### 8", "7")] == [1, 0.1, 0]


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("Answer: 34", "34", 1),
        ("Answer: 1\nANSWER :\n$x = 34$", "34", 1),
        (r"Answer: $\boxed{1,234}$ dollars", "1234", 1),
        (r"Answer: \frac12", r"\frac{1}{2}", 1),
        (r"Answer: 90^\circ", r"90\text{ degrees}", 1),
        (r"Answer: \text{an apple}", "apple", 1),
        (r"Answer: 2\sqrt3", r"2\sqrt{3}", 1),
        ("Answer: 34.", "34", -1),
        ("Answer: 0.5", r"\frac{1}{2}", -1),
        (r"\boxed{34}", "34", -1),
        ("Answer: 34\n" + "x" * 300, "34", -1),
    ],
)
def test_dapo_math_keeps_verls_rules(response, answer, reward):
    assert score("dapo_math", response, answer) == reward


def test_dapo_maths_strict_box():
    reward = make_reward("dapo_math", strict_box=True)
    texts = [r"\boxed{\frac{1}{2}}", r"\boxed{\frac12}", r"\boxed{\frac{1}{2}}" + "." * 100, ""]
    assert [score(reward, text, r"\frac{1}{2}") for text in texts] == [1, -1, -1, -1]


def test_exact():
    assert score("exact", "caf\u00e9 noir", "cafe\u0301\u00a0noir") == 1
    assert score("exact", "<think>no</think> New  York\n", "New York") == 1
    assert score("exact", "NYC", ["New York", "NYC"]) == score("exact", "7", 7) == 1
    assert score(make_reward("exact", ignore_case=True), "paris", "Paris") == 1
    assert not any(score("exact", text, "007") for text in ("7", "007.", "007 008", "<think>007"))
    assert score("exact", "paris", "Paris") == score("exact", "1", "1", "length") == 0


def test_regex():
    found = make_reward("regex", pattern=r"\d{3}")
    assert [score(found, text) for text in ("a 123 b", "12", "<think>123")] == [1, 0, 0]
    assert score(make_reward("regex", pattern=r"\d{3}", full=True), "a 123") == 0
    compared = make_reward("regex", pattern=r"city: (?P<answer>\w+)")
    assert [score(compared, "city: Rome, city: Oslo", a) for a in ("Oslo", "Rome")] == [1, 0]
    assert score("regex", "colour", "colou?r") == 1


@pytest.mark.parametrize(
    "response",
    [
        "B",
        "b",
        "(B)",
        "B.",
        "B) Paris",
        "**B**",
        "Answer: B",
        "A is wrong. The answer is (B).",
        "The correct option is B.",
        r"\boxed{\text{B}}",
        "I choose B",
        "Answer: I think it is B",
        "B. Paris is the capital.",
        "B\n\nExplanation: Paris is it.",
        r"\boxed{B) salt and pepper}",
        "<think>A?</think><answer>B</answer>",
    ],
)
def test_a_choice_is_found(response):
    assert (score("choice", response, "B"), score("choice", response, "A")) == (1, 0)


@pytest.mark.parametrize(
    "response",
    [
        "",
        "A or B",
        "A, B, C, D",
        "Answer: B or C",
        "A) x\nB) y",
        "B) y\nC) z",
        "It is not B",
        "I would not pick B",
        "Berlin",
        "Answer: B) y\nC) z",
        r"\boxed{A} or \boxed{B}",
        "<think>B",
    ],
)
def test_a_response_that_picks_no_choice_gets_zero(response):
    assert score("choice", response, "B") == 0


def test_a_numbered_choice_needs_to_be_told_where_numbers_start():
    with pytest.raises(UserError, match="set the option `first`"):
        make_reward("choice").check(attempt("", 1).task, None)
    assert [score(make_reward("choice", first=first), "B", 1) for first in (0, 1)] == [1, 0]


def test_json_schema(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(PERSON))
    for schema in (PERSON, str(tmp_path / "s.json")):
        reward = make_reward("json_schema", schema=schema)
        assert score(reward, '{"age": 3}') == score(reward, 'So:\n```json\n{"age": 3}\n```') == 1
    wrong = ['{"age": "3"}', '{"age": NaN}', '{"age": 3} and', "{}", "[" * 100_000, ""]
    assert not any(score(reward, text) for text in wrong)
    assert score("json_schema", '{"age": 3}', schema=json.dumps(PERSON)) == 1


def test_a_schema_is_never_fetched(tmp_path):
    (tmp_path / "s.json").write_text("{}")
    reward = make_reward("json_schema", schema={"$ref": (tmp_path / "s.json").as_uri()})
    assert "Unresolvable" in grade_all([reward], [attempt("1")])[0].fault.message


def test_format():
    good = "<think>a</think>\n<answer>b</answer>"
    assert score("format", good) == score("format", good[7:], prompt_text="<think>\n") == 1
    bad = [good * 2, f"{good} c", "<answer>b</answer>", good.replace("b<", "<"), good[:-1], ""]
    assert not any(score("format", text) for text in bad)
    assert score(make_reward("format", tags="sql"), "<sql>x</sql>") == 1


def test_length():
    attempts = [RewardInput(parts.make_task(), "a", (1,) * n) for n in (1, 4, 6, 8, 20)]
    grades = grade_all([make_reward("length", free=4, limit=8)], attempts)
    assert [grade.reward for grade in grades] == [0, 0, -0.5, -1, -1]
    assert score(make_reward("length", limit=4, unit="words"), "one two") == -0.5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("regex", {"patern": "a"}, "no option `patern`.*`pattern`"),
        ("regex", {"pattern": "("}, "`pattern` is not a regular expression"),
        ("math", {"strict": True}, "It has none"),
        ("length", {}, "needs the option `limit`"),
        ("length", {"limit": 2, "free": 2}, "`free` should be under"),
        ("gsm8k", {"method": "loose"}, "'strict' or 'flexible'"),
        ("json_schema", {"schema": {"type": "thing"}}, "schema is not valid"),
        ("judge", {"url": "http://a:b@localhost", "model": "m"}, "no key or password"),
        ("judge", {"url": "http://localhost", "model": "m", "api_key_env": "UNSET"}, "is set"),
    ],
)
def test_a_bad_option(name, options, message):
    with pytest.raises(UserError, match=message):
        make_reward(name, **options)


@pytest.mark.parametrize(("labels", "label"), [(1, None), (2, "LABEL_1")])
def test_a_reward_model_scores_as_stock_transformers_does(tmp_path, labels, label):
    config = tiny.make_module(num_labels=labels, pad_token_id=0).config
    model, tokenizer = AutoModelForSequenceClassification.from_config(config), tiny.make_tokenizer()
    model.eval().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    logits = model(torch.tensor([tokenizer.encode("<s><user>p</s><assistant>yes</s>")])).logits[0]
    reward = make_reward("reward_model", model=str(tmp_path), label=label)
    expected = logits.softmax(0)[1] if label else logits[0]
    assert score(reward, "yes") == pytest.approx(expected.item(), abs=1e-5)
    assert "reads 512" in grade_all([reward], [attempt("a" * 600)])[0].fault.message
    with pytest.raises(UserError, match="set the option `label`"):
        make_reward("reward_model", model=str(tmp_path), label="good")


def test_a_language_model_is_not_taken_for_a_reward_model(tiny_model):
    with pytest.raises(UserError, match="is not a reward model"):
        make_reward("reward_model", model=str(tiny_model()))


@pytest.mark.parametrize(
    ("reward", "answer", "response", "extracted"),
    [
        ("math", 18, r"So \boxed{1,250.0}.", "1250"),
        ("math", 18, "The answer is 0.5", "1/2"),
        ("math", 18, "I cannot say.", ""),
        ("choice", "A", "I pick (B).", "B"),
        ("choice", "A", "A or B", ""),
        ("exact", "a b", " a \n c ", "a c"),
        ("gsm8k", 18, "#### 1,250", "1250"),
        ("gsm8k", 18, "18", ""),
        ("dapo_math", 18, "Answer: $7$", "7"),
        ("boxed_math", 18, "18", ""),
        ("format", 18, "18", None),
        (lambda: {"reward": 0, "extracted": 7}, 18, "", "7"),
    ],
)
def test_a_grade_has_the_answer_that_was_read(reward, answer, response, extracted):
    rewards = [make_reward("length", limit=9), make_reward(reward)]
    assert grade_all(rewards, [attempt(response, answer)])[0].extracted == extracted
