"""Converts an entry that holds one value: text, a choice, a switch, a number or a size."""

import math
import os
import re
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from openai_frontend.settings.catalog import Definition, key_name
from openai_frontend.settings.entry import Entry

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# Not pydantic's ByteSize, which refuses 64Mi and 1e6, reads 4.1MB as 4099999, and reads 1,5MB as 1.
_SIZE = re.compile(r"(?P<number>\d{1,30}(\.\d+)?)\s*(?P<unit>[kmgt]i?|)b?")
_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}

# "8.000" is 8 in English, and 8000 in much of Europe.
_AMBIGUOUS_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")


def convert_scalar(entry: Entry, kind: Any, setting: Definition) -> Any:
    if get_origin(kind) is Literal:
        return _choice(entry, get_args(kind))
    if kind is str:
        return _string(entry, setting)
    return _validated(entry, kind, setting)


def _choice(entry: Entry, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if key_name(choice) == key_name(entry.text()):
            return choice
    raise entry.mistake(f"{entry.value!r} is not one of {', '.join(choices)}.")


def _string(entry: Entry, setting: Definition) -> str:
    text = entry.text().strip()
    if not text and setting.default != "":
        raise entry.mistake("must not be empty.")
    if "\0" in text:
        raise entry.mistake("must not hold a NUL character.")
    if text and setting.path:
        return os.path.join(entry.folder or "", os.path.expanduser(text))
    return text


def _validated(entry: Entry, kind: type, setting: Definition) -> Any:
    """A bool, int or float, within the setting's range."""
    from pydantic import ValidationError  # imported late, so that --help stays quick

    text = entry.text().strip()
    if kind is int and not setting.is_size and _AMBIGUOUS_THOUSANDS.fullmatch(text):
        raise entry.mistake(f"{text} could mean two numbers. Write it without the point.")

    adapter = _adapter(kind, setting.minimum, setting.maximum)
    try:
        if kind is bool:
            return adapter.validate_python(text)
        return adapter.validate_python(_number(text, setting))
    except ValidationError as error:
        broken_rule = error.errors()[0]["type"]
        if broken_rule == "greater_than_equal":
            raise entry.mistake(f"must be at least {setting.minimum}, not {text}.") from None
        if broken_rule == "less_than_equal":
            raise entry.mistake(f"must be at most {setting.maximum}, not {text}.") from None
    except ValueError:  # the text is no number
        pass
    raise entry.mistake(f"expected {_in_words(kind, setting)}, not {text!r}.")


@cache
def _adapter(kind: type, minimum: float | None, maximum: float | None) -> "TypeAdapter[Any]":
    from pydantic import Field, TypeAdapter

    bounded: Any = Annotated[kind, Field(ge=minimum, le=maximum)]
    return TypeAdapter(bounded)


def _number(text: str, setting: Definition) -> int | float:
    """Raises `ValueError` for anything but a finite number. Pydantic alone would refuse 1e6 as an int."""
    size = _SIZE.fullmatch(text.lower())
    if size and setting.is_size:
        return int(Decimal(size["number"]) * _UNITS[size["unit"]])
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    if number.is_integer():
        return int(Decimal(text))  # exact, where a float would round a large number
    return number


def _in_words(kind: type, setting: Definition) -> str:
    if setting.is_size:
        return "a size such as 64MiB"
    return {bool: "true or false", int: "a whole number", float: "a number"}[kind]
