"""Reads a YAML or JSON file into entries that know their line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from engine.files import YAML_MERGE_TAG, InvalidYamlValue, parse_json, read_text, yaml_loader
from openai_frontend.errors import StartupError
from openai_frontend.settings.entry import Entry

MAX_BYTES = 8 << 20
MAX_VALUES = 200_000  # counted after aliases are expanded

# Text that was pasted from a web page is often indented with these. Outside quotes, they count as spaces.
_NO_BREAK_SPACE = "\xa0"

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
# In valid JSON, this matches each key, each scalar, each opening bracket and each line end.
_JSON_TOKEN = re.compile(_JSON_STRING + r"|[\[{\n]|[^\s,:\]}]+")


def read_document(path: Path) -> Entry:
    text = read_text(path, max_bytes=MAX_BYTES)
    # Version 1 of the config file allows a second byte-order mark, and DOS's end-of-file character.
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if path.suffix.lower() == ".json":
        return _read_json(text, path)
    return _read_yaml(text, path)


def json_with_plain_spaces(text: str) -> str:
    """Replaces the no-break spaces that stand outside JSON's strings."""
    if _NO_BREAK_SPACE not in text:
        return text
    parts = re.split(f"({_JSON_STRING})", text)
    for index in range(0, len(parts), 2):  # the strings are at the odd indexes
        parts[index] = parts[index].replace(_NO_BREAK_SPACE, " ")
    return "".join(parts)


def _yaml_with_plain_spaces(text: str, path: Path) -> str:
    """Replaces the no-break spaces that stand outside YAML's quoted scalars."""
    if _NO_BREAK_SPACE not in text:
        return text
    # Only the text with plain spaces can be scanned. The quoted parts are then copied from the original.
    plain = text.replace(_NO_BREAK_SPACE, " ")
    characters = list(plain)
    with yaml_loader(plain, path) as scanner:
        while scanner.check_token():
            token = scanner.get_token()
            if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
                quoted = slice(token.start_mark.index, token.end_mark.index)
                characters[quoted] = text[quoted]
    return "".join(characters)


def _read_json(text: str, path: Path) -> Entry:
    text = json_with_plain_spaces(text)
    parse_json(text, path)  # raises for a syntax error
    # Objects become tuples of pairs, so that a repeated key is kept and can be reported with its line.
    data = json.loads(text, object_pairs_hook=tuple)
    try:
        return _JsonEntries(path, text).entry(data)
    except RecursionError:
        raise StartupError(f"{path}: it is nested too deeply.") from None


def _read_yaml(text: str, path: Path) -> Entry:
    with yaml_loader(_yaml_with_plain_spaces(text, path), path) as loader:
        root = loader.get_single_node()
        if root is None:
            return Entry({}, str(path))
        return _YamlEntries(path, loader).entry(root, _line_of(root), "")


class _Entries:
    """Makes the entries of one file, and counts them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._folder = path.absolute().parent
        self._count = 0

    def _next_place(self, line: int, key: str) -> str:
        where = f"{self._path}, line {line}"
        if key:
            where += f": {key}"
        self._count += 1
        if self._count > MAX_VALUES:
            raise StartupError(f"{where}: the file holds more than {MAX_VALUES} values.")
        return where


class _JsonEntries(_Entries):
    """`json` keeps no positions, so this walks the parsed data and the text's tokens in step."""

    def __init__(self, path: Path, text: str) -> None:
        super().__init__(path)
        self._tokens = _json_tokens(text)

    def entry(self, data: Any, key: str = "", key_line: int | None = None) -> Entry:
        line, token = next(self._tokens)
        where = self._next_place(key_line or line, key)
        if isinstance(data, tuple):
            return Entry(self._mapping(data), where, self._folder)
        if isinstance(data, list):
            items = [self.entry(item, key) for item in data]
            return Entry(items, where, self._folder)
        if data is None or isinstance(data, str):
            return Entry(data, where, self._folder, data)
        return Entry(token, where, self._folder, data)  # a number keeps its spelling, such as 1.10

    def _mapping(self, pairs: tuple[tuple[str, Any], ...]) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for key, data in pairs:
            line, _ = next(self._tokens)
            entry = self.entry(data, key, line)
            if key in entries:
                raise entry.mistake(f"is given twice; the first is at {entries[key].where}.")
            entries[key] = entry
        return entries


class _YamlEntries(_Entries):
    def __init__(self, path: Path, loader: yaml.SafeLoader) -> None:
        super().__init__(path)
        self._loader = loader

    def entry(self, node: yaml.Node, line: int, key: str) -> Entry:
        where = self._next_place(line, key)
        if isinstance(node, yaml.MappingNode):
            return Entry(self._mapping(node), where, self._folder)
        if isinstance(node, yaml.SequenceNode):
            items = [self.entry(item, _line_of(item), key) for item in node.value]
            return Entry(items, where, self._folder)
        try:
            typed = self._loader.construct_object(node)
        except InvalidYamlValue:  # it only looked like a date or a number
            typed = node.value
        if typed is None:
            return Entry(None, where, self._folder)
        return Entry(node.value, where, self._folder, typed)

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Entry]:
        """A mapping's own keys win over those that `<<` merges in, and earlier merges over later ones."""
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise StartupError(f"{self._path}, line {_line_of(key)}: a key must be plain text.")
            entry = self.entry(value, _line_of(key), key.value)
            if key.tag == YAML_MERGE_TAG:
                for source in entry.as_list():
                    merged = source.mapping() | merged
            else:
                own[key.value] = entry
        return merged | own


def _json_tokens(text: str) -> Iterator[tuple[int, str]]:
    """The line and first token of each key and value, in the order of the text."""
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        if match[0] == "\n":
            line += 1
        else:
            yield line, match[0]


def _line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1
