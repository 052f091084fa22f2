"""Limits on a request's body, which are checked before the work that they bound.

Those on messages and tools hold offline too, and are in `turnout.prompts.limits`.
"""

from typing import Any

from pydantic_core import to_json

from turnout.prompts.errors import FieldError
from turnout.prompts.limits import MAX_CHAT_CHARACTERS, JsonBudget
from turnout.server.errors import ApiError

MAX_BODY_PUNCTUATION = 1 << 20  # brackets and colons, which bound a body's arrays, objects and keys
MAX_BODY_COMMAS = 1 << 21  # which bound the items of its arrays
MAX_FIELDS = 1024  # at the top level, where each unknown one is compared with the real ones
MAX_BATCH_TEXT_BYTES = 1 << 22
MAX_BATCH_SETTINGS_BYTES = 1 << 23  # counted again for each prompt

_FIELDS_WITH_SEPARATE_LIMITS = (
    "messages",
    "tools",
    "chat_template_kwargs",
    "prompt",
    "tokens",
    "allowed_token_ids",
)
_FIELDS_COPIED_TO_EACH_PROMPT = (
    "response_format",
    "structured_outputs",
    "logit_bias",
    "bad_words",
    "stop",
    "stop_token_ids",
)


def check_body(body: bytearray) -> None:
    """Refuses a body with millions of values, as parsing it would hold up every thread."""
    if body.count(b"[") + body.count(b"{") + body.count(b":") > MAX_BODY_PUNCTUATION:
        message = (
            f"the body may hold at most {MAX_BODY_PUNCTUATION:,} "
            "of the characters [, { and : in all"
        )
        raise ApiError(400, message)
    if body.count(b",") > MAX_BODY_COMMAS:
        raise ApiError(400, f"the body may hold at most {MAX_BODY_COMMAS:,} commas")


def check_other_fields(content: dict[str, Any]) -> None:
    """Refuses too many fields, or those with no separate limit if they are too large together."""
    if len(content) > MAX_FIELDS:
        raise ApiError(400, f"the body may have at most {MAX_FIELDS:,} fields")
    # A schema's separate limit on depth is lower, and counts from the schema's root.
    budget = JsonBudget("a request's settings", max_characters=MAX_CHAT_CHARACTERS, max_depth=128)
    for name, value in content.items():
        if name not in _FIELDS_WITH_SEPARATE_LIMITS:
            budget.spend(value, name[:100])


def list_at(owner: object, key: str) -> list[Any]:
    """Returns the list in a field of an object that has not been validated, or an empty one."""
    value = owner.get(key) if isinstance(owner, dict) else None
    return value if isinstance(value, list) else []


def is_batch(prompt: object) -> bool:
    """Returns whether a `prompt` field is a list of prompts, and not one prompt's token ids."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


def check_batch(content: dict[str, Any]) -> None:
    """Raises FieldError if a completion request has a batch of prompts that is too large."""
    prompts = content.get("prompt", [])
    if not is_batch(prompts) or len(prompts) == 1:
        return
    text_bytes = sum(len(prompt.encode()) for prompt in prompts if isinstance(prompt, str))
    if text_bytes > MAX_BATCH_TEXT_BYTES:
        problem = f"a batch may hold at most {MAX_BATCH_TEXT_BYTES:,} bytes of text"
        raise FieldError.at("prompt", problem)
    for name in _FIELDS_COPIED_TO_EACH_PROMPT:
        value = content.get(name)
        if value and len(prompts) * len(to_json(value)) > MAX_BATCH_SETTINGS_BYTES:
            problem = (
                f"counted again for each prompt, it is over {MAX_BATCH_SETTINGS_BYTES:,} bytes"
            )
            raise FieldError.at(name, problem)
