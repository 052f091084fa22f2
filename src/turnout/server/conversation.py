"""A request's messages, tools and template variables as a prompt, with nothing left out unnoticed."""

from collections.abc import Mapping
from itertools import groupby

from pydantic_core import to_json

from turnout.prompts.builder import PromptBuilder
from turnout.prompts.prompt import Prompt
from turnout.prompts.template import ChatTemplate
from turnout.server import schema
from turnout.server.errors import ApiError
from turnout.server.model import Model
from turnout.server.schema import Json
from turnout.server.settings import MAX_TEMPLATE_BYTES

Downloads = Mapping[str, bytes]  # by URL


def media_parts(request: schema.Conversation) -> dict[str, list[schema.Part]]:
    """By kind."""
    found: dict[str, list[schema.Part]] = {}
    for message in request.messages:
        for part in message.content if isinstance(message.content, list) else ():
            if part.kind:
                found.setdefault(part.kind, []).append(part)
    return found


def chat_prompt(model: Model, builder: PromptBuilder, request: schema.Conversation, downloads: Downloads) -> Prompt:
    tools = [{"type": tool.type, "function": tool.function.model_dump(exclude_unset=True)} for tool in request.tools]
    template, new_turn = builder.template(tools=tools or None), request.add_generation_prompt
    messages = [
        _message(each, downloads) | {"role": _role(each, at, template)} for at, each in enumerate(request.messages)
    ]
    return builder.chat(
        _in_order_of_calls(messages),
        add_generation_prompt=not request.continue_final_message if new_turn is None else new_turn,
        continue_final_message=request.continue_final_message,
        tools=tools or None,
        chat_template_kwargs={**model.config.default_chat_template_kwargs, **_variables(template, request)},
        mm_processor_kwargs=request.mm_processor_kwargs,
    )


def _message(message: schema.Message, downloads: Downloads) -> Json:
    def part(given: schema.Part) -> Json:
        if given.kind and given.url is not None:
            return {"type": given.kind, given.kind: downloads.get(given.url, given.url)}
        return given.model_dump()

    content = list(map(part, message.content)) if isinstance(message.content, list) else message.content
    return message.model_dump(exclude={"content", "refusal"}) | {"content": message.refusal or content}


def _in_order_of_calls(messages: list[Json]) -> list[Json]:
    """Templates show results with no ids, so the model can match them to its calls only by their order."""
    ordered: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            places = {call["id"]: place for place, call in enumerate(ordered[-1]["tool_calls"]) if call["id"]}
            if all(result["tool_call_id"] in places for result in run):
                run.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += run
    return ordered


def _role(message: schema.Message, index: int, template: ChatTemplate) -> str:
    """Templates leave out, without a word, instructions under a name that they do not know or out of their place."""
    if message.role not in ("system", "developer") or template.writes_harmony:  # prompts/harmony.py reshapes those
        return message.role
    for role in ("system", message.role):  # a template that prints any role was trained on the first
        if template.mentions(role, first=index == 0):
            return role
    param, place = f"messages[{index}].role", " after the first" if index else ""
    raise ApiError(400, f"{param}: this model's chat template takes no {message.role} message{place}", param)


def _variables(template: ChatTemplate, request: schema.Conversation) -> Json:
    variables, effort = request.chat_template_kwargs, request.reasoning_effort
    if len(to_json(variables)) > MAX_TEMPLATE_BYTES:
        raise ApiError(400, f"chat_template_kwargs is over {MAX_TEMPLATE_BYTES:,} bytes", "chat_template_kwargs")
    for name, value in variables.items():
        if problem := _problem(template, name, value):
            param = f"chat_template_kwargs.{name[:100]}"
            raise ApiError(400, f"{param}: {problem}", param)
    implied: Json = {}
    if effort is not None and template.reads("reasoning_effort"):
        implied = {"reasoning_effort": effort}
    elif effort == "none" and template.reads("enable_thinking"):
        implied = {"enable_thinking": False}
    elif effort is not None:
        only = "; only 'none' is, which switches reasoning off" if template.reads("enable_thinking") else ""
        raise ApiError(400, f"reasoning_effort is not supported by this model{only}", "reasoning_effort")
    if any(variables.get(name, value) != value for name, value in implied.items()):
        raise ApiError(400, "reasoning_effort contradicts chat_template_kwargs", "reasoning_effort")
    return variables | implied


def _problem(template: ChatTemplate, name: str, value: object) -> str | None:
    if name in ("messages", "tools", "add_generation_prompt"):
        return "this is a field of the request itself"
    if name == "enable_thinking" and not isinstance(value, bool | None):
        return "it must be true or false"
    does_not_think = name == "enable_thinking" and value is False and not template.thinks
    return None if value is None or does_not_think or template.reads(name) else "the chat template does not read it"
