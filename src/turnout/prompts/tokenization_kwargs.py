"""Reads the `tokenization_kwargs` of `LLM.generate` and `LLM.chat`."""

from typing import NamedTuple

from turnout import validation
from turnout.config.vllm_compat import NoEffect, check_arguments
from turnout.errors import InputError
from turnout.prompts.token_truncation import Truncation

_KEYS = (
    "add_special_tokens",
    "truncate_prompt_tokens",
    "truncation_side",
    "truncation",
    "max_length",
)
_NO_EFFECT: NoEffect = {"padding": (False, "do_not_pad"), "do_lower_case": (False,)}


class TokenizationOptions(NamedTuple):
    """How the prompts of one call are tokenized."""

    add_special_tokens: bool
    truncation: Truncation | None


def read_tokenization_kwargs(kwargs: object, add_special_tokens: bool) -> TokenizationOptions:
    """Returns the checked options. `add_special_tokens` is the call's default for that key."""
    items = validation.mapping("tokenization_kwargs", kwargs).items()
    given = {str(key): value for key, value in items if value is not None}
    check_arguments(given, supported=_KEYS, no_effect=_NO_EFFECT)
    add_special_tokens = validation.boolean(
        "add_special_tokens", given.get("add_special_tokens", add_special_tokens)
    )
    side = validation.one_of(
        "truncation_side", given.get("truncation_side", "left"), ("left", "right")
    )
    num_tokens = _read_num_tokens(given)
    if num_tokens is None:
        return TokenizationOptions(add_special_tokens, truncation=None)
    truncation = Truncation(num_tokens, "left" if side == "left" else "right")
    return TokenizationOptions(add_special_tokens, truncation)


def _read_num_tokens(given: dict[str, object]) -> int | None:
    """Returns `truncate_prompt_tokens`, which transformers spells `truncation` and `max_length`."""
    truncation = given.get("truncation", False)
    if truncation in (True, "longest_first"):
        if "truncate_prompt_tokens" in given:
            raise InputError("give truncation or truncate_prompt_tokens, not both")
        if "max_length" not in given:
            return -1
        return validation.integer("max_length", given["max_length"], low=1)
    if truncation not in (False, "do_not_truncate"):
        validation.boolean("truncation", truncation)
    if "max_length" in given:
        raise InputError("max_length needs truncation=True in tokenization_kwargs")
    if "truncate_prompt_tokens" not in given:
        return None
    return validation.integer("truncate_prompt_tokens", given["truncate_prompt_tokens"], low=-1)
