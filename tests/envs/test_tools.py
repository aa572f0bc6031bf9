import functools
import json
import threading
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from burnish import UserError
from burnish.config.fields import PluginConfig
from burnish.config.load import config_tree, load_config
from burnish.envs.builtin import calculator
from burnish.envs.tools import Tool
from burnish.redaction import REDACTED
from tests.envs.support import call
from tests.support import sandbox, tiny
from tests.support.scripted import byte_tokenizer, play


def repeat(text: str, times: int, case: Literal["upper", "lower"]) -> str:
    """Say it again.

    Args:
        text: What to say,
            exactly.
        times: How often.
        case: In which letters.
    """
    return getattr(text * times, case)()


ARGUMENTS = {"text": "12", "times": 2, "case": "upper"}
BODY = json.dumps({"name": "repeat", "arguments": ARGUMENTS})
PARAMETERS = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in ARGUMENTS.items())
FORMS = {
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>": f"So<tool_call>\n{BODY}\n</tool_call>",
    "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>": (
        f"<tool_call>\n<function=repeat>\n{PARAMETERS}</function>\n</tool_call>"
    ),
    "[TOOL_CALLS][{{ c.function | tojson }}]": f"[TOOL_CALLS][{BODY}]",
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}": (
        f"[TOOL_CALLS]repeat[ARGS]{json.dumps(ARGUMENTS)}"
    ),
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }} }': (
        BODY.replace("arguments", "parameters")
    ),
}


def knowing_tools(form):
    calls = "{% for c in m.tool_calls %}" + form + "{% endfor %}</s>"
    template = "{{ tools | tojson if tools }}" + tiny.TEMPLATE.replace("</s>", calls)
    return byte_tokenizer(template, special=["[TOOL_CALLS]"])


def told(tool, reply):
    """Return the observations that the model receives."""
    seen = []
    play([reply, "1"], env={"tools": tool}, reward=lambda conversation: seen.extend(conversation))
    return seen[1]["content"]


def test_the_schema_is_that_of_stock_transformers():
    expected = get_json_schema(repeat)
    del expected["function"]["return"]
    assert Tool(PluginConfig(name="m:f"), {"m:f": repeat}).schema == expected


def test_the_schema_keeps_the_arguments_own_description_and_default():
    def translate(title: str, book: dict = {"title": "Dune"}):  # noqa: B006
        """Translate a title.

        Args:
            title: In English.

        Returns:
            title: In French.
        """

    schema = Tool(PluginConfig(name="m:f"), {"m:f": translate}).schema["function"]["parameters"]
    assert schema["properties"]["title"] == {"type": "string", "description": "In English."}
    assert schema["properties"]["book"]["default"] == {"title": "Dune"}


PARAMETERS_SCHEMA = {
    "type": "object",
    "properties": {"password": {"type": "string"}, "tries": {"type": "integer", "minimum": 1}},
    "required": ["password"],
}
LOG_IN = {"name": "log-in", "description": "Log in.", "parameters": PARAMETERS_SCHEMA}


def log_in(password, tries=1, admin=False, site="a"):
    return [password, tries, admin, site]


@pytest.mark.parametrize("schema", [{"type": "function", "function": LOG_IN}, LOG_IN])
def test_a_given_schema_is_shown_as_it_is_and_enforced(schema):
    entry = {"name": log_in, "tool_schema": schema, "site": "b"}
    tool = Tool(PluginConfig(**entry | {"name": "m:f"}), {"m:f": log_in})
    assert tool.schema == {"type": "function", "function": LOG_IN}
    assert told(entry, call("log-in", password="x")) == '["x", 1, false, "b"]'
    refusal = told(entry, call("log-in", tries=0, admin=True))
    for problem in ("tries: 0 is less than", "'password' is a required", "'admin' was unexpected"):
        assert problem in refusal


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (PARAMETERS_SCHEMA, "should be {name: "),
        ({"name": "f", "input_schema": {}}, "cannot have the entry `input_schema`"),
        ({"name": "f", "parameters": {"type": "dict"}}, "invalid JSON schema"),
        ({"name": "f"}, "does not fit its `tool_schema`: missing .* 'password'"),
    ],
)
def test_a_bad_schema_is_refused_at_start_up(schema, message):
    with pytest.raises(UserError, match=message):
        Tool(PluginConfig(name="m:f", tool_schema=schema), {"m:f": log_in})


def test_a_stored_config_keeps_its_schemas_and_none_of_a_servers_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("TENANT", "t-1234")
    tools = [
        {"name": "m:f", "tool_schema": LOG_IN, "mcp": "an ordinary option"},
        {"mcp": "https://a.example/mcp", "headers": {"X-Tenant": "${TENANT}", "X-Pin": "hunter2"}},
        {"mcp": "serve --port 1", "env": {"NOTES": "n_58x", "LOG_LEVEL": "info"}},
    ]
    (tmp_path / "a.yaml").write_text(json.dumps({"env": {"tools": tools}}))
    function, remote, local = config_tree(load_config(str(tmp_path / "a.yaml")))["env"]["tools"]
    assert function == tools[0]
    assert remote["headers"] == {"X-Tenant": "${TENANT}", "X-Pin": REDACTED}
    assert local["env"] == {"NOTES": REDACTED, "LOG_LEVEL": "info"}


@pytest.mark.parametrize("form", FORMS)
def test_a_template_that_knows_tools_lists_them_and_shows_results(form):
    (episode,) = play([FORMS[form], "1"], tokenizer=knowing_tools(form), env={"tools": repeat})
    (trajectory,) = episode.trajectories
    assert trajectory.prompt_text.startswith('[{"type": "function", "function": {"name": "repeat"')
    assert trajectory.text == f"{FORMS[form]}</s><tool>1212</s><assistant>1"
    assert (episode.grade.reward, episode.counts["tool_calls"], episode.finish) == (1, 1, "stop")


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), knowing_tools("call {{ c.function }}")])
def test_with_any_other_template_the_system_prompt_lists_them(tokenizer):
    reply = call("calculator", expression="6*7") + call("calculator", expression="1/4")
    (episode,) = play([reply, "1"], tokenizer=tokenizer, env={"tools": "calculator"})
    assert episode.trajectories[0].prompt_text.startswith("<s><system>You can use these tools")
    results = "<tool_response>\n42\n</tool_response>\n<tool_response>\n0.25\n</tool_response>"
    assert episode.trajectories[0].text == f"{reply}</s><user>{results}</s><assistant>1"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (call("calculator", expression="1/0"), "ZeroDivisionError: division by zero"),
        (call("calculater"), "no tool `calculater`. Did you mean `calculator`"),
        (call("calculator"), "expression: Field required"),
        (call("calculator", expression="1", more=2), "more: Extra inputs"),
        ('<tool_call>{"name": calculator}', "a call should be JSON"),
    ],
)
def test_a_tools_error_is_an_observation(reply, error):
    (episode,) = play([reply, "1"], env={"tools": "calculator"})
    assert error in episode.trajectories[0].text
    assert (episode.grade.reward, episode.counts["tool_errors"]) == (1, 1)


def test_a_tools_error_does_not_show_the_model_a_secret():
    def search():
        raise ConnectionError("403 for https://host/search?api_key=hushed")

    assert told(search, call("search")).endswith("https://host/search?api_key=<redacted-secret>")


def test_a_call_in_a_think_block_or_in_the_last_turn_is_not_run():
    ran = []

    def note():
        ran.append(1)

    thought = f"<think>{call('note')}</think>1"
    first, second = play([thought], [call("note")] * 2, env={"tools": note, "max_turns": 2})
    assert (first.finish, second.finish, ran) == ("stop", "length", [1])


def test_an_async_tool_with_bound_arguments_and_a_structured_result():
    async def look(schema: list[int], table: str, key: str):
        return {table: sum(schema), "key": key}

    tool = {"name": functools.partial(look, key="k"), "table": "t"}
    assert told(tool, call("look", schema=[1, "2"])) == '{"t": 3, "key": "k"}'
    assert "Extra inputs" in told(tool, call("look", schema=[], key="mine"))


def test_the_calls_in_a_reply_run_concurrently_and_their_results_stay_in_order():
    both_running, second_done = threading.Barrier(2), threading.Event()

    def meet(name: str):
        both_running.wait(timeout=30)
        if name == "first":
            assert second_done.wait(timeout=30)
        second_done.set()
        return name

    seen, reply = [], call("meet", name="first") + call("meet", name="second")
    play([reply, "1"], env={"tools": meet}, reward=lambda conversation: seen.extend(conversation))
    assert [message["content"] for message in seen[1:3]] == ["first", "second"]


def test_a_tool_that_cannot_be_described_is_refused():
    def opaque(file: Tool):
        pass

    for tool, message in (
        (opaque, "type with no JSON schema"),
        (lambda: 1, "Define it with `def`"),
    ):
        with pytest.raises(UserError, match=message):
            play(env={"tools": tool})


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("2^70 - -1 =", str(2**70 + 1)),
        ("10^20 / 3", "3.33333333333333e+19"),
        ("round((1 + 0.05/365)^3650, 3)", "1.649"),
        ("7%4 + 7 % -4", "2"),
        ("round(2.5) + round(-0.125, 2) + round(250, -2)", "302.87"),
        ("1 / 3", "0.333333333333333"),
        ("exp(50) + 1", "5.18470552858707e+21"),
        ("pi * 10^20", "3.14159265358979e+20"),
        ("12345678901234567890.5", "1.23456789012346e+19"),
        ("2^sqrt(4900) + 1e22", str(2**70 + 10**22)),
        ("sqrt(16) * max(1, 2.5) // 3 % 2", "1"),
        ("round(pi, 2) + factorial(4)", "27.14"),
    ],
)
def test_the_calculator(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "9^9^9",
        "factorial(10^9)",
        "round(1, 10^9)",
        "(-1)^0.5",
        "open('a')",
        "'a' * 2",
        "(" * 500,
        "1,000",
        "200 * 15% + 10",
        "80 * 25 % - 5",
        "15% (200)",
    ],
    ids=lambda text: text[:20],
)
def test_what_the_calculator_refuses(expression):
    with pytest.raises(ValueError, match="too many digits|not a|use numbers|percentage"):
        calculator(expression)


@sandbox.needed
def test_the_python_tool():
    assert told("python", call("python", code="print('a')\n6 * 7")) == "a\n42"
    assert "line 2, in <module>\nKeyError: 1" in told("python", call("python", code="\n{}[1]"))
    slow = told({"name": "python", "seconds": 0.3}, call("python", code="while True: pass"))
    assert slow == "TimeoutError: the program ran for over 0.3 seconds"
