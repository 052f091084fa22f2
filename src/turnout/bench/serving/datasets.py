"""Draws the requests of `turnout bench serve` from one of vLLM's data sets.

- `random` and `random-mm` are random tokens, and images of noise.
- `custom` and `sharegpt` are files of JSON rows.
- `hf` is rows from the Hugging Face Hub, a folder or a file, understood by their columns.
"""

import base64
import glob
import importlib
import io
import json
import logging
import math
import os
import random
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from turnout import validation
from turnout.bench.text_files import read_text
from turnout.multimodal.image import ImageSource
from turnout.prompts.chat import check_text
from turnout.prompts.tokenizer import Tokenizer

T = TypeVar("T")

# vLLM's default output lengths.
_RANDOM_OUTPUT_LEN = 128
_IMAGE_OUTPUT_LEN = 128
_TEXT_OUTPUT_LEN = 256
# vLLM's limits on a conversation, in tokens. With the same ones, a seed picks the same rows.
_MIN_TURN_LEN = 4
_MAX_PROMPT_LEN = 1024
_MAX_TOTAL_LEN = 2048
_MAX_LENGTH_CORRECTIONS = 20  # of a random text; three or four are usual
_BETWEEN_ROWS = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark each

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleRequest:
    """One request to send to the server."""

    prompt: str
    output_len: int
    prompt_len: int | None = None  # of the text alone; None without a tokenizer
    images: tuple[str, ...] = ()  # URLs, which follow the text in the message


@dataclass(frozen=True)
class DatasetConfig:
    """Which data set to draw from, and how. The defaults are vLLM's."""

    dataset_name: str = "random"
    dataset_path: str | None = None
    num_prompts: int = 1000  # below 1: every row
    seed: int = 0
    output_len: int | None = None  # None: the data set's own; -1: each row's `output_tokens`
    shuffle: bool = True
    oversample: bool = True
    template_kwargs: Mapping[str, Any] | None = None  # None: the client applies no chat template

    input_len: int = 1024
    prefix_len: int = 0
    range_ratio: tuple[float, float] = (0.0, 0.0)  # of the input and of the output

    images_per_request: int = 1
    images_range_ratio: float = 0.0
    image_limit: int = 255
    # Weights by (height, width).
    image_sizes: Mapping[tuple[int, int], float] = field(
        default_factory=lambda: {(256, 256): 0.5, (720, 1280): 0.5}
    )

    hf_name: str | None = None
    hf_subset: str | None = None
    hf_split: str | None = None
    hf_stream: bool = True


class _Row(NamedTuple):
    location: str  # for messages, such as "rows.jsonl, line 3"
    fields: dict[str, Any]


class _HubDataset(NamedTuple):
    """Where a data set on the Hub keeps its prompts."""

    column: str | None = None
    split: str = "train"
    subset: str | None = None


_HUB_DATASETS = {
    "lmarena-ai/VisionArena-Chat": _HubDataset("conversation"),
    "lmarena-ai/vision-arena-bench-v0.1": _HubDataset("turns"),
    "lmms-lab/LLaVA-OneVision-Data": _HubDataset("conversations"),
    "Aeala/ShareGPT_Vicuna_unfiltered": _HubDataset("conversations"),
    "philschmid/mt-bench": _HubDataset("turns"),
    "openai/openai_humaneval": _HubDataset("prompt", split="test"),
    "openai/gsm8k": _HubDataset("question", split="test", subset="main"),
}
_PROMPT_COLUMNS = ("conversation", "conversations", "turns", "prompt", "question")


def make_requests(
    config: DatasetConfig,
    tokenizer: Tokenizer | None,
    warmups: int = 0,
    progress: Callable[[float], None] = lambda done: None,
) -> list[SampleRequest]:
    """Returns the requests to time, and after them `warmups` more, which change no others.

    Warm-ups are further draws, so that they do not put a timed prompt in the server's prefix cache.
    """
    draw = {
        "random": _random_requests,
        "random-mm": _random_requests,
        "sharegpt": _sharegpt_requests,
        "custom": _custom_requests,
        "hf": _hf_requests,
    }[config.dataset_name]
    limit = config.num_prompts + warmups if config.num_prompts > 0 else None
    requests: list[SampleRequest] = []
    with closing(draw(config, tokenizer)) as source:
        for request in islice(source, limit):
            requests.append(request)
            progress(len(requests) / limit if limit else 0)
    if not requests:
        raise ValueError(f"{config.dataset_path} has no row that can be used")

    num_timed = config.num_prompts if limit else len(requests)
    if len(requests) < num_timed:
        shortage = f"{config.dataset_path} has {len(requests)} usable rows for {num_timed} prompts"
        if config.oversample:
            logger.warning("%s: they are repeated, and may hit a prefix cache", shortage)
        else:
            logger.warning("%s: each is sent once", shortage)
            num_timed = len(requests)
    return list(islice(cycle(requests), num_timed + warmups))


def jpeg_url(image: Image.Image) -> str:
    """Returns an image as the `data:` URL of a JPEG.

    It has Pillow's default quality, as in vLLM's client, so that a server has the same work to do.
    """
    file = io.BytesIO()
    image.save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getbuffer()).decode()}"


# The random data sets.


def _random_requests(
    config: DatasetConfig, tokenizer: Tokenizer | None
) -> Generator[SampleRequest]:
    """Yields random requests without end."""
    if tokenizer is None:
        raise ValueError(
            f"the {config.dataset_name} data set needs a tokenizer; name one with --tokenizer"
        )
    rng = np.random.default_rng(config.seed)
    texts = _RandomTexts(tokenizer, rng)
    num_special = len(tokenizer.encode(""))  # such as a BOS token, which the server puts in
    input_ratio, output_ratio = config.range_ratio
    min_input, max_input = _range_around(max(config.input_len - num_special, 0), input_ratio)
    min_output, max_output = _range_around(config.output_len or _RANDOM_OUTPUT_LEN, output_ratio)
    if config.prefix_len + min_input < 1:
        raise ValueError(
            f"an input length of {config.input_len} can give an empty prompt; "
            "raise --random-input-len"
        )
    _, prefix_ids = texts.generate([], config.prefix_len)
    while True:
        input_len = config.prefix_len + int(rng.integers(min_input, max_input, endpoint=True))
        output_len = int(rng.integers(max(min_output, 1), max_output, endpoint=True))
        text, token_ids = texts.generate(prefix_ids, input_len)
        images = _random_images(config, rng) if config.dataset_name == "random-mm" else ()
        yield SampleRequest(text, output_len, len(token_ids) + num_special, images)


class _RandomTexts:
    """Makes texts of an exact number of tokens."""

    def __init__(self, tokenizer: Tokenizer, rng: np.random.Generator) -> None:
        self._tokenizer = tokenizer
        self._rng = rng
        added_ids = set(tokenizer.backend.get_added_tokens_decoder())
        ordinary_ids = sorted(set(tokenizer.get_vocab().values()) - added_ids)
        texts = tokenizer.backend.decode_batch([[token_id] for token_id in ordinary_ids])
        # A token that is only a part of a character cannot be sent as text.
        is_text = ["\ufffd" not in text for text in texts]
        self._usable_ids = np.array(ordinary_ids)[is_text]

    def generate(self, prefix_ids: list[int], length: int) -> tuple[str, list[int]]:
        """Returns a text of `length` tokens that starts with the prefix, and its token ids.

        Random tokens merge and split when their text is tokenized, so the length is corrected.
        """
        text = ""
        token_ids = prefix_ids
        for _ in range(_MAX_LENGTH_CORRECTIONS):
            num_missing = max(length - len(token_ids), 0)
            new_ids = self._rng.choice(self._usable_ids, num_missing).tolist()
            text = self._tokenizer.backend.decode(token_ids[:length] + new_ids).rstrip("\ufffd")
            token_ids = self._tokenizer.encode(text, add_special_tokens=False)
            if len(token_ids) == length:
                break
        return text, token_ids


def _random_images(config: DatasetConfig, rng: np.random.Generator) -> tuple[str, ...]:
    """Returns the URLs of one request's images of noise."""
    min_count, max_count = _range_around(config.images_per_request, config.images_range_ratio)
    if min_count > config.image_limit:
        raise ValueError(
            f"a request has at least {min_count} images, "
            f"but --random-mm-limit-mm-per-prompt allows {config.image_limit}"
        )
    count = rng.integers(min_count, min(max_count, config.image_limit), endpoint=True)
    sizes = list(config.image_sizes)
    weights = np.array(list(config.image_sizes.values()))
    urls = []
    for index in rng.choice(len(sizes), count, p=weights / weights.sum()):
        noise = rng.integers(0, 256, (*sizes[index], 3), np.uint8)
        urls.append(jpeg_url(Image.fromarray(noise)))
    return tuple(urls)


def _range_around(middle: int, ratio: float) -> tuple[int, int]:
    return math.floor(middle * (1 - ratio)), math.ceil(middle * (1 + ratio))


# The data sets that have rows.


def _custom_requests(
    config: DatasetConfig, tokenizer: Tokenizer | None
) -> Generator[SampleRequest]:
    # Every row is checked first, so that a bad one is reported even if it would not be drawn.
    entries = []
    for row in _read_json_rows(str(config.dataset_path)):
        with _naming_row(row):
            output_len = config.output_len or _TEXT_OUTPUT_LEN
            if output_len == -1:
                output_len = _output_tokens(row)
            entries.append((row, _prompt_text(row, "prompt"), output_len))
    for row, prompt, output_len in _shuffle(entries, config):
        formatted = _apply_chat_template(prompt, config, tokenizer)
        yield _make_request(row, formatted, output_len, config, tokenizer)


def _sharegpt_requests(
    config: DatasetConfig, tokenizer: Tokenizer | None
) -> Generator[SampleRequest]:
    rows = _read_json_rows(str(config.dataset_path))
    unusable = [row for row in rows if "conversations" not in row.fields]
    if unusable:
        location = unusable[0].location
        if len(unusable) == len(rows):
            raise ValueError(f'{location}: there is no "conversations"; is --dataset-name right?')
        message = 'rows with no "conversations" are left out: %d, first at %s'
        logger.warning(message, len(unusable), location)
    if tokenizer is None and config.output_len:
        logger.warning("without a tokenizer, conversations are not filtered by length")
    for row in _shuffle([row for row in rows if _first_exchange(row)], config):
        request = _conversation_request(row, config, tokenizer)
        if request is not None:
            yield request


def _hf_requests(config: DatasetConfig, tokenizer: Tokenizer | None) -> Generator[SampleRequest]:
    name = str(config.dataset_path)
    if config.hf_name:
        name = validation.one_of("--hf-name", config.hf_name, _HUB_DATASETS)
    dataset = _HUB_DATASETS.get(name.rstrip("/"), _HubDataset())
    with closing(_read_hf_rows(config, dataset)) as rows:
        for row in rows:
            column = dataset.column or _find_prompt_column(row)
            if column == "conversations":
                request = _conversation_request(row, config, tokenizer)
            else:
                request = _single_turn_request(row, column, config, tokenizer)
            if request is not None:
                yield request


def _single_turn_request(
    row: _Row, column: str, config: DatasetConfig, tokenizer: Tokenizer | None
) -> SampleRequest:
    with _naming_row(row):
        prompt = _prompt_text(row, column)
    if "images" in row.fields or "image" in row.fields:
        output_len = config.output_len or _IMAGE_OUTPUT_LEN
    else:
        output_len = config.output_len or _TEXT_OUTPUT_LEN
        prompt = _apply_chat_template(prompt, config, tokenizer)
    return _make_request(row, prompt, output_len, config, tokenizer)


def _conversation_request(
    row: _Row, config: DatasetConfig, tokenizer: Tokenizer | None
) -> SampleRequest | None:
    """Returns the first turn with the length of the second, or None if either is out of bounds."""
    prompt, reply = _first_exchange(row) or ("", "")
    if tokenizer is None:
        if config.output_len is None:
            raise ValueError(
                "measuring the data set's replies needs a tokenizer; "
                "give --tokenizer or --output-len"
            )
        if not prompt.strip():
            return None
        return _make_request(row, prompt, config.output_len, config, tokenizer)

    prompt_len = len(tokenizer.encode(prompt))
    output_len = config.output_len or len(tokenizer.encode(reply))
    reply_is_too_short = config.output_len is None and output_len < _MIN_TURN_LEN
    if reply_is_too_short or not _MIN_TURN_LEN <= prompt_len <= _MAX_PROMPT_LEN:
        return None
    if prompt_len + output_len > _MAX_TOTAL_LEN:
        return None
    return _make_request(row, prompt, output_len, config, tokenizer)


def _make_request(
    row: _Row, prompt: str, output_len: int, config: DatasetConfig, tokenizer: Tokenizer | None
) -> SampleRequest:
    """Returns a request with the row's images."""
    with _naming_row(row):
        for kind in ("video", "audio"):
            if row.fields.get(kind):
                raise ValueError(f"{kind} is not supported")
        images = row.fields.get("images") or row.fields.get("image") or []
        if not isinstance(images, list):
            images = [images]
        if config.dataset_name != "custom":
            images = images[:1]  # the others belong to later turns
        folder = Path(str(config.dataset_path)).expanduser().parent
        urls = tuple(_image_url(image, folder) for image in images)
        prompt_len = None if tokenizer is None else len(tokenizer.encode(prompt))
        return SampleRequest(prompt, output_len, prompt_len, urls)


def _first_exchange(row: _Row) -> tuple[str, str] | None:
    """Returns a conversation's first two turns, or None if it is shorter, as many are."""
    with _naming_row(row):
        match row.fields.get("conversations") or []:
            case [] | [_]:
                return None
            case [{"value": str(prompt)}, {"value": str(reply)}, *_]:
                return check_text(prompt), check_text(reply)
        raise ValueError(
            '"conversations" must be a list of objects, each with a "value" that is text'
        )


def _find_prompt_column(row: _Row) -> str:
    for column in _PROMPT_COLUMNS:
        if column in row.fields:
            return column
    raise ValueError(
        f"{row.location}: its columns, {', '.join(row.fields)}, "
        f"include none of {', '.join(_PROMPT_COLUMNS)}"
    )


def _prompt_text(row: _Row, column: str) -> str:
    """Returns a column's text, or that of the first message in it."""
    if column not in row.fields:
        present = ", ".join(map(repr, row.fields)) or "an empty object"
        raise ValueError(f'there is no "{column}", only {present}')
    value = row.fields[column]
    if column in ("conversation", "turns"):
        while isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, dict):
            value = value.get("content")
    if not isinstance(value, str) or (column == "prompt" and not value):
        raise ValueError(f'"{column}" must hold text, not {value!r:.60}')
    return check_text(value)


def _output_tokens(row: _Row) -> int:
    """Returns a row's `output_tokens`. Exported tables have it as text or as a float."""
    value = row.fields.get("output_tokens")
    if isinstance(value, str) or (isinstance(value, float) and value.is_integer()):
        with suppress(ValueError):
            value = int(value)
    return validation.integer('"output_tokens"', value, 1)


def _image_url(image: object, folder: Path) -> str:
    """Returns the URL to send for a row's image. A relative path is first tried in `folder`."""
    if isinstance(image, dict):  # as `datasets` stores one
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str):
        if image.startswith(("http://", "https://", "file://", "data:")):
            return image
        if (folder / image).is_file():
            image = folder / image
    return jpeg_url(ImageSource(image, "image 1").decode())


def _apply_chat_template(prompt: str, config: DatasetConfig, tokenizer: Tokenizer | None) -> str:
    """Returns the prompt as a user's message in the chat template, if the client is to apply it."""
    if config.template_kwargs is None:
        return prompt
    advice = "--skip-chat-template or --backend openai-chat"
    if tokenizer is None:
        raise ValueError(
            f"there is no tokenizer to format prompts with; give --tokenizer, {advice}"
        )
    if tokenizer.chat_template is None:
        raise ValueError(f"there is no chat template to format prompts with; give {advice}")
    options = {"add_generation_prompt": True, **config.template_kwargs, "tokenize": False}
    return str(tokenizer.apply_chat_template([{"role": "user", "content": prompt}], **options))


def _shuffle(entries: list[T], config: DatasetConfig) -> list[T]:
    if config.shuffle:
        random.Random(config.seed).shuffle(entries)
    return entries


@contextmanager
def _naming_row(row: _Row) -> Iterator[None]:
    """Puts the row's location before the message of a ValueError from the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{row.location}: {error}") from error


# Reading rows.


def _read_json_rows(path: str) -> list[_Row]:
    """Reads a file of JSON objects, which stand in an array or one after another."""
    text = read_text(path)
    is_array = text.lstrip().startswith("[")
    rows = []
    for position, value in _parse_array(text, path) if is_array else _parse_lines(text, path):
        location = f"{path}, {position}"
        if not isinstance(value, dict):
            raise ValueError(f"{location}: expected a JSON object, not {json.dumps(value)[:40]}")
        rows.append(_Row(location, value))
    return rows


def _parse_array(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each entry of a JSON array, after its position for messages."""
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise _invalid_json(path, error.lineno, error) from error
    except RecursionError:
        raise ValueError(f"{path}: not valid JSON: it is nested too deeply") from None
    for number, value in enumerate(values, 1):
        yield f"row {number}", value


def _parse_lines(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each value of JSON Lines, after its position for messages.

    A value may span several lines, as those that `jq` prints do.
    """
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while True:
        gap = _BETWEEN_ROWS.match(text, end)
        assert gap
        line += text.count("\n", start, gap.end())
        start = gap.end()
        if start == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _invalid_json(path, line, error) from error
        except RecursionError:
            message = f"{path}, line {line}: not valid JSON: it is nested too deeply"
            raise ValueError(message) from None
        yield f"line {line}", value


def _invalid_json(path: str, line: int, error: json.JSONDecodeError) -> ValueError:
    """Returns an error that names a row's line, and also where the parser noticed the fault.

    An unclosed object is noticed only on a later line.
    """
    cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return ValueError(f"{path}, line {line}: not valid JSON: {cause}")


def _read_hf_rows(config: DatasetConfig, dataset: _HubDataset) -> Generator[_Row]:
    """Yields the rows of a JSON or Parquet file, a folder, or a data set on the Hub."""
    name = str(config.dataset_path)
    path = Path(name).expanduser()
    split = config.hf_split or dataset.split
    subset = config.hf_subset or dataset.subset
    if path.is_file():
        if config.hf_subset:
            raise ValueError(f"{name} is one file, and has no subset {config.hf_subset}")
        if split not in ("train", dataset.split):  # `datasets` calls a lone file's rows train
            raise ValueError(f"{name} is one file, and has no split {split}; leave out --hf-split")
        if path.suffix.lower() == ".parquet":
            data_files = {split: glob.escape(str(path.absolute()))}
            yield from _load_dataset(config, path="parquet", data_files=data_files, split=split)
        else:
            yield from _shuffle(_read_json_rows(name), config)
    elif path.exists():
        yield from _load_dataset(config, path=str(path), name=subset, split=split)
    elif name.startswith((".", "/", "~")) or path.suffix in (".parquet", ".json", ".jsonl"):
        raise ValueError(f"the data set {name} does not exist")
    else:
        yield from _load_dataset(config, path=name.rstrip("/"), name=subset, split=split)


def _load_dataset(config: DatasetConfig, **arguments: Any) -> Iterator[_Row]:
    """Yields the rows of `datasets.load_dataset(**arguments)`."""
    datasets = _import_datasets()
    order = " after shuffling" if config.shuffle else ""
    try:
        rows = datasets.load_dataset(**arguments, streaming=config.hf_stream)
        if config.shuffle:
            rows = rows.shuffle(seed=config.seed)
        for number, fields in enumerate(rows, 1):
            yield _Row(f"{config.dataset_path}, row {number}{order}", fields)
    except Exception as error:  # of the library, Arrow, HTTP or Pillow, which share no base class
        cause = validation.one_line(error) or repr(error)
        raise ValueError(f"cannot read the data set {config.dataset_path}: {cause}") from error


def _import_datasets() -> Any:
    """Imports Hugging Face's `datasets`, with two of its switches off unless the user set them.

    They are read once, on import. With them on, it loads PyTorch, and asks a server to count the
    reading of a local file.
    """
    switches = ("USE_TORCH", "HF_UPDATE_DOWNLOAD_COUNTS")
    unset = [name for name in switches if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "0"))
    try:
        return importlib.import_module("datasets")
    except ImportError as error:
        raise ValueError(f"the hf data set needs `pip install datasets`: {error}") from error
    finally:
        for name in unset:
            del os.environ[name]
