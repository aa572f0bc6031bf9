import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.rewards.math import math

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/graded_solutions.jsonl"


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("She has 5 + 7 = 12 apples.", 12),
        ("12,500", "12500"),
        ("073", 73),
        ("It costs $18.00.", "18"),
        ("He lost -$8", -8),
        ("20-8", 8),
        ("about .45", 0.45),
        ("1e-06", 0.000001),
        ("0", 0),
        (r"\boxed{0.75}", r"\frac{3}{4}"),
        (r"\boxed{\dfrac34}", "3/4"),
        (r"\boxed{3{,}400}. Check: 2 + 2 = 4", "3400"),
        (r"\boxed{45 \text{ km}}", 45),
        (r"\boxed{21} missed a case. So \boxed{28}", 28),
        ("#### 58\n" + "And 3 more things. " * 30, 58),
        ("#### 58 because 50+8 is that", 58),
        ("#### 1. Adding\nIt is 4", 4),
        (r"\boxed{18 apples}", 18),
        (r"\boxed{18\text{ cm}^2}", 18),
        (r"\boxed{\text{18}}", 18),
        ("It turns 90^\\circ", 90),
        ("#### Step one\nIt is 4", 4),
        ("18", "Half of 36 is 18.\n#### 18"),
        (r"<think>\boxed{10}?</think> 14", 14),
    ],
)
def test_right(response, answer):
    assert math(response, answer) == 1


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("", 0),
        ("8", -8),
        ("-8", 8),
        ("164", 64),
        ("1.8", 18),
        ("7/9", 9),
        ("1/0", 0),
        ("3, 7", 37),
        ("12 is wrong, it is 13", 12),
        ("It is not 91.", 91),
        ("40, 41 or 42", 42),
        ("123456789012345679", 123456789012345678),
        (r"\boxed{3}, \boxed{4}", 4),
        (r"\boxed{1, 9}", 9),
        (r"\boxed{2^9}", 9),
        (r"\boxed{2\frac{1}{4}}", "21/4"),
        (r"\boxed{3 \text{ million}}", 3),
        (r"\boxed{9^{9^{9^{9}}}}", 7),
        ("1e999999999", 1),
        ("2^10", 10),
        (r"\sqrt{4}", 4),
        (r"\boxed{2x}", 2),
        (r"\boxed{2 pi}", 2),
        ("5 million", 5),
        ("1 1/2", 0.5),
        ("10 000", 0),
        ("#### 3, 4, 5", 3),
        ("9" * 9000, 9),
        (r"<think>maybe \boxed{14}", 14),
        (r"\boxed{14} no, it is \boxed{", 14),
    ],
    ids=lambda value: str(value)[:30],
)
def test_wrong(response, answer):
    assert math(response, answer) == 0


def test_a_think_block_that_the_template_opened_must_be_closed():
    prompt = "<assistant><think>\n"
    assert math(r"maybe \boxed{14}", 14, prompt_text=prompt) == 0
    assert math(r"maybe 9</think>\boxed{14}", 14, prompt_text=prompt) == 1


def test_of_a_response_that_was_cut_off_only_a_box_counts():
    assert math("The answer is 1", 1, finish="length") == 0
    assert math(r"\boxed{1}. Let me check", 1, finish="length") == 1


@pytest.mark.parametrize("answer", ["3, 7", r"\pm 6", "x", ""])
def test_an_answer_that_is_no_number_is_a_failure_not_a_zero(answer):
    with pytest.raises(ValueError, match="not a number"):
        math("37", answer)


@given(
    st.lists(st.sampled_from([*"019.,-/e{}$ ", r"\boxed", r"\frac", "####", "\u0663"])).map("".join)
)
def test_any_response_gets_a_verdict(response):
    assert math(response, 1) in (0, 1)


@pytest.mark.skipif(
    not GSM8K.exists(), reason="GSM8K's graded solutions are not beside the checkout"
)
def test_the_published_verdicts_on_gsm8k():
    rows = [json.loads(line) for line in GSM8K.read_text(encoding="utf-8").splitlines()]
    solutions = [
        (entry, row["ground_truth"].rpartition("A:")[2])
        for row in rows
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    assert len(solutions) == 2640
    for entry, answer in solutions:
        finish = "stop" if "\nA:" in entry["solution"] else "length"
        assert math(entry["solution"], answer, finish) == entry["is_correct"], entry
