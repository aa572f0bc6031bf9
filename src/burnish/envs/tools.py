"""Turns a Python function into a tool: builds or checks its JSON schema, and validates calls."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from burnish.chat.image_files import is_image_object
from burnish.chat.image_parts import IMAGE_MARK, split_content
from burnish.chat.literals import to_text
from burnish.config.fields import PluginConfig
from burnish.envs.schemas import (
    ArgumentValidator,
    make_tool_schema,
    parse_tool_schema,
    remove_titles,
)
from burnish.errors import UserError, first_line
from burnish.plugins.awaiting import await_if_needed
from burnish.plugins.calling import Signature
from burnish.plugins.finding import PassedObjects, find
from burnish.plugins.options import configure
from burnish.plugins.serialization import unwrap_callable

BUILTIN = {
    "calculator": "burnish.envs.builtin:calculator",
    "python": "burnish.envs.builtin:Python",
}

_SECTION = re.compile(r"^(Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^( +)(\w+)(?: \(.*?\))?: *(.*(?:\n\1 .*)*)", re.MULTILINE)


class ToolError(Exception):
    """A tool on an MCP or OpenEnv server reported a failure. The model is shown the message."""


class ServerLost(Exception):
    """A tool's server is unreachable. The model is not at fault, so the episode crashes."""


class Tool:
    """A function that the model can call.

    Its `schema` is the option `tool_schema`, or else comes from its type hints and docstring.
    """

    def __init__(self, config: PluginConfig, given: PassedObjects) -> None:
        where = f"The tool `{config.name}`"
        found = find(config.name, "env.tools", given, BUILTIN)
        self.config, options = config, dict(config.options)
        schema = options.pop("tool_schema", None)
        self.function, self._options = configure(found, options, where)
        Signature(self.function, where).check_options(self._options)
        self._validate: Callable[[Mapping[str, Any]], Mapping[str, Any]]
        if schema is None:
            self._describe_from_hints(where)
        else:
            self._describe_from_schema(schema, where)
        self.name: str = self.schema["function"]["name"]

    def call(self, arguments: Mapping[str, Any]) -> str | list[dict[str, Any]]:
        """Run the function, and return its result as text, or as parts if it has images.

        Invalid arguments raise `ValueError`.
        """
        result = await_if_needed(self.function(**self._validate(arguments), **self._options))
        parts = to_parts(result, is_image_object) or _to_json_parts(result)
        return parts if any("image" in part for part in parts) else parts[0]["text"]

    def _describe_from_schema(self, schema: Any, where: str) -> None:
        self.schema = parse_tool_schema(schema, where)
        parameters = self.schema["function"]["parameters"]
        self._validate = ArgumentValidator(parameters, where)
        names = dict.fromkeys(parameters.get("properties", ()))
        try:
            inspect.signature(self.function).bind(**names, **self._options)
        except TypeError as error:
            raise UserError(f"{where} does not fit its `tool_schema`: {error}.") from None

    def _describe_from_hints(self, where: str) -> None:
        core = unwrap_callable(self.function)
        name = self.config.name if self.config.name in BUILTIN else core.__name__
        if not name.isidentifier():
            raise UserError(f"{where} has no name for the model to call. Define it with `def`.")
        core = core.__call__ if isinstance(core, type) else core
        description, *sections = _SECTION.split(inspect.getdoc(core) or "")
        by_title = dict(zip(sections[::2], sections[1::2], strict=True))
        arguments = _ARGUMENT.findall(by_title.get("Args") or by_title.get("Arguments", ""))
        descriptions = {name: " ".join(text.split()) for _, name, text in arguments}
        try:
            model = self._make_arguments_model(
                name, typing.get_type_hints(core, include_extras=True), descriptions
            )
            parameters = remove_titles(model.model_json_schema())
        except (NameError, PydanticUserError) as error:
            raise UserError(
                f"{where} has a parameter type with no JSON schema: {first_line(error)}"
            ) from None
        parameters.pop("additionalProperties")
        self.schema = make_tool_schema(name, " ".join(description.split()), parameters)
        self._validate = partial(_convert_arguments, model)

    def _make_arguments_model(
        self, tool: str, types: Mapping[str, Any], descriptions: Mapping[str, str]
    ) -> Any:
        """Build the pydantic schema of the tool arguments that the language model may set.

        Arguments that the user has bound, with an option or a `partial`, are left out.
        """
        bound = {
            *self._options,
            *(self.function.keywords if isinstance(self.function, partial) else ()),
        }
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise UserError(f"The tool `{tool}` must take `{name}` by name.")
            if name not in bound and parameter.kind not in (
                parameter.VAR_POSITIONAL,
                parameter.VAR_KEYWORD,
            ):
                default = ... if parameter.default is parameter.empty else parameter.default
                note: dict[str, Any] = (
                    {"description": descriptions[name]} if name in descriptions else {}
                )
                # Use an alias, because pydantic reserves some field names.
                fields[f"field{len(fields)}"] = (
                    types.get(name, Any),
                    Field(default, alias=name, **note),
                )
        settings = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        return create_model(tool, __config__=settings, **fields)


def to_parts(value: Any, is_image: Callable[[Any], bool]) -> list[dict[str, Any]]:
    """Convert an image, or a list of images and texts, to content parts.

    Returns an empty list if `value` has no image.
    """
    items = value if isinstance(value, list | tuple) else [value]
    parts = []
    for item in items if any(map(is_image, items)) else ():
        parts += [{"type": "image", "image": item}] if is_image(item) else _to_json_parts(item)
    return parts


def _to_json_parts(value: Any) -> list[dict[str, Any]]:
    """Format a value as `to_text` does, and return it as content parts.

    An image inside a dict or a list becomes an image part at its position in the text.
    """
    images = []

    def convert(item: Any) -> str:
        if not is_image_object(item):
            return str(item)
        images.append({"type": "image", "image": item})
        return IMAGE_MARK

    text = to_text(value, convert)
    return split_content(text, images) if images else [{"type": "text", "text": text}]


def _convert_arguments(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a call's arguments to the types of the pydantic `model`, or raise `ValueError`."""
    try:
        checked = model.model_validate(arguments)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors())
        raise ValueError("; ".join(problems)) from None
    return {str(field.alias): getattr(checked, name) for name, field in model.model_fields.items()}
