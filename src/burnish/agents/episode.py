"""Runs one episode of an agent: gives it a URL and a key, waits for it, and grades its result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, dropwhile, islice
from typing import Any, SupportsFloat

from burnish.agents.call_tree import SampledReply
from burnish.agents.running import RunningAgent
from burnish.agents.session import AgentSession, SessionSettings
from burnish.agents.spec import AgentSpec
from burnish.chat.thinking import THINK
from burnish.endpoint.server import Endpoint
from burnish.plugins.awaiting import is_async, run_coroutine
from burnish.plugins.calling import describe_fault
from burnish.rewards.grading import sum_grades, timeout_grade
from burnish.rewards.results import to_grade
from burnish.rollout.episode import COUNTS, EpisodeFactory, Generate
from burnish.types import Episode, Fault, FinishReason, Grade, RewardInput, Task


@dataclass(frozen=True)
class AgentEpisodes(EpisodeFactory):
    """The `EpisodeFactory` of a run with an agent."""

    spec: AgentSpec
    settings: SessionSettings
    endpoint: Endpoint

    @property
    def concurrency(self) -> int:
        return self.settings.config.env.concurrency

    def new_episode(self, task: Task) -> "AgentEpisode":
        return AgentEpisode(self, task)


@contextmanager
def open_agent_endpoint(spec: AgentSpec, settings: SessionSettings) -> Iterator[AgentEpisodes]:
    """Run the endpoint, on loopback, for the episodes that start inside this block."""
    endpoint = run_coroutine(Endpoint.start())
    try:
        yield AgentEpisodes(spec, settings, endpoint)
    finally:
        run_coroutine(endpoint.stop())


class AgentEpisode:
    """One episode: a single run of the agent's function or program, and its sampled replies."""

    def __init__(self, episodes: AgentEpisodes, task: Task) -> None:
        self._episodes, self._task = episodes, task
        self._config = episodes.settings.config
        self._subject = f"On {task.origin}, the agent"
        self._session: AgentSession
        self._finish: FinishReason = "stop"
        self._own_grade: Grade | None = None
        """The reward that the agent returned, or the grade of a crash or a timeout."""

    async def run(self, generate: Generate, grade: Callable[[RewardInput], None]) -> None:
        """Run the agent until it returns or is stopped, and pass its response to `grade`."""
        episodes = self._episodes
        session = self._session = AgentSession(episodes.settings, self._task, generate)
        async with episodes.slots, aclosing(session):
            with episodes.endpoint.open(session) as access:
                spec, endpoint = episodes.spec, (access.base_url, access.api_key, session.model)
                call = partial(spec.call, self._task, *endpoint)
                agent = RunningAgent(call, is_async(spec.function))
                try:
                    session.clock.run(True)
                    await session.clock.wait_for_any([agent.result, session.aborted])
                    outcome = agent.result if agent.result.done() else None
                finally:
                    await agent.stop()
        if session.aborted.done():
            session.aborted.result()  # This raises the sampler's error.
        if reward_input := self._conclude(outcome):
            grade(reward_input)

    def episode(self, graded: Grade | None) -> Episode:
        """Return the finished episode, given the grade from its reward functions."""
        trajectories, counts = self._session.tree.trajectories(), self._session.counts
        counts["crashed"], counts["split"] = self._finish == "error", len(trajectories) > 1
        counts["branches"] = len(trajectories)
        numbers = {name: float(counts[name]) for name in (*COUNTS, "branches", "truncated_turns")}
        grade = sum_grades([term for term in (self._own_grade, graded) if term])
        lengths = _turn_lengths(self._session.tree.replies_by_branch())
        return Episode(trajectories, grade, self._finish, numbers, lengths)

    def _conclude(self, outcome: Future[Any] | None) -> RewardInput | None:
        """Set the episode's finish reason and any grade of its own, from the agent's `outcome`.

        `outcome` is None if the agent had to be stopped. Returns the input for the reward
        functions, or None if the agent crashed or did not finish, so that they are not run.
        """
        session, error = self._session, outcome.exception() if outcome else None
        if error and not (session.last_reply and session.is_limit_error(error)):
            self._crash(describe_fault(error, self._subject))
        elif not session.last_reply:
            self._crash(Fault(f"{self._subject} {self._explain_no_reply(outcome)}."))
        elif error or not outcome:
            # Leaving the episode out would let a policy that never finishes go unpunished.
            self._finish, problem = "length", self._explain_no_result(error)
            self._own_grade = timeout_grade(self._config.grading, self._subject, problem)
        elif mistake := self._check_result(result := outcome.result()):
            self._crash(Fault(f"{self._subject} returned {result!r:.60}, {mistake}."))
        elif isinstance(result, str | None):
            response = session.last_reply[1].message["content"] if result is None else result
            self._finish = "length" if session.tree.was_cut_off(response) else "stop"
            return self._reward_input(response)
        else:
            was_limited = session.refusals or session.counts["truncated_turns"]
            self._finish = "length" if was_limited else "stop"
            self._own_grade = self._read_own_grade(result)
            return self._reward_input(session.last_reply[1].message["content"])
        return None

    def _check_result(self, result: Any) -> str | None:
        """Return the end of an error message if the agent's result has a wrong type, else None."""
        if isinstance(result, str | None):
            remedy = "Set `reward`, or return a score that your own code computed"
            gives_reward = self._config.needs_agent_reward
            return f"but there is no `reward` to grade it. {remedy}" if gives_reward else None
        if isinstance(result, Mapping):
            return None
        if not isinstance(result, SupportsFloat):
            return "but should return text, a number or a dict"
        if self._config.has_rewards:
            # The number may be the model's answer. Using it as the reward would let the policy
            # choose its own reward.
            return (
                "which could be its answer or its own reward. Return an answer as text for "
                '`reward` to grade, or return {"reward": number} to add to that reward'
            )
        return None

    def _read_own_grade(self, result: Any) -> Grade:
        """Convert the reward that the agent returned to a `Grade`.

        The agent lists any dense rewards in the order in which it received the replies. They are
        reordered to match the trajectories.
        """
        tree = self._session.tree
        grade = to_grade(result, self._subject, _turn_lengths(tree.replies))
        values = iter(grade.token_rewards)
        by_reply = {x: list(islice(values, len(x.trajectory.response_ids))) for x in tree.replies}
        reordered = tuple(chain.from_iterable(by_reply[x] for x in tree.replies_by_branch()))
        return replace(grade, token_rewards=reordered, scores={"agent": grade.reward})

    def _explain_no_reply(self, outcome: Future[Any] | None) -> str:
        if refusal := self._session.limit_error:
            return f"got no reply. {refusal}"
        if not outcome:
            return "got no reply within `env.timeout`"
        return "ended without a reply from the model. Its client must use `base_url` and `api_key`"

    def _explain_no_result(self, error: BaseException | None) -> str:
        refusal = self._session.limit_error
        if refusal and error:
            return f"raised {type(error).__name__} after it had reached a limit. {refusal}"
        if refusal and self._session.aborted.done():
            return f"kept sending requests after it had reached a limit. {refusal}"
        if is_async(self._episodes.spec.function) and self._config.agent.name:
            return "used up `env.timeout`, or another episode blocked their shared event loop"
        return "used up `env.timeout`"

    def _reward_input(self, response: str) -> RewardInput:
        """Build the input of the reward functions, with `response` as the final answer."""
        assert self._session.last_reply
        (last, choice), by_branch = self._session.last_reply, self._session.tree.replies_by_branch()
        messages = last.context.conversation.messages
        return RewardInput(
            self._task,
            response,
            tuple(token for reply in by_branch for token in reply.trajectory.response_ids),
            self._finish,
            # The reasoning has been removed from the response, so remove any `<think>` that the
            # prompt opens. Rewards would take the response for unfinished reasoning.
            THINK.without_trailing_block(last.trajectory.prompt_text),
            list(dropwhile(lambda message: message["role"] != "assistant", messages)),
            last.trajectory.version,
            choice.message | {"content": response},
            _turn_lengths(by_branch),
        )

    def _crash(self, fault: Fault) -> None:
        self._finish, self._own_grade = "error", Grade(None, fault=fault)


def _turn_lengths(replies: Sequence[SampledReply]) -> tuple[int, ...]:
    return tuple(len(reply.trajectory.response_ids) for reply in replies)
