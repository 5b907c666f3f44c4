"""Joining a chat stream as a client would, to compare it with a plain reply."""

import copy

from tests.support.server import sse_data


def collect_chat(server, content="hi", **fields):
    """Stream a chat request, and give what arrived in the shape of a plain reply."""
    response = server.chat(content, **fields, stream=True, stream_options={"include_usage": True})
    assert response.status_code == 200, response.text
    *chunks, last, done = sse_data(response.text)
    assert done == "[DONE]"
    choices = {}
    for chunk in chunks:
        [piece] = chunk["choices"]
        logprobs = {"content": [], "refusal": None} if fields.get("logprobs") else None
        blank = {
            "index": piece["index"],
            "message": {"refusal": None},
            "logprobs": logprobs,
            "finish_reason": None,
        }
        choice = choices.setdefault(piece["index"], blank)
        assert choice["finish_reason"] is None, "a chunk came after the choice's last"
        choice["finish_reason"] = piece["finish_reason"]
        _add_delta(choice["message"], piece["delta"])
        if piece["logprobs"]:
            choice["logprobs"]["content"] += piece["logprobs"]["content"]
    for choice in choices.values():
        if choice["message"].keys() & {"tool_calls", "function_call"}:
            choice["message"]["content"] = choice["message"]["content"] or None
    return {"choices": [choices[index] for index in sorted(choices)], "usage": last["usage"]}


def _add_delta(message, delta):
    for key, value in delta.items():
        if key == "tool_calls":
            for call in value:
                calls, index = message.setdefault(key, []), call.pop("index")
                if index == len(calls):
                    assert call["id"] and call["type"] == "function" and call["function"]["name"]
                    calls.append(call)
                else:
                    assert call.keys() == {"function"} and call["function"].keys() == {"arguments"}
                    calls[index]["function"]["arguments"] += call["function"]["arguments"]
        elif key == "function_call":
            _add_delta(message.setdefault(key, {}), value)
        else:
            message[key] = message.get(key, "") + value


def comparable(reply):
    """A reply's choices and usage, without the ids that are new each time."""
    choices = copy.deepcopy(reply["choices"])
    for choice in choices:
        for call in choice["message"].get("tool_calls", ()):
            del call["id"]
    return choices, reply["usage"]
