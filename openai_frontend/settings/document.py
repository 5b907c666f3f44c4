"""Reads a YAML or JSON file, however an editor saved it, into entries that know their line."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from openai_frontend.errors import StartupError
from openai_frontend.settings.entry import Entry

MAX_BYTES = 8 << 20
MAX_VALUES = 200_000  # counted after aliases are expanded
_MERGE_TAG = "tag:yaml.org,2002:merge"


def read_document(path: Path) -> Entry:
    text = read_text(path)
    if path.suffix.lower() == ".json":
        text = _json_as_yaml(text, path)
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return Entry({}, str(path))
        return _Reader(path, loader).entry(root, root.start_mark.line, "")
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise StartupError(f"{path}, line {line}: remove the control character.") from None
    except RecursionError:
        raise StartupError(f"{path}: is nested too deeply, or an alias refers to itself.") from None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StartupError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise StartupError(f"{path}: is larger than {MAX_BYTES >> 20} MiB, so it is not a settings file.")
    try:
        text = data.decode(json.detect_encoding(data.removeprefix(codecs.BOM_UTF8) or b" "))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path}, line {line}: is not UTF-8. Save the file as UTF-8.") from None
    text = re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    if text.startswith("```"):
        raise StartupError(f"{path}, line 1: remove the ``` lines around the text.")
    return text.replace("\xa0", " ")  # text pasted from a web page often has no-break spaces


def _json_as_yaml(text: str, path: Path) -> str:
    """Checks JSON's own syntax, and respells the tokens that YAML 1.1 would read otherwise."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        problem = error.msg
        if text.startswith(("//", "/*", "#"), error.pos):
            problem = "it allows no comments"
        elif text.startswith(("}", "]"), error.pos) and text[: error.pos].rstrip().endswith(","):
            problem = "remove the comma after the last item"
        raise StartupError(f"{path}, line {error.lineno}: is not valid JSON: {problem}.") from None
    except RecursionError:
        raise StartupError(f"{path}: is nested too deeply.") from None

    def respell(token: re.Match[str]) -> str:
        if token[0].startswith('"'):
            return json.dumps(json.loads(token[0]), ensure_ascii=False)
        return " " if token[0] == "\t" else f"!!float {token[0]}"

    return re.sub(r'"(?:[^"\\]|\\.)*"|\t|-?[\d.]+[eE][-+]?\d+', respell, text)


def _syntax_mistake(path: Path, text: str, error: yaml.MarkedYAMLError) -> StartupError:
    """PyYAML's own message quotes the line, which may hold a key."""
    problem = re.sub(r"(alias|tag|handle) ['\"].*", r"\1", error.problem or "cannot be parsed")
    mark = error.problem_mark
    if error.context_mark and (error.context or "").startswith("while scanning a"):
        mark = error.context_mark  # where the unfinished key or quote began
    if "another document" in problem:
        problem = "it holds a second document"
    elif mark and text[mark.index : mark.index + 1] == "\t":
        problem = "use spaces, not tabs"
    elif "alias" in (error.context or "") + problem:
        problem += "; put a value that starts with * in quotes"
    return StartupError(f"{path}, line {mark.line + 1 if mark else 1}: is not valid YAML: {problem}.")


class _Reader:
    def __init__(self, path: Path, loader: yaml.SafeLoader) -> None:
        self._path = path
        self._folder = path.absolute().parent
        self._loader = loader
        self._count = 0

    def entry(self, node: yaml.Node, line: int, key: str) -> Entry:
        where = f"{self._path}, line {line + 1}" + (f": {key}" if key else "")
        self._count += 1
        if self._count > MAX_VALUES:
            raise StartupError(f"{where}: the file holds more than {MAX_VALUES} values.")
        if isinstance(node, yaml.MappingNode):
            return Entry(self._mapping(node), where, self._folder)
        if isinstance(node, yaml.SequenceNode):
            items = [self.entry(item, item.start_mark.line, key) for item in node.value]
            return Entry(items, where, self._folder)
        typed = self._scalar(node)
        return Entry(None if typed is None else node.value, where, self._folder, typed)

    def _scalar(self, node: yaml.Node) -> Any:
        try:
            return self._loader.construct_object(node)
        except (ValueError, KeyError):  # it only looked like a date or a number
            return node.value

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Entry]:
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            line = key.start_mark.line
            if not isinstance(key, yaml.ScalarNode):
                raise StartupError(f"{self._path}, line {line + 1}: a key must be plain text.")
            entry = self.entry(value, line, key.value)
            if key.tag == _MERGE_TAG:
                for source in entry.value if isinstance(entry.value, list) else [entry]:
                    merged = source.mapping() | merged
            elif key.value in own:
                raise entry.mistake(f"is given twice; the first is at {own[key.value].where}.")
            else:
                own[key.value] = entry
        return merged | own
