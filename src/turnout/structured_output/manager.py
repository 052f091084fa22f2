"""Decides which grammar holds a reply to a schema, a pattern or a tool call, and compiles it."""

import threading
from collections.abc import Sequence
from functools import cached_property, partial

from turnout.config.sampling import SamplingParams
from turnout.config.structured import MAX_TOOLS_SIZE
from turnout.errors import InputError
from turnout.outputs.framing import Framing, plain_framing
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.reply_format import ReplyFormat, Turn
from turnout.outputs.vocabulary import vocabulary_of
from turnout.structured_output.compiler import Compiler, GrammarSpec
from turnout.structured_output.constraints import (
    Constraint,
    answer_constraint,
    arguments_constraint,
)
from turnout.structured_output.masks import GrammarMask, MaskFnFactory, ReasoningCallsMask
from turnout.structured_output.token_index import SpecialTokens, TokenIndex


class StructuredOutputManager:
    """Describes and compiles the grammars of one model's replies, from any thread.

    `describe` needs no llguidance and its result can be pickled, so one process can describe a
    grammar and another can `compile_spec` it.
    """

    def __init__(
        self, reply_format: ReplyFormat, vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._format = reply_format
        self._tokenizer = reply_format.tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()

    def describe(
        self,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        options: ParseOptions,
        cache_scope: bytes = b"",
    ) -> GrammarSpec | None:
        """Returns what is to be compiled for a reply, or None if the reply is free.

        Settings that contradict a grammar raise InputError.
        """
        options = options.with_answer(params.structured_outputs)
        turn = self._format.open_turn(prompt_token_ids, options)
        if not _needs_grammar(turn, params, options):
            return None
        reason = self._unsupported_reason()
        if reason:
            raise InputError(f"a reply cannot be constrained: {reason}")

        answer = answer_constraint(params.structured_outputs) if params.structured_outputs else None
        arguments = _tool_constraints(turn, options)
        if arguments:
            _check_total_size(arguments, answer)
        framing = _locate_json(self._frame(turn, answer), answer, arguments)
        return GrammarSpec(framing, answer, arguments, cache_scope)

    def compile_spec(self, spec: GrammarSpec) -> MaskFnFactory:
        """Returns a maker of a grammar's masks. What cannot be enforced raises InputError."""
        grammar = self._load_compiler().compile(spec)
        reasoning_calls = spec.framing.reasoning_calls
        if reasoning_calls is None:
            return partial(GrammarMask, grammar)
        return partial(ReasoningCallsMask, grammar, reasoning_calls, vocabulary_of(self._tokenizer))

    def compile(
        self,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        options: ParseOptions,
        cache_scope: bytes = b"",
    ) -> MaskFnFactory | None:
        """Describes and compiles a reply's grammar. Returns None if the reply is free."""
        spec = self.describe(prompt_token_ids, params, options, cache_scope)
        return None if spec is None else self.compile_spec(spec)

    def prepare(self) -> None:
        """Indexes the vocabulary, which the first grammar would otherwise do, holding the GIL."""
        if not self._unsupported_reason():
            self._load_compiler()

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        """The tokens that a grammar must name, since no pattern matches them."""
        vocabulary = vocabulary_of(self._tokenizer)
        eos_names = {token_id: vocabulary.text(token_id) for token_id in self._eos_token_ids}
        never_text = {*vocabulary.special_ids, *self._eos_token_ids, *self._format.reserved_ids}
        return SpecialTokens(
            vocab_size=self._vocab_size,
            names=eos_names | vocabulary.markers,
            tags=frozenset(vocabulary.markers.keys() - never_text),
            eos_token_ids=self._eos_token_ids,
        )

    def _frame(self, turn: Turn | None, answer: Constraint | None) -> Framing:
        if turn is None:
            assert answer  # nothing else constrains plain text
            return plain_framing(answer.answer_kind)
        special = self.special_tokens
        special_ids = special.names.keys() - special.tags - special.eos_token_ids
        return turn.frame(answer.answer_kind if answer else None, special_ids)

    def _unsupported_reason(self) -> str | None:
        """Returns why no reply of this model can be constrained, if none can."""
        if not self._eos_token_ids:
            return "the model has no end-of-sequence token"
        if vocabulary_of(self._tokenizer).encoding is None:
            return "llguidance cannot use the model's tokenizer, which has no tokens for bytes"
        return None

    def _load_compiler(self) -> Compiler:
        with self._compiler_lock:
            if self._compiler is None:
                token_bytes = vocabulary_of(self._tokenizer).all_bytes()
                self._compiler = Compiler(TokenIndex(self.special_tokens, token_bytes))
            return self._compiler


def _needs_grammar(turn: Turn | None, params: SamplingParams, options: ParseOptions) -> bool:
    """Returns whether a reply needs a grammar. Contradictory settings raise InputError."""
    can_call = turn is not None and options.tools and not options.forbid_calls
    if options.must_call and not can_call:
        raise InputError("a call is required, but there is no tool that this reply could call")
    cause = _grammar_cause(turn, params, options)
    is_unparsed = turn and turn.needs_skip_special_tokens and not params.skip_special_tokens
    if is_unparsed and (cause or options.tools):
        raise InputError(
            f"skip_special_tokens=False cannot be used with {cause or 'tools'} for this model"
        )
    if cause is None:
        return False
    _check_sampling_params(params, options, cause)
    return True


def _grammar_cause(turn: Turn | None, params: SamplingParams, options: ParseOptions) -> str | None:
    """Returns the setting that makes a reply need a grammar, as errors name it, if one does."""
    if options.must_call:
        return "a required or named tool_choice"
    if params.structured_outputs:
        return "structured outputs"
    if turn is None or not turn.parses_tool_calls:
        return None
    if options.forbid_calls:
        return 'tool_choice "none"'
    if options.shows_other_tools:
        return "allowed_tools"
    if any(tool.strict for tool in options.tools):
        return "a strict tool"
    ends_after_one_call = turn.ends_at_tool_call and not params.ignore_eos
    if options.tools and not options.parallel_calls and not ends_after_one_call:
        return "parallel_tool_calls=false"
    return None


def _check_sampling_params(params: SamplingParams, options: ParseOptions, cause: str) -> None:
    """Refuses the settings that, beside a grammar, could leave no token to choose."""
    names = ["ignore_eos", "allowed_token_ids"]
    can_go_on_for_ever = options.forbid_calls and not params.structured_outputs
    if not can_go_on_for_ever:
        names.append("min_tokens")
    for name in names:
        if getattr(params, name):
            raise InputError(f"{name} cannot be used with {cause}")


def _tool_constraints(turn: Turn | None, options: ParseOptions) -> tuple[Constraint, ...]:
    """Returns the constraint on each tool's arguments, or none if the reply can hold no call."""
    may_call = turn is not None and turn.parses_tool_calls and not options.forbid_calls
    if not options.must_call and not may_call:
        return ()
    assert turn
    return tuple(
        arguments_constraint(tool, options.must_call, turn.arguments_syntax)
        for tool in options.tools
    )


def _check_total_size(arguments: Sequence[Constraint], answer: Constraint | None) -> None:
    size = sum(len(constraint.source) for constraint in arguments)
    if answer:
        size += len(answer.source)
    if size > MAX_TOOLS_SIZE:
        raise InputError(
            f"the tools' schemas together are longer than {MAX_TOOLS_SIZE:,} characters"
        )


def _locate_json(
    framing: Framing, answer: Constraint | None, arguments: Sequence[Constraint]
) -> Framing:
    """Returns the framing with a note of where the masks may respell JSON's escapes."""
    if framing.has_raw_calls:
        arguments = ()
    if not all(constraint.is_json for constraint in arguments):
        return framing._replace(only_json=False)
    if not framing.only_json and answer and not answer.limits_escapes:
        return framing._replace(has_json_parts=bool(arguments) or answer.has_json_parts)
    return framing
