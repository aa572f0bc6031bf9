"""The manual against the product: each example is run, or parsed if it needs more than a CPU."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from contextlib import chdir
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
from tests.support import parts, sandbox, stock

pytestmark = pytest.mark.docs

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(language, text=TEXT):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def read(page):
    return (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text(encoding="utf-8") == config_reference.page() + "\n"
    assert all(field.description for field in KEYS.values())


def test_the_api_page_lists_the_public_names():
    listed = re.findall(r"^::: burnish\.(\w+)$", read("reference/api"), re.MULTILINE)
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
    for file in ("larger.yaml", "qlora.yaml"):
        (tmp_path / file).write_text("{model: m, data: d}")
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


SMALL = ["rollout.prompts_per_step=2", "rollout.max_new_tokens=4", "grading.workers=0"]
ONLY_PARSED = re.compile(r"parallel\.|s3://|--watch|nf4|^(serve|doctor|plan)")
"""What needs several processes or a server, or is slow and has tests of its own."""


@pytest.fixture(scope="module")
def workspace(tiny_model, tmp_path_factory):
    """The files that the pages' commands name. A tiny model's folder has the real models' names."""
    folder = tmp_path_factory.mktemp("workspace")
    for name in (MODEL, MODEL.replace("135M", "360M")):
        shutil.copytree(tiny_model(max_position_embeddings=2048), folder / name)
    task = {"question": "17 + 9?", "answer": "26"}
    files = {
        "test": task,
        "prompts": task,
        "tickets": task | {"system": "billing"},
        "responses": task | {"response": "26", "tests": [{"input": "", "output": "26"}]},
        "chats": json.loads(blocks("json", read("guides/offline"))[0].splitlines()[0]),
        "pairs": json.loads(blocks("json", read("guides/offline"))[1]),
    }
    for name, row in files.items():
        parts.write_jsonl(folder / f"{name}.jsonl", [row])
    (folder / "tasks.csv").write_text("question,answer\n17 + 9?,26\n")
    (folder / "rewards.py").write_text(blocks("python", read("guides/rewards"))[0])
    with chdir(folder):
        burnish.train("quickstart", **parse_overrides(SMALL))
    return folder


@pytest.mark.parametrize(
    "page",
    [
        "concepts/chat",
        "concepts/runs",
        "guides/data",
        "guides/evaluation",
        "guides/generation",
        "guides/lora",
        "guides/offline",
        "guides/rewards",
        pytest.param("reference/builtin-rewards", marks=sandbox.needed),
    ],
)
def test_a_pages_commands_run_in_order_on_a_tiny_model(page, workspace, tmp_path, command):
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    lines = re.findall(r"^burnish (.*)", "".join(blocks("sh", read(page))), re.MULTILINE)
    for number, line in enumerate(x for x in lines if not ONLY_PARSED.search(x)):
        words = shlex.split(line, comments=True)
        if words[0] == "train" and "run.dir=" not in line:
            words += [f"run.dir=runs/{number}", *["train.steps=1"] * ("passes" not in line)]
        if words[0] == "train" and "sft" not in line:
            words += [x for x in SMALL if x.partition("=")[0] not in line]
        if words[0] == "generate":  # A random model is never right, and rarely stops.
            (tmp_path / words[words.index("--output") + 1]).unlink(missing_ok=True)
            words += ["--keep-unfinished", "--limit=2", *["--passing=0"] * ("--correct" in line)]
        status, output, errors = command(*words)
        assert status == 0, line + output + errors


def test_each_command_is_shown():
    usages = re.findall(r"^burnish (\w+)", blocks("sh", read("reference/config"))[0], re.MULTILINE)
    assert set(usages) == {line.split()[0] for line in COMMANDS} == set(get_command(app).commands)


def test_other_commands_parse_and_name_what_exists():
    scripts = [script for script in blocks("sh") if "[key=value ...]" not in script]
    for script in scripts:
        assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0, script
    shell = "".join(scripts)

    extras = ",".join(re.findall(r"(?:burnish|'\.)\[([\w,-]+)\]", TEXT)).split(",")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(extras) <= project["optional-dependencies"].keys()
    targets = re.findall(r"(?:^|`)make ([\w-]+)", TEXT, re.MULTILINE)
    phony = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    assert {"quickstart"} <= set(targets) <= set(phony.split())

    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    for stage in re.findall(r"docker build .*--target (\w+)", shell):
        assert f" AS {stage}\n" in dockerfile
    for argument in re.findall(r"--build-arg (\w+)", shell):
        assert f"ARG {argument}" in dockerfile

    common = (ROOT / "benchmarks/workloads.py").read_text()
    for name, arguments in re.findall(r"python -m benchmarks\.(\w+)(.*)", shell):
        source = (ROOT / f"benchmarks/{name}.py").read_text()
        source += common if "parse_options(" in source else ""
        assert all(f'"{flag}"' in source for flag in re.findall(r" (--[\w-]+)", arguments)), name


def test_the_layouts_page_shows_the_real_output(command):
    page = read("reference/dataset-formats")
    write, show = blocks("sh", page)[0].splitlines()
    subprocess.run(["bash", "-ec", write], check=True)
    _, output, errors = command(*shlex.split(show)[1:])
    for part in blocks("text", page)[0].split("...\n"):
        assert " ".join(part.split()) in " ".join((output + errors).split())


def test_the_example_rows_train(tiny_model, tmp_path):
    for algorithm, rows in zip(["sft", "dpo"], blocks("json", read("guides/offline")), strict=True):
        for number, row in enumerate(rows.splitlines()):
            folder = tmp_path / f"{algorithm}-{number}"
            file = parts.write_jsonl(tmp_path / f"{folder.name}.jsonl", [json.loads(row)])
            run = burnish.train(
                model=str(tiny_model()),
                data=file,
                algorithm=algorithm,
                train={"steps": 1},
                run={"dir": folder},
            )
            assert run.metrics[-1]["grad_norm"] > 0


@sandbox.needed
def test_the_example_code_tasks_are_graded(command, tmp_path):
    (rows,) = blocks("json", read("reference/builtin-rewards"))
    programs = ["def add(a, b): return a + b", "print(sum(map(int, input().split())))"]
    solved = zip(map(json.loads, rows.splitlines()), programs, strict=True)
    file = parts.write_jsonl(tmp_path / "a.jsonl", [row | {"response": x} for row, x in solved])
    _, output, errors = command("grade", file, "reward=code", "--jsonl")
    assert [json.loads(line)["reward"] for line in output.splitlines()] == [1, 1], errors


def test_the_quick_starts_page_runs_on_a_tiny_model(tiny_model, tmp_path, command):
    """Its `burnish` commands run in this process, which has imported torch. Bash runs the rest."""
    script = "".join(blocks("sh", read("getting-started/quickstart")))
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


FUNCTIONS = {
    "concise": "reward",
    "no_repeats": "reward",
    "calls_the_right_tool": "reward",
    "slower_embeddings": "train.optimizer",
    "length_weighted_baseline": "algorithm.estimator",
    "square_root_mean": "algorithm.aggregation",
    "high_entropy_only": "algorithm.loss",
}
"""The functions that the manual shows without a run, and the key that takes each."""


@pytest.mark.parametrize(("name", "key"), FUNCTIONS.items())
def test_a_function_that_is_shown_alone_trains(name, key, train):
    names = {}
    exec(next(code for code in blocks("python") if f"def {name}(" in code), names)
    last = train({key: names[name], "train.steps": 1}).metrics[-1]
    assert (last["reward/failed"], last["skipped_updates"]) == (0, 0)


def test_the_own_loop_page_runs_on_a_tiny_model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = "\n".join(blocks("python", read("guides/policy"))), {}
    exec(code.replace(MODEL, str(tiny_model())), names)
    assert names["policy"].step == 3
    assert stock.distance(stock.weights("runs/brief"), stock.weights(tiny_model())) > 0


def test_the_example_in_the_policys_docstring_runs(tiny_model):
    code = textwrap.dedent(burnish.Policy.__doc__.split("\n\n")[1])
    names = {"burnish": burnish}
    exec(code.replace(MODEL, str(tiny_model(max_position_embeddings=2048))), names)
    assert names["policy"].step == 1


def test_each_python_example_is_tested():
    """The client on the serving page is run in `tests/endpoint/test_serve.py`."""
    whole_pages = blocks("python", read("guides/policy") + read("guides/serving"))
    signs = ["burnish.train", "# algorithms/", *(f"def {name}(" for name in FUNCTIONS)]
    others = [code for code in blocks("python") if code not in whole_pages]
    assert [code for code in others if not any(sign in code for sign in signs)] == []
