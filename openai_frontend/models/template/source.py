"""Finds a chat template's text: in the operator's file, or with the tokenizer."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openai_frontend.errors import StartupError
from openai_frontend.models.text import Tokenizer


def template_source(tokenizer: Tokenizer, override_file: str | None) -> str | None:
    if override_file is not None:
        return _read(override_file)
    return _one_template(getattr(tokenizer.hf, "chat_template", None))


def _one_template(templates: Any) -> str | None:
    """Named templates become one that chooses as transformers does: `tool_use` with tools, else `default`."""
    if isinstance(templates, list):
        templates = {each.get("name"): each.get("template") for each in templates if isinstance(each, dict)}
    if not isinstance(templates, Mapping):
        return templates if isinstance(templates, str) and templates else None
    default, tool_use = templates.get("default"), templates.get("tool_use")
    if default and tool_use:
        # Jinja drops a template's last newline, and the empty expressions keep the tags from trimming more.
        first, second = (text.removesuffix("\n") for text in (tool_use, default))
        return "".join(("{% if tools %}\n", first, "{{ '' }}{% else %}\n", second, "{{ '' }}{% endif %}"))
    return _one_template(default or tool_use or next(iter(templates.values()), None))


def _read(path: str) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read the chat template {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"The chat template {path} is not UTF-8. Save it as UTF-8.") from error
    source = _from_json(text) or text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in source:
        raise StartupError(f"The chat template {path} is not UTF-8. Save it as UTF-8.")
    if "messages" not in source:
        raise StartupError(f"{path} is no chat template: it never reads `messages`. Give a Jinja file.")
    return source


def _from_json(text: str) -> str | None:
    """The template inside a tokenizer_config.json or chat_template.json."""
    try:
        document = json.loads(text)
    except ValueError:
        return None
    return _one_template(document.get("chat_template")) if isinstance(document, dict) else None
