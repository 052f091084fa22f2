"""Hands a request's messages, tools and template variables to the prompt builder."""

from turnout.prompts.builder import PromptBuilder
from turnout.prompts.errors import FieldError
from turnout.prompts.harmony import HarmonyRenderer
from turnout.prompts.prompt import Prompt
from turnout.prompts.template import ChatTemplate
from turnout.server.openai import protocol
from turnout.server.openai.message_types import ChatMessage, ContentPart
from turnout.server.preprocessor import Downloads, MediaUrls
from turnout.server.schema import Json
from turnout.server.served_model import ServedModel
from turnout.server.unknown_fields import ignored_fields

# To transformers these keys of `chat_template_kwargs` are options, which change any prompt.
_RENDERING_OPTIONS = (
    "chat_template",
    "continue_final_message",
    "padding",
    "truncation",
    "max_length",
    "tokenizer_kwargs",
)


def media_urls(request: protocol.ConversationRequest) -> MediaUrls:
    """Returns the URL of each of the conversation's media parts, by kind."""
    urls: dict[str, list[str | None]] = {}
    for message in request.messages:
        if not isinstance(message.content, list):
            continue
        for part in message.content:
            if part.media_kind:
                urls.setdefault(part.media_kind, []).append(part.url)
    return urls


def chat_prompt(
    model: ServedModel,
    builder: PromptBuilder,
    request: protocol.ConversationRequest,
    downloads: Downloads,
) -> Prompt:
    """Returns the prompt that the chat template makes of the conversation."""
    template = model.chat_template(request.tools)
    tool_choice = request.tool_choice.mode if request.tool_choice else "auto"
    tools = [
        {"type": tool.type, "function": tool.function.model_dump(exclude_unset=True)}
        for tool in request.tools
    ]
    hides_unusable_tools = model.config.exclude_tools_when_tool_choice_none
    if tool_choice == "none" and (hides_unusable_tools or not template.reads("tools")):
        tools = []  # listing them would invite the calls that the request forbids
    add_generation_prompt = request.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not request.continue_final_message
    return builder.chat(
        [_message_dict(message, downloads) for message in request.messages],
        chat_template=model.config.chat_template,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tools=tools,
        describe_tools=tool_choice != "auto",
        chat_template_kwargs=_template_variables(template, request),
        default_chat_template_kwargs=model.config.default_chat_template_kwargs,
        reasoning_effort=request.reasoning_effort,
        mm_processor_kwargs=request.mm_processor_kwargs,
        add_special_tokens=request.add_special_tokens,
    )


def _template_variables(
    template: ChatTemplate | HarmonyRenderer, request: protocol.ConversationRequest
) -> Json:
    """Returns `chat_template_kwargs` with the documents, and logs the keys that are not read."""
    variables = dict(request.chat_template_kwargs)
    if request.documents:
        variables["documents"] = request.documents
    for name, value in variables.items():
        if value is None or template.reads(name):
            continue
        if name == "documents" and value:
            raise FieldError.at(name, "this model's chat template does not show documents to it")
        if name in _RENDERING_OPTIONS:
            raise FieldError.at("chat_template_kwargs", f"{name} is not a template's variable")
        ignored_fields.add(name, "chat_template_kwargs")
    return variables


def _message_dict(message: ChatMessage, downloads: Downloads) -> Json:
    fields = message.model_dump(exclude={"content"})
    if isinstance(message.content, list):
        fields["content"] = [_part_dict(part, downloads) for part in message.content]
    else:
        fields["content"] = message.content
    return fields


def _part_dict(part: ContentPart, downloads: Downloads) -> Json:
    """Returns a part as `LLM.chat` takes it, with a downloaded file in place of its URL."""
    if part.media_kind is None or part.url is None:
        return part.model_dump()
    fields = {"type": part.media_kind, part.media_kind: downloads.get(part.url, part.url)}
    if part.image_url:
        fields["detail"] = part.image_url.detail
    return fields
