"""The manual's benchmark commands. All are parsed, and those that can be made small also run."""

import argparse
import re
import shlex
import sys
from importlib import import_module
from pathlib import Path
from string import Template

import pytest

from benchmarks import processes
from burnish.config.load import load_config, parse_overrides
from burnish.tools.cli.main import parse_config
from tests.manual import stand_ins
from tests.manual.exceptions import separate_examples
from tests.manual.pages import MODEL, TEXT
from tests.manual.reader import expand_make
from tests.support import child, hub, parts

pytestmark = pytest.mark.docs

COMMANDS = list(dict.fromkeys(example.code for example in separate_examples("benchmark")))
SHELL_VARIABLES = dict(re.findall(r'^(\w+)="(.*)"$', TEXT, re.MULTILINE))

SCALED_DOWN = {
    r"^make bench": "--workloads brief --dtypes float32",
    r"benchmarks\.agents": "",
    r"benchmarks\.algorithms": "",
    r"benchmarks\.breakdown": "",
    r"benchmarks\.codecs .*--only": "--seeds 1 train.steps=1 grading.workers=0",
    r"benchmarks\.curriculum": "--seeds 0 --steps 1 --eval-every 1 --held-out 4",
    r"benchmarks\.grading": "",
    r"benchmarks\.learning reasoning": "--seeds 0",
    r"benchmarks\.memory \"": "",
    r"benchmarks\.policy": "--steps 1",
    r"benchmarks\.scaling": "",
    r"benchmarks\.time_to_score": "--lrs 3e-5 --steps 1 --eval-every 1 --held-out 4",
    r"benchmarks\.untrained": "",
}
"""The commands that run on the stand-in models, and the arguments that shorten each.

The others need a GPU, root or a model of the real size, or take too long even on a tiny one.
"""


class Parsed(Exception):
    """Stops a benchmark as soon as it has parsed its arguments."""


def find_added_arguments(line):
    return next((added for x, added in SCALED_DOWN.items() if re.search(x, line)), None)


def call_main(line, monkeypatch, added=""):
    """Call the `main` of a command's module in this process, with the command's arguments."""
    line = expand_make(line) if line.startswith("make ") else line
    words = shlex.split(Template(line).substitute(SHELL_VARIABLES), comments=True)
    module, *arguments = words[words.index("-m") + 1 :]
    monkeypatch.setattr(sys, "argv", [module, *arguments, *shlex.split(added)])
    import_module(module).main()


def test_each_pattern_applies_to_a_command():
    assert [x for x in SCALED_DOWN if not any(re.search(x, line) for line in COMMANDS)] == []


@pytest.mark.parametrize("line", COMMANDS)
def test_a_benchmark_parses(line, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parser.allow_abbrev = False
        raise Parsed(vars(parse(parser)))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Parsed) as stopped:
        call_main(line, monkeypatch)
    (options,) = stopped.value.args
    if settings := options.get("settings"):
        assert parse_config(settings).model.name
    for layout in options.get("layouts", []):
        load_config(None, parse_overrides(layout.split()))


@pytest.mark.parametrize("line", [x for x in COMMANDS if find_added_arguments(x) is not None])
@pytest.mark.usefixtures("reader")
def test_a_benchmark_runs(line, monkeypatch, capfd):
    monkeypatch.setattr(processes, "CONTEXT", child.CONTEXT)
    if "codecs" in line:  # It names a layer of the real model.
        stand_ins.save_guessing_model(MODEL, layers=17)
    Path("docs/images").mkdir(parents=True)
    solution = {"solution": "A: 4", "is_correct": True}
    graded = [{"ground_truth": "2 + 2 = 4\nA: 4", "a_model": solution}]
    parts.write_jsonl(Path("path/to/graded_solutions.jsonl"), graded)
    parts.write_jsonl(Path("path/to/train.jsonl"), [hub.gsm8k_row(n) for n in range(50)])

    capfd.readouterr()
    call_main(line, monkeypatch, find_added_arguments(line))
    printed = capfd.readouterr().out
    assert re.search(r"\d", printed.splitlines()[-1]), "It should end with a result."
    table = re.findall(r"^\|.*", printed, re.MULTILINE)
    assert all(row.count("|") == table[0].count("|") for row in table)
    assert all(Path(plot).is_file() for plot in re.findall(r"\S+\.svg", line))
