"""The public Python API: `burnish.train` and the `Run` that it returns."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.envs.env import Env
from burnish.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

_KEYS_ACCEPTING_OBJECTS = (
    "reward",
    "env",
    "agent",
    "tools",
    "estimator",
    "loss",
    "aggregation",
    "callbacks",
    "on_step_end",
    "on_evaluate",
    "on_save",
    "task_sampler",
    "optimizer",
    "schedule",
)


class Run:
    """A run's models, metrics and responses. `Run(dir)` opens any run, finished or not."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        from burnish.config.load import RUN_FILE
        from burnish.runs.identity import read_identity

        self.dir = Path(dir).expanduser()
        """The run folder, as a `Path`."""
        if not (self.dir / RUN_FILE).is_file():
            raise UserError(f"There is no run folder at {self.dir.absolute()}.")
        read_identity(self.dir)  # This rejects a run stored in a newer format.

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"

    @property
    def model_dir(self) -> Path:
        """The final weights and tokenizer, for `from_pretrained`. Absent until the run ends."""
        from burnish.runs.formats import MODEL

        return self.dir / MODEL

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The lines of `metrics.jsonl` as dicts. Entry n is step n. A null is read as NaN."""
        from burnish.runs.formats import METRICS
        from burnish.runs.history import History

        return History(self.dir / METRICS).records

    @property
    def checkpoints(self) -> dict[int, Path]:
        """The folders of the checkpoints that the run has kept, by step, oldest first."""
        from burnish.runs.formats import CHECKPOINTS, list_by_step

        return list_by_step(self.dir / CHECKPOINTS)

    @property
    def best_checkpoint(self) -> Path | None:
        """The kept checkpoint with the highest `val/reward` or the lowest `val/loss`.

        The earlier one wins a tie. It is None if no kept checkpoint was evaluated by the run's
        latest reward code.
        """
        from burnish.runs.results import best_checkpoint

        return best_checkpoint(self.dir)

    def rollouts(self, steps: int | Iterable[int] | None = None) -> "pa.Table":
        """Read the training responses of one step, several steps or, by default, all of them.

        The result is a `pyarrow.Table` with `step` and the stored columns. Call `to_pandas()` or
        `to_pylist()` on it. Asking for a step that is not stored is an error.
        """
        from burnish.runs.formats import ROLLOUTS
        from burnish.runs.results import read_responses

        return read_responses(self.dir / ROLLOUTS, steps)

    def evaluations(self, steps: int | Iterable[int] | None = None) -> "pa.Table":
        """Read the responses to the held-out tasks, in the same form as `rollouts`."""
        from burnish.runs.formats import EVALS
        from burnish.runs.results import read_responses

        return read_responses(self.dir / EVALS, steps)


def train(config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train a model, or resume the run that the same call started.

        burnish.train(model="...", data="train.jsonl", reward=my_function, train={"steps": 20})

    Training runs in the calling process, and rewards that are not `async` run in worker processes.
    A script needs no `if __name__ == "__main__"` for them. Progress goes to standard error through
    the `burnish` logger. For less output, set that logger's level to `WARNING`.

    Args:
        config: A recipe's name or a YAML file.
        **settings: Sections of the config, which override `config`. Each is a dict, or the value of
            the section's first key. `${VAR}` is not expanded in them.

            For a reward, an environment, an agent, a tool, a hook or a part of the algorithm, you
            can pass the function or class itself. It may be a lambda, a closure, or defined in a
            notebook. For data, you can pass a `datasets.Dataset`, a pandas DataFrame or a list of
            dicts. `model` also takes a loaded `transformers` or PEFT model, a tokenizer and a
            `LoraConfig`. A loaded model is copied, and stays unchanged.

    Raises:
        UserError: There is a mistake in the settings, data, model, reward or environment.
        BurnishError: The run cannot continue for another reason.
        KeyboardInterrupt: After Ctrl-C or a notebook's interrupt, once the run has been saved.
        SystemExit: With the status 143 after SIGTERM, once the run has been saved. Signals are
            handled only if you call `train` from the main thread.
    """
    # Imported here so that `import burnish` and `burnish --help` stay fast.
    from burnish.config.syntax import check_limits
    from burnish.data.in_memory import register_tables
    from burnish.launch.initial_model import load_training_config
    from burnish.launch.start import start
    from burnish.redaction import redacting_errors

    with redacting_errors():
        tables: dict[str, Any] = {}
        settings = {key: _name_tables(value, key, tables) for key, value in settings.items()}
        # This comes next, because `_by_name` would recurse forever on a dict that contains itself.
        check_limits(settings)
        given: dict[str, Callable[..., Any]] = {}
        settings = _by_name(settings, given)
        if not isinstance(config, str | os.PathLike | None):
            raise UserError(
                f"`config` should be a recipe's name or a YAML file, not a {type(config).__name__}."
                ' Pass settings as keywords, as in model="NAME_OR_FOLDER".'
            )
        source = None if config is None else os.fspath(config)
        with register_tables(tables):
            return Run(start(load_training_config(source, settings), given))


def _name_tables(value: Any, key: str, tables: dict[str, Any]) -> Any:
    """Replace each in-memory dataset in `value`, the setting `key`, with a `memory:` location.

    The dataset is added to `tables` under that location.
    """
    from burnish.config.load import SOURCE_KEYS
    from burnish.config.schema import DataConfig
    from burnish.data.in_memory import library_of

    def name_source(source: Any, in_path: bool = False) -> Any:
        if library_of(source) or _is_row_list(source, in_path):
            location = "memory:val" if key == "data.val" else "memory:train"
            location += f"-{len(tables) + 1}" if location in tables else ""
            tables[location] = source
            return location
        if isinstance(source, Mapping) and "path" in source and not in_path:
            return {**source, "path": name_source(source["path"], in_path=True)}
        return source

    is_dict = key in ("data", *SOURCE_KEYS) and isinstance(value, Mapping) and not library_of(value)
    is_columns = is_dict and value and all(isinstance(column, list) for column in value.values())
    if is_columns and not value.keys() & {"path", *DataConfig.model_fields}:
        raise UserError(
            f"`{key}` is a dict of lists, with no key `{'train' if key == 'data' else 'path'}`. If "
            "they are columns, as in a slice of a Dataset, pass `pandas.DataFrame(columns)`."
        )
    if key == "data" and is_dict:
        return {name: _name_tables(part, f"data.{name}", tables) for name, part in value.items()}
    if key not in ("data", *SOURCE_KEYS):
        return value
    if isinstance(value, list | tuple) and not _is_row_list(value, in_path=False):
        return [x if isinstance(x, list | tuple) else name_source(x) for x in value]
    return name_source(value)


def _is_row_list(value: Any, in_path: bool) -> bool:
    """Whether `value` is a list of rows, and not of sources such as `{"path": ..., "weight": 2}`.

    An entry with a misspelled key still counts as a source, so that the mistake is reported.
    """
    from burnish.config.fields import SourceConfig
    from burnish.data.in_memory import library_of

    first = value[0] if isinstance(value, list | tuple) and value else None
    if not isinstance(first, Mapping) or library_of(first):
        return False
    fields = list(SourceConfig.model_fields)
    only_fields = all(difflib.get_close_matches(str(name), fields, cutoff=0.8) for name in first)
    return in_path or not ("path" in first and only_fields)


def _by_name(value: Any, given: dict[str, Callable[..., Any]], key: str = "") -> Any:
    """Replace each function or class in `value` with a name, and add it to `given` by that name."""
    from burnish.plugins.serialization import name_object

    if isinstance(value, list | tuple):
        return [_by_name(part, given, key) for part in value]
    if isinstance(value, Mapping):
        return {name: _by_name(part, given, f"{key}.{name}") for name, part in value.items()}
    if isinstance(value, Env):
        raise UserError("`env`: pass the class, not an instance. Each episode gets one of its own.")
    if isinstance(value, Run) and key == ".run.fork_from":
        return value.dir
    owner = key.removesuffix(".name").rpartition(".")[2]
    is_function = callable(value) or isinstance(value, str | os.PathLike | None)
    if key.startswith(".callbacks") and owner in _KEYS_ACCEPTING_OBJECTS and not is_function:
        raise UserError(
            f"Callbacks are functions, and `{key[1:]}` has an object of type "
            f"`{type(value).__name__}`. Write one such as `def log(step, metrics): ...`, and pass "
            'callbacks={"on_step_end": log}. The other events are `on_evaluate` and `on_save`.'
        )
    if not callable(value) or owner not in _KEYS_ACCEPTING_OBJECTS:
        return value
    name = name_object(value)
    if given.get(name, value) is not value:  # two closures from one factory
        name += f"<{len(given) + 1}>"
    given[name] = value
    return name
