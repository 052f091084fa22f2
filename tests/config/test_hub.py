"""Downloads from a mirror on this machine, which serves a model's files but seldom its tree."""

import hashlib
import importlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from turnout import LLM
from turnout.checkpoint.files import ModelFiles

MODEL = "some/model"
FIRST = "a" * 40  # the hashes of two commits
SECOND = "b" * 40
INDEX = json.dumps({"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}})
SHARDED = {
    "config.json": "{}",
    "model.safetensors.index.json": INDEX,
    "1.safetensors": "one",
    "2.safetensors": "two",
}
NOT_PROVIDED = "the Hugging Face Hub did not provide it"


def tree_entry(name, content):
    oid = hashlib.sha1(content.encode()).hexdigest()
    return dict(type="file", path=name, size=len(content), oid=oid)


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        mirror = self.server
        _, _, revision_and_name = self.path.partition("/resolve/")
        revision, _, name = revision_and_name.partition("/")
        commit = revision if revision in mirror.commits else mirror.main
        body = self.content(commit, name).encode()
        if name and mirror.next_main:
            mirror.main = mirror.next_main

        if name == mirror.forbidden:
            self.send_response(403)
        else:
            self.send_response(200 if body else 404)
        if name and not body:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def content(self, commit, name):
        """Returns the tree, the model's description or a file. It is empty if there is none."""
        files = self.server.commits[commit]
        if "/tree/" in self.path and self.server.serves_tree:
            return json.dumps([tree_entry(*file) for file in files.items()])
        route = self.path.partition("?")[0]
        if route in (f"/api/models/{MODEL}", f"/api/models/{MODEL}/revision/main"):
            siblings = [{"rfilename": file_name} for file_name in files]
            return json.dumps({"id": MODEL, "sha": commit, "siblings": siblings})
        return files.get(name, "")

    def log_message(self, *_):
        pass


class Mirror(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), MirrorHandler)
        self.commits = {FIRST: dict(SHARDED), SECOND: SHARDED | {"2.safetensors": "newer"}}
        self.main = FIRST
        self.next_main = None  # where the branch moves when a file is first requested
        self.forbidden = None  # a file that gets a 403
        self.serves_tree = False


@pytest.fixture
def mirror():
    with Mirror() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub_client(mirror, tmp_path):
    """Returns a context in which the Hub's client uses the mirror, and `tmp_path` as its cache."""
    import huggingface_hub
    from huggingface_hub import constants

    def restart_client():
        importlib.reload(constants)  # It reads the environment as it is imported.
        huggingface_hub.close_session()

    @contextmanager
    def configured(offline=False, listener=mirror.socket):
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("HF_ENDPOINT", endpoint)
                patch.setenv("HF_HUB_CACHE", str(tmp_path))
                patch.setenv("HF_HUB_OFFLINE", str(int(offline)))
                patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
                patch.setenv("NO_PROXY", "127.0.0.1")
                restart_client()
                assert huggingface_hub.HfApi().endpoint == endpoint
                assert huggingface_hub.hf_hub_url(MODEL, "config.json").startswith(endpoint)
                yield
        finally:
            restart_client()

    return configured


@pytest.fixture
def load(hub_client):
    """Returns a function that fetches the model, and gives its weights' contents and its commit."""

    def load(revision=None, **client_options):
        with hub_client(**client_options):
            files = ModelFiles.find(MODEL, revision)
            return [path.read_text() for path in files.weights()], files.folder.name

    return load


def test_only_the_needed_files_are_fetched_and_they_serve_offline(mirror, load, tmp_path):
    mirror.commits[FIRST] |= {"model.onnx": "unused", "original/config.json": "{}"}
    assert load() == (["one", "two"], FIRST)
    assert load(offline=True) == (["one", "two"], FIRST)
    assert {path.name for path in tmp_path.glob("*/snapshots/*/**/*")} == set(SHARDED)


def test_download_dir_holds_every_file_and_serves_offline(hub_client, tmp_path):
    download_dir = tmp_path / "models"
    for offline in (False, True):
        with hub_client(offline=offline):
            weights = ModelFiles.find(MODEL, download_dir=str(download_dir)).weights()
        assert [path.read_text() for path in weights] == ["one", "two"]
        assert all(path.is_relative_to(download_dir) for path in weights)
    assert list(tmp_path.iterdir()) == [download_dir]
    with pytest.raises(ValueError, match=r"download_dir is .* not a folder"):
        LLM(MODEL, download_dir=weights[0])


def test_a_quantizer_s_config_is_fetched_and_refused_before_the_weights(
    mirror, hub_client, tiny, tmp_path
):
    files = mirror.commits[FIRST]
    files |= {path.name: path.read_text() for path in tiny("llama").glob("*.json")}
    files["quantize_config.json"] = json.dumps(dict(bits=3))
    with hub_client(), pytest.raises(ValueError, match=r"in quantize_config\.json: bits is 3"):
        LLM(MODEL)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_branch_that_moves_during_a_download_takes_effect_on_the_next_start(mirror, load):
    mirror.next_main = SECOND
    assert load() == (["one", "two"], FIRST)
    assert load() == (["one", "newer"], SECOND)


@pytest.mark.parametrize("name", ["config.json", "2.safetensors"])
def test_a_file_that_the_model_lacks_is_named(mirror, load, name):
    del mirror.commits[FIRST][name]
    with pytest.raises(ValueError, match=f"^{MODEL} has no {name}"):
        load()


def test_a_refused_file_is_blamed_on_the_hub_and_fetched_on_the_next_start(mirror, load):
    mirror.forbidden = "2.safetensors"
    with pytest.raises(ValueError, match=NOT_PROVIDED):
        load()
    mirror.forbidden = None
    assert load() == (["one", "two"], FIRST)


def test_a_cached_model_starts_when_the_hub_never_answers(load, monkeypatch, caplog):
    load()
    monkeypatch.setattr("turnout.checkpoint.hub.CACHED_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert load(listener=silent) == (["one", "two"], FIRST)
    assert f"using the cached copy of {MODEL}" in caplog.text


def test_a_cache_without_the_folders_for_other_runtimes_serves_offline(mirror, hub_client, load):
    """Recent clients store the repository's tree, and refuse a snapshot that lacks a file."""
    from huggingface_hub import snapshot_download

    mirror.serves_tree = True
    mirror.commits[FIRST] |= {
        "original/config.json": "{}",
        "original/model.safetensors": "x",
        "metal/model.bin": "x",
    }
    with hub_client():
        snapshot_download(MODEL, ignore_patterns=["original/*", "metal/*"])
    assert load(offline=True) == (["one", "two"], FIRST)


def test_reading_the_config_of_a_new_commit_leaves_the_cached_model_usable_offline(
    mirror, hub_client, load, tmp_path, caplog
):
    load()
    mirror.main = SECOND
    with hub_client():
        ModelFiles.find(MODEL)
    assert load(offline=True) == (["one", "two"], FIRST)
    assert f"using the earlier commit {FIRST} of {MODEL}" in caplog.text

    # The snapshot of another commit than the one asked for, or of another branch, is no stand-in.
    with pytest.raises(ValueError, match=NOT_PROVIDED):
        load(revision=SECOND, offline=True)
    other_branch = tmp_path / "models--some--model" / "refs" / "base"
    other_branch.write_text(FIRST)
    with pytest.raises(ValueError, match=NOT_PROVIDED):
        load(offline=True)
    other_branch.unlink()

    assert load() == (["one", "newer"], SECOND)
    assert load(offline=True) == (["one", "newer"], SECOND)


def test_a_single_file_wins_over_an_index_as_in_a_folder(mirror, load):
    mirror.commits[FIRST]["model.safetensors"] = "whole"
    assert load() == (["whole"], FIRST)


def test_the_index_that_the_config_names_is_used_as_in_a_folder(mirror, load):
    mirror.commits[FIRST] |= {
        "config.json": json.dumps({"transformers_weights": "other.safetensors.index.json"}),
        "other.safetensors.index.json": json.dumps({"weight_map": {"x": "2.safetensors"}}),
    }
    assert load() == (["two"], FIRST)


def test_an_adapter_is_refused_as_in_a_folder(mirror, load):
    mirror.commits[FIRST] |= {"adapter_config.json": "{}", "adapter_model.safetensors": "x"}
    with pytest.raises(ValueError, match=f"^{MODEL} holds a PEFT adapter"):
        load()
