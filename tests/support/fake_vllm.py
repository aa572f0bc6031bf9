"""The one function of vLLM that a rank imports, over gloo. It follows vLLM 0.32 to 0.36."""

import socket
import sys
from types import SimpleNamespace

import torch.distributed as dist


class Communicator:
    """Stands in for `PyNcclCommunicator`. Rank 0 serves the store, on the given address alone."""

    def __init__(self, address, port, rank, size):
        listener = socket.create_server((address, port)).detach() if rank == 0 else None
        store = dist.TCPStore(address, port, size, rank == 0, master_listen_fd=listener)
        self._store, self._group = store, dist.ProcessGroupGloo(store, rank, size)

    def broadcast(self, tensor, src, stream=None):
        assert tensor.is_contiguous()  # NCCL sends from `data_ptr()`
        self._group.broadcast(tensor, src).wait()


def trainer_init(init_info, rank=0):
    address, port = init_info["master_address"], init_info["master_port"]
    return Communicator(address, port, rank, init_info["world_size"])


def install():
    module = SimpleNamespace(trainer_init=trainer_init)
    sys.modules["vllm.distributed.weight_transfer.nccl_common"] = module
