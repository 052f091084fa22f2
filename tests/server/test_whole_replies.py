"""Served replies lose nothing that the model wrote, whole or streamed."""

import itertools

import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from tests.support.servers import Server
from tests.support.tiny import make_tiny

THINKER = [
    "\n",
    "<think>",
    "\nSo.\n",
    "<tool_call>",
    '{"name": "f", "arguments": {"a": 1}}',
    "</tool_call>",
]
RAMBLER = ["1", "Yes.", "<|im_start|>", "user again"]
TEMPLATE = (
    "{# <think> #}{{ tools | tojson }}{{ messages[0].content }}<|im_start|>assistant{{ '\\n' }}"
)
TOOL = dict(type="function", function=dict(name="f"))


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A model whose layers add nothing, and whose head maps each token of a script to the next."""
    folder = make_tiny("qwen3", tmp_path_factory.mktemp("reciter"), num_hidden_layers=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    pieces = [piece for piece in THINKER[1:] + RAMBLER[1:] if piece[0] != "<"]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    shards = {path: load_file(path) for path in folder.glob("*.safetensors")}
    weights = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.0.{name}.weight"].zero_()
    directions = torch.nn.functional.normalize(weights["model.embed_tokens.weight"])
    weights["lm_head.weight"].zero_()
    for script in (THINKER, RAMBLER):
        ids = [tokenizer.encode(piece).ids[0] for piece in [*script, "<|im_end|>"]]
        for before, after in itertools.pairwise(ids):
            weights["lm_head.weight"][after] += directions[before]
    for path, shard in shards.items():
        save_file(shard, path)
    (folder / "other.jinja").write_text(TEMPLATE)
    with Server(folder, "--chat-template", folder / "other.jinja") as server:
        yield server


@pytest.mark.parametrize("fields", [{}, dict(parallel_tool_calls=False), dict(stop="</tool_call>")])
def test_a_call_that_ends_the_turn_inside_the_think_block_is_served(reciter, fields):
    state = ChatCompletionStreamState()
    for chunk in reciter.chat(tools=[TOOL], stream=True, **fields):
        state.handle_chunk(chunk)
    for reply in (reciter.chat(tools=[TOOL], **fields), state.current_completion_snapshot):
        (choice,) = reply.choices
        calls = [
            (call.function.name, call.function.arguments) for call in choice.message.tool_calls
        ]
        assert (choice.message.reasoning, calls, choice.finish_reason) == (
            "So.",
            [("f", '{"a": 1}')],
            "tool_calls",
        )


def test_a_served_completion_stops_at_a_special_token(reciter):
    (choice,) = reciter.complete("1", stop=".<|im_start|>user").choices
    assert (choice.text, choice.stop_reason) == ("Yes", ".<|im_start|>user")
    chunks = reciter.complete("1", stop=".<|im_start|>user", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Yes"
