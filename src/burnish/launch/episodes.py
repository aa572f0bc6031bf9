"""Chooses how a run's episodes are run: in an environment, by an agent, or as single turns."""

from contextlib import AbstractContextManager, nullcontext

from burnish.agents.spec import AgentSpec
from burnish.chat.chat_format import ChatFormat
from burnish.config.schema import Config
from burnish.envs.adapter import EnvSpec
from burnish.plugins.finding import PassedObjects
from burnish.rollout.episode import EnvEpisodes, EpisodeFactory

EpisodeSpec = EnvSpec | AgentSpec


def load_episode_spec(config: Config, given: PassedObjects) -> EpisodeSpec:
    """Load the run's agent if it has one. Otherwise load its environment and tools, if any."""
    return AgentSpec(config, given) if config.has_agent else EnvSpec(config.env, given)


def open_episodes(
    config: Config, spec: EpisodeSpec, chat: ChatFormat, max_tokens: int, vocab_size: int
) -> AbstractContextManager[EpisodeFactory | None]:
    """Return a context manager that yields the `EpisodeFactory`, or None for single-turn tasks.

    For an agent, the HTTP endpoint runs until the context exits.
    """
    if isinstance(spec, AgentSpec):
        # These import the HTTP server, which other runs do not need.
        from burnish.agents.episode import open_agent_endpoint
        from burnish.agents.session import SessionSettings

        return open_agent_endpoint(spec, SessionSettings(config, chat, max_tokens, vocab_size))
    episodes = EnvEpisodes(spec, chat, max_tokens, config.grading)
    return nullcontext(episodes if config.is_multi_turn else None)
