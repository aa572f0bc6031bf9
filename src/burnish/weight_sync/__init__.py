"""Weight sync: every way in which the learner's new weights reach a sampler.

The loop always calls `sampler.load(learner.weights(), version)`. In a single process the built-in
sampler shares the learner's parameters, so nothing is copied. With workers, the call reaches one
`WeightTransfer`. Each of these files has one transfer, with its driver side and its worker side:

    colocated.py           the built-in sampler, inside the learner's ranks
    dedicated.py           the built-in sampler, in workers with their own devices
    vllm_sglang.py         vLLM or SGLang, through files on shared storage
    vllm_sglang_broadcast.py  vLLM or SGLang, by a broadcast from rank 0
    vllm_ipc.py            vLLM on the learner's GPUs, through CUDA IPC

`channel.py` has the broadcasts themselves, which do not hang the learner if a sampler dies.
"""

from collections.abc import Sequence
from typing import Protocol

from burnish.protocols import Replica, SyncResult


class WeightTransfer(Protocol[Replica]):
    """Moves the policy's current weights from the learner's ranks to one kind of sampler."""

    def send(self, replicas: Sequence[Replica]) -> SyncResult[Replica]:
        """Load the weights into these replicas, and clear their caches.

        A replica that fails is listed in the result, and the others still get the weights.
        """
