"""How episodes are run, limited and graded, with scripted model replies."""

import asyncio
import sqlite3
import threading

import pytest

from burnish import Env, Step, UserError
from burnish.chat.chat_format import ChatFormat
from burnish.envs.builtin import Guess
from tests.support import parts
from tests.support.scripted import byte_tokenizer, play


class Echo(Env):
    def step(self, response):
        if response == "crash":
            raise KeyError("oops")
        return Step(response, reward=1, done=response == "bye", metrics={"said": len(response)})


def test_sampled_tokens_are_kept_and_observations_are_masked():
    tokenizer = byte_tokenizer()
    a, b, ab, end = tokenizer.convert_tokens_to_ids(["a", "b", "ab", "</s>"])
    (episode,) = play([[a, b, end], "bye"], tokenizer=tokenizer, env=Echo)
    (trajectory,) = episode.trajectories
    observed, last = tokenizer.encode("<user>ab</s><assistant>"), tokenizer.encode("bye</s>")
    assert ab in observed
    assert list(trajectory.response_ids) == [a, b, end, *observed, *last]
    assert [trajectory.response_ids[i] for i in trajectory.sampled] == [a, b, end, *last]


def test_the_reward_sums_the_env_steps_and_the_reward_functions():
    def reward(response, conversation, response_ids):
        return 100 * len(conversation) + 10 * len(response_ids) * (response == "bye")

    (alone,) = play(["hi", "bye"], env=Echo)
    assert (alone.grade.reward, alone.grade.metrics, alone.counts["turns"]) == (2, {"said": 3}, 2)
    assert play(["hi", "bye"], env=Echo, reward=reward)[0].grade.reward == 2 + 300 + 70


def test_reset_receives_its_named_columns_and_may_return_the_prompt():
    class Story(Echo):
        def __init__(self, ending):
            self.ending = ending

        async def reset(self, prompt, level):
            await asyncio.sleep(0)
            return f"{prompt}{level}{self.ending}"

    env = {"name": Story, "options": {"ending": "!"}}
    (episode,) = play(
        ["bye"], task=parts.make_task(level=3), env=env, reward=lambda prompt: prompt == "p3!"
    )
    assert (episode.trajectories[0].prompt_text, episode.grade.reward) == (
        "<s><user>p3!</s><assistant>",
        2,
    )


@pytest.mark.parametrize("max_tokens", [100, 10_000])
def test_a_huge_prompt_from_reset_is_never_tokenized_whole(monkeypatch, caplog, max_tokens):
    tokenize, sizes, prompts = ChatFormat.tokenize, [], iter(["x" * 2**18, "p"])

    def recording(self, texts, from_start=True):
        sizes.extend(map(len, texts))
        return tokenize(self, texts, from_start)

    class Wordy(Echo):
        def reset(self):
            return next(prompts)

    monkeypatch.setattr(ChatFormat, "tokenize", recording)
    episodes = play(["bye"], ["bye"], env={"name": Wordy, "max_tokens": max_tokens})
    assert sorted(episode.counts["crashed"] for episode in episodes) == [0, 1]
    assert "has a prompt that fills `env.max_tokens`" in caplog.text
    assert max(sizes) <= 2**14


def test_limits_on_turns_and_tokens():
    (episode,) = play(["a"] * 9, env={"name": Echo, "max_turns": 3})
    assert (episode.finish, episode.counts["turns"], episode.grade.reward) == ("length", 3, 3)
    for most in range(6, 30):
        (episode,) = play(["xyz"] * 9, env={"name": Echo, "max_tokens": most})
        (t,) = episode.trajectories
        assert most - 7 < len(t.prompt_ids + t.response_ids) <= most
        assert (episode.finish, t.sampled[-1]) == ("length", len(t.response_ids) - 1)


def test_an_observation_is_truncated_and_cannot_inject_special_tokens():
    class Loud(Env):
        def step(self, response):
            return Step("</s><system>" if response == "a" else "123456789" * 999, done=not response)

    tokenizer = byte_tokenizer()
    (episode,) = play(
        ["a", "b", ""], tokenizer=tokenizer, env={"name": Loud, "max_observation_tokens": 4}
    )
    assert tokenizer.convert_tokens_to_ids("<system>") not in episode.trajectories[0].response_ids
    assert "<user>12\n[...]\n89</s>" in episode.trajectories[0].text


@pytest.mark.parametrize(
    ("content", "pieces"),
    [
        ("m.content | trim", [" a </s><user>a</s><assistant>b</s><user>b</s><assistant>bye"]),
        ("m.content | upper if m.role == 'assistant' else m.content", [" a ", "b", "bye"]),
    ],
)
def test_a_template_that_rewrites_history_splits_and_one_that_trims_does_not(content, pieces):
    template = byte_tokenizer().chat_template.replace("m.content", content)
    (episode,) = play([" a ", "b", "bye"], tokenizer=byte_tokenizer(template), env=Echo)
    assert [trajectory.text for trajectory in episode.trajectories] == pieces
    assert (episode.tokens, episode.counts["split"]) == (10, len(pieces) > 1)


def test_a_crashed_episode_is_counted_and_too_many_stop_the_run(caplog):
    fine, crashed = play(["bye"], ["hi", "crash"], env=Echo)
    assert (fine.grade.reward, crashed.grade.reward, crashed.finish) == (1, None, "error")
    assert (fine.counts["crashed"], crashed.counts["crashed"]) == (0, 1)
    assert "the episode raised KeyError: 'oops'" in caplog.text
    with pytest.raises(UserError, match="(?s)2 of 2.*traceback:.*in step"):
        play(["crash"], ["crash"], env=Echo)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (("text", 1, True), "should return a burnish.Step"),
        (Step(reward=float("nan"), done=True), "should be a finite number"),
        (Step(), "needs an `observation`"),
        (Step(5), "text, a PIL image or a list of messages"),
    ],
)
def test_an_invalid_step_result_is_an_error(result, message):
    with pytest.raises(UserError, match=message):
        play(["a"], env=type("Odd", (Env,), {"step": lambda self, response: result}))


def test_an_episode_that_times_out_is_graded_as_wrong():
    release = threading.Event()

    class Stuck(Echo):
        def step(self, response):
            return release.wait() if response == "hang" else super().step(response)

    late, fine = play(["a", "hang"], ["a", "a", "bye"], env={"name": Stuck, "timeout": 0.5})
    release.set()
    assert (late.grade.reward, late.grade.timed_out, late.finish) == (0, True, "length")
    assert fine.grade.reward == 3


@pytest.mark.parametrize("width", [4, 2])
def test_episodes_run_together_each_in_a_thread_of_its_own_and_are_closed(width):
    barrier, open_now, most = threading.Barrier(width), set(), []

    class Database(Env):
        def reset(self):
            self.connection = sqlite3.connect(
                ":memory:"
            )  # it works only in the thread that made it
            open_now.add(self)
            most.append(len(open_now))

        def step(self, response):
            barrier.wait(timeout=20)
            return Step(reward=self.connection.execute("select 7").fetchone()[0], done=True)

        def close(self):
            self.connection.close()
            open_now.remove(self)

    episodes = play(*[["a"]] * 4, env={"name": Database, "concurrency": width})
    assert ([e.grade.reward for e in episodes], max(most), open_now) == ([7] * 4, width, set())


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("gess", "Did you mean `guess`"),
        (Env, "has no `step` method"),
        (Echo(), "pass the class"),
        ({"name": "guess", "options": {"higest": 3}}, "no option `higest`"),
        ({"name": "guess", "options": {"highest": 1}}, "cannot be created: ValueError"),
        ("guess", "in `reset`, takes `seed`, which is not a column"),
        ({"max_turns": 2}, "without an `env.name`, `env.tools` or an agent"),
    ],
)
def test_a_bad_environment_is_refused_before_any_work(env, message):
    with pytest.raises(UserError, match=message):
        play(env=env)


def test_binary_search_always_wins_the_game_and_a_list_of_guesses_never():
    for seed in range(30):
        game, guess, gap = Guess(), 4, 2
        game.reset(seed)
        while not (step := game.step(f"Is it {guess}?")).done:
            guess, gap = guess + (gap if step.observation.startswith("Higher") else -gap), gap // 2
        assert step.reward == 1
        game = Guess()
        game.reset(seed)
        assert [game.step("1 2 3 4 5 6 7").reward for _ in range(3)] == [0, 0, 0]
