"""The ASGI application: it authenticates a request, routes it, and runs it in its session."""

import asyncio
import hmac
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from burnish.endpoint.chat_completions import ChatCompletionsHandler
from burnish.endpoint.errors import anthropic_error, openai_error
from burnish.endpoint.fields import Json
from burnish.endpoint.handler import ApiHandler
from burnish.endpoint.messages import MessagesHandler
from burnish.endpoint.protocol import ChatResult, ChatSession, RequestError
from burnish.endpoint.response_store import ResponseStore
from burnish.endpoint.responses import ResponsesHandler
from burnish.errors import first_line

MAX_BODY_BYTES = 16 * 2**20
# Anthropic's client adds its own `/v1` to the base URL.
_PATH = re.compile(r"(?P<session>/s\d+)?(?:/v1){1,2}/(?P<route>.*)")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


@dataclass
class OpenSession:
    """A session that is being served, with its key and its requests in flight."""

    session: ChatSession
    api_key: str
    responses: ResponseStore
    is_expired: bool = False
    in_flight: set[asyncio.Task[ChatResult]] = field(default_factory=set)

    def expire(self) -> None:
        self.is_expired = True
        for task in self.in_flight:
            task.cancel()

    def accepts(self, request: Request) -> bool:
        """Return whether the request has this session's key in `Authorization` or `x-api-key`."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        keys = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        return any(hmac.compare_digest(key.encode(), self.api_key.encode()) for key in keys)


class App:
    """The ASGI application. It routes each request to one of `sessions`, by its URL prefix."""

    def __init__(self) -> None:
        self.sessions: dict[str, OpenSession] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await self._handle(request, send)
            response = None if body is None else _json_response(body)
        except ClientDisconnect:
            return
        except Exception as caught:
            error = _as_request_error(caught)
            body = anthropic_error(error) if _is_anthropic(request) else openai_error(error)
            # Sending the request again would not help, and the official clients obey this header.
            response = _json_response(body, error.status, {"x-should-retry": "false"})
        if response:
            await response(scope, receive, send)

    async def _handle(self, request: Request, send: Send) -> Json | None:
        """Return the body of the response, or None after streaming it."""
        if not (path := _PATH.fullmatch(request.scope["path"])):
            raise _no_route(request)
        opened = self.sessions.get(path["session"] or "")
        if opened is None or not opened.accepts(request):
            raise _invalid_key()
        model = opened.session.model
        handler: ApiHandler
        match request.method, path["route"].split("/"):
            case "POST", ["chat", "completions"]:
                handler = ChatCompletionsHandler(await _read_body(request), model)
            case "POST", ["responses"]:
                handler = ResponsesHandler(await _read_body(request), model, opened.responses)
            case "POST", ["messages"]:
                handler = MessagesHandler(await _read_body(request), model)
            case "GET", ["models", *name]:
                return _describe_model(model) if any(name) else _list_models(model)
            case _:
                raise _no_route(request)
        async with aclosing(_complete(opened, handler, request)) as results:
            if handler.is_stream:
                await _stream(handler, results, send)
                return None
            result, _ = await anext(results)
            return handler.respond(result)


async def _complete(
    opened: OpenSession, handler: ApiHandler, request: Request
) -> AsyncGenerator[tuple[ChatResult, bool]]:
    """Run a request in its session, and yield `(result, is_finished)` as the reply is sampled.

    Partial results are yielded only for a streaming request. The call of `ChatSession.complete` is
    canceled if the client disconnects or the API key expires.
    """
    if opened.is_expired:  # It expired while the body was arriving.
        raise _invalid_key()
    changed, latest = asyncio.Event(), list[ChatResult]()

    def on_progress(result: ChatResult) -> None:
        latest[:] = [result]
        changed.set()

    chat_request = replace(
        handler.request,
        is_retry=request.headers.get("x-stainless-retry-count", "0") != "0",
        on_progress=on_progress if handler.is_stream else None,
    )
    completing = asyncio.create_task(opened.session.complete(chat_request))
    # Once the body has been read, the only message left to receive is the disconnection.
    disconnected = asyncio.ensure_future(request.receive())
    completing.add_done_callback(lambda _: changed.set())
    disconnected.add_done_callback(lambda _: completing.cancel())
    opened.in_flight.add(completing)
    try:
        while await changed.wait() and not completing.done():
            changed.clear()
            yield latest[0], False
        if completing.cancelled():
            raise ClientDisconnect if disconnected.done() else _invalid_key()
        yield completing.result(), True
    finally:
        opened.in_flight.remove(completing)
        disconnected.cancel()


async def _stream(
    handler: ApiHandler, results: AsyncGenerator[tuple[ChatResult, bool]], send: Send
) -> None:
    """Send server-sent events. An error before the first result is an ordinary HTTP error."""
    result, is_finished = await anext(results)
    text = handler.stream(result, is_finished)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while not is_finished:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        try:
            result, is_finished = await anext(results)
            text = handler.stream(result, is_finished)
        except Exception as error:
            text, is_finished = handler.stream_error(_as_request_error(error)), True
    await send({"type": "http.response.body", "body": text.encode()})


async def _read_body(request: Request) -> Json:
    too_large = RequestError(f"The request is larger than {MAX_BODY_BYTES >> 20} MiB.", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    try:
        # Unlike `json`, this limits nesting, and rejects lone surrogates, which no tokenizer takes.
        body = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError("The request's body should be a JSON object.")
    return body


def _json_response(
    body: Json, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def _is_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers or request.scope["path"].endswith("/messages")


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    return RequestError(f"The server failed with {type(error).__name__}: {first_line(error)}", 500)


def _invalid_key() -> RequestError:
    return RequestError("The API key is wrong, or its session has ended.", 401, "invalid_api_key")


def _no_route(request: Request) -> RequestError:
    return RequestError(
        f"There is no route for {request.method} {request.scope['path']:.200}. The routes are POST "
        "/v1/chat/completions, /v1/responses and /v1/messages, and GET /v1/models.",
        404,
    )


def _describe_model(name: str) -> Json:
    """Describe a model with both OpenAI's and Anthropic's fields. The creation time is a dummy."""
    openai = {"object": "model", "created": 0, "owned_by": "burnish"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, **openai, **anthropic, "lifecycle": "active"}


def _list_models(name: str) -> Json:
    page = {"has_more": False, "first_id": name, "last_id": name}
    return {"object": "list", "data": [_describe_model(name)], **page}
