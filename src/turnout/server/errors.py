"""The error that becomes an HTTP error response."""

import logging
from collections.abc import Mapping
from typing import Any

from turnout.errors import InputError
from turnout.prompts.errors import FieldError, PromptTooLongError, ReplyTooLongError

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_OPENAI_TYPES, 404: "not_found_error", 413: "request_too_large"}
logger = logging.getLogger(__name__)


class ApiError(Exception):
    """A refused or failed request, with its HTTP status. `param` names the field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    @classmethod
    def from_exception(cls, error: Exception) -> "ApiError":
        """Returns a 400 for bad input. Any other exception is logged, and becomes a 500."""
        match error:
            case ApiError():
                return error
            case PromptTooLongError():
                return cls(400, str(error), code="context_length_exceeded")
            case ReplyTooLongError():
                return cls(400, str(error), param="max_tokens", code="context_length_exceeded")
            case FieldError():
                return cls(400, str(error), param=error.param)
            case InputError():
                return cls(400, str(error))
        logger.error("a request failed", exc_info=error)
        return cls.internal(type(error).__name__)

    @classmethod
    def internal(cls, error_name: str) -> "ApiError":
        """Returns the 500 for a fault that has been logged. The client learns only its type."""
        return cls(500, f"the server failed with {error_name}; its log has the details")

    def for_param(self, param: str) -> "ApiError":
        """Returns the same error, attributed to a field of the request."""
        return ApiError(self.status, f"{param}: {self}", param, self.code)

    def as_json_for(self, path: str) -> dict[str, Any]:
        """Returns the response's body, in the format of the API that has this route."""
        if f"{path}/".startswith("/v1/messages/"):
            return self.as_anthropic_json()
        return self.as_json()

    def as_json(self) -> dict[str, Any]:
        """Returns the error in OpenAI's format."""
        default_type = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": self.message,
                "type": _OPENAI_TYPES.get(self.status, default_type),
                "param": self.param,
                "code": self.code,
            }
        }

    def as_anthropic_json(self) -> dict[str, Any]:
        """Returns the error in Anthropic's format."""
        default_type = "invalid_request_error" if self.status < 500 else "api_error"
        error_type = _ANTHROPIC_TYPES.get(self.status, default_type)
        return {"type": "error", "error": {"type": error_type, "message": self.message}}

    @property
    def message(self) -> str:
        """The error's text, without a lone surrogate that it may quote, which UTF-8 lacks."""
        return str(self).encode(errors="backslashreplace").decode()
