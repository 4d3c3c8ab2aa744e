"""What diagnosis needs of a pool. The pools call diagnosis, so it does not import them."""

from typing import Any, Protocol


class Subject(Protocol):
    """One device's pool: a `DevicePool`."""

    @property
    def id(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def backend(self) -> str: ...

    @property
    def _pool(self) -> Any:
        """The `MemoryPool` that it is part of."""

    def get_limit(self) -> int: ...

    def total_bytes(self) -> int: ...

    def _handle(self) -> Any: ...

    def _counters(self) -> Any: ...

    def _survey(self) -> Any: ...
