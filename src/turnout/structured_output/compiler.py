"""Compiles grammars with llguidance, and keeps the latest ones."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from turnout.outputs.framing import Framing, plain_framing
from turnout.structured_output.constraints import Constraint, refusal, to_lark
from turnout.structured_output.masks import CompiledGrammar
from turnout.structured_output.token_index import TokenIndex

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED = 64
_LENIENT_OPTION = re.compile(r'"(lenient|coerce_one_of)":true')
# llguidance would spell a fixed text as the tokenizer does, and then fail where that changes it (Qwen's applies NFC)
# or finds a special token in it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# llguidance recurses along a chain of $refs or rules, and one within the size limit overflows a stack of 8 MiB.
_STACK = 512 << 20
_stack_setting = threading.Lock()


class GrammarSpec(NamedTuple):
    """All that is compiled for one request."""

    framing: Framing
    answer: Constraint | None
    arguments: tuple[Constraint, ...]  # of each tool
    cache_scope: bytes = b""  # a hit in the cache would confirm a guess at another tenant's schema


class _Entry:
    """A place in the cache. Its lock lets requests that arrive together share one compilation."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.grammar: CompiledGrammar | None = None


class Compiler:
    """Compiles for one vocabulary. Several threads can do so at once, as llguidance releases the GIL."""

    def __init__(self, index: TokenIndex) -> None:
        self._index = index
        self._entry = lru_cache(_CACHED)(lambda spec: _Entry())

    def compile(self, spec: GrammarSpec) -> CompiledGrammar:
        """Returns the compiled grammar. What cannot be enforced raises InputError."""
        entry = self._entry(spec)
        with entry.lock:
            if entry.grammar is None:
                entry.grammar = CompiledGrammar(
                    self._build_on_a_deep_stack(spec), self._index, spec.framing
                )
            return entry.grammar

    def _build_on_a_deep_stack(self, spec: GrammarSpec) -> "LLMatcher":
        with ThreadPoolExecutor(1) as pool:
            with _stack_setting:
                usual = threading.stack_size(_STACK)
                try:
                    built = pool.submit(self._build, spec)
                finally:
                    threading.stack_size(usual)
            return built.result()

    def _build(self, spec: GrammarSpec) -> "LLMatcher":
        distinct = {part.source: part for part in spec.arguments}
        larks = {source: self._checked_lark(part) for source, part in distinct.items()}
        parts = {
            f"arguments{index}": larks[part.source] for index, part in enumerate(spec.arguments)
        }
        if spec.answer:
            parts["answer"] = self._checked_lark(spec.answer)
        if (
            spec.answer and not spec.answer.is_json
        ):  # one that nothing fits must not fail only after the reasoning
            plain = plain_framing(spec.answer.answer_kind)
            alone = self._start(spec.answer.label, plain.lark, {"answer": parts["answer"]})
            if spec.framing.lark == plain.lark:
                return alone
        label = (
            spec.answer.label
            if spec.answer and not spec.arguments
            else "the request's tools or schema"
        )
        return self._start(label, spec.framing.lark, parts)

    def _checked_lark(self, constraint: Constraint) -> str:
        from llguidance import LLMatcher

        lark = to_lark(constraint)
        # llguidance warns where it ignores a part of a schema, which only these options of the user's permit.
        failed, problems = LLMatcher.validate_grammar_with_warnings(lark, self._index.tokenizer)
        if failed or (problems and not _LENIENT_OPTION.search(lark)):
            raise refusal(constraint.label, problems[0])
        return lark

    def _start(self, label: str, framing: str, parts: dict[str, str]) -> "LLMatcher":
        from llguidance import LLMatcher

        named = [{"name": name, "lark_grammar": _OPTIONS + lark} for name, lark in parts.items()]
        grammar = json.dumps({"grammars": [{"lark_grammar": _OPTIONS + framing}, *named]})
        matcher = LLMatcher(self._index.tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise refusal(label, matcher.get_error().replace("NoExtensionBias", "no text fits it"))
        return matcher
