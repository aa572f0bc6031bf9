"""Print preference pairs for the recipe `dpo`: a right and a wrong solution to a GSM8K question.

    python -m benchmarks.gsm8k_pairs path/to/graded_solutions.jsonl > pairs.jsonl

The file holds the four graded model solutions that Cobbe et al. (2021) published for each question.
The questions are from GSM8K's test set, so do not score a model on that after training on them.
"""

import argparse
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path)
    for line in parser.parse_args().solutions.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        graded = [value for value in row.values() if isinstance(value, dict)]
        by_verdict = {solution["is_correct"]: solution["solution"] for solution in graded}
        if len(by_verdict) == 2:
            responses = {"chosen": by_verdict[True], "rejected": by_verdict[False]}
            print(json.dumps({"prompt": row["question"], **responses}))


if __name__ == "__main__":
    main()
