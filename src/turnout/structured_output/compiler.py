"""Compiles grammars with llguidance, and caches the latest ones."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from turnout.errors import InputError
from turnout.outputs.framing import Framing, plain_framing
from turnout.structured_output.constraints import Constraint, enforcement_error, to_lark
from turnout.structured_output.masks import CompiledGrammar
from turnout.structured_output.token_index import TokenIndex
from turnout.structured_output.xml_arguments import NO_TEXT_FITS

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_CACHED_GRAMMARS = 64
_LENIENT_OPTION = re.compile(r'"(lenient|coerce_one_of)":true')
# llguidance would spell a fixed text as the tokenizer does, and then fail where that changes the
# text (by applying NFC, for example) or finds a special token in it.
_LLGUIDANCE_OPTIONS = '%llguidance {"no_forcing": true}\n'
# llguidance recurses along a chain of $refs or rules, and one within the size limit overflows a
# stack of 8 MiB.
_STACK_BYTES = 512 << 20
_stack_size_lock = threading.Lock()
# A raw string's terminal also watches for closing tags, which multiplies the lexer's states. This
# is ten times llguidance's default for one mask.
_RAW_STRING_FUEL = 2_000_000


class GrammarSpec(NamedTuple):
    """All that is needed to compile one reply's grammar and to compute its masks.

    It can be pickled, and it is the key of the compiler's cache.
    """

    framing: Framing
    answer: Constraint | None
    arguments: tuple[Constraint, ...]  # of each tool
    cache_scope: bytes = b""  # a hit in the cache would confirm a guess at another tenant's schema


class _CacheEntry:
    """A grammar in the cache. Its lock lets requests that arrive together share one compilation."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.grammar: CompiledGrammar | None = None


class Compiler:
    """Compiles for one vocabulary. Threads can do so at once, as llguidance releases the GIL."""

    def __init__(self, index: TokenIndex) -> None:
        self._index = index
        self._cache_entry = lru_cache(_MAX_CACHED_GRAMMARS)(lambda spec: _CacheEntry())

    def compile(self, spec: GrammarSpec) -> CompiledGrammar:
        """Returns the compiled grammar. What cannot be enforced raises InputError."""
        entry = self._cache_entry(spec)
        with entry.lock:
            if entry.grammar is None:
                matcher = self._build_on_a_deep_stack(spec)
                entry.grammar = CompiledGrammar(matcher, self._index, spec.framing)
            return entry.grammar

    def _build_on_a_deep_stack(self, spec: GrammarSpec) -> "LLMatcher":
        with ThreadPoolExecutor(1) as pool:
            with _stack_size_lock:
                previous_size = threading.stack_size(_STACK_BYTES)
                try:
                    future = pool.submit(self._build, spec)
                finally:
                    threading.stack_size(previous_size)
            return future.result()

    def _build(self, spec: GrammarSpec) -> "LLMatcher":
        """Returns a matcher for the whole reply.

        Schemas are compiled only as parts of the whole. If llguidance complains about the whole,
        they are compiled one by one, so that the error can name the one at fault.
        """
        answer = spec.answer
        constraints = {f"arguments{index}": part for index, part in enumerate(spec.arguments)}
        if answer:
            constraints["answer"] = answer
        self._validate_xml_schemas(spec.arguments)
        larks = _convert_to_lark(constraints)

        if answer and not answer.is_json:
            matcher = self._build_answer_alone(answer, larks["answer"])
            is_whole_reply = spec.framing.lark == plain_framing(answer.answer_kind).lark
            if is_whole_reply:
                return matcher

        matcher = self._make_matcher(spec.framing, larks)
        if matcher.is_error() or matcher.get_grammar_warnings():
            distinct = {larks[name]: constraint for name, constraint in constraints.items()}
            for lark, constraint in distinct.items():
                self._validate(constraint, lark)
        if matcher.is_error():
            if answer and not spec.arguments:
                raise _matcher_error(answer.label, matcher, answer.is_schema)
            raise _matcher_error("the request's tools or schema", matcher, is_schema=True)
        return matcher

    def _build_answer_alone(self, answer: Constraint, lark: str) -> "LLMatcher":
        """Returns a matcher for a reply that is only the answer.

        An answer that no text fits fails here at once, and would otherwise fail after reasoning.
        """
        if answer.kind == "grammar":
            self._validate(answer, lark)  # inside a frame, it could refer to the frame's parts
        matcher = self._make_matcher(plain_framing(answer.answer_kind), {"answer": lark})
        if matcher.is_error() or matcher.get_grammar_warnings():
            self._validate(answer, lark)
        if matcher.is_error():
            raise _matcher_error(answer.label, matcher, answer.is_schema)
        return matcher

    def _validate_xml_schemas(self, arguments: Sequence[Constraint]) -> None:
        """Validates the whole schemas of XML calls, whose grammars hold only parts of them."""
        distinct = {part.source: part for part in arguments if part.syntax == "xml"}
        for constraint in distinct.values():
            self._validate(constraint, to_lark(constraint._replace(syntax="json")))

    def _validate(self, constraint: Constraint, lark: str) -> None:
        """Compiles one constraint by itself, and raises InputError if it cannot be enforced.

        llguidance warns where it ignores a part of a schema, which the user must have permitted.
        """
        from llguidance import LLMatcher

        failed, problems = LLMatcher.validate_grammar_with_warnings(lark, self._index.tokenizer)
        if failed or (problems and not _LENIENT_OPTION.search(lark)):
            raise enforcement_error(constraint.label, problems[0], constraint.is_schema)

    def _make_matcher(self, framing: Framing, larks: Mapping[str, str]) -> "LLMatcher":
        """Returns a matcher for a frame and its named parts. It may be in an error state."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(step_lexer_fuel=_RAW_STRING_FUEL) if framing.has_raw_calls else None
        grammars = [{"lark_grammar": _LLGUIDANCE_OPTIONS + framing.lark}]
        for name, lark in larks.items():
            grammars.append({"name": name, "lark_grammar": _LLGUIDANCE_OPTIONS + lark})
        source = json.dumps({"grammars": grammars})
        matcher = LLMatcher(self._index.tokenizer, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # this fails if no text fits
        return matcher


def _convert_to_lark(constraints: Mapping[str, Constraint]) -> dict[str, str]:
    """Returns each named constraint as a Lark grammar. Tools often share a schema."""
    distinct = {(part.kind, part.source): part for part in constraints.values()}
    larks = {key: to_lark(part) for key, part in distinct.items()}
    return {name: larks[part.kind, part.source] for name, part in constraints.items()}


def _matcher_error(label: str, matcher: "LLMatcher", is_schema: bool) -> InputError:
    message = matcher.get_error().replace(NO_TEXT_FITS, "no text fits it")
    return enforcement_error(label, message, is_schema)
