"""Fingerprints of the code, data and models that a run's result depends on, for `run.json`."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from burnish.config.load import config_tree
from burnish.config.schema import Config
from burnish.data import splits
from burnish.envs.tools import Tool
from burnish.launch.inputs import RunInputs
from burnish.plugins.finding import Plugin
from burnish.plugins.fingerprint import Fingerprint, fingerprint
from burnish.plugins.serialization import ignoring_own_changes, name_object, unwrap_callable
from burnish.runs.code_changes import UserCode
from burnish.runs.identity import Identity, secret_digests


@dataclass(frozen=True)
class Provenance:
    """Fingerprints of a run's code and data, taken before models load. A resume must match them."""

    code: UserCode
    code_fingerprints: dict[str, Fingerprint]
    """The fingerprints of the user's `code`, an agent's scripts, and the files that rewards
    read."""
    data: dict[str, str]
    split_version: int
    template_date: str

    def identity(self, config: Config, models: Mapping[str, str]) -> Identity:
        """Build the record of settings and fingerprints that a resumed run must match.

        `models` has the models' fingerprints, by config key.
        """
        return Identity(
            settings=config_tree(config),
            secret_digests=secret_digests(config),
            inputs={**models, **self.data},
            code_fingerprints={name: x.digest for name, x in self.code_fingerprints.items()},
            value_digests={name: dict(x.by_name) for name, x in self.code_fingerprints.items()},
            split_version=self.split_version,
            template_date=self.template_date,
        )


@contextmanager
def fingerprinting_inputs(
    inputs: RunInputs, split_version: int, template_date: str
) -> Iterator[Provenance]:
    """Yield the fingerprints of the user's code and data, taken before any of that code runs.

    The run must train inside the block. If a function changes its own state meanwhile, a later run
    in this process still gets the function's original fingerprint.
    """
    env_spec, tasks = inputs.env_spec, inputs.tasks
    tools = {x.config.name: x for x in env_spec.tools.values() if isinstance(x, Tool)}
    code = {r.config.name: r.function for rewards in inputs.rewards.values() for r in rewards}
    code |= {name: tool.function for name, tool in tools.items()}
    code |= env_spec.user_code
    grading = set(code)
    code |= {p.name: p.function for p in inputs.algorithm.parts} if inputs.algorithm else {}
    code |= {hook.name: hook.function for hook in inputs.hooks.all}
    # Built-ins, whose names have no colon, are not the user's code.
    code = {name: function for name, function in code.items() if ":" in name}
    data = {
        "data.train": splits.fingerprint(tasks.train),
        "data.val": splits.fingerprint(tasks.val),
    }
    with ExitStack() as stack:
        fingerprints = _fingerprint_reward_files(inputs)
        fingerprints |= {name: fingerprint(text) for name, text in env_spec.sources.items()}
        # An MCP server's code is not available, so fingerprint only its tools' schemas.
        served = [x for x in env_spec.tools.values() if not isinstance(x, Tool)]
        fingerprints |= {f"tool {x.name}": fingerprint(x.schema) for x in served}
        for name, function in code.items():
            schema = tools[name].schema if name in tools else None
            digest = partial(fingerprint, function, schema, module=_module_of(function))
            fingerprints[name] = stack.enter_context(ignoring_own_changes(digest))
            stack.enter_context(ignoring_own_changes(partial(name_object, function)))
        user_code = UserCode(code, training_only=frozenset(code.keys() - grading))
        yield Provenance(user_code, fingerprints, data, split_version, template_date)


def fingerprint_model_files(config: Config) -> dict[str, str]:
    """Fingerprint the files of the model and any teacher, in a process that has loaded them."""
    from burnish.model.processors import read_processor_files
    from burnish.model.weight_files import fingerprint_adapter, fingerprint_files

    models = {"model.name": config.model}
    models |= {"algorithm.teacher": config.teacher} if config.algorithm.teacher else {}
    found = {
        f"{key}/{part}": digest
        for key, model in models.items()
        for part, digest in fingerprint_files(
            str(model.name), model.revision, model.tokenizer
        ).items()
    }
    if adapter := config.model.lora.adapter:
        found["model.lora.adapter"] = fingerprint_adapter(Path(adapter).expanduser())
    if config.model.vision != "auto":  # Only then does the processor decide what the model sees.
        files = read_processor_files(config.model)
        found["model.name/processor"] = fingerprint(sorted(files)).digest
    return found


def _fingerprint_reward_files(inputs: RunInputs) -> dict[str, Fingerprint]:
    """Fingerprint the files that built-in rewards read, since the config has only their names."""
    found = {}
    for reward in dict.fromkeys(r for rewards in inputs.rewards.values() for r in rewards):
        name, options = reward.config.name, reward.config.options
        if name == "reward_model":
            from burnish.model.weight_files import fingerprint_files

            files = fingerprint_files(options["model"], options.get("revision"))
            found[f"{name} {options['model']}"] = fingerprint(files)
        elif name == "json_schema" and isinstance(options.get("schema"), str):
            found[f"{name} {options['schema']}"] = fingerprint(reward.function.given)
    return found


def _module_of(function: Plugin) -> str | None:
    """Return the module to fingerprint with a user's function. None for the stdlib or Burnish."""
    module = str(unwrap_callable(function).__module__)
    return None if module.partition(".")[0] in (*sys.stdlib_module_names, "burnish") else module
