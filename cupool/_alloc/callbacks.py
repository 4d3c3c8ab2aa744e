"""The Python methods that the C code calls by name. `csrc/hook/hook.h` lists the same ones."""

from typing import Any, Literal, Protocol


class Callbacks(Protocol):
    """What a subclass of the core's `Allocator` must provide."""

    def _malloc(self, size: Any) -> Any:
        """Serve a call of `malloc` that the native route does not take."""

    def _recover(self, device: int, size: int, round: int) -> bool:
        """Make room for a request that has failed, and tell whether to try it again. `round` counts from 0."""

    def _failed(self, status: int, message: bytes, size: int, device: int) -> None:
        """Raise the error of an allocation that has failed for good."""

    def _warn(self, device: int) -> None:
        """Called after a block has overflowed to the host, or a peer was refused access, for the first time."""

    def _tell_hooks(
        self, method: Literal["free_preprocess", "free_postprocess"], device: int, size: int, address: int, name: int
    ) -> None:
        """Report a free to this thread's MemoryHooks. `name` is their `pmem_id`."""

    def _block_attribute(self, block: Any, name: Literal["__class__", "identity", "prefetch", "advise"]) -> Any:
        """The attributes of a block that depend on the backend."""
