"""Gives an entry the type that its setting declares, or says what is wrong with it."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, is_dataclass
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from openai_frontend.settings.catalog import Definition, definitions
from openai_frontend.settings.entry import Entry, suggestion

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_SIZE = re.compile(r"(\d{1,30}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def convert(entry: Entry, setting: Definition) -> Any:
    if entry.value is None and setting.default is not MISSING and not setting.is_secret:
        return None if NoneType in get_args(setting.hint) else setting.default
    return _convert(entry, setting.hint, setting)


def by_setting(
    entries: Mapping[str, Entry], known: Mapping[str, Definition], also: Iterable[str] = ()
) -> dict[str, Entry]:
    """The same entries under their settings' own names, whichever spelling or alias was written."""
    names = {name: name for name in (*known, *also)}
    names |= {key_name(alias): name for name, setting in known.items() for alias in setting.aliases}
    found: dict[str, Entry] = {}
    for key, entry in entries.items():
        name = names.get(key_name(key))
        if name is None:
            raise entry.mistake("is not a known key here." + suggestion(key_name(key), names))
        if name in found:
            raise entry.mistake(f"is given twice; the first is at {found[name].where}.")
        found[name] = entry
    return found


def key_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def build(record: type, entries: Mapping[str, Entry], owner: Entry, **ready: Any) -> Any:
    """An instance of a settings dataclass from those entries that are its own."""
    values = dict(ready)
    for name, setting in definitions(record).items():
        if name in ready:
            continue
        if name in entries:
            values[name] = convert(entries[name], setting)
        elif setting.default is MISSING:
            raise owner.mistake(f"needs `{name}`.")
    return record(**values)


def without_none(hint: Any) -> Any:
    if get_origin(hint) in (Union, UnionType):
        return next(member for member in get_args(hint) if member is not NoneType)
    return hint


def _convert(entry: Entry, hint: Any, setting: Definition) -> Any:
    hint = without_none(hint)
    origin = get_origin(hint)
    if hint is Any:
        return entry.plain()
    if origin is tuple:
        member = get_args(hint)[0]
        items = _items(entry, at_commas=not setting.is_secret and not is_dataclass(member))
        return tuple(_convert(item, member, setting) for item in items)
    if origin is dict:
        return {key: _convert(item, get_args(hint)[1], setting) for key, item in pairs(entry).items()}
    if isinstance(hint, type) and is_dataclass(hint):
        return _record(entry, hint)
    if origin is Literal:
        return _choice(entry, get_args(hint))
    if hint is bool:
        return _boolean(entry)
    if hint in (int, float):
        return _number(entry, hint, setting)
    return _string(entry, setting)


def _json(entry: Entry) -> Entry:
    try:
        return entry.holding(json.loads(entry.text()))
    except (ValueError, RecursionError):
        raise entry.mistake("is not valid JSON. Check its quotes, and the shell's.") from None


def _items(entry: Entry, at_commas: bool) -> list[Entry]:
    """A list may also be one value, a JSON array, or values with commas between them."""
    items: list[Entry] = []
    for item in entry.value if isinstance(entry.value, list) else [entry]:
        if isinstance(item.value, str) and item.value.lstrip().startswith("["):
            items += _items(_json(item), at_commas=False)
        elif isinstance(item.value, str) and at_commas:
            items += [item.holding(part.strip()) for part in item.value.strip(" ,").split(",")]
        else:
            items.append(item)
    return items


def pairs(entry: Entry) -> dict[str, Entry]:
    """A mapping may also be JSON, NAME=VALUE words, or vLLM's {"name": ..., "path": ...} objects."""
    if isinstance(entry.value, dict):
        return entry.value
    found: dict[str, Entry] = {}
    for item in _items(entry, at_commas=False):
        for name, value in _pairs_of_item(item):
            if name in found:
                raise item.mistake(f"{name} is given twice.")
            found[name] = value
    return found


def _pairs_of_item(item: Entry) -> list[tuple[str, Entry]]:
    if isinstance(item.value, str) and item.value.lstrip().startswith("{"):
        item = _json(item)
    if isinstance(item.value, dict):
        if {"name", "path"} <= item.value.keys():
            return [(item.value["name"].text(), item.value["path"])]
        return list(item.value.items())
    words = [word.partition("=") for word in re.split(r",(?=[^,=]+=)", item.text())]
    if not all(name.strip() and value for name, _, value in words):
        raise item.mistake("expected NAME=VALUE or a JSON object.")
    return [(name.strip(), item.holding(value)) for name, _, value in words]


def _record(entry: Entry, record: type) -> Any:
    """A small dataclass, written as a mapping or as its fields in order."""
    known = definitions(record)
    if isinstance(entry.value, dict):
        return build(record, by_setting(entry.value, known), entry)
    words = entry.value
    if not isinstance(words, list):
        words = [entry.holding(word) for word in entry.text().split(maxsplit=len(known) - 1)]
    if len(words) != len(known):
        raise entry.mistake(f"expected {', '.join(known)}.")
    return build(record, dict(zip(known, words, strict=True)), entry)


def _choice(entry: Entry, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        if key_name(str(choice)) == key_name(entry.text()):
            return choice
    raise entry.mistake(f"{entry.value!r} is not one of {', '.join(map(str, choices))}.")


def _boolean(entry: Entry) -> bool:
    value = _BOOLEANS.get(entry.text().strip().lower())
    if value is None:
        raise entry.mistake(f"expected true or false, not {entry.value!r}.")
    return value


def _number(entry: Entry, kind: type, setting: Definition) -> int | float:
    text, rules = entry.text().strip(), setting.option
    is_size = rules is not None and rules.metavar == "BYTES"
    number: int | float
    if is_size and (size := _SIZE.fullmatch(text)):
        power = "kmgt".index(size[2].lower()) + 1 if size[2] else 0
        number = int(Decimal(size[1]) * (1024 if size[3] else 1000) ** power)
    else:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (kind is int and number != int(number)):
            expected = "a size such as 64MiB" if is_size else "a whole number" if kind is int else "a number"
            raise entry.mistake(f"expected {expected}, not {text!r}.")
        if kind is int:
            if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
                raise entry.mistake(f"{text} could mean two numbers. Write it without the point.")
            number = int(Decimal(text))
    if rules and rules.minimum is not None and number < rules.minimum:
        raise entry.mistake(f"must be at least {rules.minimum:g}, not {text}.")
    if rules and rules.maximum is not None and number > rules.maximum:
        raise entry.mistake(f"must be at most {rules.maximum:g}, not {text}.")
    return number


def _string(entry: Entry, setting: Definition) -> str:
    text = entry.text().strip()
    if not text and setting.default != "":
        raise entry.mistake("must not be empty.")
    if "\0" in text:
        raise entry.mistake("must not hold a NUL character.")
    if text and setting.option and setting.option.path:
        return os.path.join(entry.folder or "", os.path.expanduser(text))
    return text
