"""Weight sync to vLLM and SGLang servers, and the checks that a load has taken effect.

With `engine.transfer=storage`, the learner writes the weights to the run folder, and each server
loads them from there. `vllm_sglang_broadcast.py` and `vllm_ipc.py` have the faster transfers.
"""

import asyncio
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from uuid import uuid4

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.config.peft_settings import ADAPTER_WEIGHTS
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.inference.engines.client import EngineClient
from burnish.inference.partial_rollout import ResponseChunk
from burnish.inference.replicas import call_each
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.model import loading
from burnish.model.device import release_memory
from burnish.plugins.awaiting import run_coroutine
from burnish.protocols import SyncResult
from burnish.runs.atomic import writing
from burnish.types import Distribution, Request, Sampling, Scores, Trajectory
from burnish.weight_sync import WeightTransfer
from burnish.weight_sync.engine_format import EngineWeightFormat, write_engine_weights
from burnish.workers.handle import WorkerGroup
from burnish.workers.rpc import WorkerObject

STORAGE_WRITER: "WorkerObject[StorageWriter]" = WorkerObject("storage_writer")
_FOLDER = ".burnish-weights"
_PROBE_PROMPT, _PROBE_SAMPLES, _PROBE_TOKENS = (11, 12, 13, 14), 4, 8
_TOLERANCE = {"float32": 0.01, "bfloat16": 0.25, "float16": 0.25}
"""The largest mean difference between a server's log-probs and the learner's, in nats."""
_TEST_ADAPTER_SCALE = 0.25


class EngineTransfer:
    """Loads the learner's weights into each vLLM or SGLang server, and then verifies the load.

    To verify it, the server samples from a short probe prompt, and `score` gives the learner's
    log-probs for the same tokens. The weights go through storage unless `direct` is given.
    """

    def __init__(
        self,
        ranks: WorkerGroup,
        config: Config,
        run_folder: Path,
        direct: WeightTransfer[EngineClient] | None,
        dtype: str,
        score: Callable[[Sequence[Trajectory]], list[Scores]],
    ) -> None:
        self._ranks, self._config, self._score = ranks, config, score
        self._direct = direct
        self._root = run_folder / _FOLDER
        self._in_use: dict[EngineClient, Path] = {}
        self._checked: defaultdict[tuple[EngineClient, int], set[str]] = defaultdict(set)
        """The kinds of LoRA layer that have passed `_check_adapter` on each server.

        The key includes the server's number of starts, so a restarted server is checked again.
        """
        # With any of these settings, the engine may compute in another dtype than the learner.
        unknown_dtype = (
            config.engine.urls or config.engine.options or loading.load_quantization(config.model)
        )
        self._tolerance = _TOLERANCE["bfloat16" if unknown_dtype else dtype]
        self.close()  # An interrupted run may have left files behind.

    def send(self, replicas: Sequence[EngineClient]) -> SyncResult[EngineClient]:
        sent = self._direct.send(replicas) if self._direct else self._send_through_storage(replicas)
        probes, lost = call_each([x for x in replicas if x not in sent.lost], self._probe)
        for server, probe in probes.items():
            self._compare_with_learner(server, probe)
        return SyncResult(sent.size, {**sent.lost, **lost})

    def close(self) -> None:
        """Delete the weight files."""
        shutil.rmtree(self._root, ignore_errors=True)

    def _send_through_storage(self, servers: Sequence[EngineClient]) -> SyncResult[EngineClient]:
        """Write the weights to a new folder, and have the servers load them from it.

        Older folders are deleted once no server uses them.
        """
        folder = self._root / f"burnish-{uuid4().hex[:12]}"
        self._ranks.call_all(STORAGE_WRITER.rpc(StorageWriter.write, folder), may_stall=True)
        _, lost = call_each(servers, lambda server: self._load(server, folder))
        self._in_use |= dict.fromkeys(servers, folder)
        for old in set(self._root.iterdir()) - set(self._in_use.values()):
            shutil.rmtree(old, ignore_errors=True)
        return SyncResult(sum(file.stat().st_size for file in folder.glob("*.safetensors")), lost)

    def _load(self, server: EngineClient, folder: Path) -> None:
        if self._config.model.lora.rank:
            _check_adapter(server, folder, self._checked[server, server.starts])
        server.load(folder)

    def _probe(self, server: EngineClient) -> list[Trajectory]:
        return [
            Trajectory.from_tokens(_PROBE_PROMPT, tuple(chunk.tokens), chunk.logprobs)
            for chunk in _sample_probe(server, self._config.rollout.distribution, _PROBE_SAMPLES)
        ]

    def _compare_with_learner(self, server: EngineClient, probe: list[Trajectory]) -> None:
        ours = [x for scores in self._score(probe) for x in scores.logprob.tolist()]
        theirs = [x for trajectory in probe for x in trajectory.logprobs]
        gap = fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        if not gap <= self._tolerance:
            raise UserError(
                f"After loading the learner's weights, {server.name} gives log-probs that are off "
                f"by {gap:.3g} on average. It may serve another model, have ignored the load, or "
                "give log-probs from before the temperature. See docs/guides/engines.md."
            )


@dataclass(frozen=True)
class StorageWriter:
    """Writes the weights to files for an engine: all ranks gather them, and rank 0 writes."""

    checkpointer: ModelCheckpointer
    weight_format: EngineWeightFormat
    device: torch.device
    is_rank_zero: bool

    def write(self, folder: Path) -> None:
        with writing(folder):
            target = folder if self.is_rank_zero else None
            write_engine_weights(self.checkpointer, self.weight_format, target)
        release_memory(self.device)  # An engine may be about to wake up on this device.


def _check_adapter(server: EngineClient, folder: Path, checked: set[str]) -> None:
    """Check that the engine applies the LoRA weights of each kind of layer in an adapter.

    Kinds in `checked` are skipped, and kinds that pass are added to it.

    An engine may silently ignore weights that it cannot match to a layer. Comparing its log-probs
    with the learner's would not show that, because early in training an adapter's effect is smaller
    than rounding error. So this loads a test adapter with large values for one kind of layer. If
    the output is exactly that of an all-zero adapter, the engine ignores that kind.

    The server may be left with a test adapter, so load the real adapter afterward.
    """
    weights = load_file(folder / ADAPTER_WEIGHTS)
    kinds = {name: _kind_of(name) for name in weights if ".lora_B." in name}
    # A layer that is still zero has had no gradient, and may have no effect on any output.
    new = {kind for name, kind in kinds.items() if kind not in checked and weights[name].any()}
    if not new:
        return
    zeroed = weights | {name: torch.zeros_like(weights[name]) for name in kinds}
    unchanged = _decode_with(server, folder, zeroed)
    random = torch.Generator().manual_seed(0)
    for kind in sorted(new):
        large = {
            name: _TEST_ADAPTER_SCALE * torch.randn(weights[name].shape, generator=random)
            for name in kinds
            if kinds[name] == kind
        }
        if _decode_with(server, folder, zeroed | large) == unchanged:
            raise UserError(
                f"{server.name} loads the LoRA adapter but does not apply its weights for "
                f"`{kind}`, so it would not sample from the model that is being trained. Leave "
                "those layers out of `model.lora.targets`, or set rollout.engine=builtin."
            )
    checked |= new


def _decode_with(
    server: EngineClient, folder: Path, lora: dict[str, Tensor]
) -> list[ResponseChunk]:
    """Load a test LoRA adapter, and return its greedy tokens and log-probs on a fixed prompt."""
    test = folder.with_name(f"burnish-test-{uuid4().hex[:12]}")
    shutil.copytree(folder, test, ignore=shutil.ignore_patterns(ADAPTER_WEIGHTS))
    try:
        save_file(lora, test / ADAPTER_WEIGHTS, {"format": "pt"})
        server.load(test)
        return _sample_probe(server, Distribution(temperature=0), 1)
    finally:
        shutil.rmtree(test, ignore_errors=True)


def _kind_of(name: str) -> str:
    """Return a LoRA weight's layer name without indices, as in `model.layers.*.mlp.up_proj`."""
    layer = name.removeprefix("base_model.model.").partition(".lora_B.")[0]
    return re.sub(r"\.\d+\b", ".*", layer)


def _sample_probe(
    server: EngineClient, distribution: Distribution, samples: int
) -> list[ResponseChunk]:
    sampling = Sampling(distribution, samples, _PROBE_TOKENS)

    async def sample_all() -> list[ResponseChunk]:
        requests = (Request(_PROBE_PROMPT, sampling, (0, sample)) for sample in range(samples))
        return await asyncio.gather(*map(server.generate, requests))

    return run_coroutine(sample_all())
