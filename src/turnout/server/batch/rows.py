"""One row of a batch's input: a `custom_id`, and a request to one of the server's routes."""

import hashlib
import json
from typing import Any, NamedTuple

from turnout.server.anthropic.protocol import MessagesRequest
from turnout.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from turnout.server.responses.protocol import ResponsesRequest
from turnout.server.schema import Json, ModelRequest
from turnout.validation import listed, short_repr

# The routes that a row may name, each with the type of its body.
ROUTES: dict[str, type[ModelRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}
_STREAM_FIELDS = ("stream", "stream_options")

CustomId = str | int


class RowError(ValueError):
    """A row that cannot be sent. It has the row's `custom_id`, if that could be read."""

    def __init__(self, message: str, custom_id: CustomId | None = None) -> None:
        super().__init__(message)
        self.custom_id = custom_id


class Row(NamedTuple):
    """A row that can be sent."""

    custom_id: CustomId
    url: str
    body: bytes  # compact JSON, so that the file's layout does not change it

    @property
    def digest(self) -> str:
        """What identifies this request in its result, so that a later run notices an edit."""
        return short_digest(json.dumps([self.custom_id, self.url]).encode() + self.body)


def parse_row(text: str) -> Row:
    """Returns the row on a line, or raises RowError. Its route checks the body later."""
    try:
        return _to_row(_parse_object(text))
    except RecursionError:
        raise RowError("the row is nested too deeply") from None


def is_custom_id(value: object) -> bool:
    """Returns whether a JSON value can name a row. People number their rows, so an integer can."""
    return type(value) in (str, int)


def compact_json(value: Any) -> bytes:
    """Returns a value as one line of UTF-8. A lone surrogate stays the escape that it was."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def short_digest(content: bytes) -> str:
    """Returns 96 bits of a hash, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()[:24]


def _parse_object(text: str) -> Json:
    if text == "{":
        raise RowError("a row must be on one line, as `jq -c .` prints it")
    if text.startswith("["):
        raise RowError("a row must be an object on one line; `jq -c '.[]'` unpacks an array")
    try:
        text.encode()
        value = json.loads(text)
    except UnicodeEncodeError:
        raise RowError("the row is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise RowError(f"the row is not valid UTF-8 JSON: {cause}") from None
    except ValueError:
        raise RowError("the row has a number that is too long") from None
    if not isinstance(value, dict):
        raise RowError("the row must be a JSON object, with a custom_id, a url and a body")
    return value


def _to_row(fields: Json) -> Row:
    custom_id = fields.get("custom_id")
    if custom_id is None:
        raise RowError("the row has no custom_id; a row has a custom_id, a url and a body")
    if not is_custom_id(custom_id):
        raise RowError(f"custom_id must be a string, not {short_repr(custom_id)}")
    method = fields.get("method") or "POST"
    if str(method).upper() != "POST":
        raise RowError(f"method must be POST, not {short_repr(method)}", custom_id)
    url = fields.get("url")
    if not isinstance(url, str) or url not in ROUTES:
        found = "but the row has none" if url is None else f"not {short_repr(url)}"
        raise RowError(f"url must be {listed(ROUTES, 'or')}, {found}", custom_id)
    body = fields.get("body")
    if not isinstance(body, dict):
        raise RowError("body must be a JSON object", custom_id)
    whole_body = {name: value for name, value in body.items() if name not in _STREAM_FIELDS}
    return Row(custom_id, url, compact_json(whole_body))
