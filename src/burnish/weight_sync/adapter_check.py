"""Checking that an engine applies every kind of layer in a LoRA adapter.

An engine may skip weights that it cannot place, without an error. Early in training, an adapter's
effect is smaller than rounding, so no comparison with the learner would show that. This check
instead loads test adapters with the same names and large values, and compares the engine with
itself: if its output is exactly that of an all-zero adapter, it skipped those weights.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from uuid import uuid4

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.errors import UserError
from burnish.inference.engines.server import EngineServer
from burnish.model.lora import WEIGHTS_FILE

_TEST_SCALE = 0.25


class AdapterCheck:
    def __init__(self, decode: Callable[[EngineServer], object]) -> None:
        """`decode` returns a server's greedy tokens and log-probs for a fixed prompt."""
        self._decode = decode
        self._checked: defaultdict[tuple[EngineServer, int], set[str]] = defaultdict(set)

    def run(self, server: EngineServer, folder: Path) -> None:
        """Test each kind of layer that is nonzero in the adapter at `folder` for the first time.

        A layer that is still zero has had no gradient, and may have no effect on any output. This
        can leave the server with a test adapter, so load the real one afterward.
        """
        weights, checked = load_file(folder / WEIGHTS_FILE), self._checked[server, server.starts]
        kinds = {name: _kind_of(name) for name in weights if ".lora_B." in name}
        new = {kind for name, kind in kinds.items() if kind not in checked and weights[name].any()}
        if not new:
            return
        zeroed = weights | {name: torch.zeros_like(weights[name]) for name in kinds}
        unchanged = self._decode_with(server, folder, zeroed)
        random = torch.Generator().manual_seed(0)
        for kind in sorted(new):
            large = {
                name: _TEST_SCALE * torch.randn(weights[name].shape, generator=random)
                for name in kinds
                if kinds[name] == kind
            }
            if self._decode_with(server, folder, zeroed | large) == unchanged:
                raise UserError(
                    f"{server.name} loads the LoRA adapter but does not apply its weights for "
                    f"`{kind}`, so it would not sample from the model that is being trained. Leave "
                    "those layers out of `model.lora.targets`, or set rollout.engine=builtin."
                )
        checked |= new

    def _decode_with(
        self, server: EngineServer, folder: Path, weights: Mapping[str, Tensor]
    ) -> object:
        test = folder.with_name(f"burnish-test-{uuid4().hex[:12]}")
        shutil.copytree(folder, test, ignore=shutil.ignore_patterns(WEIGHTS_FILE))
        try:
            save_file(dict(weights), test / WEIGHTS_FILE, {"format": "pt"})
            server.load(test)
            return self._decode(server)
        finally:
            shutil.rmtree(test, ignore_errors=True)


def _kind_of(name: str) -> str:
    """Return a weight's layer without its numbers, as in `model.layers.*.mlp.up_proj`."""
    layer = name.removeprefix("base_model.model.").partition(".lora_B.")[0]
    return re.sub(r"\.\d+\b", ".*", layer)
