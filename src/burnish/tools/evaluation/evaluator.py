"""Putting the same tasks to one model, or to two."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from burnish.chat.templates import pinned_date
from burnish.config.load import config_tree
from burnish.config.schema import Config
from burnish.data.splits import Splits, load_sources, read_splits
from burnish.envs.adapter import EnvSpec
from burnish.errors import UserError
from burnish.redaction import public_name
from burnish.rewards.grading import Grader
from burnish.rewards.sources import rewards_by_source
from burnish.runs.identity import read_identity
from burnish.runs.tables import write_groups
from burnish.tools.evaluation.leakage import find_trained_tasks
from burnish.tools.evaluation.scores import Figures, compare, score
from burnish.tools.evaluation.settings import run_of
from burnish.types import Group

log = logging.getLogger(__name__)

FORMAT = 1
"""Of the JSON."""


class EvalOptions(NamedTuple):
    against: str | None = None
    limit: int | None = None
    passing: float = 1.0
    responses: Path | None = None


def examine(config: Config, options: EvalOptions) -> Figures:
    _check(options)
    setting = EnvSpec(config.env, {})
    trained, asked = _tasks(config, setting)
    first, rest = (trained, asked) if trained else (asked, [])
    rewards = rewards_by_source(first, config.reward, {}, rest)
    for source in asked:
        setting.check(source.samples()[0])
    asked = [source.where(np.arange(len(source)) < (options.limit or math.inf)) for source in asked]

    runs = [run_of(name) for name in (config.model.name, options.against) if name]
    seen = {run: find_trained_tasks(run, asked) for run in dict.fromkeys(runs) if run}

    from burnish.tools.evaluation.generation import ask, prepared  # last, since it imports torch

    other = config.model.model_copy(update={"name": options.against, "revision": None})
    models = [config.model, *([other] if options.against else [])]
    date = read_identity(runs[0]).template_date if runs[0] else None
    with pinned_date(date), Grader(rewards, config.grading) as grader, prepared(models) as loadable:
        configs = (config.model_copy(update={"model": model}) for model in loadable)
        groups: list[Sequence[Group]] = [ask(each, asked, setting, grader) for each in configs]
    if options.responses:
        write_groups(options.responses.expanduser().absolute(), groups[0])

    tree = config_tree(config)
    ours, *theirs = (
        {"model": public_name(str(model.name))}
        | {"trained_on": _count_trained(some, seen[run] if run else None)}
        | score(some, options.passing)
        for model, some, run in zip(models, groups, runs, strict=True)
    )
    settings = {
        "rewards": list(dict.fromkeys(r.config.name for s in asked for r in rewards[s.name])),
        "env": config.env.name,
        "passing": options.passing,
        "max_new_tokens": config.rollout.max_new_tokens,
        "seed": config.run.seed,
        **tree["eval"],
        **vars(config.eval_sampling.distribution),
    }
    comparison = {"against": theirs[0], "difference": compare(*groups)} if theirs else {}
    return {"format": FORMAT, "settings": settings, **ours, **comparison}


def _count_trained(groups: Sequence[Group], seen: set[tuple[str, str]] | None) -> int | None:
    return None if seen is None else sum((g.task.source, g.task.origin) in seen for g in groups)


def _check(options: EvalOptions) -> None:
    if not math.isfinite(options.passing):
        raise UserError("--passing should be a reward, such as 0.5.")
    if file := options.responses and options.responses.expanduser():
        if file.exists():
            raise UserError(f"--responses: {file} is in the way. Name a new file.")
        if file.suffix != ".parquet":
            raise UserError("--responses writes Parquet, so the name should end in .parquet.")
        if not file.parent.is_dir():
            raise UserError(f"--responses: there is no folder at {file.parent.absolute()}.")


def _tasks(config: Config, setting: EnvSpec) -> Splits:
    """Those under `val` are asked. They are the same in every version of the split."""
    needs_prompts, columns = not config.env.name, setting.reset_columns()
    try:
        if config.data.train is None:
            val = load_sources(config.data, "data.val", needs_prompts, env_columns=columns)
            return Splits([], val)
        splits = read_splits(config.data, needs_prompts, env_columns=columns)
    except UserError as error:
        lost = "there is no file" in str(error) and run_of(config.model.name or "")
        hint = " A run's own paths are relative to the folder that it was started in."
        raise UserError(f"{error}{hint if lost else ''}") from None
    if not splits.val:
        log.warning("No task is held out, so these are the tasks of `data.train`.")
    return splits if splits.val else Splits([], splits.train)
