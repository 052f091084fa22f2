"""A chat template with the habits of those that come with Llama 3.1, 3.2 and 3.3.

It puts the tools in the first message after the system's, whoever wrote that. It fails on several
calls in one message, drops the text beside a call, and quotes a tool's result as JSON.
"""

LLAMA3_TEMPLATE = """
{%- macro turn(role, text) -%}
{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\\n\\n' ~ text ~ '<|eot_id|>' }}
{%- endmacro -%}
{%- set system = messages[0].content if messages[0].role == 'system' else none -%}
{%- set rest = messages if system is none else messages[1:] -%}
{{ turn('system', ('Environment: ipython\\n' if tools else '') ~ (system or '')) }}
{%- if tools -%}
    {{ raise_exception('the tools need a message') if not rest }}
    {{- turn('user', tools | tojson ~ '\\n\\n' ~ rest[0].content) }}
{%- endif -%}
{%- for m in (rest[1:] if tools else rest) -%}
    {%- if m.tool_calls -%}
        {{ raise_exception('one call at a time') if m.tool_calls[1:] }}
        {%- set f = m.tool_calls[0].function -%}
        {{ turn('assistant', {'name': f.name, 'parameters': f.arguments} | tojson) }}
    {%- elif m.role == 'tool' -%}
        {{ turn('ipython', m.content | tojson) }}
    {%- else -%}
        {{ turn(m.role, m.content | trim) }}
    {%- endif -%}
{%- endfor -%}
{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt }}"""
