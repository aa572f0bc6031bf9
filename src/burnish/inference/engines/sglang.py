"""The flags and HTTP routes of SGLang, as of version 1.0."""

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


class Sglang:
    """The `EngineProtocol` for SGLang."""

    title = "SGLang"
    command: tuple[str, ...] = ("python", "-m", "sglang.launch_server")
    environment: Mapping[str, str] = {"SGLANG_HOST_IP": "127.0.0.1"}
    pause = HttpRequest("/pause_generation", {"mode": "abort"})
    resume = HttpRequest("/continue_generation")
    reset_cache = HttpRequest("/flush_cache?timeout=30")
    sleep = HttpRequest("/release_memory_occupation")
    wake = HttpRequest("/resume_memory_occupation")
    begin_update = HttpRequest("/begin_weight_update")
    end_update = HttpRequest("/end_weight_update")

    def rendezvous_variable(self, arguments: Sequence[str]) -> str | None:
        # SGLang's data-parallel replicas each need a rendezvous, so they could not share one file.
        replicated = any(x.startswith(("--dp", "--data-parallel")) for x in arguments)
        return None if replicated else "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"

    def protection(self, arguments: Sequence[str]) -> Protection | None:
        # SGLang cannot listen on a Unix socket, so use an API key. The key is passed in a
        # `--config` file, of which SGLang accepts only one. It does not work with several tokenizer
        # workers.
        conflicts = ("--config", "--tokenizer-worker-num")
        return None if any(x.startswith(conflicts) for x in arguments) else "key"

    def flags(self, launch: EngineLaunchSpec) -> dict[str, Any]:
        model, rank = launch.model, launch.model.lora.rank
        layer_types = [target.rpartition(".")[2] for target in model.lora.targets]
        if {"all-linear", "experts"} & {*layer_types}:  # SGLang knows neither name.
            layer_types = []
        return {
            "model-path": model.name,
            "revision": model.revision,
            "trust-remote-code": model.trust_remote_code,
            "load-format": "safetensors",
            "dtype": launch.dtype,
            "device": None if launch.gpus else "cpu",
            "tp-size": launch.gpus or None,
            "sampling-defaults": "openai",
            "enable-memory-saver": launch.sleeps,
            # Without a backup, frozen weights would be lost when the engine sleeps.
            "enable-weights-cpu-backup": launch.sleeps,
            "mem-fraction-static": 0.5 if launch.sleeps else None,
            "mm-process-config": {"image": model.processor_kwargs}
            if model.processor_kwargs
            else None,
            "enable-lora": bool(rank),
            "max-lora-rank": rank,
            "lora-target-modules": rank and (list(dict.fromkeys(layer_types)) or "all"),
        }

    def generate(self, request: GenerationRequest) -> HttpRequest:
        parameters = {
            "max_new_tokens": request.limit,
            "sampling_seed": request.seed,
            "temperature": request.sampling.distribution.temperature,
            "top_p": 1.0,  # An attached server might otherwise use the model's own defaults.
            "top_k": -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop": request.sampling.stop,
            "stop_token_ids": request.end_tokens,
            "skip_special_tokens": False,
            "no_stop_trim": True,
        }
        body = {
            **({"lora_path": request.adapter} if request.adapter else {}),
            "input_ids": request.prompt_ids,
            **({"image_data": request.images} if request.images else {}),
            "sampling_params": parameters,
            "return_logprob": True,
        }
        return HttpRequest("/generate", body)

    def parse_response(self, reply: Any) -> tuple[Sequence[int], Sequence[float]]:
        sampled = reply["meta_info"].get("output_token_logprobs") or []
        return [entry[1] for entry in sampled], [entry[0] for entry in sampled]

    def prompt_matches(self, reply: Any, prompt_ids: Sequence[int]) -> bool:
        return reply["meta_info"].get("prompt_tokens") == len(prompt_ids)

    def load_weights(self, folder: Path) -> HttpRequest:
        return HttpRequest("/update_weights_from_disk", {"model_path": str(folder)})

    def load_adapter(self, name: str, folder: Path) -> HttpRequest:
        return HttpRequest("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> HttpRequest:
        return HttpRequest("/unload_lora_adapter", {"lora_name": name})

    def join_group(self, group: TransferGroup) -> HttpRequest:
        body = {**group.join_fields(), "group_name": group.name, "backend": group.backend}
        return HttpRequest("/init_weights_update_group", body)

    def receive(self, group: TransferGroup, tensors: Sequence[TensorSpec]) -> HttpRequest:
        names, dtypes, shapes = zip(*tensors, strict=True)
        body = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": group.name}
        return HttpRequest("/update_weights_from_distributed", body)
