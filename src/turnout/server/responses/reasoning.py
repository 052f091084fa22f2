"""Carries reasoning through clients that send back only an item's `encrypted_content`.

The value is not encrypted, since the same item shows the reasoning as text.
"""

import base64

from turnout.prompts.errors import FieldError
from turnout.server.responses import protocol

_PREFIX = "turnout.base64:"


def encode_reasoning(text: str) -> str:
    """Returns the `encrypted_content` for a text."""
    return _PREFIX + base64.b64encode(text.encode()).decode()


def read_reasoning(item: protocol.Reasoning, path: str) -> str:
    """Returns the text of an input item: its content, else its encoded form, else its summary."""
    content = "\n".join(part.text for part in item.content if part.text)
    summary = "\n".join(part.text for part in item.summary if part.text)
    encoded = item.encrypted_content
    if content or not encoded:
        return content or summary
    param = f"{path}.encrypted_content"
    if encoded.startswith(_PREFIX):
        try:
            return base64.b64decode(encoded.removeprefix(_PREFIX), validate=True).decode()
        except ValueError:
            raise FieldError.at(param, "it is not as Turnout wrote it") from None
    if not summary:
        problem = "Turnout cannot read another server's reasoning; leave this item out"
        raise FieldError.at(param, problem)
    return summary
