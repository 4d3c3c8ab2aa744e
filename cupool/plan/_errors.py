"""What misuse of a plan or a pool raises. Whatever raised is left as it was."""

from cupool._util.errors import CupoolError


class PlanError(CupoolError):
    """The base of the errors of `cupool.plan`."""


class BadBufferError(PlanError, ValueError):
    """A size, alignment, lifetime or name is not valid, or two buffers of a plan collide."""


class UnknownBufferError(PlanError, KeyError):
    """A name, buffer or operator does not belong here."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class StateError(PlanError, RuntimeError):
    """The call is out of turn: a second free, recycle or acquire, or the use of something released."""


class OutgrownError(PlanError, ValueError):
    """An array or a plan needs more memory than was set aside for it."""


class PoolTimeoutError(PlanError, TimeoutError):
    """No pool became idle in time."""
