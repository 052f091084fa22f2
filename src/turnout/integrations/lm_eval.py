"""The `turnout` backend of lm_eval, which importing this module registers. It takes the `vllm` backend's arguments."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple, Self

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import maybe_truncate, postprocess_generated_text
from lm_eval.utils import (
    get_rolling_token_windows,
    hash_string,
    make_disjoint_window,
    simple_parse_args_string,
)

from turnout import validation
from turnout.config.sampling import SamplingParams
from turnout.integrations.lm_eval_arguments import read_batch_size, read_gen_kwargs, read_settings
from turnout.llm import LLM
from turnout.outputs.events import NOT_FINITE
from turnout.outputs.parsers.harmony import Harmony
from turnout.outputs.request_output import RequestOutput
from turnout.progress import progress_bar
from turnout.prompts.errors import FieldError
from turnout.prompts.token_truncation import AddedTokens
from turnout.prompts.variables import read_variables

Pair = tuple[list[int], list[int]]  # the tokens of a context and of its continuation
Score = tuple[
    float, bool
]  # a continuation's log-probability, and whether greedy decoding would give it
# With batch_size auto, a call ends at this many requests or scored tokens. Each of those tokens is a dict of Python
# objects until then, and only then do the responses reach lm_eval's cache.
_MAX_REQUESTS, _MAX_SCORED = 2048, 2**18
logger = logging.getLogger(__name__)


class _Request(NamedTuple):
    prompt: list[int]
    params: SamplingParams


@register_model("turnout")
class TurnoutLM(TemplateLM):  # type: ignore[misc]
    """docs/lm-eval.md lists the arguments. Those that are not named here are settings of `LLM`."""

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | None = None,
        *,
        batch_size: int | str = "auto",
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        truncation_side: Literal["left", "right", "middle"] = "left",
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, str | os.PathLike):
            raise ValueError(
                "model_args needs pretrained=MODEL, a folder or a name on the Hugging Face Hub"
            )
        self._name = os.fspath(pretrained)
        self.batch_size = read_batch_size(batch_size)
        self.max_gen_toks = validation.integer("max_gen_toks", max_gen_toks, 1)
        self._add_bos = (
            None if add_bos_token is None else validation.boolean("add_bos_token", add_bos_token)
        )
        self._prefix = (
            None
            if prefix_token_id is None
            else validation.integer("prefix_token_id", prefix_token_id, 0)
        )
        self._side = validation.one_of(
            "truncation_side", truncation_side, ("left", "right", "middle")
        )
        if not isinstance(chat_template_args, Mapping | None):
            raise ValueError(f"chat_template_args must be a dict, not {chat_template_args!r}")
        self._variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = validation.boolean(
                "enable_thinking", enable_thinking
            )
        self._template: str | None = None
        settings = read_settings(self._name, settings)

        self.llm = LLM(self._name, **settings)
        self.tokenizer = self.llm.get_tokenizer()
        self.max_length: int = settings["max_model_len"] or self.llm._engine.memory.cache_length
        self._think_end = self._spell(think_end_token)
        self._harmony = Harmony.of(self.tokenizer.backend)
        self._prompts = self.llm._engine.prompts
        if self._harmony:
            self._read_variables()  # a bad one is refused before any task is loaded
        elif self._variables.get("enable_thinking") and not self._think_end:
            raise ValueError(
                "enable_thinking=True needs think_end_token, such as </think>, to find the answer"
            )

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        """lm_eval always sends a device and a batch size, and would fail where model_args has one too."""
        flags = {
            name: value for name, value in (additional_config or {}).items() if value is not None
        }
        return cls(**{**flags, **arg_dict})

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """What stands in for an empty context."""
        for token_id in (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id):
            if token_id is not None:
                return token_id
        raise ValueError(
            f"{self._name} has no BOS or EOS token to start a text with; set prefix_token_id"
        )

    @property
    def tokenizer_name(self) -> str:
        """Names the file in which --cache_requests keeps prompts, so it covers all that the template is given."""
        template = self._template or self.tokenizer.chat_template
        return str(hash_string(repr((self._name.rstrip("/"), template, self._variables)))[:16])

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """This call is the only way in which lm_eval passes on the name in `--apply_chat_template NAME`."""
        source: str | None = super().chat_template(chat_template)
        own = self.tokenizer.chat_template
        default = own.get("default") if isinstance(own, dict) else own
        self._template = None if source == default else source
        return source

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Returns the text of the prompt that `LLM.chat` builds from these messages."""

        def render(messages: list[dict[str, str]]) -> str:
            chat, _ = self._prompts.render_chat(
                messages,
                chat_template=self._template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                chat_template_kwargs=self._read_variables(),
            )
            return chat.text

        try:
            return render(chat_history)
        except FieldError as error:
            roles = [message["role"] for message in chat_history[:2]]
            if error.param != "messages[0].role" or roles != ["system", "user"]:
                raise
        # The template takes no system instruction, so that goes before the first question.
        system, user, *later = chat_history
        return render([{**user, "content": f"{system['content']}\n\n{user['content']}"}, *later])

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        bos, bos_id = self.tokenizer.bos_token, self.tokenizer.bos_token_id
        if add_special_tokens is None:  # a chat template may have written the BOS token
            add_special_tokens = self._add_bos is not False and not (bos and string.startswith(bos))
        tokens = self.tokenizer.encode(string, add_special_tokens)
        if add_special_tokens and self._add_bos and bos_id is not None and tokens[:1] != [bos_id]:
            return [bos_id, *tokens]
        return tokens

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        prepared = [self._generation(*request.args) for request in requests]
        outputs = self._run([each for each, _ in prepared], "Generating", disable_tqdm)
        texts = []
        for request, (_, until), output in zip(requests, prepared, outputs, strict=True):
            texts.append(postprocess_generated_text(output.outputs[0].text, until, self._think_end))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def loglikelihood(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[Score]:
        if self._variables.get("enable_thinking"):
            raise ValueError(
                "enable_thinking=True needs a generation task: scoring leaves the model no room to think"
            )
        return list(super().loglikelihood(requests, disable_tqdm))

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[Score]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        scores = []
        for (key, _, _), score in zip(requests, self._score(pairs, disable_tqdm), strict=True):
            scores.append(score)
            self.cache_hook.add_partial("loglikelihood", key, score)
        return scores

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        size = (
            validation.integer("max_model_len", self.max_length, 3) - 2
        )  # the vllm backend's, so that scores compare
        texts = (self.tok_encode(request.args[0]) for request in requests)
        windows = [
            list(get_rolling_token_windows(tokens, self.prefix_token_id, size, 1))
            for tokens in texts
        ]
        scores = self._score(
            [make_disjoint_window(window) for each in windows for window in each], disable_tqdm
        )
        totals = []
        for request, each in zip(requests, windows, strict=True):
            totals.append(math.fsum(logprob for logprob, _ in islice(scores, len(each))))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def _read_variables(self) -> dict[str, Any]:
        """Returns the checked variables of the template."""
        template = self._prompts.template(self._template)
        variables = dict(self._variables)
        # With a model that always thinks, this only tells the backend to look for think_end_token.
        if variables.get("enable_thinking") is True and not template.reads("enable_thinking"):
            del variables["enable_thinking"]
        return read_variables(template, variables)

    @cached_property
    def _added_tokens(self) -> AddedTokens:
        """What `tok_encode` puts around a text."""
        added = AddedTokens.of(self.tokenizer.backend)
        if self._add_bos and self.tokenizer.bos_token_id is not None and not added.before:
            return AddedTokens([self.tokenizer.bos_token_id], added.after)
        return added

    def _spell(self, think_end_token: object) -> str | None:
        if isinstance(think_end_token, str | None):
            return think_end_token
        return self.tokenizer.decode(
            validation.integer("think_end_token", think_end_token, 0, len(self.tokenizer) - 1)
        )

    def _generation(self, context: str, gen_kwargs: dict[str, Any]) -> tuple[_Request, list[str]]:
        """A request, and the strings at which its answer ends."""
        sampling, until, count = read_gen_kwargs(gen_kwargs, self.max_gen_toks)
        tokens = self.tok_encode(context) or [self.prefix_token_id]
        added, text = self._added_tokens.split(tokens)
        if count + len(added) >= self.max_length:
            raise ValueError(
                f"max_gen_toks ({count}) leaves no room for a prompt: max_model_len is {self.max_length}"
            )
        text, _ = maybe_truncate(text, count, self.max_length - len(added), side=self._side)
        tokens = added.around(text)
        # Skipping special tokens turns the harmony parser on, which would hide a think_end_token.
        parsed = (
            not self._think_end
            and self._harmony is not None
            and self._harmony.open_message(tokens) is not None
        )
        stop = [] if self._think_end else until  # thinking is apt to hold the task's stop strings
        params = SamplingParams(
            **{"skip_special_tokens": parsed, **sampling}, max_tokens=count, stop=stop
        )
        return _Request(tokens, params), until

    def _score(self, pairs: Sequence[Pair], disable_tqdm: bool) -> Iterator[Score]:
        room = self.max_length - 1  # the vllm backend's
        if (longest := max((len(continuation) for _, continuation in pairs), default=0)) >= room:
            raise ValueError(
                f"a continuation of {longest} tokens is too long: max_model_len is {self.max_length}"
            )
        if cut := sum(len(context) + len(continuation) > room for context, continuation in pairs):
            logger.warning(
                "cutting the start of %d context(s) to fit max_model_len, which is %d",
                cut,
                self.max_length,
            )
        requests = []
        for context, continuation in pairs:
            kept = self._added_tokens.keep_last(
                context or [self.prefix_token_id], room - len(continuation)
            )
            requests.append(_scoring(kept, continuation))
        for (_, continuation), output in zip(
            pairs, self._run(requests, "Scoring", disable_tqdm), strict=True
        ):
            yield _read_score(output, continuation)

    def _run(
        self, requests: Sequence[_Request], phase: str, disable_tqdm: bool
    ) -> Iterator[RequestOutput]:
        batches = list(self._batches(requests))
        # A lone call draws its own bar, which moves with each request.
        with progress_bar(
            not disable_tqdm and len(batches) > 1, plain=not disable_tqdm
        ) as progress:
            for index, batch in enumerate(batches):
                progress(phase, index / len(batches))
                prompts, params = zip(*batch, strict=True)
                outputs = self.llm.generate(
                    prompts, params, use_tqdm=not disable_tqdm and len(batches) == 1
                )
                for output in outputs:
                    if output.outputs[0].finish_reason == "error":
                        raise RuntimeError(NOT_FINITE)
                    yield output

    def _batches(self, requests: Sequence[_Request]) -> Iterator[list[_Request]]:
        batch, scored = [], 0
        for request in requests:
            batch.append(request)
            scored += 0 if request.params.prompt_logprobs is None else len(request.prompt)
            if (
                len(batch) == (_MAX_REQUESTS if self.batch_size == "auto" else self.batch_size)
                or scored >= _MAX_SCORED
            ):
                yield batch
                batch, scored = [], 0
        if batch:
            yield batch


def _scoring(context: list[int], continuation: list[int]) -> _Request:
    """Scoring a prompt computes all of it. A lone token is forced instead, so that choices share a cached context."""
    if len(continuation) == 1:
        forced = SamplingParams(
            temperature=0,
            max_tokens=1,
            allowed_token_ids=continuation,
            logprobs=0,
            detokenize=False,
        )
        return _Request(context, forced)
    return _Request(
        context + continuation, SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)
    )


def _read_score(output: RequestOutput, continuation: list[int]) -> Score:
    places = [
        place for place in output.outputs[0].logprobs or output.prompt_logprobs or [] if place
    ]
    scores = [
        place[token] for place, token in zip(reversed(places), reversed(continuation), strict=False)
    ]
    total = sum((score.logprob for score in scores), 0.0)
    if not math.isfinite(total):
        raise RuntimeError(NOT_FINITE)
    return total, all(score.rank == 1 for score in scores)
