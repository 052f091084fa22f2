"""Encodes reasoning as an opaque string, which clients send back even where they drop its text.

That is a thinking block's `signature` in the Messages API, and a reasoning item's
`encrypted_content` in the Responses API. It is neither signed nor encrypted: a client may write any
reasoning that it likes, as it may in a chat.
"""

import base64
import secrets

_PREFIX = b"turnout:"
_NONCE_BYTES = 12  # clients take two blocks with the same signature for duplicates


def encode_reasoning(text: str) -> str:
    """Returns a new string that holds the text, in base64 as Anthropic's signatures are."""
    data = _PREFIX + secrets.token_bytes(_NONCE_BYTES) + text.encode()
    return base64.b64encode(data).decode()


def decode_reasoning(encoded: str) -> str | None:
    """Returns the text that a string holds, or None if Turnout did not write it."""
    try:
        data = base64.b64decode(encoded, validate=True)
        return data[len(_PREFIX) + _NONCE_BYTES :].decode() if data.startswith(_PREFIX) else None
    except ValueError:
        return None
