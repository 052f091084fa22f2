import pytest


@pytest.fixture
def store(monkeypatch, tmp_path):
    """An empty cache folder."""
    monkeypatch.setenv("TURNOUT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PLANTED_MENDED", str(tmp_path / "mended"))
    return tmp_path / "cache"
