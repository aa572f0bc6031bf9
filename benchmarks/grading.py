"""Compare the `math` reward with plain math-verify, by wrong verdicts and verdicts per second.

python -m benchmarks.grading path/to/graded_solutions.jsonl

The file is GSM8K's example_model_solutions.jsonl (Cobbe et al. 2021), or some of its lines.
"""

import argparse
import json
import time
from pathlib import Path

from math_verify import parse, verify

from burnish.rewards.math.extraction import is_right

LABELED = Path(__file__).parents[1] / "tests/rewards/data/maths.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("solutions", type=Path)
    published = [
        (entry["solution"], row["ground_truth"].rpartition("A: ")[2], entry["is_correct"])
        for row in _rows(parser.parse_args().solutions)
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    labeled = [(row["response"], row["answer"], row["correct"]) for row in _rows(LABELED)]
    print("| Cases | Grader | False accepts | False rejects | Verdicts a second |")
    print("|---|---|---|---|---|")
    for name, cases in (("published", published), ("model-labelled", labeled)):
        for grader, judge in (("`math`", is_right), ("math-verify", _math_verify)):
            started = time.perf_counter()
            verdicts = [(judge(response, answer), right) for response, answer, right in cases]
            rate = len(cases) / (time.perf_counter() - started)
            accepts, rejects = verdicts.count((True, False)), verdicts.count((False, True))
            print(f"| {len(cases)} {name} | {grader} | {accepts} | {rejects} | {rate:.0f} |")


def _math_verify(response: str, answer: str) -> bool:
    return verify(parse(f"${answer}$"), parse(response))


def _rows(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


if __name__ == "__main__":
    main()
