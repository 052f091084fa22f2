"""The `custom` and `sharegpt` data sets, each a file of JSON rows."""

import logging
from collections.abc import Generator
from contextlib import suppress

from turnout import validation
from turnout.bench.serving.json_rows import Row, read_rows
from turnout.bench.serving.rows import (
    blamed,
    conversation_request,
    first_exchange,
    make_request,
    prompt_text,
    shuffled,
    templated,
)
from turnout.bench.serving.workload import Request, Workload
from turnout.prompts.tokenizer import Tokenizer

_CUSTOM_OUTPUT_LEN = 256
logger = logging.getLogger(__name__)


def custom_requests(workload: Workload, tokenizer: Tokenizer | None) -> Generator[Request]:
    entries = []
    for row in read_rows(str(workload.dataset_path)):
        with blamed(row):
            length = (
                _output_tokens(row)
                if workload.output_len == -1
                else workload.output_len or _CUSTOM_OUTPUT_LEN
            )
            entries.append((row, prompt_text(row, "prompt"), length))
    for row, prompt, length in shuffled(entries, workload):
        yield make_request(row, templated(prompt, workload, tokenizer), length, workload, tokenizer)


def sharegpt_requests(workload: Workload, tokenizer: Tokenizer | None) -> Generator[Request]:
    rows = read_rows(str(workload.dataset_path))
    if others := [row for row in rows if "conversations" not in row.fields]:
        if len(others) == len(rows):
            raise ValueError(
                f'{others[0].place}: there is no "conversations"; is --dataset-name right?'
            )
        logger.warning(
            'rows with no "conversations" are left out: %d, first at %s',
            len(others),
            others[0].place,
        )
    if tokenizer is None and workload.output_len:
        logger.warning("without a tokenizer, conversations are not filtered by length")
    for row in shuffled([row for row in rows if first_exchange(row)], workload):
        if request := conversation_request(row, workload, tokenizer):
            yield request


def _output_tokens(row: Row) -> int:
    value = row.fields.get("output_tokens")
    if isinstance(value, str) or (
        isinstance(value, float) and value.is_integer()
    ):  # as tables are exported
        with suppress(ValueError):
            value = int(value)
    return validation.integer('"output_tokens"', value, 1)
