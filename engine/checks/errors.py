"""How a check ends when it does not pass."""


class CheckFailed(Exception):
    """The engine did something that no correct engine does."""


class CheckTimedOut(CheckFailed):
    """The engine did not answer, so later checks would only wait as long again."""


class CheckSkipped(Exception):
    """The check can tell nothing about this engine or model. The message says why."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise CheckFailed(complaint)
