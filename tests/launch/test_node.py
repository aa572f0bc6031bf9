"""The environment variables that choose a worker's GPUs."""

import pytest
import torch

from burnish.workers import node


@pytest.mark.parametrize(
    ("build", "given", "seen", "assigned"),
    [
        ("2.13.0+cu130", {"HIP": "0,1", "CUDA": "3"}, "3", ["CUDA"]),
        ("2.13.0+rocm7.2", {"HIP": "1", "CUDA": "0,1", "ROCR": "4,5"}, "1", ["HIP", "CUDA"]),
        ("2.13.0+rocm7.2", {"CUDA": "2"}, "2", ["HIP", "CUDA"]),
        ("2.13.0+rocm7.2", {"ROCR": "4,5"}, None, ["HIP", "CUDA"]),
    ],
    ids=str,
)
def test_the_variables_that_choose_gpus(monkeypatch, build, given, seen, assigned):
    assert node._is_rocm() == bool(torch.version.hip)
    monkeypatch.setattr(node, "_is_rocm", lambda: "rocm" in build)
    variables = {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()}
    monkeypatch.setattr(node.os, "environ", variables)
    assert node.visible_gpus() == seen
    assert node.environment_for_gpus("0") == {f"{name}_VISIBLE_DEVICES": "0" for name in assigned}
