"""Hands a request's messages, tools and template variables to the prompt builder."""

from collections.abc import Mapping

from turnout.prompts.builder import PromptBuilder
from turnout.prompts.errors import FieldError
from turnout.prompts.prompt import Prompt
from turnout.prompts.variables import check_all_read
from turnout.server.errors import ApiError
from turnout.server.openai import protocol
from turnout.server.openai.protocol import Json
from turnout.server.served_model import ServedModel

Downloads = Mapping[str, bytes]  # by URL


def media_parts(request: protocol.Conversation) -> dict[str, list[protocol.Part]]:
    """By kind."""
    found: dict[str, list[protocol.Part]] = {}
    for message in request.messages:
        for part in message.content if isinstance(message.content, list) else ():
            if part.kind:
                found.setdefault(part.kind, []).append(part)
    return found


def chat_prompt(
    model: ServedModel, builder: PromptBuilder, request: protocol.Conversation, downloads: Downloads
) -> Prompt:
    tools = [
        {"type": tool.type, "function": tool.function.model_dump(exclude_unset=True)}
        for tool in request.tools
    ]
    choice = request.tool_choice.type if request.tool_choice else "auto"
    if choice == "none" and not model.template(request).reads("tools"):
        tools = []  # listing them would invite the calls that the request forbids
    add_generation_prompt = request.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not request.continue_final_message
    try:
        check_all_read(model.template(request), request.chat_template_kwargs)
        return builder.chat(
            [_message(message, downloads) for message in request.messages],
            chat_template=model.config.chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=request.continue_final_message,
            tools=tools,
            describe_tools=choice != "auto",
            chat_template_kwargs=request.chat_template_kwargs,
            default_chat_template_kwargs=model.config.default_chat_template_kwargs,
            reasoning_effort=request.reasoning_effort,
            mm_processor_kwargs=request.mm_processor_kwargs,
        )
    except FieldError as error:
        raise ApiError(400, str(error), error.param) from error


def _message(message: protocol.Message, downloads: Downloads) -> Json:
    def part(given: protocol.Part) -> Json:
        if given.kind and given.url is not None:
            return {"type": given.kind, given.kind: downloads.get(given.url, given.url)}
        return given.model_dump()

    content = (
        list(map(part, message.content)) if isinstance(message.content, list) else message.content
    )
    return message.model_dump(exclude={"content"}) | {"content": content}
