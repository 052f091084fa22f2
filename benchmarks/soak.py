"""Load a running server with requests of which a fifth are malformed and a fifth are abandoned.

    turnout serve MODEL &
    python soak.py http://127.0.0.1:8000 $! [--images]

After a warm-up, it prints each wave's outcomes, and what the server still holds once that wave is over.
"""

import asyncio
import json
import random
import re
import sys
from collections import Counter

import aiohttp
import psutil
from PIL import Image

from turnout.bench.serving.workload import jpeg_url

CONCURRENCY = 256
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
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


def request(rng: random.Random, images: bool) -> tuple[str, dict]:
    text = " ".join(f"t{rng.randrange(999)}" for _ in range(rng.randint(1, 12)))
    body = dict(
        max_tokens=rng.randint(1, 12), stream=rng.random() < 0.5, n=rng.choice([1, 1, 1, 2])
    )
    if rng.random() < 0.5:
        return COMPLETE, body | dict(
            prompt=text, **rng.choice([{}, dict(echo=True, logprobs=1), dict(stop="e")])
        )
    content = [dict(type="text", text=text)]
    if images and rng.random() < 0.2:
        image = Image.frombytes("RGB", (96, 64), rng.randbytes(96 * 64 * 3))
        content.append(dict(type="image_url", image_url=dict(url=jpeg_url(image))))
    return CHAT, body | dict(messages=[dict(role="user", content=content)])


async def send(session: aiohttp.ClientSession, number: int, images: bool) -> str:
    rng, kind = (
        random.Random(number),
        ("good", "malformed", "good", "abandoned", "good")[number % 5],
    )
    path, body = request(rng, images)
    patience = None
    if kind == "malformed":
        body |= rng.choice(FAULTS)
    elif kind == "abandoned":  # as it is sent, as it waits or as it runs
        body, patience = (
            body | dict(max_tokens=4000, ignore_eos=True, stop=None),
            3 * rng.random() ** 3,
        )
    data = json.dumps(body)[: -1 if kind == "malformed" and rng.random() < 0.2 else None]
    try:
        async with asyncio.timeout(patience), session.post(path, data=data) as response:
            text = await response.text()
    except TimeoutError:
        return f"{kind}: left"
    whole = response.status != 200 or ('"finish_reason":"' in text and '{"error"' not in text)
    return f"{kind}: {response.status if whole else 'cut short'}"


async def settle(session: aiohttp.ClientSession) -> dict[str, float]:
    """The server's load once it is idle, or after a minute."""
    for _ in range(600):
        async with session.get("/metrics") as response:
            found = re.findall(
                r"^vllm:(num_requests_\w+|kv_cache_usage_perc)\S* (\S+)$",
                await response.text(),
                re.M,
            )
        if not any((load := {name: float(value) for name, value in found}).values()):
            break
        await asyncio.sleep(0.1)
    return load


async def soak(url: str, pid: int, images: bool, waves: list[int]) -> list[dict]:
    processes, results, first = [psutil.Process(pid), *psutil.Process(pid).children()], [], 0
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        url, connector=connector, timeout=aiohttp.ClientTimeout(total=None)
    ) as session:

        async def client(numbers, outcomes: Counter) -> None:
            for number in numbers:
                outcomes[await send(session, number, images)] += 1

        for count in waves:
            numbers, outcomes, first = iter(range(first, first + count)), Counter(), first + count
            await asyncio.gather(*(client(numbers, outcomes) for _ in range(CONCURRENCY)))
            load = await settle(session)
            mib = [round(each.memory_info().rss / 2**20, 1) for each in processes]
            results.append(dict(outcomes=dict(outcomes), load=load, resident_mib=mib))
    return results


if __name__ == "__main__":
    for wave in asyncio.run(
        soak(sys.argv[1], int(sys.argv[2]), "--images" in sys.argv, [1000, 2000, 2000, 2000])
    ):
        print(json.dumps(wave))
