"""The loss of `Policy.forward_backward`: the user's function, applied to one sample at a time.

The function never sees two samples together, so it cannot depend on how a batch is split.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.errors import BrokenComponent, UserError, did_you_mean, first_line
from burnish.plugins.calling import Signature
from burnish.plugins.serialization import SerializedFunction, serialize_function, unwrap_callable
from burnish.types import Example, ExampleSegments, LossTerms, Scores, Trajectory


class SampleSignals(NamedTuple):
    """The per-token inputs of a `SampleLoss`, in float32."""

    weight: Tensor
    """[tokens]"""
    inputs: Tensor
    """[tokens, inputs], with one column for each of the `names` given to `SampleLoss`."""


class SampleLoss:
    """A `Loss` that calls the user's function on each sample, and sums its weighted results."""

    def __init__(self, function: Callable[..., Any], names: Collection[str], tokens: int) -> None:
        """`names` lists the user's own inputs. Each metric's sum is divided by `tokens`."""
        if not callable(function):
            raise UserError("`loss` should be a function, such as `lambda logprob: -logprob`.")
        self._function, self._names, self._tokens = function, list(names), tokens
        self._where = f"The loss `{unwrap_callable(function).__name__}`"
        self._signature = Signature(function, self._where)
        for name in names:
            if name in Scores._fields:
                raise UserError(f"`{name}` comes from the model. Give your input another name.")
            if name not in self._signature.names and not self._signature.has_var_kwargs:
                raise UserError(f"{self._where} does not take the input `{name}`.")
        if "weight" in self._signature.names:
            raise UserError(
                f"{self._where} takes `weight`, which `forward_backward` applies itself."
            )
        available = [*Scores._fields, *names]
        for name in self._signature.required:
            if name not in available:
                raise UserError(
                    f"{self._where} takes `{name}`, which is not among the inputs of "
                    f"`forward_backward`. {did_you_mean(name, available)}"
                )

    def __call__(
        self, scores: Scores, signals: SampleSignals, samples: ExampleSegments
    ) -> LossTerms:
        columns = scores._asdict() | dict(zip(self._names, signals.inputs.T, strict=True))
        losses, metrics = [], defaultdict[str, list[Tensor]](list)
        for values in zip(*(x.split(samples.lengths) for x in columns.values()), strict=True):
            loss, extras = self._call_on_sample(dict(zip(columns, values, strict=True)))
            losses.append(loss)
            for name, value in extras.items():
                metrics[name].append(torch.as_tensor(value).to(loss).detach().expand_as(loss))
        means = {name: torch.cat(values).sum() / self._tokens for name, values in metrics.items()}
        return LossTerms((signals.weight * torch.cat(losses)).sum(), means)

    def __reduce__(self) -> tuple[Any, ...]:
        """Send the function to a worker by value, since its node may not have the user's files."""
        try:
            return _rebuild, (serialize_function(self._function), self._names, self._tokens)
        except Exception as error:
            raise UserError(
                f"{self._where} cannot be copied to the workers ({first_line(error)}). It should "
                "not refer to the policy, an open file or a lock."
            ) from None

    def _call_on_sample(self, arguments: dict[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        result = self._signature.call_component(arguments)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        shape = arguments["logprob"].shape
        if not isinstance(loss, Tensor) or loss.shape != shape:
            found = (
                f"the shape {[*loss.shape]}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise BrokenComponent(
                f"{self._where} should return a tensor with one value for each token, of the shape "
                f"{[*shape]}, but returned {found}. To take a mean, pass `weight` to "
                "`forward_backward`."
            )
        if not loss.requires_grad:
            raise BrokenComponent(
                f"{self._where} has no gradient. It should depend on `logprob` or `entropy`."
            )
        if not isinstance(metrics, dict) or not all(
            name != "loss"
            and (isinstance(x, int | float) or (isinstance(x, Tensor) and x.shape in ((), shape)))
            for name, x in metrics.items()
        ):
            raise BrokenComponent(
                f"{self._where} should give its metrics as a dict of numbers, or of tensors with "
                "one value for each token. None may be named `loss`."
            )
        return loss, metrics


def _rebuild(function: bytes, names: list[str], tokens: int) -> SampleLoss:
    return SampleLoss(SerializedFunction(function).function, names, tokens)


def make_sample_examples(
    trajectories: Sequence[Trajectory], weight: Any, inputs: Mapping[str, Any]
) -> list[Example]:
    """Build an example from each trajectory, with its part of `weight` and of each input."""
    lengths = [len(trajectory.response_ids) for trajectory in trajectories]
    columns = [_per_token(name, x, lengths) for name, x in {"weight": weight, **inputs}.items()]
    tables = (torch.stack(row, dim=1) for row in zip(*columns, strict=True))
    return [
        Example([trajectory], SampleSignals(table[:, 0], table[:, 1:]))
        for trajectory, table in zip(trajectories, tables, strict=True)
    ]


def _per_token(name: str, value: Any, lengths: Sequence[int]) -> list[Tensor]:
    """Expand a number, or an entry for each sample, to a [tokens] tensor for each sample."""
    is_number = isinstance(value, int | float) or getattr(value, "ndim", None) == 0
    entries = [value] * len(lengths) if is_number else value
    if not isinstance(entries, Collection) or len(entries) != len(lengths):
        raise UserError(
            f"`{name}` should be a number, or have one entry for each of the {len(lengths)} "
            "samples."
        )
    tensors = []
    for index, (entry, length) in enumerate(zip(entries, lengths, strict=True)):
        try:
            tensor = torch.as_tensor(entry, dtype=torch.float32, device="cpu").detach()
        except (TypeError, ValueError, RuntimeError):
            tensor = None
        if tensor is None or tensor.shape not in ((), (length,)):
            raise UserError(
                f"`{name}[{index}]` should be a number, or have one number for each of that "
                f"sample's {length} response tokens."
            )
        if not tensor.isfinite().all():
            raise UserError(f"`{name}[{index}]` is not finite (NaN or infinite).")
        tensors.append(tensor.expand(length))
    return tensors
