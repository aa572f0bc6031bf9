"""The judge, through the real `openai` client, against a loopback server."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from tests.support.grading import attempt, grade_all, make_reward, score


class Reply(NamedTuple):
    status: int
    body: object
    headers: dict = {}  # noqa: RUF012


class Request(NamedTuple):
    path: str
    headers: object
    body: dict
    time: float


def completion(content, finish_reason="stop", refusal=None):
    message = {"role": "assistant", "content": content, "refusal": refusal}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m"}
    return Reply(200, body | {"choices": [choice]})


def error(status, message="Try again.", code=None, param=None, headers=None):
    """An error in OpenAI's shape. By default it asks for a retry after a millisecond."""
    body = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
    return Reply(status, {"error": body}, headers or {"retry-after-ms": "1"})


RIGHT = completion("Score: 1")
RATE_LIMITED = error(429, "Rate limit reached for m.", "rate_limit_exceeded")
OVERLOADED = Reply(
    529, {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
)
HANG, DISCONNECT = object(), object()


@pytest.fixture
def server():
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            running.asked.append(Request(self.path, self.headers, body, time.monotonic()))
            reply = running.replies.pop(0)
            if reply is HANG:
                finished.wait()
            if reply in (HANG, DISCONNECT):
                return
            is_text = isinstance(reply.body, str)
            self.send_response(reply.status)
            self.send_header("Content-Type", "text/html" if is_text else "application/json")
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((reply.body if is_text else json.dumps(reply.body)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.asked, running.replies = [], []
        running.options = {"url": f"http://127.0.0.1:{running.server_port}/v1", "model": "m"}
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        finished.set()
        running.shutdown()


def grade(server, replies, grading=None, **options):
    server.replies += replies
    judge = make_reward("judge", **server.options | options)
    return grade_all([judge], [attempt("x", "y")], **grading or {})[0]


@pytest.mark.parametrize("suffix", ["", "/", "/chat/completions"])
def test_the_request_and_a_retry(server, monkeypatch, suffix):
    monkeypatch.setenv("JUDGE", "hunter2\n")
    server.options["url"] += suffix
    server.replies += [error(503), completion("It agrees.\n**Score: 1**")]
    extra = {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}}
    judge = make_reward("judge", **server.options, api_key_env="JUDGE", request=extra)
    assert score(judge, "<think>secretly</think>say {answer}", "Oslo") == 1
    path, headers, body, _ = server.asked[1]
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", "Bearer hunter2")
    question = body.pop("messages")[0]["content"]
    assert body == {"model": "m", "temperature": 0, **extra}
    assert "say {answer}" in question
    assert "Oslo" in question
    assert "secretly" not in question


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("Score: 7/10", 0.7),
        ("7", 0.7),
        ("Score: .5", 0.05),
        ("Score...5", 0.5),
        ("Score: 4/5", None),
        ("It says Score: 10.\nScore: 0", 0),
        ("Score: 10\nOr not.", None),
        ("Score: 11", None),
        ("Score: -1", None),
        ("Score: 1 or 10", None),
        ("", None),
        (None, None),
    ],
)
def test_only_a_last_line_with_a_score_counts(server, reply, reward):
    result = grade(server, [completion(reply)], scale=10, template="Rate {response}")
    assert (result.reward, result.fault is None) == (reward, reward is not None)


@pytest.mark.parametrize("status", [200, 401])
def test_a_failure_does_not_show_the_key(server, monkeypatch, status):
    monkeypatch.setenv("JUDGE", "hunter2")
    result = grade(server, [error(status, "Incorrect key: hunter2")], api_key_env="JUDGE")
    assert "Incorrect key" in result.fault.message
    assert ("answered 401" in result.fault.message) == (status == 401)
    assert "hunter2" not in str(result.fault)
    assert len(server.asked) == 1


@pytest.mark.parametrize("own_key", [None, "JUDGE"])
def test_nothing_meant_for_openai_reaches_the_server(server, monkeypatch, own_key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer private\nX-Key: private")
    monkeypatch.setenv("OPENAI_BASE_URL", server.options["url"] + "/private")
    monkeypatch.setenv("JUDGE", "hunter2")
    assert grade(server, [RIGHT], api_key_env=own_key).reward == 1
    (request,) = server.asked
    assert "private" not in f"{request.path} {request.headers}"
    assert request.headers["Authorization"] == (own_key and "Bearer hunter2")


@pytest.mark.parametrize(
    "failure", [*map(error, (408, 409, 500, 502, 504)), OVERLOADED, DISCONNECT]
)
def test_a_temporary_failure_is_retried(server, failure):
    assert grade(server, [failure, RIGHT]).reward == 1


@pytest.mark.parametrize(
    ("failure", "options", "requests"),
    [
        (error(500), {}, 4),
        (error(500), {"retries": 0}, 1),
        (error(500), {"retries": 5}, 6),
        (RATE_LIMITED, {"retries": 1}, 2),
        (error(429, "You exceeded your current quota.", "insufficient_quota"), {}, 4),
        (error(429, headers={"Retry-After": "3600"}), {}, 1),
        (error(429, headers={"Retry-After": "2"}), {"rate_limit_wait": 1}, 1),
        (error(404, "The model `m` does not exist."), {}, 1),
        (error(307, headers={"Location": "/elsewhere"}), {}, 1),
    ],
)
def test_giving_up_is_a_failure_and_never_a_score(server, failure, options, requests):
    result = grade(server, [failure] * 10, {"timeout_reward": 0.5}, **options)
    assert (result.reward, result.timed_out, len(server.asked)) == (None, False, requests)
    assert f"answered {failure.status}" in result.fault.message
    assert failure.body["error"]["message"] in result.fault.message
    remedy = {429: "`rate_limit_wait`", 307: "points to /elsewhere"}.get(failure.status, "")
    assert remedy in result.fault.message


def test_a_server_that_is_down(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = grade(server, [], url=f"http://127.0.0.1:{closed.getsockname()[1]}", retries=0)
    assert "could not be reached" in result.fault.message


def test_a_reply_that_breaks_off_is_a_lost_connection(server):
    partial = RIGHT._replace(headers={"Content-Length": "9999"})
    assert "could not be reached" in grade(server, [partial], retries=0).fault.message


def test_retry_after_is_obeyed_and_does_not_use_up_the_timeout(server):
    result = grade(server, [error(429, headers={"Retry-After": "3"}), RIGHT], {"timeout": 2})
    assert result.reward == 1
    assert server.asked[1].time - server.asked[0].time >= 3


def test_a_rate_limit_does_not_use_up_the_retries(server):
    assert grade(server, [*[RATE_LIMITED] * 12, *[error(500)] * 3, RIGHT]).reward == 1


def test_a_wait_beyond_the_clients_own_cap_of_two_minutes_is_taken(server, monkeypatch):
    class Waiting(Exception):
        pass

    async def sleep(seconds):
        raise Waiting(round(seconds))

    monkeypatch.setattr("anyio.sleep", sleep)
    result = grade(server, [error(429, headers={"Retry-After": "300"})])
    assert "Waiting: 300" in result.fault.message


def test_the_timeout_still_limits_a_request_after_a_wait(server):
    result = grade(server, [RATE_LIMITED, HANG], {"timeout": 0.5, "timeout_reward": 0.5})
    assert result.reward is None
    assert "`grading.timeout`" in result.fault.message


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("Unsupported value: 'temperature' does not support 0.", "unsupported_value"),
        ("Unsupported parameter: 'temperature' is not supported.", "unsupported_parameter"),
    ],
)
def test_a_model_that_rejects_the_temperature_is_asked_without_it(server, message, code):
    server.replies += [error(400, message, code, "temperature"), RIGHT, RIGHT]
    judge = make_reward("judge", **server.options)
    assert [score(judge, "x", "y"), score(judge, "x", "y")] == [1, 1]
    assert ["temperature" in request.body for request in server.asked] == [True, False, False]


def test_the_users_own_temperature_is_never_dropped(server):
    rejection = error(400, "Unsupported value: 'temperature'", param="temperature")
    result = grade(server, [rejection, RIGHT], request={"temperature": 0.5})
    assert "answered 400" in result.fault.message
    assert [request.body["temperature"] for request in server.asked] == [0.5]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(200, "<html>\nSign in</html>"), "It replied: <html> Sign in</html>"),
        (Reply(200, {"error": {"code": 502, "message": "Provider down"}}), "Provider down"),
        (Reply(200, {"choices": []}), "did not reply with a chat completion"),
        (Reply(200, {"choices": [{"text": "Score: 1"}]}), "did not reply with a chat completion"),
        (Reply(200, None), "did not reply with a chat completion"),
        (completion("Score: 1", "length"), "cut off"),
        (completion("Score: 1", "content_filter"), "gave no answer: content_filter"),
        (completion(None, refusal="I cannot help."), "gave no answer: I cannot help."),
    ],
)
def test_a_malformed_reply_is_a_failure_that_quotes_it(server, reply, message):
    result = grade(server, [reply])
    assert result.reward is None
    assert message in result.fault.message
