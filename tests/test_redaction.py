"""What counts as a secret, and what does not. Every key here is made up."""

import traceback

import pytest

from burnish import UserError, redaction
from burnish.redaction import (
    REDACTED,
    public_name,
    redact,
    redact_settings,
    redacting_errors,
    remember_secrets,
)

S3 = (
    "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=HIDDEN%2F20260101%2Fs3&X-Amz-Date=20260101T0Z"
    "&X-Amz-Expires=60&X-Amz-Security-Token=HIDDEN%2B&X-Amz-SignedHeaders=host&X-Amz-Signature=HIDDEN"
)
SIGNED = [
    S3,
    S3.replace("Amz", "Goog"),
    "AWSAccessKeyId=AKIAHIDDEN0123456789&Expires=1&Signature=HIDDEN%3D",
    "GoogleAccessId=a@b.com&Expires=1&Signature=HIDDEN/a+b=",
    "sv=2024-11-04&sp=r&st=2026-01-01T00:00:00Z&se=2026-01-02T00:00:00Z&sr=b&sig=HIDDEN%3D",
    "access_token=HIDDEN",
]


@pytest.fixture(autouse=True)
def _forget_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"api_key": "x"}, {"api_key": "*"}),
        ({"a": [{"clientSecret": "x", "b": "y"}]}, {"a": [{"clientSecret": "*", "b": "y"}]}),
        ({"password": 123456}, {"password": "*"}),
        ({"judge_key": "a1b2c3d4e5f6g7"}, {"judge_key": "*"}),
        ({"token": "123e4567-e89b-12d3-a456-426614174000"}, {"token": "*"}),
        ({"pwd": "word", "pass": "word"}, {"pwd": "*", "pass": "*"}),
        ({"secret": "hunter2", "Cookie": "id=1"}, {"secret": "*", "Cookie": "*"}),
        ({"auth": {"kind": "basic", "pass": "x"}}, {"auth": {"kind": "basic", "pass": "*"}}),
        ("Server=x;Uid=me;Pwd=hunter2hunter2;", "Server=x;Uid=me;Pwd=*;"),
        ("https://host/grade?code=AbCdEf0123456789AbCdEf==", "https://host/grade?code=*"),
        ("https://hooks.slack.com/services/T01/B01/madeUp", "https://hooks.slack.com/services/*"),
        ({"other": "glpat-madeUpMadeUpMadeUpAb"}, {"other": "*"}),
        ({"api-key": ["x", "y"]}, {"api-key": ["*", "*"]}),
        ({"credentials": {"a": "x"}}, {"credentials": {"a": "*"}}),
        ({"Authorization": "Basic eA==", "Accept": "a/b"}, {"Authorization": "*", "Accept": "a/b"}),
        ({"headers": [["X-Api-Key", "x"]]}, {"headers": [["X-Api-Key", "*"]]}),
        (["-H", "X-Api-Key: x"], ["-H", "X-Api-Key: *"]),
        (["--api-key", "x", "serve", "--port", "1"], ["--api-key", "*", "serve", "--port", "1"]),
        (["env", "HF_TOKEN=x", "--api-key=y"], ["env", "HF_TOKEN=*", "--api-key=*"]),
        ("vllm serve --api-key x --port 1", "vllm serve --api-key * --port 1"),
        ('{"api_key": "x", "n": "y"}', '{"api_key": "*", "n": "y"}'),
        ("host=a password=x", "host=a password=*"),
        ("AccountName=a;AccountKey=x/y==;B=c", "AccountName=a;AccountKey=*;B=c"),
        ("postgres://me:p@ss@db:5432/x", "postgres://*@db:5432/x"),
        ("redis://:x@db", "redis://*@db"),
        ("s3://id:a/b@bucket/x", "s3://*@bucket/x"),
        ("https://token@host/x", "https://*@host/x"),
        ("zip://a.csv::https://me:x@host/a.zip", "zip://a.csv::https://*@host/a.zip"),
        ({"other": "sk-proj-0123456789abcdef"}, {"other": "*"}),
    ],
)
def test_secrets_are_redacted(settings, expected):
    assert redact_settings(settings) == redaction.map_text(
        expected, lambda text: text.replace("*", REDACTED)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 4096, "max_new_tokens": "4096", "pad_token_id": 151643, "passes": 2000},
        {"prompt_key": "extra-info.question-v2", "answer_key": "reward_model.ground_truth"},
        {"eos_token": "end-of-the-text", "think_token": "<|begin_of_thought|>", "token": "yes"},
        {"key": "final_answer_v2", "tests_key": "extra_info.unit_tests", "author": "someone"},
        {"think_token": "BEGIN_THINKING", "final_token": "FINAL_ANSWER:", "max_secret": 1000},
        {"secret": "a", "auth": "basic", "cookies": "chocolate", "pwd": "/home/me/run1"},
        {"gold_key": "gsm8k_answer_col", "solution_key": "groundTruthAnswer"},
        {"s3_key": "data/train-00001.parquet", "task_key": "humaneval-plus"},
        ["use https://a.com/find?key=name", "https://a.com/?token={token}&sig={sig}&code=en"],
        {"api_key_env": "JUDGE_API_KEY", "token_file": "/run/secrets/a1b2c3", "use_auth": True},
        {"api_key": "EMPTY", "password": None, "credentials": "~/keys/account.json"},
        {"aggregation": "seq-mean-token-mean", "token_level": "seq-mean-token-mean"},
        {"tokenizer": "Qwen/Qwen3-8B", "revision": "0d95ee9a" * 5, "signature": "f(a, b)"},
        {"system_prompt": "Log in with password=guest. The secret: none."},
        {"api_key": "${KEY}", "Authorization": "Bearer ${KEY}", "db": "pg://me:${PASS}@db"},
        ["vllm", "--max-num-batched-tokens", "8192", "--tokenizer", "org/model-7b", "--eos-token"],
        ["hf://datasets/a/b@main/x.jsonl", "abfs://container@account.dfs.core.windows.net/x"],
        ["http://host:8000/a@b", "http://[::1]:80/x?version=2&sp=1", "gym:sum?size=10&seed=1"],
        ["client = Client(url, api_key=key)", "export HF_TOKEN=$(cat token)"],
    ],
)
def test_ordinary_settings_are_unchanged(settings):
    assert redact_settings(settings) == settings


@pytest.mark.parametrize("query", SIGNED)
def test_signed_urls(query):
    url = f"https://me:HIDDEN@host/rows.jsonl?version=2&{query}"
    message = redact(f"Cannot read {url}: 403, url='{url}'.")
    assert "HIDDEN" not in message
    assert message.count("host/rows.jsonl?version=2&") == 2
    assert ": 403, url='" in message
    assert redact(message) == message
    assert public_name(url) == "https://host/rows.jsonl?version=2"
    assert public_name(f"https://host/rows.jsonl?{query}") == "https://host/rows.jsonl"


def test_known_values_are_redacted_without_their_names(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "a1b2c3d4e5f6")
    monkeypatch.setenv("ANSWER_KEY", "ground_truth_answer")
    remember_secrets({"headers": {"Authorization": "Token typed-by-the-user"}, "password": "the"})
    assert (
        str(UserError("the a1b2c3d4e5f6, typed-by-the-user, ground_truth_answer"))
        == f"the ${{SERVICE_KEY}}, {REDACTED}, ground_truth_answer"
    )


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda url: ValueError(f"bad {url}"), ValueError),
        (lambda url: KeyError({"url": url}), KeyError),
        (lambda url: FileNotFoundError(2, "No such file", url), RuntimeError),
    ],
)
def test_exceptions_and_their_causes(make, kind):
    url = "https://me:HIDDEN@host/x"
    error = make(url)
    error.__cause__ = ConnectionError(url)
    with pytest.raises(kind) as raised, redacting_errors():
        raise error
    shown = "".join(traceback.format_exception(raised.value))
    assert "HIDDEN" not in shown
    assert f"ConnectionError: https://{REDACTED}@host/x" in shown
    assert type(error).__name__ in shown


def test_an_exception_without_secrets_is_untouched():
    error, cause = ValueError("a", 1), KeyError("b")
    with pytest.raises(ValueError, match="a") as raised, redacting_errors():
        raise error from cause
    assert (raised.value, raised.value.args, raised.value.__cause__) == (error, ("a", 1), cause)


def test_a_name_omits_a_credential_in_the_path_of_its_url(monkeypatch):
    monkeypatch.setenv("DATA_API_KEY", "a1b2c3d4e5f6a7b8")
    assert (
        public_name("https://host/a1b2c3d4e5f6a7b8/rows.csv")
        == "https://host/${DATA_API_KEY}/rows.csv"
    )
