"""The `json_schema`, `format` and `length` rewards, which grade a response's form only."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self

from pydantic import Field, field_validator, model_validator

from burnish.chat.thinking import after_thinking, whole_reply
from burnish.config.fields import Count, OneOrMany, Text
from burnish.errors import first_line
from burnish.rewards.builtin import BuiltinReward, fenced_blocks
from burnish.types import Task


class JsonSchema(BuiltinReward):
    """The `json_schema` reward: 1 if the response is JSON that is valid under a schema."""

    score_range = (0, 1)
    column_names: ClassVar[tuple[str, ...]] = ("schema",)

    given: Any = Field(None, alias="schema")
    """The JSON schema, or the path of a file that holds it. When null, the schema comes from the
    row's `schema` column, or else from the row's answer."""

    @field_validator("given")
    @classmethod
    def _load_schema(cls, given: Any) -> Any:
        try:
            schema = Path(given).expanduser().read_bytes() if isinstance(given, str) else given
        except OSError as error:
            raise ValueError(f"cannot be read: {error.strerror}") from None
        return None if schema is None else _validator(schema).schema

    def check(self, task: Task) -> None:
        self._validator_for(task.columns, task.answer)

    def __call__(
        self, response: str, prompt_text: str, columns: Mapping[str, Any], answer: Any = None
    ) -> bool:
        validator = self._validator_for(columns, answer)
        text = after_thinking(response, prompt_text) or ""
        blocks = fenced_blocks(text)
        try:
            value = json.loads(
                blocks[0][1] if len(blocks) == 1 else text, parse_constant=_reject_constant
            )
        except (ValueError, RecursionError):
            return False
        try:
            return validator.is_valid(value)
        except RecursionError:
            return False

    def _validator_for(self, columns: Mapping[str, Any], answer: Any) -> Any:
        return _validator(columns.get("schema") or answer if self.given is None else self.given)


class Format(BuiltinReward):
    """The `format` reward: 1 if the response is one non-empty block for each of `tags`, in order.

    A block is `<tag>...</tag>`. Only whitespace may be outside the blocks.
    """

    score_range = (0, 1)

    tags: Annotated[tuple[Text, ...], OneOrMany, Field(min_length=1)] = ("think", "answer")

    def __call__(self, response: str, finish: str, prompt_text: str) -> bool:
        delimiters = [delimiter for tag in self.tags for delimiter in (f"<{tag}>", f"</{tag}>")]
        pattern = f"({'|'.join(map(re.escape, delimiters))})"
        parts = re.split(pattern, whole_reply(response, prompt_text))
        outside, inside = parts[::4], parts[2::4]
        well_formed = parts[1::2] == delimiters and all(map(str.strip, inside))
        return finish == "stop" and well_formed and not "".join(outside).strip()


class Length(BuiltinReward):
    """The `length` reward: 0 up to a length of `free`, then falling linearly to -1 at `limit`."""

    score_range = (0, 0)  # A penalty says nothing about how hard a task is.

    limit: Count
    free: Annotated[int, Field(ge=0)] = 0
    unit: Literal["tokens", "words", "characters"] = "tokens"

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.free >= self.limit:
            raise ValueError("`free` should be under `limit`")
        return self

    def __call__(self, response: str, response_ids: list[int]) -> float:
        if self.unit == "tokens" and response and not response_ids:
            raise ValueError("there are no tokens to count: set the option `unit` to `words`")
        units = {
            "tokens": len(response_ids),
            "words": len(response.split()),
            "characters": len(response),
        }
        over = min(max(units[self.unit], self.free), self.limit) - self.free
        return -over / (self.limit - self.free) or 0.0


def _validator(schema: Any) -> Any:
    import jsonschema
    import referencing

    try:
        schema = json.loads(schema) if isinstance(schema, str | bytes) else schema
        if not isinstance(schema, dict):
            raise ValueError(f"it is {schema!r:.60}")
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
    except (ValueError, jsonschema.SchemaError) as error:
        raise ValueError(f"the schema is not valid ({first_line(error)})") from None
    # Without an explicit registry, jsonschema would fetch the URL of a $ref.
    return kind(schema, registry=referencing.Registry())


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
