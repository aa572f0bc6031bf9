"""The entry point of `burnish eval`: runs the same tasks on one model or two, and scores them.

Importing torch is slow, so it happens only after the user's input has been checked.
"""

import json
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path

from burnish.config.load import config_tree
from burnish.config.schema import Config
from burnish.data import splits
from burnish.data.sources import DataSource
from burnish.data.splits import Splits, load_sources, read_splits
from burnish.errors import UserError
from burnish.launch.episodes import EpisodeSpec, load_episode_spec
from burnish.launch.inputs import check_choice_answers, load_tasks
from burnish.redaction import public_name
from burnish.rewards.grading import Grader
from burnish.rewards.reward_function import rewards_by_source
from burnish.runs.identity import read_config, read_identity
from burnish.runs.migrations import migrate_data_config, row_migration
from burnish.runs.tables import write_groups
from burnish.telemetry.console import log_level, printable
from burnish.tools.evaluation.scores import compare_models, format_scores, score_groups
from burnish.tools.evaluation.settings import check_new_file, configure_baseline
from burnish.tools.saved_models import find_run, find_split_version, open_saved_models
from burnish.types import Group

log = logging.getLogger(__name__)

_JSON_FORMAT = 1


def run_evaluation(
    config: Config,
    against: str | None,
    limit: int | None,
    passing: float,
    responses: Path | None,
    as_json: bool,
) -> Iterator[str]:
    """Run `burnish eval` with these flags: generate and grade responses, and yield the output."""
    responses = responses and responses.expanduser()
    if responses:
        check_new_file("--responses", responses, ".parquet")
    env_spec = load_episode_spec(config, {})
    train_sources, sources = _load_eval_tasks(config, env_spec)
    first, rest = (train_sources, sources) if train_sources else (sources, [])
    check_choice_answers(first, rest, config)
    rewards = rewards_by_source(first, config.reward, {}, rest)
    for source in sources:
        env_spec.check(source.example_tasks()[0])
    sources = [source.head(limit) for source in sources]

    models = [config.model, *([configure_baseline(config.model, against)] if against else [])]
    runs = [find_run(str(model.name)) for model in models]
    trained = {run: _find_trained_tasks(run, sources) for run in dict.fromkeys(runs) if run}
    # Both models are resolved first, so that a wrong name fails before any generation starts.
    by_key = dict(zip(("`model.name`", "--against"), models, strict=False))
    with Grader(rewards, config.grading) as grader, open_saved_models(config, by_key) as configs:
        groups = [_generate_responses(x, sources, env_spec, grader) for x in configs]
    if responses:
        write_groups(responses.absolute(), groups[0])

    scores = []
    for model, run, own in zip(models, runs, groups, strict=True):
        seen = trained[run] if run else None
        count = None if seen is None else sum((g.task.source, g.task.origin) in seen for g in own)
        about = {"model": public_name(str(model.name)), "trained_on": count}
        scores.append(about | score_groups(own, passing))
    settings = {
        "rewards": list(dict.fromkeys(r.config.name for s in sources for r in rewards[s.name])),
        "env": config.env.name and public_name(config.env.name),
        "agent": config.agent.name or shlex.join(config_tree(config)["agent"]["command"]) or None,
        "passing": passing,
        "max_new_tokens": config.rollout.max_new_tokens,
        "seed": config.run.seed,
        **config_tree(config)["eval"],
        **vars(config.eval_sampling.distribution),
    }
    result = {"format": _JSON_FORMAT, "settings": settings, **scores[0]}
    if against:
        result |= {"against": scores[1], "difference": compare_models(*groups)}
    yield json.dumps(result) if as_json else printable("\n".join(format_scores(result)))


def _load_eval_tasks(config: Config, env_spec: EpisodeSpec) -> Splits:
    """Load the tasks to evaluate, and return them as the `val` split.

    `train` holds the training tasks, unless there are none or they are the tasks to evaluate. For a
    run from an older Burnish, the held-out tasks are read by that version's rules.
    """
    prompted, columns = env_spec.needs_prompts, env_spec.columns_taken()
    version = find_split_version(config, "val")
    data = migrate_data_config(config.data, version)
    migration = row_migration(version, config.algorithm)
    try:
        if data.train is None:
            return Splits([], load_sources(data, "data.val", prompted, env_columns=columns))
        loaded = read_splits(data, prompted, env_columns=columns, migration=migration)
    except UserError as error:
        is_missing_run_file = "there is no file" in str(error) and find_run(str(config.model.name))
        hint = " A run's own paths are relative to the folder that it was started in."
        raise UserError(f"{error}{hint if is_missing_run_file else ''}") from None
    if not loaded.val:
        log.warning("There are no held-out tasks, so the tasks of `data.train` are evaluated.")
    return loaded if loaded.val else Splits([], loaded.train)


def _find_trained_tasks(run: Path, sources: list[DataSource]) -> set[tuple[str, str]] | None:
    """Return the source and origin of each task in `sources` whose prompt the run trained on.

    Returns None if the run's data is no longer what it trained on, or cannot be read.
    """
    identity = read_identity(run)
    try:
        # Messages about the run's training data would seem to be about the evaluation tasks.
        with log_level("burnish.data", logging.ERROR):
            trained = load_tasks(read_config(run), identity.split_version).train
    except UserError:
        log.info("The data of %s cannot be read, so its overlap with these tasks is unknown.", run)
        return None
    if splits.fingerprint(trained) != identity.inputs.get("data.train"):
        changed = f"The data of {run} has changed since it was trained"
        log.warning("%s, so its overlap with these tasks is unknown.", changed)
        return None
    seen = [task for source in sources for task in source.where(source.trained_on_mask(trained))]
    if seen:
        share = f"{len(seen)} of the {sum(map(len, sources))} tasks"
        log.warning("%s are in the training data of %s, such as %s.", share, run, seen[0].origin)
    return {(task.source, task.origin) for task in seen}


def _generate_responses(
    config: Config, sources: list[DataSource], env_spec: EpisodeSpec, grader: Grader
) -> list[Group]:
    """Load `config.model`, and return one group of graded responses for each task.

    The sampling seed is that of the evaluations during training, so a run's scores are reproduced.
    """
    from burnish.tools.evaluation.sampling import open_collector

    sampling = config.eval_sampling
    with open_collector(config, sources, "evaluation", env_spec, grader) as (collector, tasks):
        total = len(tasks) * sampling.samples
        log.info("Evaluating %d tasks, with %d responses in all.", len(tasks), total)
        return collector.collect(tasks, sampling, (config.run.seed, 0))
