"""The `hf` data set: rows from the Hugging Face Hub, a folder or a file, understood by their columns."""

import glob
import importlib
import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from turnout import validation
from turnout.bench.serving.json_rows import Row, read_rows
from turnout.bench.serving.rows import (
    blamed,
    conversation_request,
    make_request,
    prompt_text,
    shuffled,
    templated,
)
from turnout.bench.serving.workload import Request, Workload
from turnout.prompts.tokenizer import Tokenizer


class _Layout(NamedTuple):
    column: str | None = None
    split: str = "train"
    subset: str | None = None


_KNOWN = {
    "lmarena-ai/VisionArena-Chat": _Layout("conversation"),
    "lmarena-ai/vision-arena-bench-v0.1": _Layout("turns"),
    "lmms-lab/LLaVA-OneVision-Data": _Layout("conversations"),
    "Aeala/ShareGPT_Vicuna_unfiltered": _Layout("conversations"),
    "philschmid/mt-bench": _Layout("turns"),
    "openai/openai_humaneval": _Layout("prompt", "test"),
    "openai/gsm8k": _Layout("question", "test", "main"),
}
_COLUMNS = ("conversation", "conversations", "turns", "prompt", "question")
_IMAGE_OUTPUT_LEN, _TEXT_OUTPUT_LEN = 128, 256


def hf_requests(workload: Workload, tokenizer: Tokenizer | None) -> Generator[Request]:
    name = (
        validation.one_of("--hf-name", workload.hf_name, _KNOWN)
        if workload.hf_name
        else str(workload.dataset_path)
    )
    layout = _KNOWN.get(name.rstrip("/"), _Layout())
    with closing(_rows(workload, layout)) as rows:
        for row in rows:
            if request := _request(row, layout.column or _column(row), workload, tokenizer):
                yield request


def _column(row: Row) -> str:
    for column in _COLUMNS:
        if column in row.fields:
            return column
    raise ValueError(
        f"{row.place}: its columns, {', '.join(row.fields)}, include none of {', '.join(_COLUMNS)}"
    )


def _request(
    row: Row, column: str, workload: Workload, tokenizer: Tokenizer | None
) -> Request | None:
    if column == "conversations":
        return conversation_request(row, workload, tokenizer)
    with blamed(row):
        prompt = prompt_text(row, column)
    if "images" in row.fields or "image" in row.fields:
        return make_request(
            row, prompt, workload.output_len or _IMAGE_OUTPUT_LEN, workload, tokenizer
        )
    prompt = templated(prompt, workload, tokenizer)
    return make_request(row, prompt, workload.output_len or _TEXT_OUTPUT_LEN, workload, tokenizer)


def _rows(workload: Workload, layout: _Layout) -> Generator[Row]:
    name = str(workload.dataset_path)
    path, split = Path(name).expanduser(), workload.hf_split or layout.split
    source: dict[str, Any] = dict(path=str(path), name=workload.hf_subset or layout.subset)
    if path.is_file():
        if workload.hf_subset:
            raise ValueError(f"{name} is one file, and has no subset {workload.hf_subset}")
        if split not in ("train", layout.split):  # `datasets` calls a lone file's rows train
            raise ValueError(f"{name} is one file, and has no split {split}; leave out --hf-split")
        if path.suffix.lower() != ".parquet":
            yield from shuffled(read_rows(name), workload)
            return
        source = dict(path="parquet", data_files={split: glob.escape(str(path.absolute()))})
    elif not path.exists():
        if name.startswith((".", "/", "~")) or path.suffix in (".parquet", ".json", ".jsonl"):
            raise ValueError(f"the data set {name} does not exist")
        source["path"] = name.rstrip("/")
    datasets = _import_datasets()
    order = " after shuffling" if workload.shuffle else ""
    try:
        rows = datasets.load_dataset(**source, split=split, streaming=workload.hf_stream)
        for number, fields in enumerate(
            rows.shuffle(seed=workload.seed) if workload.shuffle else rows, 1
        ):
            yield Row(f"{name}, row {number}{order}", fields)
    except (
        Exception
    ) as error:  # they come from the library, Arrow, HTTP and Pillow, and share no base class
        raise ValueError(
            f"cannot read the data set {name}: {validation.one_line(error) or repr(error)}"
        ) from error


def _import_datasets() -> Any:
    # Read once, on import. Otherwise it loads PyTorch, and asks a server to count the reading of a local file.
    switches = {
        name: "0" for name in ("USE_TORCH", "HF_UPDATE_DOWNLOAD_COUNTS") if name not in os.environ
    }
    os.environ.update(switches)
    try:
        return importlib.import_module("datasets")
    except ImportError as error:
        raise ValueError(f"the hf data set needs `pip install datasets`: {error}") from error
    finally:
        for name in switches:
            del os.environ[name]
