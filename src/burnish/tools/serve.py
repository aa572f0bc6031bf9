"""The entry point of `burnish serve`: the endpoint, in front of the built-in engine.

The engine runs in the main thread, where signals stop it, and the endpoint on the background loop.
"""

import asyncio
import os
from concurrent.futures import Future
from pathlib import Path
from tempfile import TemporaryDirectory

from burnish.chat.templates import pinned_date
from burnish.config.schema import Config
from burnish.endpoint.server import Endpoint
from burnish.errors import UserError
from burnish.inference.engine import Engine
from burnish.launch.build_models import build_sampler
from burnish.launch.prepare_tasks import make_chat
from burnish.learner.sharded_model import ModelPlacement
from burnish.memory.malloc import keeping_freed_memory
from burnish.model.device import choose_device, choose_dtype, use_device
from burnish.model.hf_internals import context_length
from burnish.model.loading import load_tokenizer
from burnish.plugins.awaiting import own_event_loop
from burnish.redaction import public_name
from burnish.runs.identity import read_identity
from burnish.tools.evaluation.settings import find_run
from burnish.tools.loopback import listen_on_loopback
from burnish.tools.saved_models import resolve_model
from burnish.tools.serving_session import ServingSession
from burnish.training.signals import SignalHandler

_KEY_VARIABLE = "BURNISH_API_KEY"
_FALLBACK_CONTEXT = 32768
"""The context length of a model that does not state one."""
_STORED_BYTES = 256 * 2**20


def run_server(config: Config, port: int, max_length: int | None) -> None:
    """Serve `config.model` until Ctrl-C or SIGTERM. `max_length` lowers its context length."""
    listen_on_loopback(port).close()  # If the port is taken, fail before the model is loaded.
    run = find_run(str(config.model.name))
    placement = ModelPlacement(choose_device(config.run.device))
    with (
        SignalHandler() as signals,
        pinned_date(read_identity(run).template_date if run else None),
        TemporaryDirectory(prefix="burnish-") as scratch,
        use_device(placement.device),
        keeping_freed_memory(),
    ):
        with signals.stoppable():
            session = _load_session(config, placement, Path(scratch, "model"), max_length)
        stop = Future[None]()
        listening = asyncio.run_coroutine_threadsafe(_listen(session, port, stop), own_event_loop())
        try:
            with signals.stoppable():
                session.sampler.wait([listening])
        finally:
            stop.set_result(None)
            listening.result()


def _load_session(
    config: Config, placement: ModelPlacement, export_folder: Path, max_length: int | None
) -> ServingSession:
    model = resolve_model(config.model, "`burnish serve`", export_folder)
    module = placement.load_frozen(model, choose_dtype(model.dtype, placement.device))
    chat = make_chat(
        config.model_copy(update={"model": model}), load_tokenizer(model), module.generation_config
    )
    context = context_length(module.config)
    if context and max_length and max_length > context:
        raise UserError(f"--max-model-len is {max_length}, but the model's context is {context}.")
    max_length = max_length or context or _FALLBACK_CONTEXT
    network, cache_tokens = build_sampler(config, placement, module, max_length)
    return ServingSession(
        public_name(str(config.model.name)),
        Engine(network, chat, cache_tokens),
        config.rollout,
        min(max_length, cache_tokens),
    )


async def _listen(session: ServingSession, port: int, stop: Future[None]) -> None:
    endpoint, key = await Endpoint.start(port), os.environ.get(_KEY_VARIABLE)
    try:
        with endpoint.open(session, key, at_root=True, stored_bytes=_STORED_BYTES) as access:
            print(
                f"Serving {session.model}, with a context of {session.max_length} tokens.",
                f"Base URL: {access.base_url}",
                f"API key: {f'the value of {_KEY_VARIABLE}' if key else access.api_key}",
                sep="\n",
                flush=True,
            )
            await asyncio.wrap_future(stop)
    finally:
        await endpoint.stop()
