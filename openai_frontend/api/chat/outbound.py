"""From a generation's updates to a chat completion, or to its chunks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orjson import dumps

from openai_frontend.api.common.output import ChunkWriter, envelope, logprob_entry, usage_body
from openai_frontend.api.common.schema import StreamOptions
from openai_frontend.generation.events import (
    Answer,
    Arguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Reasoning,
    ScoredToken,
    Text,
    Update,
)
from openai_frontend.generation.generation import Generation

PLACEHOLDER = "\0"  # marks where the text goes in a chunk that is encoded ahead of time


@dataclass(frozen=True, slots=True)
class ChatStyle:
    reasoning_field: str
    functions: bool  # the request used the older `functions`, so a call is a `function_call`

    def finish_reason(self, finish: Finish) -> str:
        return "function_call" if self.functions and finish.reason == "tool_calls" else finish.reason


def chat_completion(generation: Generation, answers: list[Answer], style: ChatStyle) -> dict[str, Any]:
    scored = generation.plan.job.options.logprobs is not None
    return {
        **envelope("chatcmpl", "chat.completion", generation.plan.job.model),
        "choices": [
            {
                "index": index,
                "message": _message(answer, style),
                "logprobs": _logprobs(generation, answer.logprobs) if scored else None,
                "finish_reason": style.finish_reason(answer.finish),
            }
            for index, answer in enumerate(answers)
        ],
        "usage": usage_body(generation.usage),
    }


def _message(answer: Answer, style: ChatStyle) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in answer.calls
    ]
    message: dict[str, Any] = {
        "role": "assistant",
        "content": answer.text or (None if calls else ""),
        "refusal": None,
    }
    if reasoning := answer.reasoning:
        message[style.reasoning_field] = reasoning
    if calls and style.functions:
        message["function_call"] = calls[0]["function"]
    elif calls:
        message["tool_calls"] = calls
    return message


def _logprobs(generation: Generation, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
    tokenizer = generation.plan.model.tokenizer
    return {"content": [logprob_entry(token, tokenizer) for token in tokens], "refusal": None}


class ChatWriter(ChunkWriter):
    def __init__(self, generation: Generation, style: ChatStyle, options: StreamOptions | None) -> None:
        super().__init__(
            generation, envelope("chatcmpl", "chat.completion.chunk", generation.plan.job.model), options
        )
        self._style = style
        self._unfinished = dict.fromkeys(range(len(generation.plan.requests)))
        # For each choice: the kind of event that it is writing, and the bytes around that event's text.
        self._runs: list[tuple[type, bytes, bytes]] = [(type(None), b"", b"")] * len(self._unfinished)

    def start(self) -> bytes:
        return b"".join(
            self._delta(index, {"role": "assistant", "content": ""}) for index in self._unfinished
        )

    def write(self, update: Update) -> bytes:
        frames = b""
        index = update.choice
        if update.logprobs or self.running_usage:
            deltas = [delta for event in update.events if (delta := self._delta_of(event))]
            for delta in deltas or [{}] * bool(update.logprobs):
                frames += self._delta(index, delta, () if frames else update.logprobs)
        else:
            for event in update.events:
                kind, before, after = self._runs[index]
                if type(event) is kind:
                    frames += before + dumps(event.text) + after  # type: ignore[union-attr]
                else:
                    frames += self._begin_run(index, event)
        if update.finish:
            del self._unfinished[index]
            frames += self._delta(index, {}, finish=self._style.finish_reason(update.finish))
        return frames

    def heartbeat(self) -> bytes:
        return self._delta(next(iter(self._unfinished)), {})

    def _begin_run(self, index: int, event: Event) -> bytes:
        if isinstance(event, CallStart | CallEnd):
            self._runs[index] = (type(None), b"", b"")  # The next arguments belong to another call.
        else:
            blank = (
                Arguments(event.index, PLACEHOLDER)
                if isinstance(event, Arguments)
                else type(event)(PLACEHOLDER)
            )
            before, _, after = self._delta(index, self._delta_of(blank)).rpartition(dumps(PLACEHOLDER))
            self._runs[index] = (type(event), before, after)
        delta = self._delta_of(event)
        return self._delta(index, delta) if delta else b""

    def _delta_of(self, event: Event) -> dict[str, Any]:
        match event:
            case Text(text):
                return {"content": text}
            case Reasoning(text):
                return {self._style.reasoning_field: text}
            case CallStart(index, name, call_id):
                call = {"index": index, "id": call_id, "type": "function"}
                function = {"name": name, "arguments": ""}
            case Arguments(index, text):
                call, function = {"index": index}, {"arguments": text}
            case CallEnd():
                return {}
        return (
            {"function_call": function}
            if self._style.functions
            else {"tool_calls": [{**call, "function": function}]}
        )

    def _delta(
        self, index: int, delta: dict[str, Any], scores: Sequence[ScoredToken] = (), finish: str | None = None
    ) -> bytes:
        logprobs = _logprobs(self.generation, scores) if scores else None
        return self.chunk({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish})
