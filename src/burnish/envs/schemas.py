"""Tool schemas in OpenAI's format, and the validation of a call's arguments against one."""

from collections.abc import Mapping
from typing import Any

from burnish.errors import UserError, first_line
from burnish.types import ToolSchema

_MAX_PROBLEMS = 5
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA_KEYWORDS = ("default", "const", "enum", "examples")


def make_tool_schema(name: str, description: str | None, parameters: Any) -> ToolSchema:
    """Return a tool's schema in the form that chat templates take."""
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def parse_tool_schema(given: Any, where: str) -> ToolSchema:
    """Read the option `tool_schema`, in the form of the Chat Completions or the Responses API."""
    function = given.get("function", given) if isinstance(given, dict) else None
    known = {"type", "name", "description", "parameters", "strict"}
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(
            f"{where}: `tool_schema` should be {{name: ..., description: ..., parameters: ...}}."
        )
    if unknown := function.keys() - known:
        raise UserError(
            f"{where}: `tool_schema` cannot have the entry `{min(unknown)}`. The JSON schema of "
            "the arguments goes in `parameters`."
        )
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return make_tool_schema(function["name"], function.get("description"), parameters)


class ArgumentValidator:
    """Checks a call's arguments against a JSON schema. `where` names the tool, for errors."""

    def __init__(self, parameters: Any, where: str) -> None:
        import jsonschema
        import referencing

        try:
            jsonschema.validate(parameters, {"type": "object"})
            kind = jsonschema.validators.validator_for(parameters)
            kind.check_schema(parameters)
        except (jsonschema.SchemaError, jsonschema.ValidationError) as error:
            raise UserError(f"{where} has an invalid JSON schema: {first_line(error)}.") from None
        # An undeclared argument could override one that the user bound, or reach a hidden default.
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        # Without an explicit registry, jsonschema would fetch the URL of a $ref.
        self._validator = kind(closed | parameters, registry=referencing.Registry())

    def __call__(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `arguments`, or raise a `ValueError` that tells the model what is wrong."""
        problems = [
            f"{'.'.join(map(str, error.path))}: {error.message}".removeprefix(": ")
            for error in self._validator.iter_errors(dict(arguments))
        ]
        if problems:
            raise ValueError("; ".join(problems[:_MAX_PROBLEMS]))
        return arguments


def remove_titles(schema: Any) -> Any:
    """Remove pydantic's titles, which repeat the names and would cost tokens in every prompt."""
    if isinstance(schema, list):
        return list(map(remove_titles, schema))
    if not isinstance(schema, dict):
        return schema
    cleaned = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            cleaned[key] = {name: remove_titles(each) for name, each in value.items()}
        elif not (key == "title" and isinstance(value, str)):
            cleaned[key] = value if key in _DATA_KEYWORDS else remove_titles(value)
    return cleaned
