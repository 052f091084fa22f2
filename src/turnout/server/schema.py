"""The base of every API's request bodies: strict validation, with errors that name the field.

A field that is not declared is refused by name, and null is the same as leaving a field out.
"""

import codecs
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from turnout.config.vllm_compat import NoEffect, did_you_mean, find_unsupported
from turnout.prompts.errors import FieldError
from turnout.server.errors import ApiError
from turnout.server.request_limits import check_body, check_other_fields

T = TypeVar("T")
Json = dict[str, Any]
# A list whose validation ends at the first wrong item: a million must not make a million errors.
FailFastList = Annotated[list[T], Field(fail_fast=True)]

_FIELD_ERROR_TYPE = "field"


def parse_json(body: bytearray) -> Any:
    """Returns the JSON value in a request's body, or raises a 400."""
    check_body(body)
    try:
        return from_json(bytes(body).removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def field_error(name: str, problem: str) -> PydanticCustomError:
    """Returns the error by which a validator of a whole object blames one of its fields."""
    return PydanticCustomError(_FIELD_ERROR_TYPE, "{problem}", {"field": name, "problem": problem})


def _to_api_error(validation_error: ValidationError) -> ApiError:
    """Returns a 400 that names the first wrong field by its path, such as `messages[1].role`."""
    error = validation_error.errors(include_input=False)[0]
    path = list(error["loc"])
    if error["type"] == _FIELD_ERROR_TYPE:
        path.append(error["ctx"]["field"])
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in path)
    param = param.removeprefix(".")
    problem = "it must be a JSON object" if error["type"] == "model_type" else error["msg"]
    problem = problem[0].lower() + problem[1:]
    return ApiError(400, f"{param or 'the body'}: {problem}", param or None)


class ApiModel(BaseModel):
    """An object of the API, which is validated strictly."""

    model_config = ConfigDict(strict=True)
    # Fields of OpenAI's or vLLM's that are accepted at the values that ask for no change.
    no_effect: ClassVar[NoEffect] = {}

    @classmethod
    def from_json(cls, content: Any) -> Self:
        """Returns the validated request, or raises a 400."""
        try:
            if isinstance(content, dict):
                cls.check_limits(content)
            return cls.model_validate(content)
        except FieldError as error:
            raise ApiError.from_exception(error) from None
        except ValidationError as error:
            raise _to_api_error(error) from None

    @classmethod
    def check_limits(cls, content: Json) -> None:
        """Raises FieldError for a body that would take long to validate or to turn into prompts."""
        check_other_fields(content)

    @model_validator(mode="before")
    @classmethod
    def _keep_declared_fields(cls, content: Any) -> Any:
        """Drops null and no-effect fields, and refuses any other that is not declared."""
        if not isinstance(content, dict):
            return content
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        present = {name: value for name, value in content.items() if value is not None}
        unsupported = find_unsupported(present, declared, cls.no_effect)
        if unsupported is None:
            return {name: value for name, value in present.items() if name in declared}
        if unsupported in cls.no_effect:
            hint = f", except as {cls.no_effect[unsupported][0]!r}"
        else:
            hint = did_you_mean(unsupported, declared, cutoff=0.8)
        raise field_error(unsupported, f"this field is not supported{hint}")


class ModelRequest(ApiModel):
    """A request that may name the model."""

    model: str | None = None
