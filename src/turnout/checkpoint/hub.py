"""Downloads from the Hugging Face Hub. Its client is slow to import, so a model in a folder never loads this."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from turnout.validation import one_line

ANSWER_SECONDS = 5.0  # for a model that is cached; the client would wait for ever
_FIRST_ANSWER_SECONDS = 60.0
_AT_ONCE = 8
_DEFAULT_BRANCH = "main"
logger = logging.getLogger(__name__)


def snapshot(
    name: str, revision: str | None, patterns: Sequence[str], completeness: Callable[[Path], int]
) -> tuple[Path, frozenset[str]]:
    """Returns the folder with the model's files that match `patterns`, and the names of all its files.

    If the Hub cannot be reached, a cached snapshot serves, and there are no names.
    `completeness` ranks the cached snapshots, as `_best_cached` describes.
    """
    cached = _cached(name, revision, patterns)
    earlier = _earlier_snapshots(name, patterns) if revision in (None, _DEFAULT_BRANCH) else []
    timeout = ANSWER_SECONDS if cached or earlier else _FIRST_ANSWER_SECONDS
    try:
        info = HfApi().model_info(name, revision=revision, timeout=timeout)
    except Exception as error:  # the client's errors share no base class: they come from it, from HTTP and from the OS
        best = _best_cached(name, cached, earlier, completeness)
        if best is None:
            raise _refusal(name, error) from error
        if not constants.HF_HUB_OFFLINE:
            logger.warning(
                "using the cached copy of %s: the Hub gave no answer (%s)",
                name,
                type(error).__name__,
            )
        return best, frozenset()
    remote_files = frozenset(file.rfilename for file in info.siblings or ())
    wanted = [
        file for file in sorted(remote_files) if any(fnmatch(file, pattern) for pattern in patterns)
    ]
    if cached and cached.name == info.sha and all((cached / file).is_file() for file in wanted):
        return cached, remote_files
    config = _fetch(
        name, revision, "config.json"
    )  # by the revision's name, which the cache then knows offline
    if config is None:
        advice = (
            "; merge its PEFT adapter into the base model"
            if "adapter_config.json" in remote_files
            else ""
        )
        raise ValueError(f"{name} has no config.json{advice}")
    download(name, config.parent, wanted)
    return config.parent, remote_files


def _cached(name: str, revision: str | None, patterns: Sequence[str]) -> Path | None:
    """Returns the revision's snapshot, unless it is absent or known to lack a file that matches."""
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=list(patterns), local_files_only=True
            )
        )
    except (OSError, ValueError):
        return None


def _earlier_snapshots(name: str, patterns: Sequence[str]) -> list[Path]:
    """Returns the snapshots that the default branch may have left behind, the newest first.

    They are those that no cached branch or tag points to.
    """
    repository = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    try:
        referenced = {ref.read_text() for ref in repository.glob("refs/**/*") if ref.is_file()}
        folders = sorted(repository.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
    except OSError:
        return []
    if not (repository / "refs" / _DEFAULT_BRANCH).is_file():
        return []
    snapshots = [
        _cached(name, folder.name, patterns) for folder in folders if folder.name not in referenced
    ]
    return [folder for folder in snapshots if folder]


def _best_cached(
    name: str, current: Path | None, earlier: Sequence[Path], completeness: Callable[[Path], int]
) -> Path | None:
    """Returns the revision's own snapshot, unless an earlier one is more complete.

    Any program that reads only the config after a new commit moves the branch to a snapshot
    without weights. The model that ran before is still in the cache, under the earlier commit.
    """
    best = max(earlier, key=completeness, default=None)
    if best is None or completeness(best) <= (completeness(current) if current else 0):
        return current
    logger.warning(
        "using the earlier commit %s of %s: the latest one is not fully cached", best.name, name
    )
    return best


def download(name: str, folder: Path, files: Sequence[str]) -> None:
    """Adds to a snapshot those of the files that its commit has.

    One by one, because `snapshot_download` asks for the repository's tree, which some mirrors do not serve.
    """
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(
            pool.map(partial(_fetch, name, folder.name), files)
        )  # a snapshot's folder is named after its commit


def _fetch(name: str, revision: str | None, file: str) -> Path | None:
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise _refusal(name, error) from error


def _refusal(name: str, error: Exception) -> ValueError:
    return ValueError(
        f"{name} is not a folder, and the Hugging Face Hub did not provide it: {one_line(error)}"
    )
