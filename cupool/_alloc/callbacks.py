"""The Python methods that the C code calls by name. `csrc/hook/hook.h` lists the same ones."""

from typing import Any, Literal, Protocol


class Callbacks(Protocol):
    """What a subclass of the core's `Allocator` must provide."""

    def _malloc(self, size: Any) -> Any:
        """Serve a call of `malloc` that the native route does not take."""

    def _failed(self, status: int, message: bytes, size: int, device: int, attempt: int) -> bool:
        """Raise the error of a failed allocation, or return to have it tried again. `attempt` counts from 0.

        True makes the next try the last, which may overflow to the host. If that fails too, `attempt` is -1.
        """

    def _warn(self, device: int) -> None:
        """Called after a block has overflowed to the host, or a peer was refused access, for the first time."""

    def _end_abandoned_captures(self) -> None:
        """Called before an allocation while any capture is open."""

    def _tell_hooks(
        self, method: Literal["free_preprocess", "free_postprocess"], device: int, size: int, address: int, name: int
    ) -> None:
        """Report a free to this thread's MemoryHooks. `name` is their `pmem_id`."""

    def _block_attribute(self, block: Any, name: Literal["__class__", "identity", "prefetch", "advise"]) -> Any:
        """The attributes of a block that depend on the backend."""
