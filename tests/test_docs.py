"""The manual against the product."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest

import burnish
from burnish.cli.common import load
from burnish.cluster.file import load_cluster
from burnish.cluster.job import make_job
from burnish.compat.verl.translate import translate
from burnish.config.keys import KEYS
from burnish.config.load import load_config, parse_overrides
from docs import config_reference
from tests.support import parts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text(encoding="utf-8") == config_reference.page() + "\n"
    assert all(field.description for field in KEYS.values())


def test_the_api_page_lists_the_public_names():
    listed = re.findall(r"^## `burnish\.(\w+)`", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(burnish.__all__)


def test_each_metric_is_explained(train, tasks_file):
    line = train(
        {"data.val": tasks_file, "algorithm.kl_coef": 0.1, "env.tools": "calculator"}
    ).metrics[-1]
    names = [name for name in line if name.replace("val/", "response/") not in line.keys() - {name}]
    assert [name for name in names if name != "step" and f"`{name}`" not in TEXT] == []


def test_each_metric_of_the_algorithms_is_explained(train):
    options = {
        "name": "dapo",
        "estimator": "gae",
        "correction": "token",
        "kl_coef": 1,
        "kl_target": 1,
    }
    line = train(algorithm=options).metrics[-1]
    assert [name for name in line if name != "step" and f"`{name}`" not in TEXT] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.split()[0])
def test_config_files_load(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    assert load_config(str(tmp_path / "a.yaml")) != load_config(None, {"run.dir": "runs/a"})


@pytest.mark.parametrize("line", re.findall(r"^burnish (\w+ [a-z][^\[\n]*)$", TEXT, re.MULTILINE))
def test_commands_parse(line):
    if line.startswith("verl"):
        assert translate(word for word in shlex.split(line)[1:] if word != "--print").model.name
        return
    if line.startswith("cluster"):
        _, _, file, *words = (word for word in shlex.split(line, comments=True) if word[0] != "-")
        cluster = load_cluster(ROOT / file)
        assert not words or make_job(cluster, load(words)).files
        return
    name, *words = (word for word in shlex.split(line, comments=True) if word != "--jsonl")
    words = list(takewhile(lambda word: name != "plan" or word[:2] != "--", words))
    first = None if "=" in words[0] else words.pop(0)
    if name == "export":
        assert len([word for word in words if not word.startswith("--")]) == 1
    elif name in ("data", "grade"):
        assert load_config(None, parse_overrides(words) | {"data": first}).data.train
    else:
        assert load_config(first, parse_overrides(words)).model.name


@pytest.mark.parametrize(
    "code", [c for c in blocks("python") if "burnish.train" in c], ids=lambda _: ""
)
def test_python_runs_on_a_tiny_model(code, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts.write_jsonl(
        tmp_path / "tasks.jsonl", [{"question": f"{n}+1?", "answer": str(n + 1)} for n in range(9)]
    )
    names = {}
    code = code.replace(
        "HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model(max_position_embeddings=2048))
    )
    exec(code.replace('"steps": 20', '"steps": 2'), names)
    assert len(names["run"].metrics) == 3
