"""The run folders that each stored format left behind still resume, report and export.

The runs in format-2/ use the model, reward and tasks in format-1/. They are only ever extended,
because a reward's fingerprint depends on the version of Python.
"""

import shutil
from pathlib import Path

import pytest

import burnish
from tests.support import outcome, stock

EARLIER_MODELS = {"format-1": "model-earlier", "format-2": "model-step-000002"}

pytestmark = pytest.mark.parametrize("name", ["run", "ppo-lora", "shards"])


@pytest.fixture(params=EARLIER_MODELS, autouse=True)
def stored_format(request, tmp_path, monkeypatch, command):
    for folder in EARLIER_MODELS:
        shutil.copytree(Path(__file__).with_name(folder), tmp_path / folder)
    monkeypatch.chdir(tmp_path / request.param)
    return request.param


def resume(name, steps, **sections):
    sections = {"parallel": 1, "grading.workers": 0, "train.steps": steps} | sections
    return burnish.train(f"{name}/config.yaml", **sections)


def test_it_resumes_twice(name, stored_format):
    before, model = burnish.Run(name).metrics, outcome.contents(Path(name, "model"))
    resume(name, 3)
    resumed = resume(name, 4, **{"train.keep_best": 0})
    assert resumed.metrics[:3] == before
    whole = resume(name, 4, run="whole")
    assert stock.distance(stock.weights(resumed.model_dir), stock.weights(whole.model_dir)) < 1e-4
    assert outcome.contents(Path(name, EARLIER_MODELS[stored_format])) == model
    assert sorted(x.name for x in Path(name).glob("checkpoints/*")) == [
        "step-000003",
        "step-000004",
    ]
    assert not [*Path(name).glob("config.yaml.*")]


def test_it_reports_and_exports(name, command):
    assert command("report", name)[0] == command("export", name, "out")[0] == 0
    assert stock.distance(stock.weights(Path("out")), stock.weights(Path(name, "model"))) < 1e-6
