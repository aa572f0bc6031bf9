"""What the tests of the ecosystem's servers share."""

import json
import socket
import threading
from contextlib import contextmanager

import pyarrow.parquet as pq
import uvicorn
from tokenizers import Tokenizer, decoders, models

from tests.support import tiny
from tests.support.scripted import play
from tests.support.servers import require_loopback_only


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def observations(*replies, **settings):
    """Play one episode. Returns it, and what the model was told after its replies."""
    seen = []

    def reward(conversation):
        seen.extend(x["content"] for x in conversation if x["role"] != "assistant")
        return 0

    (episode,) = play(replies, reward=reward, **settings)
    return episode, seen


def save_calling_model(folder, text):
    """A tiny random model in whose vocabulary eight tokens spell `text`, so it often says that."""
    vocabulary = [*tiny.VOCABULARY, *(text + " " * n for n in range(8))]
    core = Tokenizer(models.BPE({t: n for n, t in enumerate(vocabulary)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(tiny.SPECIAL)
    tokenizer = type(tiny.make_tokenizer())(
        tokenizer_object=core, chat_template=tiny.TEMPLATE, eos_token="</s>"
    )
    sizes = {"vocab_size": len(vocabulary), "max_position_embeddings": 2048}
    return str(tiny.save_model(folder, tokenizer=tokenizer, **sizes))


def saved_rollouts(run):
    """The rows of a one-step run, which must have had a gradient."""
    assert run.metrics[-1]["grad_norm"] > 0
    (file,) = run.dir.glob("rollouts/*.parquet")
    return pq.read_table(file).to_pylist()


@contextmanager
def serving_app(app, port=0):
    """Serve an ASGI app from a thread, and yield its URL."""
    require_loopback_only()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
