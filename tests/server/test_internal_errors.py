"""A fault of the server's own is a logged 500, even when it is a ValueError."""

import pytest

from tests.support.servers import Server

# Every process of the server imports this, so both the HTTP process and the engine have the faults.
FAULTS = """
import tests.support.child_site.sitecustomize  # which this file hides
from turnout.prompts.messages import MessageReader
from turnout.prompts.tokenizer import Tokenizer
from turnout.structured_output.compiler import Compiler


def broken(stage):
    def method(*arguments, **options):
        raise ValueError(f"a fault in {stage}")

    return method


Tokenizer.encode = broken("tokenizing")
MessageReader._read_content = broken("reading messages")
Compiler.compile = broken("compiling")
"""
REQUESTS = {
    "tokenizing": ("/v1/completions", dict(prompt=["Hi", "there"])),
    "reading messages": ("/v1/chat/completions", dict(messages=[dict(role="user", content="Hi")])),
    "compiling": ("/v1/completions", dict(prompt=[1], structured_outputs=dict(regex="a"))),
}


@pytest.fixture(scope="module")
def broken_server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "sitecustomize.py").write_text(FAULTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        with Server(tiny("llama"), "--enforce-eager") as server:
            yield server


@pytest.mark.parametrize("stage", REQUESTS)
def test_an_internal_value_error_is_a_logged_500(broken_server, stage):
    status, body = broken_server.ask(*REQUESTS[stage], {"X-Request-Id": stage[:4]})
    assert (status, body["error"]["type"]) == (500, "server_error")
    assert "a fault" not in body["error"]["message"]
    assert f"error: [{stage[:4]}] ValueError: a fault in {stage}" in broken_server.log
    assert broken_server.ask("/v1/completions", dict(prompt=[1], max_tokens=1))[0] == 200
    assert broken_server.ask("/v1/completions", dict(prompt=[1], top_p=7))[0] == 400
