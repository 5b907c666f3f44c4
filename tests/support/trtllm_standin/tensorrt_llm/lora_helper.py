from ._standin.profile import OLD

if not OLD:
    raise ModuleNotFoundError(f"No module named {__name__!r}")

from .llmapi.llm_args import LoraConfig

__all__ = ["LoraConfig"]
