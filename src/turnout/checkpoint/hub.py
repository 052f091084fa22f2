"""Downloads from the Hugging Face Hub, into its client's cache.

The client is slow to import, so a model in a local folder never loads this module.

`snapshot_download` is used only to look in the cache. To download, it needs the repository's tree
listing, which some mirrors do not serve, and it waits for ever for a Hub that does not answer. So
the file names come from `model_info`, with a timeout, and each file from `hf_hub_download`.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from turnout.validation import one_line

# How long to wait for the Hub, in seconds: for a model that is cached, and for one that is not.
CACHED_TIMEOUT = 5.0
_UNCACHED_TIMEOUT = 60.0
_MAX_PARALLEL_DOWNLOADS = 8
_DEFAULT_BRANCH = "main"

logger = logging.getLogger(__name__)


class Repository(NamedTuple):
    """A repository on the Hub, and the cache that its files go into."""

    repo_id: str
    cache_dir: Path | None = None  # None is the client's own.


class Snapshot(NamedTuple):
    """One commit of a repository in the cache."""

    folder: Path  # It is named after the commit.
    remote_files: frozenset[str]  # all that the Hub lists; empty if it did not answer


def find_snapshot(
    repository: Repository,
    revision: str | None,
    patterns: Sequence[str],
    completeness: Callable[[Path], int],
) -> Snapshot:
    """Returns a revision's snapshot, after downloading the files that match `patterns`.

    If the Hub cannot be reached, a cached snapshot serves. `completeness` scores those, as
    `_best_cached` describes.
    """
    repo_id = repository.repo_id
    cached = _cached_snapshot(repository, revision, patterns)
    is_default_branch = revision in (None, _DEFAULT_BRANCH)
    earlier = _earlier_snapshots(repository, patterns) if is_default_branch else []
    timeout = CACHED_TIMEOUT if cached or earlier else _UNCACHED_TIMEOUT
    try:
        info = HfApi().model_info(repo_id, revision=revision, timeout=timeout)
    except Exception as error:  # Errors come from the client, from HTTP and from the OS.
        fallback = _best_cached(repo_id, cached, earlier, completeness)
        if fallback is None:
            raise _download_error(repo_id, error) from error
        if not constants.HF_HUB_OFFLINE:
            reason = type(error).__name__
            logger.warning(
                "using the cached copy of %s: the Hub gave no answer (%s)", repo_id, reason
            )
        return Snapshot(fallback, remote_files=frozenset())

    remote_files = frozenset(file.rfilename for file in info.siblings or ())
    needed = [name for name in sorted(remote_files) if _matches(name, patterns)]
    if cached and cached.name == info.sha and all((cached / name).is_file() for name in needed):
        return Snapshot(cached, remote_files)

    # The first file is requested by the revision's name, so that the cache knows it offline.
    config_path = _download_file(repository, revision, "config.json")
    if config_path is None:
        message = f"{repo_id} has no config.json"
        if "adapter_config.json" in remote_files:
            message += "; merge its PEFT adapter into the base model"
        raise ValueError(message)
    download_into(repository, config_path.parent, needed)
    return Snapshot(config_path.parent, remote_files)


def download_into(repository: Repository, snapshot_folder: Path, names: Sequence[str]) -> None:
    """Adds files to a snapshot. Those that its commit does not have are skipped."""
    commit = snapshot_folder.name
    with ThreadPoolExecutor(_MAX_PARALLEL_DOWNLOADS) as pool:
        # Reading the results raises the first error, and cancels the downloads not yet begun.
        list(pool.map(lambda name: _download_file(repository, commit, name), names))


def _download_file(repository: Repository, revision: str | None, name: str) -> Path | None:
    """Returns a file's path in the cache, or None if the revision has no such file."""
    repo_id, cache_dir = repository
    try:
        return Path(hf_hub_download(repo_id, name, revision=revision, cache_dir=cache_dir))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise _download_error(repo_id, error) from error


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _cached_snapshot(
    repository: Repository, revision: str | None, patterns: Sequence[str]
) -> Path | None:
    """Returns a revision's folder, unless it is absent or known to lack a file that matches."""
    try:
        folder = snapshot_download(
            repository.repo_id,
            revision=revision,
            cache_dir=repository.cache_dir,
            allow_patterns=list(patterns),
            local_files_only=True,
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def _earlier_snapshots(repository: Repository, patterns: Sequence[str]) -> list[Path]:
    """Returns the snapshots that the default branch may have left behind, the newest first.

    They are those that no cached branch or tag points to.
    """
    cache = repository.cache_dir or Path(constants.HF_HUB_CACHE).expanduser()
    root = cache / f"models--{repository.repo_id.replace('/', '--')}"
    try:
        referenced = {ref.read_text() for ref in root.glob("refs/**/*") if ref.is_file()}
        folders = sorted(root.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
    except OSError:
        return []
    if not (root / "refs" / _DEFAULT_BRANCH).is_file():
        return []
    commits = [folder.name for folder in folders if folder.name not in referenced]
    snapshots = [_cached_snapshot(repository, commit, patterns) for commit in commits]
    return [folder for folder in snapshots if folder is not None]


def _best_cached(
    repo_id: str, current: Path | None, earlier: Sequence[Path], completeness: Callable[[Path], int]
) -> Path | None:
    """Returns the revision's current snapshot, unless an earlier one is more complete.

    Any program that reads only the config after a new commit moves the branch to a snapshot
    without weights. The model that ran before is still in the cache, under the earlier commit.
    """
    if not earlier:
        return current
    best_earlier = max(earlier, key=completeness)
    current_completeness = completeness(current) if current else 0
    if completeness(best_earlier) <= current_completeness:
        return current
    logger.warning(
        "using the earlier commit %s of %s: the latest one is not fully cached",
        best_earlier.name,
        repo_id,
    )
    return best_earlier


def _download_error(repo_id: str, error: Exception) -> ValueError:
    return ValueError(
        f"{repo_id} is not a folder, and the Hugging Face Hub did not provide it: {one_line(error)}"
    )
