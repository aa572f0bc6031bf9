"""A run in a single process, where the learner and the sampler share one model."""

from pathlib import Path

from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.launch.build_models import build_models, load_models
from burnish.launch.prepare_tasks import check_model_settings, prepare_tasks
from burnish.launch.provenance import fingerprint_model_files
from burnish.launch.run import PreparedRun, RunComponents
from burnish.learner.sharded_model import ModelPlacement
from burnish.memory.cuda_allocator import enable_expandable_segments
from burnish.memory.malloc import malloc_trim_disabled
from burnish.model import loading
from burnish.model.device import choose_device, use_device
from burnish.rewards.grading import Grader
from burnish.training.signals import SignalHandler


def run_locally(run: PreparedRun) -> Path:
    """Build the models and train them in this process. Returns the run folder."""
    placement = ModelPlacement(choose_device(run.config.run.device))
    tokenizer = loading.load_tokenizer(run.config.model)
    run = run.resolve_config()
    config, inputs = run.config, run.inputs
    with run.open_folder() as folder, use_device(placement.device):
        enable_expandable_segments(placement.device)
        loaded = load_models(config, placement, tokenizer, inputs.env_spec)
        module, chat = loaded.module, loaded.chat
        tasks = prepare_tasks(inputs.tasks, config, module.config, chat)
        check_model_settings(config, module.generation_config, chat)
        algorithm, optimizer = inputs.algorithm, inputs.hooks.optimizer
        models = build_models(config, placement, loaded, algorithm, tasks.max_seq_len, optimizer)
        assert models.engine

        grader, by_role = Grader(inputs.rewards, config.grading), models._asdict()
        sampler = BuiltinSampler(models.engine)
        with malloc_trim_disabled(), SignalHandler() as signals, run.progress, grader:
            fingerprints = loaded.fingerprints | fingerprint_model_files(config)
            components = RunComponents(
                chat, module.config, tasks, fingerprints, by_role, sampler, grader, models
            )
            run.train(folder, signals, components)
    return folder.path
