"""How each model family writes calls and reasoning, as data.

One description serves the parser, the grammar and the text that teaches a model the format. It is made of
pieces: literal text, or a slot that the model fills. A piece of whitespace is what the template writes;
the parser takes any amount of it, or none, between any two pieces.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto


class Slot(Enum):
    NAME = auto()
    NUMBERED_NAME = auto()  # functions.NAME:N, which is also the call's id
    KEY = auto()
    IS_STRING = auto()  # true or false


Pieces = tuple[str | Slot, ...]


@dataclass(frozen=True)
class Object:
    """Arguments as one literal object: JSON, unless strings sit raw between `raw_quote` markers."""

    raw_quote: str = ""


@dataclass(frozen=True)
class Keywords:
    """Arguments as in a Python call: `(a="x", n=2)`."""


@dataclass(frozen=True)
class Envelope:
    """A JSON object that holds the name, and the arguments under `key`."""

    key: str


@dataclass(frozen=True)
class Pairs:
    """One tag for each argument. Strings are raw text, and other values are JSON."""

    head: Pieces
    close: str
    after: str = "\n"
    pad: str = ""  # frames a value, once on each side


@dataclass(frozen=True)
class Format:
    """`opening`, then `head body tail` for each call with `separator` between them, then `closing`."""

    body: Object | Keywords | Envelope | Pairs
    head: Pieces = ()
    tail: tuple[str, ...] = ()
    opening: tuple[str, ...] = ()
    separator: str = ""
    closing: tuple[str, ...] = ()
    id_marker: str = ""  # may follow the name, with an id after it
    ambiguous: bool = False  # ordinary text can look like this, so only a declared name makes it a call

    @property
    def trigger(self) -> str:
        """What the first call starts with. Unless it is a marker, it counts only before any text."""
        return next(iter(literals(self.opening + self.head)), "{")

    @property
    def markers(self) -> tuple[str, ...]:
        pieces = (*self.opening, *self.head, self.id_marker, *self.tail, *self.closing)
        if isinstance(self.body, Pairs):
            pieces += (*self.body.head, self.body.close)
        elif isinstance(self.body, Object):
            pieces += (self.body.raw_quote,)
        return tuple(filter(is_marker, literals(pieces)))


@dataclass(frozen=True)
class ReasoningMarkers:
    open: str
    close: str
    anywhere: bool = False  # otherwise it opens only before the answer has begun


@dataclass(frozen=True)
class Family:
    """The forms that are read under one name. The first is written, unless the template shows another."""

    forms: tuple[Format, ...]
    reasoning: ReasoningMarkers = ReasoningMarkers("<think>", "</think>")
    channels: bool = False  # the output is a run of harmony messages
    tokens: tuple[str, ...] = ()  # markers that the forms do not hold as whole pieces


def literals(pieces: Iterable[str | Slot]) -> tuple[str, ...]:
    """The pieces that are neither slots nor whitespace."""
    return tuple(piece for piece in pieces if isinstance(piece, str) and piece.strip())


def is_marker(piece: str) -> bool:
    return len(piece) > 2 and piece[0] in "<["


def _also_unwrapped(*forms: Format) -> tuple[Format, ...]:
    """Models sometimes leave out the marker that opens a group of calls."""
    return forms + tuple(replace(form, opening=(), ambiguous=True) for form in forms)


LLAMA3 = Format(Envelope("parameters"), separator="; ", ambiguous=True)
LLAMA3_TAGGED = replace(LLAMA3, opening=("<|python_tag|>",), ambiguous=False)

PYTHONIC = Format(Keywords(), (Slot.NAME,), opening=("[",), separator=", ", closing=("]",), ambiguous=True)
PYTHONIC_TAGGED = replace(PYTHONIC, opening=("<|python_tag|>", "["), ambiguous=False)
PYTHONIC_WRAPPED = replace(
    PYTHONIC_TAGGED, opening=("<|python_start|>", "["), closing=("]", "<|python_end|>")
)

MISTRAL = Format(Object(), ("[TOOL_CALLS]", Slot.NAME, "[ARGS]"))
MISTRAL_WITH_ID = replace(MISTRAL, id_marker="[CALL_ID]")
MISTRAL_ARRAY = Format(Envelope("arguments"), opening=("[TOOL_CALLS]", "["), separator=", ", closing=("]",))

HERMES = Format(Envelope("arguments"), ("<tool_call>", "\n"), ("\n", "</tool_call>"), separator="\n")

QWEN3_CODER = Format(
    Pairs(("<parameter=", Slot.KEY, ">"), "</parameter>", pad="\n"),
    head=("<tool_call>", "\n", "<function=", Slot.NAME, ">", "\n"),
    tail=("</function>", "\n", "</tool_call>"),
    separator="\n",
)
QWEN3_CODER_UNWRAPPED = replace(QWEN3_CODER, head=QWEN3_CODER.head[2:], ambiguous=True)

DEEPSEEK_V31 = Format(
    Object(),
    opening=("<｜tool▁calls▁begin｜>",),
    head=("<｜tool▁call▁begin｜>", Slot.NAME, "<｜tool▁sep｜>"),
    tail=("<｜tool▁call▁end｜>",),
    closing=("<｜tool▁calls▁end｜>",),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    head=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>", Slot.NAME, "\n", "```json", "\n"),
    tail=("\n", "```", "<｜tool▁call▁end｜>"),
    separator="\n",
)


def _dsml(prefix: str, wrapper: str) -> Format:
    key = (f'<{prefix}parameter name="', Slot.KEY, '" string="', Slot.IS_STRING, '">')
    return Format(
        Pairs(key, f"</{prefix}parameter>"),
        opening=(f"<{prefix}{wrapper}>", "\n"),
        head=(f'<{prefix}invoke name="', Slot.NAME, '">', "\n"),
        tail=(f"</{prefix}invoke>",),
        separator="\n",
        closing=("\n", f"</{prefix}{wrapper}>"),
    )


DEEPSEEK_V32 = _dsml("｜DSML｜", "function_calls")
DEEPSEEK_V4 = _dsml("｜DSML｜", "tool_calls")
DEEPSEEK_V41 = _dsml("｜DSML｜ ", "calls")

KIMI_K2 = Format(
    Object(),
    opening=("<|tool_calls_section_begin|>",),
    head=("<|tool_call_begin|>", Slot.NUMBERED_NAME, "<|tool_call_argument_begin|>"),
    tail=("<|tool_call_end|>",),
    closing=("<|tool_calls_section_end|>",),
)

GLM45 = Format(
    Pairs(("<arg_key>", Slot.KEY, "</arg_key>", "\n", "<arg_value>"), "</arg_value>"),
    head=("<tool_call>", Slot.NAME, "\n"),
    tail=("</tool_call>",),
    separator="\n",
)
GLM47 = Format(
    Pairs(("<arg_key>", Slot.KEY, "</arg_key>", "<arg_value>"), "</arg_value>", after=""),
    head=("<tool_call>", Slot.NAME),
    tail=("</tool_call>",),
)

MINIMAX_M2 = Format(
    Pairs(('<parameter name="', Slot.KEY, '">'), "</parameter>"),
    opening=("<minimax:tool_call>", "\n"),
    head=('<invoke name="', Slot.NAME, '">', "\n"),
    tail=("</invoke>",),
    separator="\n",
    closing=("\n", "</minimax:tool_call>"),
)

# The usual header. Its parts come in any order, so harmony.py reads it.
HARMONY = Format(
    Object(),
    ("<|channel|>", "commentary to=functions.", Slot.NAME, " ", "<|constrain|>", "json", "<|message|>"),
)

GEMMA4 = Format(Object(raw_quote='<|"|>'), ("<|tool_call>", "call:", Slot.NAME), ("<tool_call|>",))

FAMILIES: Mapping[str, Family] = {
    "llama3": Family((LLAMA3, LLAMA3_TAGGED)),
    "pythonic": Family((PYTHONIC, PYTHONIC_TAGGED, PYTHONIC_WRAPPED)),
    "mistral": Family((MISTRAL, MISTRAL_ARRAY, MISTRAL_WITH_ID), ReasoningMarkers("[THINK]", "[/THINK]")),
    "hermes": Family((HERMES,)),
    "qwen3_coder": Family((QWEN3_CODER, QWEN3_CODER_UNWRAPPED, HERMES)),
    "deepseek_v3": Family(_also_unwrapped(DEEPSEEK_V3)),
    "deepseek_v31": Family(_also_unwrapped(DEEPSEEK_V31)),
    "deepseek_v32": Family(_also_unwrapped(DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_V41), tokens=("｜DSML｜",)),
    "kimi_k2": Family(_also_unwrapped(KIMI_K2)),
    "glm45": Family((GLM45, GLM47)),
    "minimax_m2": Family(_also_unwrapped(MINIMAX_M2)),
    "harmony": Family(
        (HARMONY,),
        ReasoningMarkers("<|channel|>analysis<|message|>", "<|end|>"),
        channels=True,
        tokens=("<|start|>", "<|end|>", "<|call|>", "<|return|>"),
    ),
    "gemma4": Family(
        (GEMMA4,), ReasoningMarkers("<|channel>thought", "<channel|>", anywhere=True), tokens=("<|channel>",)
    ),
}

# vLLM's names, and the form that each implies.
ALIASES: Mapping[str, tuple[str, Format]] = {
    "llama3_json": ("llama3", LLAMA3),
    "llama4_json": ("llama3", LLAMA3),
    "llama4_pythonic": ("pythonic", PYTHONIC),
    "qwen3_xml": ("qwen3_coder", QWEN3_CODER),
    "granite4": ("hermes", HERMES),
    "deepseek_v4": ("deepseek_v32", DEEPSEEK_V4),
    "deepseek_v41": ("deepseek_v32", DEEPSEEK_V41),
    "glm47": ("glm45", GLM47),
    "openai": ("harmony", HARMONY),
}

# A template writes the first form whose signs it all holds.
SIGNS: tuple[tuple[str, Format, tuple[str, ...]], ...] = (
    ("harmony", HARMONY, ("<|channel|>", "<|message|>")),
    ("gemma4", GEMMA4, ("<|tool_call>",)),
    ("kimi_k2", KIMI_K2, ("<|tool_call_begin|>",)),
    ("minimax_m2", MINIMAX_M2, ("<minimax:tool_call>",)),
    ("deepseek_v32", DEEPSEEK_V41, ("｜DSML｜", " calls>")),
    ("deepseek_v32", DEEPSEEK_V32, ("｜DSML｜", "function_calls")),
    ("deepseek_v32", DEEPSEEK_V4, ("｜DSML｜",)),
    ("deepseek_v3", DEEPSEEK_V3, ("<｜tool▁call▁begin｜>", "```json")),
    ("deepseek_v31", DEEPSEEK_V31, ("<｜tool▁call▁begin｜>",)),
    ("mistral", MISTRAL_WITH_ID, ("[TOOL_CALLS]", "[CALL_ID]")),
    ("mistral", MISTRAL, ("[TOOL_CALLS]", "[ARGS]")),
    ("mistral", MISTRAL_ARRAY, ("[TOOL_CALLS]",)),
    ("glm45", GLM47, ("</arg_key><arg_value>",)),
    ("glm45", GLM45, ("<arg_key>",)),
    ("qwen3_coder", QWEN3_CODER, ("<function=", "<parameter=")),
    ("hermes", HERMES, ("<tool_call>",)),
    ("pythonic", PYTHONIC, ("<|python_start|>",)),
    ("pythonic", PYTHONIC, ("[func_name1(",)),
    ("llama3", LLAMA3, ("ipython", '"parameters"')),
)
