"""The `math` reward: extracting the final answer, and comparing it with the reference."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.rewards.math.extraction import is_right
from tests.support import shared

# Model-labelled, as are the lists below.
CASES = Path(__file__).with_name("data") / "maths.jsonl"

FOUND = [
    ("She has 5 + 7 = 12 apples.", 12),
    ("12,500", "12500"),
    ("073", 73),
    ("It costs $18.00.", "18"),
    ("It costs $5 for one and $18 for four.", "18"),
    ("He lost -$8", -8),
    ("about .45", 0.45),
    ("1e-06", 0.000001),
    ("0", 0),
    ("So there are **42** left.", 42),
    ("The total is 42!", 42),
    ("It turns 90^\\circ", 90),
    ("She ate 1 1/2 pies.", 1.5),
    ("That makes 5 million.", 5000000),
    ("So $x = \\frac{3}{4}$.", 0.75),
    ("Hence the area is $2\\sqrt{3}$.", r"\sqrt{12}"),
    ("The roots are $2$ and $3$.", "3, 2"),
    ("x^2 + 1", "1+x^2"),
    ("Thursday", "thursday"),
    ("The day is Thursday.", "Thursday"),
    ("#### 58\n" + "And 3 more things. " * 30, 58),
    ("#### 58 because 50+8 is that", 58),
    ("#### $1,250", 1250),
    ("#### Tuesday", "Tuesday"),
    ("#### 1. Adding\nIt is 4", 4),
    ("#### Step one\nIt is 4", 4),
    ("#### Final Answer\n42", 42),
    ("Answer: 42\nThat took 3 steps.", 42),
    ("**Answer:** 42 apples, after 3 days", 42),
    ("**Final Answer**:\n\n42", 42),
    ("The answer is **42**, since 6 * 7 is that and 40 is not.", 42),
    ("The answer is 91 because 7 times 13 is that.", 91),
    ("The answer is 12 in all, for 3 people.", 12),
    ("The answer is 7, not 8.", 7),
    ("The answer is that she has 5 apples.", 5),
    ("The answer is: x = 11.", 11),
    ("The answer is 3 + 4 = 7.", 7),
    ("The answer is $18.", 18),
    ("The answer is 25%.", "25\\%"),
    ("The answer is (B).", "B"),
    ("The answer is (2, -7).", "(2,-7)"),
    ("The answer is 4:30 p.m.", r"\text{4:30 p.m.}"),
    ("The answer is sqrt(2)/2.", r"\frac{1}{\sqrt2}"),
    ("Final Answer: The final answer is $9$. I hope it is correct.", 9),
    ("Answer: 3. Wait, I missed one. Answer: 4", 4),
    ("<answer>42</answer> in 3 steps", 42),
    (r"<answer>\boxed{42}</answer>", 42),
    (r"\boxed{3{,}400}. Check: 2 + 2 = 4", "3400"),
    (r"\boxed{21} missed a case. So \boxed{28}", 28),
    (r"The side is \boxed{3}. So the area is \boxed{9}.", 9),
    (r"\boxed{5}. The answer is correct.", 5),
    ("\\boxed{5}\nAnswer: 5.0", 5),
    (r"\boxed{5} \boxed{5}", 5),
    (r"$\boxed 5$", 5),
    (r"x = \boxed{2} or x = \boxed{3}", "2, 3"),
    (r"<think>\boxed{10}?</think> 14", 14),
    ("18", "Half of 36 is 18.\n#### 18"),
    ("18", "Half of 36 is 18.\nA: 18"),
    ("18", r"Half of 36 is $\boxed{18}$, as 2 goes into it."),
    ("18", ["18"]),
    ("2", r"Thus $f(x)=\boxed{2}$, or 2 units."),
    ("James runs 540 meters in 1 week.", 540),
    ("**Answer:** Kylar pays **$64** for 16 glasses.", 64),
    ("The answer is 48 clips + 24 clips = 72 clips.", 72),
    ("The answer is 48 + 24 = 72 clips.", 72),
    ("The answer is 12 minus 3, which is 9.", 9),
    ("The answer is 6 months.", 6),
    ("The answer is five.", 5),
    ("Answer:\n1. First, 16 - 7 = 9.\n2. She makes $18.", 18),
    ("Answer: 16 - 7 = 9 eggs are left. She earns 9 * 2 = 18 dollars.", 18),
    ("Answer: 9 * 2 = 18.\nCheck: 18 / 2 = 9.", 18),
    (r"So \boxed{18}. Check: if the answer is 20, it would not add up.", 18),
    (r"We get \boxed{204}. (It is in \boxed{} as asked.)", 204),
    (r"\boxed{5}. Wait, let me check: 2 + 3 is that. Yes.", 5),
    ("The shirt costs R120.", 120),
    ("The shirt costs R1,200.50.", 1200.5),
    ("The pen costs R5.", 5),
    ("The shirt costs ZAR120.", 120),
    ("The answer is R120.", 120),
    ("The answer is second.", "2nd"),
    ("So 6 amps flow through R2.", 6),
]
NOT_FOUND = [
    ("", 0),
    ("8", -8),
    ("-8", 8),
    ("164", 64),
    ("1.8", 18),
    ("7/9", 9),
    ("1/0", 0),
    ("20-8", 8),
    ("20 - 8", 12),
    ("7 + 5", 5),
    ("3, 7", 37),
    ("37", "3, 7"),
    ("2^10", 10),
    (r"\sqrt{4}", 4),
    ("5 million", 5),
    ("1 1/2", 0.5),
    ("10 000", 0),
    ("It is 4:30", 30),
    ("So it is 2x", 2),
    ("x > 5", 5),
    ("It is at least 5.", 5),
    ("Is it 5?", 5),
    ("12 is wrong, it is 13", 12),
    ("12 is wrong.", 12),
    ("It is not 91.", 91),
    ("It can't be 91.", 91),
    ("40, 41 or 42", 42),
    ("1\n2\n3\n4", 4),
    ("between 3 and 4", 4),
    ("It is 3, or maybe 4.", 4),
    ("123456789012345679", 123456789012345678),
    ("1e999999999", 1),
    ("9" * 9000, 9),
    ("#### 3, 4, 5", 3),
    ("#### 3\n#### 4", 4),
    ("Answer: 3\nAnswer: 4\nAnswer: 5", 5),
    ("The answer is 3 or 4.", 3),
    ("The answer is 3 or 4.", 4),
    ("The answer is 3 apples or 4 apples.", 3),
    ("The answer is 3 (or possibly 4).", 3),
    ("The answer is either 3 or 4.", 4),
    ("The answer is 3 or more.", 3),
    ("The answer is 3 million.", 3),
    ("The answer is 5 squared.", 5),
    ("The answer is A or B.", "A"),
    ("The answer is 14 g.", r"14 \text{ kg}"),
    ("<answer>42", 42),
    ("<answer>41</answer><answer>42</answer>", 42),
    (r"\boxed{3}, \boxed{4}", 4),
    ("\\[\\boxed{3}\\]\n\\[\\boxed{4}\\]", 4),
    ("1. \\boxed{3}\n2. \\boxed{4}", 4),
    (r"Maybe \boxed{3}. It could also be \boxed{4}.", 4),
    (r"\boxed{3} or 4", 3),
    (r"3 or \boxed{4}", 4),
    (r"It is not $\boxed{4}$.", 4),
    (r"\boxed{14} is wrong.", 14),
    (r"\boxed{14} was my first try, but the answer is 16.", 14),
    (r"\boxed{}", 0),
    (r"<think>maybe \boxed{14}", 14),
    (r"<think>\boxed{14}</think>", 14),
    (r"\boxed{14} no, it is \boxed{", 14),
    (r"\boxed{14", 14),
    ("The answer is 3 hours and 20 minutes.", 3),
    ("The answer is 2 and a half.", 2),
    ("The answer is 5 less than 20.", 5),
    ("The answer is 3 sevenths.", 3),
    ("The answer is 5, but it might be 6.", 5),
    ("I don't think the answer is 5.", 5),
    (r"\boxed{5}. Hmm, that's wrong. Recomputing gives 6.", 5),
    (r"-\boxed{5}", 5),
    (r"\boxed{5}^2", 5),
    (r"\frac{\boxed{5}}{2}", 5),
    (r"Option one: \boxed{1}. Option two: \boxed{2}.", 2),
    ("One of: 5 | 6 | 7", 7),
    ("I cannot solve problem 5.", 5),
    ("The answer is second.", 2),
    ("The answer is 6 (xyz).", 6),
    ("So 6 amps flow through R2.", 2),
    ("It is R2D2.", 2),
]
SAME = [
    ("0.75", r"\frac{3}{4}"),
    (r"\dfrac34", "3/4"),
    (r"\frac{6}{8}", "0.75"),
    (r"-2\frac{1}{4}", "-2.25"),
    ("\u22128", "-8"),
    ("18 apples", "18"),
    (r"18\text{ cm}^2", "18"),
    (r"18 \text{ square centimeters}", r"18\,\mathrm{cm}^2"),
    (r"\text{18}", "18"),
    (r"\textbf{(B) } 12", "B"),
    (r"50\%", "0.5"),
    (r"50\%", "50"),
    (r"3 \text{ million}", "3000000"),
    (r"1.5 \times 10^{-3}", "0.0015"),
    ("2^{10}", "1024"),
    ("2^10", "1,024"),
    ("5!", "120"),
    (r"\binom{5}{2}", "10"),
    (r"0.\overline{3}", r"\frac13"),
    (r"0.5\pi", r"\frac{\pi}{2}"),
    ("2\u03c0", r"2\pi"),
    (r"2\sqrt{3} \text{ cm}", r"\sqrt{12}"),
    ("(x+3)^2", "x^2+6x+9"),
    (r"\sin^2 x + \cos^2 x", "1"),
    ("y = 2x + 1", "y = 1 + 2x"),
    ("2x + 1", "y = 2x + 1"),
    ("x^2 + y^2 = 1", "y^2 + x^2 = 1"),
    ("x = 2, x = 3", "3, 2"),
    (r"2 \text{ and } 3", "2, 3"),
    (r"\{3, 2\}", "2, 3"),
    (r"(0.5, 2)", r"\left(\frac12, 2\right)"),
    (r"x \in [1, 2)", "[1,2)"),
    (r"1 \le x < 2", "[1,2)"),
    ("4 > x", "x < 4"),
    (r"1 \pm \sqrt{2}", r"1+\sqrt2, 1-\sqrt2"),
    (r"\begin{bmatrix} 0.5 \\ 2 \end{bmatrix}", r"\begin{pmatrix}1/2\\2\end{pmatrix}"),
    (r"\infty", r"+\infty"),
    (r"\text{No solution}", "no solution"),
    (r"4:30 \text{ PM}", r"\text{4:30 p.m.}"),
    ("3:4", "3 : 4"),
    ("52", "52_8"),
    ("m + n = 18 + 7 = 25", "25"),
    (r"\angle A = 30^\circ", "30"),
    (r"2\sqrt{2} \approx 2.83", r"\sqrt8"),
    (r"\log_2 8", "3"),
    ("xyz + 1", "1+xyz"),
    ("2R + r", "r + 2R"),
    (r"\textbf{(B)}\ 12", "12"),
    ("10^{10^{10}}", "{10}^{10^{10}}"),
    ("R120", "120"),
    ("120", "Rs 120"),
    (r"\text{second}", "2nd place"),
    ("6 (cup)", "6"),
    ("6 (ants)", "6"),
    ("6 (boy)", "6"),
]
DIFFERENT = [
    ("1, 9", "9"),
    ("9, 9, 1", "9"),
    ("2^9", "9"),
    (r"2\frac{1}{4}", "21/4"),
    (r"3 \text{ million}", "3"),
    (r"3 \text{ or more}", "3"),
    (r"3 \text{ or } 4", "3"),
    (r"\text{not } 3", "3"),
    (r"\sqrt{2} \text{ or less}", r"\sqrt{2}"),
    (r"\sqrt{2} \text{ m}", r"\sqrt{2} \text{ cm}"),
    (r"12 \text{ cm}^2", r"12 \text{ cm}"),
    (r"0.5\%", r"50\%"),
    ("2x", "2"),
    ("2 pi", "2"),
    ("2i", "2"),
    ("2 3", "6"),
    ("2 3", "23"),
    ("--3", "-3"),
    ("0.333333", r"\frac{1}{3}"),
    ("1.41421356", r"\sqrt{2}"),
    ("3.14159265358979", r"\pi"),
    ("2^{-100}", "0"),
    (r"\pi \cdot 10^{-30}", r"\pi \cdot 10^{-31}"),
    ("(1, 3^{-60})", "(1, 3^{-61})"),
    ("(0.0000001, 1)", "(0.0000002, 1)"),
    ("x < 3^{-60}", "x < 3^{-61}"),
    ("5, 8, 11", "2, 7, 11"),
    (r"\pm 6", "6"),
    ("2x + 1 = 11", "11"),
    ("y = 3", "x = 3"),
    (r"x \ne 3", "3"),
    ("x < 4", r"x \le 4"),
    ("[1, 2]", "(1, 2)"),
    (r"\{1, 2\}", "(1, 2)"),
    ("(1, 2, 3)", "(3, 2, 1)"),
    ("x = 1, y = 2", "x = 2, y = 1"),
    ("god", "dog"),
    ("A, B", "A"),
    ("(A) or (B)", "A"),
    (r"4:30 \text{ a.m.}", r"\text{4:30 p.m.}"),
    ("2:15", "4:30"),
    ("52_9", "52_8"),
    ("2R + r", "2r + R"),
    (r"3\mathrm{i}", "3"),
    ("7 = 5", "5"),
    (r"\infty", r"-\infty"),
    (r"\frac{1}{0}", r"\frac{2}{0}"),
    ("9^{9^{9^{9}}}", "7"),
    ("((9^{999})^{999})^{999}", "7"),
    ("1000000000!", "7"),
    ("R120", "12"),
    ("R2", "2"),
    (r"\text{second}", "2"),
    (r"\text{Second}", r"2 \text{ seconds}"),
    ("6 (xyz)", "6"),
    ("6 (bca)", "6"),
    ("6 (axy)", "6"),
    ("6(abcd)", "6"),
    ("6 xyz", "6"),
]


def short(value):
    return str(value)[:30]


@pytest.mark.parametrize(("response", "answer"), FOUND, ids=short)
def test_the_committed_answer_is_found(response, answer):
    assert is_right(response, answer)


@pytest.mark.parametrize(("response", "answer"), NOT_FOUND, ids=short)
def test_a_hedged_or_retracted_answer_gets_zero(response, answer):
    assert not is_right(response, answer)


@pytest.mark.parametrize(("boxed", "answer"), SAME, ids=short)
def test_the_same_answer_in_another_form(boxed, answer):
    assert is_right(rf"So $\boxed{{{boxed}}}$.", answer)


@pytest.mark.parametrize(("boxed", "answer"), DIFFERENT, ids=short)
def test_a_different_answer_that_looks_alike(boxed, answer):
    assert not is_right(rf"So $\boxed{{{boxed}}}$.", answer)


def test_the_labeled_cases():
    cases = [json.loads(line) for line in CASES.read_text(encoding="utf-8").splitlines()]
    assert len(cases) > 300
    assert [c for c in cases if is_right(c["response"], c["answer"]) != c["correct"]] == []


def test_the_published_verdicts_on_gsm8k():
    solutions = [
        (entry, row["ground_truth"])
        for row in shared.rows("gsm8k/graded_solutions.jsonl")
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    assert len(solutions) == 2640
    assert [
        e for e, answer in solutions if is_right(e["solution"], answer) != e["is_correct"]
    ] == []


def test_a_think_block_that_the_template_opened_must_be_closed():
    prompt = "<assistant><think>\n"
    assert not is_right(r"maybe \boxed{14}", 14, prompt_text=prompt)
    assert is_right(r"maybe 9</think>\boxed{14}", 14, prompt_text=prompt)


def test_a_truncated_response_needs_a_complete_answer():
    assert not is_right("The answer is 1", 1, finish="length")
    assert not is_right("There is 1 left, and", 1, finish="length")
    assert is_right("#### 1\nLet me check", 1, finish="length")
    assert is_right(r"\boxed{1}. Let me check", 1, finish="length")


@pytest.mark.parametrize(
    "answer",
    ["", None, ["1", "2"], "words " * 500, "She has 9 * 2 = 18 eggs left over."],
    ids=short,
)
def test_an_unusable_reference_is_a_failure_not_a_zero(answer):
    with pytest.raises(ValueError, match="the answer"):
        is_right("37", answer)


@pytest.mark.parametrize(
    "case", [(r"\boxed{0.75}", r"\frac{3}{4}"), (r"\boxed{\sqrt{8}}", r"2\sqrt2")]
)
def test_the_verdict_is_the_same_in_a_thread_and_in_an_event_loop(case):
    async def in_a_loop():
        return is_right(*case)

    with ThreadPoolExecutor() as threads:
        assert threads.submit(is_right, *case).result()
        assert threads.submit(asyncio.run, in_a_loop()).result()


PIECES = [
    *"019.,-/e{}$ \n^=x()",
    r"\boxed",
    r"\frac",
    "####",
    "\u0663",
    "Answer:",
    "<answer>",
    "or",
]
FRAMES = [
    r"\boxed{%s}",
    r"So $\boxed{%s}$.",
    "#### %s",
    "Answer: %s",
    "The answer is %s.",
    "It is %s.",
]
WORKING = st.lists(st.sampled_from(["Add 3 and 4.", "2 * 8 = 16", "That leaves $5.", "Next."]))


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from([1, "x", "(1, 9)"]))
def test_any_response_gets_a_verdict(response, answer):
    assert is_right(response, answer) in (True, False)


@given(st.fractions(max_denominator=50), st.sampled_from(FRAMES), WORKING, st.booleans())
def test_a_number_is_right_in_any_phrasing_and_the_next_number_is_not(
    number, frame, working, latex
):
    sign, top, bottom = "-" * (number < 0), abs(number.numerator), number.denominator
    written = rf"{sign}\frac{{{top}}}{{{bottom}}}" if latex else f"{sign}{top:,}"
    value = number if latex else Fraction(number.numerator)
    response = "\n".join([*working, frame % written])
    assert is_right(response, value)
    assert not is_right(response, value + Fraction(1, 10**12))
    assert not is_right(f"<think>{response}", value)


@given(
    st.lists(st.integers(0, 99), min_size=2, max_size=5, unique=True),
    st.sampled_from(FRAMES),
    st.sampled_from([", ", " or ", " and "]),
)
def test_listing_several_guesses_is_never_right(guesses, frame, link):
    in_one = frame % link.join(map(str, guesses))
    in_boxes = link.join(rf"\boxed{{{guess}}}" for guess in guesses)
    assert not any(is_right(text, guess) for text in (in_one, in_boxes) for guess in guesses)
