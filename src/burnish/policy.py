"""`burnish.Policy`: sampling and training as separate calls, for a loop of the user's own.

Modules that need torch are imported inside the methods, so that `import burnish` stays fast.
"""

from __future__ import annotations

import logging
import math
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from burnish.errors import UserError, first_line
from burnish.images import ImageToken, plain_ids
from burnish.redaction import redacting_errors
from burnish.types import FinishReason, Request, Sampling, Task, TokenIds, Trajectory

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.launch.policy_models import PolicyModels

log = logging.getLogger(__name__)

_STATE_FOLDER, _POLICY_FILE = "checkpoint", "policy.json"


@dataclass(frozen=True)
class Sample:
    """A prompt and one response to it. To train on your own tokens, give the first two fields."""

    prompt_ids: Sequence[int]
    """The prompt's tokens, after any chat template."""
    response_ids: Sequence[int]
    """The tokens that are scored and trained on, including any end token."""
    logprobs: Sequence[float] = ()
    """The sampler's log-prob of each response token, at `temperature`."""
    text: str = ""
    """The response, as a reward function would receive it."""
    finish: FinishReason = "stop"
    """`stop` for an end token or a stop string, and `length` for the token limit."""
    temperature: float | None = None
    """The temperature that it was sampled at. None for your own tokens."""


class Policy:
    """A model that you sample from and train in your own loop.

        with burnish.Policy("HuggingFaceTB/SmolLM2-135M-Instruct", train={"lr": 1e-5}) as policy:
            (samples,) = policy.sample(["What is 17 + 9?"])
            advantages = [float("26" in sample.text) - 0.5 for sample in samples]
            policy.forward_backward(samples, lambda logprob: -logprob, weight=advantages)
            policy.optim_step()

    `model` and the other keywords are sections of the config, as in `burnish.train`. With
    `parallel`, the model lives in worker processes, which end with the policy or with this process.
    With `reference`, the initial model is kept for `logprobs`. A policy is not thread-safe.
    """

    def __init__(self, model: Any, *, reference: bool = False, **settings: Any) -> None:
        from burnish.launch.policy_models import load_policy_config, open_policy_models

        with _reporting(), ExitStack() as stack:
            self._config, given = load_policy_config({"model": model, **settings}, reference)
            self._models: PolicyModels | None = open_policy_models(self._config, given, stack)
            self._release = weakref.finalize(self, stack.pop_all().close)
        self._tokenizer = self._models.chat.tokenizer
        self._step = 0
        self._prompts_sampled = 0
        """The number of prompts sampled since the last optimizer step. It is part of the next
        prompt's random seed."""
        self._version = 0
        """The number of weight changes so far. Unlike the step, `load` never lowers it."""
        self._has_gradient = False

    @property
    def step(self) -> int:
        """The number of optimizer steps so far, including those before a `load`."""
        return self._step

    @property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._tokenizer

    def sample(
        self,
        prompts: Sequence[str | Sequence[Mapping[str, Any]] | Sequence[int]],
        *,
        samples_per_prompt: int | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> list[list[Sample]]:
        """Sample from the current weights, and return a group of samples for each prompt.

        A prompt is a user's message, a list of chat messages, or token ids, which are used as they
        are. The keywords default to those of the `rollout` section. Samples at another temperature
        are for evaluation, and `forward_backward` refuses them.
        """
        from burnish.rollout.plain_sampling import sample_all

        with self._using() as models:
            sampling = self._resolve_sampling(
                samples_per_prompt=samples_per_prompt,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                stop=stop,
            )
            if isinstance(prompts, str):
                raise UserError("`prompts` should be a list. For one prompt, pass `[prompt]`.")
            requests, size = [], sampling.samples
            for index, prompt in enumerate(prompts):
                ids = _encode_prompt(models, prompt, f"prompts[{index}]")
                _check_length(models, f"prompts[{index}]", len(ids), sampling.max_new_tokens)
                # These are the seeds of `burnish.train`, whose steps count from 1.
                group = (self._config.run.seed, self._step + 1, self._prompts_sampled + index)
                requests += [Request(ids, sampling, (*group, n), group=group) for n in range(size)]
            models.sampler.load(models.learner.weights(), self._version)
            samples = [
                _to_sample(models, x, sampling) for x in sample_all(models.sampler, requests)
            ]
            self._prompts_sampled += len(samples) // size
            return [samples[start : start + size] for start in range(0, len(samples), size)]

    def logprobs(self, samples: Sequence[Sample], *, reference: bool = False) -> list[Tensor]:
        """Return each sample's log-probs, [response tokens] on the CPU, with no gradient.

        They are those of the current weights or, with `reference`, of the initial ones.
        """
        with self._using() as models:
            scorer = models.reference if reference else models.learner
            if scorer is None:
                raise UserError("There is no reference model. Use `Policy(..., reference=True)`.")
            return [scores.logprob for scores in scorer.score(_to_trajectories(models, samples))]

    def forward_backward(
        self,
        samples: Sequence[Sample],
        loss: Callable[..., Any],
        *,
        weight: Any = 1.0,
        **inputs: Any,
    ) -> dict[str, float]:
        """Add the gradient of the sum of `weight * loss` over all response tokens.

        `loss` is called for each sample. It may take `logprob`, `entropy` and any of your `inputs`
        by name, as [response tokens] tensors. It returns a value for each token, and optionally a
        dict of metrics. `weight` and each input are a number, or have an entry for each sample: a
        number, or one for each token. Returns the weighted sum as `loss`, and each metric's mean
        over the tokens.
        """
        from burnish.algorithms.sample_loss import SampleLoss, make_sample_examples

        with self._using() as models:
            trajectories = _to_trajectories(models, samples)
            _check_temperatures(samples, self._config.rollout.distribution.temperature)
            objective = SampleLoss(loss, inputs, sum(len(x.response_ids) for x in trajectories))
            examples = make_sample_examples(trajectories, weight, inputs)
            first, self._has_gradient = not self._has_gradient, False
            try:
                metrics = models.learner.accumulate(examples, objective, first)
            except BaseException as error:
                if not first:  # Part of this call's gradient is mixed into the earlier one.
                    error.add_note("The gradient since the last `optim_step` has been discarded.")
                raise
            self._has_gradient = True
            return metrics

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Clip and apply the accumulated gradient, at the rate `lr` or `train.lr`, and clear it.

        Returns `grad_norm`, the norm before clipping. If that is not finite, no weight changes.
        """
        from burnish.config.load import validate

        with self._using() as models:
            train = self._config.train if lr is None else validate({"train.lr": lr}, False).train
            if not self._has_gradient:
                raise UserError(
                    "There is no gradient. Call `forward_backward` before `optim_step`."
                )
            self._has_gradient, self._version = False, self._version + 1
            # Count the step before running it, because workers finish it even after Ctrl-C.
            self._step, self._prompts_sampled = self._step + 1, 0
            metrics = models.learner.step(train.lr)
            if not math.isfinite(metrics["grad_norm"]):
                log.warning("Step %d: the gradient was not finite, so it was skipped.", self._step)
            return metrics

    def save(self, folder: str | os.PathLike[str], *, optimizer: bool = True) -> Path:
        """Write the model to a new folder, for `from_pretrained`, and return that folder.

        Any LoRA adapter is merged in. With `optimizer`, the subfolder `checkpoint` holds what
        `load` needs to resume. That is the only place where the adapter itself is saved.
        """
        from burnish.runs.atomic import atomic_output
        from burnish.runs.checkpoints import CHECKPOINT_MANIFEST, write_manifest
        from burnish.runs.formats import stamped

        with self._using() as models:
            target = Path(folder).expanduser().resolve()
            if target.exists() and not (target.is_dir() and not any(target.iterdir())):
                raise UserError(f"{target} is not an empty folder. Save to a new one.")
            with atomic_output(target) as partial:
                partial.mkdir()
                models.require_shared(partial)
                models.learner.export(partial)
                if optimizer:
                    (state := partial / _STATE_FOLDER).mkdir()
                    if finish := models.learner.save(state):
                        finish()
                    fields = {
                        "prompts_sampled": self._prompts_sampled,
                        "settings": models.checkpoint_settings,
                    }
                    (state / _POLICY_FILE).write_text(stamped(fields), encoding="utf-8")
                    write_manifest(state / CHECKPOINT_MANIFEST, self._step)
            return target

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Restore the weights, the optimizer and `step` from `save`, and drop any gradient."""
        from burnish.runs.checkpoints import CHECKPOINT_MANIFEST, read_manifest, verify_checkpoint
        from burnish.runs.formats import read_stamped

        with self._using() as models:
            state = Path(folder).expanduser().absolute() / _STATE_FOLDER
            if not state.is_dir():
                raise UserError(
                    f"There is no checkpoint at {state}. `load` needs a folder from `save`, with "
                    "the optimizer. To start from a model's weights alone, pass it to `Policy`."
                )
            verify_checkpoint(state)
            models.require_shared(state)
            manifest = read_manifest(state / CHECKPOINT_MANIFEST)
            assert manifest
            fields = read_stamped(state / _POLICY_FILE)
            _check_checkpoint_fits(state, fields["settings"], models.checkpoint_settings)
            try:
                models.learner.restore(state)
            except BaseException as error:
                self.close()  # Some of the weights may have been overwritten.
                if not isinstance(error, Exception):
                    raise
                raise UserError(
                    f"The checkpoint {state} cannot be loaded: {first_line(error).rstrip('.')}. "
                    "Create a new policy with the model, LoRA and optimizer that it was saved from."
                ) from error
            self._has_gradient, self._version = False, self._version + 1
            self._step, self._prompts_sampled = manifest.step, int(fields["prompts_sampled"])

    def close(self) -> None:
        """Stop any workers and release the model, without saving. Leaving `with` does the same."""
        self._models = None
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _using(self) -> Iterator[PolicyModels]:
        from burnish.model.device import use_device

        if (models := self._models) is None:
            raise UserError("This policy has been closed. Create a new `burnish.Policy`.")
        try:
            with _reporting(), use_device(models.device):
                yield models
        except Exception as error:
            if models.has_failed:
                self.close()
                error.add_note("The ranks cannot go on, so the policy has been closed.")
            raise

    def _resolve_sampling(self, **changes: Any) -> Sampling:
        """Return the `rollout` sampling parameters, overridden by `changes` that are not None."""
        from burnish.config.load import validate

        own = self._config.rollout
        values = own.model_dump() | {key: x for key, x in changes.items() if x is not None}
        new = validate({f"rollout.{key}": x for key, x in values.items()}, whole=False).rollout
        # Samples at another temperature are for evaluation. They must not replace the cached
        # activations that the next update reuses.
        for_training = new.distribution == own.distribution
        limits = new.samples_per_prompt, new.max_new_tokens, new.stop
        return Sampling(new.distribution, *limits, for_training)


@contextmanager
def _reporting() -> Iterator[None]:
    """Show log messages on standard error, and remove secrets from them and from errors."""
    from burnish.telemetry.console import logging_to, plain_console

    with redacting_errors(), logging_to(plain_console(stderr=True)):
        yield


def _encode_prompt(models: PolicyModels, prompt: Any, name: str) -> TokenIds:
    """Apply the chat template to text or messages. Anything else must be token ids."""
    from burnish.chat.image_parts import list_images, load_images
    from burnish.chat.messages import parse_messages

    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    if isinstance(prompt, Mapping):
        raise UserError(f"`{name}` is a dict, but should be text, a list of messages or token ids.")
    if is_chat:
        try:
            prompt = load_images(parse_messages([*prompt]), Path())
        except ValueError as error:
            raise UserError(f"`{name}` {error}.") from None
    if is_chat or isinstance(prompt, str):
        images = tuple(list_images(prompt)) if is_chat else ()
        (prompt,) = models.chat.encode([Task(prompt, None, {}, name, images=images)])
    return _check_token_ids(models, prompt, name)


def _check_token_ids(models: PolicyModels, tokens: Any, name: str) -> TokenIds:
    try:
        ids = tuple(t if isinstance(t, ImageToken) else operator.index(t) for t in tokens)
    except TypeError:
        raise UserError(f"`{name}` should be a list of token ids.") from None
    if not ids:
        raise UserError(f"`{name}` has no tokens.")
    if min(plain_ids(ids)) < 0 or max(ids) >= models.vocab_size:
        raise UserError(
            f"`{name}` has a token id outside the model's vocabulary, which is 0 to "
            f"{models.vocab_size - 1}."
        )
    return ids


def _check_length(models: PolicyModels, name: str, prompt: int, response: int) -> None:
    if prompt + response > models.max_length:
        raise UserError(
            f"`{name}` is too long: {prompt} prompt tokens and {response} response tokens are over "
            f"the limit of {models.max_length}. That is `data.max_prompt_tokens` plus "
            "`rollout.max_new_tokens`, or the model's context length if that is lower."
        )


def _to_sample(models: PolicyModels, x: Trajectory, sampling: Sampling) -> Sample:
    text = models.chat.parse_reply(x.response_ids, x.prompt_text, ()).text
    temperature = sampling.distribution.temperature
    return Sample(x.prompt_ids, x.response_ids, x.logprobs, text, x.finish, temperature)


def _check_temperatures(samples: Sequence[Sample], temperature: float) -> None:
    """Raise `UserError` if a sample's temperature differs from the training `temperature`."""
    for index, sample in enumerate(samples):
        if sample.temperature not in (None, temperature):
            raise UserError(
                f"`samples[{index}]` was sampled at temperature {sample.temperature}, but a loss "
                f"gets log-probs at `rollout.temperature`, which is {temperature}. Sample at that "
                "temperature, or pass `Sample(sample.prompt_ids, sample.response_ids)` to train "
                "on the tokens off-policy."
            )


def _check_checkpoint_fits(
    state: Path, saved: Mapping[str, Any], current: Mapping[str, Any]
) -> None:
    """Refuse a checkpoint from another base model, other LoRA settings or another optimizer."""
    if not (key := next((key for key in current if saved[key] != current[key]), None)):
        return
    cause = f"`{key}` was {saved[key]!r}, and is now {current[key]!r}"
    if key == "model.name":
        cause = "its adapter was trained on a base model with other weights or another tokenizer"
    raise UserError(
        f"The checkpoint {state} cannot be loaded: {cause}. Create the policy as it was first "
        "created, on the initial model and not on the saved one."
    )


def _to_trajectories(models: PolicyModels, samples: Sequence[Sample]) -> list[Trajectory]:
    """Check the user's samples, and convert them to what the learner takes."""
    if isinstance(samples, Sample):
        raise UserError("`samples` should be a list. For one sample, pass `[sample]`.")
    trajectories = []
    for index, sample in enumerate(samples):
        name = f"samples[{index}]"
        if not isinstance(sample, Sample):
            raise UserError(
                f"`{name}` is a {type(sample).__name__}, and not a `burnish.Sample`. Join the "
                "groups that `sample` returns into one list."
            )
        prompt = _check_token_ids(models, sample.prompt_ids, f"{name}.prompt_ids")
        response = _check_token_ids(models, sample.response_ids, f"{name}.response_ids")
        _check_length(models, name, len(prompt), len(response))
        trajectories.append(Trajectory.from_tokens(prompt, response))
    return trajectories
