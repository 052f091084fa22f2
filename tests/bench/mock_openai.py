"""An OpenAI-compatible server that does what a test tells it to, and files for the client."""

import asyncio
import importlib.util
import io
import json
import threading
from contextlib import contextmanager

import pytest
import tokenizers
from aiohttp import web
from PIL import Image


def event(content):
    data = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return f"data: {data}\n\n".encode()


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def usage(prompt, completion):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


def prompt_of(body):
    return body["prompt"] if "prompt" in body else body["messages"][0]["content"][0]["text"]


async def stream(request, events):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for content in events:
        await response.write(event(content))
    return response


async def whole_reply(request, body):
    """Streams as many tokens as were asked for, to a prompt of seven."""
    count = body.get("max_tokens") or body["max_completion_tokens"]
    chunks = [
        {"choices": [{"text": "w1 ", "finish_reason": reason}]}
        if "prompt" in body
        else delta(reason, content="w1 ")
        for reason in [None] * (count - 1) + ["length"]
    ]
    return await stream(
        request, [*chunks, *([usage(7, count)] if "stream_options" in body else []), "[DONE]"]
    )


class MockServer:
    def __init__(self):
        self.reply = whole_reply
        self.models = []
        self.bodies = []
        self.headers = []
        self.port = None

    @property
    def prompts(self):
        return [prompt_of(body) for body in self.bodies]

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        return await self.reply(request, body)

    async def list_models(self, request):
        return web.json_response({"data": self.models}, status=200 if self.models else 404)


@contextmanager
def serving():
    server = MockServer()
    app = web.Application(client_max_size=1 << 26)
    loop = asyncio.new_event_loop()
    app.add_routes(
        [web.post(path, server.complete) for path in ("/v1/completions", "/v1/chat/completions")]
    )
    app.add_routes([web.get("/v1/models", server.list_models)])
    runner = web.AppRunner(app, shutdown_timeout=1, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start())
    server.port = runner.addresses[0][1]
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


def write_word_model(folder):
    """Writes a model folder whose tokenizer has a token for each word."""
    folder.mkdir(parents=True)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(500)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<user>", "<bot>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<user> {{ messages[0].content }} <bot>{{ mood }}")
    return folder


needs_datasets = pytest.mark.skipif(
    not importlib.util.find_spec("datasets"), reason="needs the datasets extra"
)


def write_vision_arena(path, count):
    """Writes a Parquet file whose row n asks "question n" about an image of width 20 + n."""
    import pyarrow
    import pyarrow.parquet

    rows = []
    for number in range(count):
        file = io.BytesIO()
        Image.new("RGBA", (20 + number, 10), "red").save(file, "PNG")
        turns = [
            [{"content": f"question {number}", "role": "user"}],
            [{"content": "red", "role": "assistant"}],
        ]
        rows.append(
            {
                "images": [{"bytes": file.getvalue(), "path": "a.png"}],
                "conversation": turns,
                "num_turns": 1,
            }
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path
