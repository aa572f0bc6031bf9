"""The flags and HTTP routes of vLLM, versions 0.32 to 0.36.

Every route other than sampling needs a server that was started with VLLM_SERVER_DEV_MODE=1.
"""

import base64
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.inference.engines.protocol import (
    EngineLaunchSpec,
    GenerationRequest,
    HttpRequest,
    Protection,
    TensorSpec,
    TransferGroup,
)

IpcHandle = tuple[Any, ...]
"""The arguments with which torch opens another process's CUDA tensor."""
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_TRANSFER_CONFIGS = {"broadcast": {"backend": "nccl"}, "ipc": {"backend": "ipc"}}


class Vllm:
    """The `EngineProtocol` for vLLM."""

    title = "vLLM"
    command: tuple[str, ...] = ("vllm", "serve")
    environment: Mapping[str, str] = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # Without this, vLLM finds its own address by connecting to a public resolver.
        "VLLM_HOST_IP": "127.0.0.1",
    }
    pause, resume = HttpRequest("/pause?mode=abort"), HttpRequest("/resume")
    reset_cache = HttpRequest("/reset_prefix_cache")
    sleep, wake = HttpRequest("/sleep?level=1"), HttpRequest("/wake_up")
    begin_update = HttpRequest("/start_weight_update")
    end_update = HttpRequest("/finish_weight_update")
    wake_weights = HttpRequest("/wake_up?tags=weights")
    """The request that reallocates a sleeping server's weights, but not its KV cache.

    The server stays paused until it gets the `wake` request.
    """
    prepare_ipc = HttpRequest("/init_weight_transfer_engine", {"init_info": {"packed": False}})
    ipc_environment: Mapping[str, str] = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    """The extra environment for CUDA IPC. Over HTTP, vLLM accepts IPC handles only as a pickle, so
    with this setting any caller can run code in the server."""

    def rendezvous_variable(self, arguments: Sequence[str]) -> str | None:
        return None  # vLLM's ranks already rendezvous in a file.

    def protection(self, arguments: Sequence[str]) -> Protection | None:
        return "socket"  # vLLM's API key does not cover the routes that load weights.

    def flags(self, launch: EngineLaunchSpec) -> dict[str, Any]:
        model, rank = launch.model, launch.model.lora.rank
        return {
            "model": model.name,
            "revision": model.revision,
            "trust-remote-code": model.trust_remote_code,
            "load-format": "safetensors",
            "dtype": launch.dtype,
            "max-model-len": launch.max_length,
            "tensor-parallel-size": launch.gpus or None,
            "enable-prefix-caching": True,
            "logprobs-mode": "processed_logprobs",  # After temperature, top-k and top-p.
            "generation-config": "vllm",
            "enable-sleep-mode": launch.sleeps,
            "gpu-memory-utilization": 0.5 if launch.sleeps else None,
            "enable-lora": bool(rank),
            "max-lora-rank": rank and next((r for r in _LORA_RANKS if r >= rank), rank),
            "enable-scale-out": model.vision != "auto",  # It adds the route for tokens with images.
            "mm-processor-kwargs": model.processor_kwargs or None,
            "weight-transfer-config": _TRANSFER_CONFIGS.get(launch.transfer),
        }

    def generate(self, request: GenerationRequest) -> HttpRequest:
        distribution = request.sampling.distribution
        parameters = {
            "max_tokens": request.limit,
            "seed": request.seed,
            "temperature": distribution.temperature,
            "top_p": distribution.top_p,
            "top_k": distribution.top_k or 0,
            "min_p": 0.0,  # An attached server might otherwise use the model's own defaults.
            "repetition_penalty": 1.0,
            "stop": request.sampling.stop,
            "stop_token_ids": request.end_tokens,
            "skip_special_tokens": False,
            "logprobs": 0,
        }
        body = {**({"model": request.adapter} if request.adapter else {}), "return_token_ids": True}
        if not request.images:
            return HttpRequest(
                "/v1/completions", {**body, "prompt": request.prompt_ids, **parameters}
            )
        prompt = {
            "token_ids": request.prompt_ids,
            "content_parts": [{"type": "image_url", "url": url} for url in request.images],
        }
        return HttpRequest(
            "/inference/v1/generate", {**body, **prompt, "sampling_params": parameters}
        )

    def parse_response(self, reply: Any) -> tuple[Sequence[int], Sequence[float]]:
        (choice,) = reply["choices"]
        tokens = choice["token_ids"] or []
        logprobs = choice["logprobs"] if tokens else {"token_logprobs": []}
        if "content" in logprobs:  # The route for images has an object for each token.
            return tokens, [entry["logprob"] for entry in logprobs["content"]]
        return tokens, logprobs["token_logprobs"]

    def prompt_matches(self, reply: Any, prompt_ids: Sequence[int]) -> bool:
        return reply.get("prompt_token_ids") == list(prompt_ids)

    def load_weights(self, folder: Path) -> HttpRequest:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        return HttpRequest("/collective_rpc", body)

    def load_adapter(self, name: str, folder: Path) -> HttpRequest:
        return HttpRequest("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> HttpRequest:
        return HttpRequest("/v1/unload_lora_adapter", {"lora_name": name})

    def join_group(self, group: TransferGroup) -> HttpRequest:
        info = {**group.join_fields(), "packed": False}
        return HttpRequest("/init_weight_transfer_engine", {"init_info": info})

    def receive(self, group: TransferGroup, tensors: Sequence[TensorSpec]) -> HttpRequest:
        return _update_weights(tensors)

    @staticmethod
    def receive_ipc(
        tensors: Sequence[TensorSpec], handles: Mapping[str, Sequence[IpcHandle]]
    ) -> HttpRequest:
        """Return the request that makes the engine load `tensors` through CUDA IPC.

        `handles` maps each GPU's UUID to the tensors' IPC handles on that GPU.
        """
        by_tensor = [{gpu: x[n] for gpu, x in handles.items()} for n in range(len(tensors))]
        pickled = base64.b64encode(pickle.dumps(by_tensor)).decode()
        return _update_weights(tensors, ipc_handles_pickled=pickled)


def _update_weights(tensors: Sequence[TensorSpec], **fields: str) -> HttpRequest:
    names, dtypes, shapes = zip(*tensors, strict=True)
    info = {"names": names, "dtype_names": dtypes, "shapes": shapes, **fields}
    return HttpRequest("/update_weights", {"update_info": info})
