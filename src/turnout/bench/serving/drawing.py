"""Drawing a run's requests from a data set."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import cycle, islice

from turnout.bench.serving.hf import hf_requests
from turnout.bench.serving.json_sets import custom_requests, sharegpt_requests
from turnout.bench.serving.synthetic import random_requests
from turnout.bench.serving.workload import Request, Workload
from turnout.prompts.tokenizer import Tokenizer

_DATASETS: dict[str, Callable[[Workload, Tokenizer | None], Generator[Request]]] = {
    "random": random_requests,
    "random-mm": random_requests,
    "sharegpt": sharegpt_requests,
    "custom": custom_requests,
    "hf": hf_requests,
}
logger = logging.getLogger(__name__)


def make_requests(
    workload: Workload,
    tokenizer: Tokenizer | None,
    warmups: int = 0,
    progress: Callable[[float], None] = lambda done: None,
) -> list[Request]:
    """The requests to time, and after them `warmups` more, which leave the others unchanged.

    Warm-ups are further draws, so that they do not put a timed prompt in the server's prefix cache.
    """
    wanted = workload.num_prompts + warmups if workload.num_prompts > 0 else None
    drawn: list[Request] = []
    with closing(_DATASETS[workload.dataset_name](workload, tokenizer)) as source:
        for request in islice(source, wanted):
            drawn.append(request)
            progress(len(drawn) / wanted if wanted else 0)
    if not drawn:
        raise ValueError(f"{workload.dataset_path} has no row that can be used")
    count = workload.num_prompts if wanted else len(drawn)
    if len(drawn) < count:
        sequel = (
            "they are repeated, and may hit a prefix cache"
            if workload.oversample
            else "each is sent once"
        )
        logger.warning(
            "%s has %d usable rows for %d prompts: %s",
            workload.dataset_path,
            len(drawn),
            count,
            sequel,
        )
        count = count if workload.oversample else len(drawn)
    return list(islice(cycle(drawn), count + warmups))
