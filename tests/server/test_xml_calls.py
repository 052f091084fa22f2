"""A served Qwen3.5 with random weights, which grammars and biases lead through XML calls."""

import base64
import io
import json

import openai
import pytest

from tests.prompts.chats import USER, tool
from tests.server.test_tools import detokenize, read
from tests.support.oracle import picture
from tests.support.scripted_model import token_id
from tests.support.servers import Server
from tests.support.tiny import EOS, PAD, make_tiny
from tests.support.xml_calls import XML_TEMPLATE, xml_call

TYPES = dict(code=dict(const="1"), count=dict(const=1), urgent=dict(const=True))
TOOLS = [tool("order", parameters=dict(properties=TYPES, required=list(TYPES)))]
ARGUMENTS = dict(code="1", count=1, urgent=True)


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    folder = make_tiny("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))
    # As published, config.json names <|endoftext|>, and only the tokenizer names <|im_end|>.
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = PAD
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--tool-call-parser", "qwen3_coder", "--reasoning-parser", "qwen3"]
    with Server(folder, "--chat-template", XML_TEMPLATE, "--enforce-eager", *flags) as server:
        yield server


def reasons_briefly(server):
    """Returns fields that have the model think one letter, and keep its JSON free of blanks."""
    bias = {ord("x"): 100, token_id(server, "</think>"): 60, EOS: 50}
    bias |= {ord(blank): -100 for blank in " \t\r"}
    logit_bias = {str(token): value for token, value in bias.items()}
    return dict(logit_bias=logit_bias, frequency_penalty=2, max_tokens=250)


def test_vllm_s_parser_flags_suit_the_served_template(qwen3_5):
    assert "has no effect" not in qwen3_5.log


def test_a_required_call_follows_free_reasoning_and_has_its_types(qwen3_5):
    fields = dict(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    reasoning, content, calls, reason = read(qwen3_5, **fields, **reasons_briefly(qwen3_5))
    assert set(reasoning) == {"x"}
    assert (content, reason) == ("", "tool_calls")
    assert json.dumps(calls) == json.dumps([("order", ARGUMENTS)])


@pytest.mark.parametrize("effort", ["low", "none"])
def test_an_answer_is_constrained_after_any_reasoning(qwen3_5, effort):
    fields = dict(reasoning_effort=effort, extra_body=dict(structured_outputs=dict(choice=["yes"])))
    reasoning, content, _, reason = read(qwen3_5, **fields, **reasons_briefly(qwen3_5))
    assert (reasoning is None, content, reason) == (effort == "none", "yes", "stop")


@pytest.mark.parametrize("end", [EOS, PAD])
def test_either_end_of_sequence_token_ends_a_reply(qwen3_5, end):
    reply = qwen3_5.chat(logit_bias={str(end): 100})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)


@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS)])
def test_an_agent_s_history_reaches_the_model(qwen3_5, arguments):
    file = io.BytesIO()
    picture(64, 64).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    call = dict(id="a", type="function", function=dict(name="order", arguments=arguments))
    messages = [
        dict(role="developer", content="Be brief."),
        USER,
        dict(role="assistant", reasoning_content="Hm.", tool_calls=[call]),
        dict(
            role="tool", tool_call_id="a", content=[dict(type="image_url", image_url={"url": url})]
        ),
        dict(role="system", content="Be kind."),
    ]
    extra_body = dict(return_token_ids=True)
    reply = qwen3_5.chat(messages, tools=TOOLS, max_tokens=1, extra_body=extra_body)
    prompt = detokenize(qwen3_5, reply.prompt_token_ids)
    assert "Be brief.<|im_end|>\n<|im_start|>user\n" in prompt
    assert "</tool_response><|im_end|>\n<|im_start|>system\nBe kind.<|im_end|>" in prompt
    assert (
        "<think>\nHm.\n</think>\n\n" + xml_call("order", code=1, count=1, urgent="True") in prompt
    )
    assert "<tool_response>\n<|vision_start|><|image_pad|>" in prompt


def test_a_template_s_exception_is_a_400_with_its_text(qwen3_5):
    continued = dict(continue_final_message=True)
    with pytest.raises(openai.BadRequestError, match="No user query found"):
        qwen3_5.chat([dict(role="system", content="Be brief")], extra_body=continued)
