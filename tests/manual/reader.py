"""Runs a page's examples in order, as a reader would, but for fewer steps."""

import ast
import os
import re
import shlex
import subprocess
from pathlib import Path

import httpx
import openai

import burnish
from burnish.config.load import load_config
from burnish.tools.cli.main import parse_config
from tests.manual import stand_ins
from tests.manual.pages import MODEL, ROOT
from tests.support import child, hub, servers
from tests.support.workers import eventually

REPLACED = {
    "http://10.0.0.": "http://127.0.0.",
    "https://tools.example.com": "http://127.0.0.1:8001",
    "run.dir=/shared/": "run.dir=shared/",
}
"""The addresses and folders of other machines, and the local ones that take their place."""

ADDED = {
    r"^burnish verl ": (
        "trainer.total_training_steps=1 data.train_batch_size=4 "
        "actor_rollout_ref.actor.ppo_mini_batch_size=4"
    ),
    r"^burnish train vision": (
        "'model.processor_kwargs={size: {longest_edge: 8}, max_image_size: {longest_edge: 8}}' "
        "model.processor_kwargs.image_seq_len=4"
    ),
    # The stand-in never writes "Answer:", so dynamic sampling would keep no group.
    r"^burnish train dapo-math": "algorithm.dynamic_sampling=false",
    r"^burnish train (dapo-math|guess|.*(agent\.command|mcp:))": "rollout.prompts_per_step=4",
    r"^burnish .*engine=(vllm|sglang)": "rollout.prompts_per_step=2 data.val=test.jsonl",
    r"^burnish train .*placement\.ray=": "parallel.data=2 parallel.shards=2 data.train=tasks.jsonl",
    r"^burnish train .*backend=megatron": "parallel.data=2",
}
"""Settings that scale a command down to its stand-ins, or to fewer episodes or ranks."""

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


class Reader:
    """Follows one page in the current folder. Each `run_LANGUAGE` method takes one example."""

    def __init__(self, command, monkeypatch, stack):
        self.page_text = ""
        """A run keeps all of its steps if this text names its checkpoints."""
        self._command, self._monkeypatch = command, monkeypatch
        self._stack = stack
        """It stops the page's servers."""
        self._names, self._printed, self._count = {}, "", 0

    def run(self, example):
        self._count += 1
        language, code = example
        for remote, local in REPLACED.items():
            code = code.replace(remote, local)
        getattr(self, f"run_{language}")(code)

    def run_sh(self, line):
        """`burnish` runs in this process, which has imported torch. Bash runs other commands."""
        if line.startswith("export "):
            self._monkeypatch.setenv(*shlex.split(line)[1].split("=", 1))
        elif re.match(r"burnish (serve|report .*--watch)", line):
            self._start_server(shlex.split(line, comments=True)[1:])
        elif line.startswith("burnish "):
            self._run_burnish(line)
        else:
            done = subprocess.run(["bash", "-ec", line], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            self._printed = done.stdout

    def run_python(self, code):
        """A page's blocks share their variables. A function that is shown alone is trained with."""
        exec(code.replace('"steps": 20', '"steps": 2'), self._names)
        statements = ast.parse(code).body
        if all(map(stand_ins.is_definition, statements)):
            name = statements[-1].name
            settings = {"reward": "math", FUNCTIONS[name]: self._names[name]}
            settings |= {"model": MODEL, "data": "tasks.jsonl", "grading.workers": 0}
            burnish.train(**settings, train={"steps": 1}, run=f"runs/example-{self._count}")

    def run_yaml(self, text):
        """Train with the block as a config file, and with a model and tasks if it has none."""
        (file := Path(f"example-{self._count}.yaml")).write_text(text)
        config, line = load_config(str(file)), f"burnish train {file} run.dir=runs/{file.stem}"
        line += "" if config.model.name else f" model={MODEL}"
        line += "" if config.data.train else " data=tasks.jsonl"
        self._run_burnish(line)

    def run_json(self, rows):
        """Rows are not run themselves. They must be in a file that commands or tests read."""
        saved = "".join(file.read_text() for file in Path().glob("*.jsonl"))
        assert all(row[:-1] in saved for row in rows.splitlines()), "Add it to `ROW_FILES`."

    def run_text(self, shown):
        """The block is the last command's output. A line of `...` stands for omitted lines."""
        for part in shown.split("...\n"):
            assert " ".join(part.split()) in " ".join(self._printed.split())

    def _run_burnish(self, line):
        name, *arguments = shlex.split(line, comments=True)[1:]
        for pattern, added in ADDED.items():
            arguments += shlex.split(added) if re.search(pattern, line) else []
        if name == "train":
            arguments += self._shorten(arguments)
        elif name == "plan":
            arguments += _use_published_config(arguments)
        status, output, errors = self._command(name, *arguments)
        self._printed = output + errors
        assert status == 0, self._printed
        if name in ("train", "verl"):  # A run that had already finished would prove nothing.
            assert re.search(r"^step [1-9]\d*/", errors, re.MULTILINE), self._printed

    def _shorten(self, arguments):
        """Return the settings that make a run quick. It keeps any steps that the page relies on."""
        config = parse_config(arguments)
        keeps_steps = (
            config.run.fork_from
            or f"{config.run.dir}/checkpoints/" in self.page_text
            or any(x.startswith(("train.steps=", "train.passes=")) for x in arguments)
        )
        added = [] if config.algorithm.offline else ["grading.workers=0"]
        return added if keeps_steps else [*added, "train.steps=1"]

    def _start_server(self, words):
        """Leave a command running until the page ends, and request the URL that it prints."""
        (log := Path(f"server-{self._count}.log").absolute()).touch()
        process = child.start_command(words, log, _set_environment, dict(os.environ))
        self._stack.callback(process.join)
        self._stack.callback(process.kill)
        last_line = r"API key: .*\n|until Ctrl-C"
        eventually(lambda: re.search(last_line, log.read_text()) or not process.is_alive(), 120)
        printed = log.read_text()
        assert process.is_alive(), printed
        url = re.search(r"http://127\.0\.0\.1:\S+", printed)[0]
        if words[0] == "serve":
            key = os.environ.get("BURNISH_API_KEY") or re.search("API key: (.*)", printed)[1]
            with openai.OpenAI(base_url=url, api_key=key) as client:
                assert client.responses.create(model="any", input="1 + 1?").output_text
        else:
            assert httpx.get(f"{url}data.json").raise_for_status().json()


def expand_make(line):
    """Return the last command that a `make` command would run, without running any."""
    dry_run = ["--dry-run", "--no-print-directory", f"--directory={ROOT}"]
    return servers.run(*shlex.split(line, comments=True), *dry_run).stdout.splitlines()[-1]


def _use_published_config(arguments):
    """Return a setting that makes `burnish plan` read the real model's shapes, if we have them."""
    settings = [x for x in arguments if not re.fullmatch(r"--[\w-]+|\d+", x)]
    if (name := parse_config(settings).model.name) not in hub.CONFIGS:
        return []
    return [f"model={hub.save_config(name, Path('published', name))}"]


def _set_environment(variables):
    os.environ.update(variables)
