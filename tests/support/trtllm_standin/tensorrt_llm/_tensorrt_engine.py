from ._standin.profile import OLD

if not OLD:
    raise ModuleNotFoundError(f"No module named {__name__!r}")

from . import llmapi


class LLM(llmapi.LLM):
    """Loads a prebuilt TensorRT engine."""

    _prebuilt = True
