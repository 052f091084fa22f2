"""Checks a stream of the Responses API against the SDK's types and the rules of its order."""

import pydantic
from openai.types.responses import ResponseStreamEvent

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
# For each type of item: the name of its text's events, and that text's key in the last of them.
_TEXT_EVENTS = dict(
    reasoning=("reasoning_text", "text"),
    message=("output_text", "text"),
    function_call=("function_call_arguments", "arguments"),
    custom_tool_call=("custom_tool_call_input", "input"),
)


def text_of(item):
    """Returns an output item's text, arguments or input."""
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item["input"] if "input" in item else item["arguments"]


def outline(response):
    """Returns the type and the text of each output item."""
    return [(item["type"], text_of(item)) for item in response["output"]]


def check_stream(events):
    """Asserts that the events are valid and add up to the last one's response, and returns that."""
    for event in events:
        _EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *item_events, last = events
    response = last["response"]
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert created["response"]["status"] == "in_progress"
    assert (created["response"]["id"], created["response"]["output"]) == (response["id"], [])
    assert last["type"] == f"response.{response['status']}"

    indices = [event["output_index"] for event in item_events]
    assert indices == sorted(indices)
    assert set(indices) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        _check_item(item, [event for event in item_events if event["output_index"] == index])
    return response


def _check_item(item, events):
    added = events[0]["item"]
    assert (added["id"], added.get("call_id")) == (item["id"], item.get("call_id"))
    assert (added["status"], bool(text_of(added))) == ("in_progress", False)
    assert {event.get("item_id", item["id"]) for event in events} == {item["id"]}

    opening = ["output_item.added"]
    closing = ["output_item.done"]
    if "content" in item:
        opening.append("content_part.added")
        closing.insert(0, "content_part.done")
    deltas = [event for event in events if "delta" in event]
    if item["type"] in _TEXT_EVENTS:
        name, key = _TEXT_EVENTS[item["type"]]
        opening += [f"{name}.delta"] * len(deltas)
        closing.insert(0, f"{name}.done")
        assert "".join(event["delta"] for event in deltas) == text_of(item)
        assert all(event[key] == text_of(item) for event in events if key in event)
    if item["type"] == "message":
        logprobs = [entry for event in deltas for entry in event["logprobs"]]
        assert logprobs == item["content"][0]["logprobs"]

    names = [event["type"].removeprefix("response.") for event in events]
    if names == opening:
        assert item["status"] == "incomplete"
    else:
        assert names == opening + closing
        assert events[-1]["item"] == item
