"""An OpenAI-compatible server for TensorRT-LLM.

The names in `__all__` are the public Python API, which `docs/python-api.md` describes. Each is imported at
its first use, so that the command's `--help` does not wait for FastAPI and transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Server", "Settings", "StartupError", "load_settings", "open_server"]

_MODULE_OF = {
    "Server": "openai_frontend.server",
    "Settings": "openai_frontend.settings",
    "StartupError": "engine.errors",
    "load_settings": "openai_frontend.settings",
    "open_server": "openai_frontend.server",
}

if TYPE_CHECKING:
    from engine.errors import StartupError
    from openai_frontend.server import Server, open_server
    from openai_frontend.settings import Settings, load_settings
else:
    # Type checkers do not see this function, so they still report a misspelt name.
    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
