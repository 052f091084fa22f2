"""The processes that try each grammar before the engine does."""

import asyncio
import pickle
import signal
from contextlib import closing

import pytest

from tests.outputs.sample_tokenizers import qwen
from turnout import SamplingParams, StructuredOutputsParams
from turnout.outputs.parse_options import ParseOptions
from turnout.prompts.prompt import Prompt
from turnout.server import ipc
from turnout.server.errors import ApiError
from turnout.server.grammar_check import GrammarCheck


def job(**constraint):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint))
    return ipc.EngineRequest(Prompt([5]), params, ParseOptions("chat"), constrained=True)


def test_a_grammar_that_is_being_compiled_holds_up_no_other(monkeypatch):
    tokenizer = qwen()
    sent = []
    encode = ipc.encode
    monkeypatch.setattr(ipc, "encode", lambda message: sent.append(message) or encode(message))

    async def scenario(check):
        await check.check(job(grammar="start: <think> <[300]>"))
        (checker,) = check._checkers
        checker.process.send_signal(signal.SIGSTOP)  # as if it were busy
        slow = asyncio.create_task(check.check(job(regex="slow")))
        while not check._idle.empty():
            await asyncio.sleep(0)
        await check.check(job(json={"enum": ["é"]}))
        with pytest.raises(ApiError, match="unclosed group"):
            await check.check(job(regex="("))
        assert not slow.done()
        checker.process.kill()
        with pytest.raises(ApiError, match=r"compiling them crashes \(SIGKILL\)"):
            await slow
        await check.check(job(regex="next"))

    with closing(GrammarCheck(tokenizer, tokenizer.get_vocab_size(), frozenset([1]))) as check:
        asyncio.run(asyncio.wait_for(scenario(check), 200))
    assert all(
        b"tokenizers" not in pickle.dumps(message) for message in sent
    )  # that would hold the GIL
