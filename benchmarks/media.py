"""Images, video and audio on a GPU, with random weights.

    python media.py speed MODEL_DIR          times to the first token, and the kernels that the plan has for rope
    python media.py memory MODEL_DIR [GIB]   the largest inputs in a full batch, on a card that is filled to that size

The last line printed is RESULT and a JSON object.
"""

import json
import statistics
import sys
import time

import numpy as np
import torch
from variations import GIB, fill_until

from turnout import LLM, SamplingParams
from turnout.engine.setup import setup_as_json

RNG = np.random.default_rng(0)


def pixels(*shape):
    return np.frombuffer(RNG.bytes(3 * int(np.prod(shape))), np.uint8).reshape(*shape, 3)


def sound(seconds):
    return RNG.uniform(-0.5, 0.5, 16000 * seconds).astype(np.float32), 16000


def prompt(llm, options=None, **media):
    """Each item's placeholder, then 77 tokens of text. A video's sound has no placeholder."""
    placeholders = llm._engine.prompts.media.placeholders
    kinds = ["video"] if options and options.get("use_audio_in_video") else media
    ids = [placeholders[kind] for kind in kinds for _ in media[kind]] + RNG.integers(
        1000, 100000, 77
    ).tolist()
    return dict(prompt_token_ids=ids, multi_modal_data=media, mm_processor_kwargs=options)


def run(llm, prompts, count=1):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert all(output.outputs[0].finish_reason == "length" for output in outputs)
    return time.perf_counter() - start, len(outputs[0].prompt_token_ids)


def speed(model):
    llm = LLM(
        model,
        load_format="dummy",
        max_model_len=16384,
        max_num_seqs=64,
        enable_prefix_caching=False,
    )
    same = pixels(768, 1024)
    cases = {
        "image": lambda: prompt(llm, image=[pixels(768, 1024)]),
        "the same image": lambda: prompt(llm, image=[same]),
        "video": lambda: prompt(llm, video=[pixels(20, 360, 640)]),
    }
    if llm._engine.prompts.media.audio:
        heard = dict(use_audio_in_video=True)
        cases["audio"] = lambda: prompt(llm, audio=[sound(30)])
        cases["video with sound"] = lambda: prompt(
            llm, heard, video=[pixels(20, 360, 640)], audio=[sound(10)]
        )
    result = {}
    for name, case in cases.items():
        seconds, tokens = zip(*(run(llm, [case()]) for _ in range(8)), strict=True)
        result[name] = dict(tokens=tokens[0], ms=round(1e3 * statistics.median(seconds[1:]), 1))
    result["image_req_s"] = round(200 / run(llm, [cases["image"]() for _ in range(200)], 121)[0], 1)
    choices = setup_as_json(llm._engine.setup)["ops"]
    result["rope"] = sorted(
        {(*each["roles"], each["provider"]) for each in choices if each["op"] == "rope"}
    )
    return result


def memory(model, gib="24"):
    ballast = fill_until(float(gib))
    llm = LLM(model, load_format="dummy")
    limits, ready = llm._engine.memory, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    allowed, context = limits.media.allowed, limits.cache_length
    cell = allowed.vision.token_side
    side = int(min(allowed.largest // cell**2, context - 100) ** 0.5) * cell
    prompts = [prompt(llm, image=[pixels(side, side)]) for _ in range(2)]
    prompts += [prompt(llm, dict(do_sample_frames=True), video=[pixels(768, 448, 448)])]
    prompts += [prompt(llm, image=[pixels(64, 64) for _ in range(500)])]
    if allowed.audio:
        prompts += [
            prompt(llm, audio=[sound(min(allowed.audio.max_seconds, (context - 100) // 25))])
        ]
    prompts += [prompt(llm) for _ in range(limits.max_seqs)]
    seconds, _ = run(llm, prompts, 8)
    return dict(
        memory=limits.summary,
        context=context,
        largest_pixels=allowed.largest,
        work_gib=round((torch.cuda.max_memory_allocated() - ready) / GIB, 2),
        peak_gib=round((torch.cuda.max_memory_reserved() - ballast.nbytes) / GIB, 1),
        seconds=round(seconds, 1),
    )


if __name__ == "__main__":
    print(
        "RESULT",
        json.dumps({"speed": speed, "memory": memory}[sys.argv[1]](*sys.argv[2:])),
        flush=True,
    )
