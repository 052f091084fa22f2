"""The engine compiles grammars in parallel, and keeps each request's messages in order."""

import threading
from unittest.mock import Mock

from turnout import SamplingParams
from turnout.prompts.prompt import Prompt
from turnout.server import ipc
from turnout.server.engine_main import EngineServer


def test_a_slow_grammar_holds_up_only_its_own_messages():
    slow_grammar_compiled = threading.Event()
    server = EngineServer(channel=Mock())
    server.llm_engine = Mock()
    server.llm_engine.grammars.compile_spec = lambda grammar: (
        grammar == "quick" or slow_grammar_compiled.wait(60)
    )
    core = server.llm_engine.core
    core.has_work = False

    def calls_of_core(count):
        while len(core.method_calls) < count:
            server.process_input_queue()
        return [(name, arguments[0]) for name, arguments, _ in core.method_calls]

    for name in ("slow", "quick"):
        server.receive(ipc.AddRequest(name, Prompt([1]), SamplingParams(), grammar=name))
        server.receive(ipc.AbortCompletion(name, 0))
    assert calls_of_core(2) == [("add_request", "quick"), ("abort", "quick")]
    slow_grammar_compiled.set()
    assert calls_of_core(4)[2:] == [("add_request", "slow"), ("abort", "slow")]
