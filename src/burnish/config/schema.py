"""The config schema: every key with its type, default and description.

The fields' docstrings are the user's reference, because `docs/reference/config.md` is generated
from them.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from burnish.config.agent import AgentConfig
from burnish.config.algorithm import AlgorithmConfig, CriticConfig
from burnish.config.codec import CodecConfig
from burnish.config.env import VERIFIERS_PREFIX, EnvConfig
from burnish.config.fields import (
    BelowOne,
    ChoiceAnswerKind,
    ColumnNames,
    Count,
    Float,
    Int,
    JsonOptions,
    NonNegative,
    NonNegativeInt,
    OneOrMany,
    Positive,
    RewardConfig,
    Rewards,
    Seconds,
    Section,
    SourceConfig,
    Sources,
    Text,
    UnitInterval,
)
from burnish.config.hooks import CallbacksConfig, TaskSamplerConfig, builtin_or_named
from burnish.config.scale import EngineConfig, ParallelConfig, PlacementConfig
from burnish.types import Distribution, Sampling

DEFAULT_BACKEND = "torch"


def _check_backend(name: str) -> str:
    others = Path(__file__).parents[1].glob("backends/*/__init__.py")
    if name not in (known := [DEFAULT_BACKEND, *sorted(file.parent.name for file in others)]):
        raise ValueError(f"should be {' or '.join(map(repr, known))}")
    return name


def _expand_all_linear(targets: tuple[str, ...]) -> tuple[str, ...]:
    return () if targets == ("all-linear",) else targets


class LoraConfig(Section):
    """The `model.lora` section: train a LoRA adapter instead of all the weights."""

    rank: Count | None = None
    """Train a LoRA adapter of this rank on a frozen model. When null, all weights are trained."""
    alpha: Count | Positive | None = None
    """The adapter's output is scaled by alpha / rank. When null, alpha is twice the rank."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank) instead (rank-stabilized LoRA)."""
    targets: Annotated[tuple[Text, ...], OneOrMany, AfterValidator(_expand_all_linear)] = ()
    """The names of the layers to adapt, such as `[q_proj, v_proj]`. When empty or `all-linear`,
    every linear layer except the LM head. `[all-linear, experts]` adds all fused MoE experts."""
    adapter: Text | None = None
    """The folder of a PEFT adapter or a LoRA checkpoint to train further. The other keys of
    `model.lora` are read from it. If you give that folder as `model`, Burnish sets this key and
    finds the base model."""


class ModelConfig(Section):
    """The `model` section: which model to train, and how its forward pass runs."""

    name: Text | None = None
    """A Hugging Face model id, or the folder of a model or a LoRA adapter. In Python, also a loaded
    `transformers` or PEFT model. Required."""
    revision: Text | None = None
    """The branch, tag or commit of a model on the Hugging Face Hub."""
    tokenizer: Text | None = None
    """A model id or a folder whose tokenizer replaces the model's own. In Python, it may also be a
    loaded tokenizer."""
    chat_template: Text | None = None
    """A Jinja file, or another model's id or folder, whose chat template replaces the model's own.
    Exported models include it."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The compute dtype. `auto` is bfloat16 on a GPU that supports it, float16 on an older one such
    as a T4 or V100, and float32 on a CPU. In float16, the loss is scaled automatically. The trained
    weights and the optimizer state are always float32."""
    quantize: Literal["nf4"] | None = None
    """Store the frozen linear layers under a LoRA adapter in 4 bits (QLoRA). It needs the pip extra
    `bitsandbytes`, an unsharded learner and the built-in sampler."""
    tier: Literal["auto", "shared", "plain"] = "auto"
    """Which [forward pass](models.md#tiers) to use. `shared` packs sequences and computes a shared
    prefix once. It refuses a model whose results differ from those of `transformers` in a start-up
    check. `plain` is the stock `transformers` forward pass. `auto` is `shared` if the model passes
    that check, and `plain` otherwise."""
    kernels: Literal["auto", "plain"] = "auto"
    """`auto` uses each fast kernel that passes its check on this device at start-up. `plain` uses
    only PyTorch's operators, compiles nothing, and does not reuse the rollout's activations."""
    compile: bool = True
    """Use `torch.compile` as one of the fast kernels on a GPU. It makes start-up slower."""
    vision: Literal["auto", "frozen", "trained"] = "auto"
    """Whether the run has images, and whether it trains the vision tower and its projector. `auto`
    is `frozen` if the data has images. If only an environment or an agent supplies them, set
    `frozen`, so that the start-up checks cover images."""
    processor_kwargs: JsonOptions = {}
    """Changes to the settings of the model's image processor, such as `{do_image_splitting: false}`
    for SmolVLM or `{max_pixels: 200704}` for Qwen3-VL. Exported models include them."""
    trust_remote_code: bool = False
    """Allow the Python code in the model's repository to run."""
    lora: LoraConfig = LoraConfig()


class DataConfig(Section):
    """The `data` section: where the tasks come from, and how rows become prompts."""

    train: Sources = None
    """The training tasks: a file, a glob, a URL, a dataset id or a generated set; or a list of
    those, or of `{path: ..., weight: ..., reward: ...}`. Required, unless there is an
    `env.name` or an agent."""
    val: Sources = None
    """The held-out tasks, in the same forms as `data.train`. Training rows that have a held-out
    prompt are removed. When null, the held-out tasks are split off from `data.train`."""
    val_fraction: BelowOne = 0.05
    """The fraction of distinct prompts to hold out when there is no `data.val`. The count is
    rounded down, and is at most 256 for each source."""
    prompt_key: Text | None = None
    """The column that holds the prompt. `a.b` is the field `b` inside the column `a`. When null,
    the column is detected."""
    answer_key: Text | None = None
    """The column that holds the reference answer, in the same form as `data.prompt_key`. When null,
    the column is detected."""
    image_key: Text | None = None
    """The column that holds a row's [image or images](../guides/vision.md). When null, it is
    `image` or `images`."""
    prompt_template: Text | None = None
    """A template that builds the prompt from a row: `{prompt}` and `{COLUMN}` are filled in."""
    hidden_columns: ColumnNames = ()
    """Columns that are never added to the prompt, even if they have a name such as `system`,
    `tools`, `choices` or `input`. Rewards and environments still receive them."""
    choice_answers: ChoiceAnswerKind | None = None
    """How the answer column of a multiple-choice dataset identifies the correct choice: by its
    label, by its text, or by an index from 0 or from 1. When null, the format that fits every row
    is used."""
    encoding: Text | None = None
    """The encoding of text files, such as `cp1251`. When null, it is detected among UTF-8, UTF-16,
    UTF-32 and Windows-1252."""
    system_prompt: str | None = None
    """A system message for each prompt that has none of its own."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    max_prompt_tokens: Count | None = None
    """The maximum prompt length in tokens, after the chat template. A prompt must also leave space
    for `rollout.max_new_tokens` in the model's context window."""
    max_tokens: Count | None = None
    """In `sft`, `dpo` and `reward_model`: the maximum length of a prompt plus its response, in
    tokens. The model's context window caps it."""
    overlong: Literal["drop", "error", "cut"] = "drop"
    """What to do with a prompt over the limit: drop and count it, stop, or truncate it (`cut`)."""
    cut_from: Literal["middle", "start", "end"] = "middle"
    """Which part of a prompt's longest message is removed by truncation."""
    shuffle: bool = True
    """Shuffle the tasks again for each pass over the data."""


class GradingConfig(Section):
    """The `grading` section: how reward functions run, and how errors and timeouts are handled."""

    max_error_rate: UnitInterval = 0.5
    """Save and stop when a reward or the environment fails on more than this fraction of the
    episodes in a step or an evaluation."""
    workers: NonNegativeInt | Literal["auto"] = "auto"
    """The number of processes that run reward functions that are not `async`. `auto` is one per
    core, up to 8. On Ray, `auto` is computed separately for each learner rank and sampler, from its
    own cores. With 0, rewards run in the training thread, where breakpoints work and there is no
    time limit."""
    timeout: Seconds = 30.0
    """The time limit for one call of a reward, in seconds. Time spent waiting for a free worker
    does not count."""
    timeout_reward: Float | Literal["auto"] | None = "auto"
    """The reward for a response that exceeds `grading.timeout`, or an episode that exceeds
    `env.timeout`. `auto` is 0 or the lowest reward in its group, whichever is lower, so it never
    gives a positive advantage. With null, a timeout counts as a failure."""
    concurrency: Count = 64
    """The maximum number of concurrent calls of `async` rewards."""


class RolloutConfig(Section):
    """The `rollout` section: the batch size, the sampling parameters and the inference engine."""

    prompts_per_step: Count = 8
    """The batch size: tasks per step, or rows per step in `sft`, `dpo` and `reward_model`."""
    samples_per_prompt: Count = 8
    """The group size: responses sampled for each task."""
    screening_samples: Annotated[Int, Field(ge=2)] | None = None
    """[Adaptive group sizes](../guides/curriculum.md#adaptive-group-sizes): sample this many
    responses to a task first, and the rest of its group only if their rewards differ."""
    max_new_tokens: Count = 256
    """The maximum length of a response, or of one turn of an episode, including the EOS token."""
    temperature: NonNegative = 1.0
    """The sampling temperature. 0 is greedy decoding."""
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling: keep the fewest, most probable tokens that reach this total probability."""
    top_k: Count | None = None
    """Top-k sampling: keep this many of the most probable tokens. It applies before `top_p`."""
    stop: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Strings that end a response. The token that completes a stop string stays in the response."""
    cache_tokens: Count | None = None
    """The size of the KV cache, in tokens. When null, it is derived from the device's memory. A
    hybrid model's recurrent states may take the same amount of memory in addition."""
    reuse_tokens: NonNegativeInt | None = None
    """The maximum number of tokens whose activations (matmul outputs) the sampler keeps, so that
    the update does not recompute them. This works only on a CPU. When null, the number is derived
    from the memory, up to 4 GiB, but it is 0 in bfloat16 if the run has a reference model or
    several updates in a step. Reuse changes the gradient only by rounding."""
    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    """The inference engine that samples. The `engine` section configures vLLM and SGLang."""
    max_lag: Annotated[Int, Field(ge=0, le=64)] = 0
    """The maximum staleness: how many steps the weights that sampled a token may be behind the
    learner's. Above 0, sampling and grading run asynchronously with training, and
    `algorithm.correction` defaults to `token`, except in `algorithm.bypass_mode`."""

    @property
    def distribution(self) -> Distribution:
        return Distribution(self.temperature, self.top_p, self.top_k)


class TrainConfig(Section):
    """The `train` section: the run's length, the optimizer, batching and checkpoints."""

    steps: NonNegativeInt = 100
    """The number of training steps. Each one samples, grades and updates."""
    passes: Positive | None = None
    """Instead of `train.steps`: the run's length in passes (epochs) over the training tasks."""
    max_passes: Positive | None = None
    """End the run after this many passes over the tasks, if that comes before `train.steps`."""
    lr: NonNegative = 1e-6
    """The peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps of linear learning-rate warm-up."""
    warmup_from_zero: bool = False
    """Start the warm-up at a learning rate of 0, as verl does, and so peak one step later."""
    schedule: Annotated[str, builtin_or_named("constant", "linear", "cosine")] = "constant"
    """The learning-rate schedule after the warm-up: `constant`, `linear` or `cosine`. Or [your own
    function or PyTorch scheduler](../guides/hooks.md#learning-rate-schedules), as `file.py:name` or
    `module:name`."""
    schedule_options: JsonOptions = {}
    """Keyword arguments for your own schedule."""
    min_lr_ratio: UnitInterval = 0.0
    """The final learning rate of the schedule, as a fraction of the peak."""
    optimizer: Annotated[str, builtin_or_named("adamw", "sgd", "muon")] = "adamw"
    """`adamw`, `sgd` (with no momentum) or `muon`. Or [any PyTorch
    optimizer](../guides/hooks.md#optimizers), as `module:name` or `file.py:name`, such as
    `torch.optim:RMSprop`."""
    optimizer_options: JsonOptions = {}
    """Keyword arguments for `torch.optim.Muon`, or for your own optimizer."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """The weight decay of the parameters that `train.weight_decay_on` selects."""
    weight_decay_on: Literal["matrices", "all"] = "matrices"
    """Which parameters get weight decay. `matrices` excludes biases and norms. `all` includes them,
    as verl's FSDP backend does."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this global norm. Null turns clipping off."""
    minibatches: Count = 1
    """Split a step's groups into this many minibatches, with one optimizer update for each."""
    epochs: Count = 1
    """PPO epochs: the number of passes over a step's minibatches."""
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """The maximum number of tokens in one forward pass, with a shared prefix counted once. A longer
    sequence gets a micro-batch of its own. The gradient does not depend on this value."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute activations in the backward pass (gradient checkpointing). `auto` does so only for
    a micro-batch whose activations would not fit in memory."""
    eval_every: NonNegativeInt | None = 10
    """Steps between evaluations. With 0 or null, evaluate only before and after training."""
    save_every: NonNegativeInt | None = 10
    """Steps between checkpoints. The last step is always saved, and so is a stopped run."""
    keep_last: Count = 2
    """How many of the latest checkpoints to keep."""
    keep_best: NonNegativeInt = 1
    """How many of the best checkpoints to keep as well, by highest `val/reward` or lowest
    `val/loss`. A step whose evaluation ranks among them is saved regardless of `save_every`."""
    backend: Annotated[str, AfterValidator(_check_backend)] = DEFAULT_BACKEND
    """The training backend: `torch`, or [another backend](../concepts/backends.md)."""
    backend_options: JsonOptions = {}
    """Options for `train.backend`, under the backend's own names."""

    @property
    def has_custom_schedule(self) -> bool:
        return ":" in self.schedule

    @property
    def has_custom_optimizer(self) -> bool:
        return ":" in self.optimizer

    @property
    def optimizer_states(self) -> int:
        """The number of optimizer state values for each weight: 0 for SGD, and otherwise 2.

        Callers correct for Muon's matrices, which have 1. For a custom optimizer, 2 is a guess.
        """
        return 0 if self.optimizer == "sgd" else 2


class EvalConfig(Section):
    """The `eval` section: how responses to the held-out tasks are sampled."""

    temperature: NonNegative = 0.0
    """The sampling temperature for evaluation. 0 is greedy decoding."""
    top_p: Annotated[Float, Field(gt=0, le=1)] | None = None
    """Nucleus sampling for evaluation. When null, `rollout.top_p`."""
    top_k: NonNegativeInt | None = None
    """Top-k sampling for evaluation. When null, `rollout.top_k`. 0 turns it off."""
    samples_per_prompt: Count = 1
    """Responses sampled for each held-out task."""


class MoeConfig(Section):
    """The `moe` section: options for mixture-of-experts models."""

    aux_coef: NonNegative = 0.0
    """The weight of the auxiliary load-balancing loss. It costs one more forward pass."""
    z_coef: NonNegative = 0.0
    """The weight of the router z-loss, which keeps the routers' logits small. The loss is summed
    over layers."""
    replay: bool = False
    """Routing replay: the learner routes each token to the experts that the sampler chose."""


class MonitorConfig(Section):
    """The `monitor` section: where metrics are sent, in addition to `metrics.jsonl`."""

    loggers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], OneOrMany] = ()
    """The experiment trackers to log to: any of `tensorboard`, `wandb` and `mlflow`. Each needs the
    pip extra of the same name."""
    project: Text = "burnish"
    """The W&B project, and the MLflow experiment."""
    name: Text | None = None
    """The run's name in the trackers and in Prometheus. When null, the run folder's name."""
    port: Annotated[Int, Field(ge=1, le=65535)] | None = None
    """Serve the latest metrics to Prometheus on this port."""
    host: Text = "127.0.0.1"
    """The address that the Prometheus endpoint listens on. It has no authentication."""


class RunConfig(Section):
    """The `run` section: the run folder, the seed and the device."""

    dir: Text | None = None
    """The run folder. When null, a folder in `runs/` that is named after the recipe or config file,
    or else after the model and the data. For a fork, its parent's folder with `-fork` added."""
    seed: NonNegativeInt = 0
    """The seed for shuffling the tasks and for sampling."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`, also for ROCm devices. `auto` uses a GPU if there is one."""
    mirror: Text | None = None
    """A URL such as `s3://bucket/run`, or a folder. The run is copied there at each checkpoint, and
    resumes from that copy if the copy is further along."""
    fork_from: Text | None = None
    """A run or one of its checkpoints to [fork](../concepts/runs.md#forks). The new run continues
    with its settings, weights, optimizer state, step and position in the data. You can change the
    settings."""

    @property
    def path(self) -> Path:
        """The run folder's absolute path."""
        return Path(self.dir or "").expanduser().absolute()


class Config(Section):
    """A run's complete config, with one attribute for each top-level section."""

    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    reward: Rewards = (RewardConfig(name="math"),)
    """The reward function: a built-in name, `file.py:function` or `module:function`; or a list of
    those, or of `{name: ..., weight: ..., OPTION: ...}`, whose weighted sum is the reward. With an
    `env.name` or an agent, the default is no reward function, and any that you give is added to the
    environment's or agent's own reward. `distill` needs no reward."""
    grading: GradingConfig = GradingConfig()
    env: EnvConfig = EnvConfig()
    agent: AgentConfig = AgentConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    task_sampler: TaskSamplerConfig = TaskSamplerConfig()
    callbacks: CallbacksConfig = CallbacksConfig()
    eval: EvalConfig = EvalConfig()
    moe: MoeConfig = MoeConfig()
    parallel: ParallelConfig = ParallelConfig()
    placement: PlacementConfig = PlacementConfig()
    engine: EngineConfig = EngineConfig()
    codec: CodecConfig = CodecConfig()
    monitor: MonitorConfig = MonitorConfig()
    run: RunConfig = RunConfig()

    @property
    def has_agent(self) -> bool:
        """Whether the run trains an agent: a function, a program or a verifiers environment."""
        is_verifiers = (self.env.name or "").startswith(VERIFIERS_PREFIX)
        return bool(self.agent.name or self.agent.command) or is_verifiers

    @property
    def is_multi_turn(self) -> bool:
        """Whether episodes can have several turns, with an environment, tools or an agent."""
        return bool(self.env.name or self.env.tools) or self.has_agent

    @property
    def has_episode_reward(self) -> bool:
        """Whether an environment or an agent may give a reward, so that `reward` is optional."""
        return bool(self.env.name) or self.has_agent

    @property
    def listed_sources(self) -> tuple[SourceConfig, ...]:
        """The entries of `data.train` if it is a list. Only these can have their own rewards."""
        return self.data.train if isinstance(self.data.train, tuple) else ()

    @property
    def has_rewards(self) -> bool:
        """Whether the config names a reward, for the whole run or for a data source."""
        return bool(self.reward) or any(source.reward for source in self.listed_sources)

    @property
    def has_rewards_for_all(self) -> bool:
        """Whether the run names a reward, or else every training source names its own."""
        sources = self.listed_sources
        return bool(self.reward or (sources and all(source.reward for source in sources)))

    @property
    def is_graded(self) -> bool:
        """Whether anything can give the episodes a reward. A distillation run may have none."""
        return self.has_rewards or self.has_episode_reward

    @property
    def needs_agent_reward(self) -> bool:
        """Whether an agent must return a reward, because the run has no `reward` and no teacher."""
        return not self.has_rewards and not self.algorithm.teacher

    @property
    def teacher(self) -> ModelConfig:
        """The model settings with which the distillation teacher is loaded."""
        return ModelConfig(
            name=self.algorithm.teacher,
            vision="auto" if self.model.vision == "auto" else "frozen",
            processor_kwargs=self.model.processor_kwargs,
            trust_remote_code=self.model.trust_remote_code,
        )

    @property
    def eval_sampling(self) -> Sampling:
        """The sampling parameters for evaluation. What `eval` leaves unset comes from `rollout`."""
        own, rollout = self.eval, self.rollout
        top_k = rollout.top_k if own.top_k is None else own.top_k or None
        distribution = Distribution(own.temperature, own.top_p or rollout.top_p, top_k)
        return Sampling(distribution, own.samples_per_prompt, rollout.max_new_tokens, rollout.stop)

    @property
    def ratio_uses_sampler_logprobs(self) -> bool:
        """Whether the PPO ratio's old log-probs are the sampler's, and not the learner's.

        With stale rollouts and no importance correction, only this ratio can correct for the lag.
        """
        uncorrected_lag = self.rollout.max_lag > 0 and self.algorithm.correction == "none"
        return self.algorithm.bypass_mode or uncorrected_lag

    @property
    def separate_samplers(self) -> int:
        """The number of samplers with their own devices. With 0, the learner's devices sample."""
        return len(self.engine.urls) or self.placement.samplers or min(self.rollout.max_lag, 1)

    @property
    def started_samplers(self) -> int:
        """The number of separate samplers that the run starts, and so needs devices for."""
        return 0 if self.engine.urls else self.separate_samplers

    @property
    def devices(self) -> int:
        """The number of devices needed for the learner's ranks and the started samplers."""
        each = self.parallel.sampler_tensor * self.engine.gpus
        return self.parallel.ranks + self.started_samplers * each

    @property
    def samples_on_ranks(self) -> bool:
        """Whether the built-in sampler runs inside the learner's own processes."""
        return self.rollout.engine == "builtin" and not self.separate_samplers

    @property
    def converts_weights(self) -> bool:
        """Whether the training weights must be gathered or converted before sampling."""
        layout, other = self.parallel, self.train.backend != DEFAULT_BACKEND
        return layout.ranks > 1 or layout.offload == "parameters" or other

    @property
    def can_reuse_activations(self) -> bool:
        """Whether the settings let an update reuse the activations of its rollout."""
        shares_model = self.samples_on_ranks and not self.converts_weights
        differs = self.model.lora.rank or self.codec.on or self.algorithm.offline
        return shares_model and self.model.kernels == "auto" and not differs

    @property
    def may_switch_to_plain_kernels(self) -> bool:
        """Whether a diagnosis can suggest `model.kernels=plain`: it is valid, and not yet set."""
        return self.model.kernels != "plain" and not self.rollout.reuse_tokens

    @property
    def may_add_correction(self) -> bool:
        """Whether a diagnosis can suggest `algorithm.correction`: it is valid, and not yet set."""
        is_off = self.algorithm.correction == "none" and not self.algorithm.bypass_mode
        return is_off and self.codec.name in ("none", "quant")

    @property
    def has_workers(self) -> bool:
        """Whether the models live in worker processes, apart from the training loop."""
        return self.converts_weights or not self.samples_on_ranks or bool(self.placement.ray)
