"""Against an HTTP server of the test's own, on the loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.grading import attempt, grade_all, make_reward, score


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            running.asked.append((self.path, self.headers["Authorization"], body))
            reply = running.replies.pop(0)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            message = {
                "content": f"{self.headers['Authorization']}" if isinstance(reply, int) else reply
            }
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.asked, running.replies = [], []
        running.options = {"url": f"http://127.0.0.1:{running.server_port}/v1", "model": "m"}
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


def test_the_request_and_a_retry(server, monkeypatch):
    monkeypatch.setenv("JUDGE", "hunter2")
    server.replies += [503, "It agrees.\n**Score: 1**"]
    judge = make_reward("judge", **server.options, api_key_env="JUDGE", request={"seed": 1})
    assert score(judge, "<think>secretly</think>say {answer}", "Oslo") == 1
    path, key, body = server.asked[1]
    assert (path, key, body["model"], body["seed"]) == (
        "/v1/chat/completions",
        "Bearer hunter2",
        "m",
        1,
    )
    question = body["messages"][0]["content"]
    assert ("say {answer}" in question, "Oslo" in question, "secretly" in question) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("Score: 7/10", 0.7),
        ("7", 0.7),
        ("It says Score: 10.\nScore: 0", 0),
        ("Score: 10\nOr not.", None),
        ("Score: 11", None),
        ("Score: -1", None),
        ("Score: 1 or 10", None),
        ("", None),
    ],
)
def test_only_a_last_line_with_a_score_counts(server, reply, reward):
    server.replies.append(reply)
    judge = make_reward("judge", **server.options, scale=10, template="Rate {response}")
    (grade,) = grade_all([judge], [attempt("x")])
    assert (grade.reward, grade.fault is None) == (reward, reward is not None)


def test_a_refusal_is_a_failure_that_does_not_show_the_key(server, monkeypatch):
    monkeypatch.setenv("JUDGE", "hunter2")
    server.replies.append(401)
    judge = make_reward("judge", **server.options, api_key_env="JUDGE")
    (grade,) = grade_all([judge], [attempt("x", "y")])
    assert "answered 401" in grade.fault.message
    assert "hunter2" not in str(grade.fault)
