"""The engine's process compiles grammars beside each other, and keeps each request's messages in order."""

import socket
import threading
from unittest.mock import Mock

from turnout import SamplingParams
from turnout.outputs.parse_options import ParseOptions
from turnout.prompts.prompt import Prompt
from turnout.server import ipc
from turnout.server.engine_main import EngineServer


def test_a_slow_grammar_holds_up_only_its_own_messages():
    release = threading.Event()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        worker = EngineServer(ours)
        worker.llm_engine = Mock()
        worker.llm_engine.grammars.compile = lambda token_ids, *_: (
            token_ids == [2] or release.wait(60)
        )
        for name, token in [("slow", 1), ("quick", 2)]:
            worker._route(
                ipc.Add(
                    name, ipc.EngineRequest(Prompt([token]), SamplingParams(), ParseOptions(), True)
                )
            )
            worker._route(ipc.Abort(name, 0))
        for count in range(6):  # for each request: its Add, its count, and its Stop
            if count == 3:
                release.set()
            worker._chores.get(timeout=60)()
    calls = [(call[0], call.args[0]) for call in worker.llm_engine.core.method_calls]
    assert calls == [("add", "quick"), ("stop", "quick"), ("add", "slow"), ("stop", "slow")]
