"""A stand-in for vLLM and SGLang: their routes and fields, over stock `transformers`.

It is stricter than they are. It refuses fields that it does not know, and work in the wrong state.
Like theirs, its prefix cache outlives a load: until a reset, a prompt that it has seen is answered
by the old weights. Like vLLM 0.32, it silently skips adapter weights whose names it cannot place.
Like vLLM 0.36, it answers 503 while paused, where SGLang waits. As a script it takes either
engine's command line, and opens the listening sockets that the engine's own ranks would.
"""

import argparse
import base64
import copy
import io
import json
import os
import pickle
import socket
import tempfile
import threading
import time
from collections import Counter
from functools import cached_property, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import PIL.Image
import torch
import torch.distributed as dist
import yaml
from safetensors.torch import load_file
from transformers import AutoProcessor

from tests.support import fake_vllm, fp8, stock

_VLLM = "model prompt max_tokens seed temperature top_p top_k min_p repetition_penalty stop"
_VLLM += " stop_token_ids skip_special_tokens logprobs return_token_ids"
_SGLANG = "max_new_tokens sampling_seed temperature top_p top_k min_p repetition_penalty stop"
_SGLANG += " stop_token_ids skip_special_tokens no_stop_trim"

_loading = threading.Lock()


def _load_model(folder):
    with _loading:  # `from_pretrained` patches classes while it runs
        return fp8.load(folder) if fp8.is_quantised(folder) else stock.load(folder)


def _run_with_images(model, inputs, ids, use_cache):
    """Call Gemma 3 on a processor's output for a prompt, with `ids` in place of its tokens."""
    kinds = (ids == model.config.image_token_id).long()
    return model(ids, inputs["pixel_values"], token_type_ids=kinds, use_cache=use_cache)


class _Paused(Exception):
    pass


class Engine:
    """An HTTP server that imitates vLLM or SGLang, and records the routes that were called."""

    def __init__(self, kind, folder, host="127.0.0.1", port=0, key=None, uds=None):
        self.folder, self.key = folder, key
        self.calls, self.failures = [], Counter()
        """`failures` is how many more times each route is to answer with a 503."""
        self.ignores_loads = self.stalls = False
        """While it `stalls`, which is until a pause, responses wait after their first token."""
        self.stalled = 0
        self.adapters = {}
        self.layers_without_lora = ()
        self._model, self._cached = _load_model(folder), {}
        self._running, self._pauses, self._asleep = threading.Event(), 0, set()
        self._running.set()
        self._computing = threading.Lock()
        self._routes = self._vllm_routes() if kind == "vllm" else self._sglang_routes()
        self._address, self._uds = (host, port), uds
        self.start()

    @cached_property
    def processor(self):
        return AutoProcessor.from_pretrained(self.folder)

    def _expand(self, prompt, urls):
        """Return a prompt's tokens once its images' markers are expanded, and their inputs."""
        assert all(url.startswith("data:image/") for url in urls)
        images = [PIL.Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]
        with self._computing:
            inputs = self.processor([images], self.processor.decode(prompt), return_tensors="pt")
        return inputs["input_ids"][0].tolist(), inputs

    def start(self):
        engine = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self._reply(200 if self.path == "/health" else 404, "")

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self._reply(*engine._answer(self.path, body, self.headers["Authorization"]))

            def _reply(self, status, value):
                data = (value if isinstance(value, str) else json.dumps(value)).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 512
            address_family = socket.AF_UNIX if engine._uds else socket.AF_INET

            def server_bind(self):
                self.socket.bind(engine._uds) if engine._uds else super().server_bind()

            def handle_error(self, *_):
                """A client may hang up."""

        self._server = Server(self._address, Handler)
        self._address = self._server.server_address
        self.url = "http://{}:{}".format(*self._address)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        """Stop serving. If it is started again, it has its initial weights."""
        self._server.shutdown()
        self._server.server_close()
        self._model, self._cached, self.adapters = _load_model(self.folder), {}, {}

    def _answer(self, path, body, authorization):
        route = urlsplit(path).path
        self.calls.append(route)
        if self.key and authorization != f"Bearer {self.key}":
            return 401, "Unauthorized"
        if route not in self._routes:
            return 404, "Not Found"
        if self.failures[route]:
            self.failures[route] -= 1
            return 503, "busy"
        if route == "/wake_up":
            body |= parse_qs(urlsplit(path).query)
        try:
            return 200, self._routes[route](**body) or ""
        except _Paused:
            return 503, "paused"
        except (AssertionError, TypeError, KeyError) as error:
            return 400, repr(error)

    def _vllm_routes(self):
        def complete(**body):
            assert body.keys() <= set(_VLLM.split())
            assert (body["logprobs"], body["return_token_ids"]) == (0, True)
            if not self._running.is_set():
                raise _Paused
            given = (body.get("model"), body["prompt"], body["max_tokens"], body["seed"])
            tokens, logprobs = self._sample(*given, body)
            return {"choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}]}

        def generate(token_ids, content_parts, sampling_params, return_token_ids, model=None):
            assert sampling_params.keys() <= set(_VLLM.split()) - {"model", "prompt"}
            assert (sampling_params["logprobs"], return_token_ids) == (0, True)
            urls = [part["url"] for part in content_parts if part["type"] == "image_url"]
            prompt, images = self._expand(token_ids, urls)
            limit, seed = sampling_params["max_tokens"], sampling_params["seed"]
            tokens, logprobs = self._sample(model, prompt, limit, seed, sampling_params, images)
            content = [{"token_id": t, "logprob": x} for t, x in zip(tokens, logprobs, strict=True)]
            choice = {"token_ids": tokens, "logprobs": {"content": content}}
            return {"choices": [choice], "prompt_token_ids": prompt}

        def call_workers(method, kwargs):
            assert method == "reload_weights"
            self._load(_load_model(kwargs["weights_path"]))

        def join(init_info):
            def connect(master_address, master_port, rank_offset, world_size, packed=False):
                assert not packed
                return fake_vllm.Communicator(master_address, master_port, rank_offset, world_size)

            if init_info != {"packed": False}:  # IPC needs no connection.
                self._broadcast = connect(**init_info).broadcast

        def open_handles(names, dtype_names, shapes, ipc_handles_pickled):
            assert os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] == "1"
            assert self._asleep == {"kv_cache"}
            gpus = [f"GPU-{n}" for n in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
            handles = pickle.loads(base64.b64decode(ipc_handles_pickled))
            for name, by_gpu in zip(names, handles, strict=True):
                assert list(by_gpu) == gpus  # A handle that no worker opens would leak its memory.
                self._received[name] = by_gpu[gpus[-1]][0]

        def receive(update_info):
            if "ipc_handles_pickled" in update_info:
                return open_handles(**update_info)
            assert update_info.keys() == {"names", "dtype_names", "shapes"}
            return self._receive(
                update_info["names"], update_info["dtype_names"], update_info["shapes"]
            )

        return {
            "/init_weight_transfer_engine": join,
            "/start_weight_update": self._begin_update,
            "/update_weights": receive,
            "/finish_weight_update": self._end_update,
            "/v1/completions": complete,
            "/inference/v1/generate": generate,
            "/pause": self._pause,
            "/resume": self._running.set,
            "/collective_rpc": call_workers,
            "/reset_prefix_cache": lambda: self._cached.clear() or {"success": True},
            "/sleep": self._sleep,
            "/wake_up": self._wake,
            "/v1/load_lora_adapter": self._add_adapter,
            "/v1/unload_lora_adapter": self._drop_adapter,
        }

    def _sglang_routes(self):
        def generate(input_ids, sampling_params, return_logprob, lora_path=None, image_data=()):
            assert return_logprob
            assert sampling_params.keys() <= set(_SGLANG.split())
            limit, seed = sampling_params["max_new_tokens"], sampling_params["sampling_seed"]
            ids, images = self._expand(input_ids, image_data) if image_data else (input_ids, None)
            tokens, logprobs = self._sample(lora_path, ids, limit, seed, sampling_params, images)
            entries = [[x, token, None] for token, x in zip(tokens, logprobs, strict=True)]
            return {"meta_info": {"output_token_logprobs": entries, "prompt_tokens": len(ids)}}

        def join(master_address, master_port, rank_offset, world_size, group_name, backend):
            url = f"tcp://{master_address}:{master_port}"
            store, rank, size = next(dist.rendezvous(url, rank_offset, world_size))
            prefixed, timeout = dist.PrefixStore(group_name, store), dist.default_pg_timeout
            group, _ = dist.distributed_c10d._new_process_group_helper(
                size, rank, [], dist.Backend(backend), prefixed, group_name, timeout=timeout
            )
            self._broadcast = lambda tensor, source: group.broadcast(tensor, source).wait()

        def receive(names, dtypes, shapes, group_name):
            self._receive(names, dtypes, shapes)

        return {
            "/generate": generate,
            "/pause_generation": lambda mode: self._pause(),
            "/continue_generation": self._running.set,
            "/update_weights_from_disk": lambda model_path: self._load(_load_model(model_path)),
            "/flush_cache": lambda: self._cached.clear(),
            "/release_memory_occupation": self._sleep,
            "/resume_memory_occupation": self._wake,
            "/load_lora_adapter": self._add_adapter,
            "/unload_lora_adapter": self._drop_adapter,
            "/init_weights_update_group": join,
            "/begin_weight_update": self._begin_update,
            "/update_weights_from_distributed": receive,
            "/end_weight_update": self._end_update,
        }

    def _sample(self, adapter, prompt, limit, seed, options, images=None):
        self._running.wait()
        assert not self._asleep
        assert limit > 0
        model = (
            self.adapters[adapter] if adapter else self._cached.setdefault((*prompt,), self._model)
        )
        unsampled = [model.config.image_token_id] if images else []  # The stock model would raise.
        model = partial(_run_with_images, model, images) if images else model
        temperature, pauses = options["temperature"], self._pauses
        truncation = {"top_p": options["top_p"], "top_k": max(options["top_k"], 0)}
        random, tokens, logprobs = torch.Generator().manual_seed(seed), [], []
        while len(tokens) < limit and not set(tokens) & set(options["stop_token_ids"]):
            self.stalled += self.stalls and bool(tokens)
            while self.stalls and tokens:
                time.sleep(0.01)
            with self._computing, torch.no_grad():
                if self._pauses != pauses:
                    break
                every = stock.log_policy(
                    model, prompt, [*tokens, 0], temperature or 1, **truncation
                )[-1]
            every[unsampled] = -torch.inf
            token = every.exp().multinomial(1, generator=random) if temperature else every.argmax()
            tokens.append(int(token))
            logprobs.append(every[tokens[-1]].item())
        return tokens, logprobs

    def _begin_update(self):
        self._received = {}

    def _receive(self, names, dtypes, shapes):
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            self._received[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            self._broadcast(self._received[name], 0)

    def _end_update(self):
        kind, config, received = type(self._model), self._model.config, self._received
        self._received = None
        self._load(kind.from_pretrained(None, config=config, state_dict=received).eval())

    def _pause(self):
        self._running.clear()
        self._pauses += 1
        self.stalls = False

    def _sleep(self):
        assert not self._asleep
        self._asleep = {"weights", "kv_cache"}
        self._running.clear()
        self._cached.clear()

    def _wake(self, tags=None):
        assert self._asleep
        self._asleep -= set(tags or self._asleep)
        if not self._asleep:
            self._running.set()

    def _load(self, model):
        assert not self._running.is_set()
        assert "weights" not in self._asleep
        self._model = self._model if self.ignores_loads else model

    def _add_adapter(self, lora_name, lora_path):
        assert lora_name not in self.adapters
        settings = json.loads(Path(lora_path, "adapter_config.json").read_text())
        weights = load_file(Path(lora_path, "adapter_model.safetensors"))
        # vLLM serves a multimodal checkpoint whole, so the text layers are under a prefix.
        whole = "text_config" in json.loads(Path(self.folder, "config.json").read_text())
        prefix = "base_model.model.model." + ("language_model." if whole else "")
        model = copy.deepcopy(self._model)
        for name, layer in model.get_decoder().named_modules():
            a, b = (weights.get(f"{prefix}{name}.lora_{factor}.weight") for factor in "AB")
            if a is not None and not name.endswith(self.layers_without_lora):
                layer.weight.data += settings["lora_alpha"] / settings["r"] * b @ a
        self.adapters[lora_name] = model

    def _drop_adapter(self, lora_name):
        del self.adapters[lora_name]


def _join_own_ranks(kind, host):
    """vLLM's ranks meet in a file. SGLang's meet at a port, unless a variable overrides that."""
    method = os.environ.get("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"tcp://{host}:0")
    if kind == "vllm":
        method = f"file://{tempfile.gettempdir()}/vllm_dist_{os.getpid()}"
    dist.init_process_group("gloo", method, rank=0, world_size=1)
    if kind == "vllm":
        Path(method.removeprefix("file://")).unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("model", "model-path", "host", "port", "uds", "config", "calls-to"):
        parser.add_argument(f"--{flag}")
    given, others = parser.parse_known_args()
    print("started with", *others, flush=True)
    torch.set_num_threads(1)
    kind = "vllm" if given.model else "sglang"
    _join_own_ranks(kind, given.host)
    key = given.config and yaml.safe_load(Path(given.config).read_text())["api-key"]
    print("its key is", key, flush=True)  # SGLang logs its settings.
    folder = given.model or given.model_path
    served = Engine(kind, folder, given.host, int(given.port), key, given.uds)
    while not time.sleep(0.05):
        if given.calls_to:
            Path(given.calls_to).write_text(" ".join(served.calls))
