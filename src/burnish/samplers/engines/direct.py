"""Weights from the first rank's GPU to an engine's, by each engine's own means."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.config.schema import Config
from burnish.samplers.engines.client import Client
from burnish.samplers.engines.dialect import Post
from burnish.samplers.engines.process import free_port

Pieces = Iterator[Mapping[str, Tensor]]


class Direct(Protocol):
    def send(self, shapes: Mapping[str, Tensor], pieces: Pieces) -> None:
        """`shapes` has an empty tensor for each of those in `pieces`, in their order."""


def open_direct(config: Config, name: str, url: str, address: str, device: torch.device) -> Direct:
    """`address` is this process's. The server must have `engine.gpus` GPUs."""
    kind = _ToVllm if config.rollout.engine == "vllm" else _ToSglang
    return kind(Client(name, url, config), address, device)


class _ToVllm:
    """Its packing of tensors is not public, so this is its own sender, imported into the rank."""

    def __init__(self, client: Client, address: str, device: torch.device) -> None:
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
        from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        class Source(WeightSource):  # type: ignore[misc]
            shapes: Mapping[str, Tensor]
            pieces: Pieces

            def metadata(self) -> list[Any]:
                return [ParamMeta(n, x.dtype, tuple(x.shape)) for n, x in self.shapes.items()]

            def __iter__(self) -> Iterator[tuple[str, Tensor]]:
                return ((n, x.contiguous()) for piece in self.pieces for n, x in piece.items())

        config, self._source = client.config, Source()
        self._sender = WeightTransferTrainerFactory.trainer_init(
            NCCLTrainerInitInfo(
                master_address=address,
                master_port=free_port(address),
                world_size=1 + config.engine.gpus,
                rank=0,
            ),
            client=HTTPVLLMWeightSyncClient(client.url, config.placement.timeout),
            source=self._source,
        )

    def send(self, shapes: Mapping[str, Tensor], pieces: Pieces) -> None:
        self._source.shapes, self._source.pieces = shapes, pieces
        self._sender.send_weights()


class _ToSglang:
    def __init__(self, client: Client, address: str, device: torch.device) -> None:
        self._client, self._device, self._calls = client, device, ThreadPoolExecutor(1)
        port, size = free_port(address), 1 + client.config.engine.gpus
        self._name, backend = f"burnish-{port}", "gloo" if device.type == "cpu" else "nccl"
        joining = {
            "master_address": address,
            "master_port": port,
            "rank_offset": 1,
            "world_size": size,
            "group_name": self._name,
            "backend": backend,
        }
        joined = self._calls.submit(client.post, Post("/init_weights_update_group", joining))
        self._group = join_group(
            address, port, 0, size, self._name, backend, client.config.placement.timeout
        )
        joined.result()

    def send(self, shapes: Mapping[str, Tensor], pieces: Pieces) -> None:
        self._client.post(Post("/begin_weight_update"))
        for piece in pieces:
            announced = {
                "names": list(piece),
                "dtypes": [str(x.dtype).removeprefix("torch.") for x in piece.values()],
                "shapes": [list(x.shape) for x in piece.values()],
                "group_name": self._name,
            }
            post = Post("/update_weights_from_distributed", announced)
            taken = self._calls.submit(self._client.post, post)
            for weight in piece.values():
                self._group.broadcast(weight.to(self._device).contiguous(), 0).wait()
            taken.result()
        self._client.post(Post("/end_weight_update"))


def join_group(
    address: str, port: int, rank: int, size: int, name: str, backend: str, seconds: float
) -> Any:
    """A group apart from the default one. Both ends must derive the same keys in the store, so
    this takes the path through torch that SGLang does."""
    timeout = timedelta(seconds=seconds)
    store, _, _ = next(dist.rendezvous(f"tcp://{address}:{port}", rank, size, timeout=timeout))
    make: Any = dist.distributed_c10d._new_process_group_helper
    prefixed = dist.PrefixStore(name, store)
    return make(size, rank, [], dist.Backend(backend), prefixed, name, timeout=timeout)[0]
