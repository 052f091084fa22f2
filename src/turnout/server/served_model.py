"""The served model as the HTTP process knows it: enough to make and check engine requests."""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from turnout.config.sampling import MIN_PRIORITY, SamplingParams
from turnout.engine.reply_rules import describe_rules, encode_bad_words
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers import detect_reply_format
from turnout.outputs.vocabulary import vocabulary_of
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.harmony import HarmonyRenderer
from turnout.prompts.prompt import Prompt
from turnout.prompts.template import ChatTemplate
from turnout.prompts.token_truncation import AddedTokens, Truncation
from turnout.server import ipc
from turnout.server.errors import ApiError
from turnout.server.grammar_check import GrammarCheck
from turnout.server.ipc import EngineRequest
from turnout.server.settings import MAX_MEDIA, ServerConfig
from turnout.structured_output.manager import StructuredOutputManager

logger = logging.getLogger(__name__)


class ServedModel:
    """The steps from a prompt to an `EngineRequest` that every API shares. It needs no engine."""

    def __init__(self, config: ServerConfig, ready: ipc.Ready) -> None:
        self.config = config
        self.name = config.served_model_name[0]
        self.plan = ready.plan
        self.host_memory = ready.host_memory
        self.prefix_block_size = ready.prefix_block_size
        self.sampling_defaults = ready.sampling_defaults
        self.validator = ready.validator
        # What clients are told. It is below the engine's setting if the KV cache holds less.
        self.max_model_len = ready.validator.context_length.cache_length
        # By default, one key's requests cannot go ahead of another key's.
        protects_keys = ready.scheduling_policy == "auto" and len(set(config.api_key)) > 1
        self._min_priority = 0 if protects_keys else MIN_PRIORITY

        self.tokenizer = ready.prompts.tokenizer
        backend = self.tokenizer.backend
        self.vocabulary = vocabulary_of(backend)
        self.added_tokens = AddedTokens.of(backend)
        # The template that is served tells the model how to write its calls.
        chat_template = config.chat_template or self.tokenizer.chat_template
        self.reply_format = detect_reply_format(backend, chat_template)
        self._warn_of_unsuitable_parsers()

        self.prompts = _with_server_limits(ready.prompts, config)
        self.long_prompt_builder = self.prompts.for_long_prompts()

        self._grammars = StructuredOutputManager(
            self.reply_format, self.validator.vocab_size, self.validator.eos_token_ids
        )
        self._grammar_check = GrammarCheck(self._grammars)

    def close(self) -> None:
        """Ends the processes that check grammars."""
        self._grammar_check.close()

    def check_name(self, name: str | None) -> None:
        """Raises a 404 if a request names another model."""
        served_names = self.config.served_model_name
        if name and not self.config.serves(name):
            message = (
                f"the model {name[:200]!r} is not served here; "
                f"this server has {', '.join(served_names)}"
            )
            raise ApiError(404, message, param="model", code="model_not_found")

    def chat_template(self, tools: Sequence[object]) -> ChatTemplate | HarmonyRenderer:
        """Returns what renders a chat. A model may have a separate template for tool use."""
        return self.prompts.template(self.config.chat_template, tools or None)

    def truncate(
        self,
        prompt: Prompt,
        truncation: Truncation,
        params: SamplingParams,
        added_tokens: AddedTokens,
    ) -> Prompt:
        """Returns a truncated prompt. For a length of -1, it leaves room for the whole reply."""
        num_fitting = self.validator.context_length.max_prompt_length(params, on_overflow="refuse")
        return truncation.apply(prompt, added_tokens, num_fitting)

    def make_requests(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        parse_options: ParseOptions,
        *,
        cache_salt: bytes = b"",
        priority: int = 0,
        default_max_tokens: int | None = None,
        clamp_max_tokens: bool = False,
    ) -> list[EngineRequest]:
        """Returns a checked engine request for each prompt, or raises InputError.

        The grammar is described once, from the first prompt. Only replies that are not parsed come
        in batches, and their grammar does not depend on the prompt.

        `default_max_tokens` applies if neither the request nor the generation config sets a limit.
        With `clamp_max_tokens`, a limit that does not fit after the prompt is lowered, not refused.
        """
        requests: list[EngineRequest] = []
        grammar = None
        bad_words = encode_bad_words(self.reply_format, params)
        priority = max(priority, self._min_priority)
        for unsalted in prompts:
            prompt = unsalted.salted(cache_salt) if cache_salt else unsalted
            prompt_params = params
            if params.max_tokens is None:
                preferred = self.sampling_defaults.get("max_tokens", default_max_tokens) or None
                prompt_params = self._with_max_tokens(params, prompt, preferred)
            elif clamp_max_tokens and params.max_tokens > 0:
                prompt_params = self._with_max_tokens(params, prompt, params.max_tokens)
            self.validator.check(prompt, prompt_params, on_overflow="refuse")
            if not requests:
                grammar = self._grammars.describe(
                    prompt.token_ids, params, parse_options, prompt.cache_scope
                )
            rules = describe_rules(
                self.reply_format, prompt.token_ids, params, parse_options, bad_words
            )
            requests.append(
                EngineRequest(prompt, prompt_params, parse_options, grammar, rules, priority)
            )
        return requests

    async def check_grammar(self, requests: Sequence[EngineRequest]) -> None:
        """Raises ApiError if the grammar that `make_requests` gave these cannot be enforced."""
        grammar = requests[0].grammar
        if grammar is not None:
            await self._grammar_check.check(grammar)

    def _with_max_tokens(
        self, params: SamplingParams, prompt: Prompt, preferred: int | None
    ) -> SamplingParams:
        """Returns `params` with the `max_tokens` nearest to `preferred` that fits the prompt."""
        params = copy.copy(params)  # `replace` would check every setting again, for each prompt
        params.max_tokens = self.validator.context_length.default_max_tokens(
            len(prompt.token_ids), preferred, params.min_tokens
        )
        return params

    def _warn_of_unsuitable_parsers(self) -> None:
        """Warns if --reasoning-parser or --tool-call-parser names a format that the model lacks."""
        message = "%s %s has no effect: the model's tokens and chat template are of another format"
        reasoning_parser = self.config.reasoning_parser
        if reasoning_parser and not self.reply_format.has_reasoning_parser(reasoning_parser):
            logger.warning(message, "--reasoning-parser", reasoning_parser)
        tool_call_parser = self.config.tool_call_parser
        if tool_call_parser and not self.reply_format.has_tool_call_parser(tool_call_parser):
            logger.warning(message, "--tool-call-parser", tool_call_parser)


def _with_server_limits(prompts: PromptBuilder, config: ServerConfig) -> PromptBuilder:
    """Returns the engine's prompt builder with the limits on media that only the server has."""
    media = replace(prompts.media, counts={**MAX_MEDIA, **prompts.media.counts})
    return replace(
        prompts,
        media=media,
        max_image_pixels=config.max_request_pixels,
        max_video_pixels=config.max_request_video_pixels,
    )
