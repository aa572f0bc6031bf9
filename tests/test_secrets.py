"""No output holds a secret, and runs that use secrets still resume. Every key here is made up."""

import json
import logging
import shutil
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

import burnish
from burnish import redaction
from burnish.config.load import config_tree, dump_config, load_config, parse_overrides
from burnish.config.syntax import format_yaml
from burnish.redaction import REDACTED
from burnish.runs.identity import find_forbidden_changes, secret_digests
from burnish.tools.cluster.fetch import fetch
from burnish.tools.cluster.file import Download
from tests.support.servers import EXAMPLES

REWARD = """
import os, zlib
def reward(response_ids, api_key, db="", headers=None):
    assert api_key == os.environ["EXPECTED"].lower(), "the reward did not get the real key"
    return zlib.crc32(bytes(response_ids)) / 2**32
def broken(api_key):
    raise ConnectionError(f"the server refused {api_key}")
"""


@pytest.fixture(autouse=True)
def _forget_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.fixture
def arguments(small_run, tmp_path, monkeypatch):
    """The small run's command line, with a reward that checks its key."""
    (tmp_path / "keyed.py").write_text(REWARD)
    monkeypatch.setenv("EXPECTED", "HUSHED-KEY-1")
    settings = small_run | {"reward": f"{tmp_path}/keyed.py:reward", "train.steps": 1}
    return [f"{key}={value}" for key, value in settings.items()]


@pytest.fixture
def signed_url(tasks_file, monkeypatch):
    """Gives a URL of the tasks on a local server, with a password and the nth signature."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tasks_file.parent)) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield (
            lambda n: (
                f"http://me:hushed{n}@127.0.0.1:{web.server_port}/{tasks_file.name}"
                f"?X-Amz-Expires={n}&X-Amz-Signature=a/hushed{n}.b"
            )
        )
        web.shutdown()


def leaks(*folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return [file.name for file in files if b"hushed" in file.read_bytes()]


def succeed(command, *arguments):
    status, out, errors = command(*arguments)
    assert status == 0, errors
    assert "hushed" not in out + errors
    return out


def load(*arguments):
    return load_config(None, parse_overrides(arguments))


def test_typed_secrets(command, arguments, signed_url, tasks_file, tmp_path, monkeypatch):
    run, mirror = tmp_path / "run", tmp_path / "mirror"

    def secrets(n):
        sources = f"[{{path: '{signed_url(n)}'}}, {{path: {tasks_file}}}]"
        headers = f"reward.headers={{Authorization: Bearer hushed{n}}}"
        return [f"data.train={sources}", f"reward.api_key=hushed-key-{n}", headers]

    arguments += [f"run.mirror={mirror}", "data.val_fraction=0.2"]
    succeed(command, "train", *arguments, *secrets(1), "grading.workers=1")
    monkeypatch.setenv("EXPECTED", "HUSHED-KEY-2")
    succeed(command, "train", *arguments, *secrets(2), "train.steps=2")

    status, _, errors = command("train", run, "train.steps=3")
    assert status == 2
    assert "`data.train` (at `[0].path`) held a secret" in errors
    assert "Give it again as reward.api_key=..." in errors
    assert "`reward.headers` (at `Authorization`)" in errors
    succeed(command, "train", run, "train.steps=3", *secrets(2))

    assert REDACTED in succeed(command, "config", run)
    succeed(command, "report", run)
    assert "tasks.jsonl, line" in succeed(command, "eval", run, "--json", *secrets(2))
    succeed(command, "data", signed_url(3))
    records = burnish.Run(run).metrics
    names = {name for record in records for name in record if name.startswith("reward/source/http")}
    assert len(records) == 4
    assert [name.rpartition("/")[2] for name in names] == ["tasks.jsonl"]
    assert leaks(run, mirror) == []


def test_secrets_from_the_environment(command, arguments, signed_url, tmp_path, monkeypatch):
    run = tmp_path / "run"
    arguments += ["data=${TASKS}", "reward.api_key=${ANY_NAME}", "reward.db=pg://me:${DB}@db/x"]
    for n, given in ((1, arguments), (2, [run, "train.steps=2"])):
        values = {"TASKS": signed_url(n), "ANY_NAME": f"hushed-key-{n}", "DB": "hushed"}
        for name, value in (values | {"EXPECTED": f"HUSHED-KEY-{n}"}).items():
            monkeypatch.setenv(name, value)
        succeed(command, "train", *given)
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["data"]["train"], stored["reward"][0]["db"]) == (
        "${TASKS}",
        "pg://me:${DB}@db/x",
    )

    monkeypatch.delenv("ANY_NAME")
    status, _, errors = command("train", run)
    assert (status, "`reward.api_key` uses ${ANY_NAME}" in errors) == (2, True)
    succeed(command, "train", run, "train.steps=3", "reward.api_key=hushed-key-2")
    assert len(burnish.Run(run).metrics) == 4
    assert leaks(run) == []


def test_a_run_refuses_another_suspected_secret(command, arguments, tmp_path, monkeypatch):
    run = tmp_path / "run"
    arguments += ["reward.api_key=hushed-key-1", "data.system_prompt=See https://a.b/?key=name"]
    succeed(command, "train", *arguments, "reward.db=Uid=me;Pwd=hushed1;")
    succeed(command, "train", run, "reward.api_key=hushed-key-1", "reward.db=Uid=me;Pwd=hushed1;")

    status, _, errors = command("train", *arguments, "reward.db=Uid=me;Pwd=hushed2;")
    assert status == 2
    assert "`reward` has changed in a value that is hidden" in errors
    assert "hushed" not in errors

    monkeypatch.setenv("DB_PASSWORD", "hushed2")
    succeed(command, "train", *arguments, "reward.db=Uid=me;Pwd=${DB_PASSWORD};", "train.steps=2")
    assert leaks(run) == []


def test_a_format_1_run_with_secrets_in_clear(command, tmp_path):
    shutil.copytree(EXAMPLES.parent / "tests/runs/format-1", tmp_path, dirs_exist_ok=True)
    run, code = tmp_path / "run", tmp_path / "reward.py"
    stored = json.loads((run / "run.json").read_text())
    name = stored["settings"]["reward"]
    function = name.rpartition(":")[2]
    code.write_text(
        f"{code.read_text()}\nplain = {function}\n"
        f"def {function}(response, api_key, db): return plain(response)\n"
    )
    stored["rewards"] = {}
    reward = {"name": name, "api_key": "hushed", "db": "pg://me:hushed@db/x"}
    stored["settings"]["reward"] = [reward]
    (run / "run.json").write_text(json.dumps(stored))
    (run / "config.yaml").write_text(format_yaml(stored["settings"]))
    metrics = (run / "metrics.jsonl").read_text()
    source = '"reward/source/https://me:hushed@host/a.jsonl?sig=hushed": 1, "reward/mean"'
    (run / "metrics.jsonl").write_text(metrics.replace('"reward/mean"', source))

    succeed(command, "report", run)
    assert sorted(leaks(run)) == ["config.yaml", "metrics.jsonl", "run.json"]
    steps = stored["settings"]["train"]["steps"] + 1
    succeed(command, "train", run, f"train.steps={steps}")
    assert burnish.Run(run).metrics[-1]["step"] == steps
    assert leaks(run) == []


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ("api_key=a", "api_key=b", True),
        ("password=123456", "password=654321", True),
        ("api_key=a", "api_key=${SOME_KEY}", True),
        ("other=ordinary", "other=${SOME_KEY}", False),
        ("other=${SOME_KEY}", "other=ordinary", False),
        ("think_token=BEGIN_THINKING", "think_token=think", False),
        ("note=use https://a.com/find?key=name", "note=use https://a.com/find?key=title", False),
        ("secret=a", "secret=b", False),
        ("secret=word-1", "secret=word-1", True),
        ("secret=word-1", "secret=word-2", False),
        ("judge_key=a1b2c3d4e5f6", "judge_key=f6e5d4c3b2a1", False),
        ("judge_key=a1b2c3d4e5f6", "judge_key=column", False),
        ("judge_key=a1b2c3d4e5f6", "judge_key=${SOME_KEY}", True),
        ("url=https://h/a?key=a1b2c3d4e5f6", "url=https://h/a?key=f6e5d4c3b2a1", False),
        (
            "headers={Authorization: Bearer a}",
            "headers={Authorization: 'Bearer ${SOME_KEY}'}",
            True,
        ),
        ("url=https://h/a?se=1&sig=a", "url=https://h/a?se=2&sp=r&sig=b", True),
        ("url=https://h/a?se=1&sig=a", "url=https://h/b?se=1&sig=a", False),
        ("url=https://h/a?v=1&sig=a", "url=https://h/a?v=2&sig=a", False),
        ("db=pg://me:a@one/x", "db=pg://me:a@two/x", False),
        ("note=use ${SOME_KEY}", "note=use ${SOME_KEY} twice", False),
        ("answer_key=first_answer_column", "answer_key=second_answer_column", False),
    ],
)
def test_only_secrets_may_change_on_resume(monkeypatch, before, after, same):
    monkeypatch.setenv("SOME_KEY", "hushed-0123456789")
    old, new = load(f"reward.{before}"), load(f"reward.{after}")
    for stored in (config_tree(old), old.model_dump(mode="json")):  # the second is in clear
        assert (find_forbidden_changes(stored, new, secret_digests(old)) == []) == same


@pytest.mark.parametrize(
    ("name", "before", "after", "same"),
    [
        ("DATABASE_URL", "pg://me:hushed1@one/x", "pg://me:hushed2@one/x", True),
        ("DATABASE_URL", "pg://me:hushed1@one/x", "pg://me:hushed1@two/x", False),
        ("JUDGE_TOKEN", "hushed-first-value", "hushed-second-value", True),
        ("DATA_KEY", "humaneval-plus", "humaneval-next", False),
    ],
)
def test_a_variable_that_changes_between_starts(monkeypatch, name, before, after, same):
    monkeypatch.setenv(name, before)
    old = load(f"reward.option=${{{name}}}")
    stored, digests = config_tree(old), secret_digests(old)
    assert "hushed" not in json.dumps(stored)
    monkeypatch.setenv(name, after)
    assert (
        find_forbidden_changes(stored, load(f"reward.option=${{{name}}}"), digests) == []
    ) == same


def test_a_stored_digest_that_covers_a_source_encoding_still_matches():
    def config(encoding="cp1252", secret="word-1"):
        reward = {"name": "judge.py:score", "secret": secret}
        source = {"path": "a.csv", "encoding": encoding, "reward": reward}
        return load_config(None, {"data": [source]})

    digest = "998a6b4e8ee363e50b9dddeaa7a04d69:99fd6e6087aba4828e2a192609815677"
    stored, digests = config_tree(config()), {"data.train": digest}
    for same in (config(), config("cp1251"), config(None)):
        assert find_forbidden_changes(stored, same, digests) == []
    assert find_forbidden_changes(stored, config(secret="word-2"), digests) != []


def test_a_stored_digest_of_an_mcp_server_matches_whether_or_not_it_is_shared():
    def config(key="k3Jx9Qw7Lm2Zp8Rt", **settings):
        return load_config(None, {"env.tools": [{"mcp": "serve", "env": {"TOOL": key}} | settings]})

    digests = {"env.tools": "60a66f03439139ab8a9917fae1c94faa:2b77f76e41f8d26d4d041f8622161c4f"}
    stored = config_tree(config())
    for same in (config(), config(shared=True)):
        assert find_forbidden_changes(stored, same, digests) == []
    assert find_forbidden_changes(stored, config("p8Rt5Vb1k3Jx9Qw7"), digests) != []


def test_a_format_1_placeholder_for_an_ordinary_variable(monkeypatch):
    monkeypatch.setenv("TOKEN_DATA_ROOT", "/data/tokenized")
    stored = {"data": {"system_prompt": "Read ${TOKEN_DATA_ROOT}."}}
    assert find_forbidden_changes(stored, load("data.system_prompt=Read /data/tokenized.")) == []
    assert find_forbidden_changes(stored, load("data.system_prompt=Read /other.")) != []


@pytest.mark.parametrize("name", ["humaneval-plus", "set-a1b2c3d4e5f6"])
def test_a_suspected_secret_does_not_spread(monkeypatch, name):
    monkeypatch.setenv("DATA_KEY", "humaneval-plus")
    monkeypatch.setenv("TOKEN_DATA_ROOT", name)
    monkeypatch.setenv("AUTH_USER", name)
    tree = config_tree(load("model=m", f"data={name}.jsonl", f"reward.task_key={name}"))
    assert (tree["run"]["dir"], tree["data"]["train"]) == (f"runs/m-{name}", f"{name}.jsonl")


def test_each_digest_has_its_own_salt():
    config = load("reward.secret=word-1")
    assert secret_digests(config)["reward"] != secret_digests(config)["reward"]
    assert secret_digests(load("reward.api_key=hushed")) == {}


def test_what_is_written_for_each_kind_of_secret(monkeypatch):
    monkeypatch.setenv("READ_IN_PYTHON", "hushed-0123456789")
    monkeypatch.setenv("JUDGE_KEY", "none")
    monkeypatch.setenv("HOST", "db")
    options = {
        "api_key": "hushed-0123456789",
        **parse_overrides(["reward.db=pg://me:hushed@${HOST}/x", "reward.pwd=${NO:-hushed}"]),
        **parse_overrides(["reward.judge_key=${JUDGE_KEY}", "reward.host=${HOST}"]),
    }
    tree = config_tree(load_config(None, {"env": {"name": "a:B", "options": options}}))
    assert list(tree["env"]["options"].values()) == [
        "${READ_IN_PYTHON}",
        f"pg://{REDACTED}@${{HOST}}/x",
        REDACTED,
        "none",
        "db",
    ]


def test_engine_arguments_and_the_default_folder():
    config = load(
        "model=org/tiny",
        "data=https://me:hushed@host/rows.jsonl?sig=a/hushed.b",
        "rollout.engine=vllm",
        "engine.command=[vllm, serve, --api-key, hushed]",
        "engine.options={api-key: hushed, max-num-batched-tokens: 8192}",
    )
    assert (config.run.dir, config.engine.command[-1]) == ("runs/tiny-rows", "hushed")
    assert "hushed" not in dump_config(config)
    assert "8192" in dump_config(config)


@pytest.mark.parametrize(
    "mistake",
    [
        ["reward=[{api_key: hushed}]"],
        ["env.options={api_key: hushed"],
        ["rollout.engine=vllm", "engine=http://me:hushed@127.0.0.1:1"],
        ["https://me:hushed@127.0.0.1:1/a"],
        ["run.mirror=nowhere://me:hushed@place/run"],
        ["reward=keyed.py:broken", "reward.api_key=hushed-key-1"],
    ],
)
def test_error_messages(command, arguments, mistake):
    status, out, errors = command("train", *arguments, "reward=math", *mistake)
    assert status == 2
    assert "hushed" not in out + errors


def test_tracebacks_and_log_handlers_in_python(train, monkeypatch):
    def fail(*_):
        logging.getLogger("burnish.any").warning("Sent %s.", key)
        raise LookupError(f"refused {key}") from ConnectionError(key)

    key, seen, handler = "hushed-key-1", [], logging.Handler()
    handler.emit = lambda record: seen.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("burnish"), "handlers", [handler])
    monkeypatch.setattr("burnish.launch.start.load_inputs", fail)
    with pytest.raises(LookupError) as raised:
        train({"reward.api_key": key})
    assert key not in "".join(traceback.format_exception(raised.value))
    assert seen == [f"Sent {REDACTED}."]


@pytest.mark.parametrize("kind", ["eks", "slurm", "ray"])
def test_cluster_jobs(command, tmp_path, monkeypatch, kind):
    cluster = yaml.safe_load((EXAMPLES / f"clusters/{kind}.yaml").read_text())
    (file := tmp_path / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    monkeypatch.setenv("TASKS", "https://host/a.jsonl?sig=hushed")
    job = ["cluster", "render", file, "model=a/b", "data=${TASKS}"]
    rendered = succeed(command, *job)
    assert kind == "eks" or "${TASKS}" in rendered  # Kubernetes has the config in base64

    status, out, errors = command(*job, "reward.api_key=hushed")
    assert (status, out, "`reward.api_key` holds a secret" in errors) == (2, "", True)
    file.write_text(yaml.safe_dump(cluster | {"env": {"WANDB_API_KEY": "hushed"}}))
    status, out, errors = command(*job)
    assert (status, out, "`env.WANDB_API_KEY` holds a secret" in errors) == (2, "", True)


def test_a_cluster_download_reads_its_url_from_the_environment(signed_url, tmp_path, monkeypatch):
    monkeypatch.setenv("TASKS", signed_url(1))
    fetch(tmp_path / "storage", Download(files={"a.jsonl": "${TASKS}"}))
    assert (tmp_path / "storage/a.jsonl").read_text() == (tmp_path / "tasks.jsonl").read_text()


@pytest.mark.parametrize(
    "arguments", [["grade"], ["grade", "--jsonl"], ["data"], ["data", "--jsonl"]]
)
def test_commands_that_print_rows(command, tmp_path, arguments):
    key = "hushed" * 50  # An example is shortened in the middle of it.
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"prompt": key * 9, "answer": key, "response": key})
    )
    (tmp_path / "r.py").write_text("def f(api_key): return {'reward': 1, api_key: 1}")
    settings = ["reward=r.py:f", f"reward.api_key={key}", "grading.workers=0"]
    assert REDACTED in succeed(command, *arguments, "a.jsonl", *settings)


def test_printed_tasks_come_with_a_warning_if_they_were_changed(command, tmp_path, monkeypatch):
    prompts = ["Is password123 a good password?", "What is 2 + 2?"]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"prompt": x}) + "\n" for x in prompts))
    _, out, errors = command("data", "a.jsonl", "--jsonl")
    assert prompts[0] in out
    assert "credential" not in errors

    monkeypatch.setenv("POSTGRES_PASSWORD", "password123")
    _, out, errors = command("data", "a.jsonl", "--jsonl")
    printed = [json.loads(line)["prompt"][0]["content"] for line in out.splitlines()]
    assert printed == ["Is ${POSTGRES_PASSWORD} a good password?", prompts[1]]
    assert "1 of the lines quoted a credential" in errors
