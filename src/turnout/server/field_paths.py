"""Rewrites an error about a translated chat request, to name the field that the client sent."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from turnout.errors import InputError
from turnout.server.errors import ApiError

_LAST_STEP = re.compile(r"\.[^.\[]*$|\[[^.\[]*$")
_MESSAGE_NUMBER = re.compile(r"^message \d+(?=: )")  # as the prompt builder counts them
_LEADING_PATH = re.compile(r"^\w+(?:\[\d+\][\w.\[\]]*)?")
_FIELD_NAME = re.compile(r"(?<![\w.'\"])[a-z]+(?:_[a-z]+)+(?![\w'\"])")


class FieldPaths:
    """Knows from which field of an API's request each field of a chat request was made."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        """Starts with the top-level fields, such as `{"max_tokens": "max_output_tokens"}`."""
        self._sources = dict(sources)

    def add(self, chat_path: str, source: str) -> None:
        """Records the source of a field and of all within it, such as `messages[2].content`."""
        self._sources[chat_path] = source

    def source(self, chat_path: str) -> str:
        """Returns the client's path for a chat request's. One with no record stays as it is."""
        prefix = chat_path
        while prefix not in self._sources:
            prefix, num_steps = _LAST_STEP.subn("", prefix)
            if not num_steps:
                return chat_path
        return self._sources[prefix] + chat_path.removeprefix(prefix)

    @contextmanager
    def renaming_errors(self) -> Iterator[None]:
        """Raises an error about bad input again, with the client's names for the fields."""
        try:
            yield
        except (ApiError, InputError) as error:
            raise self._rename(ApiError.from_exception(error)) from None

    def _rename(self, error: ApiError) -> ApiError:
        message = str(error)
        param = error.param
        if param:
            message = _MESSAGE_NUMBER.sub(lambda _: param, message)
        leading = _LEADING_PATH.match(message)
        subject = leading[0] if leading else ""
        if param and message.startswith(f"{param}: "):
            subject = param
        rest = _FIELD_NAME.sub(lambda name: self.source(name[0]), message.removeprefix(subject))
        message = self.source(subject) + rest
        source = param and self.source(param)
        return ApiError(error.status, message, source, error.code, error.headers)
