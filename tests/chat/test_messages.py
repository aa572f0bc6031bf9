"""Normalizing messages and tool schemas from the formats that datasets and APIs use."""

import json

import numpy as np
import pyarrow as pa
import pytest

from burnish.chat.literals import parse_literal
from burnish.chat.messages import parse_messages, parse_tools

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "High water.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
BARE_CALL = {"name": "tide", "arguments": {"port": "Hull"}}
TEXT_CALL = {"name": "tide", "arguments": '{"port": "Hull"}'}
CALL = {"type": "function", "function": BARE_CALL}
RESULT = {"role": "tool", "content": "14:05"}


def reply(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def text(value):
    return {"type": "text", "text": value}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            [{"role": "Developer", "content": [text("a"), text("b "), text("c")]}],
            [{"role": "system", "content": "a\nb c"}],
        ),
        (
            [reply(None, refusal=None, tool_calls=[{"id": "1", "function": TEXT_CALL}])],
            [reply(tool_calls=[CALL | {"id": "1"}])],
        ),
        ([reply(None, tool_calls=json.dumps([BARE_CALL]))], [reply(tool_calls=[CALL])]),
        ([reply("a", tool_calls=[], reasoning_content="", weight=0)], [reply("a", weight=0)]),
        ([reply(None, refusal="No.")], [reply("No.")]),
        (
            [reply(None, function_call=TEXT_CALL), RESULT | {"role": "function", "name": "tide"}],
            [reply(tool_calls=[CALL]), RESULT | {"name": "tide"}],
        ),
        ([reply("a", thinking="b")], [reply("a", reasoning_content="b")]),
        ([reply("a", reasoning="b", reasoning_content="b")], [reply("a", reasoning_content="b")]),
        (
            [reply([{"type": "thinking", "thinking": [text("b")]}, text("a")])],
            [reply("a", reasoning_content="b")],
        ),
        ([reply("<think>b</think>a", name=None)], [reply("<think>b</think>a")]),
        (
            [
                {"from": "gpt", "value": "Wait."},
                {"from": "function_call", "value": json.dumps([BARE_CALL, TEXT_CALL])},
                {"from": "observation", "value": "14:05"},
                {"from": "function_call", "value": f"<think>b</think>\n{json.dumps(BARE_CALL)}"},
            ],
            [
                reply("Wait.", tool_calls=[CALL, CALL]),
                RESULT,
                reply("<think>b</think>", tool_calls=[CALL]),
            ],
        ),
        (
            [
                reply([{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Hull"}}]),
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "1", "content": [text("14:05")]},
                        text("And?"),
                    ],
                },
            ],
            [
                reply(tool_calls=[CALL | {"id": "1"}]),
                RESULT | {"tool_call_id": "1"},
                {"role": "user", "content": "And?"},
            ],
        ),
        ([RESULT | {"content": [{"at": "é"}]}], [RESULT | {"content": '[{"at": "é"}]'}]),
    ],
)
def test_messages_are_normalized(given, expected):
    for form in (given, json.dumps(given), str(given), expected):
        assert parse_messages(form) == expected


def test_the_nulls_in_a_tools_result_are_data():
    data = {"tide": None, "port": {"depth": None}}
    part = {"role": "user", "content": [{"type": "tool_result", "content": data}]}
    for given in (RESULT | {"content": data}, part):
        assert parse_messages([given]) == [RESULT | {"content": json.dumps(data)}]


@pytest.mark.parametrize("in_part", [False, True])
def test_parquets_padding_is_removed_from_a_tools_result(in_part):
    results = [[{"tide": "14:05"}], [{"wind": 3}], [{"type": "buoy"}]]
    contents = [[{"type": "tool_result", "content": x}] if in_part else x for x in results]
    messages = [{"role": "user" if in_part else "tool", "content": x} for x in contents]
    *found, _ = parse_messages(pa.array([*messages, reply([text("a")])]).to_pylist())
    assert found == [RESULT | {"content": json.dumps(x)} for x in results]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (reply([{"type": "image_url", "image_url": "x"}]), "image in the assistant's turn"),
        (reply([{"type": "redacted_thinking", "data": "x"}]), "`redacted_thinking`"),
        (reply("a", audio={"id": "1"}), "not text"),
        (RESULT | {"content": [text("a"), {"type": "audio"}]}, "not text.*`audio`"),
        (reply(tool_calls=[{"name": "f", "arguments": '{"a": '}]), "`f`.*should be a JSON object"),
        (reply(tool_calls=[{"arguments": {}}]), "names no function"),
        ({"from": "function_call", "value": "tide(Hull)"}, "`function_call` turn that is not"),
        ({"role": "user", "content": "a", "tool_calls": [CALL]}, "tool call in a `user` message"),
        ({"role": ["user"], "content": "a"}, "a role and content"),
        (reply(None), "a role and content"),
    ],
)
def test_what_cannot_be_represented_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        parse_messages([given])


@pytest.mark.parametrize(
    "kind",
    [
        {"type": ["string", "null"]},
        {"anyOf": [{"type": "null"}]},
        {"nullable": True},
        {"enum": [None]},
    ],
)
def test_a_null_that_the_schema_allows_is_kept(kind):
    due, name = kind | {"default": None}, {"type": "string"}
    properties = {"due": due, "name": name | {"default": None}}
    tools = parse_tools({"name": "f", "parameters": {"properties": properties}})
    assert tools[0]["function"]["parameters"]["properties"] == {"due": due, "name": name}
    call = {"name": "f", "arguments": {"due": None, "name": None}}
    (message,) = parse_messages(reply(tool_calls=[call]), tools)
    assert message["tool_calls"][0]["function"]["arguments"] == {"due": None}


def test_padding_is_removed_from_arguments_unless_they_are_json_text():
    properties = {"days": {"type": "integer"}, "unit": {}}
    tools = parse_tools(
        {"name": "f", "parameters": {"properties": properties, "required": ["unit"]}}
    )
    arguments = {"days": 2.0, "unit": None, "port": None, "at": [{"x": None}, None]}

    def parse(value):
        (message,) = parse_messages(reply(tool_calls=[{"name": "f", "arguments": value}]), tools)
        return json.dumps(message["tool_calls"][0]["function"]["arguments"])

    assert parse(arguments) == '{"days": 2, "unit": null, "at": [{}, null]}'
    assert parse(json.dumps(arguments)) == json.dumps(arguments)


@pytest.mark.parametrize(
    "given",
    [
        TOOL,
        FUNCTION,
        json.dumps(TOOL),
        FUNCTION | {"type": "function", "function": None, "strict": None},
        FUNCTION | {"parameters": json.dumps(PARAMETERS)},
        {"input_schema": PARAMETERS, "description": "High water.", "name": "tide"},
    ],
)
def test_tools_are_normalized(given):
    for form in ([given], json.dumps([given]), str([given]), given):
        assert json.dumps(parse_tools(form)) == json.dumps([TOOL])


def test_empty_and_bad_tools():
    assert [parse_tools(x) for x in (None, "", " ", "[]", "null", [], float("nan"))] == [()] * 7
    for given in (["tide"], [{"type": "web_search"}], [{"type": "bash_1", "name": "bash"}], "[{"):
        with pytest.raises(ValueError, match="JSON|`bash_1`"):
            parse_tools(given)


def test_numpy_reprs_are_parsed():
    words = ["it's", 'a "b" c', "x\n'y' \"z\"\\", "é 1 2"]
    rows = [{"a": np.array(words, object), "b": np.array([1.0, -2.5]), "c": np.int64(3)}] * 2
    assert parse_literal(str(np.array(rows))) == [{"a": words, "b": [1.0, -2.5], "c": 3}] * 2
    for values in (words, [1, -20, 3], [0.5, 1.0], [True, False], []):
        assert parse_literal(str(np.array(values))) == values


@pytest.mark.parametrize(
    "given",
    ["[print(1)]", "[1 + 1]", "[{1, 2}]", str(np.arange(2000)), "['a]", "[f'{1}']"],
)
def test_code_and_abbreviated_arrays_are_refused(given):
    with pytest.raises(ValueError, match="not valid JSON"):
        parse_literal(given)


def test_the_size_and_depth_of_a_literal_are_limited():
    assert parse_literal(str(["a" * 2**19])) == ["a" * 2**19]
    for given in (str([None] * 2**16), "[" * 50_000):
        with pytest.raises(ValueError, match="too large or too deeply nested"):
            parse_literal(given)
    with pytest.raises(ValueError, match="nested over 64 deep"):
        parse_literal("[" * 100 + "]" * 100)
