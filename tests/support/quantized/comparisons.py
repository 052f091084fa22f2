"""Compares an engine on a quantized checkpoint with transformers on the dequantized weights."""

import contextlib

import torch

from tests.support.engines import (
    PICTURES,
    TEXTS,
    assert_error_within_twice,
    greedy,
    logprobs_of,
    prompt_logprobs_of,
    turn,
)
from tests.support.kernels import DEVICE
from tests.support.media_cases import media_cases
from tests.support.oracle import Oracle
from tests.support.tiny import VISION_FAMILIES
from tests.support.trials import plan_of

TOLERANCE = 1e-3  # of a log-probability, in float32
# Activations may be quantized past 64 tokens. The short prompts share their compiled kernels.
SHORT_PROMPTS = (33, 47, 64)
LONG_PROMPTS = (65, 203)


def random_prompt(length):
    """Returns token ids that depend only on their number."""
    rng = torch.Generator().manual_seed(length)
    return torch.randint(256, (length,), generator=rng).tolist()


def generate(llm, prompts, count):
    """Returns greedy outputs, with every token's log-probability, for one batch of token ids."""
    requests = [dict(prompt_token_ids=prompt) for prompt in prompts]
    return llm.generate(requests, greedy(count, prompt_logprobs=0))


def all_logprobs_of(output):
    """Returns the engine's log-probability of each token after the prompt's first."""
    return torch.tensor(prompt_logprobs_of(output) + logprobs_of(output.outputs[0]))


def scores_of(output, scores):
    """Returns the oracle's log-probabilities of the same tokens, from its `score`."""
    targets = torch.tensor(output.prompt_token_ids[1:] + output.outputs[0].token_ids)
    return scores[:-1].gather(1, targets[:, None])[:, 0]


def assert_scored_alike(output, scores):
    """Asserts that an output has the oracle's log-probabilities, and its likeliest tokens."""
    expected = scores_of(output, scores)
    torch.testing.assert_close(all_logprobs_of(output), expected, rtol=0, atol=TOLERANCE)
    shortfalls = scores[:-1].amax(1) - expected
    num_generated = len(output.outputs[0].token_ids)
    assert shortfalls[-num_generated:].max() < TOLERANCE


def assert_text_matches(llm, oracle, lengths=(7, 90), count=4):
    """Compares a float32 engine on prompts of some lengths, one at a time."""
    for prompt in map(random_prompt, lengths):
        (output,) = generate(llm, [prompt], count)
        assert_scored_alike(output, oracle.score(prompt, [], output.outputs[0].token_ids))


def assert_matches(llm, oracle):
    """Compares a float32 engine on text, and through each tower that the model has."""
    assert_text_matches(llm, oracle)
    params = greedy(4, prompt_logprobs=0)
    if oracle.family in VISION_FAMILIES:
        (output,) = llm.chat(turn(TEXTS[0], PICTURES[:2]), params)
        scores = oracle.score(TEXTS[0], PICTURES[:2], output.outputs[0].token_ids)
        assert_scored_alike(output, scores)
    if oracle.family == "qwen2_5_omni":
        prompt = media_cases(oracle.family)["short audio"].prompt(oracle.family)
        (output,) = llm.generate(prompt, params)
        token_ids = output.prompt_token_ids + output.outputs[0].token_ids
        positions = [list(range(len(token_ids)))] * 3
        assert_scored_alike(output, oracle.score_at(prompt, token_ids, positions))


def assert_16_bit_error_is_bounded(llm, checkpoint, activation_quant, record_property):
    """Asserts that the engine's error is at most twice that of transformers in the same dtype.

    Steps of up to 64 tokens get no allowance for 8-bit activations. In longer ones, transformers
    quantizes activations if the engine does, which it may only if the checkpoint declares that.
    """
    uses_w8a8 = any(choice.kernel.op.name == "w8a8_linear" for choice in plan_of(llm).choices)
    assert activation_quant or not uses_w8a8
    dtype = llm._engine.setup.dtype

    def compare(outputs, peer_quant, label):
        def record(name, value):
            record_property(f"{label} {name}", value)

        assert_error_is_within_twice_the_peers(outputs, checkpoint, dtype, peer_quant, record)

    short_outputs = [generate(llm, [random_prompt(length)], 24)[0] for length in SHORT_PROMPTS]
    compare(short_outputs, None, "short")
    long_outputs = generate(llm, map(random_prompt, LONG_PROMPTS), 48)
    compare(long_outputs, activation_quant if uses_w8a8 else None, "long")


def assert_error_is_within_twice_the_peers(
    outputs, checkpoint, dtype, activation_quant, record_property, replies=False
):
    """Asserts that outputs' error is at most twice that of transformers in `dtype`.

    transformers applies any `activation_quant` to the prompts, and with `replies` to all tokens.
    """
    peer = Oracle(checkpoint.dequantized, dtype, DEVICE.torch)
    exact_scores = []
    peer_scores = []
    for output in outputs:
        prompt = output.prompt_token_ids
        reply = output.outputs[0].token_ids
        exact_scores.append(checkpoint.oracle.score(prompt, [], reply))
        num_quantized = len(prompt) + len(reply) if replies else len(prompt)
        with _quantized_inputs(peer.model.get_decoder(), activation_quant, num_quantized):
            peer_scores.append(peer.score(prompt, [], reply))
    assert_error_within_twice(outputs, exact_scores, peer_scores, record_property)


@contextlib.contextmanager
def _quantized_inputs(model, activation_quant, num_tokens):
    """Fake-quantizes the first tokens of each linear layer's input, given an `activation_quant`."""

    def quantize_inputs(layer, arguments):
        x = arguments[0].clone()
        groups = x[:, :num_tokens].split(activation_quant.group_size or x.shape[-1], dim=-1)
        quantized = [_fake_quantize(group, activation_quant.dtype) for group in groups]
        x[:, :num_tokens] = torch.cat(quantized, dim=-1)
        return x

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if activation_quant and isinstance(layer, torch.nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(quantize_inputs))
        yield


def _fake_quantize(x, dtype):
    """Quantizes each row to 8 bits, with its absolute maximum at the largest code, and back."""
    x = x.float()
    largest_code = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = x.abs().amax(-1, keepdim=True) / largest_code
    codes = (x / scales).clamp(-largest_code, largest_code)
    rounded = codes.round() if dtype == torch.int8 else codes.to(dtype).float()
    return rounded * scales
