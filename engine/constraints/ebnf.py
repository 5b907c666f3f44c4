"""Reading EBNF as xgrammar does. llguidance's own converter ends a rule at a line break and misreads
several escapes, so it refuses grammars that work on TensorRT-LLM."""

from __future__ import annotations

import re
from dataclasses import dataclass

from engine.constraints.lark import Lark, Lexeme, Part, Rule
from engine.errors import RequestRejected

MAX_DEPTH = 150  # groups and rules inside one another
MAX_REPEAT = 100_000

_TOKEN = r"""(?x) (?P<space> \s+ | \#[^\n]* )
    | (?P<name> [A-Za-z_][\w.-]* ) | (?P<literal> "(?:\\.|[^"\\\n])*" ) | (?P<set> \[(?:\\.|[^\]\\\n])*\] )
    | (?P<times> [*+?] | \{\s*\d{1,9}\s*(?:,\s*(?:\d{1,9}\s*)?)?\} ) | (?P<sign> ::= | \(= | [()|] )"""
_CHARACTER = r"(?s)\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CONTROLS = {
    "a": "\a",
    "b": "\b",
    "e": "\x1b",
    "f": "\f",
    "n": "\n",
    "r": "\r",
    "t": "\t",
    "v": "\v",
    "0": "\0",
}


@dataclass(frozen=True, slots=True)
class _Token:
    kind: str  # a sign is its own kind
    text: str
    line: int

    def error(self, problem: str) -> RequestRejected:
        return RequestRejected(f"The grammar is not valid EBNF: {problem} on line {self.line}.")


def read_ebnf(source: str, lark: Lark) -> Part:
    return _Reader(_split_rules(_tokenize(source)), lark).read()


def _tokenize(source: str) -> list[_Token]:
    scan, tokens, position, line = re.compile(_TOKEN).match, [], 0, 1
    while position < len(source):
        match = scan(source, position)
        if match is None:
            raise _Token("", "", line).error(f"cannot read {source[position : position + 20]!r}")
        if match.lastgroup != "space":
            tokens.append(_Token(match[0] if match["sign"] else str(match.lastgroup), match[0], line))
        position, line = match.end(), line + match[0].count("\n")
    return tokens


def _split_rules(tokens: list[_Token]) -> dict[str, list[_Token]]:
    """Each rule's tokens as a stack: the first on top, and an end mark at the bottom."""
    starts = [i for i in range(len(tokens) - 1) if (tokens[i].kind, tokens[i + 1].kind) == ("name", "::=")]
    if tokens and starts[:1] != [0]:
        raise tokens[0].error("expected 'name ::='")
    rules: dict[str, list[_Token]] = {}
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
        name = tokens[start]
        if name.text in rules:
            raise name.error(f"the rule {name.text[:40]!r} is defined again")
        rules[name.text] = [_Token("end", "", tokens[end - 1].line), *reversed(tokens[start + 2 : end])]
    if "root" not in rules:
        raise RequestRejected("The grammar has no rule named 'root'.")
    return rules


class _Reader:
    def __init__(self, rules: dict[str, list[_Token]], lark: Lark) -> None:
        self._rules = rules
        self._lark = lark
        self._parts: dict[str, Part] = {}

    def read(self) -> Part:
        for name in self._rules:  # unused ones too, whose mistakes xgrammar would report
            self._rule(name, 0)
        return self._parts["root"]

    def _rule(self, name: str, depth: int) -> Part:
        if name not in self._parts:
            tokens = self._rules[name]
            rule: Rule = self._lark.reserve()
            self._parts[name] = rule  # what a recursive use finds
            body = self._choice(tokens, depth + 1)
            if tokens[-1].kind == "(=":  # a lookahead, which only speeds xgrammar up
                del tokens[1:]
            self._expect(tokens, "end")
            self._lark.define(rule, body)
            if isinstance(body, Lexeme):
                self._parts[name] = body
        return self._parts[name]

    def _choice(self, tokens: list[_Token], depth: int) -> Part:
        if depth > MAX_DEPTH:
            raise RequestRejected(f"The grammar nests more than {MAX_DEPTH} levels deep.")
        options: list[list[Part]] = [[]]
        while tokens[-1].kind in ("name", "literal", "set", "(", "|", "times"):
            token = tokens.pop()
            if token.kind == "|":
                options.append([])
            elif token.kind != "times":
                options[-1].append(self._atom(token, tokens, depth))
            elif options[-1]:
                options[-1][-1] = self._lark.repeat(options[-1][-1], *_bounds(token))
            else:
                raise token.error(f"nothing to repeat before {token.text!r}")
        return self._lark.choice([self._lark.chain(option) for option in options])

    def _atom(self, token: _Token, tokens: list[_Token], depth: int) -> Part:
        if token.kind == "literal":
            pieces = re.findall(_CHARACTER, token.text[1:-1])
            return self._lark.literal("".join(_unescape(piece, token) for piece in pieces))
        if token.kind == "set":
            return self._lark.regex(_character_class(token))
        if token.kind == "(":
            group = self._choice(tokens, depth + 1)
            self._expect(tokens, ")")
            return group
        if token.text not in self._rules:
            raise token.error(f"the rule {token.text[:40]!r} is not defined")
        return self._rule(token.text, depth)

    def _expect(self, tokens: list[_Token], kind: str) -> None:
        token = tokens.pop()
        if token.kind != kind:
            raise token.error("a missing ')'" if token.kind == "end" else f"unexpected {token.text[:40]!r}")


def _bounds(token: _Token) -> tuple[int, int | None]:
    if token.text in ("*", "+", "?"):
        return int(token.text == "+"), 1 if token.text == "?" else None
    numbers = [number.strip() for number in token.text[1:-1].split(",")]
    least, most = int(numbers[0]), int(numbers[-1]) if numbers[-1] else None
    if not least <= (least if most is None else most) <= MAX_REPEAT:
        raise token.error(f"repeat counts must be in order and at most {MAX_REPEAT}")
    return least, most


def _unescape(piece: str, token: _Token) -> str:
    if len(piece) > 2 and (code := int(piece[2:], 16)) <= 0x10FFFF:
        return chr(code)
    if len(piece) == 1 or (len(piece) == 2 and not piece[1].isalnum()):
        return piece[-1]
    if piece[1] not in _CONTROLS:
        raise token.error(f"the escape {piece} is unknown")
    return _CONTROLS[piece[1]]


def _character_class(token: _Token) -> str:
    negated = token.text.startswith("[^")
    pieces = re.findall(_CHARACTER, token.text[1 + negated : -1])
    if not pieces:
        return "(?s:.)" if negated else r"[^\x00-\x{10FFFF}]"
    written = (
        "-" if piece == "-" and 0 < i < len(pieces) - 1 else f"\\x{{{ord(_unescape(piece, token)):x}}}"
        for i, piece in enumerate(pieces)
    )
    return "[" + "^" * negated + "".join(written) + "]"
