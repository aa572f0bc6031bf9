"""Measure what a recipe's model scores before training, when neither length nor format can fail it.

    python -m benchmarks.untrained reasoning

This is for recipes whose answers are whole numbers. A gain over these scores is not format.
"""

import argparse
import re
from collections import Counter

import burnish
from benchmarks.learning import format_interval
from burnish.config.load import load_config
from burnish.launch.inputs import load_tasks
from burnish.rewards.math.extraction import is_right
from burnish.tools.evaluation.statistics import estimate_mean

_LIST = re.compile(r"\d+(?:,? (?:and )?\d+){2,}")


def is_leniently_right(response: str, answer: str) -> bool:
    """Accept the `math` reward's reading, and also the first or the last number outside a list."""
    numbers = re.findall(r"\d+", _LIST.sub("", response))
    return is_right(response, answer) or answer in numbers[:1] + numbers[-1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    options = parser.parse_args()
    config = load_config(options.recipe)
    tasks = [source[n] for source in load_tasks(config).val for n in range(len(source))]
    answers = [str(task.answer) for task in tasks]
    prompts = {"The recipe's": [task.prompt for task in tasks]}
    if not isinstance(tasks[0].prompt, str):
        prompts["The question alone"] = [task.prompt[-1:] for task in tasks]

    print("| Prompt | Right, leniently graded | Cut off | Tokens a response |\n|---|---|---|---|")
    rollout = {"samples_per_prompt": 1, "temperature": 0, "max_new_tokens": options.max_new_tokens}
    with burnish.Policy(str(config.model.name)) as policy:
        for name, batch in prompts.items():
            samples = [sample for (sample,) in policy.sample(batch, **rollout)]
            right = map(is_leniently_right, (sample.text for sample in samples), answers)
            score = format_interval(*estimate_mean(list(map(float, right)))[:3])
            cut_off = sum(sample.finish == "length" for sample in samples) / len(samples)
            length = sum(len(sample.response_ids) for sample in samples) / len(samples)
            print(f"| {name} | {score} | {cut_off:.0%} | {length:.0f} |", flush=True)
    print(f"The best constant answer scores {max(Counter(answers).values()) / len(answers):.1%}.")


if __name__ == "__main__":
    main()
