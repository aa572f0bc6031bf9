"""Every setting, with its type, default and meaning. `docs/config.md` is generated from this."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from burnish.config.algorithm import AlgorithmConfig, CriticConfig
from burnish.config.codec import CodecConfig
from burnish.config.entries import PluginConfig, RewardConfig, Rewards, Sources, storable
from burnish.config.fields import Beta, Count, Float, Int, Listed, Seconds, Section, Share, Text
from burnish.config.monitor import MonitorConfig
from burnish.config.scale import EngineConfig, ParallelConfig, PlacementConfig
from burnish.types import Distribution, Sampling

DEFAULT_BACKEND = "torch"


def _backend(name: str) -> str:
    others = Path(__file__).parents[1].glob("backends/*/__init__.py")
    if name not in (known := [DEFAULT_BACKEND, *sorted(file.parent.name for file in others)]):
        raise ValueError(f"should be {' or '.join(map(repr, known))}")
    return name


class LoraConfig(Section):
    rank: Count | None = None
    """Train a LoRA adapter of this rank, and freeze the model. When null, all of it is trained."""
    alpha: Count | None = None
    """The adapter is scaled by this over the rank. When null, it is twice the rank."""
    targets: Annotated[tuple[Text, ...], Listed] = ()
    """The names of the layers to adapt, such as `[q_proj, v_proj]`. When empty, every linear layer
    but the output."""


class ModelConfig(Section):
    name: Text | None = None
    """A Hugging Face model id, or a folder. Required."""
    revision: Text | None = None
    """The branch, tag or commit of a model on the hub."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What to compute in. `auto` is bfloat16 on a GPU that has it, else float32. The weights and
    the optimizer's state are always float32."""
    tier: Literal["auto", "shared", "plain"] = "auto"
    """`auto` shares prefixes if the model passes the parity check. `shared` refuses a model that
    fails it; `plain` always runs the stock forward pass."""
    kernels: Literal["auto", "plain"] = "auto"
    """`auto` uses each of the device's fast kernels that passes its check at start-up. `plain`
    uses only PyTorch's operators, compiles nothing, and reuses nothing from the rollout."""
    compile: bool = True
    """Count `torch.compile` among a GPU's fast kernels. It adds to the time that a start takes."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""
    lora: LoraConfig = LoraConfig()


class DataConfig(Section):
    train: Sources = None
    """The tasks: a file, a glob, a URL, a dataset id or a generated set; or a list of those, or of
    `{path: ..., weight: ..., reward: ...}`. Required, unless there is an `env.name`."""
    val: Sources = None
    """Held-out tasks, in the same forms. Training rows with the same prompt are left out. When
    null, they are cut from `data.train`."""
    val_fraction: Annotated[Float, Field(ge=0, lt=1)] = 0.05
    """The share of distinct prompts to cut when there is no `data.val`: rounded down, and at most
    256 of each source."""
    prompt_key: Text | None = None
    """The prompt's column. A dot reaches inside one. When null, it is detected."""
    answer_key: Text | None = None
    """The reference answer's column, likewise."""
    prompt_template: Text | None = None
    """Text that makes the prompt from a row: `{prompt}` and `{COLUMN}` are filled in."""
    encoding: Text | None = None
    """Of text files, such as `cp1251`. When null: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message of its own."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    max_prompt_tokens: Count | None = None
    """The longest prompt, after the template. Whatever this says, a prompt must leave room for
    `rollout.max_new_tokens` in the model's context."""
    max_tokens: Count | None = None
    """In `sft`, `dpo` and `reward_model`: the longest prompt with its response. The model's
    context caps it."""
    overlong: Literal["drop", "error", "cut"] = "drop"
    """A longer prompt is dropped and counted, refuses the run, or is cut to fit."""
    cut_from: Literal["middle", "start", "end"] = "middle"
    """Which part of its longest message a cut prompt loses."""
    shuffle: bool = True
    """Take the tasks in a new order on each pass."""


class GradingConfig(Section):
    max_error_rate: Share = 0.5
    """Save and stop when a reward or the environment breaks on more than this share of the
    episodes of a step or an evaluation."""
    workers: Annotated[Int, Field(ge=0)] | Literal["auto"] = "auto"
    """Processes that run plain rewards. `auto` is one for each core, up to 8. On Ray, it is that
    for the cores of each learner rank and sampler. With 0 they run in the training thread, where a
    breakpoint works and there is no time limit."""
    timeout: Seconds = 30.0
    """Seconds for one call of a reward. Waiting for a worker does not count."""
    timeout_reward: Float | Literal["auto"] | None = "auto"
    """The reward of a response that uses up that time, or of an episode that uses up `env.timeout`.
    `auto` is 0 or the lowest reward in its group, whichever is lower, and never gives a positive
    advantage. With null, a timeout counts as a failure."""
    concurrency: Count = 64
    """The most calls of `async` rewards that are awaited at once."""


class EnvConfig(Section):
    name: Text | None = None
    """The environment: `guess`, `file.py:Class` or `module:Class`."""
    options: Annotated[dict[str, Any], AfterValidator(storable)] = {}
    """Arguments of its constructor."""
    tools: Annotated[tuple[PluginConfig, ...], Listed] = ()
    """What the model may call: `calculator`, `python`, `file.py:function` or `module:function`;
    or a list of those, or of `{name: ..., OPTION: ...}`."""
    max_turns: Count = 8
    """The most replies in an episode."""
    max_tokens: Count = 4096
    """The longest episode, with its prompt and observations. The model's context caps it."""
    max_observation_tokens: Count = 1024
    """A longer observation loses its middle."""
    timeout: Seconds = 60.0
    """Seconds that an episode may spend in its environment and tools, in all."""
    concurrency: Count = 256
    """The most episodes that run at once."""

    @property
    def interactive(self) -> bool:
        return bool(self.name or self.tools)


class RolloutConfig(Section):
    prompts_per_step: Count = 8
    """Tasks in a step, or rows in `sft`, `dpo` and `reward_model`."""
    samples_per_prompt: Count = 8
    """Responses to each task: the size of a group."""
    max_new_tokens: Count = 256
    """The longest response, or turn of an episode, its end token included."""
    temperature: Annotated[Float, Field(ge=0)] = 1.0
    """Logits are divided by this. 0 takes the likeliest token."""
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    """Keep the fewest likeliest tokens that hold this much probability."""
    top_k: Count | None = None
    """Keep this many likeliest tokens, before `top_p` applies."""
    stop: Annotated[tuple[Text, ...], Listed] = ()
    """Strings that end a response. The response keeps the token that completes one."""
    cache_tokens: Count | None = None
    """The most tokens that the KV cache holds. When null, it follows the device's memory."""
    reuse_tokens: Annotated[Int, Field(ge=0)] | None = None
    """The most tokens whose matrix products the sampler keeps for the update, in float32 on a CPU.
    When null, it follows the memory, up to 4 GiB. It changes only the gradient's last bits."""
    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    """The sampler. The section `engine` is for the last two."""
    max_lag: Annotated[Int, Field(ge=0, le=64)] = 0
    """How many steps older than the learner's a token's weights may be. Above 0, sampling and
    grading overlap with training, and `algorithm.correction` is `token` unless it is set."""

    @property
    def distribution(self) -> Distribution:
        return Distribution(self.temperature, self.top_p, self.top_k)


class TrainConfig(Section):
    steps: Annotated[Int, Field(ge=0)] = 100
    """Rounds of sampling, grading and updating."""
    passes: Annotated[Float, Field(gt=0)] | None = None
    """In place of `train.steps`: as many steps as go through the tasks so many times."""
    max_passes: Annotated[Float, Field(gt=0)] | None = None
    """End the run after this many passes over the tasks, if that comes before `train.steps`."""
    lr: Annotated[Float, Field(ge=0)] = 1e-6
    """The peak learning rate."""
    warmup_steps: Annotated[Int, Field(ge=0)] = 0
    """Steps over which the rate rises in a line to its peak."""
    warmup_from_zero: bool = False
    """The first warm-up step has a rate of 0, as in verl, and the peak comes one step later."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    min_lr_ratio: Share = 0.0
    """Where the fall ends, as a share of the peak."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`sgd` is plain: it has no momentum."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    eps: Annotated[Float, Field(gt=0)] = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[Float, Field(ge=0)] = 0.0
    """The weight decay of the parameters that `train.weight_decay_on` selects."""
    weight_decay_on: Literal["matrices", "all"] = "matrices"
    """`matrices` leaves out biases and norms. `all` includes them, as verl's FSDP backend does."""
    max_grad_norm: Annotated[Float, Field(gt=0)] | None = 1.0
    """Longer gradients are scaled down to this norm. Null turns that off."""
    minibatches: Count = 1
    """A step's groups are divided among this many optimizer updates."""
    epochs: Count = 1
    """Passes over a step's minibatches."""
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """Tokens in one forward pass, a shared prefix counted once. A longer sequence goes alone.
    The gradient does not depend on it."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Compute activations again in the backward pass. `auto` does so for a micro-batch whose
    activations would not fit in memory."""
    eval_every: Annotated[Int, Field(ge=0)] | None = 10
    """Steps between evaluations. With 0 or null, there is one before training and one after."""
    save_every: Annotated[Int, Field(ge=0)] | None = 10
    """Steps between checkpoints. The last step is always saved, and so is a stopped run."""
    keep_last: Count = 2
    """How many of the newest checkpoints stay."""
    keep_best: Annotated[Int, Field(ge=0)] = 1
    """How many checkpoints with the highest `val/reward`, or lowest `val/loss`, stay as well. An
    evaluation that ranks among them is saved, whatever `save_every` says."""
    backend: Annotated[str, AfterValidator(_backend)] = DEFAULT_BACKEND
    """What runs the learner's passes: `torch`, or [another backend](backends.md)."""
    backend_options: Annotated[dict[str, Any], AfterValidator(storable)] = {}
    """That backend's own settings, by its names for them."""


class EvalConfig(Section):
    temperature: Annotated[Float, Field(ge=0)] = 0.0
    """0 takes the likeliest token."""
    top_p: Annotated[Float, Field(gt=0, le=1)] | None = None
    """When null, that of `rollout`."""
    top_k: Annotated[Int, Field(ge=0)] | None = None
    """When null, that of `rollout`. 0 keeps all."""
    samples_per_prompt: Count = 1
    """Responses to each held-out task."""


class MoeConfig(Section):
    aux_coef: Annotated[Float, Field(ge=0)] = 0.0
    """The weight of the loss that evens out the experts' load. It costs one more forward pass."""
    replay: bool = False
    """The learner sends each token to the experts that the sampler sent it to."""


class RunConfig(Section):
    dir: Text | None = None
    """The run folder. When null: `runs/` and the name of the recipe or config file, or else of
    the model and the data."""
    seed: Annotated[Int, Field(ge=0)] = 0
    """Seeds the order of the tasks, and the sampling."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`; ROCm devices go by `cuda` too. `auto` takes a GPU if there is
    one."""
    mirror: Text | None = None
    """A URL such as `s3://bucket/run`, or a folder. The run is copied there at each checkpoint, and
    resumed from there if that copy is ahead."""


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    reward: Rewards = (RewardConfig(name="math"),)
    """A built-in name, `file.py:function` or `module:function`; or a list of those, or of
    `{name: ..., weight: ..., OPTION: ...}`, whose weighted sum is the reward. With an `env.name`
    there is none by default, and any is added to the environment's own. `distill` needs none."""
    grading: GradingConfig = GradingConfig()
    env: EnvConfig = EnvConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    moe: MoeConfig = MoeConfig()
    parallel: ParallelConfig = ParallelConfig()
    placement: PlacementConfig = PlacementConfig()
    engine: EngineConfig = EngineConfig()
    codec: CodecConfig = CodecConfig()
    monitor: MonitorConfig = MonitorConfig()
    run: RunConfig = RunConfig()

    @property
    def teacher(self) -> ModelConfig:
        trust = self.model.trust_remote_code
        return ModelConfig(name=self.algorithm.teacher, trust_remote_code=trust)

    @property
    def eval_sampling(self) -> Sampling:
        own, rollout = self.eval, self.rollout
        top_k = rollout.top_k if own.top_k is None else own.top_k or None
        distribution = Distribution(own.temperature, own.top_p or rollout.top_p, top_k)
        return Sampling(distribution, own.samples_per_prompt, rollout.max_new_tokens, rollout.stop)

    @property
    def ratio_is_to_sampler(self) -> bool:
        """Whether the clipped ratio must also correct for the lag, because nothing else does."""
        return self.rollout.max_lag > 0 and self.algorithm.correction == "none"

    @property
    def separate_samplers(self) -> int:
        """How many there are besides the learner's ranks. With none, the ranks' devices sample."""
        return len(self.engine.urls) or self.placement.samplers or min(self.rollout.max_lag, 1)

    @property
    def started_samplers(self) -> int:
        """Those of them that the run starts, and so needs devices for."""
        return 0 if self.engine.urls else self.separate_samplers

    @property
    def devices(self) -> int:
        """For the learner's ranks and those samplers."""
        each = self.parallel.sampler_tensor * self.engine.gpus
        return self.parallel.ranks + self.started_samplers * each

    @property
    def samples_on_ranks(self) -> bool:
        """Whether the built-in sampler is in the learner's own processes."""
        return self.rollout.engine == "builtin" and not self.separate_samplers

    @property
    def sharded(self) -> bool:
        """Whether the learner's weights are in another form than a sampler's."""
        layout, other = self.parallel, self.train.backend != DEFAULT_BACKEND
        return layout.ranks > 1 or layout.offload == "parameters" or other

    @property
    def has_workers(self) -> bool:
        """Whether the models are in other processes than the loop."""
        return self.sharded or not self.samples_on_ranks or bool(self.placement.ray)
