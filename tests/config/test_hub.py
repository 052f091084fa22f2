"""Downloads, from a mirror on this machine that serves a model's description and files, but seldom its tree."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.processes import run_python

FIRST, SECOND = "a" * 40, "b" * 40
INDEX = json.dumps({"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}})
SHARDED = {
    "config.json": "{}",
    "model.safetensors.index.json": INDEX,
    "1.safetensors": "one",
    "2.safetensors": "two",
}
LOAD = """
from turnout.checkpoint.files import ModelFiles
try:
    files = ModelFiles.find("some/model")
    print(*(path.read_text() for path in files.weights()), "at", files.folder.name)
except ValueError as error:
    print(error)
"""
CONFIG_ONLY = 'from turnout.checkpoint.files import ModelFiles; ModelFiles.find("some/model")'


def tree_entry(name, content):
    return dict(
        type="file", path=name, size=len(content), oid=hashlib.sha1(content.encode()).hexdigest()
    )


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        commits, (_, _, rest) = self.server.commits, self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = revision if revision in commits else self.server.main
        if "/tree/" in self.path and self.server.serves_tree:
            content = json.dumps([tree_entry(*file) for file in commits[commit].items()])
        elif self.path.partition("?")[0] in (
            "/api/models/some/model",
            "/api/models/some/model/revision/main",
        ):
            siblings = [{"rfilename": each} for each in commits[commit]]
            content = json.dumps({"id": "some/model", "sha": commit, "siblings": siblings})
        else:
            content = commits[commit].get(name)
        if name and self.server.next_main:
            self.server.main = self.server.next_main
        body = (content or "").encode()
        self.send_response(403 if name == self.server.failing else 200 if content else 404)
        if name and not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.commits = {FIRST: dict(SHARDED), SECOND: SHARDED | {"2.safetensors": "newer"}}
        server.main, server.next_main, server.failing = FIRST, None, None
        server.serves_tree = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run(script, listener, cache, offline="0"):
    endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
    variables = dict(
        HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=offline, NO_PROXY="127.0.0.1"
    )
    done = run_python("-c", script, **variables)
    assert done.returncode == 0, done.stderr
    return done


def test_only_the_needed_files_are_fetched_and_they_serve_offline(mirror, tmp_path):
    mirror.commits[FIRST] |= {"model.onnx": "unused", "original/config.json": "{}"}
    for offline in "01":
        assert run(LOAD, mirror.socket, tmp_path, offline).stdout == f"one two at {FIRST}\n"
    assert {path.name for path in tmp_path.glob("*/snapshots/*/**/*")} == set(SHARDED)


def test_a_branch_that_moves_during_a_download_takes_effect_on_the_next_start(mirror, tmp_path):
    mirror.next_main = SECOND
    assert run(LOAD, mirror.socket, tmp_path).stdout == f"one two at {FIRST}\n"
    assert run(LOAD, mirror.socket, tmp_path).stdout == f"one newer at {SECOND}\n"


@pytest.mark.parametrize("name", ["config.json", "2.safetensors"])
def test_a_file_that_the_model_lacks_is_named(mirror, tmp_path, name):
    del mirror.commits[FIRST][name]
    assert run(LOAD, mirror.socket, tmp_path).stdout.startswith(f"some/model has no {name}")


def test_a_refused_file_is_blamed_on_the_hub_and_fetched_on_the_next_start(mirror, tmp_path):
    mirror.failing = "2.safetensors"
    assert "the Hugging Face Hub did not provide it" in run(LOAD, mirror.socket, tmp_path).stdout
    mirror.failing = None
    assert run(LOAD, mirror.socket, tmp_path).stdout == f"one two at {FIRST}\n"


def test_a_cached_model_starts_when_the_hub_never_answers(mirror, tmp_path):
    run(LOAD, mirror.socket, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = run(
            f"from turnout.config import hub; hub.ANSWER_SECONDS = 0.2{LOAD}", silent, tmp_path
        )
    assert done.stdout == f"one two at {FIRST}\n"
    assert "using the cached copy of some/model" in done.stderr


def test_a_cache_without_the_folders_for_other_runtimes_serves_offline(mirror, tmp_path):
    """Recent clients store the repository's tree, and then refuse a snapshot that lacks a wanted file."""
    mirror.serves_tree = True
    mirror.commits[FIRST] |= {
        "original/config.json": "{}",
        "original/model.safetensors": "x",
        "metal/model.bin": "x",
    }
    download = "snapshot_download('some/model', ignore_patterns=['original/*', 'metal/*'])"
    run(f"from huggingface_hub import snapshot_download; {download}", mirror.socket, tmp_path)
    assert run(LOAD, mirror.socket, tmp_path, offline="1").stdout == f"one two at {FIRST}\n"


def test_reading_the_config_of_a_new_commit_leaves_the_cached_model_usable_offline(
    mirror, tmp_path
):
    run(LOAD, mirror.socket, tmp_path)
    mirror.main = SECOND
    run(CONFIG_ONLY, mirror.socket, tmp_path)
    done = run(LOAD, mirror.socket, tmp_path, offline="1")
    assert done.stdout == f"one two at {FIRST}\n"
    assert f"using the earlier commit {FIRST} of some/model" in done.stderr

    # The snapshot of another branch, or of another commit than the one asked for, is no stand-in.
    pinned = LOAD.replace('"some/model"', f'"some/model", "{SECOND}"')
    assert "did not provide it" in run(pinned, mirror.socket, tmp_path, offline="1").stdout
    other_branch = tmp_path / "models--some--model" / "refs" / "base"
    other_branch.write_text(FIRST)
    assert "did not provide it" in run(LOAD, mirror.socket, tmp_path, offline="1").stdout
    other_branch.unlink()

    for offline in "01":
        assert run(LOAD, mirror.socket, tmp_path, offline).stdout == f"one newer at {SECOND}\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"model.safetensors": "whole"}, "whole at"),
        (
            {
                "config.json": json.dumps({"transformers_weights": "own.safetensors.index.json"}),
                "own.safetensors.index.json": json.dumps({"weight_map": {"x": "2.safetensors"}}),
            },
            "two at",
        ),
        (
            {"adapter_config.json": "{}", "adapter_model.safetensors": "x"},
            "some/model holds a PEFT adapter",
        ),
    ],
)
def test_the_weights_on_the_hub_are_chosen_as_in_a_folder(mirror, tmp_path, files, expected):
    mirror.commits[FIRST] |= files
    assert run(LOAD, mirror.socket, tmp_path).stdout.startswith(expected)
