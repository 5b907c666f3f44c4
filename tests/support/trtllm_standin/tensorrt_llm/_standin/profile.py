"""Which release this imitates, and classes with that release's fields and defaults."""

import copy
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import pydantic


def switch(name, default=None):
    return os.environ.get(f"TRTLLM_STANDIN_{name}", default)


PROFILE = switch("PROFILE", "1.3+")
OLD = PROFILE == "1.2"
DEFAULTS = json.loads(Path(__file__).with_name("defaults.json").read_text())[PROFILE]


def with_fields(*required, kw_only=False):
    """Makes a class a slotted dataclass with the release's fields for its name, after the required ones."""

    def decorate(cls):
        defaults = DEFAULTS[cls.__name__]
        cls.__annotations__ = {**dict.fromkeys([*required, *defaults], Any), **cls.__annotations__}
        for name, value in defaults.items():
            setattr(cls, name, dataclasses.field(default_factory=list) if value == [] else value)
        return dataclasses.dataclass(slots=True, kw_only=kw_only)(cls)

    return decorate


def config_model(name, extra, **types):
    fields = {key: (types.get(key, Any), copy.copy(value)) for key, value in DEFAULTS[name].items()}
    return pydantic.create_model(name, __config__=pydantic.ConfigDict(extra=extra), **fields)
