"""The `random` and `random-mm` data sets: random tokens, and images of noise."""

import math
from collections.abc import Generator

import numpy as np
from PIL import Image

from turnout.bench.serving.workload import Request, Workload, jpeg_url
from turnout.prompts.tokenizer import Tokenizer

_OUTPUT_LEN = 128
_ROUNDS = 20  # of making a text's length right; three or four are usual


def random_requests(workload: Workload, tokenizer: Tokenizer | None) -> Generator[Request]:
    if tokenizer is None:
        raise ValueError(
            f"the {workload.dataset_name} data set needs a tokenizer; name one with --tokenizer"
        )
    random = np.random.default_rng(workload.seed)
    writer = _Writer(tokenizer, random)
    added = len(tokenizer.encode(""))  # such as a BOS token, which the server puts in
    shortest, longest = _around(max(workload.input_len - added, 0), workload.range_ratio[0])
    if workload.prefix_len + shortest < 1:
        raise ValueError(
            f"an input length of {workload.input_len} can give an empty prompt; raise --random-input-len"
        )
    outputs = _around(workload.output_len or _OUTPUT_LEN, workload.range_ratio[1])
    _, prefix = writer.write([], workload.prefix_len)
    while True:
        length = workload.prefix_len + int(random.integers(shortest, longest, endpoint=True))
        output_len = int(random.integers(max(outputs[0], 1), outputs[1], endpoint=True))
        text, token_ids = writer.write(prefix, length)
        images = _images(workload, random) if workload.dataset_name == "random-mm" else ()
        yield Request(text, output_len, len(token_ids) + added, images)


class _Writer:
    def __init__(self, tokenizer: Tokenizer, random: np.random.Generator) -> None:
        self._tokenizer, self._random = tokenizer, random
        backend = tokenizer.backend
        ordinary = sorted(
            set(tokenizer.get_vocab().values()) - set(backend.get_added_tokens_decoder())
        )
        texts = backend.decode_batch([[token_id] for token_id in ordinary])
        # A part of a character cannot be sent as text.
        self._choices = np.array(
            [each for each, text in zip(ordinary, texts, strict=True) if "\ufffd" not in text]
        )

    def write(self, start: list[int], length: int) -> tuple[str, list[int]]:
        """A text of `length` tokens, and its ids. Random tokens merge and split when their text is read again."""
        text, token_ids = "", start
        for _ in range(_ROUNDS):
            more = self._random.choice(self._choices, max(length - len(token_ids), 0)).tolist()
            text = self._tokenizer.backend.decode(token_ids[:length] + more).rstrip("\ufffd")
            token_ids = self._tokenizer.encode(text, add_special_tokens=False)
            if len(token_ids) == length:
                break
        return text, token_ids


def _images(workload: Workload, random: np.random.Generator) -> tuple[str, ...]:
    fewest, most = _around(workload.images_per_request, workload.images_range_ratio)
    if fewest > workload.image_limit:
        raise ValueError(
            f"a request has at least {fewest} images, but --random-mm-limit-mm-per-prompt allows {workload.image_limit}"
        )
    count = random.integers(fewest, min(most, workload.image_limit), endpoint=True)
    sizes, weights = list(workload.image_sizes), np.array(list(workload.image_sizes.values()))
    chosen = [sizes[index] for index in random.choice(len(sizes), count, p=weights / weights.sum())]
    return tuple(
        jpeg_url(Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))) for size in chosen
    )


def _around(middle: int, ratio: float) -> tuple[int, int]:
    return math.floor(middle * (1 - ratio)), math.ceil(middle * (1 + ratio))
