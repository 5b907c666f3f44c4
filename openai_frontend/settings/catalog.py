"""Lists the settings by reading their dataclasses, so that nothing else needs to name them."""

from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any, get_origin, get_type_hints

from openai_frontend.settings import Settings
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.option import Option, option

ENVIRONMENT_PREFIX = "OPENAI_FRONTEND_"
_SECRETS = ("api_key", "key", "keys", "openai_restricted_api", "store_url")


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    """Files"""

    config: str | None = option(None, "a YAML file of settings, models and keys", "FILE", path=True)
    model_repository: str | None = option(None, "serve the models of a Triton repository", "DIR", path=True)
    backend: str | None = option(
        None, "read that repository as vllm or tensorrtllm (default: by its files)", "NAME"
    )


@dataclass(frozen=True)
class Definition:
    name: str
    hint: Any
    default: Any  # MISSING when a value is required
    option: Option | None  # None for a key that only a file can set

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return ENVIRONMENT_PREFIX + self.name.upper()

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.option.aliases if self.option else ()

    @property
    def is_secret(self) -> bool:
        """Its value appears in no message, and an empty one is a mistake, not a way to turn it off."""
        return self.name in _SECRETS

    @property
    def is_collection(self) -> bool:
        return get_origin(self.hint) in (tuple, dict)


def definitions(settings: type) -> dict[str, Definition]:
    hints = get_type_hints(settings)
    return {
        field.name: Definition(
            field.name,
            hints[field.name],
            field.default if field.default_factory is MISSING else field.default_factory(),
            field.metadata.get("option"),
        )
        for field in fields(settings)
    }


def groups() -> dict[str, list[Definition]]:
    """The settings that have flags, under their titles."""
    found: dict[str, list[Definition]] = {}
    seen: set[str] = set()
    for group in (ModelSettings, SourceSettings, *filter(is_dataclass, Settings.__bases__), Settings):
        members = [item for item in definitions(group).values() if item.option and item.name not in seen]
        seen.update(item.name for item in members)
        if members:
            title = "Other" if group is Settings else (group.__doc__ or "").splitlines()[0].rstrip(".")
            found.setdefault(title, []).extend(members)
    return found


def all_definitions() -> dict[str, Definition]:
    return definitions(SourceSettings) | definitions(Settings) | definitions(ModelSettings)
