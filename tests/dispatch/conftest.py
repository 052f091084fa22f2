import pytest

from tests.support.caches import with_compiled_kernels
from tests.support.trials import run_tasks_in_process


@pytest.fixture
def store(monkeypatch, tmp_path):
    """A cache folder with no verdicts, which does not exist yet."""
    monkeypatch.setenv("TURNOUT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PLANTED_MENDED", str(tmp_path / "mended"))
    return tmp_path / "cache"


@pytest.fixture
def engine_store(store):
    """A cache folder with no verdicts, but with the CPU's kernels compiled already."""
    return with_compiled_kernels(store)


@pytest.fixture
def in_process(monkeypatch):
    """Runs the trial's tasks in this process."""
    run_tasks_in_process(monkeypatch)
