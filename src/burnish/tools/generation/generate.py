"""The entry point of `burnish generate`: samples responses, then selects and writes them.

Importing torch is slow, so it happens only after the user's input has been checked.
"""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from burnish.chat.image_parts import to_openai_messages
from burnish.config.keys import flatten
from burnish.config.load import config_tree
from burnish.config.rules import is_under
from burnish.config.schema import Config
from burnish.data import splits
from burnish.data.sources import DataSource
from burnish.errors import UserError
from burnish.launch.episodes import EpisodeSpec, load_episode_spec
from burnish.launch.inputs import check_choice_answers
from burnish.launch.provenance import fingerprint_model_files
from burnish.redaction import redact_known
from burnish.rewards.grading import Grader
from burnish.rewards.reward_function import rewards_by_source
from burnish.rollout.collector import RolloutCollector, seed_groups
from burnish.runs.atomic import atomic_output
from burnish.runs.formats import digest_json
from burnish.runs.identity import FREE_KEYS
from burnish.runs.migrations import migrate_data_config, row_migration
from burnish.telemetry.console import printable, warn_of_redacted_output
from burnish.tools.evaluation.settings import check_new_file
from burnish.tools.generation.journal import Journal, OutputRow, open_journal
from burnish.tools.saved_models import find_split_version, open_saved_models
from burnish.types import Group, Message, Sampling, TokenizedTask, ToolSchema

log = logging.getLogger(__name__)

_FIRST_BATCH_TASKS = 8
"""The number of tasks in the first batch. It is small, so that a broken reward fails early."""
_BATCH_RESPONSES = 4096


class Selection(NamedTuple):
    """Which of a task's responses are written."""

    best: bool
    correct: bool
    passing: float
    unfinished: bool = False
    """Whether to keep the responses that a length limit or an error ended."""

    @property
    def needs_reward(self) -> bool:
        return self.best or self.correct

    def apply(self, rows: list[OutputRow]) -> list[OutputRow]:
        """Return those of one task's responses that should be written.

        Unfinished responses are dropped by default, since SFT on them teaches a model to stop
        early.
        """
        rows = [row for row in rows if self.unfinished or row["finish"] == "stop"]
        if not self.needs_reward:
            return rows
        least = self.passing - 1e-9 if self.correct else -math.inf
        usable = (row for row in rows if row["reward"] is not None)
        kept = [row for row in usable if row["reward"] >= least]
        return [max(kept, key=lambda row: row["reward"])] if self.best and kept else kept


def run_generation(
    config: Config, output: Path, selection: Selection, limit: int | None
) -> Iterator[str]:
    """Run `burnish generate`, or resume it, and yield the lines to print."""
    output = output.expanduser().absolute()
    check_new_file("--output", output, ".jsonl")
    env_spec = load_episode_spec(config, {})
    sources = _load_sources(config, env_spec)
    check_choice_answers(sources, [], config)
    rewards = rewards_by_source(sources, config.reward, {})
    for source in sources:
        env_spec.check(source.example_tasks()[0])
    sources = [source.head(limit) for source in sources]

    from burnish.tools.evaluation.sampling import open_collector

    with open_journal(output) as journal:
        with (
            Grader(rewards, config.grading) as grader,
            open_saved_models(config, {"`model.name`": config.model}) as (loadable,),
            open_collector(loadable, sources, "input", env_spec, grader) as (collector, tasks),
        ):
            journal.begin(_describe_job(config, loadable, sources))
            _sample(config, collector, tasks, journal)
        summary = _write_output(journal, output, selection)
        journal.path.unlink()
    yield printable(summary)


def _load_sources(config: Config, env_spec: EpisodeSpec) -> list[DataSource]:
    """Load the training tasks without the held-out tasks, which must not become SFT data."""
    prompted, columns = env_spec.needs_prompts, env_spec.columns_taken()
    version = find_split_version(config, "train", "val")
    data, old = migrate_data_config(config.data, version), row_migration(version, config.algorithm)
    migration = old._replace(removes_overlap=True) if old else None
    tasks = splits.load_splits(data, prompted, env_columns=columns, migration=migration)
    return list(filter(len, tasks.train))


def _describe_job(config: Config, loaded: Config, sources: list[DataSource]) -> dict[str, Any]:
    """Return digests of the settings, the model's files and the data, which a resume must match."""
    settings = {
        key: value
        for key, value in flatten(config_tree(config)).items()
        if key not in FREE_KEYS and not is_under(key, "model.name")
    }
    contents = {"model": fingerprint_model_files(loaded), "data": splits.fingerprint(sources)}
    return {key: digest_json(value) for key, value in (settings | contents).items()}


def _sample(
    config: Config, collector: RolloutCollector, tasks: Sequence[TokenizedTask], journal: Journal
) -> None:
    """Sample and grade the tasks that the journal lacks, and add each as soon as it is finished."""
    rollout, requests = config.rollout, seed_groups(tasks, (config.run.seed, 0))
    samples = rollout.samples_per_prompt
    sampling = Sampling(rollout.distribution, samples, rollout.max_new_tokens, rollout.stop)
    todo = [index for index in range(len(requests)) if index not in journal.done]
    if journal.done:
        log.info("Resuming: %s already holds %d tasks.", journal.path, len(journal.done))
    log.info("Sampling %d responses to %d tasks.", len(todo) * samples, len(todo))
    size, redacted_tasks = _FIRST_BATCH_TASKS, 0
    while todo:
        batch, todo = todo[:size], todo[size:]
        with collector.open(sampling) as running:
            running.start(requests[index] for index in batch)
            for number, group in running.as_graded():
                failed = any(episode.grade.fault for episode in group.episodes)
                rows = _make_rows(group, collector.chat.tools_for(group.task))
                redacted = redact_known(rows)
                redacted_tasks += redacted != rows
                journal.add(batch[number], redacted, failed)
            running.finish()
        size = math.ceil(_BATCH_RESPONSES / samples)
    warn_of_redacted_output(redacted_tasks, "tasks")


def _make_rows(group: Group, tools: list[ToolSchema]) -> list[OutputRow]:
    """Make a row of SFT data for each of a task's responses.

    The task's own columns are nested under `row`. At the top level, SFT would mistake a column such
    as `prompt` for its input.
    """
    return [
        {
            "messages": to_openai_messages(
                _mask_given_turns(episode.messages, int(episode.counts.get("turns", 1)))
            ),
            **({"tools": tools} if tools else {}),
            "reward": episode.grade.reward,
            "finish": episode.finish,
            "task": group.task.origin,
            "sample": sample,
            "row": dict(group.task.columns),
        }
        for sample, episode in enumerate(group.episodes)
        if episode.messages  # An environment may crash before the first reply.
    ]


def _mask_given_turns(messages: Sequence[Message], sampled: int) -> list[Message]:
    """Give a weight of 0 to the assistant turns that came with the prompt, so SFT skips them.

    `sampled` is the number of assistant turns, at the end, that the model generated.
    """
    given = [n for n, message in enumerate(messages) if message["role"] == "assistant"][:-sampled]
    return [x | {"weight": 0} if n in given else x for n, x in enumerate(messages)]


def _describe_unfinished(counts: Counter[str], selection: Selection) -> str:
    """Say how many responses did not finish, and what is done with them. Empty if all finished."""
    causes = {"length": "were cut off at the length limit", "error": "ended in an error"}
    found = " and ".join(f"{counts[x]} {cause}" for x, cause in causes.items() if counts[x])
    if not found:
        return ""
    if selection.unfinished:
        return f" {found}. SFT on those would teach the model to stop early."
    return f" {found}. They are left out, unless you give --keep-unfinished."


def _write_output(journal: Journal, output: Path, selection: Selection) -> str:
    """Write the selected responses in the order of their tasks. Returns a summary."""
    counts = Counter[str]()
    with atomic_output(output) as partial:
        # The escape for a lone surrogate, which a row's text may hold, is valid in JSON too.
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for rows in journal.tasks():
                kept = selection.apply(rows)
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in kept)
                counts.update(tasks=1, answered=bool(kept), sampled=len(rows), kept=len(kept))
                counts.update(row["finish"] for row in rows)
        cut = _describe_unfinished(counts, selection)
        if not counts["kept"]:
            raise UserError(
                f"None of the {counts['sampled']} responses would be kept.{cut} They are in "
                f"{journal.path}. To select from them again, repeat the command with a lower "
                "--passing, without --correct and --best, or with --keep-unfinished."
            )
        if output.exists():
            raise UserError(
                f"{output} has been created in the meantime. Move it away and repeat the command, "
                f"which will take the responses from {journal.path}."
            )
    return (
        f"Sampled {counts['sampled']} responses to {counts['tasks']} tasks.{cut}\n"
        f"Wrote {counts['kept']} responses to {counts['answered']} tasks to {output}"
    )
