"""`turnout chat`: with a real server, with a stub that misbehaves, and in a terminal."""

import io
import json
import os
import pty
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.processes import descendants, environment
from tests.support.servers import SMALL_ENGINE_FLAGS, assert_gone, eventually
from turnout.cli.chat import base_url
from turnout.cli.main import make_parser

ESCAPES = "\x1b]0;title\x07\x9b2J\rover\x08"
SHOWN_ESCAPES = r"\x1b]0;title\x07\x9b2J\x0dover\x08"


class Stub(BaseHTTPRequestHandler):
    """Replies with the last message in capitals, and records the requests."""

    def do_GET(self):
        self._send(200, json.dumps(dict(data=[dict(id="first"), dict(id="second")])))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        message = body["messages"][-1]["content"]
        if message == "refuse":
            self._send(400, json.dumps(dict(error=dict(message=ESCAPES))))
            return
        if message == "stall":
            self.rfile.read()  # until the client leaves
            return
        deltas = [dict(content=message.upper())]
        if message == "escapes":
            deltas = [dict(reasoning_content=ESCAPES), *(dict(content=part) for part in ESCAPES)]
        chunks = [dict(choices=[dict(delta=delta)]) for delta in deltas]
        if message != "drop":
            chunks.append(dict(choices=[dict(delta={}, finish_reason="stop")]))
        self._send(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    def _send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as server:
        server.bodies = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def chat(turnout, monkeypatch):
    """Runs the command with a server's URL, and with these bytes piped to it."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(url, *flags, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        return turnout("chat", "--url", url, *flags)

    return run


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_piped_lines_make_one_conversation(chat, stub):
    piped = "\ufeffone\r\n\r\ntwö\n/forget\n/etc\n/clear\nlast\n/exit\nunread".encode()
    flags = ["--system-prompt", "-Be brief", "--temperature", 0.5, "--seed", 3]
    status, out, _ = chat(stub.url, *flags, piped=piped)
    assert (status, out) == (0, "ONE\nTWÖ\n/ETC\nLAST\n")
    assert [contents(body)[1:] for body in stub.bodies] == [
        ["one"],
        ["one", "ONE", "twö"],
        ["twö", "TWÖ", "/etc"],
        ["last"],
    ]
    for body in stub.bodies:
        assert body["messages"][0] == dict(role="system", content="-Be brief")
        assert (body["model"], body["temperature"], body["seed"]) == ("first", 0.5, 3)


def test_a_failed_message_does_not_end_the_chat(chat, stub):
    status, out, errors = chat(stub.url, piped=b"refuse\n\xff\ndrop\nlast")
    assert (status, out) == (1, "DROP\nLAST\n")
    assert "not UTF-8 text" in errors
    assert "ended before the reply did" in errors
    assert contents(stub.bodies[-1]) == ["drop", "DROP", "last"]


def test_a_servers_text_cannot_drive_the_terminal(chat, stub):
    _, out, errors = chat(stub.url, piped=b"escapes\nrefuse\n")
    assert out == f"{SHOWN_ESCAPES}\n"
    assert errors.startswith(f"Thinking: {SHOWN_ESCAPES}\n\nturnout: error: \\x1b]0;title")
    assert errors.replace("\n", "").isprintable()
    assert contents(stub.bodies[-1])[1] == ESCAPES  # the model sees its reply as it wrote it


def test_reasoning_is_shown_apart_from_the_answer(chat, qwen):
    flags = ["-q", "-Hi", "--temperature", 0, "--max-tokens", 4, "--stats"]
    status, out, errors = chat(qwen.url, "--model-name", "qwen", *flags)
    message = qwen.chat("-Hi", max_tokens=4).choices[0].message
    assert "On it." in message.content
    assert (status, out) == (0, f"{message.content}\n")
    assert errors.startswith(f"Thinking: {message.reasoning}\n\n")
    assert "the reply was cut off" in errors
    assert "4 tokens in" in errors


def test_a_full_context_refuses_the_message_until_there_is_room(chat, qwen):
    long_line = b"x" * 300 + b"\n"
    max_tokens = qwen.client.models.list().data[0].max_model_len - 500
    piped = long_line * 2 + b"/forget\n" + long_line
    status, out, errors = chat(qwen.url, "--max-tokens", max_tokens, "--temperature=0", piped=piped)
    assert (status, out.count("On it."), errors.count("error:")) == (1, 2, 1)
    assert "maximum context length" in errors
    assert "/forget or /clear makes room" in errors


def test_the_key_comes_from_the_flag_or_the_environment(chat, server, monkeypatch):
    flags = ["-q", "Hi", "--max-tokens", 1]
    status, _, errors = chat(server.url, *flags)
    assert status == 1
    assert "give --api-key" in errors
    assert chat(server.url, *flags, "--api-key", server.key)[0] == 0
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    assert chat(server.url, *flags)[0] == 0


def test_a_server_that_is_not_there_is_one_line(chat):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, errors = chat(f"http://127.0.0.1:{unused.getsockname()[1]}", "-q", "Hi")
    assert (status, errors.count("\n")) == (1, 1)
    assert "cannot reach" in errors


def test_the_url_is_vllms_by_default_and_may_lack_its_path():
    assert base_url(make_parser().parse_args(["chat"]).url) == "http://localhost:8000/v1"
    assert base_url("https://host/") == base_url("https://host/v1/") == "https://host/v1"
    assert base_url("http://host/llm/v1/chat/completions") == "http://host/llm/v1"
    with pytest.raises(ValueError, match="--url must be a URL"):
        base_url("host:8000")


def test_flags_of_a_server_and_of_a_model_do_not_mix(chat, stub):
    assert "--url is for a running server" in chat(stub.url, "./model")[2]
    assert "--quantization needs MODEL" in chat(stub.url, "--quantization", "fp8")[2]


class Terminal:
    """The command in a pseudo-terminal that is its controlling one, so that Ctrl-C is a signal."""

    def __init__(self, *arguments):
        self._master, slave = pty.openpty()
        launcher = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
        command = [sys.executable, "-c", launcher, sys.executable, "-m", "turnout", *arguments]
        variables = environment(TERM="xterm", INPUTRC=os.devnull)
        self.process = subprocess.Popen(command, stdin=slave, env=variables)
        os.close(slave)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def read_until(self, text):
        """Returns what the terminal has shown up to `text`."""

        def has_come():
            with suppress(OSError):  # the command has ended
                if select.select([self._master], [], [], 0)[0]:
                    self._unread += os.read(self._master, 1 << 16)
            return text.encode() in self._unread or self.process.poll() is not None

        eventually(has_come)
        before, found, self._unread = self._unread.partition(text.encode())
        assert found, before
        return before.decode()


def test_lines_can_be_edited_recalled_and_pasted(stub):
    if "libedit" in pytest.importorskip("readline").__doc__:
        pytest.skip("the keys are those of GNU readline")
    with Terminal("chat", "--url", stub.url) as terminal:
        keys = ["ne\x01o\r", "\x1b[A more\r", "\x1b[200~a\nb\x1b[201~\x1b\rc\r"]
        for typed, reply in zip(keys, ["ONE", "ONE MORE", "A\r\nB\r\nC"], strict=True):
            terminal.read_until("> ")
            terminal.type(typed)
            terminal.read_until(reply)
        terminal.read_until("> ")
        terminal.type("\x04")
        terminal.read_until("\n")
        assert terminal.process.wait(60) == 0
    assert contents(stub.bodies[-1])[::2] == ["one", "one more", "a\nb\nc"]


def test_ctrl_c_before_the_first_token_drops_the_message_and_starts_a_new_line(stub):
    with Terminal("chat", "--url", stub.url) as terminal:
        terminal.read_until("> ")
        terminal.type("stall\r")
        eventually(lambda: stub.bodies)
        terminal.type("\x03")
        assert "^C\r\n" in terminal.read_until("> ")
        terminal.type("next\r")
        terminal.read_until("NEXT")
    assert contents(stub.bodies[-1]) == ["next"]


def test_a_loaded_model_survives_ctrl_c_and_ends_with_the_chat(qwen):
    flags = [*SMALL_ENGINE_FLAGS.split(), "--temperature=0", "--ignore-eos", "--max-num-seqs=1"]
    with Terminal("chat", qwen.model, *flags) as terminal:
        terminal.read_until("Ctrl-D leaves.")
        for _ in range(2):  # the second reply needs the one slot that the first has held
            terminal.read_until("> ")
            terminal.type("Hi\r")
            assert "\x1b[2mThinking: " in terminal.read_until("On it.")
            terminal.type("\x03")
        terminal.read_until("> ")
        children = descendants(terminal.process.pid)
        terminal.type("\x04")
        assert "Traceback" not in terminal.read_until("\n")
        assert terminal.process.wait(60) == 0
    assert_gone(children)
