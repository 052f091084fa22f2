"""Saving a result never loses an earlier one, nor an input."""

import errno
import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from turnout.output_files import OutputFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.json"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_each_earlier_result_gets_the_next_free_number(path):
    (path.parent / "result.2.json").symlink_to("nowhere")
    for content in (b"a", b"b", b"b", b"c"):
        OutputFile(path).write(content)
    (path.parent / "result.2.json").unlink()
    assert contents(path.parent) == {
        "result.1.json": b"a",
        "result.3.json": b"b",
        "result.json": b"c",
    }


def test_links_and_permissions_survive(path):
    path.write_bytes(b"old")
    path.chmod(0o600)
    (path.parent / "hard").hardlink_to(path)
    (path.parent / "latest").symlink_to(path)
    OutputFile(path.parent / "latest").write(b"new")
    assert contents(path.parent) == {
        "result.json": b"new",
        "latest": b"new",
        "hard": b"old",
        "result.1.json": b"old",
    }
    assert (path.parent / "latest").is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_empty_file_is_filled_and_not_kept(path):
    path.touch()
    OutputFile(path).write(b"new")
    assert contents(path.parent) == {"result.json": b"new"}


def test_a_name_of_the_greatest_length_still_keeps_the_earlier_result(tmp_path):
    for content in (b"a", b"b"):
        OutputFile(tmp_path / ("é" * 125 + ".json")).write(content)
    assert sorted(contents(tmp_path).values()) == [b"a", b"b"]


@pytest.mark.parametrize("kind", ["replace", "append", "no-hard-links", "empty-at-first"])
def test_runs_that_end_together_lose_nothing(path, monkeypatch, kind):
    if kind == "no-hard-links":
        monkeypatch.setattr(Path, "hardlink_to", Mock(side_effect=PermissionError))
    if kind == "empty-at-first":
        path.touch()
    results = [f"{number}\n".encode() for number in range(48)]

    def run(result):
        output = OutputFile(path, append=kind == "append")
        output.check()
        output.write(result)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, results))
    lines = [
        line
        for content in contents(path.parent).values()
        for line in content.splitlines(keepends=True)
    ]
    assert sorted(lines) == sorted(results)


@pytest.mark.parametrize("append", [False, True])
def test_a_write_that_fails_halfway_leaves_the_earlier_result_as_it_was(path, append):
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(ValueError, match="File too large"):
            OutputFile(path, append=append).write(b"new" * 10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(path.parent) == {"result.json": b"old"}


def test_ctrl_c_during_a_write_leaves_the_earlier_result_as_it_was(path, monkeypatch):
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        OutputFile(path).write(b"new")
    assert contents(path.parent) == {"result.json": b"old"}


def test_a_file_that_cannot_be_moved_stays_and_the_result_is_saved_beside_it(path, monkeypatch):
    def replace(source, target):
        if source == path:
            raise OSError(errno.EBUSY, "Device or resource busy")
        os.rename(source, target)  # noqa: PTH104

    path.write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(ValueError, match=r"busy, so the result is in .*result\.1\.json"):
        OutputFile(path).write(b"new")
    assert contents(path.parent) == {"result.json": b"old", "result.1.json": b"new"}


def test_a_link_to_a_file_in_an_input_folder_is_refused_even_if_it_is_made_during_the_run(path):
    rows = path.parent / "data" / "train" / "rows.parquet"
    rows.parent.mkdir(parents=True)
    rows.write_bytes(b"rows")
    output = OutputFile(path, [path.parent / "data"], append=True)
    output.check()
    path.hardlink_to(rows)
    with pytest.raises(ValueError, match="it is this command's input"):
        output.write(b"new")
    assert rows.read_bytes() == b"rows"


def test_a_pipe_and_an_open_descriptor_are_written_to_and_not_replaced(path):
    os.mkfifo(path)
    OutputFile(path).check()  # with no reader yet
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        OutputFile(path).write(b"new")
        assert reader.read() == b"new"
    with (path.parent / "log").open("wb", buffering=0) as log:
        log.write(b"printed ")
        OutputFile(Path(f"/dev/fd/{log.fileno()}")).write(b"new")
    assert (path.parent / "log").read_bytes() == b"printed new"
