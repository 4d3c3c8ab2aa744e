"""The warnings that an allocation can give."""

import warnings
from typing import Any

from cupool._util.frames import calling_line


def warn(counters: Any, device: int, warned: set[str]) -> None:
    """Warn of an overflow and of peers that were refused, unless that topic is in `warned` already."""
    refused = [peer for peer in range(64) if counters.refused_peers >> peer & 1]
    messages = {}
    if counters.overflowed_bytes:
        messages["overflow"] = (
            f"gpu{device} is full, so from this line on some arrays overflow to host memory, where kernels read "
            "them more slowly. pool.stats().host_bytes says how much"
        )
    if refused:
        messages["peers"] = (
            f"the driver would not let devices {refused} use the memory of gpu{device}: a GPU has at most eight "
            "peers. If they must, hide other GPUs with CUDA_VISIBLE_DEVICES, or use backend='malloc'"
        )
    for topic, message in messages.items():
        if topic not in warned:
            warned.add(topic)
            warnings.warn_explicit(message, RuntimeWarning, *calling_line())
