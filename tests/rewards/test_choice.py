"""How the `choice` reward reads the end of a worked answer. The cases are model-labelled."""

import pytest

from tests.support.grading import score

WORKING = "Three crates of 14 hold 42 pears.\n"
OPTIONS = "A) 28 is too few.\nB) 14 is one crate.\nC) 42 fits.\nD) 56 is too many.\n"

PICKS_C = [
    "C",
    "c",
    "(C)",
    "**C**",
    "C) 42",
    "Answer C",
    "answer c",
    "Answer C.\nI hope that helps!",
    "Answer C because 3 * 14 = 42.",
    "Answer = C",
    "Answer - (C) 42",
    "Answer: [C]",
    "**Answer** C",
    "Ans: C",
    "Ans. C",
    "ANS: option C",
    "Final answer C",
    "Correct option: C",
    "Option C",
    "So C.",
    "Therefore, (C).",
    "C is correct.",
    "It must be C.",
    "Hence, the correct answer will be (C)",
    "The answer should be option C.",
    "The answer is the third one, C. It is a multiple of 14.",
    "Answer B: too few.\nAnswer C: fits.\nAnswer D: too many.\nSo I pick C.",
    "A: 28\nB: 14\nC: 42\n\nThe correct option is C.",
    "Answer: C = 42. That is 3 * 14 = 42.",
    "Answer A\nNo, I miscounted the crates.\nAnswer C",
    r"\boxed{C}. This answer is larger than B.",
    r"\boxed{C}. Checking the answer: B would need one crate.",
    r"\boxed{B}. But I miscounted, so the answer is C.",
    r"There are \boxed{42}, so the answer is (C).",
    "The answer is 'C'.",
    "This corresponds to option C.",
    "It turns out to be C.",
    "The answer is C. Do not pick answer B.",
    "Answer: C\n\nWe can rule out answer B.",
    "Answer: C\n\nIncorrect answer: B",
    "The answer is C.\n\nA tempting choice is answer B.",
]
PICKS_NOTHING = [
    "Wrong answer - B",
    "The incorrect option - B",
    "We can eliminate option C.",
    "Many students wrongly pick answer C.",
    "The patient will be given vitamin B.",
    "The disease is hepatitis B.",
    "The temperature must be 100 degrees C.",
    "The answer is 'B' or 'C'.",
    "Answer B or C",
    "Ans: B, C",
    "Answer B\nAnswer C",
    "B\nC",
    "A: B",
    "B) 14\nC) 42",
    "Answer C is wrong.",
    "Answer C?",
    "I would not answer C",
    "The answer will not be C.",
    "It cannot be C.",
    "So C is ruled out.",
    "So C turns out to be false.",
    "Thus C comes out too large.",
    "It might be C.",
    "C) 56 is wrong.",
    "Answer Carefully",
    "Answer a question at a time.",
    "Pears have vitamin C",
    "They are kept at 4 C",
]


def letters_that_score(response, finish="stop"):
    return [letter for letter in "ABCD" if score("choice", response, letter, finish)]


@pytest.mark.parametrize("ending", PICKS_C)
def test_an_everyday_ending_picks_its_letter(ending):
    assert letters_that_score(WORKING + ending) == ["C"]


@pytest.mark.parametrize("ending", PICKS_NOTHING)
def test_an_ending_that_hedges_or_only_mentions_a_letter_picks_nothing(ending):
    assert letters_that_score(WORKING + ending) == []


@pytest.mark.parametrize("ending", ["Answer C", "\nC", "So C."])
def test_an_ending_counts_after_a_review_of_the_options(ending):
    assert letters_that_score(OPTIONS + ending) == ["C"]
    assert letters_that_score(OPTIONS) == []


@pytest.mark.parametrize("ending", ["C", "Answer C", "Ans: C"])
def test_the_last_letter_of_a_truncated_response_may_begin_a_word(ending):
    assert letters_that_score(WORKING + ending, "length") == []
