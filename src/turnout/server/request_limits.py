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
MAX_BATCH_TEXT_BYTES = 1 << 22
MAX_BATCH_SETTINGS_BYTES = 1 << 23  # counted again for each prompt

_WITH_OWN_LIMITS = (
    "messages",
    "tools",
    "chat_template_kwargs",
    "prompt",
    "tokens",
    "allowed_token_ids",
)
_COPIED_TO_EACH_PROMPT = (
    "response_format",
    "structured_outputs",
    "logit_bias",
    "stop",
    "stop_token_ids",
)


def check_body(body: bytearray) -> None:
    """Refuses a body with millions of values, as parsing it would hold up every thread."""
    if sum(map(body.count, (b"[", b"{", b":"))) > MAX_BODY_PUNCTUATION:
        raise ApiError(
            400,
            f"the body may hold at most {MAX_BODY_PUNCTUATION:,} of the characters [, {{ and : in all",
        )
    if body.count(b",") > MAX_BODY_COMMAS:
        raise ApiError(400, f"the body may hold at most {MAX_BODY_COMMAS:,} commas")


def check_other_fields(content: dict[str, Any]) -> None:
    """Raises FieldError if the fields that have no limit of their own are large together."""
    # A schema's own limit on depth is lower, and counts from the schema's root.
    budget = JsonBudget("a request's settings", max_characters=MAX_CHAT_CHARACTERS, max_depth=128)
    for name, value in content.items():
        if name not in _WITH_OWN_LIMITS:
            budget.spend(value, name[:100])


def check_batch(content: dict[str, Any]) -> None:
    """Raises FieldError if a completion request has a batch of prompts that is too large."""
    prompts = content.get("prompt")
    if not isinstance(prompts, list) or len(prompts) < 2 or not isinstance(prompts[0], str | list):
        return
    if (
        sum(len(prompt.encode()) for prompt in prompts if isinstance(prompt, str))
        > MAX_BATCH_TEXT_BYTES
    ):
        raise FieldError.at(
            "prompt", f"a batch may hold at most {MAX_BATCH_TEXT_BYTES:,} bytes of text"
        )
    for name in _COPIED_TO_EACH_PROMPT:
        if (
            content.get(name)
            and len(prompts) * len(to_json(content[name])) > MAX_BATCH_SETTINGS_BYTES
        ):
            raise FieldError.at(
                name,
                f"counted again for each prompt, it is over {MAX_BATCH_SETTINGS_BYTES:,} bytes",
            )
