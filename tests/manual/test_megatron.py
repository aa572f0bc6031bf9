"""The manual's Megatron examples, on a tiny model and CPU ranks."""

import pytest

import burnish
from tests.manual import stand_ins
from tests.manual.exceptions import separate_examples
from tests.manual.pages import MODEL

pytestmark = pytest.mark.megatron


@pytest.fixture
def workspace(tmp_path_factory):
    """Only what these examples name. The model's heads can be split between two ranks."""
    folder = tmp_path_factory.mktemp("workspace")
    stand_ins.write_files(folder)
    for name in (MODEL, "Qwen/Qwen3-8B"):
        stand_ins.save_guessing_model(folder / name, heads=(4, 2))
    return folder


@pytest.mark.parametrize("example", separate_examples("megatron"), ids=lambda x: x.language)
@pytest.mark.usefixtures("megatron")
def test_an_example_trains(example, reader, tmp_path):
    reader.run(example)
    (folder,) = tmp_path.glob("runs/*")
    step = burnish.Run(folder).metrics[-1]
    assert step["grad_norm"] > 0
    assert step["mismatch/prob_error"] < 1.001
