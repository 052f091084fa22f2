"""The kinds of bad prompt that the server reports with more than a message."""

from turnout.errors import InputError


class PromptTooLongError(InputError):
    """The prompt cannot fit in the context. `num_tokens` is its length, if that was counted."""

    def __init__(self, message: str, num_tokens: int | None = None) -> None:
        super().__init__(message)
        self.num_tokens = num_tokens


class ReplyTooLongError(InputError):
    """The prompt fits in the context, but not together with the reply that is asked for."""


class FieldError(InputError):
    """Bad input in one field. `param` is its path in OpenAI's API, such as `messages[1].role`."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param

    def __reduce__(self) -> tuple[type["FieldError"], tuple[str, str]]:
        """Makes the error picklable, so that it can pass from a worker process to its parent."""
        return type(self), (str(self), self.param)

    @classmethod
    def at(cls, param: str, problem: str) -> "FieldError":
        """Returns an error whose message starts with the field's path."""
        return cls(f"{param}: {problem}", param)
