"""Qwen3.5's XML tool calls, and a chat template that behaves as its published ones do."""

import json

# Like the published templates, it needs `arguments` as a mapping, raises on roles that it does not
# expect, and shows only the reasoning since the last question. It has the variables of them all.
XML_TEMPLATE = r"""
{%- macro show(content) %}
    {%- if content is string %}{{ content }}{% else %}{% for part in content %}
        {%- if part.type == 'text' %}{{ part.text }}
        {%- else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}
    {%- endfor %}{% endif %}
{%- endmacro %}
{%- set thinks = enable_thinking is not false %}
{%- if thinks and reasoning_effort | default('low') not in ['low', 'xhigh'] %}
    {{- raise_exception('The effort must be low or xhigh.') }}
{%- endif %}
{%- set question = namespace(index=none) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set question.index = loop.index %}{% endif %}
{%- endfor %}
{%- if question.index is none %}{{ raise_exception('No user query found.') }}{% endif %}
{%- if tools %}{{ '<|im_start|>system\n' ~ (tools | tojson) ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {%- set content = show(m.content) | trim %}
    {%- if m.role == 'developer' or m.role == 'system' and not loop.first %}
        {{- raise_exception('The role is out of place.') }}
    {%- elif m.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' ~ content ~ '\n</tool_response>' }}
    {%- elif m.role == 'assistant' %}
        {%- set reasoning, _, answer = content.rpartition('</think>') %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index > question.index or preserve_thinking is true %}
            {%- set reasoning = m.reasoning_content | default(reasoning) | trim %}
            {{- '<think>\n' ~ reasoning ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- answer | trim }}
        {%- for call in m.tool_calls %}
            {{- '\n' if not loop.first else '\n\n' if answer }}
            {{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
            {%- for key, value in call.function.arguments | items %}
                {%- set is_container = value is iterable and value is not string %}
                {{- '<parameter=' ~ key ~ '>\n' ~ (value | tojson if is_container else value) }}
                {{- '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
    {%- else %}
        {{- '<|im_start|>' ~ m.role ~ '\n' ~ content }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' ~ ('' if thinks else '\n</think>\n\n') }}
{%- endif %}"""


def function(name="f", /, **values):
    """Returns a call without its <tool_call> tags. Each value is a text, or is written as JSON."""
    lines = [f"<function={name}>"]
    for key, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>"])


def xml_call(name="f", /, **values):
    """Returns a call as the model writes it."""
    return f"<tool_call>\n{function(name, **values)}\n</tool_call>"
