"""The offline API, with vLLM's names."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

from turnout import validation
from turnout.config.engine import EngineConfig
from turnout.config.sampling import MAX_PRIORITY, MIN_PRIORITY, SamplingParams
from turnout.config.vllm_compat import NO_EFFECT_CALL_ARGUMENTS, check_arguments
from turnout.config.vllm_tuning import find_tuning, log_tuning
from turnout.engine.arg_utils import EngineArgs
from turnout.errors import InputError
from turnout.llm_engine import LLMEngine, OfflineRequest
from turnout.multimodal.processor import MediaCache, built_on_threads
from turnout.outputs.events import NOT_FINITE
from turnout.outputs.processor import CompletionUpdate
from turnout.outputs.request_output import RequestOutput
from turnout.platforms.host import host_memory
from turnout.progress import progress_bar
from turnout.prompts.builder import PromptBuilder, is_text_prompt
from turnout.prompts.inputs import PromptType
from turnout.prompts.prompt import Prompt
from turnout.prompts.token_truncation import AddedTokens, Truncation
from turnout.prompts.tokenization_kwargs import read_tokenization_kwargs
from turnout.prompts.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
BuildPrompt = Callable[[Any], Prompt]
logger = logging.getLogger(__name__)


class _PromptSource(NamedTuple):
    """How one call's inputs become prompts."""

    build: BuildPrompt
    truncation: Truncation | None
    added_tokens_of: Callable[[Any], AddedTokens]  # the tokens that an input's truncation keeps


class LLM:
    """A model, loaded from a folder or the Hugging Face Hub. docs/python.md lists the settings.

    Bad input raises ValueError before any prompt of that call has run, and leaves the engine as it
    was.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = EngineConfig.from_arguments(model, **settings)
        log_tuning(find_tuning(settings))
        self._engine = LLMEngine(config)
        with progress_bar() as progress:
            self._engine.start(progress)
        self._added_tokens = AddedTokens.of(self._engine.tokenizer.backend)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **vllm_arguments: object,
    ) -> list[RequestOutput]:
        """Continues one prompt or several, and returns the outputs in the prompts' order.

        `sampling_params` is one `SamplingParams` for all prompts, or a list with one for each. So
        is `priority`, where a lower value is served first.
        """
        check_arguments(vllm_arguments, no_effect=NO_EFFECT_CALL_ARGUMENTS)
        add_special_tokens, truncation = read_tokenization_kwargs(
            tokenization_kwargs, add_special_tokens=True
        )
        build = partial(
            self._prompt_builder(truncation).build,
            media_cache=MediaCache(),
            add_special_tokens=add_special_tokens,
        )

        def added_tokens_of(prompt: object) -> AddedTokens:
            has_added_tokens = add_special_tokens and is_text_prompt(prompt)
            return self._added_tokens if has_added_tokens else AddedTokens()

        inputs = _as_batch(prompts, item_type=Number)
        source = _PromptSource(build, truncation, added_tokens_of)
        return self._run(self._make_requests(inputs, source, sampling_params, priority), use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **vllm_arguments: object,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, through the model's chat template."""
        check_arguments(vllm_arguments, no_effect=NO_EFFECT_CALL_ARGUMENTS)
        add_special_tokens, truncation = read_tokenization_kwargs(
            tokenization_kwargs, add_special_tokens=False
        )
        build = partial(
            self._prompt_builder(truncation).chat,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
            add_special_tokens=add_special_tokens,
            media_cache=MediaCache(),
        )
        # An empty list is one conversation with no messages, which the prompt builder refuses.
        conversations = _as_batch(messages, item_type=Mapping) or [[]]
        source = _PromptSource(build, truncation, lambda _: self._added_tokens.in_chat)
        requests = self._make_requests(conversations, source, sampling_params, priority)
        return self._run(requests, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what the model's generation config recommends, for calls that pass no params."""
        return SamplingParams(**self._engine.generation.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        """Empties the prefix cache, and returns True, which in vLLM means success."""
        self._engine.reset_prefix_cache()
        return True

    def _prompt_builder(self, truncation: Truncation | None) -> PromptBuilder:
        """Returns the builder of a call's prompts, which may be of any length if they are cut."""
        prompts = self._engine.prompts
        return replace(prompts, max_length=sys.maxsize) if truncation else prompts

    def _make_requests(
        self, inputs: list[Any], source: _PromptSource, sampling_params: object, priority: object
    ) -> list[OfflineRequest]:
        """Returns a checked request for each input. An error in a batch names the input's index."""
        params_list = self._params_per_prompt(sampling_params, len(inputs))
        priorities = _priority_per_prompt(priority, len(inputs))
        requests = []
        with self._build_prompts(inputs, source.build) as prompts:
            for index, params in enumerate(params_list):
                try:
                    prompt = next(prompts)
                    params = self._final_params(params)
                    if source.truncation:
                        added_tokens = source.added_tokens_of(inputs[index])
                        prompt = self._truncate(prompt, source.truncation, params, added_tokens)
                    request = self._engine.make_request(prompt, params, priorities[index])
                except InputError as error:
                    if len(inputs) == 1:
                        raise
                    raise InputError(f"prompt at index {index}: {error}") from error
                requests.append(request)
        return requests

    def _truncate(
        self,
        prompt: Prompt,
        truncation: Truncation,
        params: SamplingParams,
        added_tokens: AddedTokens,
    ) -> Prompt:
        """Returns a truncated prompt with its whole text, which the output shows as in vLLM."""
        context_length = self._engine.validator.context_length
        num_fitting = context_length.max_prompt_length(params, on_overflow="clamp")
        return replace(truncation.apply(prompt, added_tokens, num_fitting), text=prompt.text)

    def _build_prompts(
        self, inputs: list[Any], build: BuildPrompt
    ) -> AbstractContextManager[Iterator[Prompt]]:
        """Returns the prompts in order. A batch that may hold media is built on threads."""
        media = self._engine.prompts.media
        if len(inputs) > 1 and (media.vision or media.audio):
            return built_on_threads(build, inputs, host_memory().available)
        return nullcontext(map(build, inputs))

    def _params_per_prompt(
        self, sampling_params: object, num_prompts: int
    ) -> Sequence[SamplingParams]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        if isinstance(sampling_params, SamplingParams):
            return [sampling_params] * num_prompts
        if not isinstance(sampling_params, Sequence) or not all(
            isinstance(params, SamplingParams) for params in sampling_params
        ):
            raise InputError("sampling_params must be a SamplingParams, a list of them or None")
        if len(sampling_params) != num_prompts:
            raise InputError(
                f"there are {num_prompts} prompts but {len(sampling_params)} SamplingParams"
            )
        return sampling_params

    def _final_params(self, params: SamplingParams) -> SamplingParams:
        """Returns a checked copy of `params`, with the model's default stop strings.

        A request gets none if it has its own, has a grammar or does not detokenize.
        """
        if params.stop or params.structured_outputs or not params.detokenize:
            return params.clone()
        return replace(params, stop=self._engine.generation.sampling_defaults.get("stop"))

    def _run(self, requests: list[OfflineRequest], use_tqdm: bool) -> list[RequestOutput]:
        finished_ids: set[str] = set()
        with progress_bar(bool(use_tqdm)) as progress:

            def report_progress(update: CompletionUpdate) -> None:
                if update.request_output.finished:
                    finished_ids.add(update.request_output.request_id)
                    progress("Generating", len(finished_ids) / len(requests))

            progress("Generating", 0)
            outputs = self._engine.run(requests, report_progress)
        _log_failed_completions(requests, outputs)
        return outputs


def _as_batch(inputs: object, item_type: type) -> list[Any]:
    """Returns one input or several as a list.

    A list whose items are of `item_type` is a single input: token ids, or messages.
    """
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs]
    items = list(inputs)
    if items and isinstance(items[0], item_type):
        return [items]
    return items


def _priority_per_prompt(priority: object, num_prompts: int) -> list[int]:
    if priority is None:
        return [0] * num_prompts
    values = list(priority) if isinstance(priority, Iterable) else [priority] * num_prompts
    if len(values) != num_prompts:
        raise InputError(f"there are {num_prompts} prompts but {len(values)} priorities")
    return [validation.integer("priority", value, MIN_PRIORITY, MAX_PRIORITY) for value in values]


def _log_failed_completions(requests: list[OfflineRequest], outputs: list[RequestOutput]) -> None:
    num_failed = sum(
        completion.finish_reason == "error" for output in outputs for completion in output.outputs
    )
    if not num_failed:
        return
    causes = []
    if any(request.params.bad_words for request in requests):
        causes.append("bad_words left no token to choose")
    if any(request.params.structured_outputs for request in requests):
        causes.append("a grammar failed")
    cause = " or ".join([*causes, NOT_FINITE])
    logger.error(
        '%d completion(s) ended with the finish_reason "error", because %s', num_failed, cause
    )
