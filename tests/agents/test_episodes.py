"""What an agent's calls become, with the real `openai` client and a scripted model."""

import asyncio
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import psutil
import pytest

from burnish.agents.spec import AgentSpec
from burnish.config.load import load_config
from burnish.errors import SamplerLost, UserError
from tests.support import parts, scripted, tiny
from tests.support.scripted import play

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
LENIENT = {"grading.max_error_rate": 1}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def connect(base_url, api_key, **options):
    """A function from messages to the reply's message."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key, **options)

    def ask(*messages, **fields):
        return client.chat.completions.create(model="m", messages=messages, **fields).choices[0]

    return ask


def sampled_texts(episode):
    """For each branch, the text of its sampled tokens."""
    tokenizer = scripted.byte_tokenizer()
    return [tokenizer.decode([t.response_ids[n] for n in t.sampled]) for t in episode.trajectories]


def test_a_trimmed_history_continues_from_the_sampled_tokens():
    tokenizer = scripted.byte_tokenizer()
    a, b, space, end = (*tokenizer.convert_tokens_to_ids(["a", "b", "Ġ"]), tokenizer.eos_token_id)

    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        first = ask(user("hi")).message.content
        ask(user("hi"), assistant(first.strip()), user("more"))
        return 1

    (episode,) = play([[space, a, b, space, end], "done"], agent=agent)
    (trajectory,) = episode.trajectories
    assert trajectory.response_ids[:5] == (space, a, b, space, end)  # `ab` is one token as text.
    assert sampled_texts(episode) == [" ab </s>done</s>"]
    assert (episode.grade.reward, episode.finish, episode.counts["turns"]) == (1, "stop", 2)


def test_arguments_that_are_serialized_anew_are_no_edit():
    written = '<tool_call>{"name":"add",  "arguments":{"y":2.0,"x":null}}</tool_call>'

    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        (call,) = ask(user("hi"), tools=[ADD]).message.tool_calls
        function = {"name": "add", "arguments": '{"x": null, "y": 2}'}
        turn = assistant(None) | {"tool_calls": [call.model_dump() | {"function": function}]}
        ask(
            user("hi"), turn, {"role": "tool", "tool_call_id": call.id, "content": "2"}, tools=[ADD]
        )
        return 1

    (episode,) = play([written, "2"], agent=agent)
    assert sampled_texts(episode) == [f"{written}</s>2</s>"]
    assert episode.counts["tool_calls"] == 1


def test_edits_forks_and_summaries_are_branches():
    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        history = [user("hi"), assistant(ask(user("hi")).message.content)]
        ask(*history, user("left"))
        ask(*history, user("right"))
        ask(user("hi"), assistant("edited"), user("left"))
        ask(user("a summary"))
        return 1

    (episode,) = play(["one", "two", "three", "four", "five"], agent=agent)
    forks = (["one</s>two</s>", "three</s>"], ["one</s>three</s>", "two</s>"])
    assert sampled_texts(episode) in [[*fork, "four</s>", "five</s>"] for fork in forks]
    first, fork, edit, _ = episode.trajectories
    assert fork.prompt_ids[: len(first.prompt_ids) + 4] == first.prompt_ids + first.response_ids[:4]
    assert ("edited" in edit.prompt_text, "one" in edit.prompt_text) == (True, False)
    assert episode.counts["branches"] == 4


@pytest.mark.parametrize(("appended", "branches"), [("", 2), ("END", 1)])
def test_the_model_sees_a_stop_string_only_if_the_agent_sends_it_back(appended, branches):
    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        reply = ask(user("hi"), stop=["END"]).message.content
        ask(user("hi"), assistant(reply + appended), user("go on"))
        return reply == "so"

    (episode,) = play([scripted.byte_tokenizer().encode("soEND"), "x"], agent=agent)
    assert (episode.grade.reward, len(episode.trajectories)) == (1, branches)


@pytest.mark.parametrize("says_so", [True, False])
def test_a_request_that_is_retried_is_trained_once(monkeypatch, says_so):
    generate, released = scripted.Sampler.generate, threading.Event()

    async def slow(sampler, request):
        await asyncio.to_thread(released.wait, 60)
        return await generate(sampler, request)

    def agent(base_url, api_key):
        with pytest.raises(openai.APITimeoutError):
            connect(base_url, api_key, timeout=0.3, max_retries=0)(user("hi"))
        ask, header = connect(base_url, api_key), {"x-stainless-retry-count": "1"}
        threading.Timer(0.3, released.set).start()
        replies = [ask(user("hi"), extra_headers=header if says_so else None), ask(user("hi"))]
        return [reply.message.content for reply in replies] == ["first", "second"]

    monkeypatch.setattr(scripted.Sampler, "generate", slow)
    (episode,) = play(["first", "second"], agent=agent)
    assert (episode.grade.reward, sampled_texts(episode)) == (1, ["first</s>", "second</s>"])


def test_text_is_graded_by_the_reward_and_a_dict_is_added_to_it():
    seen, results = [], iter(["my answer", None, {"reward": 2, "steps": 3}, 1000])

    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        ask(user("hi"), assistant(ask(user("hi")).message.content), user("sure?"), n=2)
        return next(results)

    def reward(response, conversation):
        seen.append([message["content"] for message in conversation])
        return len(response)

    script = ["a", "yes", "second choice"]
    episodes = [play(script, agent=agent, reward=reward, **LENIENT)[0] for _ in range(4)]
    assert [episode.grade.reward for episode in episodes] == [9, 3, 5, None]
    assert episodes[2].grade.metrics == {"steps": 3}
    assert "could be its answer or its own reward" in episodes[3].grade.fault.message
    assert seen[:2] == [["a", "sure?", "my answer"], ["a", "sure?", "yes"]]


def test_an_answer_is_right_although_the_template_opens_a_think_block():
    template = tiny.TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"
    tokenizer, task = scripted.byte_tokenizer(template), replace(parts.make_task(), answer="26")
    settings = {"agent": returns_text, "reward": "math", "tokenizer": tokenizer, "task": task}
    right, wrong = play(["25?</think>26"], ["26?</think>25"], **settings)
    assert (right.grade.reward, wrong.grade.reward) == (1, 0)


@pytest.mark.parametrize(("returned", "finish"), [(0, "stop"), (1, "length")])
def test_only_a_response_that_was_cut_off_has_the_finish_length(returned, finish):
    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        return [ask(user("hi")), ask(user("sure?"), max_tokens=1)][returned].message.content

    (episode,) = play(["26", "yes"], agent=agent, reward=lambda: 1)
    assert episode.finish == finish


def test_replies_that_the_runs_limit_cuts_off_are_counted():
    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        return [ask(user("hi")), ask(user("hi"), max_tokens=1)][0].finish_reason == "length"

    (episode,) = play(["x" * 99, "yes"], agent=agent, **{"env.max_tokens": 60})
    assert (episode.grade.reward, episode.counts["truncated_turns"]) == (1, 1)


def test_a_token_that_the_model_has_no_embedding_for_is_refused():
    tokenizer = scripted.byte_tokenizer()
    vocab_size = len(tokenizer)
    tokenizer.add_tokens(["extra"])

    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        with pytest.raises(openai.BadRequestError, match="not in the model's vocabulary"):
            ask(user("extra"))
        return len(ask(user("hi")).message.content)

    (episode,) = play(["yes"], agent=agent, tokenizer=tokenizer, vocab_size=vocab_size)
    assert episode.grade.reward == 3


def crashes(base_url, api_key):
    connect(base_url, api_key)(user("hi"))
    raise KeyError("lost")


def never_asks(base_url, api_key):
    return 1


def returns_text(base_url, api_key):
    return connect(base_url, api_key)(user("hi")).message.content


def forgets_to_return(base_url, api_key):
    connect(base_url, api_key)(user("hi"))


def asks_too_much(base_url, api_key):
    connect(base_url, api_key)(user("hi " * 9000))


async def exits(base_url, api_key):
    sys.exit(3)


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (crashes, "raised KeyError: 'lost' (at "),
        (never_asks, "Its client must use `base_url`"),
        (returns_text, "there is no `reward` to grade it"),
        (forgets_to_return, "returned None, but there is no `reward`"),
        (asks_too_much, "env.max_tokens"),
        (exits, "raised SystemExit: 3"),
    ],
)
def test_a_crash_has_no_reward_and_names_its_cause(agent, cause):
    (episode,) = play(["a"], agent=agent, **LENIENT)
    assert (episode.finish, episode.grade.reward, episode.counts["crashed"]) == ("error", None, 1)
    assert cause in episode.grade.fault.message


@pytest.mark.parametrize("catches", [False, True])
def test_an_agent_that_loops_is_stopped_and_gets_the_reward_of_a_timeout(catches):
    threads = []

    def agent(base_url, api_key):
        threads.append(threading.current_thread())
        ask = connect(base_url, api_key)
        while True:
            try:
                ask(user("again"))
            except Exception:
                if not catches:
                    raise

    (episode,) = play(["a", "b"], agent=agent, reward=lambda: 1, **{"env.max_turns": 2})
    assert (episode.finish, episode.grade.reward, episode.counts["turns"]) == ("length", 0, 2)
    assert "at most 2 replies (`env.max_turns`)" in episode.grade.timeout_cause
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize(
    ("ending", "finish", "reward"),
    [("returns", "stop", 1), ("crashes", "error", None), ("raises the refusal", "length", 0)],
)
def test_an_agent_can_recover_from_the_token_limit(ending, finish, reward):
    def agent(base_url, api_key):
        ask = connect(base_url, api_key)
        for _ in range(2):  # That is four refusals in all, which is more than `env.max_turns`.
            for words in (9000, 8000):
                with pytest.raises(openai.BadRequestError) as refused:
                    ask(user("hi " * words))
            ask(user("hi"))
        if ending == "returns":
            return {"reward": 1}
        raise KeyError("lost") if ending == "crashes" else refused.value

    (episode,) = play(["a", "b"], agent=agent, **LENIENT, **{"env.max_turns": 2})
    assert (episode.finish, episode.grade.reward, episode.counts["turns"]) == (finish, reward, 2)


def test_an_async_agent_that_hangs_is_canceled():
    kept = {}

    async def agent(base_url, api_key):
        kept.update(url=f"{base_url}/chat/completions", key={"x-api-key": api_key})
        async with httpx.AsyncClient(headers=kept["key"]) as client:
            await client.post(kept["url"], json={"model": "m", "messages": [user("hi")]})
        try:
            await asyncio.sleep(600)
        finally:
            kept["cleaned"] = True

    (episode,) = play(["a"], agent=agent, **{"env.timeout": 2})
    assert (episode.finish, episode.grade.timed_out, kept["cleaned"]) == ("length", True, True)


def test_one_episodes_key_does_not_open_another_episode():
    accesses, barrier = [], threading.Barrier(2, timeout=60)

    def agent(base_url, api_key):
        accesses.append((base_url, api_key))
        barrier.wait()
        (other_url,) = (url for url, _ in accesses if url != base_url)
        with pytest.raises(openai.AuthenticationError):
            connect(other_url, api_key)(user("hi"))
        connect(base_url, api_key)(user("hi"))
        barrier.wait()
        return 1

    assert [episode.grade.reward for episode in play(["a"], ["b"], agent=agent)] == [1, 1]


def test_a_sampler_that_fails_stops_the_run_and_is_not_the_agents_crash(monkeypatch):
    async def fail(sampler, request):
        raise SamplerLost("gone")

    monkeypatch.setattr(scripted.Sampler, "generate", fail)
    with pytest.raises(SamplerLost):
        play(["a"], agent=crashes, **LENIENT)


def test_256_concurrent_episodes_lose_no_request():
    client, barrier = openai.OpenAI(api_key="none", max_retries=0), threading.Barrier(256)

    def agent(base_url, api_key):
        own = client.with_options(base_url=base_url, api_key=api_key).chat.completions
        barrier.wait(120)
        first = own.create(model="m", messages=[user("hi")]).choices[0].message
        second = (
            own.create(model="m", messages=[user("hi"), first, user("and?")]).choices[0].message
        )
        return int(first.content) + int(second.content)

    episodes = play(*([str(n), "1000"] for n in range(256)), agent=agent, **{"env.timeout": 200})
    assert [episode.grade.reward for episode in episodes] == [n + 1000 for n in range(256)]
    assert {len(episode.trajectories) for episode in episodes} == {1}


def test_concurrent_calls_have_their_own_random_streams(monkeypatch):
    generate, seeds = scripted.Sampler.generate, []

    async def recording(sampler, request):
        seeds.append(request.seed)
        return await generate(sampler, request)

    def make_agent(prompts):
        def agent(base_url, api_key):
            ask = connect(base_url, api_key)
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda text: ask(user(text), n=2), prompts))
            return 1

        return agent

    monkeypatch.setattr(scripted.Sampler, "generate", recording)
    for prompts in ("aab", "baa"):
        play(["x"] * 6, agent=make_agent(prompts))
    assert len(set(seeds[:6])) == 6
    assert set(seeds[:6]) == set(seeds[6:])


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
child = subprocess.Popen(["sleep", "600"], start_new_session=sys.argv[1] == "hang")
open(sys.argv[2], "w").write(str(child.pid))
body = {"model": os.environ["OPENAI_MODEL"], "messages": [{"role": "user", "content": sys.stdin.read()}]}
request = urllib.request.Request(
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    json.dumps(body).encode(),
    {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"},
)
print("Thinking.")
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"], flush=True)
if sys.argv[1] == "hang":
    time.sleep(600)
sys.exit("It broke." if sys.argv[1] == "fail" else 0)
"""  # noqa: E501


def has_ended(pid):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


@pytest.fixture
def run_program(tmp_path):
    """Play an episode of the program, and check that the process that it started has ended."""

    def call(mode, reply="7", stdin="prompt", **settings):
        settings |= {"data": "rows.csv"}
        command = [sys.executable, "-c", PROGRAM, mode, str(tmp_path / "pid")]
        (episode,) = play([reply], agent={"command": command, "stdin": stdin}, **LENIENT | settings)
        assert has_ended(int((tmp_path / "pid").read_text()))
        return episode

    return call


def test_a_program_prints_its_response_or_its_reward(run_program):
    task = parts.make_task()
    episode = run_program("end", reward=lambda response: response == "Thinking.\n7")
    assert episode.grade.reward == 1
    assert f"{task.prompt}</s>" in episode.trajectories[0].prompt_text
    episode = run_program("end", '{"reward": 0.5, "passed": 3}', stdin="row")
    assert (episode.grade.reward, episode.grade.metrics) == (0.5, {"passed": 3})
    assert f'"answer": {json.dumps(task.answer)}' in episode.trajectories[0].prompt_text
    assert "should be a number" in run_program("end", "seven").grade.fault.message


def test_a_program_that_fails_or_hangs_is_counted(run_program):
    assert "status 1: It broke." in run_program("fail").grade.fault.traceback
    assert run_program("hang", **{"env.timeout": 2}).grade.timed_out


@pytest.mark.parametrize("seconds", [0, 600], ids=["crashes", "hangs"])
def test_a_function_that_does_not_return_loses_its_subprocess(seconds):
    children = []

    def agent(base_url, api_key):
        connect(base_url, api_key)(user("hi"))
        children.append(psutil.Popen(["sleep", "600"]))
        children[0].wait(seconds)

    (episode,) = play(["a"], agent=agent, **LENIENT | {"env.timeout": 2})
    assert episode.finish == ("length" if seconds else "error")
    assert has_ended(children[0].pid)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"agent": lambda model: 1}, "should take `base_url` and `api_key`"),
        ({"agent": lambda base_url, api_key, prompt: 1}, "there are no tasks. Give `data`"),
        ({"agent": lambda base_url, api_key, topic: 1}, "takes `topic`, which is not a column"),
        (
            {"agent": {"command": "no-such-program --flag"}, "data": "rows.csv"},
            "no program `no-such-program`",
        ),
        ({"agent": crashes, "env": {"tools": ["calculator"]}}, "`env.tools` would do nothing"),
        ({"agent": "python agent.py"}, "To run a program, set `agent.command`"),
        ({"agent": crashes, "env": "guess"}, "`env.name` would do nothing"),
        ({"agent": {"name": crashes, "options": {"depth": 1}}}, "has no option `depth`"),
    ],
)
def test_a_mistake_is_refused_at_start_up(settings, cause):
    with pytest.raises(UserError, match=cause):
        play(["a"], **settings)


def test_requests_do_not_go_to_the_users_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid:1")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "example.invalid")
    AgentSpec(load_config(None, {"agent.command": "true", "data": "rows.csv"}), {})
    assert os.environ["no_proxy"] == "example.invalid,127.0.0.1"
