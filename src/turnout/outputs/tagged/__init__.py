r"""What Qwen's reply formats share: reasoning and tool calls between tags.

A reply is `<think>\nREASONING\n</think>\n\nTEXT`, followed by `\n<tool_call>\nCALL\n</tool_call>`
for each call. These tags are read from token ids, so text that spells one stays text. The formats
differ only in how a call is written, which is their `CallSyntax`.
"""
