"""Episodes whose replies a test dictates, through the real collector."""

from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import nullcontext

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from burnish.api import _by_name
from burnish.chat.chat_format import ChatFormat
from burnish.config.load import load_config
from burnish.launch.episodes import load_episode_spec, open_episodes
from burnish.rewards.grading import Grader
from burnish.rewards.reward_function import RewardFunction
from burnish.rollout.collector import RolloutCollector
from burnish.types import Distribution, Sampling, TokenizedTask, Trajectory
from tests.support import parts, tiny


def byte_tokenizer(template=tiny.TEMPLATE, special=()):
    """Single bytes, and `ab`."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*tiny.SPECIAL, *special])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token="</s>")


class Sampler:
    """Sample n says what `scripts[n]` lists: text, which it ends, or tokens."""

    def __init__(self, chat, scripts):
        self.chat, self.scripts = chat, [iter(script) for script in scripts]

    def session(self):
        return nullcontext()

    def wait(self, futures):
        wait(futures, return_when=FIRST_COMPLETED)

    async def generate(self, request):
        chat, said = self.chat, next(self.scripts[request.seed[-1]])
        ids = chat.tokenizer.encode(f"{said}</s>") if isinstance(said, str) else said
        ids = tuple(ids[: request.limit])
        finish = "stop" if ids[-1] in chat.end_tokens else "length"
        texts = chat.decode(request.prompt_ids, special=True), chat.reply_text(ids)
        return Trajectory(request.prompt_ids, ids, (-1.0,) * len(ids), *texts, finish, 0)


def play(*scripts, tokenizer=None, task=None, template_kwargs=None, vocab_size=2**20, **settings):
    """The episodes of one group. `settings` are those of `burnish.train`."""
    given = {}
    config = load_config(None, _by_name({"grading.workers": 0} | settings, given))
    env_spec, task = load_episode_spec(config, given), task or parts.make_task()
    env_spec.check(task)
    schemas = [tool.schema for tool in env_spec.tools.values()]
    chat = ChatFormat(tokenizer or byte_tokenizer(), None, None, template_kwargs or {}, schemas)
    rewards = {"": [RewardFunction(part, given) for part in config.reward]}
    with (
        Grader(rewards, config.grading) as grader,
        open_episodes(config, env_spec, chat, config.env.max_tokens, vocab_size) as episodes,
    ):
        collector = RolloutCollector(Sampler(chat, scripts), grader, chat, episodes)
        sampling = Sampling(Distribution(), len(scripts), 999)
        (group,) = collector.collect([TokenizedTask(task, ())], sampling, (0,))
    return group.episodes
