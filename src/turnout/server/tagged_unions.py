"""Validates an object as the model that its `type` names, and refuses other types by name.

pydantic's own tagged union would put the tag into the path of every error.
"""

from collections.abc import Collection
from typing import Any, get_args

from pydantic import PlainValidator
from pydantic_core import PydanticKnownError

from turnout.server.schema import ApiModel, field_error
from turnout.validation import listed


def one_of(
    union: Any, *, key: str = "type", default: str | None = None, advice: str = ""
) -> PlainValidator:
    """Returns the validator of a union of models, or of one. Each has its tags as a `Literal`."""
    models: dict[str, type[ApiModel]] = {
        tag: model
        for model in get_args(union) or [union]
        for tag in get_args(model.model_fields[key].annotation)
    }

    def validate(content: Any) -> ApiModel:
        tag = read_tag(content, models, key=key, default=default, advice=advice)
        return models[tag].model_validate(content)

    return PlainValidator(validate)


def read_tag(
    content: Any,
    tags: Collection[str],
    *,
    key: str = "type",
    default: str | None = None,
    advice: str = "",
) -> str:
    """Returns which of `tags` an unvalidated object has. Without `advice`, a refusal lists them."""
    if not isinstance(content, dict):
        raise PydanticKnownError("model_type", {"class_name": "object"})
    tag = default if content.get(key) is None else content[key]
    if isinstance(tag, str) and tag in tags:
        return tag
    choices = listed(list(tags), "or")
    if not isinstance(tag, str):
        raise field_error(key, f"it must be {choices}")
    raise field_error(key, f"{tag[:100]!r} is not supported here; {advice or f'use {choices}'}")
