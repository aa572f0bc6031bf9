"""Fingerprints change with any code, value or file that affects the result, and only then."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from burnish import Env, Step, UserError
from burnish.model.weight_files import fingerprint_files
from burnish.plugins.finding import find, isolated_imports
from burnish.plugins.fingerprint import fingerprint
from burnish.plugins.serialization import ignoring_own_changes
from tests.support import outcome, parts

IMPORTS = (
    "import collections, dataclasses, datetime, enum, functools, itertools, logging, os, re, "
    "threading, types\nimport numpy, pydantic\n"
)

# Each program defines `f`, whose result depends on the value that replaces `$`.
DEPENDENT = {
    "constant": "K = $\ndef f(r): return K",
    "closure": "def make(k): return lambda r: k\nf = make($)",
    "default": "def f(r, k=$): return k",
    "keyword default": "def f(r, *, k={'a': [$]}): return k",
    "partial": "f = functools.partial(lambda r, k: k.a, k=types.SimpleNamespace(a=$))",
    "helper": "def g(): return $\ndef f(r): return [g() for _ in r]",
    "cached helper": "@functools.cache\ndef g(): return $\ndef f(r): return g()",
    "decorator": "def d(k): return lambda g: functools.wraps(g)(lambda r: k)\n@d($)\ndef f(r): ...",
    "table": "T = {'a': lambda: $}\ndef f(r): return T[r]()",
    "large table": "T = {str(n): [n, $ * (n == 7)] for n in range(2000)}\ndef f(r): return T[r]",
    "by name": "def g_a(): return $\ndef f(r): return globals()['g_' + r]()",
    "pattern": "search = re.compile('$').search\ndef f(r): return search(r)",
    "array": "A = numpy.array([0, $])\ndef f(r): return numpy.add(A, 1)",
    "tensor": "import torch\nA = torch.tensor([$]).bfloat16()\ndef f(r): return A",
    "enum": "class E(enum.Enum): A = $\ndef f(r): return E.A.value",
    "secret word": "SECRET = 'hippopotamuses$'\ndef f(r): return r == SECRET",
    "password": "PASSWORD = 'hippopotamuses$'\ndef f(r): return r == PASSWORD",
    "token": "THINK_TOKEN = 'BEGIN_THINKING_$'\ndef f(r): return THINK_TOKEN in r",
    "temporary file": "P = '/tmp/rubric_$.json'\ndef f(r): return P",
    "vectorized": "g = numpy.vectorize(lambda r: $)\ndef f(r): return g(r)",
    "date": "D = datetime.datetime(2020, 1, $)\ndef f(r): return D",
    "order of a dict": "D = dict.fromkeys(['ab', 'ba'][$ - 1])\ndef f(r): return next(iter(D))",
    "order of a large dict": "D = dict.fromkeys([$, *range(2000)])\ndef f(r): return D",
    "UserDict": "D = collections.UserDict(k=$)\ndef f(r): return D['k']",
    "defaultdict": "D = collections.defaultdict(lambda: $)\ndef f(r): return D[r]",
    "constant by name": "K_a = $\ndef f(r): return globals()['K_' + r]",
    "deep": "L = $\nfor _ in range(2000): L = [L]\ndef f(r): return L",
    "setdefault": "W = {'a': $}\ndef f(r): return W.setdefault(r, 0)",
    "set up": "def setup(w):\n global W\n W = w\nsetup($)\ndef f(r): return W or setup(0)",
    "same name as another's attribute": (
        "C = types.SimpleNamespace(k=$)\ndef f(r):\n r.k = C.k\n return r.k"
    ),
    "annealed": (
        "class R:\n def __init__(self, w): self.w = w\n"
        " def __call__(self, r):\n  self.w *= 0.9\n  return self.w\nf = R($)"
    ),
    "beside a counter": "S = {'n': 0, 'k': $}\ndef f(r):\n S['n'] += 1\n return S['k']",
    "same name as a local": (
        "W = {'a': $}\ndef g():\n W = {}\n W['a'] = 1\ndef f(r): return g() or W['a']"
    ),
    "instance": (
        "class R:\n def __init__(self, k): self.setup(k)\n def setup(self, k): self.k = k\n"
        " def __call__(self, r):\n  self.last = r\n  return self.k\nf = R($)"
    ),
    "bound method": (
        "@dataclasses.dataclass(slots=True)\nclass R:\n k: int\n def m(self, r): return self.k\n"
        "f = R($).m"
    ),
    "pydantic": "class R(pydantic.BaseModel):\n k: int = $\ndef f(r): return R().k",
    "base class": "class B:\n def g(self): return $\nclass f(B):\n def step(self): self.g()",
    "environment's constructor": "class f:\n def __init__(self): self.k = $",
    "class attribute": "class f:\n k = $\n def step(self): self.k -= 1",
}
# Each program's `f` keeps state, or holds something that is new in each process.
STATEFUL = {
    "global": "N = 0\ndef f(r):\n global N\n N += 1",
    "nonlocal": "def make(n=0):\n def f(r):\n  nonlocal n\n  n += 1\n return f\nf = make()",
    "list": "def make(seen): return lambda r: seen.append(r)\nf = make([])",
    "cache": "C = {}\ndef g(r): C[r] = 1\ndef f(r): return C.get(r) or g(r)",
    "counter": "C = collections.Counter()\ndef f(r): C['calls'] += 1",
    "nested": "C = {'a': {}}\ndef f(r): C['a'][r] = 1",
    "default": "def f(r, seen=set()): seen.add(r)",
    "partial": "f = functools.partial(lambda seen, r: seen.append(r), [])",
    "function attribute": "def f(r): f.n += 1\nf.n = 0",
    "library cache": "@functools.lru_cache\ndef f(r): return 1",
    "instance": (
        "class R:\n n = 0\n def __init__(self): self.seen = []\n"
        " @functools.cached_property\n def k(self): return 1\n def note(self): self.n += self.k\n"
        " def __call__(self, r):\n  self.seen.append(r)\n  self.note()\nf = R()"
    ),
    "class": "class R: n = 0\ndef f(r): R.n += 1",
    "resources": (
        "A = [threading.Lock(), itertools.count(), logging.getLogger(), object(),"
        " {'x', 'y', 'z'}]\ndef f(r): return next(A[1]), r in {'p', 'q', 's'}"
    ),
    "cycle": "A = []\nA.append(A)\ndef f(r): return A and f",
    "keys": (
        "API_KEY = 'k1' + os.urandom(8).hex()\nURL = f'https://me:{API_KEY}@host/'\n"
        "H = {'Authorization': f'Bearer {API_KEY}'}\ndef f(r): return API_KEY, URL, H"
    ),
}


def define(program):
    """Without a source file, as in an interactive session."""
    namespace = {"__name__": __name__}
    exec(IMPORTS + program, namespace)
    return namespace["f"]


@pytest.mark.parametrize("program", DEPENDENT.values(), ids=DEPENDENT)
def test_a_value_that_decides_the_result_is_fingerprinted(program):
    one, again, two = (fingerprint(define(program.replace("$", x))) for x in "112")
    assert one == again != two


@pytest.mark.parametrize("program", STATEFUL.values(), ids=STATEFUL)
def test_state_that_a_run_leaves_behind_is_not_a_change(program):
    used, expected = define(f"# A comment.\n{program}"), fingerprint(define(program))
    for response in "abc":
        with ignoring_own_changes(partial(fingerprint, used)) as found:
            used(response)
        assert found == expected


def test_a_key_from_the_environment_may_be_rotated(monkeypatch):
    def digest(key):
        monkeypatch.setenv("JUDGE_API_KEY", key)
        return fingerprint(define("K = 'x' + os.environ['JUDGE_API_KEY']\ndef f(r): return K"))

    assert digest("a" * 20) == digest("b" * 20)


def test_an_object_that_cannot_be_read_counts_as_changed():
    program = "class D(dict):\n def items(self): raise OSError\nK = D()\ndef f(r): return K"
    one, two = (dict(fingerprint(define(program)).by_name) for _ in range(2))
    assert [name for name in one if one[name] != two[name]] == ["K"]


def test_fingerprints_are_the_same_in_another_process():
    programs = [*STATEFUL.values(), *(x for x in DEPENDENT.values() if "torch" not in x)]
    programs = [program.replace("$", "1") for program in programs]
    script = (
        "import json, sys\nfrom burnish.plugins.fingerprint import fingerprint\n"
        "for program in json.load(sys.stdin):\n exec(program, x := {'__name__': '__main__'})\n"
        " print(fingerprint(x['f']).digest)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=json.dumps([IMPORTS + program for program in programs]),
        env=os.environ | {"PYTHONHASHSEED": "7"},
        text=True,
    )
    assert output.split() == [fingerprint(define(program)).digest for program in programs]


@pytest.mark.parametrize(
    "program",
    [
        "from own.helper import g\ndef f(r): return g()",
        "import own.helper\ndef f(r): return own.helper.g()",
        "def f(r):\n from own import helper\n return helper.g()",
    ],
)
def test_helper_modules_are_fingerprinted_wherever_they_are(tmp_path, program):
    def digest(folder, constants):
        (folder / "own").mkdir(parents=True)
        (folder / "own/__init__.py").touch()
        (folder / "own/constants.py").write_text(constants)
        (folder / "own/helper.py").write_text("from . import constants\ng = lambda: constants.K")
        (folder / "reward.py").write_text(program)
        with isolated_imports():
            before = fingerprint(function := find(f"{folder}/reward.py:f", "reward", {}, {}))
            function("")
            assert fingerprint(function) == before
        return before

    first = digest(tmp_path / "a", "K = 1")
    assert digest(tmp_path / "b", "# Moved.\nK = 1") == first != digest(tmp_path / "c", "K = 2")


def signed(sign):
    def reward(response):
        return sign * (1 + len(response))

    return reward


def test_a_changed_value_refuses_a_finished_run_and_may_fix_an_unfinished_one(train, capfd):
    folder = train({"train.steps": 1}, reward=signed(1)).dir
    before = outcome.snapshot(folder)
    with pytest.raises(UserError, match="a finished run, and the code of .* has changed"):
        train({"train.steps": 1}, reward=signed(-1))
    assert outcome.snapshot(folder) == before
    _, first, second = train(reward=signed(-1)).metrics
    assert first["reward/mean"] > 0 > second["reward/mean"]
    assert "has changed since this run last started" in capfd.readouterr().err
    train(reward=signed(-1))
    assert "has changed" not in capfd.readouterr().err


def test_a_timestamp_is_fingerprinted_by_its_expression(tmp_path):
    program = (
        "import time, uuid\nfrom datetime import datetime\nFOLDER = 'logs'\n"
        "NOW = datetime.now()\nLOG: str = f'{FOLDER}/{NOW}-{uuid.uuid4()}.log'\n"
        "SEEN = [time.time() // 1e99]\nSEEN.append(1)\nK = time.time()\nK = 2\n"
        "def f(response): return LOG, SEEN, K"
    )

    def digest(old="", new=""):
        (file := tmp_path / "own.py").write_text(program.replace(old, new))
        exec(file.read_text(), namespace := {"__name__": "own", "__file__": str(file)})
        return fingerprint(namespace["f"]).digest

    assert digest() == digest()
    edits = [
        ("logs", "out"),
        (".log", ".txt"),
        ("now()", "now(None)"),
        ("(1)", "(2)"),
        ("= 2", "= 3"),
    ]
    assert digest() not in [digest(*edit) for edit in edits]


def test_a_timestamp_does_not_hide_an_edit_of_a_file_that_the_same_expression_reads(tmp_path):
    (file := tmp_path / "own.py").write_text(
        "import pathlib\nfrom datetime import datetime\n"
        "RUBRIC = pathlib.Path(__file__).with_suffix('.txt').read_text() + str(datetime.now().year)"
        "\ndef f(response): return RUBRIC"
    )

    def digest(rubric):
        (tmp_path / "own.txt").write_text(rubric)
        exec(file.read_text(), namespace := {"__name__": "own", "__file__": str(file)})
        return fingerprint(namespace["f"]).digest

    assert digest("Be brief.") == digest("Be brief.") != digest("Be thorough.")


def test_the_error_and_the_warning_name_the_value_that_changed(train, tmp_path, capfd):
    file = tmp_path / "own.py"
    file.write_text(
        "import uuid\nLOG, K = f'samples-{uuid.uuid4()}.log', 2\n"
        "def note(): return LOG\ndef f(response): return note() and K * len(response)"
    )
    folder = train({"train.steps": 1}, reward=f"{file}:f").dir
    remedy = re.escape(f"make it stable, or open the finished run with `burnish.Run('{folder}')`")
    with pytest.raises(UserError, match=rf"\(changed: `LOG`\).*{remedy}"):
        train({"train.steps": 1}, reward=f"{file}:f")
    train(reward=f"{file}:f")
    assert "last started (changed: `LOG`)" in " ".join(capfd.readouterr().err.split())


def test_state_that_the_start_up_checks_change_is_no_change(train):
    calls = []

    def loss(logprob, advantage):
        calls.append("loss")
        return -logprob * advantage

    class Game(Env):
        def __init__(self):
            calls.append("environment")

        def step(self, response):
            return Step(reward=len(response), done=True)

    settings = {"train.steps": 1, "algorithm.loss": loss, "env": Game}
    assert train(settings).metrics == train(settings).metrics


def test_changed_code_is_not_recorded_until_it_has_trained_a_step(train, monkeypatch):
    train({"train.steps": 1}, reward=signed(1))
    with monkeypatch.context() as patch:
        patch.setattr("burnish.training.rl.RLTrainer.collect_batch", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(reward=signed(-1))
    with pytest.raises(UserError, match="a finished run"):
        train({"train.steps": 1}, reward=signed(-1))
    assert train({"train.steps": 1}, reward=signed(1)).model_dir.is_dir()


def test_a_cache_that_a_run_fills_through_an_alias_is_no_change(train):
    def reward(response, cache):
        alias = cache
        alias[response] = len(response)
        return alias[response]

    cache = {}
    first = train({"train.steps": 1}, reward=partial(reward, cache=cache)).metrics
    assert cache
    assert train({"train.steps": 1}, reward=partial(reward, cache=cache)).metrics == first


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_one_weight(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][0, 1] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_a_models_files_are_fingerprinted_without_their_metadata(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    original = fingerprint_files(str(tiny_model()), None)

    def changed():
        return {k for k, x in fingerprint_files(str(folder), None).items() if x != original[k]}

    edit_json(folder / "config.json", transformers_version="9")
    (folder / "README.md").write_text("A model card.")
    assert changed() == set()
    change_one_weight(folder)
    assert changed() == {"weights"}
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert changed() == {"weights", "tokenizer", "config.json"}

    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(folder)})
    )
    adapted = fingerprint_files(str(tmp_path), None)
    assert adapted.items() > fingerprint_files(str(folder), None).items()
    (tmp_path / "adapter_model.safetensors").write_bytes(b"other")
    assert fingerprint_files(str(tmp_path), None) != adapted


@pytest.mark.parametrize("key", ["model.name", "algorithm.teacher"])
def test_a_changed_config_json_is_refused(train, tiny_model, tmp_path, key):
    folder = shutil.copytree(tiny_model(seed=1), tmp_path / "edited")
    settings = {"model": folder} if key == "model.name" else {"algorithm": "distill", key: folder}
    train(settings | {"train.steps": 1})
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    with pytest.raises(UserError, match=f": the settings in config.json of `{key}` have changed"):
        train(settings | {"train.steps": 1})
    change_one_weight(folder)
    with pytest.raises(UserError, match=f"config.json and the weights of `{key}` have changed"):
        train(settings | {"train.steps": 1})


def test_a_changed_reward_model_or_schema_is_noticed(train, tiny_model, tmp_path):
    from transformers import AutoModelForSequenceClassification

    folder, schema = shutil.copytree(tiny_model(), tmp_path / "judge"), tmp_path / "schema.json"
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    schema.write_text('{"type": "integer"}')
    rewards = [
        {"name": "reward_model", "model": str(folder)},
        {"name": "json_schema", "schema": str(schema)},
        parts.hash_reward,
    ]
    train({"train.steps": 1}, reward=rewards)
    schema.write_text('{"type": "string"}')
    with pytest.raises(UserError, match="a finished run, and the code of `json_schema"):
        train({"train.steps": 1}, reward=rewards)
    change_one_weight(folder)
    with pytest.raises(UserError, match="a finished run, and the code of `reward_model"):
        train({"train.steps": 1}, reward=rewards)
