"""The disposable processes that compile each new grammar before the engine does."""

import asyncio
import pickle
import signal
from contextlib import closing

import pytest

from tests.outputs.sample_tokenizers import qwen
from turnout import SamplingParams, StructuredOutputsParams
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers import detect_reply_format
from turnout.process.channel import AsyncChannel
from turnout.process.child import ChildProcess
from turnout.server import grammar_check
from turnout.server.errors import ApiError
from turnout.structured_output.compiler import GrammarSpec
from turnout.structured_output.manager import StructuredOutputManager


class Harness:
    """A real GrammarCheck, with a record of the processes it starts and the messages it sends."""

    def __init__(self, monkeypatch):
        tokenizer = qwen()
        self.grammars = StructuredOutputManager(
            detect_reply_format(tokenizer), tokenizer.get_vocab_size(), frozenset([1])
        )
        self.grammar_check = grammar_check.GrammarCheck(self.grammars)
        self.processes = []
        self.messages = []
        send = AsyncChannel.send

        def start_and_record(module):
            self.processes.append(ChildProcess(module))
            return self.processes[-1]

        def record_and_send(channel, message):
            self.messages.append(message)
            send(channel, message)

        monkeypatch.setattr(grammar_check, "ChildProcess", start_and_record)
        monkeypatch.setattr(AsyncChannel, "send", record_and_send)

    @property
    def num_compiled(self):
        return sum(isinstance(message, GrammarSpec) for message in self.messages)

    async def check(self, cache_scope=b"", **constraint):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint))
        spec = self.grammars.describe([5], params, ParseOptions("chat"), cache_scope)
        await self.grammar_check.check(spec)

    async def start_stuck_check(self, **constraint):
        """Suspends the only process, and returns a check that has been sent to it."""
        (process,) = self.processes
        process.send_signal(signal.SIGSTOP)
        num_before = self.num_compiled
        task = asyncio.create_task(self.check(**constraint))
        while self.num_compiled == num_before:
            await asyncio.sleep(0)
        return task

    def run(self, scenario):
        with closing(self.grammar_check):
            asyncio.run(asyncio.wait_for(scenario(), 200))


@pytest.fixture
def harness(monkeypatch):
    return Harness(monkeypatch)


def test_a_grammar_that_is_being_compiled_holds_up_no_other(harness):
    async def scenario():
        await harness.check(grammar="start: <think> <[300]>")
        slow = await harness.start_stuck_check(regex="slow")
        await harness.check(json={"enum": ["é"]})
        with pytest.raises(ApiError, match="unclosed group"):
            await harness.check(regex="(")
        assert not slow.done()

        harness.processes[0].kill()
        with pytest.raises(ApiError, match=r"compiling them crashes \(SIGKILL\)"):
            await slow
        await harness.check(regex="slow")  # the crash is not held against the grammar

    harness.run(scenario)
    # Pickling a tokenizer would hold the GIL.
    assert all(b"tokenizers" not in pickle.dumps(message) for message in harness.messages)


def test_a_grammar_is_compiled_once_for_each_tenant_while_it_is_cached(harness, monkeypatch):
    monkeypatch.setattr(grammar_check, "MAX_CACHED_RESULTS", 3)

    async def scenario():
        await asyncio.gather(*(harness.check(regex="a") for _ in range(5)))
        await harness.check(regex="a")
        assert harness.num_compiled == 1

        await harness.check(regex="a", cache_scope=b"another tenant")
        assert harness.num_compiled == 2

        for _ in range(2):
            with pytest.raises(ApiError, match="unclosed group"):
                await harness.check(regex="(")
        assert harness.num_compiled == 3

        await harness.check(regex="a")
        await harness.check(regex="b")  # evicts the least recently used, the other tenant's
        await harness.check(regex="a")
        assert harness.num_compiled == 4
        await harness.check(regex="a", cache_scope=b"another tenant")
        assert harness.num_compiled == 5

    harness.run(scenario)


def test_a_grammar_that_ran_out_of_time_is_refused_without_another_try(harness):
    async def scenario():
        await harness.check(regex="a")
        slow = await harness.start_stuck_check(regex="slow")
        harness.processes[0].send_signal(signal.SIGPROF)  # as its CPU timer would
        harness.processes[0].send_signal(signal.SIGCONT)
        for attempt in (slow, harness.check(regex="slow")):
            with pytest.raises(ApiError, match="compiling them takes over 2 s"):
                await attempt
        assert harness.num_compiled == 2

    harness.run(scenario)


def test_clients_that_leave_disturb_no_other_check(harness, monkeypatch):
    monkeypatch.setattr(grammar_check, "MAX_PROCESSES", 1)

    async def scenario():
        await harness.check(regex="a")
        leaves = await harness.start_stuck_check(regex="(")
        stays = asyncio.create_task(harness.check(regex="("))
        queued = asyncio.create_task(harness.check(regex="never compiled"))
        await asyncio.sleep(0.01)
        leaves.cancel()
        queued.cancel()
        harness.processes[0].send_signal(signal.SIGCONT)
        with pytest.raises(ApiError, match="unclosed group"):
            await stays

        abandoned = await harness.start_stuck_check(regex="[")
        abandoned.cancel()
        harness.processes[0].send_signal(signal.SIGCONT)
        await harness.check(regex="b")  # it does not get the abandoned check's refusal
        assert harness.num_compiled == 4

    harness.run(scenario)
