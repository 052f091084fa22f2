"""Encodes response bodies and server-sent events."""

from pydantic_core import to_json

from turnout.server.schema import Json


def encode_json(content: Json) -> bytes:
    """Returns JSON in ASCII.

    Some clients split a stream at Unicode's line separators, or read it as Latin-1.
    """
    return to_json(content, ensure_ascii=True, inf_nan_mode="null")


def sse_event(content: Json) -> bytes:
    """Returns a server-sent event that has only data."""
    return b"data: %b\n\n" % encode_json(content)


def named_sse_event(content: Json) -> bytes:
    """Returns a server-sent event that is named after the `type` of its data."""
    return b"event: %b\n%b" % (content["type"].encode(), sse_event(content))
