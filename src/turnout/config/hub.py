"""Downloads from the Hugging Face Hub. Its client is slow to import, so a model in a folder never loads this."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from turnout.config.checks import one_line

ANSWER_SECONDS = 5.0  # for a model that is cached; the client would wait for ever
_FIRST_ANSWER_SECONDS = 60.0
_AT_ONCE = 8
logger = logging.getLogger(__name__)


def snapshot(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The folder with the model's files that match `patterns`. A cached copy serves if the Hub cannot be reached."""
    cached = None
    with suppress(OSError, ValueError):
        cached = Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), local_files_only=True))
    try:
        info = HfApi().model_info(name, revision=revision, timeout=ANSWER_SECONDS if cached else _FIRST_ANSWER_SECONDS)
    except Exception as error:  # the client's errors share no base class: they come from it, from HTTP and from the OS
        if cached is None:
            raise _refusal(name, error) from error
        if not constants.HF_HUB_OFFLINE:
            logger.warning("using the cached copy of %s: the Hub gave no answer (%s)", name, type(error).__name__)
        return cached
    wanted = [file.rfilename for file in info.siblings or () if any(fnmatch(file.rfilename, each) for each in patterns)]
    if cached and cached.name == info.sha and all((cached / file).is_file() for file in wanted):
        return cached
    config = _fetch(name, revision, "config.json")  # by the revision's name, which the cache then knows offline
    if config is None:
        raise ValueError(f"{name} has no config.json")
    download(name, config.parent, wanted)
    return config.parent


def download(name: str, folder: Path, files: Sequence[str]) -> None:
    """Adds to a snapshot those of the files that its commit has.

    One by one, because `snapshot_download` asks for the repository's tree, which some mirrors do not serve.
    """
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(partial(_fetch, name, folder.name), files))  # a snapshot's folder is named after its commit


def _fetch(name: str, revision: str | None, file: str) -> Path | None:
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise _refusal(name, error) from error


def _refusal(name: str, error: Exception) -> ValueError:
    return ValueError(f"{name} is not a folder, and the Hugging Face Hub did not provide it: {one_line(error)}")
