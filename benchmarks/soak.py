"""Loads a running server with requests of which a fifth are malformed and a fifth are abandoned.

    turnout serve MODEL &
    python soak.py http://127.0.0.1:8000 $! [--images]

It prints each wave's outcomes, and what the server still holds once that wave is over. The first
wave is a warm-up.
"""

import asyncio
import itertools
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator

import aiohttp
import psutil
from PIL import Image

from turnout.bench.serving.datasets import jpeg_url

CONCURRENCY = 256
WAVES = [1000, 2000, 2000, 2000]  # requests in each
CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
MEDIA_KINDS = ("good", "malformed", "good", "abandoned", "good")  # which the requests take in turn
FAULTS = [
    dict(temperature=-1),
    dict(n=10**6),
    dict(max_tokens=10**9),
    dict(stop=[1]),
    dict(misspelt=True),
    dict(prompt=[-1], messages=[{}]),
    dict(logit_bias={"99999999": 1}),
    dict(response_format=dict(type="json_schema", json_schema=dict(schema={"$ref": "#/nowhere"}))),
]
LOAD_GAUGE = re.compile(r"^vllm:(num_requests_\w+|kv_cache_usage_perc)\S* (\S+)$", re.MULTILINE)


def random_request(rng: random.Random, images: bool) -> tuple[str, dict]:
    """Returns the path and the body of a valid request."""
    text = " ".join(f"t{rng.randrange(999)}" for _ in range(rng.randint(1, 12)))
    body = dict(
        max_tokens=rng.randint(1, 12), stream=rng.random() < 0.5, n=rng.choice([1, 1, 1, 2])
    )
    if rng.random() < 0.5:
        options = rng.choice([{}, dict(echo=True, logprobs=1), dict(stop="e")])
        return COMPLETE, body | dict(prompt=text, **options)
    content = [dict(type="text", text=text)]
    if images and rng.random() < 0.2:
        image = Image.frombytes("RGB", (96, 64), rng.randbytes(96 * 64 * 3))
        content.append(dict(type="image_url", image_url=dict(url=jpeg_url(image))))
    return CHAT, body | dict(messages=[dict(role="user", content=content)])


async def send(session: aiohttp.ClientSession, number: int, images: bool) -> str:
    """Sends request number `number`, and returns its kind and its outcome."""
    rng = random.Random(number)
    kind = MEDIA_KINDS[number % len(MEDIA_KINDS)]
    path, body = random_request(rng, images)
    timeout = None
    if kind == "malformed":
        body |= rng.choice(FAULTS)
    elif kind == "abandoned":  # as it is sent, as it waits or as it runs
        body |= dict(max_tokens=4000, ignore_eos=True, stop=None)
        timeout = 3 * rng.random() ** 3
    data = json.dumps(body)
    if kind == "malformed" and rng.random() < 0.2:
        data = data[:-1]
    try:
        async with asyncio.timeout(timeout), session.post(path, data=data) as response:
            text = await response.text()
    except TimeoutError:
        return f"{kind}: left"
    has_finished = '"finish_reason":"' in text and '{"error"' not in text
    if response.status == 200 and not has_finished:
        return f"{kind}: cut short"
    return f"{kind}: {response.status}"


async def run_wave(session: aiohttp.ClientSession, numbers: Iterator[int], images: bool) -> dict:
    """Sends the requests from many clients at once, and returns how often each outcome came."""
    outcomes = Counter()

    async def client() -> None:
        for number in numbers:
            outcomes[await send(session, number, images)] += 1

    await asyncio.gather(*(client() for _ in range(CONCURRENCY)))
    return dict(outcomes)


async def wait_until_idle(session: aiohttp.ClientSession) -> dict[str, float]:
    """Returns the server's load once it is idle, or after a minute."""
    for _ in range(600):
        async with session.get("/metrics") as response:
            text = await response.text()
        load = {name: float(value) for name, value in LOAD_GAUGE.findall(text)}
        if not any(load.values()):
            break
        await asyncio.sleep(0.1)
    return load


async def soak(url: str, pid: int, images: bool, waves: list[int]) -> list[dict]:
    """Returns each wave's outcomes, and the load and the memory of each process after it."""
    server = psutil.Process(pid)
    processes = [server, *server.children()]
    numbers = itertools.count()
    results = []
    connector = aiohttp.TCPConnector(limit=0)
    no_timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(url, connector=connector, timeout=no_timeout) as session:
        for num_requests in waves:
            outcomes = await run_wave(session, itertools.islice(numbers, num_requests), images)
            load = await wait_until_idle(session)
            resident_mib = [round(process.memory_info().rss / 2**20, 1) for process in processes]
            results.append(dict(outcomes=outcomes, load=load, resident_mib=resident_mib))
    return results


def main() -> None:
    url = sys.argv[1]
    pid = int(sys.argv[2])
    for result in asyncio.run(soak(url, pid, images="--images" in sys.argv, waves=WAVES)):
        print(json.dumps(result))


if __name__ == "__main__":
    main()
