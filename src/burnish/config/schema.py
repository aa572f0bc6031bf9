"""Every setting, with its type, default and meaning. `docs/config.md` is generated from this."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _only(supported: int | None) -> AfterValidator:
    """For a key whose other values ask for something that Burnish cannot do."""

    def check(value: int | None) -> int | None:
        if value != supported:
            raise ValueError(f"is not supported: it can only be {json.dumps(supported)}")
        return value

    return AfterValidator(check)


Int = Annotated[int, BeforeValidator(_number)]
Float = Annotated[float, BeforeValidator(_number)]
Count = Annotated[Int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
Share = Annotated[Float, Field(ge=0, le=1)]
Beta = Annotated[Float, Field(ge=0, lt=1)]
One = Annotated[Int, _only(1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class LoraConfig(Section):
    rank: Annotated[Int | None, _only(None)] = None
    """Only null is supported: every weight is trained."""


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
    train: Text | None = None
    """A `.jsonl` or `.parquet` file of tasks, or a `builtin:` set. Required."""
    val: Text | None = None
    """Held-out tasks. When null, they are cut from `data.train`."""
    val_fraction: Annotated[Float, Field(ge=0, lt=1)] = 0.05
    """The share of distinct prompts to cut when there is no `data.val`: rounded down, and at most
    256 of them."""
    prompt_key: Text | None = None
    """The prompt's column. When null: `prompt`, `question`, `problem` or `messages`."""
    answer_key: Text | None = None
    """The reference answer's column. When null: `answer`, `solution` or `ground_truth`."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message of its own."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    max_prompt_tokens: Count | None = None
    """The longest prompt, after the template. Whatever this says, a prompt must leave room for
    `rollout.max_new_tokens` in the model's context."""
    overlong: Literal["drop", "error"] = "drop"
    """What a longer prompt causes: it is dropped and counted, or the run is refused."""
    shuffle: bool = True
    """Take the tasks in a new order on each pass."""


class RewardConfig(Section):
    name: Text
    weight: Float = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class GradingConfig(Section):
    max_error_rate: Share = 0.5
    """Save and stop when the reward function breaks on more than this share of the responses of
    a step or an evaluation."""


class AlgorithmConfig(Section):
    name: Literal["grpo"] = "grpo"
    """The algorithm."""
    kl_coef: Annotated[Float, Field(ge=0)] = 0.0
    """The weight of the KL divergence from the initial model. Above 0, a second copy is loaded."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: Annotated[Float, Field(ge=0)] = 0.2
    """The probability ratio is clipped above at 1 plus this."""


class RolloutConfig(Section):
    prompts_per_step: Count = 8
    """Tasks in a step."""
    samples_per_prompt: Count = 8
    """Responses to each task: the size of a group."""
    max_new_tokens: Count = 256
    """The longest response, its end token included."""
    temperature: Annotated[Float, Field(ge=0)] = 1.0
    """Logits are divided by this. 0 takes the likeliest token."""
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    """Keep the fewest likeliest tokens that hold this much probability."""
    top_k: Count | None = None
    """Keep this many likeliest tokens, before `top_p` applies."""
    stop: Annotated[tuple[Text, ...], BeforeValidator(_listed)] = ()
    """Strings that end a response. The response keeps the token that completes one."""
    cache_tokens: Count | None = None
    """The most tokens that the KV cache holds. When null, it follows the device's memory."""
    reuse_tokens: Annotated[Int, Field(ge=0)] | None = None
    """The most tokens whose matrix products the sampler keeps for the update, in float32 on a CPU.
    When null, it follows the memory, up to 4 GiB. It changes only the gradient's last bits."""
    engine: Literal["builtin"] = "builtin"
    """The sampler."""
    max_lag: Annotated[Int, _only(0)] = 0
    """How many steps old the sampler's weights may be. Only 0 is supported."""


class TrainConfig(Section):
    steps: Annotated[Int, Field(ge=0)] = 100
    """Rounds of sampling, grading and updating."""
    lr: Annotated[Float, Field(ge=0)] = 1e-6
    """The peak learning rate."""
    warmup_steps: Annotated[Int, Field(ge=0)] = 0
    """Steps over which the rate rises in a line to its peak."""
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
    """Applies to matrices, not to biases and norms."""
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
    """How many checkpoints with the highest `val/reward` stay as well. An evaluation that ranks
    among them is saved, whatever `save_every` says."""
    backend: Literal["torch"] = "torch"
    """The learner."""


class EvalConfig(Section):
    temperature: Annotated[Float, Field(ge=0)] = 0.0
    """0 takes the likeliest token. The other sampling settings are those of `rollout`."""
    samples_per_prompt: Count = 1
    """Responses to each held-out task."""


class ParallelConfig(Section):
    data: One = 1
    """Data-parallel ranks. Only 1 is supported."""
    tensor: One = 1
    """Tensor-parallel ranks. Only 1 is supported."""
    pipeline: One = 1
    """Pipeline stages. Only 1 is supported."""
    context: One = 1
    """Context-parallel ranks. Only 1 is supported."""
    expert: One = 1
    """Expert-parallel ranks. Only 1 is supported."""


class CodecConfig(Section):
    name: Literal["none"] = "none"
    """What compresses the traffic between pipeline stages. Only `none` is supported."""
    p: Beta = 0.95
    """The share of values that a codec drops."""


class RunConfig(Section):
    dir: Text | None = None
    """The run folder. When null: `runs/` and the name of the recipe or config file, or else of
    the model and the data."""
    seed: Annotated[Int, Field(ge=0)] = 0
    """Seeds the order of the tasks, and the sampling."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`; ROCm devices go by `cuda` too. `auto` takes a GPU if there is
    one."""


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    reward: Annotated[tuple[RewardConfig, ...], BeforeValidator(_listed)] = (
        RewardConfig(name="math"),
    )
    """A built-in name, `file.py:function` or `module:function`; or a list of those, or of
    `{name: ..., weight: ...}`, whose weighted sum is the reward."""
    grading: GradingConfig = GradingConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    parallel: ParallelConfig = ParallelConfig()
    codec: CodecConfig = CodecConfig()
    run: RunConfig = RunConfig()

    @field_validator("reward")
    @classmethod
    def _some_reward(cls, parts: tuple[RewardConfig, ...]) -> tuple[RewardConfig, ...]:
        if not parts:
            raise ValueError("should name at least one reward")
        return parts

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.rollout.samples_per_prompt < 2:
            raise ValueError(
                "`rollout.samples_per_prompt` must be 2 or more: GRPO learns by comparing the "
                "responses to one prompt"
            )
        if self.train.minibatches > self.rollout.prompts_per_step:
            raise ValueError(
                "`train.minibatches` must not exceed `rollout.prompts_per_step`: a minibatch "
                "holds whole groups"
            )
        if self.eval.samples_per_prompt > 1 and self.eval.temperature == 0:
            raise ValueError(
                "`eval.samples_per_prompt` above 1 needs an `eval.temperature` above 0: greedy "
                "responses are all the same"
            )
        if self.train.min_lr_ratio and self.train.schedule == "constant":
            raise ValueError("`train.min_lr_ratio` needs `train.schedule` to be linear or cosine")
        return self
