"""Puts the layers of settings together, and checks what no single value can show.

The order, strongest first: a model's own entry, flags, the environment, the top of the config file.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from openai_frontend.errors import StartupError
from openai_frontend.settings import Settings
from openai_frontend.settings.catalog import SourceSettings, all_definitions, definitions
from openai_frontend.settings.config_file import read_keys, read_models, read_top_level
from openai_frontend.settings.document import read_document
from openai_frontend.settings.entry import Entry, suggestion
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.triton_repository import read_repository
from openai_frontend.settings.values import build, convert, pairs

RESTRICTED_GROUPS = ("inference", "model-repository", "model-management", "metrics", "health")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NOWHERE = Entry(None, "The settings")


class NoModelError(StartupError):
    """Nothing names a model."""


def assemble(given: Mapping[str, Entry], environ: Mapping[str, str], spare: str | None = None) -> Settings:
    """`given` is by setting name. `spare` names a list whose last item is MODEL, if nothing else is."""
    entries = dict(given)
    if "config" in given:
        path = Path(convert(given["config"], definitions(SourceSettings)["config"]))
        entries = read_top_level(read_document(path)) | entries
    if not entries.keys() & {"models", "model_repository"}:
        entries = with_spare_as_model(entries, spare)
    for name, setting in all_definitions().items():  # also those that every model overrides
        if name in entries and setting.option:
            convert(entries[name], setting)

    models = _models(entries)
    settings: Settings = build(Settings, entries, _NOWHERE, models=models, keys=())
    if "keys" in entries:
        settings = replace(settings, keys=read_keys(entries["keys"], _served_names(settings), environ))
    _check_loading(settings, entries)
    _check_access(settings, entries)
    return settings


def with_spare_as_model(entries: dict[str, Entry], spare: str | None) -> dict[str, Entry]:
    if spare is None or "model" in entries:
        return entries
    words = entries[spare].value
    if not isinstance(words, list):
        return entries
    return entries | {"model": replace(words[-1], where="MODEL"), spare: replace(words[-1], value=words[:-1])}


def build_model(entries: Mapping[str, Entry]) -> ModelSettings:
    if "model" not in entries:
        raise NoModelError("Name a MODEL: a Hugging Face id or a folder.")
    model: ModelSettings = build(ModelSettings, entries, entries["model"])
    for name, setting in definitions(ModelSettings).items():
        if setting.option and setting.option.path:
            _check_file(getattr(model, name), entries.get(name, _NOWHERE))
    adapters = pairs(entries["lora_modules"]) if model.lora_modules else {}
    # A model in a Triton server is known by its name there, which is no folder of ours.
    source = model.model if model.engine == "triton" else _folder_or_id(entries["model"])
    return replace(
        model,
        model=source,
        served_model_name=model.served_model_name or (() if source == model.model else (model.model,)),
        tokenizer=_folder_or_id(entries["tokenizer"]) if model.tokenizer else None,
        lora_modules={name: _folder_or_id(entry) for name, entry in adapters.items()},
    )


def _folder_or_id(entry: Entry) -> str:
    text = os.path.expanduser(entry.text().strip())
    if entry.folder is None:
        return text
    if text.startswith(".") or os.path.exists(entry.folder / text):
        return os.path.abspath(entry.folder / text)
    return text


def _check_file(path: str | None, entry: Entry) -> None:
    if path is not None and not os.path.exists(path):
        raise entry.mistake(f"there is no file {path}.")


def _models(entries: Mapping[str, Entry]) -> tuple[ModelSettings, ...]:
    sources: SourceSettings = build(SourceSettings, entries, _NOWHERE)
    listed = read_models(entries["models"]) if "models" in entries else []
    if sources.model_repository:
        listed += read_repository(Path(sources.model_repository), entries.get("backend"))
    elif sources.backend not in (None, "pytorch"):  # trtllm-serve's default, and ours
        raise entries["backend"].mistake(
            "applies to --model-repository only. Choose the engine with --engine; "
            "a folder of prebuilt TensorRT engines is recognised as MODEL."
        )
    if "model" in entries:
        if listed:
            raise entries["model"].mistake(
                "cannot be given beside `models:` or --model-repository. Add it to `models:`."
            )
        listed = [{}]
    if not listed:
        raise NoModelError(
            "Name a MODEL (a Hugging Face id or a folder), a --config file with `models:`, "
            "or a --model-repository."
        )
    models = tuple(build_model({**entries, **own}) for own in listed)
    _check_names(models, [{**entries, **own} for own in listed])
    return models


def _check_names(models: tuple[ModelSettings, ...], layers: list[dict[str, Entry]]) -> None:
    taken: dict[str, Entry] = {}
    for model, entries in zip(models, layers, strict=True):
        claims = [(name, entries.get("served_model_name", entries["model"])) for name in model.names]
        if not model.triton_lora_names:
            claims += [(name, entries["lora_modules"]) for name in model.lora_modules]
        for name, entry in claims:
            if name in taken:
                raise entry.mistake(
                    f"the name {name} is already used at {taken[name].where}. Each model needs its own name."
                )
            taken[name] = entry


def _served_names(settings: Settings) -> list[str]:
    names: list[str] = []
    for model in settings.models:
        names += [*model.names, *(() if model.triton_lora_names else model.lora_modules)]
        if settings.lora_separator:
            names += [model.names[0] + settings.lora_separator + adapter for adapter in model.lora_modules]
    return names


def _check_loading(settings: Settings, entries: Mapping[str, Entry]) -> None:
    if not settings.load_model:
        return
    entry = entries["load_model"]
    if settings.model_control_mode != "explicit":
        raise entry.mistake("needs --model-control-mode explicit.")
    if "*" in settings.load_model and len(settings.load_model) > 1:
        raise entry.mistake("* loads every model, so it must stand alone.")
    names = [name for model in settings.models for name in model.names]
    for name in settings.load_model:
        if name != "*" and name not in names:
            raise entry.mistake(f"no model is named {name}." + suggestion(name, names))


def _check_access(settings: Settings, entries: Mapping[str, Entry]) -> None:
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise entries["ssl_keyfile"].mistake("needs --ssl-certfile too.")
    for name in ("ssl_certfile", "ssl_keyfile"):
        _check_file(getattr(settings, name), entries.get(name, _NOWHERE))
    for key in settings.keys:
        if key.key in settings.api_key:
            raise entries["api_key"].mistake(f"is also the key named {key.name}, which has other rights.")
    guarded: set[str] = set()
    for restriction in settings.openai_restricted_api:
        entry = entries["openai_restricted_api"]
        if not _HEADER_NAME.fullmatch(restriction.header):
            raise entry.mistake("the second word must be the name of an HTTP header.")
        for group in restriction.groups:
            if group not in RESTRICTED_GROUPS:
                raise entry.mistake(f"the first word must list some of {','.join(RESTRICTED_GROUPS)}.")
            if group in guarded:
                raise entry.mistake(f"{group} is restricted twice.")
            guarded.add(group)
