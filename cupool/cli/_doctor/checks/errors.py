"""The ways in which a check ends early."""


class RefutedError(Exception):
    """The assumption does not hold."""


class UnavailableError(Exception):
    """This machine lacks what the check is about."""


class InconclusiveError(Exception):
    """The check could not bring about the situation that it tests."""


class StallEndedError(InconclusiveError):
    """The host was so slow that the GPU caught up. A longer stall may help."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise RefutedError(otherwise)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
