"""The `turnout` backend of lm_eval, which importing this module registers.

It takes the arguments of the `vllm` backend.
"""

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
from turnout.integrations.lm_eval_arguments import (
    GenKwargs,
    read_batch_size,
    read_gen_kwargs,
    read_settings,
)
from turnout.llm import LLM
from turnout.outputs.events import NOT_FINITE
from turnout.outputs.parse_options import OFFLINE
from turnout.outputs.request_output import RequestOutput
from turnout.progress import progress_bar
from turnout.prompts.errors import FieldError
from turnout.prompts.token_truncation import AddedTokens
from turnout.prompts.variables import read_variables

# A continuation's log-probability, and whether greedy decoding would give it.
Score = tuple[float, bool]
# With batch_size auto, a call ends at this many requests or scored tokens. Each of those tokens is
# a dict of Python objects until then, and only then do the responses reach lm_eval's cache.
_MAX_REQUESTS = 2048
_MAX_SCORED_TOKENS = 2**18

logger = logging.getLogger(__name__)


class _EvalRequest(NamedTuple):
    prompt: list[int]
    params: SamplingParams


class _ScoringPair(NamedTuple):
    context: list[int]
    continuation: list[int]


@register_model("turnout")
class TurnoutLM(TemplateLM):  # type: ignore[misc]
    """An lm_eval model that runs on Turnout.

    docs/lm-eval.md lists the arguments. Those that are not named here are settings of `LLM`.
    """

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
        if add_bos_token is not None:
            add_bos_token = validation.boolean("add_bos_token", add_bos_token)
        self._add_bos = add_bos_token
        if prefix_token_id is not None:
            prefix_token_id = validation.integer("prefix_token_id", prefix_token_id, 0)
        self._prefix_token_id = prefix_token_id
        sides = ("left", "right", "middle")
        self._truncation_side = validation.one_of("truncation_side", truncation_side, sides)
        if not isinstance(chat_template_args, Mapping | None):
            raise ValueError(f"chat_template_args must be a dict, not {chat_template_args!r}")
        self._template_variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            enable_thinking = validation.boolean("enable_thinking", enable_thinking)
            self._template_variables["enable_thinking"] = enable_thinking
        self._template: str | None = None  # None is the model's default
        settings = read_settings(self._name, settings)

        self.llm = LLM(self._name, **settings)
        self.tokenizer = self.llm.get_tokenizer()
        self.max_length: int = settings["max_model_len"] or self.llm._engine.memory.cache_length
        self._think_end = self._think_end_text(think_end_token)
        self._reply_format = self.llm._engine.reply_format
        self._prompts = self.llm._engine.prompts
        if self._reply_format.parses_offline:
            self._read_variables()  # a bad one is refused before any task is loaded
        elif self._template_variables.get("enable_thinking") and not self._think_end:
            raise ValueError(
                "enable_thinking=True needs think_end_token, such as </think>, to find the answer"
            )

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        """Creates the backend, with `model_args` overruling lm_eval's own flags.

        lm_eval always sends a device and a batch size, and would fail if `model_args` had one too.
        """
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
        """The token that stands in for an empty context."""
        for token_id in (self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id):
            if token_id is not None:
                return token_id
        raise ValueError(
            f"{self._name} has no BOS or EOS token to start a text with; set prefix_token_id"
        )

    @property
    def tokenizer_name(self) -> str:
        """A hash of the template and all that it is given, which names `--cache_requests` files."""
        template = self._template or self.tokenizer.chat_template
        return str(
            hash_string(repr((self._name.rstrip("/"), template, self._template_variables)))[:16]
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Returns the source of the chosen template, and remembers the choice.

        Only through this call does lm_eval pass on the name in `--apply_chat_template NAME`.
        """
        source: str | None = super().chat_template(chat_template)
        templates = self.tokenizer.chat_template
        default = templates.get("default") if isinstance(templates, dict) else templates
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
        """Returns the token ids of a text, with a BOS token wherever the hf backend adds one."""
        bos = self.tokenizer.bos_token
        bos_id = self.tokenizer.bos_token_id
        if add_special_tokens is None:
            has_bos = bool(bos and string.startswith(bos))  # a chat template may have written it
            add_special_tokens = self._add_bos is not False and not has_bos
        tokens = self.tokenizer.encode(string, add_special_tokens)
        if add_special_tokens and self._add_bos and bos_id is not None and tokens[:1] != [bos_id]:
            return [bos_id, *tokens]
        return tokens

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """Returns each request's answer, up to the first of its stop strings."""
        # Every request is checked before any runs.
        eval_requests = []
        stop_lists = []
        for request in requests:
            context, raw_gen_kwargs = request.args
            gen_kwargs = read_gen_kwargs(raw_gen_kwargs, self.max_gen_toks)
            eval_requests.append(self._generation_request(context, gen_kwargs))
            stop_lists.append(gen_kwargs.stop_strings)

        outputs = self._run(eval_requests, "Generating", disable_tqdm)
        answers = []
        for request, stop_strings, output in zip(requests, stop_lists, outputs, strict=True):
            text = output.outputs[0].text
            answer = postprocess_generated_text(text, stop_strings, self._think_end)
            self.cache_hook.add_partial("generate_until", request.args, answer)
            answers.append(answer)
        return answers

    def loglikelihood(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[Score]:
        """Returns the score of each request's continuation."""
        if self._template_variables.get("enable_thinking"):
            raise ValueError(
                "enable_thinking=True needs a generation task: "
                "scoring leaves the model no room to think"
            )
        return list(super().loglikelihood(requests, disable_tqdm))

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[Score]:
        """Scores (cache key, context, continuation) triples, for `TemplateLM.loglikelihood`."""
        keys = [key for key, _, _ in requests]
        pairs = [_ScoringPair(context, continuation) for _, context, continuation in requests]
        scores = []
        for key, score in zip(keys, self._score(pairs, disable_tqdm), strict=True):
            self.cache_hook.add_partial("loglikelihood", key, score)
            scores.append(score)
        return scores

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """Returns the log-probability of each request's whole text, which is scored in windows."""
        # This is the vllm backend's window, so that scores compare.
        window_size = validation.integer("max_model_len", self.max_length, 3) - 2
        pairs = []
        window_counts = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            windows = list(get_rolling_token_windows(tokens, self.prefix_token_id, window_size, 1))
            pairs += [_ScoringPair(*make_disjoint_window(window)) for window in windows]
            window_counts.append(len(windows))

        scores = self._score(pairs, disable_tqdm)
        totals = []
        for request, num_windows in zip(requests, window_counts, strict=True):
            total = math.fsum(logprob for logprob, _ in islice(scores, num_windows))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
            totals.append(total)
        return totals

    def _read_variables(self) -> dict[str, Any]:
        """Returns the checked variables of the template."""
        template = self._prompts.template(self._template)
        variables = dict(self._template_variables)
        # With a model that always thinks, this only tells the backend to look for think_end_token.
        if variables.get("enable_thinking") is True and not template.reads("enable_thinking"):
            del variables["enable_thinking"]
        return read_variables(template, variables)

    @cached_property
    def _added_tokens(self) -> AddedTokens:
        """The tokens that `tok_encode` puts around a text."""
        added = AddedTokens.of(self.tokenizer.backend)
        if self._add_bos and self.tokenizer.bos_token_id is not None and not added.before:
            return AddedTokens([self.tokenizer.bos_token_id], added.after)
        return added

    def _think_end_text(self, think_end_token: object) -> str | None:
        """Returns `think_end_token` as text. It may have been given as a token id."""
        if isinstance(think_end_token, str | None):
            return think_end_token
        max_id = len(self.tokenizer) - 1
        token_id = validation.integer("think_end_token", think_end_token, 0, max_id)
        return self.tokenizer.decode(token_id)

    def _generation_request(self, context: str, gen_kwargs: GenKwargs) -> _EvalRequest:
        """Returns the request for a context, which is cut to leave room for the answer."""
        max_tokens = gen_kwargs.max_tokens
        tokens = self.tok_encode(context) or [self.prefix_token_id]
        added, text_tokens = self._added_tokens.split(tokens)
        max_length = self.max_length - len(added)
        if max_tokens >= max_length:
            raise ValueError(
                f"max_gen_toks ({max_tokens}) leaves no room for a prompt: "
                f"max_model_len is {self.max_length}"
            )
        side = self._truncation_side
        text_tokens, _ = maybe_truncate(text_tokens, max_tokens, max_length, side=side)
        tokens = added.around(text_tokens)

        if self._think_end:
            # Thinking is apt to hold the task's stop strings. Skipping special tokens would turn
            # the reply's parser on, which would hide the think_end_token.
            stop = []
            parse_reply = False
        else:
            stop = gen_kwargs.stop_strings
            parse_reply = self._reply_format.open_turn(tokens, OFFLINE) is not None
        sampling = {"skip_special_tokens": parse_reply, **gen_kwargs.sampling}
        return _EvalRequest(tokens, SamplingParams(**sampling, max_tokens=max_tokens, stop=stop))

    def _score(self, pairs: Sequence[_ScoringPair], disable_tqdm: bool) -> Iterator[Score]:
        """Yields each continuation's score. A context that is too long loses its start."""
        max_tokens = self.max_length - 1  # as in the vllm backend
        longest = max((len(pair.continuation) for pair in pairs), default=0)
        if longest >= max_tokens:
            raise ValueError(
                f"a continuation of {longest} tokens is too long: "
                f"max_model_len is {self.max_length}"
            )
        num_cut = sum(len(pair.context) + len(pair.continuation) > max_tokens for pair in pairs)
        if num_cut:
            message = "cutting the start of %d context(s) to fit max_model_len, which is %d"
            logger.warning(message, num_cut, self.max_length)

        requests = []
        for context, continuation in pairs:
            context = context or [self.prefix_token_id]
            context = self._added_tokens.truncate(context, max_tokens - len(continuation))
            requests.append(_scoring_request(context, continuation))
        outputs = self._run(requests, "Scoring", disable_tqdm)
        for pair, output in zip(pairs, outputs, strict=True):
            yield _read_score(output, pair.continuation)

    def _run(
        self, requests: Sequence[_EvalRequest], phase: str, disable_tqdm: bool
    ) -> Iterator[RequestOutput]:
        """Yields the requests' outputs in order, with one call of `generate` for each batch."""
        batches = list(self._split_into_batches(requests))
        # A lone call draws its own bar, which moves with each request.
        bar_for_call = not disable_tqdm and len(batches) == 1
        bar_for_batches = not disable_tqdm and len(batches) > 1
        with progress_bar(bar_for_batches, plain=not disable_tqdm) as progress:
            for index, batch in enumerate(batches):
                progress(phase, index / len(batches))
                prompts, params = zip(*batch, strict=True)
                for output in self.llm.generate(prompts, params, use_tqdm=bar_for_call):
                    if output.outputs[0].finish_reason == "error":
                        raise RuntimeError(NOT_FINITE)
                    yield output

    def _split_into_batches(self, requests: Sequence[_EvalRequest]) -> Iterator[list[_EvalRequest]]:
        max_requests = _MAX_REQUESTS if self.batch_size == "auto" else self.batch_size
        batch = []
        num_scored_tokens = 0
        for request in requests:
            batch.append(request)
            if request.params.prompt_logprobs is not None:
                num_scored_tokens += len(request.prompt)
            if len(batch) == max_requests or num_scored_tokens >= _MAX_SCORED_TOKENS:
                yield batch
                batch = []
                num_scored_tokens = 0
        if batch:
            yield batch


def _scoring_request(context: list[int], continuation: list[int]) -> _EvalRequest:
    """Returns a request that gives the log-probabilities of the continuation's tokens.

    Scoring a prompt computes all of it. So a lone token is forced instead, which lets the choices
    of a question share their cached context.
    """
    if len(continuation) == 1:
        params = SamplingParams(
            temperature=0,
            max_tokens=1,
            allowed_token_ids=continuation,
            logprobs=0,
            detokenize=False,
        )
        return _EvalRequest(context, params)
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)
    return _EvalRequest(context + continuation, params)


def _read_score(output: RequestOutput, continuation: list[int]) -> Score:
    """Returns the score of a continuation, from the output of its `_scoring_request`."""
    by_position = output.outputs[0].logprobs or output.prompt_logprobs or []
    scored_positions = [logprobs for logprobs in by_position if logprobs]  # not a prompt's first
    from_the_end = zip(reversed(scored_positions), reversed(continuation), strict=False)
    token_logprobs = [logprobs[token_id] for logprobs, token_id in from_the_end]
    total = sum((entry.logprob for entry in token_logprobs), 0.0)
    if not math.isfinite(total):
        raise RuntimeError(NOT_FINITE)
    is_greedy = all(entry.rank == 1 for entry in token_logprobs)
    return total, is_greedy
