"""The entry point of `burnish serve`: the endpoint, in front of the built-in engine.

The engine runs in the main thread, where signals stop it, and the endpoint on the background loop.
"""

import asyncio
import os
from concurrent.futures import Future
from contextlib import ExitStack

from burnish.config.schema import Config
from burnish.endpoint.server import Endpoint
from burnish.errors import UserError
from burnish.model.hf_config import context_length
from burnish.plugins.awaiting import own_event_loop
from burnish.redaction import public_name
from burnish.tools.evaluation.sampling import FrozenPolicy
from burnish.tools.loopback import listen_on_loopback
from burnish.tools.saved_models import open_saved_models
from burnish.tools.serving_session import ServingSession
from burnish.training.signals import SignalHandler

_KEY_VARIABLE = "BURNISH_API_KEY"
_FALLBACK_CONTEXT = 32768
"""The context length of a model that does not state one."""
_STORED_BYTES = 256 * 2**20


def run_server(config: Config, port: int, max_length: int | None) -> None:
    """Serve `config.model` until Ctrl-C or SIGTERM. `max_length` lowers its context length."""
    listen_on_loopback(port).close()  # If the port is taken, fail before the model is loaded.
    with SignalHandler() as signals, ExitStack() as stack:
        with signals.stoppable():
            session = _open_session(config, max_length, stack)
        stop = Future[None]()
        listening = asyncio.run_coroutine_threadsafe(_listen(session, port, stop), own_event_loop())
        try:
            with signals.stoppable():
                session.sampler.wait([listening])
        finally:
            stop.set_result(None)
            listening.result()


def _open_session(config: Config, max_length: int | None, stack: ExitStack) -> ServingSession:
    (loadable,) = stack.enter_context(open_saved_models(config, {"`burnish serve`": config.model}))
    policy = FrozenPolicy(loadable)
    context = context_length(policy.module.config)
    if context and max_length and max_length > context:
        raise UserError(f"--max-model-len is {max_length}, but the model's context is {context}.")
    max_length = max_length or context or _FALLBACK_CONTEXT
    engine = stack.enter_context(policy.open_engine(max_length))
    name = public_name(str(config.model.name))
    return ServingSession(name, engine, config.rollout, min(max_length, engine.cache_tokens))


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
