"""Checks the simulator's options, and turns them into the fields of `struct cusim_options`."""

from collections.abc import Iterable
from typing import Any, Literal, TypedDict, get_args

from cupool._util.sizes import parse_bytes
from cupool.sim import _library

StreamMode = Literal["lazy", "eager", "busy"]
Costs = Literal["optimistic", "typical", "slow", "blocking"]
HostChunks = Literal["work", "refused", "bad_kinds", "bad_seams", "refused_seams"]
FreshFences = Literal["complete", "pending"]

# Each in the order of its enum in control.h.
_CHOICES = {
    "streams": get_args(StreamMode),
    "costs": (None, *get_args(Costs)),
    "host_chunks": get_args(HostChunks),
    "fresh_fences": get_args(FreshFences),
}


class Options(TypedDict, total=False):
    devices: int
    capacity: int | str
    peers: bool
    vmm: bool
    data: bool
    streams: StreamMode
    rdma_fails: bool
    max_reservation: int | str | None
    address_space: int | str | None
    driver_version: int
    costs: Costs | None
    not_ready: bool
    not_peers: Iterable[tuple[int, int]]
    host_capacity: int | str | None
    host_chunks: HostChunks
    max_mappings: int | None
    context_bytes: int | str
    host_nodes: Iterable[int | str]
    fresh_fences: FreshFences


def check_device(device: int) -> int:
    if device not in range(_library.MAX_DEVICES):
        raise ValueError(f"device must be from 0 to {_library.MAX_DEVICES - 1}, not {device!r}")
    return device


def encode(options: Options) -> dict[str, Any]:
    fields = {name: _encode_one(name, value) for name, value in options.items() if name != "host_nodes"}
    if "host_nodes" in options:
        sizes = _node_sizes(options["host_nodes"])
        fields |= {"host_nodes": len(sizes), "host_node_sizes": _library.NodeBytes(*sizes)}
    return fields


def _encode_one(name: str, value: Any) -> Any:
    if name in ("peers", "vmm", "data", "rdma_fails", "not_ready"):
        return int(bool(value))
    if name in ("capacity", "context_bytes"):
        return parse_bytes(value, name)
    if name in ("max_reservation", "address_space", "host_capacity"):
        # To the driver 0 means no cap, and a cap of one byte allows nothing.
        return 0 if value is None else max(parse_bytes(value, name), 0 if name == "max_reservation" else 1)
    if name == "max_mappings":
        if value is not None and (not isinstance(value, int) or not 1 <= value < 2**64):
            raise ValueError(f"max_mappings must be a whole number of 1 or more, or None for no cap, not {value!r}")
        return value or 0
    if name == "devices":
        if not isinstance(value, int) or not 0 <= value <= _library.MAX_DEVICES:
            raise ValueError(f"devices must be from 0 to {_library.MAX_DEVICES}, not {value!r}")
        return value
    if name == "driver_version":
        if not isinstance(value, int) or not 2020 <= value < 100_000:
            raise ValueError(f"driver_version must be a number such as 12020, for CUDA 12.2, not {value!r}")
        return value
    if name == "not_peers":
        return _encode_pairs(value)
    if name in _CHOICES:
        *most, last = _CHOICES[name]
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} must be {', '.join(map(repr, most))} or {last!r}, not {value!r}")
        return _CHOICES[name].index(value)
    raise TypeError(f"{name!r} is not an option; the options are {', '.join(Options.__annotations__)}")


def _encode_pairs(pairs: Iterable[tuple[int, int]]) -> Any:
    masks = _library.DeviceMasks()
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"not_peers must hold pairs of devices, such as [(0, 3)], not {pair!r}")
        masks[check_device(pair[0])] |= 1 << check_device(pair[1])
    return masks


def _node_sizes(nodes: object) -> list[int]:
    if isinstance(nodes, str | bytes) or not isinstance(nodes, Iterable):
        raise ValueError(f"host_nodes must be a list of sizes, such as ['64GiB', '64GiB'], not {nodes!r}")
    sizes = [parse_bytes(size, "each size in host_nodes") for size in nodes]
    if len(sizes) > _library.MAX_NODES:
        raise ValueError(f"host_nodes can list {_library.MAX_NODES} nodes at most, not {len(sizes)}")
    return sizes
