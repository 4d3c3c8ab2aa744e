"""Plain data from a pickle, with no code run: a file that names any class or function is refused unread."""

import contextlib
import io
import pickle
import pickletools
from typing import Any, BinaryIO, NoReturn

from cupool.trace._native import ffi, lib
from cupool.trace._readers._source import PIECE_BYTES, Source

MAX_PICKLE_BYTES = 2 << 30
NOT_A_SNAPSHOT = "the pickle is not a PyTorch memory snapshot"
# A snapshot has one of these keys near its start, so a large pickle of other data is refused without being loaded.
_SNAPSHOT_KEYS = (b"segments", b"device_traces", b"total_size")
_FIRST_KEY_WITHIN = 16 << 20
_OPCODES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}


class _DataOnly(pickle.Unpickler):
    """A second barrier, behind the check of the opcodes."""

    def find_class(self, module_name: str, global_name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a class or function")


def is_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def load(source: Source, stream: BinaryIO) -> Any:
    """The pickled object. If the file is cut off, `source` says so, and this is a list of the dicts it got to."""
    data = bytearray()
    named = False
    while piece := stream.read(PIECE_BYTES):
        checked = bool(data)
        data += piece
        if not checked:
            _check(source, data)
        named = named or any(key in data for key in _SNAPSHOT_KEYS)
        if not named and len(data) > _FIRST_KEY_WITHIN:
            raise source.wrong_kind(NOT_A_SNAPSHOT)
        if named:
            source.check_size(len(data), MAX_PICKLE_BYTES)
    whole, ended = _check(source, data)
    if not named:
        raise source.wrong_kind(NOT_A_SNAPSHOT)
    source.cut_off = not ended
    try:
        if not source.cut_off:
            return _DataOnly(io.BytesIO(data)).load()
        # Padding completes the last frame, which the unpickler reads whole before it starts on it.
        unpickler = _DataOnly(io.BytesIO(data[:whole] + bytes(1 << 17)))
        with contextlib.suppress(pickle.UnpicklingError, EOFError):
            unpickler.load()
        memo = unpickler.memo.copy()
        return [memo[key] for key in sorted(memo) if isinstance(memo[key], dict)]
    except Exception as error:  # damaged data makes the unpickler raise almost anything
        raise source.error(f"the pickle is damaged ({type(error).__name__})") from None


def _check(source: Source, data: bytearray) -> tuple[int, bool]:
    """The length of the complete opcodes, and whether they end the pickle."""
    whole, ended = ffi.new("size_t *"), ffi.new("bool *")
    with ffi.from_buffer("uint8_t[]", data) as memory:
        at = lib.pickle_check(memory, len(data), whole, ended)
    if at < len(data):
        opcode = _OPCODES.get(data[at], "an unknown opcode")
        raise source.wrong_kind(
            f"the pickle is damaged, or holds more than plain data and could run code ({opcode} at byte {at:,}), "
            "so it was not loaded"
        )
    return whole[0], ended[0]
