"""The built-in curriculum, and adaptive group sizes."""

from collections import defaultdict

import numpy as np
import pytest

from burnish import Step, UserError
from burnish.config.load import load_config
from burnish.training.curriculum import choose_by_variance
from tests.support import outcome, parts, stock
from tests.training.test_task_sampler import flat_if_odd, interrupt_after_collecting

BOTH = {"task_sampler": "curriculum", "rollout.screening_samples": 2}


def choose(tasks, state, results=(), count=1, seed=0, chosen=(), **options):
    results = [{"index": index, "rewards": rewards} for index, rewards in results]
    rng, logged = np.random.default_rng(seed), {}
    indices = choose_by_variance(
        tasks, count, rng, state, results, chosen, logged.__setitem__, **options
    )
    return indices, logged


def groups_of(run, step):
    groups = defaultdict(list)
    for row in stock.rollouts(run.dir, step):
        groups[row["group"]].append(row)
    return list(groups.values())


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-700, 0.5)])
def test_tasks_are_chosen_by_the_variance_of_their_rewards(low, high):
    """The variances are 0, 1/2, unknown and 0, so the overall one is 0.45 / 2.71.

    The estimates are then 0.0332, 0.4332, 0.1661 and 0.0332, and a tenth is spread evenly.
    """
    tasks, state = [{}] * 4, {}
    choose(tasks, state, [(0, [high, high]), (1, [low, None, high]), (3, [low, low])])
    indices, logged = choose(tasks, state, count=20_000)
    expected = [0.070, 0.611, 0.250, 0.070]
    assert np.bincount(indices) / 20_000 == pytest.approx(expected, abs=0.01)
    assert logged["seen"] == 0.75
    assert logged["revisits"] == pytest.approx(0.75, abs=0.01)
    assert logged["effective_share"] == pytest.approx(0.562, abs=0.001)
    assert sorted(choose(tasks, state, count=2, chosen=[1, 2])[0]) == [0, 3]


def test_a_category_guides_the_choice_among_a_million_unseen_tasks():
    class Tasks:
        reads = 0

        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            self.reads += 1
            return {"level": index % 4}

    def share_of_useful(**options):
        tasks, state, indices = Tasks(), {}, []
        for step in range(4):
            results = [(index, [0, int(index % 4 == 1)]) for index in indices]
            indices, _ = choose(tasks, state, results, count=64, seed=step, **options)
        assert tasks.reads < 5000
        return np.mean(indices % 4 == 1)

    assert share_of_useful() < 0.4 < 0.65 < share_of_useful(group_by="level")
    with pytest.raises(ValueError, match="no column `lvl`"):
        share_of_useful(group_by="lvl")


def test_screening_samples_the_same_responses_but_stops_flat_groups(train, tmp_path):
    def group_size(completions):
        return [len(completions)] * len(completions)

    settings = {"reward": [flat_if_odd, group_size], "rollout.prompts_per_step": 6}
    settings |= {"train.steps": 1}
    full = groups_of(train(settings | {"run.dir": tmp_path / "full"}), 1)
    run = train(settings | {"rollout.screening_samples": 2})
    screened, metrics = groups_of(run, 1), run.metrics[1]
    assert {len(group) for group in screened} == {2, 4}
    for whole, group in zip(full, screened, strict=True):
        if whole[0]["reward"] == whole[1]["reward"]:
            assert [(x["response_ids"], x["reward"]) for x in group] == [
                (x["response_ids"], 1 + 2) for x in whole[:2]
            ]
        else:
            for name in ("response_ids", "reward", "advantage"):
                assert [x[name] for x in group] == [x[name] for x in whole]
    rows = [row for group in screened for row in group]
    assert metrics["tokens/generated"] == sum(len(row["response_ids"]) for row in rows)
    assert metrics["sampling/group_size"] == len(rows) / 6
    first = [row["reward"] for group in screened for row in group[:2]]
    assert metrics["reward/mean"] == pytest.approx(np.mean(first))


def test_both_resume_exactly_with_dynamic_sampling(train, tmp_path, monkeypatch):
    settings = BOTH | {"reward": flat_if_odd, "algorithm.dynamic_sampling": True, "train.steps": 3}
    settings |= {"task_sampler.options": {"group_by": "answer"}}
    whole = train(settings | {"run.dir": tmp_path / "whole"})
    assert [len(group) for group in groups_of(whole, 1)] == [4, 4, 4]
    assert whole.metrics[1]["sampling/group_size"] < 4
    assert whole.metrics[1]["task_sampler/seen"] == 0 < whole.metrics[2]["task_sampler/seen"]

    interrupt_after_collecting(monkeypatch, at=3)
    with pytest.raises(KeyboardInterrupt):
        train(settings)
    assert outcome.everything(train(settings).dir) == outcome.everything(whole.dir)


class FlatIfOdd(parts.Echo):
    def reset(self, prompt, answer):
        self.is_flat = answer % 2
        return super().reset(prompt)

    def step(self, reply):
        step = super().step(reply)
        return Step(step.observation, 0 if self.is_flat else step.reward, step.done)


@pytest.mark.ranks
def test_both_work_with_an_environment_a_lag_and_two_ranks(train):
    settings = BOTH | {"env": FlatIfOdd, "reward": [], "rollout.max_lag": 1, "parallel.data": 2}
    run = train(settings | {"train.steps": 3})
    groups = [group for step in (1, 2, 3) for group in groups_of(run, step)]
    sizes = {(group[0]["reward"] > 0, len({x["sample"] for x in group})) for group in groups}
    assert sizes == {(True, 4), (False, 2)}
    assert [x["task_sampler/seen"] for x in run.metrics[1:]] == [0, 0, 0.3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.screening_samples": 8}, "less than `rollout.samples_per_prompt`"),
        ({"algorithm": "sft", "task_sampler": "curriculum"}, "needs an RL algorithm"),
        (BOTH | {"task_sampler.options": {"explore": 0}}, "explore` must be a number above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_config(None, {"model": "m", "data": "tasks.jsonl"} | settings)
