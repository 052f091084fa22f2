"""Errors in OpenAI's shape."""

import logging
from collections.abc import Mapping
from typing import Any

from turnout.errors import InputError
from turnout.prompts.errors import PromptTooLongError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Returns the answer to an exception. One that does not stand for bad input is logged."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLongError):
            return cls(400, str(error), code="context_length_exceeded")
        if isinstance(error, InputError):
            return cls(400, str(error))
        logger.error("a request failed", exc_info=error)
        return cls.internal(type(error).__name__)

    @classmethod
    def internal(cls, error_name: str) -> "ApiError":
        return cls(500, f"the server failed with {error_name}; its log has the details")

    def about(self, param: str) -> "ApiError":
        return ApiError(self.status, f"{param}: {self}", param, self.code)

    def as_json(self) -> dict[str, Any]:
        kind = _TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
