"""Every setting of the server. Each base class of `Settings` is one group in `--help`."""

from dataclasses import dataclass

from openai_frontend.settings.access import AccessSettings
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.server import HttpSettings, LimitSettings, RepositorySettings


@dataclass(frozen=True, kw_only=True)
class Settings(HttpSettings, RepositorySettings, AccessSettings, LimitSettings):
    models: tuple[ModelSettings, ...]
