"""Whether any other thread or library could queue GPU work while this thread keeps the GIL.

With the GIL kept, a Python thread can queue work only if it is inside a native call already. So each must be parked
in a call that is known to leave the GPU alone. Threads that a library starts in C cannot be seen at all, so any library
that has such threads, or registers GPU addresses with a device, counts as an obstacle.
"""

import dis
import gc
import sys
import threading
from collections import Counter
from types import FrameType

from cupool._native import lib
from cupool._util.frames import package_of

Positions = dict[int, tuple[FrameType, int]]

_GPU_LIBRARIES = {
    "cupy_backends.cuda.libs.nccl": "NCCL",
    "cuda.bindings.cufile": "cuFile",
    "jax": "JAX",
    "kvikio": "KvikIO",
    "mpi4py.MPI": "MPI",
    "numba.cuda": "Numba",
    "nvidia.dali": "DALI",
    "rmm": "RMM",
    "tensorflow": "TensorFlow",
    "ucp": "UCX",
    "ucxx": "UCX",
    "warp": "Warp",
}
# The threads of notebooks, debuggers, progress bars and test runners wait in these.
_PACKAGES_WITHOUT_GPU = frozenset(
    ["IPython", "_pydevd_bundle", "debugpy", "execnet", "ipykernel", "jupyter_client", "tornado", "tqdm", "zmq"]
)


def positions() -> Positions:
    """Where each other thread is: its innermost frame and instruction."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {thread: (frame, frame.f_lasti) for thread, frame in frames.items()}


def obstacle(threads: Positions) -> str:
    """The name of something that might queue work, or ""."""
    for module, name in _GPU_LIBRARIES.items():
        if module in sys.modules:
            return name
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        return "PyTorch"
    if lib.cp_capi_was_used():
        return "a caller of the C interface"
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for thread, (frame, _) in threads.items():
        if not _is_parked(frame):
            return f"the thread {names.get(thread, thread)!r}"
    if threads and _threads_that_used_cupy() > 1:
        return "another thread that has used CuPy"
    return ""


def _is_parked(frame: FrameType) -> bool:
    package = package_of(frame)
    if package in _PACKAGES_WITHOUT_GPU:
        return True
    if package in sys.stdlib_module_names:
        return frame.f_code.co_name != "run"  # which calls a thread's or a task's target, and that may be native
    names = {
        step.argval
        for step in dis.get_instructions(frame.f_code)
        if step.positions and step.positions.lineno == frame.f_lineno and step.opcode in dis.hasname
    }
    return "sleep" in names and names <= {"time", "sleep"}


def _threads_that_used_cupy() -> int:
    """CuPy makes one object of these types in each thread that asks for its current stream, or queues work on it."""
    modules = (sys.modules.get(name) for name in ("cupy.cuda.stream", "cupy_backends.cuda.stream"))
    kinds = [id(module._ThreadLocal) for module in modules if module and hasattr(module, "_ThreadLocal")]
    counts = Counter(id(type(each)) for each in gc.get_objects())
    return max((counts[kind] for kind in kinds), default=0)
