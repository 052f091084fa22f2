"""One line of a batch's output, in OpenAI's format.

The `id` of an answer holds digests of its request and of the model. The output is therefore all
that a later run needs in order to resume, and there is no second file to fall out of step with it.
"""

import json
import re
import secrets
from typing import NamedTuple

from turnout.server.batch.rows import CustomId, Row, RowError, compact_json, is_custom_id
from turnout.server.schema import Json

_ID_PREFIX = "batch_req_"
_ID = re.compile(_ID_PREFIX + r"(?P<request>[0-9a-f]{24})_(?P<model>[0-9a-f]{24})")
_LINE_START = b'{"id":"' + _ID_PREFIX.encode()
# JSON allows these in a string, but Python's `splitlines` and some editors break lines at them.
_LINE_BREAKS = ("\x85", "\u2028", "\u2029")


class Result(NamedTuple):
    """What became of one row."""

    line: int
    custom_id: CustomId | None
    request_digest: str
    response: Json | None  # None for a row that was never sent
    error: Json | None

    @classmethod
    def of_invalid_row(cls, line: int, problem: RowError) -> "Result":
        """Returns the result of a row that cannot be sent."""
        error = _error(line, dict(message=str(problem), code="invalid_row"))
        return cls(line, problem.custom_id, secrets.token_hex(12), response=None, error=error)

    @classmethod
    def of_response(cls, line: int, row: Row, request_id: str, status: int, body: Json) -> "Result":
        """Returns the result of a row that its route has answered or refused."""
        response = dict(status_code=status, request_id=request_id, body=body)
        error = None if status == 200 else _error(line, body["error"])
        return cls(line, row.custom_id, row.digest, response, error)

    def encode(self, model_digest: str) -> bytes:
        """Returns the line of the output."""
        fields = {
            "id": f"{_ID_PREFIX}{self.request_digest}_{model_digest}",
            "custom_id": self.custom_id,
            "response": self.response,
            "error": self.error,
        }
        content = compact_json(fields)
        for character in _LINE_BREAKS:
            content = content.replace(character.encode(), b"\\u%04x" % ord(character))
        return content + b"\n"


class EarlierResult(NamedTuple):
    """What a run that resumes needs of a line in the output."""

    custom_id: CustomId | None  # None if the row failed
    request_digest: str
    model_digest: str

    @classmethod
    def parse(cls, content: bytes) -> "EarlierResult | None":
        """Returns the result on a line, or None unless `turnout run-batch` wrote all of it."""
        try:
            fields = json.loads(content)
            digests = _ID.fullmatch(fields["id"])
            is_answer = fields["error"] is None
            custom_id = fields["custom_id"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        if not digests or (is_answer and not is_custom_id(custom_id)):
            return None
        return cls(custom_id if is_answer else None, digests["request"], digests["model"])


def is_cut_short(content: bytes) -> bool:
    """Returns whether a line is the start of a result that a killed run was writing."""
    return not content.endswith(b"\n") and _LINE_START.startswith(content[: len(_LINE_START)])


def _error(line: int, cause: Json) -> Json:
    """Returns a result's `error`, from the error object of either API."""
    return {
        "code": cause.get("code") or cause.get("type"),
        "message": f"line {line}: {cause['message']}",
        "param": cause.get("param"),
        "line": line,
    }
