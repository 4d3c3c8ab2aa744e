"""Sizes, arrays and streams, in the forms that callers give them."""

from typing import Any


def checked_size(size: Any) -> int:
    """Accept what CuPy's `size_t` arguments accept: any real number, whose fraction is dropped."""
    if not hasattr(size, "__index__") and not hasattr(size, "__int__"):
        raise TypeError(f"a size must be a number of bytes, not {size!r}")
    count = int(size)
    if not 0 <= count < 2**64:
        raise OverflowError(f"a size must be from 0 to 2**64 - 1 bytes, not {count}")
    return count


def pointer_of(array_or_pointer: Any) -> Any:
    """A CuPy array's MemoryPointer; anything else as it is. NumPy's `data` is a buffer, which some types refuse."""
    if hasattr(type(array_or_pointer), "__array_interface__"):
        return array_or_pointer
    return getattr(array_or_pointer, "data", array_or_pointer)


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "ptr") and hasattr(stream, "wait_event"):  # an event's or a pointer's would crash the driver
        stream = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    if isinstance(stream, bool) or not isinstance(stream, int) or not 0 <= stream < 2**64:
        raise TypeError(f"a stream must be a CuPy stream, have __cuda_stream__, or be a handle, not {stream!r}")
    return stream
