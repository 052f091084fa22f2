"""A trained model on a GPU's tuned kernels, with default settings, against transformers.

Random weights have no outlier channels and no attention sinks, which is where a kernel's precision
shows. These tests download nothing, and skip unless they are given their inputs:

    export TRAINED_MODEL=SmolLM2-135M-Instruct/ GSM8K=test.jsonl
    pytest -rP tests/models/test_trained_weights.py
"""

import json
import os
from pathlib import Path

import pytest
import torch

from tests.support.engines import engine_of, logprobs_of, prompt_logprobs_of
from tests.support.processes import run_python
from tests.support.servers import Server
from turnout import LLM, SamplingParams, StructuredOutputsParams

MODEL = os.environ.get("TRAINED_MODEL")
GSM8K = os.environ.get("GSM8K")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (MODEL and GSM8K), reason="TRAINED_MODEL or GSM8K is not set"),
]

SEQUENCES = 64
SCORED_TOKENS = 320  # of each sequence, after its first: 20,480 in all
MAX_ERROR_RATIO = 1.5
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def sequences():
    """GSM8K's problems with their worked answers, [SEQUENCES, 1 + SCORED_TOKENS]."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    problems = map(json.loads, Path(GSM8K).read_text(encoding="utf-8").splitlines())
    rows = []
    token_ids = []
    while len(rows) < SEQUENCES:
        problem = next(problems)
        token_ids += tokenizer.encode(
            f"Question: {problem['question']}\nAnswer: {problem['answer']}\n\n"
        )
        if len(token_ids) > SCORED_TOKENS:
            rows.append(token_ids[: 1 + SCORED_TOKENS])
            token_ids = []
    return torch.tensor(rows)


@torch.inference_mode()
def transformers_logprobs(sequences, dtype):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).cuda()
    logprobs = []
    for batch in sequences.cuda().split(8):
        everything = model(batch[:, :-1]).logits.log_softmax(-1, dtype=torch.float32)
        logprobs.append(everything.gather(2, batch[:, 1:, None])[..., 0])
    return torch.cat(logprobs).cpu()


@pytest.fixture(scope="module")
def exact(sequences):
    return transformers_logprobs(sequences, torch.float32)


@pytest.fixture(scope="module")
def transformers_error(sequences, exact):
    return rms(transformers_logprobs(sequences, torch.bfloat16) - exact)


@pytest.fixture(scope="module", params=["default", "by priority"])
def llm(request):
    """An engine with and without the trial.

    The trial may prefer cuBLAS for so small a model. Priority picks Turnout's own kernel wherever
    there is one.
    """
    llm = LLM(MODEL) if request.param == "default" else LLM(MODEL, trial=False)
    yield llm
    del llm
    torch.cuda.empty_cache()


def rms(errors):
    return errors.square().mean().sqrt().item()


def score_in_prefill(llm, rows):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    return [prompt_logprobs_of(output) for output in llm.generate(rows, params, use_tqdm=False)]


def score_step_by_step(llm, rows):
    """Forces each token with a grammar. The log-probabilities are those from before the mask."""
    params = []
    for row in rows:
        grammar = "start: " + " ".join(f"<[{token_id}]>" for token_id in row[1:])
        forced = StructuredOutputsParams(grammar=grammar)
        params.append(
            SamplingParams(max_tokens=SCORED_TOKENS, logprobs=0, structured_outputs=forced)
        )
    outputs = llm.generate([row[:1] for row in rows], params, use_tqdm=False)
    assert [output.outputs[0].token_ids for output in outputs] == [row[1:] for row in rows]
    return [logprobs_of(output.outputs[0]) for output in outputs]


def test_the_engine_runs_bfloat16_on_triton_kernels_in_cuda_graphs(llm):
    setup = llm._engine.setup
    kernels = {choice.kernel.name for choice in setup.plan.choices}
    print(*sorted(kernels))
    assert setup.dtype == torch.bfloat16
    assert {"attention.triton", "norm.triton", "rope.triton", "sampling.triton"} <= kernels
    if torch.cuda.get_device_capability() == (9, 0):
        assert any("gluon" in name for name in kernels)
    assert engine_of(llm).runner.graphs


@pytest.mark.parametrize("batch", [1, SEQUENCES])
@pytest.mark.parametrize("score", [score_in_prefill, score_step_by_step])
def test_the_bfloat16_error_is_about_that_of_transformers(
    llm, sequences, exact, transformers_error, score, batch
):
    logprobs = [row for rows in sequences.split(batch) for row in score(llm, rows.tolist())]
    error = rms(torch.tensor(logprobs) - exact)
    ratio = error / transformers_error
    print(
        f"{exact.numel()} tokens: {error:.4f} against {transformers_error:.4f}, {ratio:.2f} times"
    )
    assert error <= MAX_ERROR_RATIO * transformers_error


def test_generate_answers():
    done = run_python("-m", "turnout", "generate", MODEL, "--prompt", QUESTION)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "Paris" in done.stdout
    assert "warning" not in done.stderr


def test_serve_answers():
    with Server(MODEL, small=False) as server:
        reply = server.chat(QUESTION).choices[0].message.content
        print(reply, server.log)
        assert "Paris" in reply
        assert "warning" not in server.log
