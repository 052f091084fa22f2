"""The forms of Llama 3's tool calls, on which the parser and the grammar must agree.

The prompt decides which of Meta's forms a model writes, each with or without <|python_tag|> first:

    {"name": "NAME", "parameters": {...}}
    <function=NAME>{...}</function>
    [NAME(KEY=VALUE, ...), ...]

An answer may look the same, so text is a call only if it names a tool of the request. A call whose
arguments are a JSON object after its name has a head, which is all that precedes that object. Such
a call streams, and a grammar can enforce it. Any other call is read when it is whole.
"""

PYTHON_TAG = "<|python_tag|>"
NAME_KEYS = ("name", "function")
ARGUMENTS_KEYS = ("parameters", "arguments")
FUNCTION_END = "</function>"
BLANKS = " \t\r\n"
SEPARATORS = ";,"
