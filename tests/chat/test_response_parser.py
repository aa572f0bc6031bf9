import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.chat.chat_format import ChatFormat
from burnish.chat.response_parser import ResponseParser
from burnish.chat.thinking import REASONING_FORMATS, THINK
from burnish.chat.tool_calls import CALL_FORMATS, TAGGED_JSON
from burnish.config.fields import RewardConfig
from burnish.config.schema import GradingConfig
from burnish.rewards.grading import Grader
from burnish.rewards.reward_function import RewardFunction
from burnish.rollout.collector import RolloutCollector
from burnish.types import Distribution, Sampling, TokenizedTask
from tests.support import parts, scripted, tiny

SPECIAL = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "[THINK]", "[/THINK]"]
TOKENIZER = scripted.byte_tokenizer(special=SPECIAL)
FORMATS = [*CALL_FORMATS.values(), TAGGED_JSON]


def tool(**types):
    parameters = {"type": "object", "properties": types}
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def calls(text, *tools):
    parser = ResponseParser(TOKENIZER, THINK, FORMATS)
    return parser.parse(TOKENIZER.encode(text), "", tools or [tool()]).calls


def grade(chat, reply, reward, task):
    """Grade one scripted reply through the collector, and return its episode."""
    name, passed = ("m:f", {"m:f": reward}) if callable(reward) else (reward, {})
    function = RewardFunction(RewardConfig(name=name), passed)
    with Grader({"": [function]}, GradingConfig(workers=0)) as grader:
        collector = RolloutCollector(scripted.Sampler(chat, [[reply]]), grader, chat)
        question = TokenizedTask(task, chat.encode([task])[0])
        return collector.collect([question], Sampling(Distribution(), 1, 999), (0,))[0].episodes[0]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, "  a\n\n b", "  a\n\n b"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": null}', {"a": None}),
        ({}, "2.5", 2.5),
        ({"enum": ["3.10", "3.11"]}, "3.10", "3.10"),
        ({"const": "1"}, "1", "1"),
        ({"enum": [1, 2, "auto"]}, "1", 1),
        ({"anyOf": [{"type": "integer"}, {"const": "auto"}]}, "5", 5),
        ({"$ref": "#/$defs/Version"}, "3.10", "3.10"),
        ({"anyOf": [{"$ref": "#/$defs/Version"}, {"type": "null"}]}, "None", None),
    ],
)
def test_an_xml_argument_gets_the_type_of_its_schema(schema, text, value):
    xml = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function></tool_call>"
    offered = tool(x=schema)
    offered["function"]["parameters"]["$defs"] = {"Version": {"type": "string"}}
    assert calls(xml, offered) == [("f", {"x": value}, None)]


def test_a_malformed_call_does_not_hide_the_others():
    good = '<tool_call>{"name": "f", "arguments": {"code": "a\nb"}}</tool_call>'
    bad, found = calls(f"<tool_call>{{oops</tool_call>{good}")
    assert "should be JSON" in bad.problem
    assert found == ("f", {"code": "a\nb"}, None)


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\n<function=f>\n<parameter=town>\nOs",
        "[TOOL_CALLS]f[ARGS]garbage",
        '<tool_call>{"name": "f", "arguments": {"x": "\\ud83d"}}</tool_call>',
    ],
    ids=["cut off", "not JSON", "a lone surrogate"],
)
def test_a_malformed_call_is_not_shown_to_a_reward_as_a_call(text):
    template = "{# <function= [TOOL_CALLS] #}" + tiny.TEMPLATE
    chat = ChatFormat(scripted.byte_tokenizer(template), None, None, {})
    reply = chat.parse_reply(chat.tokenizer.encode(text), "", [tool()])
    assert [bool(call.problem) for call in reply.calls] == [True]
    assert reply.message == reply.turn == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        (' {"parameters": {"x": 1}, "name": "f"}', True),
        ('{"name": "resnet", "parameters": 25000000}', False),
        ('{"name": "Ann"}', False),
        ('Write:\n{"name": "f", "arguments": {"x": 1}}', False),
        ('<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call></think>No.', False),
    ],
)
def test_json_is_a_call_only_if_it_is_valid_and_is_the_whole_answer(text, is_call):
    assert calls(text) == [("f", {"x": 1}, None)] * is_call


def test_without_tools_a_mention_of_a_call_stays_as_it_is():
    chat = ChatFormat(scripted.byte_tokenizer("{# [THINK] #}", SPECIAL), None, None, {})
    text = "Qwen uses the <tool_call> tag. The answer is 4."
    assert chat.parse_reply(chat.tokenizer.encode(f"[THINK]Hm[/THINK]{text}"), "", []).text == text


def test_a_reply_that_repeats_a_marker_is_not_parsed(monkeypatch):
    chat = ChatFormat(scripted.byte_tokenizer("{# <|channel|> #}", SPECIAL), None, None, {})
    monkeypatch.setattr(type(chat.tokenizer), "parse_response", None)
    assert chat.parse_reply(chat.tokenizer.encode("<|channel|>" * 4000), "", [tool()]).text == ""


def test_a_python_style_call_is_never_evaluated(tmp_path):
    (call,) = calls(f"<function_calls>f(x=open('{tmp_path}/made', 'w'))</function_calls>")
    assert call.problem
    assert not list(tmp_path.iterdir())


PIECES = [
    *SPECIAL,
    *CALL_FORMATS,
    *["<tool_call>", "</tool_call>", "<think>", "</think>", "call:f", " to=f", "f(x=", "\x01"],
    *['{"name": "f", "arguments": {}}', "{", "[", "]", ")", "1", "\n", "analysis", "f>"],
]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from([THINK, *REASONING_FORMATS.values()]))
def test_the_parser_accepts_any_text(pieces, reasoning_format):
    parser = ResponseParser(TOKENIZER, reasoning_format, FORMATS)
    for call in parser.parse(TOKENIZER.encode("".join(pieces)), "", [tool()]).calls:
        assert isinstance(call.name, str)
        assert json.loads(json.dumps(call.arguments)) == call.arguments


@pytest.mark.parametrize(
    ("marker", "reply", "reward"),
    [
        (
            "<|channel|>",
            "<|channel|>analysis<|message|>Maybe 7<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Oslo",
            1,
        ),
        ("[THINK]", "[THINK]Maybe 7[/THINK]Oslo", 1),
        ("[THINK]", "[THINK]Oslo", 0),
        ("<think>", "<think>Maybe 7</think>Oslo", 1),
        ("<think>", "<think>Oslo", 0),
    ],
)
def test_reasoning_in_special_tokens_is_not_graded_as_the_answer(marker, reply, reward):
    template = f"{{# {marker} #}}{tiny.TEMPLATE}"
    tokenizer = scripted.byte_tokenizer(template, [*SPECIAL, "<think>", "</think>"])
    task = replace(parts.make_task(), answer="Oslo")
    assert grade(ChatFormat(tokenizer, None, None, {}), reply, "exact", task).grade.reward == reward


def test_a_control_token_that_is_only_spelled_out_stays_text():
    chat = ChatFormat(scripted.byte_tokenizer("{# [THINK] #}", SPECIAL), None, None, {})
    encode = chat.tokenizer.encode
    ids = [*encode("[THINK]a[/TH"), *encode("INK]Oslo")]
    assert chat.parse_reply(ids, "", []).text == ""


def test_a_reward_sees_the_reasoning_and_the_calls_of_a_single_reply():
    seen = []
    chat = ChatFormat(
        scripted.byte_tokenizer("{# [THINK] #}" + tiny.TEMPLATE, SPECIAL), 0, None, {}
    )
    call = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    task = replace(parts.make_task(), tools=(tool(),))
    grade(
        chat, f"[THINK]Hm[/THINK]{call}", lambda conversation: seen.extend(conversation) or 1, task
    )
    parsed = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    assert seen == [
        {"role": "assistant", "content": call, "reasoning_content": "Hm", "tool_calls": [parsed]}
    ]


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = scripted.byte_tokenizer()
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "<assistant>", "fields": fields}
    chat = ChatFormat(tokenizer, None, None, {})
    reply = chat.parse_reply(tokenizer.encode("Hm))Oslo</s>"), "<s><assistant>((", [])
    assert (reply.text, reply.message["reasoning_content"]) == ("Oslo", "Hm")
