"""The three APIs, against the types and the stream accumulators of the official clients."""

# ruff: noqa: RUF012

import asyncio
import json
from dataclasses import replace

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types import chat as chat_types
from openai.types import responses as response_types
from pydantic import TypeAdapter

from burnish.chat.image_files import to_data_url
from burnish.endpoint.protocol import PROMPT_TOO_LONG, ChatResult, RequestError
from tests.support import vision
from tests.support.agents import ADD
from tests.support.endpoint import PROMPT_IDS, ScriptedSession, make_choice, opened

USER = {"role": "user", "content": "hi"}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        events += [] if fields["data"] == "[DONE]" else [json.loads(fields["data"])]
        assert "event" not in fields or fields["event"] == events[-1]["type"]
    return events


def validated(kind, data):
    return kind.model_validate_json(json.dumps(data), strict=True)


class Chat:
    route, history = "chat/completions", "messages"
    tool = {"type": "function", "function": ADD | {"strict": True}}

    def read(self, response, stream):
        """Validate a response. Returns what a client would add to its history."""
        if not stream:
            completion = validated(chat_types.ChatCompletion, response.json())
            return [completion.choices[0].message.model_dump()]
        assert response.text.endswith("data: [DONE]\n\n")
        state = ChatCompletionStreamState()
        for event in events_of(response):
            state.handle_chunk(validated(chat_types.ChatCompletionChunk, event))
        return [state.current_completion_snapshot.choices[0].message.model_dump()]


class Responses:
    route, history = "responses", "input"
    tool = {"type": "function", **ADD, "strict": True}

    def read(self, response, stream):
        if not stream:
            return validated(response_types.Response, response.json()).model_dump()["output"]
        kinds = response_types.ResponseStreamEvent.__origin__.__args__
        by_type = {kind.model_fields["type"].annotation.__args__[0]: kind for kind in kinds}
        state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
        events, deltas = events_of(response), ""
        for number, event in enumerate(events):
            state.handle_event(validated(by_type[event["type"]], event))
            assert event["sequence_number"] == number
            deltas += event.get("delta", "")
            if (whole := event.get("text", event.get("arguments"))) is not None:
                assert deltas == whole
                deltas = ""
        output = events[-1]["response"]["output"]
        assert [x["item"] for x in events if x["type"] == "response.output_item.done"] == output
        return output


class Messages:
    route, history = "messages", "messages"
    tool = {"name": "add", "description": ADD["description"], "input_schema": ADD["parameters"]}

    def read(self, response, stream):
        from anthropic import types
        from anthropic.lib.streaming._messages import accumulate_event

        message = None if stream else validated(types.Message, response.json())
        buffers, adapter = {}, TypeAdapter(types.RawMessageStreamEvent)
        for event in events_of(response) if stream else ():
            parsed = adapter.validate_json(json.dumps(event), strict=True)
            message = accumulate_event(event=parsed, current_snapshot=message, json_bufs=buffers)
        assert message.stop_reason
        return [{"role": "assistant", "content": message.to_dict()["content"]}]


CHAT, RESPONSES, MESSAGES = Chat(), Responses(), Messages()
APIS = pytest.mark.parametrize(
    "api",
    [CHAT, RESPONSES, pytest.param(MESSAGES, marks=pytest.mark.agents)],
    ids=lambda api: api.route,
)

TEXTS = st.text(' \nab"\\é😀\u2028', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
CALLS = st.dictionaries(st.sampled_from(["a", "type", "text"]), VALUES).map(
    lambda arguments: (
        f"<tool_call>{json.dumps({'name': 'add', 'arguments': arguments})}</tool_call>"
    )
)
PIECES = st.sampled_from(["<think>", "</think>", "<think>a</think>", "<tool_call>{", "<user>"])
REPLIES = st.tuples(st.lists(TEXTS | PIECES | CALLS, max_size=4), st.sampled_from(["</s>", "."]))


@APIS
@settings(max_examples=40)
@given(replies=st.lists(REPLIES, min_size=2, max_size=2), stream=st.booleans())
def test_a_returned_reply_is_the_message_that_was_sent(endpoint, post, api, replies, stream):
    session = ScriptedSession(*("".join(parts) + end for parts, end in replies), "</s>")
    history = [USER]
    with opened(endpoint, session) as access:
        for _ in range(3):
            body = {api.history: history, "tools": [api.tool], "stream": stream}
            history += [*api.read(post(access, api.route, body), stream), USER]
    first, second, _ = (choice.message for choice in session.choices)
    assert session.requests[-1].messages == [USER, first, USER, second, USER]
    assert session.requests[-1].tools == ({"type": "function", "function": ADD},)


class ProgressSession(ScriptedSession):
    """Reports a reply in parts, and then finishes it, or raises the error in its script."""

    async def complete(self, request):
        for text in ("<think>a", "<think>a b</think>c"):
            request.on_progress(ChatResult([make_choice(text)]))
            await asyncio.sleep(0.01)
        return await super().complete(request)


@APIS
def test_a_reply_is_streamed_in_parts(serve, post, api):
    session = ProgressSession("<think>a b</think>c d</s>", RuntimeError("broken"), "</s>")
    access, body = serve(session), {api.history: [USER], "stream": True}
    response = post(access, api.route, body)
    assert '" d"' in response.text
    failed = post(access, api.route, body | {api.history: [USER, *api.read(response, True), USER]})
    assert session.requests[1].messages[1] == session.choices[0].message
    last = events_of(failed)[-1]
    assert "broken" in last.get("response", last)["error"]["message"]


def request_for(serve, post, api, **fields):
    session = ScriptedSession(*["a</s>"] * fields.get("n", 1))
    response = post(serve(session), api.route, {api.history: [USER]} | fields)
    assert response.status_code == 200, response.text
    return session.requests[0]


def test_each_api_gives_the_same_request(serve, post):
    system, shared = "Be brief.", {"temperature": 0.5, "top_p": 0.9, "metadata": {"user_id": "u"}}
    chat = {
        "messages": [{"role": "developer", "content": system}, USER],
        "max_completion_tokens": 9,
        "chat_template_kwargs": {"enable_thinking": False},
        "stop": "x",
        "frequency_penalty": 0,
        "logit_bias": {},
        "response_format": {"type": "text"},
        "user": "u",
        "store": False,
        "audio": None,
    }
    responses = {
        "instructions": system,
        "input": "hi",
        "max_output_tokens": 9,
        "reasoning": {"effort": "none"},
        "include": ["reasoning.encrypted_content"],
    }
    messages = {
        "system": [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}],
        "max_tokens": 9,
        "thinking": {"type": "disabled"},
        "stop_sequences": ["x"],
    }
    one, two, three = (
        request_for(serve, post, api, **shared, **fields, tools=[api.tool])
        for api, fields in [(CHAT, chat), (RESPONSES, responses), (MESSAGES, messages)]
    )
    assert one == replace(two, stop=("x",)) == three
    assert one.messages == [{"role": "system", "content": system}, USER]
    assert (one.max_tokens, one.temperature, one.top_p, one.thinking) == (9, 0.5, 0.9, False)


def test_tools_can_be_turned_off_or_limited_to_one_call(serve, post):
    assert request_for(serve, post, CHAT, tools=[CHAT.tool], tool_choice="none").tools == ()
    access = serve(ScriptedSession(*[f"{CALL}{CALL}</s>"] * 2))
    body = {"messages": [USER], "tools": [CHAT.tool], "parallel_tool_calls": False}
    assert len(post(access, CHAT.route, body).json()["choices"][0]["message"]["tool_calls"]) == 1
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    body = {"messages": [USER], "tools": [MESSAGES.tool], "tool_choice": choice}
    assert len(post(access, MESSAGES.route, body).json()["content"]) == 1


def with_part(part):
    return [{"role": "user", "content": [part]}]


IMAGE = {"type": "input_image", "image_url": "data:,"}
HALF_AN_EMOJI = {"function": {"name": "add", "arguments": json.dumps({"a": "\ud83d"})}}
REFUSED = {
    CHAT: [
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "add"}}},
        {"response_format": {"type": "json_object"}},
        {"presence_penalty": 0.5},
        {"logit_bias": {"1": 5}},
        {"top_logprobs": 2},
        {"guided_regex": "a+"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tools": [{"type": "function", "function": {}}]},
        {"messages": with_part({"type": "image_url", "image_url": {"url": "data:,"}})},
        {"messages": [USER, {"role": "assistant", "content": "The"}]},
        {"messages": [{"role": "robot", "content": "a"}]},
        {"messages": []},
        {"messages": [{"role": "assistant", "tool_calls": [HALF_AN_EMOJI]}, USER]},
        {"n": 0},
        {"temperature": "warm"},
    ],
    RESPONSES: [
        {"text": {"format": {"type": "json_schema", "schema": {}}}},
        {"tools": [{"type": "web_search"}]},
        {"input": with_part(IMAGE)},
        {"input": [{"type": "function_call_output", "call_id": "c", "output": [IMAGE]}]},
        {"input": [{"type": "computer_call_output"}]},
        {"input": [{"type": "item_reference", "id": "msg_1_0"}]},
        {"previous_response_id": "resp_1"},
        {"background": True},
    ],
    MESSAGES: [
        {"tool_choice": {"type": "any"}},
        {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
        {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        {"messages": with_part({"type": "document", "source": {"type": "text", "data": "a"}})},
        {"messages": with_part({"type": "tool_result", "content": [{"type": "image"}]})},
    ],
}


def test_what_cannot_be_honored_is_refused_by_name(serve, post):
    access = serve(session := ScriptedSession())
    for api, cases in REFUSED.items():
        for fields in cases:
            response = post(access, api.route, {api.history: [USER], "stream": True} | fields)
            assert response.status_code == 400, fields
            assert response.json()["error"]["message"].startswith(f"`{next(iter(fields))}")
    assert session.requests == []


def test_images_arrive_as_data_and_are_never_opened_by_name(serve, post, tmp_path):
    image, access = vision.make_image(0), serve(session := ScriptedSession(*["a</s>"] * 3))
    (file := tmp_path / "a.png").write_bytes(image.data)
    for url in (to_data_url(image), str(file), file.as_uri(), f"{access.base_url}/a.png"):
        is_data = url.startswith("data:")
        source = {"type": "base64", "data": url.partition(",")[2]} if is_data else {"url": url}
        for api, part in [
            (CHAT, {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
            (RESPONSES, {"type": "input_image", "image_url": url}),
            (MESSAGES, {"type": "image", "source": source}),
        ]:
            response = post(access, api.route, {api.history: with_part(part)})
            assert response.is_success if is_data else "never opened" in response.text
    assert [request.messages[0]["images"] for request in session.requests] == [[image]] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_several_choices_with_token_ids_and_logprobs(serve, stream):
    session = ScriptedSession("é</s>", "abc", "x.y")
    url, key = serve(session)
    request = {"model": "m", "messages": [USER], "n": 3, "logprobs": True, "stop": "."}
    request["extra_body"] = {"return_token_ids": True}
    completions = openai.OpenAI(base_url=url, api_key=key).chat.completions
    if stream:
        chunks = list(
            completions.create(**request, stream=True, stream_options={"include_usage": True})
        )
        first, usage = chunks[0], chunks[-1].usage
        choices = [x for chunk in chunks for x in chunk.choices if x.finish_reason]
    else:
        first = completions.create(**request)
        usage, choices = first.usage, first.choices
    assert first.prompt_token_ids == list(PROMPT_IDS)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 8, 11)
    endings = [(x.index, x.finish_reason, x.stop_reason) for x in choices]
    assert endings == [(0, "stop", None), (1, "length", None), (2, "stop", ".")]
    assert choices[1].token_ids == list(session.choices[1].trajectory.response_ids)
    tokens = [(x.token, x.logprob, x.bytes) for x in choices[1].logprobs.content]
    assert tokens == [("ab", 0, [97, 98]), ("c", -0.125, [99])]


def test_how_the_other_apis_report_an_ending(serve, post):
    access = serve(ScriptedSession("a", "a", "a.", "a</s>"))
    cut_off = post(access, "responses", {"input": "hi"}).json()
    assert cut_off["status"] == cut_off["output"][0]["status"] == "incomplete"
    assert cut_off["incomplete_details"] == {"reason": "max_output_tokens"}
    body = {"messages": [USER], "stop_sequences": ["."]}
    endings = [post(access, "messages", body).json() for _ in range(3)]
    expected = [("max_tokens", None), ("stop_sequence", "."), ("end_turn", None)]
    assert [(x["stop_reason"], x["stop_sequence"]) for x in endings] == expected
    assert endings[2]["usage"] == {"input_tokens": 3, "output_tokens": 2}


def test_stored_responses_belong_to_one_session_and_are_limited(serve, post):
    session = ScriptedSession(*["a</s>"] * 9)
    access, other = serve(session, stored_bytes=3000), serve(ScriptedSession())

    def after(response, access=access, **fields):
        return post(
            access, "responses", {"input": "hi", "previous_response_id": response["id"]} | fields
        ).json()

    first = after({"id": None}, instructions="Only now.")
    second = after(first)
    after(
        {"id": None}, input=[USER, {"type": "item_reference", "id": first["output"][0]["id"]}, USER]
    )
    assert session.requests[1].messages == [USER, {"role": "assistant", "content": "a"}, USER]
    assert session.requests[2].messages == session.requests[1].messages
    unknown = [after(first, other), after(after(second, store=False))]
    assert after(after(second, input="x" * 3000))["status"] == "completed"  # The newest is kept.
    unknown.append(after(first))
    assert [x["error"]["code"] for x in unknown] == ["previous_response_not_found"] * 3


def test_openais_client_gets_the_model_and_typed_errors(serve):
    session = ScriptedSession(RequestError("Over 9.", code=PROMPT_TOO_LONG), KeyError("bug"))
    url, key = serve(session)
    client = openai.OpenAI(base_url=url, api_key=key, _strict_response_validation=True)
    assert [model.id for model in client.models.list()] == ["org/tiny"]
    assert client.models.retrieve("org/tiny").id == "org/tiny"
    with pytest.raises(openai.BadRequestError, match="maximum context length is.*Over 9") as raised:
        client.responses.create(model="m", input="hi", stream=True)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.InternalServerError, match="KeyError: 'bug'"):
        client.chat.completions.create(model="m", messages=[USER])
    assert len(session.requests) == 2  # The client retried neither.


@pytest.mark.agents
@pytest.mark.parametrize("suffix", ["", "/v1"])
def test_anthropics_client_gets_the_model_and_typed_errors(serve, suffix):
    import anthropic

    url, key = serve(ScriptedSession(RequestError("Over 9.", code=PROMPT_TOO_LONG)))
    options = {"base_url": url.removesuffix(suffix), "_strict_response_validation": True}
    client = anthropic.Anthropic(api_key=key, **options)
    assert [model.id for model in client.models.list()] == ["org/tiny"]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
        client.messages.create(model="m", messages=[USER], max_tokens=9, stream=True)
    assert (
        validated(anthropic.types.ErrorResponse, raised.value.body).error.type
        == "invalid_request_error"
    )
