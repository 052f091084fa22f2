"""The base of every API's request bodies: strict validation, with errors that name the field.

A field that would change the reply is either declared and honoured, or listed in `no_effect` or
`unsupported` and refused by name. Any other key is ignored and logged, unless it is a near miss of
a top-level field. Null is the same as leaving a field out.
"""

import codecs
import json
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from turnout.config.vllm_compat import NoEffect
from turnout.prompts.errors import FieldError
from turnout.server.errors import ApiError
from turnout.server.request_limits import check_body, check_other_fields
from turnout.server.unknown_fields import NearMisses, ignored_fields

T = TypeVar("T")
Json = dict[str, Any]
# A list whose validation ends at the first wrong item: a million must not make a million errors.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
# A string may stand for an object that has only a type.
StringAsType = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)

_FIELD_ERROR_TYPE = "field"
_NOT_SUPPORTED = "this field is not supported"
_MAX_EXACT_FLOAT = 2**53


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
    # Known fields that are accepted only at these values, which ask for no change.
    no_effect: ClassVar[NoEffect] = {}
    # Known fields that are refused at any other value, each with the reason or the alternative.
    unsupported: ClassVar[Mapping[str, str]] = {}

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
        """Returns the declared fields that are not null, once the other keys have been checked."""
        if not isinstance(content, dict):
            return content
        declared = _declared_names(cls)
        kept = {}
        for name, value in content.items():
            if value is None:
                continue
            if name in declared:
                kept[name] = whole_as_int(value)
            else:
                cls._check_undeclared(name, value)
        return kept

    @classmethod
    def _check_undeclared(cls, name: str, value: object) -> None:
        """Refuses a field that asks for what Turnout does not do, and logs an unknown key."""
        accepted_values = cls.no_effect.get(name, ())
        if value in accepted_values:
            return
        if name in cls.unsupported:
            raise field_error(name, f"{_NOT_SUPPORTED}; {cls.unsupported[name]}")
        if name in cls.no_effect:
            exception = f", except as {json.dumps(accepted_values[0])}" if accepted_values else ""
            raise field_error(name, _NOT_SUPPORTED + exception)
        intended = _near_misses(cls).find(name) if issubclass(cls, ModelRequest) else None
        if intended:
            raise field_error(name, f"{_NOT_SUPPORTED}; did you mean {intended}?")
        ignored_fields.add(name, cls.__name__)


class ModelRequest(ApiModel):
    """A request's body, which may name the model. Only at this level are near misses refused."""

    model: str | None = None


def require_fields(model: ApiModel, kind: str, *names: str) -> None:
    """Raises a validation error unless an object of this kind has all of the fields."""
    for name in names:
        if getattr(model, name) is None:
            raise field_error(name, f"{kind} needs this field")


def whole_as_int(value: Any) -> Any:
    """Returns a whole float as an int, and any other value as it is. To JSON, 3.0 is 3."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_FLOAT
    return int(value) if is_whole else value


@cache
def _declared_names(model: type[ApiModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


@cache
def _near_misses(model: type[ApiModel]) -> NearMisses:
    return NearMisses([*_declared_names(model), *model.no_effect, *model.unsupported])
