"""A package of classic verifiers environments, as its users write them."""

import verifiers as vf
from datasets import Dataset


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def length(completion) -> float:
    return sum(len(message["content"] or "") for message in completion)


def correct(completion, answer, info) -> float:
    if completion[-1]["content"] == "raise":
        raise ConnectionError("the judge is down")
    return info["points"] * (completion[-1]["content"] == answer)


def load_environment(kind="tools", size=3):
    if kind == "gym":
        from verifiers.envs.integrations.reasoninggym_env import ReasoningGymEnv

        return ReasoningGymEnv("chain_sum", size, num_eval_examples=2)
    rows = [
        {"question": f"twice {n}?", "answer": f"{2 * n}", "info": {"n": n}} for n in range(size)
    ]
    dataset = Dataset.from_list(rows)
    if kind == "length":
        rubric = vf.Rubric([length, lambda info: info["n"]], [1, 100])
        train, held_out = dataset.select(range(1, size)), dataset.select([0])
        return vf.SingleTurnEnv(dataset=train, eval_dataset=held_out, rubric=rubric)
    rubric = vf.Rubric([correct, length], [1, 0.5])
    return vf.ToolEnv([double], dataset=dataset, rubric=rubric, system_prompt="Be brief.")
