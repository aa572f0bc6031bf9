"""The manual's prose and references against the product. `tests/manual` runs its examples."""

import json
import re
import textwrap
import tomllib

import pytest
from typer.main import get_command

import burnish
from burnish.config.keys import KEYS
from burnish.tools.cli.main import app
from docs import config_reference
from tests.manual.pages import MODEL, PAGES, ROOT, TEXT, blocks, examples, page_name, read
from tests.support import parts, sandbox

pytestmark = pytest.mark.docs


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text(encoding="utf-8") == config_reference.page() + "\n"
    assert all(field.description for field in KEYS.values())


def test_the_api_page_lists_the_public_names():
    listed = re.findall(r"^::: burnish\.([\w.]+)$", read("reference/api"), re.MULTILINE)
    guides = "".join(read(x) for x in map(page_name, PAGES) if x.startswith("guides/"))
    in_modules = re.findall(r"`burnish\.([a-z_]+\.\w+)`", guides)
    assert set(listed) == {*burnish.__all__, *in_modules}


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


def test_each_command_is_shown():
    usages = re.findall(r"^burnish (\w+)", blocks("sh", read("reference/config"))[0], re.MULTILINE)
    shown = {
        x.code.split()[1] for x in examples() if re.match(r"burnish (?!.*\[(key|opt|\.))", x.code)
    }
    assert set(usages) == set(get_command(app).commands) == shown


def test_other_commands_name_what_exists():
    shell = "".join(blocks("sh"))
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


def test_the_example_rows_train(tiny_model, tmp_path):
    rows = blocks("json", read("guides/offline"))
    for number, (algorithm, row) in enumerate(zip(["sft", "sft", "dpo"], rows, strict=True)):
        (file := tmp_path / f"{number}.jsonl").write_text(row)
        settings = {"algorithm": algorithm, "train.steps": 1, "run.dir": tmp_path / str(number)}
        run = burnish.train(model=str(tiny_model()), data=file, **settings)
        assert run.metrics[-1]["grad_norm"] > 0


@sandbox.needed
def test_the_example_code_tasks_are_graded(command, tmp_path):
    (rows,) = blocks("json", read("reference/builtin-rewards"))
    programs = ["def add(a, b): return a + b", "print(sum(map(int, input().split())))"]
    solved = zip(map(json.loads, rows.splitlines()), programs, strict=True)
    file = parts.write_jsonl(tmp_path / "a.jsonl", [row | {"response": x} for row, x in solved])
    _, output, errors = command("grade", file, "reward=code", "--jsonl")
    assert [json.loads(line)["reward"] for line in output.splitlines()] == [1, 1], errors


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


def test_the_example_in_the_policys_docstring_runs(tiny_model):
    code = textwrap.dedent(burnish.Policy.__doc__.split("\n\n")[1])
    names = {"burnish": burnish}
    exec(code.replace(MODEL, str(tiny_model(max_position_embeddings=2048))), names)
    assert names["policy"].step == 1
