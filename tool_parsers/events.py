"""What a parser finds in a model's output. What has been emitted is final.

Text and reasoning say where they came from: `start` and `end` count the characters that the parser was fed.
That range can differ in length from the text, because whitespace around markers is dropped.
"""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Text:
    text: str
    start: int = field(default=0, compare=False)
    end: int = field(default=0, compare=False)


@dataclass(slots=True)
class Reasoning:
    text: str
    start: int = field(default=0, compare=False)
    end: int = field(default=0, compare=False)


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
