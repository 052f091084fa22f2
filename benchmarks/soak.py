"""Loads every API of a running server, with a fifth malformed and a fifth abandoned requests.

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
from collections.abc import Callable, Iterator
from typing import NamedTuple

import aiohttp
import psutil
from PIL import Image

from turnout.bench.serving.datasets import jpeg_url

CONCURRENCY = 256
WAVES = [1000, 2000, 2000, 2000]  # requests in each
KINDS = ("good", "malformed", "good", "abandoned", "good")  # which the requests take in turn
PARAMETERS = dict(type="object", properties=dict(x=dict(type="boolean")), required=["x"])
BROKEN_SCHEMA = {"$ref": "#/nowhere"}
CHAT_FAULTS = [
    dict(temperature=-1),
    dict(n=10**6),
    dict(max_tokens=10**9),
    dict(stop=[1]),
    dict(max_token=5),
    dict(prompt=[-1], messages=[{}]),
    dict(logit_bias={"99999999": 1}),
    dict(response_format=dict(type="json_schema", json_schema=dict(schema=BROKEN_SCHEMA))),
]
RESPONSES_FAULTS = [
    dict(temperature=-1),
    dict(max_output_token=5),
    dict(input=[{}]),
    dict(previous_response_id="resp_1"),
    dict(tools=[dict(type="file_search")]),
    dict(text=dict(format=dict(type="json_schema", name="s", schema=BROKEN_SCHEMA))),
]
MESSAGES_FAULTS = [
    dict(temperature=-1),
    dict(max_token=5),
    dict(messages=[{}]),
    dict(stop_sequences=[1]),
    dict(tools=[dict(type="web_search_20250305", name="web_search")]),
    dict(output_config=dict(format=dict(type="json_schema", schema=BROKEN_SCHEMA))),
]
STREAM_ERROR = re.compile(r'^data: {"error"|^event: (error|response.failed)', re.MULTILINE)
LOAD_GAUGE = re.compile(r"^vllm:(num_requests_\w+|kv_cache_usage_perc)\S* (\S+)$", re.MULTILINE)


class Api(NamedTuple):
    """A route that generates, and how to use and misuse it."""

    path: str
    make_body: Callable[[random.Random, str, str | None], dict]
    faults: list[dict]  # each makes a valid body invalid
    finished_pattern: str  # found in a response that has run to its end
    limit_field: str = "max_tokens"


def completion_body(rng: random.Random, text: str, image_url: str | None) -> dict:
    options = rng.choice([{}, dict(echo=True, logprobs=1), dict(stop="e")])
    return dict(prompt=text, n=rng.choice([1, 1, 1, 2]), **options)


def chat_body(rng: random.Random, text: str, image_url: str | None) -> dict:
    content = [dict(type="text", text=text)]
    if image_url:
        content.append(dict(type="image_url", image_url=dict(url=image_url)))
    return dict(messages=[dict(role="user", content=content)], n=rng.choice([1, 1, 1, 2]))


def responses_body(rng: random.Random, text: str, image_url: str | None) -> dict:
    content = [dict(type="input_text", text=text)]
    if image_url:
        content.append(dict(type="input_image", image_url=image_url))
    body = dict(input=[dict(role="user", content=content)])
    if rng.random() < 0.2:
        body["tools"] = [dict(type="function", name="f", parameters=PARAMETERS)]
        body["tool_choice"] = "required"
    return body


def messages_body(rng: random.Random, text: str, image_url: str | None) -> dict:
    content = [dict(type="text", text=text)]
    if image_url:
        source = dict(type="base64", media_type="image/jpeg", data=image_url.partition(",")[2])
        content.append(dict(type="image", source=source))
    body = dict(messages=[dict(role="user", content=content)])
    if rng.random() < 0.2:
        body["tools"] = [dict(name="f", input_schema=PARAMETERS)]
        body["tool_choice"] = dict(type="any")
    return body


APIS = [
    Api("/v1/completions", completion_body, CHAT_FAULTS, r'"finish_reason":"'),
    Api("/v1/chat/completions", chat_body, CHAT_FAULTS, r'"finish_reason":"'),
    Api("/v1/messages", messages_body, MESSAGES_FAULTS, r'"stop_reason":"'),
    Api(
        "/v1/responses",
        responses_body,
        RESPONSES_FAULTS,
        r'"status":"(completed|incomplete)"',
        limit_field="max_output_tokens",
    ),
]


def random_body(rng: random.Random, api: Api, images: bool) -> dict:
    """Returns the body of a valid request."""
    text = " ".join(f"t{rng.randrange(999)}" for _ in range(rng.randint(1, 12)))
    image_url = None
    if images and rng.random() < 0.2:
        image_url = jpeg_url(Image.frombytes("RGB", (96, 64), rng.randbytes(96 * 64 * 3)))
    body = api.make_body(rng, text, image_url)
    return body | {api.limit_field: rng.randint(1, 12), "stream": rng.random() < 0.5}


async def send(session: aiohttp.ClientSession, number: int, images: bool) -> str:
    """Sends request number `number`, and returns its kind and its outcome."""
    rng = random.Random(number)
    kind = KINDS[number % len(KINDS)]
    api = rng.choice(APIS)
    body = random_body(rng, api, images)
    timeout = None
    if kind == "malformed":
        body |= rng.choice(api.faults)
    elif kind == "abandoned":  # as it is sent, as it waits or as it runs
        body |= {api.limit_field: 4000, "ignore_eos": True, "stop": None}
        body |= dict(tools=None, tool_choice=None)  # a call would end the reply
        timeout = 3 * rng.random() ** 3
    data = json.dumps(body)
    if kind == "malformed" and rng.random() < 0.2:
        data = data[:-1]
    try:
        async with asyncio.timeout(timeout), session.post(api.path, data=data) as response:
            text = await response.text()
    except TimeoutError:
        return f"{kind}: left"
    has_finished = re.search(api.finished_pattern, text) and not STREAM_ERROR.search(text)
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
