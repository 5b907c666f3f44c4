"""Sets of strings as expressions: bounding their length, leaving out keys, and spelling them in JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from functools import cache
from math import inf

from engine.constraints.expressions import (
    ANY_CHARACTER,
    EMPTY,
    NOTHING,
    Alternation,
    Characters,
    Concatenation,
    Expression,
    Range,
    Repetition,
    Text,
    characters,
    complement,
    either,
    ranges_of,
    repeat,
    sequence,
)
from engine.constraints.old_llguidance import needs_escape
from engine.constraints.regex import read_regex

# Each distinct prefix of a listed key is a state, for which xgrammar goes through the whole vocabulary.
MAX_KEY_PREFIXES = 64
# Each counted character is such a state too. A longer run is left to xgrammar's own counting, which is quick
# only for a single character class, so that run has no escapes.
MAX_COUNTED_WITH_ESCAPES = 256
# Spelling a part of a pattern copies all that follows it. A longer tail gets a rule, which keeps this linear.
MAX_INLINE_PARTS = 32

ANY_STRING = repeat(ANY_CHARACTER)

_ESCAPED_RANGES = [(0, 0x1F), *ranges_of('"\\')]  # what JSON does not allow in a string as it is
# Every escape of one character, without its backslash. A surrogate is allowed only as half of a pair.
_ANY_ESCAPE = read_regex(
    r'["\\/bfnrt]|u(([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)


def with_length(strings: Expression, least: int, most: float) -> Expression | None:
    """Exactly those of the strings that have such a length. None if more than one part varies in length."""
    if strings == NOTHING:
        return NOTHING
    shortest, longest = _lengths(strings)
    if least <= shortest and longest <= most:
        return strings
    if longest < least or most < shortest:
        return NOTHING
    if isinstance(strings, Alternation):
        options = [with_length(option, least, most) for option in strings.parts]
        return None if None in options else either(*filter(None, options))
    if isinstance(strings, Concatenation):
        return _concatenation_with_length(list(strings.parts), least, most)
    if isinstance(strings, Repetition):
        return _repetition_with_length(strings, least, min(most, longest))
    return None


def _concatenation_with_length(parts: list[Expression], least: int, most: float) -> Expression | None:
    lengths = [_lengths(part) for part in parts]
    varying = [i for i, (shortest, longest) in enumerate(lengths) if shortest != longest]
    if len(varying) != 1:
        return None
    at = varying[0]
    fixed = sum(shortest for shortest, _ in lengths) - lengths[at][0]
    bounded = with_length(parts[at], least - fixed, most - fixed)
    if bounded is None:
        return None
    return sequence(*parts[:at], bounded, *parts[at + 1 :])


def _repetition_with_length(strings: Repetition, least: int, most: float) -> Expression | None:
    if (strings.least, strings.most) == (0, 1):
        return with_length(either(EMPTY, strings.part), least, most)
    width, longest = _lengths(strings.part)
    if width != longest:
        return None
    fewest = max(strings.least, (least + width - 1) // width)
    if most == inf:
        return repeat(strings.part, fewest)
    return repeat(strings.part, fewest, int(most) // width)


def _lengths(strings: Expression) -> tuple[int, float]:
    """Of the shortest string and the longest."""
    if isinstance(strings, Text):
        return len(strings.value), len(strings.value)
    if isinstance(strings, Repetition):
        shortest, longest = _lengths(strings.part)
        if longest == 0:
            return 0, 0
        return shortest * strings.least, longest * (strings.most or inf)
    if isinstance(strings, Concatenation | Alternation):
        shortests, longests = zip(*map(_lengths, strings.parts), strict=True)
        if isinstance(strings, Concatenation):
            return sum(shortests), sum(longests)
        return min(shortests), max(longests)
    return 1, 1


def other_keys(listed: Collection[str]) -> Expression:
    """Strings that are not listed. With many or long keys, they must differ within the first characters."""
    if not listed:
        return ANY_STRING
    depth = 1
    prefixes = 1
    while depth <= max(map(len, listed)):
        prefixes += len({key[:depth] for key in listed if len(key) >= depth})
        if prefixes > MAX_KEY_PREFIXES:
            break
        depth += 1
    return _differing(listed, depth)


def _differing(keys: Collection[str], depth: int) -> Expression:
    if depth == 0:
        return NOTHING
    rests: dict[str, list[str]] = {}
    for key in keys:
        if key:
            rests.setdefault(key[0], []).append(key[1:])
    options = [sequence(characters(complement(ranges_of(rests))), ANY_STRING)]
    for first, rest in rests.items():
        if not needs_escape(first):  # Old llguidance would misread what follows such a character.
            options.append(sequence(first, _differing(rest, depth - 1)))
    if "" not in keys:
        options.append(EMPTY)
    return either(*options)


class JsonSpeller:
    """Spells a set of strings in JSON, in a form for which xgrammar computes masks quickly.

    xgrammar decides ahead of time about a token that ends inside the current rule, but at every step about
    one that runs past the rule's end. A rule for one character would put the whole vocabulary in the second
    group. So each part is written together with `rest`, which is all that follows it up to the closing quote.
    """

    def __init__(self, as_rule: Callable[[Expression], Expression]) -> None:
        self._as_rule = as_rule  # gives an expression a rule of its own, and returns the reference
        # The keys of an open object ask for the same few of these hundreds of times.
        self._run = cache(self._make_run)
        self._escape = cache(self._make_escape)

    def quoted(self, strings: Expression) -> Expression:
        return sequence('"', self._spell(strings, Text('"')))

    def _spell(self, strings: Expression, rest: Expression) -> Expression:
        if isinstance(strings, Text):
            return sequence(_spelled(strings.value), rest)
        if isinstance(strings, Concatenation):
            for part in reversed(strings.parts):
                rest = self._spell(part, rest)
                if isinstance(rest, Concatenation) and len(rest.parts) > MAX_INLINE_PARTS:
                    rest = self._as_rule(rest)
            return rest
        if isinstance(strings, Alternation):
            rest = self._as_rule(rest)
            return either(*(self._spell(option, rest) for option in strings.parts))
        if isinstance(strings, Characters):
            return self._run(strings, 1, 1, rest)
        if not isinstance(strings, Repetition):
            raise TypeError(f"A string cannot refer to the rule {strings.name}.")
        if isinstance(strings.part, Characters):
            return self._run(strings.part, strings.least, strings.most, rest)
        once = self._spell(strings.part, EMPTY)
        return sequence(repeat(once, strings.least, strings.most), rest)

    def _make_run(self, allowed: Characters, least: int, most: int | None, rest: Expression) -> Expression:
        """From `least` to `most` of the characters."""
        excluded = complement(allowed.ranges)
        plain = characters(complement([*excluded, *_ESCAPED_RANGES]))
        if allowed == ANY_CHARACTER:
            escape = sequence("\\", self._as_rule(_ANY_ESCAPE))
        else:
            escape = self._escape(tuple(complement([*excluded, *complement(_ESCAPED_RANGES)])))
        if plain == NOTHING:
            return sequence(repeat(escape, least, most), rest)
        counted = least if most is None else most
        if escape == NOTHING or counted > MAX_COUNTED_WITH_ESCAPES:
            return sequence(repeat(plain, least, most), rest)

        if most is None:
            stretch = repeat(plain)
            rest = sequence(stretch, repeat(sequence(escape, stretch)), rest)
        end = self._as_rule(rest)
        remaining = end
        for position in reversed(range(counted)):
            options = [sequence(plain, remaining), sequence(escape, remaining)]
            if position >= least:
                options.append(end)
            remaining = self._as_rule(either(*options))
        return remaining

    def _make_escape(self, ranges: tuple[Range, ...]) -> Expression:
        """The usual escape sequence of any one of these characters."""
        codes = [code for first, last in ranges for code in range(first, last + 1)]
        escapes = [_spelled(chr(code)).removeprefix("\\") for code in codes]
        return sequence("\\", self._as_rule(either(*escapes)))


def _spelled(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
