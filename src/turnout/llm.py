"""The offline API, with vLLM's names."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

from turnout import validation
from turnout.config.engine import EngineConfig
from turnout.config.sampling import SamplingParams
from turnout.engine.arg_utils import EngineArgs
from turnout.errors import InputError
from turnout.llm_engine import LLMEngine, Request
from turnout.multimodal.cache import MediaCache
from turnout.multimodal.thread_pool import built_on_threads
from turnout.outputs.delta import Delta
from turnout.outputs.events import NOT_FINITE
from turnout.outputs.parse_options import OFFLINE
from turnout.outputs.request_output import RequestOutput
from turnout.platforms.host import host_memory
from turnout.progress import progress_bar
from turnout.prompts.inputs import PromptType
from turnout.prompts.prompt import Prompt
from turnout.prompts.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]
# Arguments of vLLM's methods that are accepted where the value asks for what Turnout does anyway.
_WITHOUT_EFFECT = {
    "lora_request": (None,),
    "tokenization_kwargs": (None,),
    "chat_template_content_format": ("auto",),
}
logger = logging.getLogger(__name__)


class LLM:
    """A model, loaded from a folder or from the Hugging Face Hub. docs/python.md lists the settings.

    Bad input raises ValueError before any prompt of that call has run, and leaves the engine as it was.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine = LLMEngine(EngineConfig.from_arguments(model, **settings))
        with progress_bar() as progress:
            self._engine.start(progress)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        **others: object,
    ) -> list[RequestOutput]:
        """Continue one prompt or several, with one SamplingParams for all or one each. Outputs are in their order."""
        validation.without_effect(others, _WITHOUT_EFFECT)
        build = partial(self._engine.prompts.build, shared=MediaCache())
        return self._run(_batch(prompts, of=Number), build, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: object,
    ) -> list[RequestOutput]:
        """Answer one conversation or several, through the model's chat template."""
        validation.without_effect(others, _WITHOUT_EFFECT)
        build = partial(
            self._engine.prompts.chat,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
            shared=MediaCache(),
        )
        return self._run(_batch(messages, of=Mapping) or [[]], build, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config recommends. It is used where a call gives no SamplingParams."""
        return SamplingParams(**self._engine.generation.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        self._engine.reset()
        return True

    def _run(
        self,
        inputs: list[Any],
        build: Callable[[Any], Prompt],
        sampling_params: object,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        requests = self._requests(inputs, build, self._params(sampling_params, len(inputs)))
        with progress_bar(bool(use_tqdm)) as progress:
            finished: set[str] = set()

            def count(output: RequestOutput, delta: Delta) -> None:
                if output.finished:
                    finished.add(output.request_id)
                    progress("Generating", len(finished) / len(requests))

            progress("Generating", 0)
            outputs = self._engine.run(requests, count)
        if failed := sum(
            each.finish_reason == "error" for output in outputs for each in output.outputs
        ):
            constrained = any(params.structured_outputs for _, params in requests)
            cause = f"a grammar failed or {NOT_FINITE}" if constrained else NOT_FINITE
            logger.error(
                '%d completion(s) ended with the finish_reason "error", because %s', failed, cause
            )
        return outputs

    def _requests(
        self, inputs: list[Any], build: Callable[[Any], Prompt], settings: Sequence[SamplingParams]
    ) -> list[Request]:
        media, requests = self._engine.prompts.media, []
        many = len(inputs) > 1 and (media.vision or media.audio)
        with (
            built_on_threads(build, inputs, host_memory().available)
            if many
            else nullcontext(map(build, inputs)) as prompts
        ):
            for index, given in enumerate(settings):
                try:
                    prompt = next(prompts)
                    params = self._with_stop_strings(given)
                    self._engine.admission.check(prompt, params)
                    self._engine.grammars.compile(
                        prompt.token_ids, params, OFFLINE, prompt.cache_scope
                    )
                    requests.append((prompt, params))
                except InputError as error:
                    if len(inputs) == 1:
                        raise
                    raise InputError(f"prompt at index {index}: {error}") from error
        return requests

    def _with_stop_strings(self, params: SamplingParams) -> SamplingParams:
        """Returns a checked copy. It gets the model's stop strings, unless it has its own way to end."""
        if params.stop or params.structured_outputs or not params.detokenize:
            return params.clone()
        return replace(params, stop=self._engine.generation.sampling_defaults.get("stop"))

    def _params(self, given: object, count: int) -> Sequence[SamplingParams]:
        if given is None:
            given = self.get_default_sampling_params()
        if isinstance(given, SamplingParams):
            return [given] * count
        if not isinstance(given, Sequence) or not all(
            isinstance(each, SamplingParams) for each in given
        ):
            raise InputError("sampling_params must be a SamplingParams, a list of them or None")
        if len(given) != count:
            raise InputError(f"there are {count} prompts but {len(given)} SamplingParams")
        return given


def _batch(given: object, of: type) -> list[Any]:
    """One input or several, as a list. A list of items `of` this type is one input: token ids, or messages."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    return [items] if items and isinstance(items[0], of) else items
