"""Token masks that hold a reply to a schema, a pattern or a tool call. llguidance computes them."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import tokenizers
from numpy.typing import NDArray

from turnout.config.sampling import SamplingParams
from turnout.config.structured import MAX_TOOLS_SIZE
from turnout.replies.constraints import Constraint, answer_constraint, arguments_constraint, first_line
from turnout.replies.framing import PLAIN, harmony_framing, qwen_framing
from turnout.replies.harmony import Harmony
from turnout.replies.qwen import Qwen
from turnout.replies.reading import Reading

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

TokenMask = Callable[[list[int]], NDArray[np.bool_]]  # from the output so far to the tokens that may come next
NewMask = Callable[[], TokenMask]  # each completion needs its own
Parts = tuple[tuple[str, Constraint], ...]  # by the names that the framing gives them

_CACHED = 64
# llguidance would spell a fixed text as the tokenizer does, and then fail where that changes it (Qwen's applies NFC)
# or finds a special token in it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# llguidance recurses along a chain of $refs or rules, and one within the size limit overflows a stack of 8 MiB.
_STACK = 512 << 20
_stack_setting = threading.Lock()
logger = logging.getLogger(__name__)


class Grammars:
    """Compiles for one model, from any thread."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_token_ids = eos_token_ids
        self._harmony, self._qwen = Harmony.of(tokenizer), Qwen.of(tokenizer)
        self._lock = threading.Lock()
        self._loaded: tuple[LLTokenizer, list[int]] | None = None
        self._matcher = lru_cache(_CACHED)(self._build_on_a_deep_stack)

    def constrains(self, prompt_token_ids: Sequence[int], params: SamplingParams, reading: Reading) -> bool:
        """Whether the reply needs a grammar. It is quick, and raises ValueError for settings that contradict one."""
        is_harmony = self._open_message(prompt_token_ids, reading) is not None
        is_chat = is_harmony or reading.style == "chat"
        if reading.must_call and (not reading.tools or reading.forbid_calls or not is_chat):
            raise ValueError("a call is required, but there is no tool that this reply could call")
        calls_are_read = self._calls_are_read(reading, is_harmony)
        cause = _cause(params, reading, calls_are_read, one_call_ends=is_harmony and not params.ignore_eos)
        if is_harmony and not params.skip_special_tokens and (cause or reading.tools):
            raise ValueError(f"skip_special_tokens=False cannot be used with {cause or 'tools'} for this model")
        if cause:
            _check_settings(params, reading, cause)
        return cause is not None

    def compile(self, prompt_token_ids: Sequence[int], params: SamplingParams, reading: Reading) -> NewMask | None:
        """None if the reply is free. What cannot be enforced raises ValueError."""
        if not self.constrains(prompt_token_ids, params, reading):
            return None
        message, structured = self._open_message(prompt_token_ids, reading), params.structured_outputs is not None
        calls_are_read = self._calls_are_read(reading, is_harmony=message is not None)
        parts = {"answer": answer_constraint(params.structured_outputs)} if params.structured_outputs else {}
        if reading.must_call or (calls_are_read and not reading.forbid_calls):
            for index, tool in enumerate(reading.tools):
                parts[f"arguments{index}"] = arguments_constraint(tool, reading.must_call)
            if sum(len(part.lark) for part in parts.values()) > MAX_TOOLS_SIZE:
                raise ValueError(f"the tools' schemas together are longer than {MAX_TOOLS_SIZE:,} characters")
        if self._harmony and message is not None:
            framing = harmony_framing(self._harmony, message, prompt_token_ids, reading, structured)
        elif reading.style == "chat":
            place = self._qwen.place(prompt_token_ids)
            framing = qwen_framing(self._qwen, place, reading, structured, self._load()[1])
        else:
            framing = PLAIN
        return partial(_Mask, self._matcher(framing, tuple(parts.items())), self._vocab_size)

    def _open_message(self, prompt_token_ids: Sequence[int], reading: Reading) -> Sequence[int] | None:
        """None unless the reply is read as harmony."""
        return self._harmony.open_message(prompt_token_ids) if self._harmony and reading.style != "plain" else None

    def _calls_are_read(self, reading: Reading, is_harmony: bool) -> bool:
        return is_harmony or (reading.style == "chat" and self._qwen.call is not None)

    def _load(self) -> tuple["LLTokenizer", list[int]]:
        """llguidance's tokenizer, and the tokens such as <think> that are special to it alone."""
        from llguidance import LLTokenizer

        with self._lock:
            if self._loaded is None:
                if not self._eos_token_ids:
                    raise ValueError("a reply cannot be constrained: the model has no end-of-sequence token")
                size = max(self._vocab_size, self._tokenizer.get_vocab_size())
                try:
                    loaded = LLTokenizer(self._tokenizer.to_str(), size, sorted(self._eos_token_ids))
                except ValueError as error:
                    raise ValueError(f"llguidance cannot use the model's tokenizer: {first_line(str(error))}") from None
                shown = {i for i, token in self._tokenizer.get_added_tokens_decoder().items() if not token.special}
                self._loaded = loaded, list(filter(loaded.is_special_token, shown - self._eos_token_ids))
            return self._loaded

    def _build_on_a_deep_stack(self, framing: str, parts: Parts) -> "LLMatcher":
        with ThreadPoolExecutor(1) as pool:
            with _stack_setting:
                usual = threading.stack_size(_STACK)
                try:
                    built = pool.submit(self._build, framing, parts)
                finally:
                    threading.stack_size(usual)
            return built.result()

    def _build(self, framing: str, parts: Parts) -> "LLMatcher":
        from llguidance import LLMatcher

        for label, lark in {part.lark: part for _, part in parts}.values():
            # With no tokenizer given, a grammar that names a token draws a warning. So does an ignored keyword.
            _, problems = LLMatcher.validate_grammar_with_warnings(lark)
            if problems:
                names_token = problems[0].startswith("no tokenizer")
                raise ValueError(_refusal(label, "it names a token, not text" if names_token else problems[0]))
        if answer := dict(parts).get("answer"):  # one that nothing fits must not fail only after the reasoning
            alone = self._start(answer.label, PLAIN, (("answer", answer),))
            if framing == PLAIN:
                return alone
        return self._start("the request's tools or schema", framing, parts)

    def _start(self, label: str, framing: str, parts: Parts) -> "LLMatcher":
        from llguidance import LLMatcher

        named = [{"name": name, "lark_grammar": _OPTIONS + part.lark} for name, part in parts]
        grammar = json.dumps({"grammars": [{"lark_grammar": _OPTIONS + framing}, *named]})
        matcher = LLMatcher(self._load()[0], grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(_refusal(label, matcher.get_error().replace("NoExtensionBias", "no text fits it")))
        return matcher


class _Mask:
    """Follows one completion. After a failure it allows nothing, at which the engine ends the completion."""

    def __init__(self, compiled: "LLMatcher", vocab_size: int) -> None:
        self._compiled, self._vocab_size = compiled, vocab_size
        self._matcher: LLMatcher | None = None  # copied at first use, so that a waiting completion holds no memory
        self._consumed = 0

    def __call__(self, output: list[int]) -> NDArray[np.bool_]:
        matcher = self._matcher = self._matcher or self._compiled.deep_copy()
        matcher.consume_tokens(output[self._consumed :])
        self._consumed = len(output)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():  # its mask is then the end of the sequence, which would pass for success
            logger.error("a completion's grammar failed: %s", first_line(matcher.get_error()))
            return np.zeros(self._vocab_size, np.bool_)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)


def _cause(params: SamplingParams, reading: Reading, calls_are_read: bool, one_call_ends: bool) -> str | None:
    """What makes the reply need a grammar, if anything does."""
    if reading.must_call:
        return "a required or named tool_choice"
    if params.structured_outputs:
        return "structured outputs"
    if not calls_are_read:
        return None
    if reading.forbid_calls:
        return 'tool_choice "none"'
    if any(tool.strict for tool in reading.tools):
        return "a strict tool"
    return "parallel_tool_calls=false" if reading.tools and not reading.parallel_calls and not one_call_ends else None


def _check_settings(params: SamplingParams, reading: Reading, cause: str) -> None:
    """Each of these could leave no token to choose."""
    can_go_on = reading.forbid_calls and not params.structured_outputs
    for name in ("ignore_eos", "allowed_token_ids", *(() if can_go_on else ("min_tokens",))):
        if getattr(params, name):
            raise ValueError(f"{name} cannot be used with {cause}")


def _refusal(label: str, problem: str) -> str:
    reason = first_line(problem).partition(". Enable '")[0]  # advice to set an option that users do not have
    return f"{label} cannot be enforced: {reason}"
