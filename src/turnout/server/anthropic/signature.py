"""The `signature` of a thinking block, which carries the reasoning if the block does not show it.

Nothing is signed: a client may write any reasoning that it likes, as it may in a chat. But clients
drop a block that has no signature, and take two blocks with the same one for duplicates.
"""

import base64
import secrets

_PREFIX = b"turnout:"
_NONCE_BYTES = 12


def write_signature(omitted_reasoning: str = "") -> str:
    """Returns a new signature, in base64 as Anthropic's are."""
    data = _PREFIX + secrets.token_bytes(_NONCE_BYTES) + omitted_reasoning.encode()
    return base64.b64encode(data).decode()


def read_signature(signature: str) -> str:
    """Returns the reasoning that a signature carries. One from another server carries none."""
    try:
        data = base64.b64decode(signature)
        return data[len(_PREFIX) + _NONCE_BYTES :].decode() if data.startswith(_PREFIX) else ""
    except ValueError:
        return ""
