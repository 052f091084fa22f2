"""Turning a data set's rows into requests."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from turnout.bench.serving.json_rows import Row
from turnout.bench.serving.workload import Request, Workload, jpeg_url
from turnout.multimodal.image import ImageSource
from turnout.prompts.chat import check_text
from turnout.prompts.tokenizer import Tokenizer

# vLLM's limits on a conversation, in tokens. With the same ones, a seed picks the same rows.
_SHORTEST, _LONGEST_PROMPT, _LONGEST = 4, 1024, 2048


def first_exchange(row: Row) -> tuple[str, str] | None:
    """None for a conversation of fewer than two turns, of which ShareGPT has many."""
    turns = row.fields.get("conversations") or []
    with blamed(row):
        match turns:
            case [] | [_]:
                return None
            case [{"value": str(prompt)}, {"value": str(reply)}, *_]:
                return check_text(prompt), check_text(reply)
        raise ValueError(
            '"conversations" must be a list of objects, each with a "value" that is text'
        )


def conversation_request(
    row: Row, workload: Workload, tokenizer: Tokenizer | None
) -> Request | None:
    """The first turn, with the length of the second. None if either is out of bounds."""
    prompt, reply = first_exchange(row) or ("", "")
    if tokenizer is None:
        if workload.output_len is None:
            raise ValueError(
                "measuring the data set's replies needs a tokenizer; give --tokenizer or --output-len"
            )
        return (
            make_request(row, prompt, workload.output_len, workload, None)
            if prompt.strip()
            else None
        )
    prompt_len, output_len = (
        len(tokenizer.encode(prompt)),
        workload.output_len or len(tokenizer.encode(reply)),
    )
    too_short = prompt_len < _SHORTEST or (workload.output_len is None and output_len < _SHORTEST)
    if too_short or prompt_len > _LONGEST_PROMPT or prompt_len + output_len > _LONGEST:
        return None
    return make_request(row, prompt, output_len, workload, tokenizer)


def make_request(
    row: Row, prompt: str, output_len: int, workload: Workload, tokenizer: Tokenizer | None
) -> Request:
    with blamed(row):
        for medium in ("video", "audio"):
            if row.fields.get(medium):
                raise ValueError(f"{medium} is not supported")
        images = row.fields.get("images") or row.fields.get("image") or []
        images = images if isinstance(images, list) else [images]
        sent = (
            images if workload.dataset_name == "custom" else images[:1]
        )  # the others belong to later turns
        urls = tuple(
            _image_url(image, Path(str(workload.dataset_path)).expanduser().parent)
            for image in sent
        )
        return Request(
            prompt, output_len, None if tokenizer is None else len(tokenizer.encode(prompt)), urls
        )


def prompt_text(row: Row, column: str) -> str:
    """A column's text, or that of the first message in it."""
    if column not in row.fields:
        raise ValueError(
            f'there is no "{column}", only {", ".join(map(repr, row.fields)) or "an empty object"}'
        )
    value = row.fields[column]
    if column in ("conversation", "turns"):
        while isinstance(value, list) and value:
            value = value[0]
        value = value.get("content") if isinstance(value, dict) else value
    if not isinstance(value, str) or (column == "prompt" and not value):
        raise ValueError(f'"{column}" must hold text, not {value!r:.60}')
    return check_text(value)


def templated(prompt: str, workload: Workload, tokenizer: Tokenizer | None) -> str:
    if workload.template_kwargs is None:
        return prompt
    if tokenizer is None or tokenizer.chat_template is None:
        lacking, remedy = (
            ("no tokenizer", "--tokenizer, ") if tokenizer is None else ("no chat template", "")
        )
        raise ValueError(
            f"there is {lacking} to format prompts with; give {remedy}--skip-chat-template or --backend openai-chat"
        )
    options = {"add_generation_prompt": True, **workload.template_kwargs, "tokenize": False}
    return str(tokenizer.apply_chat_template([{"role": "user", "content": prompt}], **options))


def shuffled(entries: list[Any], workload: Workload) -> list[Any]:
    if workload.shuffle:
        random.Random(workload.seed).shuffle(entries)
    return entries


@contextmanager
def blamed(row: Row) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{row.place}: {error}") from error


def _image_url(image: object, folder: Path) -> str:
    if isinstance(image, dict):  # as `datasets` stores one
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str):
        if image.startswith(("http://", "https://", "file://", "data:")):
            return image
        image = folder / image if (folder / image).is_file() else image
    return jpeg_url(ImageSource(image, "image 1").decode())
