"""Loads a model to sample from, on one device, for `burnish eval`, `generate` and `serve`."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from burnish.config.schema import Config
from burnish.data.sources import DataSource
from burnish.data.splits import Splits
from burnish.errors import UserError
from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.inference.engine import Engine
from burnish.launch.build_models import build_sampler
from burnish.launch.episodes import EpisodeSpec, open_episodes
from burnish.launch.inputs import resolve_vision
from burnish.launch.prepare_tasks import check_model_settings, make_chat, prepare_tasks
from burnish.learner.sharded_model import ModelPlacement
from burnish.memory.malloc import malloc_trim_disabled
from burnish.model.device import choose_device, choose_dtype, use_device
from burnish.model.loading import load_tokenizer
from burnish.rewards.grading import Grader
from burnish.rollout.collector import RolloutCollector
from burnish.types import Request, TokenizedTask, Trajectory

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 30


class FrozenPolicy:
    """The model of `config`, loaded on one device for sampling alone."""

    def __init__(self, config: Config, env_spec: EpisodeSpec | None = None) -> None:
        self._config, self._device = config, choose_device(config.run.device)
        self._placement = ModelPlacement(self._device)
        dtype = choose_dtype(config.model.dtype, self._device)
        with use_device(self._device):
            self.module = self._placement.load_frozen(config.model, dtype)
        tokenizer = load_tokenizer(config.model)
        self.chat = make_chat(config, tokenizer, self.module.generation_config, env_spec)

    @contextmanager
    def open_engine(self, max_length: int) -> Iterator[Engine]:
        """Yield an engine for sequences (prompt plus response) of up to `max_length` tokens."""
        with use_device(self._device):
            network, cache = build_sampler(self._config, self._placement, self.module, max_length)
            with malloc_trim_disabled():
                yield Engine(network, self.chat, cache)


@contextmanager
def open_collector(
    config: Config, sources: list[DataSource], kind: str, env_spec: EpisodeSpec, grader: Grader
) -> Iterator[tuple[RolloutCollector, list[TokenizedTask]]]:
    """Load `config.model`, and yield its rollout collector and the tasks within the token limit.

    `kind` is the word that log and error messages use for the prompts, such as "evaluation".
    """
    config = resolve_vision(config, sources)
    gc.collect()  # Free any previous model before loading this one.
    policy = FrozenPolicy(config, env_spec)
    module, chat = policy.module, policy.chat
    prepared = prepare_tasks(Splits([], sources), config, module.config, chat, kind)
    if not prepared.val:
        raise UserError(
            f"Every {kind} prompt is over the token limit. Shorten the prompts, or raise "
            "`data.max_prompt_tokens` if it is set."
        )
    check_model_settings(config, module.generation_config, chat)
    vocab_size = module.config.get_text_config().vocab_size
    with (
        policy.open_engine(prepared.max_seq_len) as engine,
        open_episodes(config, env_spec, chat, prepared.max_seq_len, vocab_size) as episodes,
    ):
        yield RolloutCollector(_ProgressSampler(engine), grader, chat, episodes), prepared.val


class _ProgressSampler(BuiltinSampler):
    """The built-in sampler, which also periodically logs how many responses have finished."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._count, self._last_logged = 0, time.monotonic()

    async def generate(self, request: Request) -> Trajectory:
        trajectory = await super().generate(request)
        self._count += 1
        if time.monotonic() - self._last_logged > _INTERVAL_SECONDS:
            self._last_logged = time.monotonic()
            noun = "turns" if request.concurrent_episodes else "responses"
            log.info("%d %s so far.", self._count, noun)
        return trajectory
