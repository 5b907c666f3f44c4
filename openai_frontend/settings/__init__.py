"""Every setting of the server. Each base class of `Settings` is one group in `--help`."""

from dataclasses import dataclass

from openai_frontend.settings.access import AccessSettings
from openai_frontend.settings.cluster import ClusterSettings
from openai_frontend.settings.kserve import KServeSettings
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.server import HttpSettings, LimitSettings, RepositorySettings
from openai_frontend.settings.store import StoreSettings


@dataclass(frozen=True, kw_only=True)
class Settings(
    HttpSettings,
    RepositorySettings,
    AccessSettings,
    LimitSettings,
    StoreSettings,
    KServeSettings,
    ClusterSettings,
):
    models: tuple[ModelSettings, ...]
