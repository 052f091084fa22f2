"""Measures images, video and audio on a GPU, with random weights.

    python media.py speed MODEL_DIR          times to the first token, and the plan's rope kernels
    python media.py memory MODEL_DIR [GIB]   the largest inputs in a full batch, with GIB free

The last line printed is RESULT and a JSON object.
"""

import json
import statistics
import sys
import time
from functools import partial

import numpy as np
import torch
from variations import GIB, fill_until, peak_gib

from turnout import LLM, SamplingParams
from turnout.engine.startup.model_setup import setup_as_json

RNG = np.random.default_rng(0)


def noise(*shape):
    """Returns random RGB pixels of an image or a video."""
    return np.frombuffer(RNG.bytes(3 * int(np.prod(shape))), np.uint8).reshape(*shape, 3)


def audio_clip(seconds):
    return RNG.uniform(-0.5, 0.5, 16000 * seconds).astype(np.float32), 16000


def make_prompt(llm, options=None, **media):
    """Returns each item's placeholder, then 77 tokens of text. A video's track has none."""
    placeholders = llm._engine.prompts.media.placeholders
    kinds = ["video"] if options and options.get("use_audio_in_video") else media
    token_ids = [placeholders[kind] for kind in kinds for _ in media[kind]]
    token_ids += RNG.integers(1000, 100000, 77).tolist()
    return dict(prompt_token_ids=token_ids, multi_modal_data=media, mm_processor_kwargs=options)


def time_generate(llm, prompts, output_len=1):
    """Returns the seconds of one call, and the length of its first prompt."""
    params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True, detokenize=False)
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
    prompt = partial(make_prompt, llm)
    same_image = noise(768, 1024)
    cases = {
        "image": lambda: prompt(image=[noise(768, 1024)]),
        "the same image": lambda: prompt(image=[same_image]),
        "video": lambda: prompt(video=[noise(20, 360, 640)]),
    }
    if llm._engine.prompts.media.audio:
        cases["audio"] = lambda: prompt(audio=[audio_clip(30)])
        cases["video with sound"] = lambda: prompt(
            dict(use_audio_in_video=True), video=[noise(20, 360, 640)], audio=[audio_clip(10)]
        )
    result = {}
    for name, make_case in cases.items():
        _, num_tokens = time_generate(llm, [make_case()])  # to warm up
        times = [time_generate(llm, [make_case()])[0] for _ in range(7)]
        result[name] = dict(tokens=num_tokens, ms=round(1e3 * statistics.median(times), 1))

    seconds, _ = time_generate(llm, [cases["image"]() for _ in range(200)], output_len=121)
    result["image_req_s"] = round(200 / seconds, 1)
    choices = setup_as_json(llm._engine.setup)["ops"]
    rope_choices = [choice for choice in choices if choice["op"] == "rope"]
    result["rope"] = sorted({(*choice["roles"], choice["provider"]) for choice in rope_choices})
    return result


def memory(model, gib="24"):
    ballast = fill_until(float(gib))
    llm = LLM(model, load_format="dummy")
    limits = llm._engine.memory
    allocated_when_ready = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()

    allowed = limits.media.allowed
    max_media_tokens = limits.cache_length - 100
    token_side = allowed.vision.token_side
    side = int(min(allowed.max_pixels // token_side**2, max_media_tokens) ** 0.5) * token_side
    prompt = partial(make_prompt, llm)
    prompts = [prompt(image=[noise(side, side)]) for _ in range(2)]
    prompts.append(prompt(dict(do_sample_frames=True), video=[noise(768, 448, 448)]))
    prompts.append(prompt(image=[noise(64, 64) for _ in range(500)]))
    if allowed.audio:
        audio_seconds = min(allowed.audio.max_seconds, max_media_tokens // 25)  # tokens a second
        prompts.append(prompt(audio=[audio_clip(audio_seconds)]))
    prompts += [prompt() for _ in range(limits.max_num_seqs)]

    seconds, _ = time_generate(llm, prompts, output_len=8)
    return dict(
        memory=limits.summary,
        context=limits.cache_length,
        largest_pixels=allowed.max_pixels,
        work_gib=round((torch.cuda.max_memory_allocated() - allocated_when_ready) / GIB, 2),
        peak_gib=peak_gib(ballast),
        seconds=round(seconds, 1),
    )


if __name__ == "__main__":
    measure = {"speed": speed, "memory": memory}[sys.argv[1]]
    print("RESULT", json.dumps(measure(*sys.argv[2:])), flush=True)
