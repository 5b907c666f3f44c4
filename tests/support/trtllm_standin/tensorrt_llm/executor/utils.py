from .._standin.profile import OLD

__all__ = ["CppExecutorError", "RequestError"]


class CppExecutorError(RuntimeError):
    pass


class RequestError(RuntimeError):
    pass


if not OLD:
    __all__ += ["EngineDeadError"]

    class EngineDeadError(RuntimeError):
        pass
