"""Checks the settings of a `burnish.Policy`, and builds its models here or in workers."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from burnish.chat.chat_format import ChatFormat
from burnish.config.load import complete, load_settings
from burnish.config.rules import is_under
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.launch.build_models import build_models, load_models
from burnish.launch.distributed import WorkerSetup, attach_to_ray, check_model_supported
from burnish.launch.initial_model import get_adapter_structure, resolve_initial_model
from burnish.launch.prepare_tasks import check_model_settings, make_chat
from burnish.launch.proxies import RemoteLearner
from burnish.learner.custom_optimizer import load_optimizer
from burnish.learner.sharded_model import ModelPlacement
from burnish.learner.torch_learner import TorchLearner
from burnish.memory.cuda_allocator import enable_expandable_segments
from burnish.memory.malloc import malloc_trim_disabled
from burnish.model import loading
from burnish.model.device import choose_device, use_device
from burnish.model.hf_config import context_length
from burnish.plugins.finding import PassedObjects, isolated_imports
from burnish.plugins.serialization import name_object
from burnish.protocols import Sampler, Scorer
from burnish.workers.rpc import rpc

_DEFAULT_PROMPT_TOKENS = 2048
_ACCEPTED_KEYS = (
    "model rollout parallel placement engine run.seed run.device run.dir "
    "data.system_prompt data.template_kwargs data.max_prompt_tokens "
    "train.lr train.optimizer train.optimizer_options train.betas train.eps train.weight_decay "
    "train.weight_decay_on train.max_grad_norm train.micro_batch_tokens "
    "train.activation_checkpointing"
)
_REASONS = {
    "rollout.screening_samples": "your loop decides how many responses it samples",
    "rollout.max_lag": "your loop decides when it samples",
    "train.backend train.backend_options": "only the torch backend accumulates over several calls",
    "train.schedule train.warmup_steps": "pass each step's learning rate to `optim_step`",
    "moe": "it has no auxiliary loss or routing replay",
}


class PolicyModels(NamedTuple):
    """The models behind a `Policy`. They may be proxies for workers."""

    chat: ChatFormat
    learner: TorchLearner | RemoteLearner
    reference: Scorer | None
    sampler: Sampler
    device: torch.device
    """The device that this process computes on."""
    vocab_size: int
    max_length: int
    """The most tokens in a prompt and its response."""
    checkpoint_settings: Mapping[str, Any]
    """The settings that a checkpoint must match, by config key. `Policy.load` compares them."""

    @property
    def has_failed(self) -> bool:
        """Whether a rank has failed in a way that leaves the learner unusable."""
        return isinstance(self.learner, RemoteLearner) and self.learner.ranks.has_failed

    def require_shared(self, path: Path) -> None:
        """Raise `UserError` unless every rank can see `path`, which exists in this process."""
        ranks = self.learner.ranks if isinstance(self.learner, RemoteLearner) else None
        if ranks and not all(ranks.call_all(rpc(Path.exists, path))):
            raise UserError(
                f"Some ranks cannot see {path.parent}. Use storage that all nodes share, at the "
                "same path."
            )


def load_policy_config(
    overrides: Mapping[str, Any], reference: bool
) -> tuple[Config, PassedObjects]:
    """Validate the settings of a `burnish.Policy`, and refuse those meant for `burnish.train`.

    Returns the config, and a mapping that holds the optimizer if it was passed as a Python object.
    The mapping's key is the value of `train.optimizer`.
    """
    settings = load_settings(None, overrides)
    for key in settings:
        reason = next((text for names, text in _REASONS.items() if is_under(key, names)), None)
        if reason or not is_under(key, _ACCEPTED_KEYS):
            reason = reason or "it belongs to the loop of `burnish.train`"
            raise UserError(f"`burnish.Policy` does not take `{key}`: {reason}.")
    given = {}
    if callable(optimizer := settings.get("train.optimizer")):
        settings["train.optimizer"] = name = name_object(optimizer)
        given[name] = optimizer
    # A `Policy` runs no algorithm, but the config needs one. The `returns` estimator allows any
    # group size, and a nonzero `kl_coef` makes the learner load a reference model.
    algorithm = {"algorithm.estimator": "returns", "algorithm.kl_coef": float(reference)}
    config = complete(resolve_initial_model(settings) | algorithm, None)
    if config.model.name is None:
        raise UserError("There is no model. Give a Hugging Face model id, or a folder.")
    if "run.dir" in settings and config.rollout.engine == "builtin":
        raise UserError(
            "`run.dir` would do nothing in a `burnish.Policy` without vLLM or SGLang. Give `save` "
            "a folder instead."
        )
    return config, given


def open_policy_models(config: Config, given: PassedObjects, stack: ExitStack) -> PolicyModels:
    """Build the learner, the sampler and any reference. Closing `stack` stops their workers."""
    stack.enter_context(isolated_imports())
    optimizer = load_optimizer(config, given)
    architecture = loading.load_architecture(config.model)
    tokenizer = loading.load_tokenizer(config.model)
    generation = loading.load_generation(config.model)
    chat = make_chat(config, tokenizer, generation)
    check_model_settings(config, generation, chat)
    vocab_size = architecture.get_text_config().vocab_size
    prompt_tokens = config.data.max_prompt_tokens or _DEFAULT_PROMPT_TOKENS
    max_length = prompt_tokens + config.rollout.max_new_tokens
    max_length = min(max_length, context_length(architecture) or max_length)

    if config.has_workers:
        check_model_supported(config)
        stack.enter_context(attach_to_ray(config))
        folder = config.run.path
        workers = WorkerSetup(config, chat, max_length, optimizer=optimizer).start(stack, folder)
        remote, cpu = workers.models, torch.device("cpu")
        roles = remote["policy"], remote.get("reference"), workers.sampler
        settings = _get_checkpoint_settings(config, workers.fingerprints)
        return PolicyModels(chat, *roles, cpu, vocab_size, max_length, settings)

    placement = ModelPlacement(device := choose_device(config.run.device))
    with use_device(device):
        enable_expandable_segments(device)
        loaded = load_models(config, placement, tokenizer)
        models = build_models(config, placement, loaded, None, max_length, optimizer)
    assert models.engine
    stack.enter_context(malloc_trim_disabled())
    local = models.policy, models.reference, BuiltinSampler(models.engine)
    settings = _get_checkpoint_settings(config, loaded.fingerprints)
    return PolicyModels(loaded.chat, *local, device, vocab_size, max_length, settings)


def _get_checkpoint_settings(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    train = config.train.model_dump(mode="json")
    settings = {f"train.{name}": train[name] for name in ("optimizer", "optimizer_options")}
    # Without LoRA, a checkpoint replaces every weight, so the initial ones do not matter.
    base = fingerprints["model.name"] if config.model.lora.rank else None
    return get_adapter_structure(config) | settings | {"model.name": base}
