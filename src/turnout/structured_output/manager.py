"""Decides which grammar holds a reply to a schema, a pattern or a tool call."""

import threading
from collections.abc import Sequence
from functools import cached_property, partial

import tokenizers

from turnout.config.sampling import SamplingParams
from turnout.config.structured import MAX_TOOLS_SIZE
from turnout.errors import InputError
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.harmony import Harmony
from turnout.outputs.parsers.hermes import TURN_START, Qwen, QwenParser
from turnout.outputs.vocabulary import vocabulary_of
from turnout.structured_output.compiler import Compiler, GrammarSpec
from turnout.structured_output.constraints import answer_constraint, arguments_constraint
from turnout.structured_output.framing import harmony_framing, plain_framing, qwen_framing
from turnout.structured_output.masks import GrammarMask, MaskFactory, ReasoningCallsMask
from turnout.structured_output.token_index import SpecialTokens, TokenIndex


class StructuredOutputManager:
    """Compiles for one model, from any thread."""

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_token_ids = eos_token_ids
        self._harmony, self._qwen = Harmony.of(tokenizer), Qwen.of(tokenizer)
        self._lock = threading.Lock()
        self._compiler: Compiler | None = None

    def constrains(
        self, prompt_token_ids: Sequence[int], params: SamplingParams, reading: ParseOptions
    ) -> bool:
        """Whether the reply needs a grammar. It is quick, and raises InputError for settings that contradict one."""
        is_harmony = self._open_message(prompt_token_ids, reading) is not None
        is_chat = is_harmony or reading.style == "chat"
        if reading.must_call and (not reading.tools or reading.forbid_calls or not is_chat):
            raise InputError("a call is required, but there is no tool that this reply could call")
        calls_are_read = self._calls_are_read(reading, is_harmony)
        cause = _cause(
            params, reading, calls_are_read, one_call_ends=is_harmony and not params.ignore_eos
        )
        if is_harmony and not params.skip_special_tokens and (cause or reading.tools):
            raise InputError(
                f"skip_special_tokens=False cannot be used with {cause or 'tools'} for this model"
            )
        if cause:
            _check_settings(params, reading, cause)
        return cause is not None

    def describe(
        self,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        reading: ParseOptions,
        cache_scope: bytes = b"",
    ) -> GrammarSpec | None:
        """Returns what is to be compiled for a reply, or None if it is free. It needs no llguidance."""
        if not self.constrains(prompt_token_ids, params, reading):
            return None
        if problem := self._problem():
            raise InputError(f"a reply cannot be constrained: {problem}")
        message = self._open_message(prompt_token_ids, reading)
        answer = answer_constraint(params.structured_outputs) if params.structured_outputs else None

        arguments = []
        calls_are_read = self._calls_are_read(reading, is_harmony=message is not None)
        if reading.must_call or (calls_are_read and not reading.forbid_calls):
            arguments = [arguments_constraint(tool, reading.must_call) for tool in reading.tools]
            if sum(len(part.source) for part in (answer, *arguments) if part) > MAX_TOOLS_SIZE:
                raise InputError(
                    f"the tools' schemas together are longer than {MAX_TOOLS_SIZE:,} characters"
                )

        if self._harmony and message is not None:
            framing = harmony_framing(self._harmony, message, prompt_token_ids, reading, answer)
        elif answer and reading.style != "chat":
            framing = plain_framing(answer)
        else:
            place = self._qwen.place(prompt_token_ids)
            framing = qwen_framing(self._qwen, place, reading, answer, self._free_special_ids)
        if not all(part.is_json for part in arguments):
            framing = framing._replace(only_json=False)
        elif not framing.only_json and answer and not answer.limits_escapes:
            framing = framing._replace(has_json_parts=bool(arguments) or answer.has_json_parts)
        return GrammarSpec(framing, answer, tuple(arguments), cache_scope)

    def compile(
        self,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        reading: ParseOptions,
        cache_scope: bytes = b"",
    ) -> MaskFactory | None:
        """Returns a maker of masks, or None if the reply is free. What cannot be enforced raises InputError."""
        spec = self.describe(prompt_token_ids, params, reading, cache_scope)
        if spec is None:
            return None
        grammar = self._load_compiler().compile(spec)
        think = self._qwen.think
        if not (think and spec.arguments and spec.framing.call_tags):
            return partial(GrammarMask, grammar)

        place = self._qwen.place(prompt_token_ids)
        before_answer = [think.close] if place.part == "reasoning" else []
        new_parser = partial(
            QwenParser, self._qwen, vocabulary_of(self._tokenizer), place, reading, True
        )
        return lambda: ReasoningCallsMask(grammar, new_parser(), before_answer)

    def prepare(self) -> None:
        """Indexes the vocabulary, which the first grammar would otherwise do while it holds the GIL."""
        if not self._problem():
            self._load_compiler()

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        vocabulary = vocabulary_of(self._tokenizer)
        ends = {token_id: vocabulary.text(token_id) for token_id in self._eos_token_ids}
        never_text = {
            *vocabulary.special_ids,
            *ends,
            *(self._harmony.markers if self._harmony else ()),
        }
        tags = frozenset(vocabulary.markers.keys() - never_text)
        return SpecialTokens(self._vocab_size, ends | vocabulary.markers, tags, self._eos_token_ids)

    @cached_property
    def _free_special_ids(self) -> list[int]:
        """The special tokens that free text may hold: all that neither end a turn nor begin one."""
        special = self.special_tokens
        excluded = {
            *special.tags,
            *special.eos_token_ids,
            *(self._qwen.think or ()),
            *(self._qwen.call or ()),
        }
        return [
            token_id
            for token_id, name in special.names.items()
            if token_id not in excluded and name != TURN_START
        ]

    def _problem(self) -> str | None:
        """Returns why no reply of this model can be constrained, if none can."""
        if not self._eos_token_ids:
            return "the model has no end-of-sequence token"
        if vocabulary_of(self._tokenizer).encoding is None:
            return "llguidance cannot use the model's tokenizer, which has no tokens for bytes"
        return None

    def _load_compiler(self) -> Compiler:
        with self._lock:
            if self._compiler is None:
                token_bytes = vocabulary_of(self._tokenizer).all_bytes()
                self._compiler = Compiler(TokenIndex(self.special_tokens, token_bytes))
            return self._compiler

    def _open_message(
        self, prompt_token_ids: Sequence[int], reading: ParseOptions
    ) -> Sequence[int] | None:
        """None unless the reply is read as harmony."""
        return (
            self._harmony.open_message(prompt_token_ids)
            if self._harmony and reading.style != "plain"
            else None
        )

    def _calls_are_read(self, reading: ParseOptions, is_harmony: bool) -> bool:
        return is_harmony or (reading.style == "chat" and self._qwen.call is not None)


def _cause(
    params: SamplingParams, reading: ParseOptions, calls_are_read: bool, one_call_ends: bool
) -> str | None:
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
    return (
        "parallel_tool_calls=false"
        if reading.tools and not reading.parallel_calls and not one_call_ends
        else None
    )


def _check_settings(params: SamplingParams, reading: ParseOptions, cause: str) -> None:
    """Each of these could leave no token to choose."""
    can_go_on = reading.forbid_calls and not params.structured_outputs
    for name in ("ignore_eos", "allowed_token_ids", *(() if can_go_on else ("min_tokens",))):
        if getattr(params, name):
            raise InputError(f"{name} cannot be used with {cause}")
