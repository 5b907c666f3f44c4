"""What a parser finds in a model's output. What has been emitted is final."""

from dataclasses import dataclass


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int  # counts this output's calls from 0
    name: str
    id: str | None = None  # when the model wrote one


@dataclass(slots=True)
class Arguments:
    """More of the open call's arguments. Joined, the pieces of a call are one JSON object."""

    index: int
    text: str


@dataclass(slots=True)
class CallEnd:
    index: int


Event = Text | Reasoning | CallStart | Arguments | CallEnd
