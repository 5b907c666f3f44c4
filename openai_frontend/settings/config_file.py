"""The layout of the config file: settings at the top, then `models:` and `keys:`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from openai_frontend.settings.access import KeySettings
from openai_frontend.settings.catalog import all_definitions, definitions
from openai_frontend.settings.entry import Entry, suggestion
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.other_servers import is_engine_option
from openai_frontend.settings.values import build, by_setting, convert, key_name

VERSION = 1


def read_top_level(document: Entry) -> dict[str, Entry]:
    """The file's entries by setting name."""
    entries = dict(document.mapping())
    version = entries.pop("version", None)
    if version is not None and version.text() not in (str(VERSION), f"{VERSION}.0"):
        raise version.mistake(
            f"this release reads version {VERSION} of the file, not {version.value}. "
            "Upgrade openai-frontend, or correct the number."
        )
    known = all_definitions()
    del known["config"]
    _refuse_engine_options(entries)
    # An `x-` key is a place for YAML anchors, as in Compose files.
    entries = {key: entry for key, entry in entries.items() if not key.startswith("x-")}
    return _with_friendly_names(by_setting(entries, known, also=("name", "aliases")))


def read_models(entry: Entry) -> list[dict[str, Entry]]:
    known = definitions(ModelSettings)
    server_keys = all_definitions().keys() - known.keys()
    models = []
    for item in _list(entry, "- model: ID"):
        entries = {"model": item} if isinstance(item.value, str) else item.mapping()
        for key, value in entries.items():
            if key_name(key) in server_keys:
                raise value.mistake("is a setting of the whole server. Move it to the top of the file.")
        _refuse_engine_options(entries)
        own = by_setting(entries, known, also=("name", "aliases"))
        if "model" not in own:
            raise item.mistake("needs `model`: a Hugging Face id or a folder.")
        models.append(_with_friendly_names(own))
    return models


def read_keys(entry: Entry, models: Sequence[str], environ: Mapping[str, str]) -> tuple[KeySettings, ...]:
    by_name: dict[str, KeySettings] = {}
    names_by_secret: dict[str, str] = {}
    for item in _list(entry, "- name: NAME"):
        key = _read_key(item, models, environ)
        if key.name in by_name:
            raise item.mistake(f"two keys are named {key.name}.")
        if key.key in names_by_secret:
            raise item.mistake(f"{key.name} has the same key as {names_by_secret[key.key]}.")
        by_name[key.name] = key
        names_by_secret[key.key] = key.name
    return tuple(by_name.values())


def _read_key(item: Entry, models: Sequence[str], environ: Mapping[str, str]) -> KeySettings:
    known = definitions(KeySettings)
    for word in item.mapping():  # an unknown word is not repeated: it may be the key itself
        if key_name(word) not in (*known, "key_env"):
            hint = suggestion(key_name(word), (*known, "key_env"))
            raise item.mistake(f"an entry takes only {', '.join(known)} and key_env.{hint}")
    entries = by_setting(item.mapping(), known, also=("key_env",))
    if ("key" in entries) == ("key_env" in entries):
        raise item.mistake("needs either `key`, or `key_env` with the name of an environment variable.")
    if variable := entries.get("key_env"):
        if not environ.get(variable.text(), "").strip():
            raise variable.mistake("the environment variable that it names is not set.")
        entries["key"] = variable.holding(environ[variable.text()])
    if "models" in entries and entries["models"].value is None:
        raise entries["models"].mistake("is empty. List some models, or remove it to allow them all.")
    key: KeySettings = build(KeySettings, entries, item)
    for name in key.models or ():
        if name not in models:
            raise entries["models"].mistake(f"no model is named {name}." + suggestion(name, models))
    for rate in ("requests_per_minute", "tokens_per_minute"):
        if getattr(key, rate) is not None and getattr(key, rate) < 1:
            raise entries[rate].mistake("must be at least 1. Remove it for no limit.")
    return key


def _list(entry: Entry, example: str) -> list[Entry]:
    if not isinstance(entry.value, list):
        raise entry.mistake(f"expected a list, with each item starting like `{example}`.")
    return entry.value


def _refuse_engine_options(entries: Mapping[str, Entry]) -> None:
    known = all_definitions()
    for key, entry in entries.items():
        if key_name(key) not in known and is_engine_option(key_name(key)):
            raise entry.mistake(
                "is an option of TensorRT-LLM's engine. Give trtllm-serve's YAML with "
                "--extra-llm-api-options; --config is the server's own file."
            )


def _with_friendly_names(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Turns `name` and `aliases` into `served_model_name`."""
    name, aliases = entries.pop("name", None), entries.pop("aliases", None)
    written = name or aliases
    if written is None:
        return entries
    if "served_model_name" in entries:
        raise written.mistake("says the same as served_model_name. Use one or the other.")
    first = name or entries.get("model")
    if first is None:
        raise written.mistake("needs `name` or `model` beside it.")
    setting = definitions(ModelSettings)["served_model_name"]
    others = convert(aliases, setting) if aliases else ()
    names = [first.holding(first.text()), *(written.holding(alias) for alias in others)]
    return entries | {"served_model_name": replace(written, value=names)}
