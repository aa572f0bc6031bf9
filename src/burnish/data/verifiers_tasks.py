"""Loads a verifiers environment, and reads its tasks for the data source `verifiers:ID`.

The library has two kinds of environment. A classic environment is a package with
`load_environment`, and runs in this process. A taskset (`verifiers.v1`) is run by a harness
program, inside a runtime such as Docker.
"""

import copy
import importlib.util
import json
import signal
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from burnish.data.readers.rows import Row
from burnish.errors import UserError, first_line, import_extra

TASK_COLUMN = "task_data"
"""The column that holds a taskset's task as JSON. The task's fields are not columns of their own,
because names such as `image` have another meaning in a row."""
_MAX_ENDLESS_TASKS = 2000


def load_environment(env_id: str, options: Mapping[str, Any]) -> Any:
    """Load the installed environment `env_id`. The data source and the agent share one instance."""
    return _load(env_id, json.dumps(options, sort_keys=True))


def read_package_source(env_id: str) -> bytes:
    """Return the contents of an installed environment's Python files, to fingerprint."""
    name = _module_name(env_id)
    find = importlib.util.find_spec
    spec = find(name) or find(f"verifiers.v1.tasksets.{name}")
    assert spec
    folders = map(Path, spec.submodule_search_locations or ())
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return b"\0".join(file.read_bytes() for file in files or [Path(str(spec.origin))])


def is_taskset(environment: Any) -> bool:
    return hasattr(environment, "run_episode")


def read_tasks(env_id: str, query: Mapping[str, str], key: str) -> list[Row]:
    """Return an environment's training tasks, or its evaluation tasks if `key` is `data.val`."""
    where = f"`{key}`: verifiers:{env_id}"
    if query.keys() - {"options"}:
        raise UserError(f"{where} takes its options from `env.options`.")
    environment = load_environment(env_id, json.loads(unquote(query.get("options", "{}"))))
    held_out = key == "data.val"
    try:
        if is_taskset(environment):
            rows = None if held_out else _taskset_rows(environment.taskset)
        else:
            rows = environment.build_eval_dataset() if held_out else environment.build_dataset()
    except Exception as error:
        raise UserError(f"{where} did not load its tasks: {first_line(error)}") from error
    if rows is None:
        raise UserError(f"{where} has no {'evaluation' if held_out else 'training'} tasks.")
    return list(rows)


def _module_name(env_id: str) -> str:
    return env_id.rpartition("/")[2].partition("@")[0].replace("-", "_")


def _taskset_rows(taskset: Any) -> list[Row]:
    tasks = taskset.head(_MAX_ENDLESS_TASKS) if taskset.INFINITE else taskset
    return [{"prompt": x.data.prompt_text, TASK_COLUMN: x.data.model_dump_json()} for x in tasks]


@lru_cache(maxsize=1)
def _load(env_id: str, options: str) -> Any:
    where = f"The environment `verifiers:{env_id}`"
    verifiers = import_extra("verifiers", "verifiers", where)
    name = _module_name(env_id)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        module = importlib.import_module(name) if importlib.util.find_spec(name) else None
        if hasattr(module, "load_environment"):
            return verifiers.load_environment(name, **json.loads(options))
        if not (module or importlib.util.find_spec(f"verifiers.v1.tasksets.{name}")):
            raise UserError(f"{where} is not installed. Install its package, `{name}`, first.")
        return _load_taskset(env_id, json.loads(options), where)
    except UserError:
        raise
    except Exception as error:
        # Join the lines, since a Pydantic error has several.
        reason = " ".join(str(error.__cause__ or error).split())
        raise UserError(f"{where} did not load: {first_line(ValueError(reason))}") from error
    finally:
        # A classic environment takes over these signals, and would exit without a checkpoint.
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _load_taskset(env_id: str, options: dict[str, Any], where: str) -> Any:
    """Load a `verifiers.v1` taskset that has one agent.

    Raises `UserError` if `options` leave the agent's runtime or a judge's URL to a default of the
    library, which could use a cloud service.
    """
    from verifiers import v1
    from verifiers.v1.configs.client import PRIME_INFERENCE_HOST

    given = options | {"taskset": {**options.get("taskset", {}), "id": env_id}}
    config = v1.resolve_env_config(copy.deepcopy(given))
    roles = [name for name, value in config if isinstance(value, v1.AgentConfig)]
    if len(roles) != 1:
        raise UserError(f"{where} has the agents {', '.join(roles)}. Only one can be trained.")
    if "type" not in options.get(roles[0], {}).get("runtime", {}):
        raise UserError(
            f"{where} is a taskset, whose harness may install packages and run the model's "
            f"commands. Choose where, as in 'env.options={{{roles[0]}: {{runtime: {{type: "
            "docker}}}'. The type `subprocess` uses this machine, with no isolation."
        )
    if PRIME_INFERENCE_HOST in config.model_dump_json() and PRIME_INFERENCE_HOST not in str(given):
        raise UserError(
            f"{where} has a judge that would send responses to {PRIME_INFERENCE_HOST} by default. "
            "Set the judge's `base_url` in `env.options`."
        )
    return v1.load_environment(config)
