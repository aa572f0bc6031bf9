"""The body of an error response, in OpenAI's and in Anthropic's format.

Clients recognize a "prompt too long" error by a phrase in its message, so each format includes the
phrase that its clients expect.
"""

from burnish.endpoint.fields import Json
from burnish.endpoint.protocol import PROMPT_TOO_LONG, RequestError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def openai_error(error: RequestError) -> Json:
    message = _with_phrase(error, "This model's maximum context length is", "exceeded.")
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> Json:
    message = _with_phrase(error, "prompt is too long", "for this model.")
    other = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ANTHROPIC_TYPES.get(error.status, other)
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": None}


def _with_phrase(error: RequestError, phrase: str, ending: str) -> str:
    needs_phrase = error.code == PROMPT_TOO_LONG and phrase not in str(error)
    return f"{phrase} {ending} {error}" if needs_phrase else str(error)
