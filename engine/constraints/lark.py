"""Writing a grammar in llguidance's Lark dialect.

llguidance lexes greedily and never backs up, so two adjacent lexemes such as /[0-9]+/ and "0" can lose
strings that their concatenation allows. Within one lexeme matching is exact, and also fastest. The builder
therefore fuses all adjacent regular parts into one lexeme, across alternatives too, and breaks only around
what is not regular: a JSON value, a recursive rule, or a loop over those.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from engine.constraints.regex import rust_regex
from engine.errors import RequestRejected

MAX_DEFINITIONS = 50_000
MAX_LEXEME_DEPTH = 400  # llguidance recurses on the native stack, where an overflow ends the process
MAX_LEXEME_SIZE = 2_000_000  # characters, with every name written out
MAX_PATHS = 8  # past this many ways into a part, lexemes break before it so that the grammar stays linear


@dataclass(frozen=True, slots=True)
class Lexeme:
    text: str
    size: int = 1
    depth: int = 0


@dataclass(frozen=True, slots=True)
class Rule:
    name: str


@dataclass(frozen=True, slots=True)
class Chain:
    parts: tuple[Part, ...]


@dataclass(frozen=True, slots=True)
class Choice:
    parts: tuple[Part, ...]


Part = Lexeme | Rule | Chain | Choice
# The ways to reach a point: the rule for what came before (or ""), and the lexeme that is still growing.
Paths = dict[str, Lexeme]

EMPTY = Lexeme('""')
ANY_TEXT = Lexeme("/(?s:.*)/")


class Lark:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._reserved = 0
        self.literals: list[str] = []  # every fixed string, which is where markers are found

    def literal(self, text: str) -> Lexeme:
        self.literals.append(text)
        return Lexeme(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f"), len(text))

    def regex(self, pattern: str) -> Lexeme:
        return Lexeme(f"/{regex_to_lark(rust_regex(pattern), 'dws')}/", len(pattern)) if pattern else EMPTY

    def text_without(self, excluded: Iterable[str]) -> Lexeme:
        options = [self.literal(text) for text in excluded if text]
        if not options:
            return ANY_TEXT
        anything, banned = ANY_TEXT.text, self._either(options)
        return self._lexeme(f"{anything} & ~({anything} {banned.text} {anything})", [banned])

    def json(self, schema: dict[str, Any]) -> Rule:
        return self._rule(f"%json {json.dumps(schema, ensure_ascii=False, allow_nan=False)}")

    def chain(self, parts: Sequence[Part]) -> Part:
        lexemes = [part for part in parts if isinstance(part, Lexeme)]
        return self._fuse(lexemes) if len(lexemes) == len(parts) else Chain(tuple(parts))

    def choice(self, parts: Sequence[Part]) -> Part:
        lexemes = [part for part in parts if isinstance(part, Lexeme)]
        return self._either(lexemes) if len(lexemes) == len(parts) else Choice(tuple(parts))

    def repeat(self, part: Part, least: int = 0, most: int | None = None) -> Part:
        if most == 0:
            return EMPTY
        if (least, most) == (0, 1):
            return self.choice([part, EMPTY])
        times = "*" if (least, most) == (0, None) else f"{{{least},{most or ''}}}"
        if isinstance(part, Lexeme):
            return self._lexeme(f"({part.text}){times}", [part])
        return self._rule(self._close(self._extend({"": EMPTY}, part)).name + times)

    def reserve(self) -> Rule:
        """A rule that can be used before `define` gives its body."""
        self._reserved += 1
        return Rule(f"named{self._reserved}")

    def define(self, rule: Rule, part: Part) -> None:
        self._lines.append(f"{rule.name}: {self._close(self._extend({'': EMPTY}, part)).name}")

    def finish(self, start: Part) -> str:
        self.define(Rule("start"), start)
        return "\n".join(self._lines) + "\n"

    def _extend(self, paths: Paths, part: Part) -> Paths:
        if isinstance(part, Lexeme):
            return {before: self._fuse([growing, part]) for before, growing in paths.items()}
        if isinstance(part, Rule):
            return {self._rule(f"{self._close(paths).name} {part.name}").name: EMPTY}
        if isinstance(part, Chain):
            for link in part.parts:
                paths = self._extend(paths, link)
            return paths
        if len(paths) > MAX_PATHS:
            paths = {self._close(paths).name: EMPTY}
        merged: dict[str, list[Lexeme]] = {}
        for option in part.parts:
            for before, growing in self._extend(paths, option).items():
                merged.setdefault(before, []).append(growing)
        return {before: self._either(options) for before, options in merged.items()}

    def _close(self, paths: Paths) -> Rule:
        ways = (
            before if before and last == EMPTY else f"{before} {last.text}" for before, last in paths.items()
        )
        return self._rule(" | ".join(ways))

    def _fuse(self, parts: Sequence[Lexeme]) -> Lexeme:
        parts = [part for part in parts if part.text != EMPTY.text] or [EMPTY]
        return parts[0] if len(parts) == 1 else self._lexeme(" ".join(part.text for part in parts), parts)

    def _either(self, parts: Sequence[Lexeme]) -> Lexeme:
        return parts[0] if len(parts) == 1 else self._lexeme(" | ".join(part.text for part in parts), parts)

    def _lexeme(self, body: str, parts: Sequence[Lexeme]) -> Lexeme:
        size, depth = 1 + sum(part.size for part in parts), 1 + max(part.depth for part in parts)
        if size > MAX_LEXEME_SIZE or depth > MAX_LEXEME_DEPTH:
            raise RequestRejected("The grammar is too complex.")
        return Lexeme(self._name("T", body), size, depth)

    def _rule(self, body: str) -> Rule:
        return Rule(self._name("r", body))

    def _name(self, prefix: str, body: str) -> str:
        key = prefix + body
        if key not in self._names:
            if len(self._names) >= MAX_DEFINITIONS:
                raise RequestRejected("The grammar is too complex.")
            self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]
