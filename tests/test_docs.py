"""The manual against the product."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import burnish
from burnish.config.keys import KEYS
from burnish.config.load import load_config, parse_overrides
from burnish.tools.cli.main import app, parse_config, split_arguments
from burnish.tools.cluster.file import load_cluster
from burnish.tools.cluster.job import make_job
from burnish.tools.evaluation.settings import (
    load_eval_config,
    load_generate_config,
    load_serve_config,
)
from burnish.tools.verl.translate import translate
from docs import config_reference
from tests.support import parts

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(language, text=TEXT):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text(encoding="utf-8") == config_reference.page() + "\n"
    assert all(field.description for field in KEYS.values())


def test_the_api_page_lists_the_public_names():
    listed = re.findall(
        r"^## `burnish\.(\w+)`", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE
    )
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
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


def test_the_source_files_that_the_docs_name_exist():
    package = ROOT / "src/burnish"
    folders = "|".join(path.name for path in package.iterdir() if path.is_dir())
    named = re.findall(rf"`((?:{folders})/[\w/]*\.py)`", TEXT)
    assert len(named) > 40
    assert [path for path in named if not (package / path).is_file()] == []


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.split()[0])
def test_config_files_load(tmp_path, monkeypatch, text):
    for variable in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(variable, "value")
    (tmp_path / "a.yaml").write_text(text)
    assert load_config(str(tmp_path / "a.yaml")) != load_config(None, {"run.dir": "runs/a"})


def parsed(words):
    """The name and the arguments of a command, by the real parser."""
    command = get_command(app)
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    return name, command.make_context(name, words).params


COMMANDS = re.findall(
    r"^ *burnish (\w++(?! +\[| +[A-Z]{3}| COMMAND).*)$", "".join(blocks("sh")), re.M
)


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_parse(line, tmp_path, monkeypatch):
    words = shlex.split(line, comments=True)
    name, given = parsed(words)
    arguments = [*(given.get("arguments") or [])]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "larger.yaml").write_text("{model: m, data: d}")
    if name == "verl":
        assert translate(given["options"]).model.name
    elif words[0] == "cluster":
        cluster = load_cluster(ROOT / words[2])
        assert not arguments or make_job(cluster, parse_config(arguments)).files
    elif name in ("data", "grade"):
        settings = parse_overrides(given["settings"] or [])
        assert load_config(None, settings | {"data": given["file"]}).data.train
    elif name == "eval":
        source, overrides = split_arguments(arguments)
        assert load_eval_config(source and "quickstart", overrides).model.name
    elif name == "generate":
        source, overrides = split_arguments(arguments)
        assert load_generate_config(source and "quickstart", overrides, given["correct"]).data.train
    elif name == "serve":
        settings = parse_overrides(given["settings"] or [])
        assert load_serve_config(given["source"], settings).model.name
    elif "run.fork_from" in split_arguments(arguments)[1]:  # Its parent would name the model.
        assert parse_config(arguments).run.fork_from
    elif arguments:
        assert parse_config(arguments).model.name
    else:
        assert name in ("doctor", "export", "report")


def test_each_command_is_shown():
    assert {line.split()[0] for line in COMMANDS} == set(get_command(app).commands)


def test_the_quick_starts_page_runs_on_a_tiny_model(tiny_model, tmp_path, command):
    """Its `burnish` commands run in this process, which has imported torch. Bash runs the rest."""
    script = "".join(blocks("sh", (ROOT / "docs/getting-started/quickstart.md").read_text()))
    script = script.replace(MODEL, str(tiny_model())).replace("steps: 8", "steps: 2")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = ""
    for part in re.split(r"^(burnish .*)$", script, flags=re.MULTILINE):
        if part.startswith("burnish "):
            status, output, errors = command(*shlex.split(part)[1:])
        else:
            done = subprocess.run(
                ["bash", "-ec", part], env=environment, capture_output=True, text=True
            )
            status, output, errors = done.returncode, done.stdout, done.stderr
        assert status == 0, output + errors
        printed += output
    assert "task by task" in printed
    assert "'role': 'assistant'" in printed
    assert (tmp_path / "runs/larger/report.html").is_file()


def test_the_guide_quotes_the_code_as_it_is():
    quotes = [code[2:].split("\n", 1) for code in blocks("python") if code.startswith("# algo")]
    assert len(quotes) == 4
    for file, code in quotes:
        assert " ".join(code.split()) in " ".join((ROOT / "src/burnish" / file).read_text().split())


def test_each_diagnosis_is_explained():
    source = (ROOT / "src/burnish/telemetry/diagnoses.py").read_text()
    titles = re.findall(r'Symptom\(\s*"(.*?)"', source)
    assert len(titles) > 6
    assert [title for title in titles if f"| {title} |" not in TEXT] == []


@pytest.mark.parametrize(
    "code", [c for c in blocks("python") if "burnish.train" in c], ids=lambda _: ""
)
def test_python_runs_on_a_tiny_model(code, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts.write_jsonl(
        tmp_path / "tasks.jsonl", [{"question": f"{n}+1?", "answer": str(n + 1)} for n in range(9)]
    )
    names = {}
    code = code.replace(MODEL, str(tiny_model(max_position_embeddings=2048)))
    exec(code.replace('"steps": 20', '"steps": 2'), names)
    assert len(names["run"].metrics) == (2 if '"steps": 1,' in code else 3)
