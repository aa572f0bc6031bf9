"""The recent responses of one session, for `previous_response_id` and for item references."""

from collections import OrderedDict
from contextlib import suppress

from pydantic_core import from_json, to_json

from burnish.endpoint.fields import Json
from burnish.endpoint.protocol import RequestError


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Build the id of a response's output item, in a form that `ResponseStore.resolve` parses."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """An LRU cache of responses, each with its whole input, limited to `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._bytes_left = max_bytes
        self._responses: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()
        """Each response's input and output items, as JSON."""

    def add(self, response_id: str, inputs: list[Json], outputs: list[Json]) -> None:
        self._responses[response_id] = stored = to_json(inputs), to_json(outputs)
        self._bytes_left -= sum(map(len, stored))
        while self._bytes_left < 0 and len(self._responses) > 1:
            self._bytes_left += sum(map(len, self._responses.popitem(last=False)[1]))

    def history(self, response_id: str | None) -> list[Json]:
        """Return the items of the conversation that ends with this response, if one is named."""
        if response_id is None:
            return []
        if response_id not in self._responses:
            raise _not_stored(response_id, "previous_response_not_found", "previous_response_id")
        return [item for items in self._use(response_id) for item in from_json(items)]

    def resolve(self, item: Json) -> Json:
        """Return the output item that an `item_reference` names. Other items are unchanged."""
        if item.get("type") != "item_reference":
            return item
        with suppress(ValueError, LookupError):
            _, response, index = str(item.get("id")).split("_")
            return from_json(self._use(f"resp_{response}")[1])[int(index)]
        raise _not_stored(str(item.get("id")), "item_not_found", "input")

    def _use(self, response_id: str) -> tuple[bytes, bytes]:
        self._responses.move_to_end(response_id)
        return self._responses[response_id]


def _not_stored(identifier: str, code: str, param: str) -> RequestError:
    return RequestError(
        f"`{param}` names `{identifier:.80}`, which is not among the recent responses of this API "
        "key. Send the whole conversation in `input`.",
        code=code,
        param=param,
    )
