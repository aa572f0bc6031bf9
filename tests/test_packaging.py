"""The quick start and the agent examples, from an installed copy, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from zipfile import ZipFile

import pytest
from transformers import pipeline

import burnish
from tests.manual.exceptions import separate_examples
from tests.manual.pages import ROOT, blocks, read
from tests.support import parts


def run(folder, *command):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=clean, check=True, stdout=subprocess.PIPE)
    return done.stdout.decode()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    return next(folder.glob("burnish-*.whl"))


def install(folder, *arguments):
    venv.create(folder / "env", with_pip=True)
    run(folder, "env/bin/pip", "install", *arguments)
    check_location(folder)


def check_location(folder):
    found = run(folder, "env/bin/python", "-c", "import burnish; print(burnish.__file__)")
    assert found.startswith(str(folder / "env"))


def check_quick_start(folder):
    printed = run(folder, "env/bin/burnish", "train", "quickstart")
    trained = burnish.Run(folder / "runs/quickstart")
    assert trained.metrics[-1]["val/reward"] - trained.metrics[0]["val/reward"] >= 0.4
    assert all(metrics["mismatch/prob_error"] < 1.001 for metrics in trained.metrics[1:])
    # Any diagnosis would be a fourth line.
    status, verdict, _ = run(folder, "env/bin/burnish", "report", trained.dir).splitlines()
    assert "(finished)" in status
    assert "It is learning" in verdict

    chat = [{"role": "user", "content": printed.partition(" (answer: ")[0]}]
    generate = pipeline("text-generation", str(trained.model_dir))
    (result,) = generate(chat, do_sample=False, max_new_tokens=32)
    assert " ".join(result["generated_text"][-1]["content"].split()) in printed.splitlines()[2]
    assert str(trained.model_dir) in printed


def check_agent_recipe(folder):
    run(folder, "env/bin/burnish", "train", "agent", "train.steps=1")
    before, step = burnish.Run(folder / "runs/agent").metrics
    assert before["val/reward"] > 0
    assert step["mismatch/prob_error"] < 1.001
    assert step["reward/failed"] == 0
    assert step["response/turns"] > 1  # The agent asks again only after it has used its calculator.


def check_agent_guide(folder):
    rows = [{"question": f"What is {n} + 2?", "answer": str(n + 2)} for n in range(8)]
    parts.write_jsonl(folder / "tasks.jsonl", rows)
    script = blocks("python", read("guides/agents"))[0].replace('"steps": 20', '"steps": 1')
    (folder / "example.py").write_text(f"{script}print(run.dir)")
    trained = burnish.Run(folder / run(folder, "env/bin/python", "example.py").strip())
    _, step = trained.metrics
    assert step["grad_norm"] > 0
    assert step["mismatch/prob_error"] < 1.001
    assert step["reward/failed"] == 0
    assert all("only the result" in row["response"] for row in trained.rollouts().to_pylist())


@pytest.mark.hub
def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (x for x in (ROOT / "src").rglob("*") if x.is_file() and "__pycache__" not in x.parts)
    with ZipFile(wheel) as archive:
        assert {str(x.relative_to(ROOT / "src")) for x in files} <= set(archive.namelist())


@pytest.mark.hub
def test_from_the_wheel_on_these_dependencies(wheel, tmp_path):
    install(tmp_path, "--no-deps", wheel)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    check_quick_start(tmp_path)


@pytest.mark.hub
def test_the_manuals_install_commands_without_dependencies(wheel, tmp_path, monkeypatch):
    """They run in a clone that holds the wheel. Those that add extras need an installed copy."""
    run(tmp_path, "git", "clone", "--quiet", ROOT, ".")
    shutil.copy(wheel, tmp_path)
    install(tmp_path, "--no-deps", wheel)
    monkeypatch.setenv("REPOSITORY", ROOT.as_uri())
    for _, line in separate_examples("pip"):
        if "burnish[" not in line:
            run(tmp_path, "env/bin/pip", "uninstall", "--yes", "burnish")
        run(tmp_path, "bash", "-ec", line.replace("pip install", "env/bin/pip install --no-deps"))
        check_location(tmp_path)


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_in_a_new_environment(wheel, tmp_path, source):
    given = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    install(tmp_path, "--constraint", ROOT / "constraints.txt", given)
    assert "Nothing failed" in run(tmp_path, "env/bin/burnish", "doctor")
    check_quick_start(tmp_path)
    check_agent_recipe(tmp_path)
    check_agent_guide(tmp_path)
