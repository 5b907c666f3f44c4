from .._standin.profile import OLD

__all__ = ["RequestError"]


class RequestError(RuntimeError):
    pass


if not OLD:
    __all__ += ["EngineDeadError"]

    class EngineDeadError(RuntimeError):
        pass
