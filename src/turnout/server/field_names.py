"""Rewords the chat path's errors for a request that was translated from another API."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from turnout.errors import InputError
from turnout.server.errors import ApiError

# An error begins with its field: a path such as `messages[1].content`, or "message 2:".
_LEADING_FIELD = re.compile(r"message (?P<number>\d+)(?=:)|\w+(?:\[\d+\]|\.\w+)*")
_PATH_STEP = re.compile(r"\[\d+\]|\.?\w+")


class FieldNames:
    """Maps the fields of a translated chat request back to the fields that the client sent."""

    def __init__(self, paths: Mapping[str, str], phrases: Mapping[str, str]) -> None:
        """Takes the client's name for chat `paths`, and for `phrases` anywhere in a message."""
        self._paths = dict(paths)
        self._phrases = phrases

    def add(self, chat_path: str, client_path: str) -> None:
        """Records where a chat field came from. It also stands for the fields inside that one."""
        self._paths[chat_path] = client_path

    @contextmanager
    def rewording_errors(self) -> Iterator[None]:
        """Rewords a refusal that is raised within the `with` block."""
        try:
            yield
        except (ApiError, InputError) as error:
            raise self.reword(ApiError.from_exception(error)) from None

    def reword(self, error: ApiError) -> ApiError:
        """Returns the same error, with the client's names in its message and its `param`."""
        message = str(error)
        field = _LEADING_FIELD.match(message)
        if field:
            path = f"messages[{int(field['number']) - 1}]" if field["number"] else field[0]
            message = (self._client_path(path) or field[0]) + message[field.end() :]
        for chat_phrase, client_phrase in self._phrases.items():
            message = message.replace(chat_phrase, client_phrase)
        param = error.param and (self._client_path(error.param) or error.param)
        return ApiError(error.status, message, param, error.code, error.headers)

    def _client_path(self, chat_path: str) -> str | None:
        """Returns the origin of a field, or else of the nearest field around it that has one."""
        steps = _PATH_STEP.findall(chat_path)
        for length in range(len(steps), 0, -1):
            client_path = self._paths.get("".join(steps[:length]))
            if client_path:
                return client_path
        return None
