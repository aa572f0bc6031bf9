"""What the start-up checks share: the tolerance, the comparison, and the report of a failure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.errors import first_line, is_out_of_memory
from burnish.model.env_vars import environment_variable
from burnish.types import TokenIds

TOLERANCE = 1e-4
"""The largest relative error (see `distance`) that a check accepts in float32."""
PROMPT_LENGTH, RESPONSE_LENGTH = 6, 3
"""The lengths in tokens of the prompt and the response in a start-up check's test input."""


class CheckFailed(Exception):
    """A start-up check failed. The message is a clause, such as "its logits are off"."""


def find_failure(check: Callable[[], None]) -> str | None:
    """Run `check`, and return why it failed, or None. Out-of-memory errors propagate."""
    try:
        check()
    except (CheckFailed, NotImplementedError) as failure:
        return str(failure)
    except Exception as error:  # An unsupported architecture can raise any kind of error.
        if is_out_of_memory(error):
            raise
        return f"the probe raised {type(error).__name__} ({first_line(error)})"
    return None


def distance(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error, norm(actual - expected) / norm(expected)."""
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def require_small_error(what: str, error: float, tolerance: float = TOLERANCE) -> None:
    """Raise `CheckFailed` if `error` exceeds `tolerance` or is NaN.

    `what` is a plural noun for the message, such as "logits".
    """
    if not error <= tolerance:
        raise CheckFailed(f"its {what} are off by {error:.1e}")


@contextmanager
def in_full_precision() -> Iterator[None]:
    """Disable TF32 inside this context, since its rounding error would exceed `TOLERANCE`.

    Some containers enable TF32 for matmuls. It is the default for cuDNN's convolutions and for the
    Triton kernels of other libraries, both of which hybrid models use.
    """
    backends: Any = torch.backends
    operators = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv)
    precisions = [operator.fp32_precision for operator in operators]
    for operator in operators:
        operator.fp32_precision = "ieee"
    # Torch has an old and a new setting for matmul precision, and raises an error if the old one is
    # read while they disagree. The old one can always be read at this point.
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with environment_variable("TRITON_F32_DEFAULT", "ieee"):
            yield
    finally:
        torch.set_float32_matmul_precision(older)
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision


def probe_sequences(module: PreTrainedModel) -> list[TokenIds]:
    """Return three short sequences: two share a prompt, and the third shares its first tokens."""
    vocabulary = module.config.get_text_config().vocab_size
    length = PROMPT_LENGTH + RESPONSE_LENGTH
    tokens = [(7 + 5 * index) % vocabulary for index in range(3 * length)]
    first, second, third = (tuple(tokens[i * length : (i + 1) * length]) for i in range(3))
    return [first, first[:PROMPT_LENGTH] + second[PROMPT_LENGTH:], first[:2] + third[2:]]
