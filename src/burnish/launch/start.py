"""The entry point of training, for the command and for Python.

The quick checks run before torch is imported, so that a mistake is reported at once.
"""

from pathlib import Path

from burnish.chat.templates import pinned_date
from burnish.config.schema import Config
from burnish.data.splits import SPLIT_VERSION
from burnish.envs.mcp_tools import closing_mcp_servers
from burnish.errors import UserError
from burnish.launch.initial_model import fetch_loaded_models, keep_initial_adapter
from burnish.launch.inputs import load_inputs, resolve_vision, try_out_code
from burnish.launch.provenance import fingerprinting_inputs
from burnish.plugins.finding import PassedObjects, isolated_imports
from burnish.runs.checkpoints import CHECKPOINT_MANIFEST, verify_checkpoint
from burnish.runs.folder import identity_to_resume
from burnish.runs.fork import check_fork, find_parent, reads_same_data
from burnish.telemetry.console import logging_to, plain_console
from burnish.telemetry.monitor import monitoring
from burnish.telemetry.progress import Progress
from burnish.training import loop
from burnish.training.context import LoopFunction
from burnish.training.schedule import compute_lr_factors


def start(config: Config, given: PassedObjects, run_loop: LoopFunction = loop.run) -> Path:
    """Train or resume, and return the run folder. `given` has the functions passed from Python."""
    console = plain_console(stderr=True)
    with logging_to(console), isolated_imports(), closing_mcp_servers():
        stored = identity_to_resume(config)
        parent = find_parent(config) if config.run.fork_from and not stored else None
        if config.model.name is None:
            raise UserError(
                "There is no model. Give one, as in model=HuggingFaceTB/SmolLM2-135M-Instruct, or "
                "try `burnish train quickstart`."
            )
        for name in filter(None, (config.model.name, config.algorithm.teacher)):
            if (Path(name).expanduser() / CHECKPOINT_MANIFEST).is_file():
                verify_checkpoint(Path(name).expanduser())
        earlier = parent.identity if parent else stored
        keeps_split = parent is None or reads_same_data(parent, config)
        split_version = earlier.split_version if earlier and keeps_split else SPLIT_VERSION
        config = keep_initial_adapter(fetch_loaded_models(config))
        inputs = load_inputs(config, given, split_version)
        config = resolve_vision(config, [*inputs.tasks.train, *inputs.tasks.val])
        config = with_steps(config, sum(map(len, inputs.tasks.train)))
        if parent:
            check_fork(parent, config, bool(inputs.algorithm and inputs.algorithm.needs_critic))

        from burnish.launch.run import PreparedRun

        if config.has_workers:
            from burnish.launch.distributed import run_distributed as launch
        else:
            from burnish.launch.local import run_locally as launch

        with (
            pinned_date(earlier.template_date if earlier else None) as date,
            fingerprinting_inputs(inputs, split_version, date) as provenance,
        ):
            try_out_code(inputs)  # This may change state, so it follows the fingerprints.
            schedule = inputs.hooks.schedule
            lr_factors = compute_lr_factors(schedule, config.train) if schedule else []
            with monitoring(config) as sinks:
                progress = Progress(console, config.train, sinks)
                return launch(
                    PreparedRun(config, inputs, provenance, progress, run_loop, lr_factors, parent)
                )


def with_steps(config: Config, tasks: int) -> Config:
    """Convert `train.passes` or `train.max_passes` to `train.steps`, given the number of `tasks`.

    A pass is `tasks // rollout.prompts_per_step` steps (at least 1), so a last partial batch is not
    counted.
    """
    train = config.train
    if not (passes := train.passes or train.max_passes):
        return config
    steps = max(1, int(passes * max(1, tasks // config.rollout.prompts_per_step) + 1e-9))
    if train.max_passes:
        if steps < train.steps and train.schedule != "constant":
            raise UserError(
                f"`train.max_passes` (verl's `total_epochs`) would end the run after {steps} "
                f"steps, before the learning rate has decayed over its {train.steps}. Lower the "
                "steps, or raise the passes."
            )
        steps = min(steps, train.steps)
    train = train.model_copy(update={"steps": steps, "passes": None, "max_passes": None})
    return config.model_copy(update={"train": train})
