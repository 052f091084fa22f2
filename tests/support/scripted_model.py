"""A real checkpoint whose greedy reply is a script: reasoning, text, and then a tool call."""

import itertools

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from tests.support.tiny import make_tiny

CITY = dict(type="object", properties=dict(city=dict(enum=["Zürich", "東京"])), required=["city"])
WEATHER = dict(
    type="function",
    function=dict(name="weather", parameters=CITY | dict(additionalProperties=False)),
)
CLOCK = dict(type="function", function=dict(name="clock"))
# Each script is a list of tokens, in which the model goes from one to the next.
SCRIPT = [
    *("\n", "<think>", "\nThe END is 東京?\n", "</think>", "\n\nOn it. END\n", "<tool_call>"),
    *('\n{"name": "weather", "arguments": {"city"', ': "Zürich"}}\n', "</tool_call>", "<|im_end|>"),
]
# Its second token loses to that of SCRIPT, unless a request has a bias for it.
CALL_WHILE_THINKING = ["<think>", "\nSo.\n", "<tool_call>"]
RAMBLING = ["1", "Yes.", "<|im_start|>", "user again", "<|im_end|>"]
TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages if m.role != 'system' or m == messages[0] -%}
{{ '<|im_start|>' ~ m.role ~ '\\n' ~ m.content -}}
{{ (m.tool_calls | default('') | tojson) ~ '<|im_end|>' }}
{%- endfor %}{{ '<|im_start|>assistant\\n' -}}
{{ '<think>\\n\\n</think>' if enable_thinking is false else '' }}"""


def write_scripted_model(folder):
    """Writes a model whose layers add nothing, and whose head maps a script's token to the next."""
    make_tiny("qwen3", folder, num_hidden_layers=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = SCRIPT[1:] + CALL_WHILE_THINKING + RAMBLING[1:]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts if text[0] != "<"])
    tokenizer.save(str(folder / "tokenizer.json"))

    shards = {path: load_file(path) for path in folder.glob("*.safetensors")}
    weights = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.0.{name}.weight"].zero_()
    directions = torch.nn.functional.normalize(weights["model.embed_tokens.weight"])
    head = weights["lm_head.weight"]
    links = [
        (tokenizer.encode(before).ids[0], tokenizer.encode(after).ids[0], strength)
        for script, strength in [(SCRIPT, 1), (CALL_WHILE_THINKING, 0.9), (RAMBLING, 1)]
        for before, after in itertools.pairwise(script)
    ]
    head[[after for _, after, _ in links]] = 0
    for before, after, strength in links:
        head[after] += strength * directions[before]
    for path, shard in shards.items():
        save_file(shard, path)


def token_id(server, text):
    return Tokenizer.from_file(f"{server.model}/tokenizer.json").token_to_id(text)
